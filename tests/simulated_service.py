"""Run the service's components in the test process on a simulated clock, so that an hour takes seconds."""

import asyncio
import json
import time
import tomllib
from itertools import cycle
from unittest import mock

import msgspec
from exchange_simulator import MIDNIGHT_TIMESTAMP

from bidshade.service.config import parse_config
from bidshade.service.errors import HttpError
from bidshade.service.http.routes import create_routes
from bidshade.service.node import Node
from bidshade.service.reporting.request_metrics import RequestMetrics
from bidshade.service.settings import resolve_settings
from bidshade.service.storage.factory import open_store

__all__ = ["MIDNIGHT_TIMESTAMP", "SimulatedService"]


class SimulatedService:
    """A service with the request methods of `ServerProcess`. Background jobs run once per simulated second.

    With `redis_url` it has two instances, which receive requests in round-robin order.
    """

    def __init__(self, directory, config="", now=MIDNIGHT_TIMESTAMP, redis_url=None):
        self._directory, self._redis_url, self.config, self.now = directory, redis_url, config, now
        self.clock_offset_seconds = 0.0  # `time.time()` minus the simulated true time
        self._clock_patches = [
            mock.patch.object(time, "time", lambda: self.now + self.clock_offset_seconds),
            mock.patch("bidshade.service.clock.monotonic", lambda: self.now),
        ]

    def __enter__(self):
        for patch in self._clock_patches:
            patch.start()
        self._loop, self._stores, self.nodes = asyncio.new_event_loop(), [], []
        for index in range(2 if self._redis_url else 1):
            path = self._directory / (f"spool-{index}.sqlite" if self._redis_url else "state.sqlite")
            stores = [*([open_store(self._redis_url)] if self._redis_url else []), open_store(str(path))]
            stores[-1]._database.execute("PRAGMA synchronous = OFF")
            self._stores += stores
            self.nodes.append(Node(resolve_settings(parse_config(tomllib.loads(self.config)), stores[0]), *stores))
            self._loop.run_until_complete(self.nodes[-1].start())
            if self._redis_url:  # the follower starts from the leader's first checkpoint
                self._loop.run_until_complete(self._run_jobs())
        self._route_tables = cycle([create_routes(node, RequestMetrics()) for node in self.nodes])
        self._last_job_time = self.now
        return self

    def __exit__(self, *exc_info):
        try:
            self._loop.run_until_complete(self._run_jobs())
            for node in reversed(self.nodes):
                self._loop.run_until_complete(node.stop())
        finally:
            for store in self._stores:
                store.close()
            self._loop.close()
            for patch in self._clock_patches:
                patch.stop()

    def advance_clock(self, seconds):
        self.wait_until(self.now + seconds)

    def simulate_suspension(self, seconds):
        """Advance the clock without running background jobs, as if the process were suspended."""
        self.now = self._last_job_time = self.now + seconds

    def wait_until(self, timestamp):
        """Advance the clock to `timestamp`, running the background jobs once for each elapsed second."""
        while self._last_job_time + 1.0 <= timestamp:
            self.now = self._last_job_time = self._last_job_time + 1.0
            self._loop.run_until_complete(self._run_jobs())
        self.now = max(self.now, timestamp)

    def reload_config(self, config):
        for node in self.nodes:
            self._resolve_response(node.apply_config(parse_config(tomllib.loads(config))))

    def post(self, path, **body):
        route = next(self._route_tables)["POST", path]
        return self._resolve_response(route.handler(msgspec.json.decode(json.dumps(body), type=route.body_type)))

    def get(self, path, **query):
        return self._resolve_response(
            next(self._route_tables)["GET", path].handler({name: str(value) for name, value in query.items()})
        )

    def request_bid(self, value=2.0, **body):
        return self.post("/v1/bid", value=value, **body)

    def send_notice(self, kind, bid_id, **query):
        """Send a notice and return the HTTP status. The notice is stored with the next second's batch."""
        query = {name: str(value) for name, value in query.items()}
        coroutine = next(self._route_tables)["GET", f"/v1/notice/{kind}"].handler({"id": bid_id, **query})

        async def start_handler():
            try:
                coroutine.send(None)  # run the handler until it awaits the store
            except StopIteration:
                return 200
            except HttpError as error:
                return error.status
            coroutine.close()
            return 200

        return self._loop.run_until_complete(start_handler())

    def get_stats(self):
        return self.get("/v1/stats")

    def _resolve_response(self, response):
        async def await_response():
            task = asyncio.ensure_future(response)
            while not task.done():
                await asyncio.sleep(0)
                await (self._run_jobs() if self._redis_url else self.nodes[0].outbox.send_batch())
            return task.result()

        response = self._loop.run_until_complete(await_response()) if asyncio.iscoroutine(response) else response
        return json.loads(response if isinstance(response, bytes) else msgspec.json.encode(response))

    async def _run_jobs(self):
        leader, *followers = self.nodes
        for node in self.nodes:
            await node.outbox.send_batch()
        await leader.checkpoints.read_journal()
        if self._redis_url:
            await leader._election.renew_lease()
            await leader.checkpoints.commit_checkpoint()
        for follower in followers:
            await follower.checkpoints.fetch_updates()
        for node in self.nodes:
            await node._replenish_leases()
