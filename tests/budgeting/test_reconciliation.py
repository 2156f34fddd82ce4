"""Reconciliation of a budget's spend with billing reports."""

from dataclasses import replace

import pytest
from exchange_simulator import DAY_SECONDS, MIDNIGHT_TIMESTAMP, LibraryBuyer, Scenario, run_scenario

from bidshade import Budget, InputError, Shader

NOON_TIMESTAMP = MIDNIGHT_TIMESTAMP + DAY_SECONDS / 2


@pytest.fixture
def shader():
    """Return a shader with 100 bids of 2.00 on each of two exchanges, one a second from noon. The even bids won."""
    shader = Shader("unshaded", budgets={"c": Budget(100.0)})
    shader.open_bids = []
    for second in range(100):
        for exchange in ("adx", "pub"):
            bid = shader.bid(2.0, None, 0.0, {"exchange": exchange}, NOON_TIMESTAMP + second, "c")
            shader.open_bids.append(bid) if second % 2 else shader.observe(bid, True)
    return shader


def get_confirmed_spend(shader):
    return {name: exchange["confirmed"] for name, exchange in shader.budget_status("c")["exchanges"].items()}


def test_report_replaces_one_exchange_spend_before_until(shader):
    shader.reconcile_spend("c", 0.08, NOON_TIMESTAMP + 50, "adx")
    assert get_confirmed_spend(shader) == pytest.approx({"adx": 0.08 + 0.05, "pub": 0.1})
    assert shader.budget_status("c")["exchanges"]["adx"]["reconciled_until"] == NOON_TIMESTAMP + 50
    for bid in shader.open_bids:  # the report already includes adx's bids before its `until`
        shader.observe(bid, True)
    assert get_confirmed_spend(shader) == pytest.approx({"adx": 0.08 + 0.1, "pub": 0.2})
    assert shader.spending("c") == pytest.approx({"limit": 100, "spent": 0.38, "held": 0})


@pytest.mark.parametrize("exchange", ["adx", None])
def test_report_is_idempotent_and_persisted(shader, exchange, tmp_path):
    shader.reconcile_spend("c", 0.31, NOON_TIMESTAMP + 500, exchange)
    shader.observe(shader.bid(2.0, None, 0.0, {"exchange": "adx"}, NOON_TIMESTAMP + 120, "c"), True)
    shader.save(tmp_path / "model")
    expected, shader = shader.budget_status("c"), Shader.load(tmp_path / "model")
    assert expected["spent"] == pytest.approx(0.31 + 0.002 + 0.1 * (exchange is not None))
    shader.reconcile_spend("c", 0.31, NOON_TIMESTAMP + 500, exchange)
    shader.reconcile_spend("c", 0.01, NOON_TIMESTAMP + 10, exchange)  # an older report
    assert shader.budget_status("c") == expected


def test_corrected_report_can_lower_spend(shader):
    for spent in (5.0, 0.05):
        shader.reconcile_spend("c", spent, NOON_TIMESTAMP + 100)
        assert shader.spending("c") == pytest.approx({"limit": 100, "spent": spent, "held": 0})


def test_report_before_first_bid_is_charged():
    shader = Shader(budgets={"c": Budget(1.0)})
    shader.reconcile_spend("c", 1.0, NOON_TIMESTAMP, "adx")
    assert shader.spending("c")["spent"] == 1
    assert shader.bid(2.0, timestamp=NOON_TIMESTAMP + 60, campaign="c").price is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("other", 1, NOON_TIMESTAMP), "has no budget"),
        (("c", -1, NOON_TIMESTAMP), "spent must be"),
        (("c", float("nan"), NOON_TIMESTAMP), "spent must be"),
        (("c", 1, "noon"), "until must be"),
        (("c", 1, 0), "after the budget's start"),
        (("c", 1, NOON_TIMESTAMP - 9 * DAY_SECONDS), "last 4 periods"),
        (("c", 1, NOON_TIMESTAMP + 9e8), "future"),
        (("c", 1, NOON_TIMESTAMP, "ADX"), "has bid on, 'adx', 'pub'"),
    ],
)
def test_invalid_report_is_rejected_and_leaves_status_unchanged(shader, arguments, message):
    expected = shader.budget_status("c")
    with pytest.raises(InputError, match=message):
        shader.reconcile_spend(*arguments)
    assert shader.budget_status("c") == expected


def test_total_older_than_an_exchange_report_is_rejected(shader):
    shader.reconcile_spend("c", 0.1, NOON_TIMESTAMP + 100, "adx")
    with pytest.raises(InputError, match="'adx' has a later report"):
        shader.reconcile_spend("c", 0.1, NOON_TIMESTAMP + 50)


def test_exchange_report_is_rejected_when_bids_have_no_exchange():
    shader = Shader(budgets={"c": Budget(1.0)})
    shader.bid(2.0, timestamp=NOON_TIMESTAMP, campaign="c")
    with pytest.raises(InputError, match="omit exchange"):
        shader.reconcile_spend("c", 0.5, NOON_TIMESTAMP, "adx")


@pytest.mark.parametrize("is_price_rise", [True, False])
def test_report_distinguishes_price_rise_from_dropped_wins(is_price_rise):
    class ReconcilingBuyer(LibraryBuyer):
        paid, is_reconciled = 0.0, False

        def send_notice(self, bid, won, paid):
            super().send_notice(bid, won, paid)
            position = (bid.context.time - MIDNIGHT_TIMESTAMP) / DAY_SECONDS
            self.paid += paid / 1000 * (position >= 1) * (2 if position >= 1.2 and not is_price_rise else 1)

        def wait_until(self, time):
            super().wait_until(time)
            if time > MIDNIGHT_TIMESTAMP + 1.5 * DAY_SECONDS and not self.is_reconciled:
                assert self.get_status()["wins_unreported"]
                self.shader.reconcile_spend("c", self.paid, time, "x0")
                self.is_reconciled = True

    scenario = Scenario(DAY_SECONDS, 60_000, 2, price_level=2.5, budget=0.075, loss_notices=False)
    fault = (
        {"price_change_start": 1.2, "price_factor": 1.3} if is_price_rise else {"drop_start": 1.2, "dropped_wins": 0.5}
    )
    buyer = ReconcilingBuyer(scenario)
    billed = run_scenario(buyer, replace(scenario, **fault)).billed
    assert (0.97 <= billed[1] <= 1.02) if is_price_rise else (0.9 <= billed[1] <= 1.05)
    assert buyer.get_status()["wins_unreported"] != is_price_rise
