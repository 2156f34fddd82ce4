"""`submitted_price`: what is charged, counted and learned when the caller changes a bid's price."""

import pandas as pd
import pytest
from exchange_simulator import Scenario, ServiceBuyer, run_scenario
from simulated_service import SimulatedService

from bidshade import InputError

CONFIG = """
policy = "fixed-ratio:ratio=0.5"
holdout = 0
[exchanges.default]
timeout = 2
[exchanges.trusted]
trusted_prices = true
[budgets.c]
amount = 1000
"""


@pytest.fixture
def service(tmp_path):
    with SimulatedService(tmp_path, CONFIG) as service:
        yield service


def get_charge_and_spend(service):
    """Return the budget's charge and the spend in the statistics, both as CPM."""
    service.advance_clock(5)
    stats = service.get_stats()
    return round(stats["budgets"]["c"]["spent"] * 1000, 6), round(stats["spend"] * 1000, 6)


@pytest.mark.parametrize(
    ("reports", "expected"),
    [
        ([{"submitted_price": 2.4}], 2.4),
        ([{"submitted_price": 1.6}], 1.6),
        ([{"submitted_price": 2.4, "price": 2.4}] * 2, 2.4),
        ([{"submitted_price": 2.4, "price": 2.0}], 2.0),
        ([{"submitted_price": 1.6, "price": 2.0}], 1.6),
        ([{}, {"submitted_price": 2.4}], 2.4),
        ([{"submitted_price": 2.4}, {}], 2.4),
        ([{"submitted_price": 2.4}, {"submitted_price": 2.0}], 2.0),
        ([{"price": 2.0}, {"submitted_price": 2.4}], 2.0),
        ([{"won": False, "submitted_price": 0}, {}], 2.0),
    ],
    ids=str,
)
def test_win_is_charged_at_the_submitted_price(service, reports, expected):
    bid_id = service.request_bid(4, campaign="c")["id"]
    for report in reports:
        service.post("/v1/feedback", id=bid_id, **{"won": True} | report)
    assert get_charge_and_spend(service) == (expected, expected)
    assert service.get_stats()["bids"] == 1


@pytest.mark.parametrize(
    ("exchange", "submitted_price", "expected"),
    [("open", 2.4, 2.4), ("open", 1.6, 2), ("open", 0, 2), ("open", 4.1, 2), ("open", "x", 2), ("trusted", 1.6, 1.6)],
)
def test_unauthenticated_submitted_price_only_raises_a_charge(service, exchange, submitted_price, expected):
    bid_id = service.request_bid(4, campaign="c", exchange=exchange)["id"]
    assert service.send_notice("win", bid_id, submitted_price=submitted_price) == 200
    assert get_charge_and_spend(service) == (expected, expected)
    assert service.get_stats()["notices_refused"] == ({"refused_submitted_price": 1} if expected == 2 else {})


def test_unauthenticated_notice_cannot_undo_a_raised_price(service):
    bid_id = service.request_bid(4, campaign="c")["id"]
    service.post("/v1/feedback", id=bid_id, won=True, submitted_price=3)
    service.send_notice("billing", bid_id, submitted_price=2, price=1)
    assert get_charge_and_spend(service)[0] == 3


def test_notice_that_precedes_its_bid_in_the_journal_is_counted_once(service):
    bid_id, outbox = service.request_bid(4, campaign="c")["id"], service.nodes[0].outbox
    bid_event = outbox.events.pop()
    service.post("/v1/feedback", id=bid_id, won=True, submitted_price=2.4)
    outbox.events.append(bid_event)
    assert get_charge_and_spend(service) == (2.4, 2.4)
    assert service.get_stats()["arms"]["fixed-ratio"]["avg_bid"] == pytest.approx(2.4)


def test_unsent_bid_is_not_a_bid_a_loss_or_a_training_example(service):
    service.post("/v1/rollout", mode="shadow")
    for submitted_price in (0, 3):
        service.post("/v1/feedback", id=service.request_bid(4)["id"], won=False, submitted_price=submitted_price)
    service.advance_clock(5)
    stats = service.get_stats()
    arm = stats["arms"]["shadow"]
    assert (arm["auctions"], arm["bids"], arm["losses"], arm["avg_bid"], arm["avg_would_bid"]) == (2, 1, 1, 3, 2)
    assert stats["learned"] == {"fixed-ratio": 1}


def test_routed_bid_accepts_a_submitted_price(service):
    bid_id = service.post("/v1/route", offers={"a": {"value": 4, "campaign": "c"}})["id"]
    service.post("/v1/route/feedback", id=bid_id, submitted_price=2.4)
    assert get_charge_and_spend(service) == (2.4, 2.4)


@pytest.mark.parametrize(
    "report",
    [
        {"won": True, "submitted_price": 0},
        {"clicked": True, "submitted_price": 1},
        {"won": True, "submitted_price": 1e20},
    ],
    ids=str,
)
def test_invalid_submitted_price_is_rejected(service, report):
    with pytest.raises(InputError, match="submitted_price"):
        service.post("/v1/feedback", id=service.request_bid()["id"], **report)


def test_timed_out_bids_are_learned_at_the_estimated_price(tmp_path):
    with SimulatedService(tmp_path, f'bid_log = "{tmp_path}"\n{CONFIG}') as service:
        for index in range(40):
            for exchange, submitted_price in (("raising", 2.4), ("unchanged", None)):
                bid_id = service.request_bid(4, exchange=exchange)["id"]
                if index % 2 == 0:
                    service.post("/v1/feedback", id=bid_id, won=True, submitted_price=submitted_price)
        service.advance_clock(30)
    log = pd.concat(map(pd.read_parquet, tmp_path.glob("*.parquet")))
    assert log.groupby(["exchange", "bid"]).size().to_dict() == {("raising", 2.4): 40, ("unchanged", 2.0): 40}


class RepricingBuyer(ServiceBuyer):
    """Multiplies each price by `factor` before sending it, and reports the result to /v1/feedback."""

    def __init__(self, service, factor):
        super().__init__(service)
        self._factor = factor

    def place_bid(self, *arguments):
        price, bid_id = super().place_bid(*arguments)
        submitted_price = price and round(price * self._factor, 2)
        return submitted_price, (bid_id, submitted_price)

    def send_notice(self, token, won, paid_price):
        self.service.post("/v1/feedback", id=token[0], won=won, submitted_price=token[1])


@pytest.mark.parametrize("factor", [0.8, 1.2])
@pytest.mark.parametrize("loss_notices", [True, False])
def test_budget_holds_when_the_caller_changes_every_price(tmp_path, factor, loss_notices):
    scenario = Scenario(auctions=10_000, budget=0.25, loss_notices=loss_notices)
    with SimulatedService(tmp_path, scenario.config) as service:
        ledger = run_scenario(RepricingBuyer(service, factor), scenario)
    assert 0.98 <= ledger.billed[0] <= 1.02 and not ledger.problem_kinds
