"""Parsing, normalization and validation of the service's configuration file."""

import pytest

from bidshade import InputError
from bidshade.service.config import read_config

CANONICAL_CONFIG = """
holdout = 0.07
currency = "EUR"
[rollout]
mode = "shadow"
[rates]
JPY = 160.5
[exchanges.default]
timeout = 10
[exchanges."Börse"]
billing = true
auction = "first-price"
[budgets.007]
amount = 1250.5
start = 1767222000
"""


def load_config_text(tmp_path, text, encoding="utf-8"):
    (tmp_path / "config.toml").write_bytes(text.encode(encoding))
    return read_config(tmp_path / "config.toml")


@pytest.mark.parametrize(
    ("canonical", "variant"),
    [
        ("\n", "\r\n"),
        ("\nholdout", "\ufeffHoldout"),
        ("0.07", '"7%"'),
        ("0.07", '"0,07"'),
        ('"EUR"', '" eur "'),
        ("JPY", "jpy"),
        ("160.5", '"160,5"'),
        ('"shadow"', '"Shadow"'),
        ('"first-price"', '"First price"'),
        ("[exchanges.default]", "[exchanges.Default]"),
        ("true", '"yes"'),
        ("true", "1"),
        ("1250.5", '"€1,250.50"'),
        ("1250.5", '"1.250,50 €"'),
        ("1767222000", "2026-01-01T00:00:00+01:00"),
        ("1767222000", '"2025-12-31 23:00:00"'),
    ],
)
def test_loosely_formatted_settings_are_normalized(tmp_path, canonical, variant):
    assert load_config_text(tmp_path, CANONICAL_CONFIG.replace(canonical, variant)) == load_config_text(
        tmp_path, CANONICAL_CONFIG
    )


def test_exchanges_inherit_defaults_and_numeric_names_stay_strings(tmp_path):
    config = load_config_text(tmp_path, CANONICAL_CONFIG)
    assert (config.get_exchange_config("Börse").timeout, config.get_exchange_config("other").billing) == (10, None)
    assert [*config.budgets] == ["007"]


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("holdout = 10", "holdout"),
        ("holdout = 0,1", "line 1"),
        ("hold_out = 0.1", "hold_out"),
        ('[budgets.a]\namount = "1,250"', "amount.*1,250"),
        ('[budgets.a]\namount = "5%"', "amount"),
        ("[exchanges.a]\ntimout = 5", r"exchanges\.a.*timout"),
        ("[exchanges.a]\ntimeout = 0", "timeout"),
        ("[exchanges.a]\ntimeout = 7200", "longer than the horizon"),
        ('[exchanges.a]\nprice_unit = "pence"', "micros"),
        ('[exchanges.a]\nencryption_key = "abcd"', "must be set together"),
        ("[rates]\nEUR = 0", "rates"),
        ('[arms.holdout]\npolicy = "ts"', "cannot be named"),
        ('policy = "ts"\n[arms.a]\npolicy = "ts"', "not both"),
        ('public_url = "notices.example"', "https://"),
    ],
)
def test_invalid_setting_raises_a_specific_error(tmp_path, text, pattern):
    with pytest.raises(InputError, match=pattern):
        load_config_text(tmp_path, text)


def test_non_utf8_file_is_rejected(tmp_path):
    with pytest.raises(InputError, match="save the file as UTF-8"):
        load_config_text(tmp_path, CANONICAL_CONFIG, "cp1252")
