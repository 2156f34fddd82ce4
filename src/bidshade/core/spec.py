"""Parsing of policy specifications such as `d-ts:target=0.8,threshold=5000`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol, TypeVar

from bidshade.core.errors import InputError


@dataclass(frozen=True)
class Parameter:
    """The default and the valid values of a policy parameter. Kernels receive the value as a float.

    Parameters
    ----------
    default : float
        The value if the specification omits the parameter. With `choices`, an index into them.
    low, high : float, default 0 and 1e15
        The inclusive range of valid values.
    whole : bool, default False
        Whether the value must be an integer.
    choices : tuple of str, default ()
        If not empty, the specification must name one of these, and the value is its index. `low`, `high` and
        `whole` are then ignored.

    Examples
    --------
    >>> Parameter(0, choices=("slow", "fast")).parse_value("fast")
    1.0
    """

    default: float
    low: float = 0.0
    high: float = 1e15
    whole: bool = False
    choices: tuple[str, ...] = ()

    def is_valid(self, number: float) -> bool:
        """Return whether `number` is a valid value, or a valid index into `choices`."""
        if self.choices:
            return number in range(len(self.choices))
        return self.low <= number <= self.high and (number.is_integer() or not self.whole)

    def parse_value(self, text: str) -> float:
        """Return the value that `text` specifies. Raise InputError, stating the valid values, if it is invalid."""
        if self.choices:
            if text not in self.choices:
                raise InputError(f"must be one of {', '.join(self.choices)}")
            return float(self.choices.index(text))
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if not self.is_valid(number):
            raise InputError(f"must be {'an integer' if self.whole else 'a number'} from {self.low:g} to {self.high:g}")
        return number


class Parameterised(Protocol):
    """A shading or routing policy, as far as `parse_spec` needs it."""

    @property
    def parameters(self) -> Mapping[str, Parameter]: ...


PolicyType = TypeVar("PolicyType", bound=Parameterised)


def parse_policy_name(spec: str) -> str:
    return spec.partition(":")[0].strip().lower()


def parse_spec(spec: str, registry: Mapping[str, PolicyType]) -> tuple[PolicyType, dict[str, float]]:
    """Return the policy that `spec` names in `registry`, and all its parameter values, including defaults."""
    if not isinstance(spec, str):
        raise InputError(f"policy must be a string, got {spec!r}")
    name, assignments = parse_policy_name(spec), spec.lower().partition(":")[2]
    if name not in registry:
        raise InputError(f"unknown policy {name!r}; choose from {', '.join(registry)}")
    parameters = registry[name].parameters
    overrides: dict[str, float] = {}
    for assignment in filter(str.strip, assignments.split(",")):
        key, _, text = (token.strip() for token in assignment.partition("="))
        if key not in parameters:
            raise InputError(f"{name} has no parameter {key!r}; valid parameters: {', '.join(parameters) or 'none'}")
        if key in overrides:
            raise InputError(f"{spec!r} sets {key} twice")
        try:
            overrides[key] = parameters[key].parse_value(text)
        except InputError as error:
            raise InputError(f"{name}: {key} {error}, got {text!r}") from None
    return registry[name], {key: float(parameter.default) for key, parameter in parameters.items()} | overrides
