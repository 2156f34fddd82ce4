"""Replacement of an arm's model at run time. Deployments go through the journal, so every leader applies them."""

import io
from collections.abc import Mapping
from typing import NamedTuple

from bidshade.core import saved
from bidshade.core.errors import InputError
from bidshade.service.learning.state import SharedState
from bidshade.service.settings import ServiceSettings, validate_model_limits
from bidshade.service.storage.records import PREVIOUS_MODEL_PREFIX, DeploymentEvent
from bidshade.service.storage.store import StateChanges, select_by_prefix
from bidshade.service.storage.summary import DeploymentResult
from bidshade.shading.shader import Shader


class PreparedDeployment(NamedTuple):
    """A loaded model with the serialized model that it replaces, or the `error` that prevented loading it."""

    event: DeploymentEvent
    shader: Shader | None
    previous_model: bytes
    error: str | None = None


def load_model_for_arm(settings: ServiceSettings, arm: str, content: bytes) -> Shader:
    """Load the model file in `content`, without its budgets and with the policy parameters configured for `arm`."""
    model = saved.read_state(io.BytesIO(content), "shader", Shader.from_state, "the model")
    if model.tick != settings.tick:
        raise InputError(f"the model has a tick of {model.tick}, but the service's tick is {settings.tick}")
    validate_model_limits(model, settings.config)
    return model.without_budgets().with_policy(settings.arms[arm].policy)


def serialize_model(shader: Shader) -> bytes:
    buffer = io.BytesIO()
    saved.write_state(buffer, "shader", shader.state())
    return buffer.getvalue()


class ModelDeployer:
    """Applies DeploymentEvents, and stores each arm's previous model for a rollback."""

    def __init__(self, state: SharedState, records: Mapping[str, bytes]) -> None:
        self._state = state
        self._previous_models = select_by_prefix(records, PREVIOUS_MODEL_PREFIX)
        self._changes: StateChanges = {}

    def prepare_deployment(self, event: DeploymentEvent) -> PreparedDeployment:
        """Load the new model and serialize the current one. This changes no state, so it can run in a thread."""
        try:
            if event.arm not in self._state.shaders:
                raise InputError(f"the leader's configuration has no arm {event.arm!r}")
            if not (content := event.model or self._previous_models.get(event.arm)):
                raise InputError(f"arm {event.arm!r} has no earlier model to roll back to")
            shader = load_model_for_arm(self._state.settings, event.arm, content)
        except InputError as error:
            return PreparedDeployment(event, None, b"", str(error))
        previous_model = serialize_model(self._state.shaders[event.arm]) if event.model else b""
        return PreparedDeployment(event, shader, previous_model)

    def apply_deployment(self, deployment: PreparedDeployment, now: float) -> None:
        event, shader, old_model, error = deployment
        if shader:
            self._previous_models[event.arm] = self._changes[PREVIOUS_MODEL_PREFIX + event.arm] = old_model
            self._state.replace_shader(event.arm, shader)
        outcome_count = shader.outcome_count if shader else 0
        self._state.summary.deployments[event.arm] = DeploymentResult(event.id, now, outcome_count, error)

    def collect_changes(self) -> StateChanges:
        changes, self._changes = self._changes, {}
        return changes
