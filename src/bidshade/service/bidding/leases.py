"""Budget leases: a process bids only with money that the store has granted to it in advance."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice

from bidshade.budgeting.budget import Budget
from bidshade.service.learning.budgets import BudgetAccounts
from bidshade.service.storage.records import BudgetEvent, JournalEvent, LeaseReturnEvent

# A lease is _LEASE_FRACTION of the remaining budget. For a small budget it is _SMALL_BUDGET_LEASE_TICKS, up to
# _SMALL_BUDGET_FRACTION of the remainder. Under heavy load it is about two seconds of demand.
_LEASE_FRACTION, _SMALL_BUDGET_FRACTION, _SMALL_BUDGET_LEASE_TICKS = 0.0025, 0.05, 10_000
_MAX_LEASE_FRACTION = 0.1  # a crash forfeits the lease
_DEMAND_DECAY_PER_SECOND = 0.25  # so that `Lease.demand_ticks` covers roughly the last second
_LOOK_AHEAD_SECONDS, _RETRY_SECONDS = 2.0, 0.25
LEASE_REVIEW_SECONDS, _REVIEW_BATCH_SIZE = 0.02, 20
_LOOK_AHEAD_ROUND_COUNT = 4  # a margin: a round of reviews is slower while every campaign needs a grant


@dataclass(slots=True)
class Lease:
    """This process's unspent grant for one campaign and budget period."""

    campaign_number: int
    period_index: int
    remaining_ticks: int = 0
    target_ticks: int = 0  # the size computed at the last review
    demand_ticks: float = 0.0  # an exponentially decayed sum of requested ticks
    last_bid_ticks: int = 0
    reviewed_at: float = 0.0
    retry_at: float = 0.0  # after a partial grant, no request is made before this Unix time


class LeaseManager:
    """Holds this process's leases. Campaigns are reviewed round-robin, and early if low or if their budget changed."""

    def __init__(self) -> None:
        self._leases: dict[int, dict[int, Lease]] = {}  # by campaign and period
        self._budgets: Mapping[int, Budget] = {}
        self._review_queue: deque[int] = deque()
        self._urgent_campaigns: set[int] = set()

    def try_spend(self, campaign: int, period: int, ticks: int, overdraft: int = 0) -> bool:
        """Deduct `ticks` if the lease covers them. It may fall to -`overdraft`, which the next grant repays."""
        lease = self._leases.get(campaign, {}).get(period)
        if lease is None:
            self._urgent_campaigns.add(campaign)
            return False
        lease.demand_ticks += ticks
        lease.last_bid_ticks = ticks
        is_covered = lease.remaining_ticks + overdraft >= max(ticks, 1)
        lease.remaining_ticks -= ticks * is_covered
        if lease.remaining_ticks <= lease.demand_ticks or 2 * lease.remaining_ticks <= lease.target_ticks:
            self._urgent_campaigns.add(campaign)
        return is_covered

    def review_leases(self, accounts: BudgetAccounts, now: float) -> tuple[list[tuple[Lease, int]], list[JournalEvent]]:
        """Resize the leases that are due for review. The next period's lease is requested before that period starts.

        Return (lease, ticks) requests for those that are low, and journal events for changed budgets and returns.
        """
        budgets, changed_ids = accounts.budgets, self._update_budgets(accounts.budgets)
        due_campaigns = {*changed_ids, *self._urgent_campaigns, *islice(self._review_queue, _REVIEW_BATCH_SIZE)}
        self._urgent_campaigns.clear()
        self._review_queue.rotate(-_REVIEW_BATCH_SIZE)
        batch_count = len(budgets) // _REVIEW_BATCH_SIZE
        look_ahead_seconds = _LOOK_AHEAD_SECONDS + _LOOK_AHEAD_ROUND_COUNT * LEASE_REVIEW_SECONDS * batch_count
        requests: list[tuple[Lease, int]] = []
        events: list[JournalEvent] = [
            BudgetEvent(number, budgets[number]) for number in changed_ids if number in budgets
        ]
        for campaign in sorted(due_campaigns):
            previous = self._leases.pop(campaign, {})
            if campaign in budgets and campaign not in accounts.mismatched_ids:
                first = accounts.get_period_index(campaign, now)
                last = min(accounts.get_period_index(campaign, now + look_ahead_seconds), first + 1)
                self._leases[campaign] = {
                    period: previous.pop(period, Lease(campaign, period)) for period in range(max(first, 0), last + 1)
                }
            events += _release_leases(previous)
            for lease in self._leases.get(campaign, {}).values():
                unspent = accounts.get_remaining_ticks(campaign, lease.period_index)
                min_size = min(unspent * _SMALL_BUDGET_FRACTION, _SMALL_BUDGET_LEASE_TICKS)
                size = int(max(unspent * _LEASE_FRACTION, min_size, 2 * lease.demand_ticks))
                size = lease.target_ticks = max(min(size, int(unspent * _MAX_LEASE_FRACTION)), 2 * lease.last_bid_ticks)
                lease.demand_ticks *= _DEMAND_DECAY_PER_SECOND ** max(now - lease.reviewed_at, 0)
                lease.reviewed_at = now
                if lease.remaining_ticks <= size / 2 and size and not 0 < lease.retry_at - now <= _RETRY_SECONDS:
                    requests.append((lease, size - lease.remaining_ticks))
                elif lease.remaining_ticks > 2 * size:  # return the excess, so that other processes can use it
                    events.append(LeaseReturnEvent(campaign, lease.period_index, lease.remaining_ticks - size))
                    lease.remaining_ticks = size
        return requests, events

    def _update_budgets(self, budgets: Mapping[int, Budget]) -> list[int]:
        """Adopt `budgets`, and return the campaigns whose budgets were added, changed or removed."""
        previous, self._budgets = self._budgets, budgets
        if budgets is previous:
            return []
        queued_ids = [number for number in self._review_queue if number in budgets]
        self._review_queue = deque([*queued_ids, *budgets.keys() - previous.keys()])
        return [number for number in {*previous, *budgets} if previous.get(number) is not budgets.get(number)]

    @staticmethod
    def record_grant(lease: Lease, requested_ticks: int, granted_ticks: int, now: float) -> None:
        lease.remaining_ticks += granted_ticks
        if granted_ticks < requested_ticks:
            lease.retry_at = now + _RETRY_SECONDS

    def release_all_leases(self) -> list[LeaseReturnEvent]:
        all_leases, self._leases = self._leases.values(), {}
        return [event for leases in all_leases for event in _release_leases(leases)]


def _release_leases(leases: dict[int, Lease]) -> list[LeaseReturnEvent]:
    return [
        LeaseReturnEvent(lease.campaign_number, lease.period_index, lease.remaining_ticks)
        for lease in leases.values()
        if lease.remaining_ticks
    ]
