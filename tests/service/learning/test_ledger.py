"""The ledger and budget leases under reordered and duplicated events."""

from contextlib import closing
from itertools import count, permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bidshade.budgeting.budget import Budget
from bidshade.core.prices import create_tick
from bidshade.service.bidding.leases import LEASE_REVIEW_SECONDS, LeaseManager
from bidshade.service.config import parse_config
from bidshade.service.learning.budgets import BudgetAccounts
from bidshade.service.learning.learner import Learner
from bidshade.service.learning.state import SharedState
from bidshade.service.reporting.segments import get_segment_sums, merge_daily_sums
from bidshade.service.settings import resolve_settings
from bidshade.service.storage.factory import open_store
from bidshade.service.storage.records import (
    BILLED,
    FILTERED,
    INCONCLUSIVE,
    OUTBID,
    WIN,
    BidEvent,
    EventBatch,
    NoticeEvent,
    pack_payload,
    unpack_payload,
)
from bidshade.service.storage.summary import EXCHANGE_SEGMENT, sum_aggregates

CAMPAIGN_ID, ARM_ID, DEFAULT_EXCHANGE_ID, BILLING_EXCHANGE_ID, NOW = 1, 1, 1, 2, 1_000


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    config = {"policy": "fixed-ratio", "budgets": {"c": {"amount": 0.1}}, "exchanges": {"billing": {"billing": True}}}
    with closing(open_store(str(tmp_path_factory.mktemp("ledger") / "state.sqlite"))) as store:
        return resolve_settings(parse_config(config), store)


def create_learner(settings):
    """Return a function that applies one event to a new Learner, and that Learner's state."""

    def apply_event(event):
        learner.apply_batch(EventBatch(1, next(sequence), [event], {}, send_time=NOW), NOW)

    learner, sequence = Learner(SharedState(settings, {}), {}), count(1)
    return apply_event, learner.state


def create_event(payload, kind):
    """Return a notice of `kind` for `payload`, or its bid event if `kind` is None."""
    if kind is not None:
        return NoticeEvent(payload, kind)
    price_ticks = unpack_payload(payload).price_ticks
    return BidEvent(payload, "", "", None, price_ticks / 100, 0, 0.0, True, int(price_ticks))


@given(
    st.lists(st.sampled_from([WIN, BILLED, OUTBID, FILTERED, INCONCLUSIVE]), max_size=4),
    st.sampled_from([DEFAULT_EXCHANGE_ID, BILLING_EXCHANGE_ID]),
)
def test_bid_is_recorded_once_for_every_notice_order(settings, notices, exchange):
    payload = pack_payload(7, NOW, 120.0, 200.0, 1.0, 0, CAMPAIGN_ID, ARM_ID, exchange)
    for order in set(permutations([None, *notices])):  # with multiple instances, a notice can precede its bid
        # A loss overrides an unbilled win. Only the first notice of each kind counts.
        first_loss = min((order.index(kind) for kind in (OUTBID, FILTERED) if kind in order), default=-1)
        won = BILLED in order or (WIN in order and order.index(WIN) > first_loss)
        is_charged, lost = BILLED in order if exchange == BILLING_EXCHANGE_ID else won, not won and first_loss >= 0
        apply_event, state = create_learner(settings)
        for kind in order:
            apply_event(create_event(payload, kind))
        results, accounts = state.summary.results, state.accounts
        totals = sum_aggregates(merge_daily_sums(results).values())
        assert sum_aggregates(get_segment_sums(results, EXCHANGE_SEGMENT, 1).values()) == totals
        assert (totals.auction_count, totals.bid_count, totals.win_count, totals.loss_count) == (1, 1, won, lost)
        assert (totals.spend, totals.surplus) == (120 * is_charged, 80 * is_charged)
        assert accounts.get_status(CAMPAIGN_ID, NOW)["spent"] == pytest.approx(0.0012 * is_charged)


@given(st.randoms(use_true_random=True), st.integers(1, 4), st.sampled_from([0.0, 0.02]))
def test_leases_enforce_one_budget_across_processes(settings, random, process_count, crash_probability):
    apply_event, state = create_learner(settings)
    accounts = state.accounts
    leases, queued_events, leased_ticks, charged_ticks = [LeaseManager() for _ in range(process_count)], [], 0, 0
    for serial in range(1, 1_500):
        process, now = random.randrange(process_count), NOW + serial / 100
        requests, lease_returns = leases[process].review_leases(accounts, now)
        queued_events += lease_returns
        for lease, ticks in requests:
            granted_ticks = max(0, min(ticks, accounts.get_lease_limit_ticks(CAMPAIGN_ID, 0) - leased_ticks))
            leased_ticks += granted_ticks
            LeaseManager.record_grant(lease, ticks, granted_ticks, now)
        price = random.randint(20, 200)
        if leases[process].try_spend(CAMPAIGN_ID, 0, price):
            payload = pack_payload(serial, NOW, price, 300.0, 1.0, 0, CAMPAIGN_ID, ARM_ID, DEFAULT_EXCHANGE_ID)
            won = random.random() < 0.5
            charged_ticks += price * won
            notices = [create_event(payload, WIN if won else OUTBID)] * random.randint(1, 2)
            queued_events += [create_event(payload, None), *notices]
        if random.random() < crash_probability:
            leases[process] = LeaseManager()
        for _ in range(min(len(queued_events), random.randint(0, 3))):
            apply_event(queued_events.pop(random.randrange(len(queued_events))))
        accounts.advance_accounts(NOW)
        assert charged_ticks <= 1.1 * accounts.get_limit_ticks(
            CAMPAIGN_ID
        )  # the limit is about 90 wins, each over 1% of it
    assert crash_probability or charged_ticks >= 0.9 * accounts.get_limit_ticks(CAMPAIGN_ID)


def test_thousands_of_leases_are_reviewed_incrementally_and_ready_at_midnight():
    accounts, leases, day = BudgetAccounts(create_tick(0.01), {}), LeaseManager(), 86_400
    accounts.set_budgets({campaign: Budget(100.0) for campaign in range(1, 3_001)})

    def renew_leases(now):
        requests, _ = leases.review_leases(accounts, now)
        for lease, ticks in requests:
            LeaseManager.record_grant(lease, ticks, ticks, now)
        return [(lease.campaign_number, lease.period_index) for lease, _ in requests]

    assert len(renew_leases(day - 60)) == 3_000
    while leases.try_spend(2_500, 0, 1_000):
        pass
    assert renew_leases(day - 59) == [(2_500, 0)]  # an exhausted lease is renewed immediately
    renewals = [renew_leases(day - step * LEASE_REVIEW_SECONDS) for step in range(1_000, 0, -1)]
    assert max(map(len, renewals)) <= 20
    assert all(leases.try_spend(campaign, 1, 100) for campaign in accounts.budgets)
    accounts.set_budgets({1: accounts.budgets[1]})
    assert {event.campaign_id for event in leases.review_leases(accounts, day)[1]} >= {*range(2, 3_001)}
