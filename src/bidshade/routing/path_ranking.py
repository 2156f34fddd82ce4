"""Ranking of each domain's paths (its exchanges) by surplus per bid, with a recommendation of which to drop.

The bids come from separate requests, so paths are compared within strata: by placement where they have most placements
in common, and never a shading policy's bids with the control's.
"""

import math
from collections.abc import Mapping
from statistics import NormalDist, fmean
from typing import Any

from msgspec.structs import astuple

from bidshade.core.statistics import Estimate
from bidshade.routing.path_sums import DomainPaths, PathSums, Strata, sort_domains_by_bid_count

MIN_DROP_CONFIDENCE = 0.9
# The prior: a path is as good as the best or, at these odds, has one of these relative shortfalls in surplus.
_PRIOR_SURPLUS_GAPS = (0.1, 0.2, 0.3, 0.45, 0.6, 0.9)
_PRIOR_ODDS_WORSE = 0.15
_BIDDING_NOISE_STDDEV = 0.06  # of the gap between equal paths, which arises because the model learns each separately
_MIN_AUCTION_COUNT, _MIN_WIN_COUNT = 30, 10  # for a comparison
_CHEAPER_PRICE_MARGIN = 0.05  # as a fraction of the value


def rank_paths(domain: str, paths: Mapping[str, Strata]) -> list[dict[str, Any]]:
    """Return one row for each path, best first. docs/exchanges.md lists the fields.

    A path that wins less often than the best, but pays clearly less when it wins, is not marked `drop`.
    """
    totals = {name: _sum_strata(strata) for name, strata in paths.items()}
    reference, *candidates = sorted(paths, key=lambda name: -totals[name].win_count)
    gaps = {name: _estimate_surplus_gap(paths[name], paths[reference]) for name in candidates}
    gaps[reference] = Estimate(0.0)
    order = sorted(paths, key=lambda name: (totals[name].win_count < _MIN_WIN_COUNT, gaps[name].mean_or_none or 0.0))
    best, rows = totals[order[0]], []
    for rank, name in enumerate(order, start=1):
        sums, confidence = totals[name], None
        if rank > 1 and best.win_count >= _MIN_WIN_COUNT and sums.auction_count >= _MIN_AUCTION_COUNT:
            confidence = _compute_worse_probability(_estimate_surplus_gap(paths[name], paths[order[0]]), len(order))
        is_cheaper = (
            min(sums.win_count, best.win_count) >= _MIN_WIN_COUNT
            and sums.surplus_fraction / sums.win_count > best.surplus_fraction / best.win_count + _CHEAPER_PRICE_MARGIN
        )
        rows.append(
            {
                "domain": domain,
                "exchange": name,
                "rank": rank,
                "auctions": round(sums.auction_count),
                "win_rate": sums.win_count / sums.auction_count,
                "price_share": 1 - sums.surplus_fraction / sums.win_count if sums.win_count else None,
                "kept_share": sums.surplus_fraction / sums.auction_count,
                "confidence_worse": confidence,
                "drop": (confidence or 0.0) >= MIN_DROP_CONFIDENCE and not is_cheaper,
            }
        )
    return rows


def rank_domain_paths(domains: DomainPaths, max_domain_count: int | None = None) -> list[dict[str, Any]]:
    """Return the rows of `rank_paths` for the `max_domain_count` busiest domains that have several paths."""
    multi_path_domains = [(domain, paths) for domain, paths in sort_domains_by_bid_count(domains) if len(paths) > 1]
    return [row for domain, paths in multi_path_domains[:max_domain_count] for row in rank_paths(domain, paths)]


def _sum_strata(strata: Strata, kind: str = "") -> PathSums:
    """Sum the strata whose key starts with `kind` (see `format_stratum_key`), or by default all of them."""
    addends = (astuple(sums) for stratum, sums in strata.items() if stratum.startswith(kind))
    return PathSums(*map(sum, zip(*addends, strict=True)))


def _estimate_surplus_gap(path: Strata, reference: Strata) -> Estimate:
    """Estimate the fraction by which the surplus per bid of `path` is below that of `reference`.

    Strata are combined with Mantel-Haenszel weights. The mean is NaN if `reference` has no surplus in a common stratum.
    """
    pairs = [(sums, reference[stratum]) for stratum, sums in path.items() if stratum in reference]
    # If under half of the bids are on common placements, as when each exchange has its own names, pool the placements.
    if 2 * sum(sums.auction_count for sums, _ in pairs) < _sum_strata(path).auction_count:
        kinds = {stratum[0] for stratum in path} & {stratum[0] for stratum in reference}
        pairs = [(_sum_strata(path, kind), _sum_strata(reference, kind)) for kind in kinds]
    path_surplus = reference_surplus = variance = 0.0
    for sums, reference_sums in pairs:
        count = sums.auction_count + reference_sums.auction_count
        weight = sums.auction_count * reference_sums.auction_count / count
        mean = (sums.surplus_fraction + reference_sums.surplus_fraction) / count
        mean_square = (sums.surplus_fraction_squared + reference_sums.surplus_fraction_squared) / count
        path_surplus += weight * sums.surplus_fraction / sums.auction_count
        reference_surplus += weight * reference_sums.surplus_fraction / reference_sums.auction_count
        variance += weight * max(mean_square - mean * mean, 0.0) * count / (count - 1)
    if reference_surplus > 0:
        return Estimate(1 - path_surplus / reference_surplus, math.sqrt(variance) / reference_surplus)
    return Estimate(math.nan)


def _compute_worse_probability(gap: Estimate, path_count: int) -> float | None:
    """Return the posterior probability that a path is worse than the best, or None if `gap` is unknown.

    The odds are divided by `path_count - 1`, because any of the other paths could have ranked first at random.
    """
    if gap.mean_or_none is None:
        return None
    likelihood = NormalDist(gap.mean, math.hypot(gap.standard_error, _BIDDING_NOISE_STDDEV))
    worse_weight = _PRIOR_ODDS_WORSE * fmean(map(likelihood.pdf, _PRIOR_SURPLUS_GAPS))
    return worse_weight / (worse_weight + (path_count - 1) * likelihood.pdf(0.0) + 1e-300)
