"""The service trains its models exactly as the library does, and only on reliable feedback."""

import random

import numpy as np
import pytest
from server_process import ServerProcess, wait_until

from bidshade import Router, Shader

TIMEOUT = 1
CONFIG = f"holdout = 0\nseed = 3\n[exchanges.default]\ntimeout = {TIMEOUT}\n"
NOON = 1_700_000_000.0


@pytest.fixture(scope="module", autouse=True)
def compiled_library():
    """Compile the kernels first; otherwise compilation between a bid and its notice would exceed TIMEOUT."""
    for shader in map(Shader, ("landscape", "d-ts")):
        shader.observe(shader.bid(1.0), True)


def wait_until_idle(server):
    return wait_until(lambda: (stats := server.get_stats())["pending"] == 0 and stats)


def generate_auctions(count, seed):
    """Yield `count` pairs of bid arguments and market price. Prices are higher on the placement "expensive"."""
    rng = random.Random(seed)
    for _ in range(count):
        placement = rng.choice(["cheap", "expensive"])
        market_price = round(rng.lognormvariate(0.4 if placement == "expensive" else -0.5, 0.3), 2)
        yield (
            {"value": round(rng.uniform(2, 4), 2), "placement": placement, "floor": 0.2, "timestamp": NOON},
            market_price,
        )


@pytest.mark.parametrize("policy", ["landscape:keep_wins=0.925", "d-ts"])
def test_service_bids_match_library_across_restart(tmp_path, policy):
    shader = Shader(policy, seed=3)
    with ServerProcess(tmp_path, f'policy = "{policy}"\n{CONFIG}'.replace("timeout = 1", "timeout = 2")) as server:
        for round_number in range(3):
            # A round is short, so that all its bids come before its first timeout.
            outcomes = []
            for auction, market_price in generate_auctions(15, round_number):
                reply = server.request_bid(**auction, exchange="adx")
                bid = shader.bid(**auction, features={"exchange": "adx"})
                assert reply["price"] == bid.price
                outcomes.append((reply["id"], bid, bid.price >= market_price, market_price if round_number else None))
            for bid_id, _, won, min_to_win in reversed(outcomes):
                server.post("/v1/feedback", id=bid_id, won=won, min_to_win=min_to_win)
            for bid_id, _, won, min_to_win in outcomes:
                server.post("/v1/feedback", id=bid_id, won=won, min_to_win=min_to_win)
            for _, bid, won, min_to_win in outcomes:
                shader.observe(bid, won, min_to_win)
            if round_number == 1:
                server.stop()
                server.start()
            assert sum(wait_until_idle(server)["learned"].values()) == shader.outcome_count


def test_only_price_dependent_results_and_valid_prices_are_trained_on(tmp_path):
    shader = Shader(seed=3)
    with ServerProcess(tmp_path, CONFIG) as server:
        for code in (104, 200, 215, 103, 1):
            server.send_notice("loss", server.request_bid(3, timestamp=NOON)["id"], loss=code, min_to_win=9)
            shader.bid(3, timestamp=NOON)
        bids = [(server.request_bid(3, timestamp=NOON), shader.bid(3, timestamp=NOON)) for _ in range(3)]
        for (reply, bid), (kind, query) in zip(
            bids,
            [("win", {"price": 1.01}), ("win", {"min_to_win": "nan"}), ("loss", {"min_to_win": -1, "price": 2})],
            strict=True,
        ):
            server.send_notice(kind, reply["id"], **query)
            shader.observe(bid, kind == "win")
        assert wait_until_idle(server)["learned"] == {"landscape": 3}
        (curve,) = server.get("/v1/curves")["curves"]
        bids[-1][1].price = None  # otherwise the curve would include a point at this price
        assert curve["chances"] == shader.explain(bids[-1][1]).chances.round(4).tolist()


def test_immediate_wins_and_inferred_losses_train_like_replay(tmp_path):
    traffic, shader = list(generate_auctions(2_400, 0)), Shader(seed=3)
    with ServerProcess(tmp_path, CONFIG) as server:
        for start in range(0, len(traffic), 600):
            results = []
            for auction, market_price in traffic[start : start + 600]:
                reply, bid = server.request_bid(**auction), shader.bid(**auction)
                if reply["price"] >= market_price:
                    server.send_notice("win", reply["id"], price=reply["price"])
                results.append((bid, bid.price >= market_price))
            for result in results:
                shader.observe(*result)
            stats = wait_until_idle(server)
        assert stats["learned"]["landscape"] > 0.99 * len(traffic)
        probes = list(generate_auctions(500, 1))
        values, market_prices = np.array([(auction["value"], market_price) for auction, market_price in probes]).T
        service_prices = np.array([server.request_bid(**auction)["price"] for auction, _ in probes])
        library_prices = np.array([shader.bid(**auction).price for auction, _ in probes])
    assert service_prices.mean() == pytest.approx(library_prices.mean(), rel=0.05)
    surplus = [((values - prices) * (prices >= market_prices)).sum() for prices in (service_prices, library_prices)]
    assert surplus[0] == pytest.approx(surplus[1], rel=0.03)


def test_feedback_outage_pauses_training_until_notices_resume(tmp_path):
    def get_health(name):
        return next(row for row in wait_until_idle(server)["exchanges"] if row["exchange"] == name)

    with ServerProcess(tmp_path, CONFIG + "[exchanges.wired]") as server:
        for _ in range(60):
            server.request_bid(exchange="unwired")
            server.send_notice("win", server.request_bid(exchange="wired")["id"])
        assert (get_health("unwired")["status"], get_health("wired")["status"]) == ("never heard", "ok")
        assert (server.get_stats()["learned"], server.get_stats()["losses"]) == ({"landscape": 60}, 0)

        for _ in range(200):
            server.request_bid(exchange="wired")
        assert (get_health("wired")["status"], get_health("wired")["frozen"]) == ("stopped", True)
        assert get_health("wired")["unlearned"] >= 150
        assert 'bidshade_feedback_frozen{exchange="wired"} 1' in server.http.get("/metrics").text

        server.send_notice("win", server.request_bid(exchange="wired")["id"])
        late_bid = server.request_bid(exchange="wired")
        assert not get_health("wired")["frozen"]

        old_stats = server.get_stats()
        server.send_notice("win", late_bid["id"])
        new_stats = server.get_stats()
        assert (new_stats["wins"], new_stats["losses"]) == (old_stats["wins"] + 1, old_stats["losses"] - 1)
        assert new_stats["spend"] == pytest.approx(old_stats["spend"] + late_bid["price"] / 1000)
        assert new_stats["learned"]["landscape"] == old_stats["learned"]["landscape"] + 1
        assert get_health("wired")["late_wins"] == 1


def test_evicted_bid_is_not_a_loss_and_its_win_is_recorded(tmp_path):
    with ServerProcess(tmp_path, "max_pending = 50\nholdout = 0\n[exchanges.default]\ntimeout = 600") as server:
        bids = [server.request_bid() for _ in range(200)]
        server.send_notice("win", bids[0]["id"])
        stats = server.get_stats()
    assert stats["pending"] <= 50
    assert stats["pending"] + stats["evicted"] == 200
    assert (stats["wins"], stats["losses"], stats["learned"]) == (1, 0, {"landscape": 0})


def test_notice_after_ttl_is_rejected_and_not_recorded(tmp_path):
    with ServerProcess(tmp_path, "horizon = 1") as server:
        bid_id = server.request_bid()["id"]
        wait_until(lambda: server.send_notice("win", bid_id, price="AUDIT") == 410)
        assert server.send_notice("win", bid_id) == server.send_notice("billing", bid_id) == 410
        assert wait_until_idle(server)["wins"] == 0


def test_warm_start_matches_model_file_and_tolerates_outlier_notices(tmp_path):
    shader, probes = Shader(), [auction for auction, _ in generate_auctions(100, 1)]
    for auction, market_price in generate_auctions(3_000, 0):
        bid = shader.bid(**auction)
        shader.observe(bid, bid.price >= market_price, market_price)
    shader.save(tmp_path / "warm.bidshade")
    with ServerProcess(tmp_path, CONFIG) as server:
        server.stop()  # an untrained stored model must not take precedence over --model
    with ServerProcess(tmp_path, CONFIG, "--model", "warm.bidshade") as server:
        initial_bids = [server.request_bid(**auction, exchange=None) for auction in probes]
        assert [bid["price"] for bid in initial_bids] == [shader.bid(**auction).price for auction in probes]
        server.send_notice("loss", initial_bids[0]["id"], min_to_win=initial_bids[0]["price"] * 400)
        server.send_notice("win", initial_bids[1]["id"], min_to_win=0)
        for bid in initial_bids[2:]:
            server.send_notice("loss", bid["id"], loss=200)
        assert wait_until_idle(server)["learned"] == {"landscape": 3_002}
        updated_prices = [server.request_bid(**auction)["price"] for auction in probes]
        baseline_prices = [shader.bid(**auction).price for auction in probes]
        assert np.abs(np.divide(updated_prices, baseline_prices) - 1).mean() < 0.03
        server.stop()
        assert server.start().get_stats()["learned"]["landscape"] >= 3_002  # the same file is not deployed again


def test_routing_matches_library_and_survives_kill(tmp_path):
    router, rng = Router(["a", "b", "c"], alpha=0.2, seed=3), random.Random(0)
    with ServerProcess(tmp_path, 'seed = 3\n[routing]\nexchanges = ["a", "b", "c"]\nalpha = 0.2') as server:
        for _ in range(100):
            reply, choice = server.post("/v1/route"), router.choose()
            assert reply["order"] == [*choice.order]
            result = {"clicked": rng.random() < 0.2, "price": {"a": 2.0, "b": 1.0, "c": 1.5}[choice.exchange]}
            for _ in range(2):
                server.post("/v1/route/feedback", id=reply["id"], **result)
            router.observe(choice, **result)
            server.get_stats()  # waits until the journal has been applied
        assert server.post("/v1/route", exchanges=["c"])["exchange"] == "c"
        assert server.http.post("/v1/route", json={"exchanges": ["d"]}).status_code == 400
        server.kill()
        assert server.start().get_stats()["routing"] == {name: vars(row) for name, row in router.totals().items()}
