"""The schema and parser of the service's TOML configuration file. docs/service.md describes every setting."""

import base64
import binascii
import math
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from bidshade.budgeting.budget import MAX_OVERSPEND, Budget, validate_distinct_campaigns
from bidshade.budgeting.controller import MAX_PACING_MULTIPLIER
from bidshade.core.errors import InputError
from bidshade.logs.options import PRICE_UNITS
from bidshade.logs.settings import LOG_TABLE_NAME
from bidshade.service.config_normalization import normalize_setting
from bidshade.shading.limits import create_limit_order_error

Proportion = Annotated[float, Meta(ge=0, le=1)]
PositiveFloat = Annotated[float, Meta(gt=0, le=1e12)]
UnixSeconds = Annotated[int, Meta(ge=0, le=10**10)]
PeriodSeconds = Annotated[int, Meta(ge=1, le=10**10)]
MoneyAmount = Annotated[float, Meta(ge=0, le=1e12)]
OverspendFraction = Annotated[float, Meta(ge=0, le=MAX_OVERSPEND)]
Price = Annotated[float, Meta(ge=0, le=1e21)]
Pace = Annotated[float, Meta(ge=0, le=MAX_PACING_MULTIPLIER)]
TrialNumber = Annotated[int, Meta(ge=0, le=10**9)]
API_KEY_ENV_VAR = "BIDSHADE_API_KEY"
DEFAULT_EXCHANGE = "default"
DEFAULT_TIMEOUT_SECONDS = 30.0
# Pseudo-arms under which results are also aggregated: the control group, then traffic outside the experiment.
RESERVED_ARMS = ("holdout", "not-rolled-out", "shadow", "passed-through", "shadow-explored")
HOLDOUT_ARM, NOT_ROLLED_OUT_ARM, SHADOW_ARM, PASSED_THROUGH_ARM, SHADOW_EXPLORED_ARM = RESERVED_ARMS
RolloutMode = Literal["shade", "shadow", "off"]


class ConfigSection(Struct, forbid_unknown_fields=True, frozen=True, kw_only=True):
    """Base class of the configuration's tables. An unknown key is an error."""


class ArmConfig(ConfigSection, frozen=True):
    """An `[arms.NAME]` table: a policy specification and its relative fraction of the traffic."""

    policy: str
    weight: PositiveFloat = 1.0


class ExchangeConfig(ConfigSection, frozen=True):
    """An `[exchanges.NAME]` table: one exchange's auction type and notice format."""

    # The minimum number of seconds before a bid with no notice counts as lost.
    timeout: Annotated[float, Meta(gt=0, le=86_400)] = DEFAULT_TIMEOUT_SECONDS
    auction: Literal["first-price", "second-price"] = "second-price"  # used if a request has no `at`
    billing: bool | None = None  # None: record every win, and train on billing notices if the exchange sends them
    price_unit: str = "cpm"
    loss_price_is_min_to_win: bool = False
    notice_currency: str | None = None  # None: the currency of the bid
    price_macro: str = "${AUCTION_PRICE}"
    min_to_win_macro: str = "${AUCTION_MIN_TO_WIN}"
    # True if notices come from the exchange's own servers, so that their prices may lower a budget's charge.
    # None acts as False, and health then reports prices that are below the charge.
    trusted_prices: bool | None = None
    google: bool = False
    encryption_key: str | None = None
    integrity_key: str | None = None

    def __post_init__(self) -> None:
        if self.price_unit not in PRICE_UNITS:
            raise ValueError(f"price_unit must be one of {', '.join(PRICE_UNITS)}, got {self.price_unit!r}")
        for macro in (self.price_macro, self.min_to_win_macro):
            if not re.fullmatch(r"[$%{\[][\w$%{}\[\]:.-]{2,80}", macro, re.ASCII):
                raise ValueError(f"price_macro and min_to_win_macro must look like ${{MIN_BID_TO_WIN}}, got {macro!r}")
        if bool(self.encryption_key) != bool(self.integrity_key):
            raise ValueError("encryption_key and integrity_key must be set together")
        try:
            self.decode_price_keys()
        except binascii.Error:
            raise ValueError("encryption_key and integrity_key must be URL-safe Base64") from None

    def decode_price_keys(self) -> list[bytes]:
        """Return the encryption key and the integrity key, or an empty list if they are not set."""
        return [base64.urlsafe_b64decode(f"{key}==") for key in (self.encryption_key, self.integrity_key) if key]


class BudgetConfig(ConfigSection, frozen=True):
    """A `[budgets.CAMPAIGN]` table. `amount` is money per period, which is CPM / 1000."""

    amount: MoneyAmount | None = None
    period: PeriodSeconds = 86_400
    start: UnixSeconds = 0
    goal: str | None = None
    timezone: str | None = None
    end: UnixSeconds | None = None
    max_overspend: OverspendFraction = 1.0

    def __post_init__(self) -> None:
        if self.amount is None and self.goal is None:
            raise ValueError("a budget needs an amount, a goal or both")
        self.to_budget(1)  # `Budget` validates the other fields

    def to_budget(self, horizon: float) -> Budget:
        """Return the `Budget`, with a maximum notice delay of `horizon` seconds."""
        amount = math.inf if self.amount is None else self.amount
        return Budget(amount, self.period, self.start, horizon, self.goal, self.timezone, self.end, self.max_overspend)


class LimitsConfig(ConfigSection, frozen=True):
    """A `[limits.CAMPAIGN]` table, or one bid's overrides of it. Prices are CPM in the service's currency."""

    min_bid: Price | None = None
    max_bid: Price | None = None
    max_shade: Proportion | None = None

    def __post_init__(self) -> None:
        if self.min_bid is not None and self.max_bid is not None and self.min_bid > self.max_bid:
            raise create_limit_order_error(self.min_bid, self.max_bid)


class RoutingConfig(ConfigSection, frozen=True):
    """The `[routing]` table: the arguments of the service's `Router`."""

    exchanges: tuple[str, ...] = ()  # if empty, each request lists its exchanges
    policy: str = "auto"
    alpha: Proportion = 0.1
    half_life: PositiveFloat | None = None


class RolloutRule(ConfigSection, frozen=True, omit_defaults=True):
    """The rollout of one campaign or exchange. An omitted field is inherited from the less specific setting."""

    mode: RolloutMode | None = None
    share: Proportion | None = None


class RolloutConfig(ConfigSection, frozen=True, omit_defaults=True):
    """The `[rollout]` table: which traffic is shaded. `POST /v1/rollout` overrides it."""

    mode: RolloutMode = "shade"
    share: Proportion = 1.0
    explore: Proportion = 0.0
    explore_cost: Proportion = 0.01
    guard: bool = False
    trial: TrialNumber = 0
    campaigns: dict[str, RolloutRule] = {}
    exchanges: dict[str, RolloutRule] = {}

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON representation: `mode`, `share`, and any other field that differs from its default."""
        return {"mode": self.mode, "share": self.share} | msgspec.to_builtins(self)


class ServiceConfig(ConfigSection, frozen=True):
    """The whole configuration file."""

    policy: str | None = None  # shorthand for a single arm
    arms: dict[str, ArmConfig] = {}
    holdout: Proportion = 0.1
    caller_arms_are_random: bool = True  # if false, the saving and the guard ignore auctions with a caller's `arm`
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    currency: str = "USD"
    tick: PositiveFloat | None = None
    rates: dict[str, PositiveFloat] = {}  # units of each currency per unit of `currency`
    exchanges: dict[str, ExchangeConfig] = {}
    budgets: dict[str, BudgetConfig] = {}
    limits: dict[str, LimitsConfig] = {}
    routing: RoutingConfig = field(default_factory=RoutingConfig)
    horizon: Annotated[int, Meta(ge=1, le=604_800)] = 3_600  # the minimum notice TTL, in seconds
    max_pending: Annotated[int, Meta(ge=1)] = 1_000_000
    memory_mb: PositiveFloat = 256.0
    seed: Annotated[int, Meta(ge=0)] = 0
    api_key: str | None = None
    public_url: str | None = None
    amounts: tuple[str, ...] = ()  # features whose integer values are numeric rather than categorical
    bid_log: str | None = None
    bid_log_features: tuple[str, ...] = ()
    spool: str | None = None
    spool_mb: PositiveFloat = 1_024.0

    def __post_init__(self) -> None:
        if self.policy and self.arms:
            raise ValueError("set either policy or [arms], not both")
        for name in self.arms.keys() & RESERVED_ARMS:
            raise ValueError(f"an arm cannot be named {name!r}: the name is reserved")
        validate_distinct_campaigns(self.budgets, "[budgets]")
        validate_distinct_campaigns(self.limits, "[limits]")
        if self.rates.get(self.currency, 1) != 1:
            raise ValueError(f"rates.{self.currency} is the base rate and must be 1, got {self.rates[self.currency]}")
        for name, exchange in self.exchanges.items():
            if exchange.timeout > self.horizon:
                raise ValueError(f"exchanges.{name}.timeout is longer than the horizon of {self.horizon} seconds")
            if exchange.notice_currency and not self.get_currency_rate(exchange.notice_currency):
                raise ValueError(f"[rates] has no {exchange.notice_currency}, the notice_currency of exchange {name!r}")
        if self.public_url and not re.fullmatch(r"https?://[^\s?#\"'<>]+", self.public_url):
            raise ValueError(
                f"public_url must be an http:// or https:// URL with no query or fragment, got {self.public_url!r}"
            )

    def get_currency_rate(self, currency: str) -> float | None:
        """Return the units of `currency` per unit of the service's currency, or None if no rate is configured."""
        return 1.0 if currency.upper() == self.currency else self.rates.get(currency.upper())

    def get_exchange_config(self, name: str | None) -> ExchangeConfig:
        """Return the exchange's table, or `[exchanges.default]` if it has none."""
        return self.exchanges.get(name or "") or self.exchanges.get(DEFAULT_EXCHANGE, _DEFAULT_EXCHANGE_CONFIG)


_DEFAULT_EXCHANGE_CONFIG = ExchangeConfig()
_SECTION_TYPES = {"arms": ArmConfig, "exchanges": ExchangeConfig, "budgets": BudgetConfig, "limits": LimitsConfig}


def read_config(path: Path | None) -> ServiceConfig:
    """Read and validate a configuration file. A `path` of None gives the defaults."""
    try:
        return parse_config(tomllib.loads(path.read_text(encoding="utf-8-sig")) if path else {})
    except UnicodeDecodeError:
        raise InputError(f"{path}: the text is not UTF-8; save the file as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from error


def parse_config(document: dict[str, Any]) -> ServiceConfig:
    """Validate a TOML document. Exchanges inherit `[exchanges.default]`, whose default timeout is at most `horizon`."""
    # The table of log options is read only by the commands that take logs.
    document = {name: entry for name, entry in document.items() if name.lower() != LOG_TABLE_NAME}
    settings = normalize_setting(document, msgspec.inspect.type_info(ServiceConfig))
    tables = {name: settings.pop(name) for name in _SECTION_TYPES if isinstance(settings.get(name), dict)}
    if isinstance(currency := settings.get("currency"), str):
        settings["currency"] = currency.strip().upper()
    if isinstance(rates := settings.get("rates"), dict):
        settings["rates"] = {code.strip().upper(): rate for code, rate in rates.items()}
    horizon = msgspec.convert(settings, ServiceConfig, strict=False).horizon
    tables["exchanges"] = _apply_exchange_defaults(tables.get("exchanges", {}), min(DEFAULT_TIMEOUT_SECONDS, horizon))
    for name, table in tables.items():
        settings[name] = {key: _parse_section(name, key, entry) for key, entry in table.items()}
    return msgspec.convert(settings, ServiceConfig, strict=False)


def _apply_exchange_defaults(exchanges: dict[str, Any], timeout: float) -> dict[str, Any]:
    tables: dict[str, Any] = {DEFAULT_EXCHANGE: {}} | {
        DEFAULT_EXCHANGE if name.lower() == DEFAULT_EXCHANGE else name: entry for name, entry in exchanges.items()
    }
    if not all(isinstance(entry, dict) for entry in tables.values()):
        raise InputError("exchange settings must be under [exchanges.NAME] or [exchanges.default]")
    return {name: {"timeout": timeout} | tables[DEFAULT_EXCHANGE] | entry for name, entry in tables.items()}


def _parse_section(table_name: str, key: str, entry: Any) -> Any:
    try:
        return msgspec.convert(entry, _SECTION_TYPES[table_name], strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"in [{table_name}.{key}]: {error}") from error
