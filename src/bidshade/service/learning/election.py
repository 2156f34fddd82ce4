"""Leader election: the process that holds the store's lease is the leader, and the others are replicas."""

import asyncio
import logging

from bidshade.service.learning.checkpoints import CheckpointManager
from bidshade.service.storage.store import Store

_POLL_SECONDS = 0.25

log = logging.getLogger("bidshade")


class LeaderElection:
    def __init__(self, store: Store, checkpoints: CheckpointManager) -> None:
        self._store, self._checkpoints = store, checkpoints

    async def join_fleet(self) -> None:
        """Wait until this process is the leader or has loaded one of the leader's checkpoints."""
        while True:
            await self._checkpoints.reload_state(await asyncio.to_thread(self._store.acquire_leadership))
            await self._checkpoints.read_journal()
            await self._checkpoints.commit_checkpoint()
            if self._checkpoints.has_checkpoint:
                return
            await asyncio.sleep(_POLL_SECONDS)

    async def renew_lease(self) -> None:
        """Renew the lease, or resign if it is lost. This is a separate task, so that a slow reload cannot delay it."""
        is_lease_lost = self._store.is_shared and not await asyncio.to_thread(self._store.acquire_leadership)
        if is_lease_lost and self._checkpoints.is_leader:
            self._checkpoints.resign_leadership()

    async def update_role(self) -> None:
        """On a replica, take over if the lease is free, and otherwise follow the leader's checkpoints."""
        if self._checkpoints.is_leader:
            return
        is_leader = await asyncio.to_thread(self._store.acquire_leadership)
        if is_leader or self._checkpoints.is_stale:
            await self._checkpoints.reload_state(is_leader)
            log.info("this process is now %s", "the leader" if is_leader else "a replica")
        else:
            await self._checkpoints.fetch_updates()
