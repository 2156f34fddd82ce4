from types import SimpleNamespace

import pytest

from bidshade import InputError
from bidshade.core.spec import Parameter, parse_spec

PARAMETERS = {
    "ratio": Parameter(0.5, 0, 1),
    "window": Parameter(10, 1, whole=True),
    "mode": Parameter(0, choices=("slow", "fast")),
}
REGISTRY = {"some": SimpleNamespace(parameters=PARAMETERS), "plain": SimpleNamespace(parameters={})}


def test_omitted_parameters_take_defaults():
    assert parse_spec("some", REGISTRY) == (REGISTRY["some"], {"ratio": 0.5, "window": 10, "mode": 0})


def test_spec_ignores_case_spaces_and_trailing_comma():
    _, parameters = parse_spec(" Some : window = 1e3, MODE=Fast,", REGISTRY)
    assert parameters == {"ratio": 0.5, "window": 1_000, "mode": 1}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("other", "unknown policy 'other'; choose from some, plain"),
        ("some:rate=1", "no parameter 'rate'; valid parameters: ratio, window, mode"),
        ("plain:rate=1", "valid parameters: none"),
        ("some:ratio=0.1,ratio=0.2", "sets ratio twice"),
        ("some:ratio=2", "ratio must be a number from 0 to 1"),
        ("some:ratio=nan", "ratio must be a number"),
        ("some:ratio", "ratio must be a number"),
        ("some:window=2.5", "window must be an integer"),
        ("some:mode=1", "mode must be one of slow, fast"),
        (None, "policy must be a string"),
    ],
)
def test_invalid_spec_is_rejected_with_cause(spec, message):
    with pytest.raises(InputError, match=message):
        parse_spec(spec, REGISTRY)
