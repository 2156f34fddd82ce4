"""The effective settings: the configuration, resolved against the store and the initial model."""

import math
from dataclasses import dataclass
from functools import cached_property

from bidshade.budgeting.budget import normalize_campaign_name
from bidshade.core.errors import InputError
from bidshade.core.prices import Tick, create_tick
from bidshade.core.spec import parse_policy_name
from bidshade.feedback.delays import DELAY_CLASS_BOUNDS
from bidshade.routing.router import Router
from bidshade.service.campaigns import CampaignBudgets, register_campaigns
from bidshade.service.config import DEFAULT_EXCHANGE, RESERVED_ARMS, ArmConfig, ExchangeConfig, ServiceConfig
from bidshade.service.storage.identity import (
    ARMS,
    CURRENCIES,
    EXCHANGES,
    NameRegistry,
    get_or_create_id_key,
    get_or_create_setting,
    register_names,
    validate_store_version,
)
from bidshade.service.storage.records import MODEL_DIGESTS_SETTING
from bidshade.service.storage.store import Store, wrap_decode_errors
from bidshade.shading.registry import POLICIES
from bidshade.shading.runtime.campaigns import validate_goal
from bidshade.shading.shader import Shader

_DEFAULT_POLICY, _DEFAULT_TICK = b"landscape", 0.01
_NOTICE_TTL_FACTOR = 1.5  # a margin over the upper bound of a delay class
_MAX_PROCESS_EPOCH = 2**52  # in effect no limit, and exact as a double


@dataclass(frozen=True)
class ServiceSettings:
    """The effective settings of one process. `tick` is a CPM price, and `initial_model` is the `--model` file."""

    config: ServiceConfig
    arms: dict[str, ArmConfig]
    tick: float
    exact_tick: Tick
    initial_model: Shader | None
    name_registry: NameRegistry
    cipher_key: bytes
    process_epoch: int
    is_store_shared: bool
    campaigns: CampaignBudgets

    def save_to_store(self, store: Store) -> None:
        """Store the default policy and clear outdated budget changes. Call only after all validation has passed."""
        if not self.config.arms:
            store.set_setting("policy", next(iter(self.arms.values())).policy.encode())
        self.campaigns.delete_outdated_changes(store)

    def get_exchange_config(self, exchange_id: int) -> ExchangeConfig:
        return self.config.get_exchange_config(self.name_registry.names_by_id[EXCHANGES].get(exchange_id))

    @cached_property
    def notice_ttl_seconds(self) -> list[int]:
        """The seconds for which a bid's notices are accepted, indexed by its delay class."""
        return [max(self.config.horizon, math.ceil(_NOTICE_TTL_FACTOR * seconds)) for seconds in DELAY_CLASS_BOUNDS]

    def validate_goal(self, goal: str | None) -> None:
        """Raise InputError unless the policy of every arm supports `goal`."""
        for arm in self.arms.values():
            validate_goal(POLICIES[parse_policy_name(arm.policy)], goal)

    def create_shader(self, arm: str) -> Shader:
        """Create the arm's shader, starting from `initial_model` if that has the same policy."""
        policy, config = self.arms[arm].policy, self.config
        if self.initial_model and self.initial_model.name == parse_policy_name(policy):
            return self.initial_model.without_budgets().with_policy(policy)
        return Shader(policy, config.seed, self.tick, memory_mb=config.memory_mb)

    def create_router(self, exchanges: tuple[str, ...]) -> Router:
        routing = self.config.routing
        return Router(exchanges, routing.alpha, self.config.seed, routing.policy, half_life=routing.half_life)


def validate_model_limits(model: Shader, config: ServiceConfig) -> None:
    """Raise InputError for a limit of `model` that `[limits]` lacks, since the service applies only those tables."""
    configured = {normalize_campaign_name(campaign): limits for campaign, limits in config.limits.items()}
    for campaign, limits in model.settings["limits"].items():
        for name, number in limits.items():
            if number is not None and getattr(configured.get(campaign), name, None) is None:
                raise InputError(
                    f"the model has {name} = {number} for campaign {campaign!r}, but the service applies only the "
                    "limits in its config; set it in that campaign's [limits] table"
                )


def resolve_settings(
    config: ServiceConfig, store: Store, model: Shader | None = None, process_epoch: int | None = None
) -> ServiceSettings:
    """Validate `config` against the store, and register its names there.

    A new process epoch is allocated unless `process_epoch` is passed, as it is on a reload.
    """
    if not store.get_settings():
        store.set_setting(MODEL_DIGESTS_SETTING, b" ", replace=False)
    validate_store_version(store, upgrade=True)
    stored_settings = store.get_settings()
    # The policy and the tick default to those of the initial model, then to the stored ones.
    policy = config.policy or (model.policy if model else stored_settings.get("policy", _DEFAULT_POLICY).decode())
    tick = config.tick or (model.tick if model else float(stored_settings.get("tick", _DEFAULT_TICK)))
    arms = config.arms or {parse_policy_name(policy): ArmConfig(policy)}
    for arm in arms.values():
        Shader(arm.policy, tick=tick, memory_mb=config.memory_mb)  # validate the policy before anything is stored
    if model and (model.tick != tick or model.name not in [parse_policy_name(arm.policy) for arm in arms.values()]):
        raise InputError(f"the model has policy {model.policy} and tick {model.tick}, which match no configured arm")
    if model and process_epoch is None:
        validate_model_limits(model, config)
    for name, value in (("tick", repr(tick)), ("currency", config.currency)):
        if (stored_value := get_or_create_setting(store, name, value)) != value:
            raise InputError(f"{store.name} was started with the {name} {stored_value}, which cannot change to {value}")
    register_names(store, ARMS, [*RESERVED_ARMS, *arms])
    register_names(store, EXCHANGES, [DEFAULT_EXCHANGE, *config.exchanges])
    register_campaigns(store, config.budgets)
    register_names(store, CURRENCIES, [config.currency, *config.rates])
    key = get_or_create_id_key(store)
    process_epoch = process_epoch or store.increment_counter("run", 1, _MAX_PROCESS_EPOCH).stop
    stored_settings = store.get_settings()
    names = NameRegistry(stored_settings)
    with wrap_decode_errors(store.name):
        campaigns = CampaignBudgets(config, names, stored_settings)
    settings = ServiceSettings(
        config, arms, tick, create_tick(tick), model, names, key, process_epoch, store.is_shared, campaigns
    )
    for budget in config.budgets.values():
        settings.validate_goal(budget.goal)
    return settings
