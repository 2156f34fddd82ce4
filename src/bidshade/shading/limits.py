"""The caller's limits on a bid's price. `runtime.pricing` enforces them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from bidshade.core.errors import InputError
from bidshade.core.validation import validate_number

# The values of `Bid.binding_limit`, by the code that kernels return.
BINDING_LIMITS = (None, "floor", "value", "min_bid", "max_bid", "max_shade", "pace", "budget")
NO_LIMIT, FLOOR_LIMIT, VALUE_LIMIT, MIN_BID_LIMIT, MAX_BID_LIMIT, MAX_SHADE_LIMIT, PACE_LIMIT, BUDGET_LIMIT = range(8)


class KernelLimits(NamedTuple):
    """The fields of Limits as kernels receive them, with NaN for no limit."""

    min_bid: float
    max_bid: float
    max_shade: float


NO_LIMITS = KernelLimits(math.nan, math.nan, math.nan)


@dataclass(frozen=True)
class Limits:
    """A campaign's default limits on the price. An argument of `Shader.bid` overrides the limit of the same name.

    The floor and the value still bound a bid, and `max_bid` takes precedence over the two lower limits.

    Parameters
    ----------
    min_bid : float, optional
        The lowest CPM price to bid.
    max_bid : float, optional
        The highest CPM price to bid. An auction whose floor is higher gets no bid.
    max_shade : float, optional
        The largest fraction, from 0 to 1, to take off `current_bid`, or off the value if there is no current bid.

    Raises
    ------
    InputError
        If a limit is out of range, or `min_bid` exceeds `max_bid`.

    Examples
    --------
    >>> from bidshade import Shader
    >>> Shader("unshaded", limits={"spring": Limits(max_bid=2.0)}).bid(2.40, campaign="spring").price
    2.0
    """

    min_bid: float | None = None
    max_bid: float | None = None
    max_shade: float | None = None

    def __post_init__(self) -> None:
        for name, number in zip(KernelLimits._fields, self.to_kernel_limits(), strict=True):
            object.__setattr__(self, name, None if math.isnan(number) else number)

    def to_kernel_limits(self) -> KernelLimits:
        return override_limits(NO_LIMITS, self.min_bid, self.max_bid, self.max_shade)


def override_limits(
    defaults: KernelLimits, min_bid: float | None, max_bid: float | None, max_shade: float | None
) -> KernelLimits:
    """Validate the limits that are not None, and return them in place of those of `defaults`."""
    limits = KernelLimits(
        defaults.min_bid if min_bid is None else _validate_limit(min_bid, "min_bid", math.inf),
        defaults.max_bid if max_bid is None else _validate_limit(max_bid, "max_bid", math.inf),
        defaults.max_shade if max_shade is None else _validate_limit(max_shade, "max_shade", 1.0),
    )
    if min_bid is not None and max_bid is not None and limits.min_bid > limits.max_bid:
        raise create_limit_order_error(min_bid, max_bid)
    return limits


def create_limit_order_error(min_bid: float, max_bid: float) -> InputError:
    return InputError(f"min_bid must be at most max_bid, got {min_bid} and {max_bid}")


def _validate_limit(number: float, name: str, high: float) -> float:
    if type(number) is not float or not 0.0 <= number <= high:
        number = validate_number(number, name, 0, high)
    if number == math.inf:
        raise InputError(f"{name} must be finite, got {number}")
    return number
