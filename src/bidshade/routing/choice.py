"""The Choice class, the result of `Router.choose`."""

from collections.abc import Iterable

from bidshade.core.errors import InputError
from bidshade.core.validation import validate_integer
from bidshade.routing.arm_statistics import BID_FLAG, IMPRESSION_FLAG, PRICE_FLAG

_allocate_instance = object.__new__


class Choice:
    """The exchanges to try for one request, and a record of what has been reported for them.

    `Choice(choice.order, choice.reported)` rebuilds a choice from plain data, in any process.

    Parameters
    ----------
    order : iterable of str
        Distinct exchange names.
    reported : int, default 0
        The `reported` attribute of the choice to rebuild.

    Attributes
    ----------
    exchange : str or None
        The first exchange of `order`. None means do not buy: the `knapsack` policy has spent its budget.
    order : tuple of str
        The cascade: try each exchange in turn until one gives a click. Only `cc-ucb` lists more than one.
    reported : int
        A bit mask of what `Router.observe` has counted, so that nothing is counted twice.

    Raises
    ------
    InputError
        If a name is empty or repeated, or `reported` is not an integer >= 0.
    """

    __slots__ = ("exchange", "order", "reported")

    def __init__(self, order: Iterable[str], reported: int = 0) -> None:
        self.order = validate_exchange_names(order)
        self.exchange = self.order[0] if self.order else None
        self.reported = validate_integer(reported, "reported", 0)

    @staticmethod
    def create_unchecked(order: tuple[str, ...]) -> "Choice":
        """Create a choice from valid names, skipping validation, which would take as long as choosing."""
        choice = _allocate_instance(Choice)
        choice.order, choice.exchange, choice.reported = order, order[0] if order else None, 0
        return choice

    @classmethod
    def bought(cls, exchange: str) -> "Choice":
        """Create a choice for reporting a click whose original choice was not stored.

        Parameters
        ----------
        exchange : str
            The exchange on which the impression was bought.

        Returns
        -------
        Choice
            A choice whose bid, impression and price are marked as reported, so that only a click is counted.
        """
        return cls([exchange], BID_FLAG | IMPRESSION_FLAG | PRICE_FLAG)

    def __reduce__(self) -> tuple[type, tuple[tuple[str, ...], int]]:
        return Choice, (self.order, self.reported)

    def __repr__(self) -> str:
        return f"Choice({self.order!r}, reported={self.reported})"


def validate_exchange_names(names: Iterable[str]) -> tuple[str, ...]:
    """Return `names` as a tuple. Raise InputError unless they are distinct, non-empty strings."""
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise InputError(f"exchanges must be a list of names, got {names!r}")
    unique_names: dict[str, None] = {}
    for name in names:
        if not isinstance(name, str) or not name:
            raise InputError(f"an exchange name must be a non-empty string, got {name!r}")
        if name in unique_names:
            raise InputError(f"exchange {name!r} is listed twice")
        unique_names[str(name)] = None
    return tuple(unique_names)
