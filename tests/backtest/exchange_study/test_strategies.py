import pyarrow as pa
import pytest

from bidshade import Buyer, InputError, Offer, Router, Shader, read_log
from bidshade.backtest.exchange_study.exchange_table import ExchangeTable
from bidshade.backtest.exchange_study.strategies import Marketplace, compare_strategies
from bidshade.backtest.exchange_study.supply import simulate_supply

EXCHANGE_TABLE = ExchangeTable(("expensive", "cheap", "low-ctr"), (0.05, 0.05, 0.005), (2.0, 1.0, 0.9))


@pytest.fixture
def buyer():
    return Buyer(Router(["first", "second"]), Shader("fixed-ratio:ratio=0.5"), {"second": "second-price"})


def test_router_records_the_price_paid_in_each_auction_format(buyer):
    shaded, unshaded = buyer.bid({"first": Offer(2.0)}), buyer.bid({"second": Offer(2.0)})
    assert (shaded.price, unshaded.price) == (1.0, 2.0)
    with pytest.raises(InputError, match="needs `paid`"):
        buyer.observe(unshaded, won=True)
    for _ in range(2):
        buyer.observe(shaded, won=True)
        buyer.observe(unshaded, won=True, paid=0.7)
        buyer.click(unshaded)
    buyer.observe(buyer.bid({"first": Offer(2.0)}), won=False)
    totals = [(result.bids, result.impressions, result.clicks, result.cpm) for result in buyer.router.totals().values()]
    assert totals == [(2, 1, 0, 1.0), (1, 1, 1, 0.7)]
    assert buyer.shader.outcome_count == 2


def test_router_avoids_an_exchange_whose_floor_exceeds_the_value(buyer):
    for _ in range(2000):
        purchase = buyer.bid({"first": Offer(2.0), "second": Offer(2.0, floor=9.0)})
        buyer.observe(purchase, won=True)
    assert buyer.router.totals()["first"].impressions > 1500


def test_routing_with_shading_buys_the_most_clicks_for_equal_spend():
    marketplace = Marketplace(EXCHANGE_TABLE, round_count=40_000)
    both, routing, shading, neither = compare_strategies(marketplace, runs=3).results
    assert both.clicks > max(routing.clicks, shading.clicks) > neither.clicks
    assert [result.spend for result in (routing, shading, neither)] == pytest.approx([both.spend] * 3, rel=0.02)
    assert both.shares["cheap"] > 0.5


def test_spend_on_logged_supply_follows_the_auction_format():
    columns = {"exchange": EXCHANGE_TABLE.names, "value": [4.0] * 3, "market_price": [2.0, 1.0, 5.0]}
    marketplace = Marketplace(EXCHANGE_TABLE, read_log(pa.table(columns)), {"cheap": "second-price"}, round_count=300)
    neither = compare_strategies(marketplace, runs=1).results[-1]
    expensive, cheap = (neither.shares[name] * neither.impressions for name in ("expensive", "cheap"))
    assert cheap and not neither.shares["low-ctr"] and neither.clicks == pytest.approx(0.05 * neither.impressions)
    assert 2 * expensive + cheap <= neither.spend * 1000 + 1e-9 <= 4 * expensive + cheap + 1e-6


def test_simulated_mean_prices_equal_the_table_cpms():
    means = [auctions[:, 2].mean() for auctions in simulate_supply(EXCHANGE_TABLE, 0).values()]
    assert means == pytest.approx(EXCHANGE_TABLE.cpm)


@pytest.mark.parametrize("outcome", [{"paid": -1}, {"min_to_win": -1}])
def test_invalid_outcome_updates_neither_router_nor_shader(buyer, outcome):
    with pytest.raises(InputError):
        buyer.observe(buyer.bid({"first": Offer(2.0)}), won=True, **outcome)
    assert (buyer.router.totals()["first"].bids, buyer.shader.outcome_count) == (0, 0)
