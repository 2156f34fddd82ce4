"""Write an archive of a release's models and stores. Run it once, manually, with that release installed:

    PYTHONPATH=tests python tests/stored/write_release.py tests/stored/version-N.zip

It may use only bidshade's public names. It simulates the exchange and counts the outcomes itself, so the totals in
expected.json are independent of the release's accounting. The keys of expected.json must match the existing archives.
"""

import json
import random
import shutil
import sys
import tempfile
import zipfile
from collections import Counter, defaultdict
from pathlib import Path
from urllib.parse import quote

from fleet.fixtures import Fleet
from server_process import ServerProcess, wait_until

from bidshade import Budget, Router, Shader

POLICIES = (
    "landscape", "unshaded", "fixed-ratio", "epsilon-greedy", "ucb", "sw-ucb", "ed-ucb", "edsw-ucb", "ts", "d-ts",
    "logistic", "lognormal", "meow", "particle-ts",
)  # fmt: skip
WIN_CURVE_POLICIES = ("landscape", "logistic", "lognormal", "particle-ts")
# Each entry is (policy, auction count, whether the policy observes the minimum to win).
MODELS = {policy: (policy, 6_000, policy == "meow") for policy in POLICIES} | {
    "landscape-win-loss": ("landscape", 20_000, False),
    "landscape-min-to-win": ("landscape", 20_000, True),
    "landscape-keep-wins": ("landscape:keep_wins=0.925", 40_000, False),
}
WARM_START = "landscape-min-to-win"

BASE_PRICES = {"top": 0.70, "side": 1.60, "video": 4.00}
# Multiples of the base price. `landscape` stores rows for each recurring value, so more would enlarge the archive.
VALUE_MULTIPLES = (1.5, 3.0, 4.5, 6.0)
FLOORS = {"side": 1.10}
DEVICE_PRICE_FACTORS = {"phone": 1.0, "desktop": 1.5}
CLICK_RATES_AND_PRICES = {"north": (0.20, 1.20), "south": (0.19, 0.80), "west": (0.05, 0.50)}
START_TIMESTAMP, AUCTION_INTERVAL_SECONDS = 1_750_000_000.0, 30.0
BUDGET = {"amount": 5_000.0, "period": 1e9, "start": 1e9, "horizon": 900.0}

# With the short horizon, the stored bids expire within minutes, so tests behave the same then as years later.
# The budget's first period ends in the year 2286.
CONFIG = f"""
holdout = 0.1
horizon = 120
bid_log = "bids"

[arms]
surplus = {{ policy = "landscape", weight = 2 }}
rival = {{ policy = "ts" }}

[exchanges.default]
timeout = 1

[exchanges.slow]
timeout = 60

[budgets.spring]
amount = 5000
period = 10000000000

[routing]
exchanges = {json.dumps([*CLICK_RATES_AND_PRICES])}
"""


def build_auction(placement, device, value, timestamp):
    arguments = {"value": round(value, 2), "placement": placement, "floor": FLOORS.get(placement, 0.0)}
    return arguments | {"features": {"device": device}, "timestamp": timestamp}


def cpm_cents_to_cost(cents):
    return cents / 100_000


class Market:
    """Generates auctions at a fixed interval, with log-normal market prices."""

    def __init__(self, seed, now=START_TIMESTAMP):
        self.random, self.now = random.Random(seed), now

    def draw_auction(self):
        """Return the keyword arguments of the next bid, and its minimum to win."""
        self.now += AUCTION_INTERVAL_SECONDS
        placement, device = self.random.choice([*BASE_PRICES]), self.random.choice([*DEVICE_PRICE_FACTORS])
        value = BASE_PRICES[placement] * self.random.choice(VALUE_MULTIPLES)
        auction = build_auction(placement, device, value, self.now)
        price = BASE_PRICES[placement] * DEVICE_PRICE_FACTORS[device] * self.random.lognormvariate(0, 0.2)
        return auction, max(round(price, 2), auction["floor"])

    def list_probes(self):
        return [
            build_auction(placement, device, base_price * multiple, self.now)
            for placement, base_price in BASE_PRICES.items()
            for device in DEVICE_PRICE_FACTORS
            for multiple in VALUE_MULTIPLES[1:3]
        ]


def run_auction(shader, auction, min_to_win, observes_min_to_win):
    bid = shader.bid(**auction, campaign="spring")
    won = bid.price is not None and bid.price >= min_to_win
    shader.observe(bid, won, min_to_win if observes_min_to_win else None)
    return bid.price, won


def record_probe(shader, auction):
    """Return the median of 51 bids, which excludes exploration, and its win probability."""
    bid = sorted((shader.bid(**auction) for _ in range(51)), key=lambda bid: bid.price or 0)[25]
    return {"auction": auction, "bid": bid.price, "chance": shader.explain(bid).chance}


def write_model(path, policy, auction_count, observes_min_to_win):
    shader, market = Shader(policy, seed=1, budgets={"spring": Budget(**BUDGET)}), Market(1)
    results = [run_auction(shader, *market.draw_auction(), observes_min_to_win) for _ in range(auction_count)]
    pending_bid = shader.bid(**market.list_probes()[0], campaign="spring")
    shader.save(path)
    spent_cents = sum(round(price * 100) for price, won in results if won)
    expected = {
        "policy": policy,
        "tells_minimum": observes_min_to_win,
        "outcomes": sum(price is not None for price, _ in results),
        "saved_at": market.now,
        "spending": {
            "limit": BUDGET["amount"],
            "spent": cpm_cents_to_cost(spent_cents),
            "held": cpm_cents_to_cost(round(pending_bid.price * 100)),
        },
    }
    # The rest uses the original shader, not a reloaded one, so that a bug in the release's loading is detected too.
    if shader.name in WIN_CURVE_POLICIES:
        expected["probes"] = [record_probe(shader, auction) for auction in market.list_probes()]
    later_auctions = [market.draw_auction() for _ in range(200)]
    return expected | {
        "sequel": [
            {
                "auction": auction,
                "least": min_to_win,
                "bid": run_auction(shader, auction, min_to_win, observes_min_to_win)[0],
            }
            for auction, min_to_win in later_auctions
        ]
    }


class RoutingMarket:
    """Simulates and counts the outcomes of routed bids."""

    def __init__(self):
        self._random, self._counts = random.Random(2), defaultdict(Counter)

    def draw_outcome(self, exchange):
        click_rate, price = CLICK_RATES_AND_PRICES[exchange]
        self._counts[exchange].update(bids=1)
        if self._random.random() < 0.1:
            return {"won": False}
        cents, clicked = round(price * self._random.uniform(80, 120)), self._random.random() < click_rate
        self._counts[exchange].update(impressions=1, clicks=int(clicked), cents=cents)
        return {"price": cents / 100, "clicked": clicked}

    def get_totals(self):
        return {
            exchange: {name: counts[name] for name in ("bids", "impressions", "clicks")}
            | {"spend": cpm_cents_to_cost(counts["cents"])}
            for exchange, counts in self._counts.items()
        }


def write_router(path):
    router, routing_market = Router([*CLICK_RATES_AND_PRICES], alpha=0.2, seed=1), RoutingMarket()

    def run_round():
        choice = router.choose()
        outcome = routing_market.draw_outcome(choice.exchange)
        router.observe(choice, **outcome)
        return {"exchange": choice.exchange, "report": outcome}

    for _ in range(600):
        run_round()
    router.save(path)
    totals = routing_market.get_totals()
    return {"totals": totals, "sequel": [run_round() for _ in range(200)]}


class Exchange:
    """Runs auctions against a service and counts their outcomes."""

    def __init__(self, initial_model):
        self._market, self._routing_market = Market(3, initial_model["saved_at"]), RoutingMarket()
        self._arms, self._budget_cents, self._initial_outcome_count = defaultdict(Counter), 0, initial_model["outcomes"]
        self._last_id = self._rollout = None

    def request_bid(self, server, **bid_parameters):
        auction, min_to_win = self._market.draw_auction()
        campaign = self._market.random.choice(["spring", "spring", "unlimited"])
        response = server.request_bid(**auction, campaign=campaign, **bid_parameters)
        assert response["price"], response
        self._arms[response["arm"]].update(bids=1)
        self._last_id = response["id"]
        return response | {"least": min_to_win, "campaign": campaign}

    def send_notice(self, server, bid):
        won, cents = bid["price"] >= bid["least"], round(bid["price"] * 100)
        assert server.send_notice("win" if won else "loss", bid["id"], min_to_win=bid["least"]) == 200
        if won:
            self._arms[bid["arm"]].update(wins=1, cents=cents)
            self._budget_cents += cents * (bid["campaign"] == "spring")
        return won

    def run_auctions(self, server, auction_count, **bid_parameters):
        for index in range(auction_count):
            bid = self.request_bid(server, **bid_parameters)
            if bid["price"] >= bid["least"] or index % 3:  # a third of the losses get no notice
                self.send_notice(server, bid)
            if index % 4 == 0:
                choice = server.post("/v1/route")
                server.post(
                    "/v1/route/feedback", id=choice["id"], **self._routing_market.draw_outcome(choice["exchange"])
                )
        # An acknowledged win guarantees that all earlier events are stored.
        while not self.send_notice(server, self.request_bid(server, **bid_parameters)):
            pass

    def change_rollout(self, server):
        self._rollout = {"mode": "shade", "share": 0.9}
        assert server.post("/v1/rollout", **self._rollout)["stored"]

    def get_expected_stats(self):
        def get_metrics(counts):
            return {"bids": counts["bids"], "wins": counts["wins"], "spend": cpm_cents_to_cost(counts["cents"])}

        return {
            "totals": get_metrics(sum(self._arms.values(), Counter())),
            "arms": {arm: get_metrics(counts) for arm, counts in self._arms.items()},
            "budget_spent": cpm_cents_to_cost(self._budget_cents),
            # Once the pending bids have timed out.
            "learned": {
                "surplus": self._initial_outcome_count + self._arms["surplus"]["bids"],
                "rival": self._arms["rival"]["bids"],
            },
            "routing": self._routing_market.get_totals(),
            "rollout": self._rollout,
            "a_won_id": self._last_id,
        }


def run_initial_auctions(exchange, server):
    """Run auctions so that the store has both trained outcomes and pending bids."""
    exchange.run_auctions(server, 300)
    exchange.change_rollout(server)
    exchange.run_auctions(server, 300)
    wait_until(lambda: server.get_stats()["pending"] == 0)
    exchange.run_auctions(server, 40, exchange="slow")


def copy_files(source_directory, pattern, target_directory):
    target_directory.mkdir(exist_ok=True)
    for path in source_directory.glob(pattern):
        shutil.copy(path, target_directory)


def write_stopped_store(target_directory, work_directory, model_path, exchange):
    with ServerProcess(work_directory, CONFIG, "--model", model_path) as server:
        run_initial_auctions(exchange, server)
        # Replace the bid log's directory with a file, so that the unwritten rows remain in the state.
        (work_directory / "bids").rmdir()
        (work_directory / "bids").touch()
        assert server.get_stats()["pending"]
        server.stop()
    copy_files(work_directory, "bidshade.sqlite*", target_directory)


def write_killed_store(target_directory, work_directory, model_path, exchange):
    with ServerProcess(work_directory, CONFIG, "--model", model_path) as server:
        run_initial_auctions(exchange, server)
        server.kill()
        server.start()  # it writes a checkpoint now, and the next one after 10 s
        exchange.run_auctions(server, 60)
        exchange.run_auctions(server, 20, exchange="slow")
        assert server.get_stats()["pending"]
    assert (work_directory / "bidshade.sqlite-wal").stat().st_size
    copy_files(work_directory, "bidshade.sqlite*", target_directory)


def write_redis_store(target_directory, work_directory, model_path, exchange):
    with Fleet(work_directory, CONFIG) as fleet:
        for server in (fleet.create_server(), fleet.create_server()):
            server.options += ("--model", model_path)
            server.start()
        leader, follower = fleet.wait_for_leader(), fleet.get_follower()
        run_initial_auctions(exchange, leader)
        exchange.run_auctions(follower, 100)
        pending_bids = [exchange.request_bid(follower, exchange="slow") for _ in range(20)]
        wait_until(lambda: follower.get_stats()["bids"] == exchange.get_expected_stats()["totals"]["bids"])

        leader.kill()  # nothing is committed until its lease expires
        exchange.run_auctions(follower, 60)
        assert not follower.get_stats()["process"]["is_learner"]
        fleet.redis.kill()

        assert sum(exchange.send_notice(follower, bid) for bid in pending_bids)
        exchange.run_auctions(follower, 30)
        assert follower.get_stats()["process"]["spooled_bytes"]
        follower.kill()

        client = fleet.redis.start().client
        (target_directory / "redis").mkdir(parents=True)
        for key in client.scan_iter():
            if client.pttl(key) == -1:  # a key with a TTL would expire before the archive is read
                (target_directory / "redis" / quote(key)).write_bytes(client.dump(key))
    copy_files(follower.directory, "spool.sqlite*", target_directory)


def write_archive_contents(directory, work_directory):
    (directory / "models").mkdir(parents=True)
    models = {
        name: write_model(directory / "models" / f"{name}.bidshade", *model_settings)
        for name, model_settings in MODELS.items()
    }
    # A store also keeps the budgets of its initial model, so test initial models with and without a budget.
    budget_model_path, plain_model_path = (
        directory / "models" / f"{WARM_START}.bidshade",
        work_directory / "plain.bidshade",
    )
    Shader.load(budget_model_path).without_budgets().save(plain_model_path)
    stores = {}
    for name, write_store, model_path in (
        ("stopped", write_stopped_store, budget_model_path),
        ("killed", write_killed_store, plain_model_path),
        ("fleet", write_redis_store, plain_model_path),
    ):
        exchange = Exchange(models[WARM_START])
        write_store(directory / name, work_directory / name, model_path, exchange)
        stores[name] = exchange.get_expected_stats()
    expected = {"budget": BUDGET, "models": models, "router": write_router(directory / "router.bidshade")}
    expected |= {"config": CONFIG, "warm_start": WARM_START, "stores": stores}
    (directory / "expected.json").write_text(json.dumps(expected), encoding="utf-8")


def main(archive_path):
    if archive_path.exists():
        sys.exit(f"archive {archive_path} already exists and must not be replaced")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory) / "archive"
        write_archive_contents(directory, Path(temporary_directory))
        files = {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    for name, content in files.items():
        assert temporary_directory.encode() not in content, f"{name} holds a local path"
    with zipfile.ZipFile(archive_path, "w", zipfile.ZIP_DEFLATED, compresslevel=9) as archive:
        for name in sorted(files):
            archive.writestr(name.as_posix(), files[name])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
