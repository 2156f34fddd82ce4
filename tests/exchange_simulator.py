"""Simulate exchanges that record their own billing and send a buyer notices with the faults set in a Scenario."""

import heapq
import math
import random
from dataclasses import dataclass, field, replace

import numpy as np

from bidshade import Budget, Shader

MIDNIGHT_TIMESTAMP = 1_800_057_600.0
HOUR_SECONDS, DAY_SECONDS = 3_600, 86_400
EMPTY_INTERVAL = (math.inf, math.inf)


@dataclass(frozen=True)
class Scenario:
    """A budget, a market, and the faults of its notices.

    Fields named `*_start`, and (start, end) intervals, are in periods. Delays are in seconds.
    `budget` is the amount as a fraction of `auctions * served * 0.9 / 1000`, approximately the default policy's
    unconstrained spend at `price_level` 1. Dropped, stopped and late notices affect only `faulty_exchanges`.
    """

    period: float = HOUR_SECONDS  # seconds
    auctions: int = 30_000  # per period
    periods: int = 1
    served: float = 1.0  # fraction of auction wins that are served and billed
    price_level: float = 1.0
    price_spread: float = 0.4  # the standard deviation of a placement's log price
    budget: float = 0.4
    goal: str | None = None
    max_overspend: float = 1.0
    policy: str = "landscape"
    second_price: bool = False
    delays: tuple = (1.0,)  # the median win delay of each exchange
    delay_spread: float = 0.5  # the standard deviation of the delay's logarithm
    loss_notices: bool = True
    batch_interval: float = 0.0  # seconds between deliveries of notices; 0 disables batching
    repeats: float = 0.0  # fraction of notices that are sent twice
    price_cycle: float = 0.0  # the amplitude of a daily cycle in log price
    price_change_start: float = math.inf
    price_factor: float = 0.5  # multiplies prices after `price_change_start`
    pause: tuple = EMPTY_INTERVAL  # the campaign does not bid in this interval
    faulty_exchanges: tuple = tuple(range(64))
    late_start: float = 0.0
    late_fraction: float = 0.0  # fraction of win notices delayed by a further `late_delay` after `late_start`
    late_delay: float = 0.0
    backlog_growth: float = 0.0  # seconds of delay added to all notices per second after `late_start`
    wins_buffered: tuple = EMPTY_INTERVAL  # win notices due in this interval are delivered at its end
    drop_start: float = 0.0
    dropped_wins: float = 0.0  # fraction of win notices dropped after `drop_start`
    dropped_losses: float = 0.0  # the same for loss notices
    wins_stop: tuple = EMPTY_INTERVAL  # wins in this interval are never reported
    losses_stop: tuple = EMPTY_INTERVAL  # the same for losses

    @property
    def amount(self):
        return round(self.budget * self.auctions * self.served * 0.9 / 1000, 5)

    @property
    def config(self):
        goal = f'goal = "{self.goal}"' if self.goal else ""
        return (
            f'policy = "{self.policy}"\n[exchanges.default]\ntrusted_prices = true\n[budgets.c]\n'
            f"amount = {self.amount}\nperiod = {int(self.period)}\nmax_overspend = {self.max_overspend}\n{goal}"
        )


@dataclass
class Ledger:
    """The exchanges' billing totals, and the alerts that the buyer reported during the run."""

    billed: np.ndarray  # per period, as a fraction of the budget's amount
    is_hard_limited: np.ndarray  # per period, whether the budget status reported the hard limit
    win_count: int = 0
    surplus: float = 0.0
    alerted_exchanges: set = field(default_factory=set)
    problem_kinds: set = field(default_factory=set)  # reported by the service's /healthz


class LibraryBuyer:
    """Adapts a `Shader` with one budget, "c", to `run_scenario`."""

    def __init__(self, scenario):
        budget = Budget(scenario.amount, scenario.period, goal=scenario.goal, max_overspend=scenario.max_overspend)
        self.shader = Shader(scenario.policy, budgets={"c": budget})

    def wait_until(self, timestamp):
        self.now = timestamp

    def place_bid(self, value, placement, exchange, auction):
        bid = self.shader.bid(value, placement, 0.0, {"exchange": exchange}, self.now, "c", auction=auction)
        return bid.price, bid

    def send_notice(self, bid, won, paid_price):
        self.shader.observe(bid, won, paid=paid_price if won else None)

    def get_status(self):
        return self.shader.budget_status("c")

    def get_problem_kinds(self):
        return set()


class ServiceBuyer:
    """Adapts a `SimulatedService` with one budget, "c", to `run_scenario`."""

    def __init__(self, service):
        self.service, self.wait_until = service, service.wait_until

    def place_bid(self, value, placement, exchange, auction):
        response = self.service.request_bid(
            value, placement=placement, exchange=exchange, campaign="c", auction=auction
        )
        return response["price"], response["id"]

    def send_notice(self, bid_id, won, paid_price):
        self.service.send_notice("win", bid_id, price=paid_price) if won else self.service.send_notice(
            "loss", bid_id, loss=102
        )

    def get_status(self):
        return self.service.get("/v1/budgets")["c"]

    def get_problem_kinds(self):
        return {problem["kind"] for problem in self.service.get("/healthz")["problems"]}


def run_scenario(buyer, scenario, seed=0):
    """Run `scenario` against `buyer` and return the Ledger. The exchanges are named x0, x1 and so on."""
    rng, auction_count = np.random.default_rng(seed), scenario.auctions * scenario.periods
    positions = np.sort(rng.uniform(0, scenario.periods, auction_count))
    placements = rng.integers(10, size=auction_count)
    prices = (
        np.linspace(0.6, 1.3, 10)[placements]
        * rng.lognormal(0, scenario.price_spread, auction_count)
        * scenario.price_level
    )
    delay_factors = rng.lognormal(0, scenario.delay_spread, auction_count)
    is_late = rng.random(auction_count) < scenario.late_fraction
    values, draws = (2.4 * rng.lognormal(0, 0.2, auction_count)).round(2), rng.random((auction_count, 3))
    exchanges = rng.integers(len(scenario.delays), size=auction_count)
    prices *= np.where(positions > scenario.price_change_start, scenario.price_factor, 1.0)
    prices *= np.exp(
        scenario.price_cycle * np.sin(2 * np.pi * (positions * scenario.period / DAY_SECONDS + rng.random()))
    )
    is_late &= (positions >= scenario.late_start) & np.isin(exchanges, scenario.faulty_exchanges)
    delays = np.array(scenario.delays)[exchanges] * delay_factors + scenario.late_delay * is_late
    ledger, notices = Ledger(np.zeros(scenario.periods), np.zeros(scenario.periods, bool)), []
    auction = "second-price" if scenario.second_price else "first-price"
    columns = (positions, values, placements.astype(str), exchanges, np.ceil(prices * 100) / 100, delays, draws)
    for index, row in enumerate(zip(*(column.tolist() for column in columns), strict=True)):
        position, value, placement, exchange, market_price, delay, (serve_draw, drop_draw, repeat_draw) = row
        now = MIDNIGHT_TIMESTAMP + position * scenario.period
        while notices and notices[0][0] <= now:
            arrival, _, *notice = heapq.heappop(notices)
            buyer.wait_until(arrival)
            buyer.send_notice(*notice)
        buyer.wait_until(now)
        if index % 500 == 499 and position > 0.1:  # at a cold start, late and missing wins are indistinguishable
            status = buyer.get_status()
            ledger.alerted_exchanges |= {
                name for name, exchange_status in status["exchanges"].items() if exchange_status["wins_unreported"]
            }
            ledger.problem_kinds |= buyer.get_problem_kinds()
            ledger.is_hard_limited[int(position)] |= status["held_back"] == "hard_limit"
        if scenario.pause[0] <= position < scenario.pause[1]:
            continue
        price, token = buyer.place_bid(value, placement, f"x{exchange}", auction)
        if not price:
            continue
        won = price >= market_price and serve_draw < scenario.served
        paid_price = market_price if scenario.second_price else price
        if won:
            ledger.billed[int(position)] += paid_price / 1000 / scenario.amount
            ledger.win_count, ledger.surplus = ledger.win_count + 1, ledger.surplus + value - paid_price
        if _is_reported(scenario, position, exchange, won, drop_draw):
            for copy_index in range(1 + (repeat_draw < scenario.repeats)):
                arrival = _get_arrival_time(
                    scenario, position, (delay if won else min(delay, 1.0)) * (1 + copy_index), won
                )
                heapq.heappush(notices, (arrival, (index, copy_index), token, won, paid_price))
    return ledger


def _is_reported(scenario, position, exchange, won, drop_draw):
    start, end = scenario.wins_stop if won else scenario.losses_stop
    dropped_fraction = (scenario.dropped_wins if won else scenario.dropped_losses) * (position >= scenario.drop_start)
    is_dropped = (start <= position < end or drop_draw < dropped_fraction) and exchange in scenario.faulty_exchanges
    return (won or scenario.loss_notices) and not is_dropped


def _get_arrival_time(scenario, position, delay, won):
    arrival = position + scenario.backlog_growth * max(position - scenario.late_start, 0) + delay / scenario.period
    if won and scenario.wins_buffered[0] <= arrival < scenario.wins_buffered[1]:
        arrival = scenario.wins_buffered[1]
    timestamp = MIDNIGHT_TIMESTAMP + arrival * scenario.period
    return timestamp + (-timestamp % scenario.batch_interval if scenario.batch_interval else 0.0)


def draw_healthy_scenario(seed):
    """Return a random scenario in which every notice arrives within the default horizon."""
    rng = random.Random(seed)
    period, served = rng.choice([HOUR_SECONDS, DAY_SECONDS, DAY_SECONDS]), rng.choice([1, 1, 0.3, 0.08])
    delay_choices = [0.2, 2, 10] if period == HOUR_SECONDS else [0.2, 2, 20, 120, 600]
    return Scenario(
        period=period,
        auctions=60_000,
        periods=3,
        served=served,
        price_level=rng.choice([1, 2.5]) if served == 1 else 1,
        budget=rng.choice([0.05, 0.1]) if served == 1 else rng.choice([0.1, 0.2, 0.3]),
        goal=rng.choice([None, "value"]),
        loss_notices=rng.choice([True, False]),
        delays=tuple(rng.choice(delay_choices) for _ in range(rng.choice([1, 1, 3]))),
        repeats=rng.choice([0, 0.2]),
        second_price=rng.choice([False, False, False, True]),
        price_cycle=rng.choice([0, 0, 0.1, 0.2]),
    )


def draw_faulty_scenario(seed):
    """Return a healthy scenario with one to three notice faults added, on one exchange or on all."""
    rng, scenario = random.Random(-seed - 1), draw_healthy_scenario(seed)
    start = rng.uniform(1.1, 1.9)
    outage = (start, start + rng.choice([0.2, 0.5, 2]))
    faults = [
        {"dropped_wins": rng.uniform(0.02, 1), "drop_start": start},
        {"dropped_losses": rng.uniform(0.02, 1), "drop_start": start, "loss_notices": True},
        {
            "late_start": rng.uniform(1.1, 1.9),
            "late_fraction": rng.uniform(0.1, 1),
            "late_delay": scenario.period * rng.uniform(0.01, 0.15),
        },
        {"wins_stop": outage, "losses_stop": rng.choice([outage, EMPTY_INTERVAL])},
    ]
    if len(scenario.delays) > 1:
        faults.append({"wins_stop": (0, math.inf), "faulty_exchanges": (0,)})
        scenario = replace(scenario, faulty_exchanges=rng.choice([(0,), (0, 1, 2)]))
    for fault in rng.sample(faults, rng.choice([1, 1, 2, 3])):
        scenario = replace(scenario, **fault)
    return scenario


def draw_slow_scenario(seed):
    """Return a scenario in which all notices arrive, but late or in batches, possibly with a pause or a backlog."""
    rng = random.Random(seed)
    period, start = rng.choice([HOUR_SECONDS, DAY_SECONDS]), rng.uniform(0.3, 1.6)
    delay = period * rng.choice([0.02, 0.04, 0.08])
    notice_options = [{"delays": (delay,), "delay_spread": rng.choice([0.1, 0.5, 1])}, {"batch_interval": delay}]
    event_options = [{}, {"pause": (start, start + 0.25)}, {"wins_buffered": (start, start + 0.25)}]
    return Scenario(
        period=period,
        auctions=60_000,
        periods=2,
        served=0.3,
        budget=rng.choice([0.05, 0.2]),
        goal=rng.choice([None, "value"]),
        loss_notices=rng.choice([True, False]),
        **rng.choice(notice_options) | rng.choice(event_options),
    )


def is_drop_observable(scenario):
    """Return False if wins are dropped, loss notices are incomplete, and the drop is under 50% or prices cycle."""
    has_all_losses = scenario.loss_notices and not scenario.dropped_losses and scenario.losses_stop == EMPTY_INTERVAL
    if has_all_losses or not (scenario.dropped_wins or scenario.wins_stop[0] not in (0, math.inf)):
        return True
    return not scenario.price_cycle and not 0 < scenario.dropped_wins < 0.5
