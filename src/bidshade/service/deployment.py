"""Model deployment requests. learning/deployments.py applies them on the leader."""

import asyncio
import hashlib
import logging
import secrets
import time
from typing import Any

import msgspec

from bidshade.core.errors import InputError
from bidshade.service.errors import HttpError
from bidshade.service.failures import MODEL_FILE_COMPONENT
from bidshade.service.learning.deployments import load_model_for_arm
from bidshade.service.node import Node
from bidshade.service.settings import ServiceSettings
from bidshade.service.storage.records import MODEL_DIGESTS_SETTING, DeploymentEvent
from bidshade.service.storage.store import Store

_DEPLOY_TIMEOUT_SECONDS, _POLL_SECONDS = 120, 0.02
_DIGEST_HEX_LENGTH = 16  # part of the stored format

log = logging.getLogger("bidshade")


def resolve_arm_name(settings: ServiceSettings, name: str | None) -> str:
    """Validate an arm's name. None selects the only arm, if there is exactly one."""
    if name in settings.arms or (name is None and len(settings.arms) == 1):
        return name or next(iter(settings.arms))
    raise InputError(f"arm must be one of {', '.join(settings.arms)}, got {name!r:.100}")


async def deploy_model(node: Node, arm: str | None, model_bytes: bytes | None) -> dict[str, Any]:
    """Deploy `model_bytes`, or roll back to the previous model if it is None. Return once this process uses it."""
    arm = resolve_arm_name(node.settings, arm)
    if model_bytes:
        await asyncio.to_thread(load_model_for_arm, node.settings, arm, model_bytes)  # validate it before it is stored
    event = DeploymentEvent(arm, model_bytes, secrets.token_hex(8))
    if not await node.outbox.store_events(event):
        raise HttpError(503, f"cannot write the deployment of arm {arm!r} to the journal; retry after 1 s")
    deadline = time.monotonic() + _DEPLOY_TIMEOUT_SECONDS
    while not (result := node.checkpoints.state.summary.deployments.get(arm)) or result.id != event.id:
        if time.monotonic() > deadline:
            raise HttpError(503, f"the deployment of arm {arm!r} is stored, but the leader has not applied it yet")
        await asyncio.sleep(_POLL_SECONDS)
    if result.error:
        raise HttpError(409, result.error)
    if node.rollout.current.guard:  # a new trial discards the guard's evidence about the previous model
        await node.set_rollout(msgspec.structs.replace(node.rollout.current, trial=node.rollout.current.trial + 1))
    log.info("arm %s has a new model, which has learned from %d results", arm, result.outcome_count)
    return {"arm": arm, "outcomes": result.outcome_count}


async def deploy_startup_model(node: Node, store: Store, model_bytes: bytes | None) -> None:
    """Deploy the `--model` file unless its digest is stored, so that a restart keeps what was learned since."""
    digests = (await asyncio.to_thread(store.get_settings)).get(MODEL_DIGESTS_SETTING)
    digest = hashlib.sha256(model_bytes).hexdigest()[:_DIGEST_HEX_LENGTH].encode() if model_bytes else b""
    if digests is not None and digest in digests:
        return
    model = node.settings.initial_model
    for arm, shader in [*node.checkpoints.state.shaders.items()]:
        history = shader.outcome_count, shader.trained_on
        if model and model.name == shader.name and (model.outcome_count, model.trained_on) != history:
            # A store without digests, such as one that `bidshade copy-state` made from a model file, has a model
            # of unknown origin. It may descend from this file, so deploying could discard what it has learned.
            if digests is None:
                error = InputError(f"--model is not used for arm {arm}, which continues from its stored model")
                node.failures.set_error(MODEL_FILE_COMPONENT, error)
            else:
                await deploy_model(node, arm, model_bytes)
    await asyncio.to_thread(store.set_setting, MODEL_DIGESTS_SETTING, (digests or b"") + b" " + digest)
