import numpy as np
import pytest

from bidshade.feedback.outage import OUTAGE_FIELDS, is_outage, needs_probes, record_result


def create_state(win_rate, bid_count=20_000):
    """Return the state after `bid_count` simulated bids, and the number of bids at which an outage was detected."""
    state, outage_count = np.zeros(1, [*OUTAGE_FIELDS]).view(np.recarray)[0], 0
    for is_served in np.random.default_rng(0).random(bid_count) < win_rate:
        record_result(state, is_served, False)
        outage_count += is_outage(state, False)
    record_result(state, True, False)
    return state, outage_count


@pytest.mark.parametrize("win_rate", [0.03, 0.1, 0.5])
def test_outage_starts_after_twelve_missing_wins_and_ends_on_win(win_rate):
    state, false_outage_count = create_state(win_rate)
    timeout_count = 0
    while not is_outage(state, False):
        record_result(state, False, False)
        timeout_count += 1
    assert false_outage_count == 0
    assert timeout_count == pytest.approx(max(50, 12 / win_rate), rel=0.1)
    record_result(state, True, False)
    assert not is_outage(state, False)


def test_reported_losses_do_not_trigger_outage():
    state, _ = create_state(0.1, 2_000)
    for _ in range(1_000):
        record_result(state, False, True)
    assert not is_outage(state, False)


def test_unresolved_bids_count_only_when_last_win_is_overdue():
    state, _ = create_state(0.1, 2_000)
    state.unresolved_count = 500
    assert not is_outage(state, False) and is_outage(state, True)
    assert needs_probes(state, True) and not needs_probes(state, False)
