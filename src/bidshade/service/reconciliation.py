"""Submission of billing reports to the leader, through the journal."""

import asyncio
import secrets

from bidshade.budgeting.reconciliation import validate_report
from bidshade.core.errors import InputError
from bidshade.service.clock import STEP_THRESHOLD_SECONDS
from bidshade.service.errors import HttpError
from bidshade.service.node import Node
from bidshade.service.storage.records import ReconciliationEvent

_POLL_SECONDS, _MAX_POLL_COUNT = 0.02, 100


async def reconcile_spend(node: Node, campaign: str, spent: float, until: float, exchange: str | None) -> int:
    """Store a billing report, wait up to 2 s for this process to apply it, and return the campaign's number."""
    if not (number := node.settings.campaigns.get_campaign_number(campaign)):
        raise InputError(f"campaign {campaign!r} has no budget")
    if until > node.clock.get_time() + STEP_THRESHOLD_SECONDS:
        raise InputError(f"until must not be in the future, got {until:.0f} at {node.clock.get_time():.0f}")
    await node.sync_journal()
    ticks = validate_report(node.checkpoints.state.accounts.get_account(number), spent, until, exchange)
    report = ReconciliationEvent(number, exchange, ticks, until, secrets.token_hex(8))
    if not await node.outbox.store_events(report):
        raise HttpError(503, f"cannot write the report for campaign {campaign!r} to the journal; retry after 1 s")
    await node.sync_journal()
    for _ in range(_MAX_POLL_COUNT):
        if node.checkpoints.state.accounts.has_report(report):
            break
        await asyncio.sleep(_POLL_SECONDS)
    return number
