"""Generate two feature-rich markets of different structure, with the optimal bid under the true distribution.

    python benchmarks/synthetic_markets.py own-a own-a.parquet --seed 0

own-a: the price is the highest of a Poisson number of Weibull bids, some rounded up to a multiple of 0.25.
own-b: the price is a mixture over hidden audience segments, each with a separate heavy-tailed mode.

Effect sizes are invented. Prices are CPM, on a tick of 0.01. `oracle_bid` is NaN where no bid has a positive
expected surplus, and no policy may see it. Every column that is not in RESERVED_COLUMNS is a feature.
"""

import argparse
import math

import numba
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

RESERVED_COLUMNS = ("timestamp", "value", "market_price", "floor", "placement", "oracle_bid")
START_SECONDS = 1_772_409_600  # Monday 2 March 2026, 00:00 UTC
TICKS_PER_UNIT = 100
ROUND_STEP_TICKS = 25
SEGMENT_COUNT = 4


@numba.njit
def compute_poisson_win_probability(bid, parameters):
    """Return P(no competitor bids above `bid`). The competitors above a price are a thinned Poisson process."""
    rate, scale, shape, round_fraction = parameters[0], parameters[1], parameters[2], parameters[3]
    exact = math.exp(-((bid / scale) ** shape))
    rounded = math.exp(-((bid // ROUND_STEP_TICKS * ROUND_STEP_TICKS / scale) ** shape))
    return math.exp(-rate * (exact + round_fraction * (rounded - exact)))


@numba.njit
def compute_mixture_win_probability(bid, parameters):
    """Return the mixture's CDF at `bid`. `parameters` holds the segments' weights, locations and scales.

    A segment's log price follows Student's t distribution with 2 degrees of freedom.
    """
    probability, log_bid = 0.0, math.log(bid)
    for segment in range(SEGMENT_COUNT):
        distance = (log_bid - parameters[SEGMENT_COUNT + segment]) / parameters[2 * SEGMENT_COUNT + segment]
        probability += parameters[segment] * (0.5 + 0.5 * distance / math.sqrt(2 + distance**2))
    return probability


@numba.njit
def find_oracle_bids(compute_win_probability, parameters, value, floor):
    """Return the exact bid with the highest expected surplus in each row. All prices are in ticks."""
    best_bids = np.full(len(value), np.nan)
    for row in range(len(value)):
        bid, best_surplus = np.ceil(value[row]) - 1, 0.0
        while bid >= max(floor[row], 1):
            probability = compute_win_probability(bid, parameters[row])
            if probability == 0:
                break
            if (value[row] - bid) * probability > best_surplus:
                best_bids[row], best_surplus = bid, (value[row] - bid) * probability
            # A lower bid has no higher probability, so it needs a margin of best_surplus / probability.
            bid = min(bid - 1, np.floor(value[row] - best_surplus / probability))
    return best_bids


def draw_ranks(rng, category_count, exponent, row_count, offset=1):
    """Return category indexes whose frequency is proportional to (index + offset) ** -exponent."""
    weights = (np.arange(category_count) + offset) ** -float(exponent)
    return rng.choice(category_count, row_count, p=weights / weights.sum())


def format_categories(prefix, codes, is_missing=None):
    return pc.binary_join_element_wise(prefix, pa.array(codes, mask=is_missing).cast(pa.string()), "-")


def build_table(days, log_value, floor, competitor_bid, placement, features, compute_win_probability, parameters):
    """Convert from ticks to CPM, and add `oracle_bid`."""
    value = np.exp(log_value).round(2)
    oracle_bid = find_oracle_bids(compute_win_probability, parameters, value, floor)
    microseconds = ((START_SECONDS + days * 86_400) * 1e6).astype(np.int64)
    return pa.table(
        {
            "timestamp": pa.array(microseconds, pa.timestamp("us")),
            "value": (value / TICKS_PER_UNIT).round(4),
            "market_price": np.maximum(np.ceil(competitor_bid), np.maximum(floor, 1)) / TICKS_PER_UNIT,
            "floor": floor / TICKS_PER_UNIT,
            "placement": format_categories("slot", placement),
            **features,
            "oracle_bid": oracle_bid / TICKS_PER_UNIT,
        }
    )


def generate_poisson_market(row_count=1_200_000, day_count=6, seed=0):
    """Return a market whose 12 features affect the competitors' count and bids. The oracle wins 10 to 15%."""
    effect_rng, rng = np.random.default_rng([seed, 10]), np.random.default_rng([seed, 11])
    placement_count, domain_count = 60_000, 6_000
    counts = {"exchange": 8, "country": 20, "device_type": 3, "browser": 6, "position": 4, "size": 7}
    counts |= {"vertical": 24, "domain": domain_count}

    days = np.sort(rng.uniform(0, day_count, row_count))
    placement = draw_ranks(rng, placement_count, 1.15, row_count, offset=12)
    codes = {name: draw_ranks(rng, counts[name], 0.8, row_count) for name in list(counts)[:4]}
    for name in ("position", "size", "domain"):
        codes[name] = draw_ranks(effect_rng, counts[name], 0.6, placement_count)[placement]
    codes["vertical"] = effect_rng.integers(counts["vertical"], size=domain_count)[codes["domain"]]
    viewability = rng.beta(3, 2, row_count).round(4)
    cookie_age_days = rng.lognormal(2, 1.4, row_count).round(4)
    scroll_depth = rng.random(row_count).round(4)
    intent_score = rng.gamma(2, 0.5, row_count).round(4)

    def draw_effect(std, *names):
        effects = effect_rng.normal(0, std, [counts[name] for name in names])
        effect = effects[tuple(codes[name] for name in names)]
        return effect - effect.mean()

    quality = draw_effect(0.3, "domain") + draw_effect(0.25, "country") + draw_effect(0.15, "size")
    log_value = math.log(180) + quality + 0.35 * (intent_score - 1) + 0.5 * (viewability - 0.6)
    log_value += rng.normal(0, 0.35, row_count)

    # Competing campaigns start and stop by vertical, so each rate is constant for 36 hours and then jumps.
    period = (days / 1.5 + codes["vertical"] / counts["vertical"]).astype(int)
    log_rate = 1.3 + draw_effect(0.35, "domain") + draw_effect(0.25, "exchange")
    log_rate += draw_effect(0.25, "vertical", "device_type") + draw_effect(0.2, "browser")
    log_rate += 0.5 * (viewability > 0.7) - 0.7 * (cookie_age_days < 1)
    log_rate += draw_effect(0.25, "exchange") * (np.log1p(cookie_age_days) - 2)
    log_rate += effect_rng.normal(0, 0.15, (day_count + 2, counts["vertical"]))[period, codes["vertical"]]
    log_rate -= 0.3 * (days % 1 > 0.8)  # competitors exhaust their daily budgets
    log_scale = math.log(215) + quality + effect_rng.normal(0, 0.15, placement_count)[placement]
    log_scale += draw_effect(0.15, "position", "size") + draw_effect(0.12, "exchange", "country")
    log_scale += 0.25 * np.sin(1.5 * math.tau * scroll_depth)
    log_scale += (0.3 + draw_effect(0.2, "device_type")) * (np.minimum(intent_score, 2.5) - 1)
    rate, scale = np.exp(log_rate), np.exp(log_scale)
    shape = 1.8 * np.exp(draw_effect(0.2, "vertical"))
    round_fraction = effect_rng.uniform(0.1, 0.6, counts["exchange"])[codes["exchange"]]

    def draw_highest_bid(competitor_rate):
        """Sample the maximum of N Weibull bids through the minimum of N uniform survival probabilities."""
        competitor_count = rng.poisson(competitor_rate)
        survival = rng.beta(1, np.maximum(competitor_count, 1))
        return scale * (-np.log(survival)) ** (1 / shape) * (competitor_count > 0)

    rounded_bid = np.ceil(draw_highest_bid(rate * round_fraction) / ROUND_STEP_TICKS) * ROUND_STEP_TICKS
    competitor_bid = np.maximum(draw_highest_bid(rate * (1 - round_fraction)), rounded_bid)
    floor = effect_rng.choice([0.0, 10.0, 25.0, 50.0, 100.0], domain_count)[codes["domain"]]
    features = {name: format_categories(name, code) for name, code in codes.items()}
    features |= {"viewability": viewability, "cookie_age_days": cookie_age_days}
    features |= {"scroll_depth": scroll_depth, "intent_score": intent_score}
    parameters = np.column_stack([rate, scale, shape, round_fraction])
    return build_table(
        days, log_value, floor, competitor_bid, placement, features, compute_poisson_win_probability, parameters
    )


def generate_segment_market(row_count=1_200_000, day_count=6, seed=0):
    """Return a market with 28 features, the last 14 noise, some with missing values. The oracle wins 5 to 10%."""
    effect_rng, rng = np.random.default_rng([seed, 20]), np.random.default_rng([seed, 21])
    placement_count, rank = 150_000, 3
    counts = {"exchange": 5, "country": 40, "device_type": 4, "os": 6, "language": 15, "age_group": 7}
    counts |= {"carrier": 300, "domain": 20_000, "genre": 30}

    days = np.sort(rng.uniform(0, day_count, row_count))
    placement = draw_ranks(rng, placement_count, 0.95, row_count, offset=3)
    codes = {name: draw_ranks(rng, counts[name], 1.1, row_count) for name in list(counts)[:7]}
    codes["domain"] = draw_ranks(effect_rng, counts["domain"], 0.7, placement_count)[placement]
    codes["genre"] = effect_rng.integers(counts["genre"], size=counts["domain"])[codes["domain"]]
    is_anonymous = rng.random(row_count) < 0.3
    codes["age_group"][is_anonymous] = 0
    past_spend = (rng.lognormal(2, 1.2, row_count) * (rng.random(row_count) < 0.35)).round(3)
    affinity = (rng.standard_normal(row_count) * ~is_anonymous).round(4)
    sentiment = rng.uniform(-1, 1, row_count).round(4)
    price_trend = rng.laplace(0, 0.5, row_count).round(4)
    completion_rate = rng.beta(0.6, 0.6, row_count).round(2)

    def draw_vectors(name, width):
        vectors = effect_rng.standard_normal((counts[name], width))[codes[name]]
        return vectors - vectors.mean(axis=0)

    def draw_effect(std, name):
        return std * draw_vectors(name, 1)[:, 0]

    # The segment is hidden: the features change only its probability, so each win curve has several steps.
    logits = np.array([-1.6, 0, 0.4, -0.4]) + 0.5 * draw_vectors("age_group", SEGMENT_COUNT)
    logits += 0.5 * draw_vectors("genre", SEGMENT_COUNT) + 0.3 * draw_vectors("os", SEGMENT_COUNT)
    logits += np.outer(0.6 * affinity + 0.3 * np.log1p(past_spend) - 0.8 * is_anonymous, [-1, -0.3, 0.3, 1])
    weights = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)

    quality = draw_effect(0.35, "country") + draw_effect(0.25, "domain") + 0.4 * (completion_rate - 0.5)
    log_value = math.log(110) + quality + 0.2 * affinity + 0.1 * np.log1p(past_spend)
    log_value += draw_effect(0.15, "genre") + rng.normal(0, 0.3, row_count)
    supply = draw_vectors("domain", rank) + draw_vectors("genre", rank) + draw_vectors("exchange", rank)
    demand = draw_vectors("country", rank) + draw_vectors("device_type", rank)
    demand += draw_vectors("language", rank)
    location = math.log(250) + quality + 0.07 * (supply * demand).sum(axis=1)
    location += draw_effect(0.2, "domain") + draw_effect(0.12, "carrier") + draw_effect(0.1, "exchange")
    location += effect_rng.normal(0, 0.15, placement_count)[placement]
    location += 0.25 * np.tanh(price_trend) + 0.3 * np.minimum(sentiment, 0) + 0.12 * affinity * sentiment
    location += draw_effect(0.12, "genre") * np.cos(math.tau * days / 7) + 0.1 * np.cos(2 * math.tau * days)
    locations = location[:, None] + np.array([-1.1, -0.25, 0.45, 1.3])
    scales = np.outer(np.exp(draw_effect(0.2, "device_type")), [0.12, 0.1, 0.15, 0.3])

    segment = (rng.random((row_count, 1)) > weights.cumsum(axis=1)[:, :-1]).sum(axis=1)
    selected = (np.arange(row_count), segment)
    log_bid = locations[selected] + scales[selected] * rng.standard_t(2, row_count)
    competitor_bid = np.exp(log_bid.clip(-5, math.log(1e6)))  # the limit is far above every value
    # Two exchanges set a floor for each auction.
    floor = np.rint(35 * np.exp(quality + rng.normal(0, 0.4, row_count))) * (codes["exchange"] % 2)

    features = {
        name: format_categories(name, code, is_anonymous if name == "age_group" else None)
        for name, code in codes.items()
    }
    features |= {"past_spend": past_spend, "affinity": pa.array(affinity, mask=is_anonymous)}
    features |= {"sentiment": sentiment, "price_trend": price_trend, "completion_rate": completion_rate}
    for index, category_count in enumerate((2, 3, 8, 20, 60, 1_000, 50_000)):
        noise_codes = draw_ranks(rng, category_count, 0.9, row_count)
        is_missing = rng.random((2, row_count)) < 0.15 * (index % 3)
        features[f"noise_category_{index}"] = format_categories("noise", noise_codes, is_missing[0])
        noise = rng.standard_normal(row_count)
        noise = (noise, np.exp(2 * noise), np.maximum(noise, 0), 1000 * noise)[index % 4]
        features[f"noise_number_{index}"] = pa.array(noise.round(4), mask=is_missing[1])
    parameters = np.hstack([weights, locations, scales])
    return build_table(
        days, log_value, floor, competitor_bid, placement, features, compute_mixture_win_probability, parameters
    )


MARKET_GENERATORS = {"own-a": generate_poisson_market, "own-b": generate_segment_market}


def write_market():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("market", choices=MARKET_GENERATORS)
    parser.add_argument("output", help="path of the Parquet file to write")
    parser.add_argument("--rows", type=int, default=1_200_000)
    parser.add_argument("--days", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    table = MARKET_GENERATORS[arguments.market](arguments.rows, arguments.days, arguments.seed)
    pq.write_table(table, arguments.output)
    win_rate = np.mean(table["oracle_bid"].to_numpy() >= table["market_price"].to_numpy())
    print(f"Wrote {len(table):,} auctions to {arguments.output}; oracle_bid wins {win_rate:.1%}")


if __name__ == "__main__":
    write_market()
