"""Sums of the bids on each path (one domain on one exchange), shared by the replay and the service."""

from typing import Any

from msgspec import Struct

# These two bound the memory and the checkpoint size of a long-running process.
_MAX_DOMAIN_COUNT, _MAX_STRATUM_COUNT = 1_000, 12
MAX_PRICE_TO_VALUE_RATIO = 2  # so that one win far above its value cannot dominate a path's sums


class PathSums(Struct, array_like=True, gc=False):
    """Sums over the bids of one stratum.

    `surplus_fraction` sums (value - price) / value over the wins, so that cheap and expensive inventory are comparable.
    """

    auction_count: float = 0.0
    win_count: float = 0.0
    surplus_fraction: float = 0.0
    surplus_fraction_squared: float = 0.0


Strata = dict[str, PathSums]  # by `format_stratum_key`
DomainPaths = dict[str, dict[str, Strata]]  # by domain and exchange


def format_stratum_key(placement: str, is_shaded: bool) -> str:
    """The first character is the bid's kind: "s" for a shading policy's bid, "c" for the control's."""
    return ("s" if is_shaded else "c") + placement


def compute_surplus_terms(price: Any, value: Any) -> tuple[Any, Any]:
    """Return what one win adds to `surplus_fraction` and `surplus_fraction_squared`. It takes scalars or arrays."""
    fraction = 1 - price / value
    return fraction, fraction * fraction


def record_path_bid(
    domains: DomainPaths, domain: str, exchange: str, stratum: str, price: float, value: float, is_served: bool
) -> None:
    """Add one bid to `domains`, unless `domain` is empty or `value` is 0.

    At _MAX_DOMAIN_COUNT domains, a new one evicts the half with the fewest bids. At _MAX_STRATUM_COUNT strata,
    a path's new placements share one stratum for each kind of bid.
    """
    if not (domain and value):
        return
    if (paths := domains.get(domain)) is None:
        if len(domains) >= _MAX_DOMAIN_COUNT:
            retained = sort_domains_by_bid_count(domains)[: _MAX_DOMAIN_COUNT // 2]
            domains.clear()
            domains.update(retained)
        paths = domains[domain] = {}
    strata = paths.get(exchange) or paths.setdefault(exchange, {})
    if (sums := strata.get(stratum)) is None:
        sums = strata.setdefault(stratum if len(strata) < _MAX_STRATUM_COUNT else stratum[0], PathSums())
    sums.auction_count += 1
    if is_served:
        fraction, fraction_squared = compute_surplus_terms(min(price, MAX_PRICE_TO_VALUE_RATIO * value), value)
        sums.win_count += 1
        sums.surplus_fraction += fraction
        sums.surplus_fraction_squared += fraction_squared


def sort_domains_by_bid_count(domains: DomainPaths) -> list[tuple[str, dict[str, Strata]]]:
    """Return the items of `domains`, in descending order of bid count."""
    return sorted(
        domains.items(),
        key=lambda item: -sum(sums.auction_count for strata in item[1].values() for sums in strata.values()),
    )
