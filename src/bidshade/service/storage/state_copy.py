"""Copying of service state between SQLite files, Redis servers and model files."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from bidshade.core.errors import InputError
from bidshade.service.storage.factory import open_store
from bidshade.service.storage.identity import validate_store_version
from bidshade.service.storage.model_pages import encode_model_changes, list_stored_arms, load_stored_shader
from bidshade.service.storage.records import BACKUP_TIME_SETTING
from bidshade.service.storage.store import START_POSITION, STORE_VERSION, Store, StoreError, wrap_decode_errors
from bidshade.shading.shader import Shader

MODEL_SUFFIX = ".bidshade"
_COPY_BATCH_SIZE, _RESERVED_EPOCH_COUNT = 100, 1_000


def copy_state(source: str, target: str, arm: str | None = None) -> None:
    """Copy from the address `source` to the address `target`.

    Between two stores, the whole state is copied. If either address is a model file, only the model of `arm` is.
    """
    if "://" not in source and not Path(source).is_file():
        raise InputError(f"source file {source} does not exist")
    try:
        if source.endswith(MODEL_SUFFIX):
            return _save_model(Shader.load(source), target, arm)
        with closing(open_store(source)) as source_store:
            if not source_store.get_settings():
                raise InputError(f"{source_store.name} holds no state")
            validate_store_version(source_store)
            if target.endswith(MODEL_SUFFIX):
                return _load_model(source_store, arm).save(target)
            if arm:
                raise InputError(f"--arm {arm} needs a model file; a copy between stores includes every arm")
            if not source_store.acquire_leadership():
                raise InputError(
                    f"{source_store.name} is in use; stop its processes, or the copy would lack their latest events"
                )
            copy_store(source_store, target)
    except StoreError as error:
        raise InputError(f"cannot use the state in {error}") from error


@contextmanager
def _open_empty_store(address: str) -> Iterator[Store]:
    """Open a store that must be empty. Its version is set last, so that the service rejects an interrupted copy."""
    with closing(open_store(address)) as store:
        if store.get_settings() or store.get_counters():
            raise InputError(f"{store.name} already holds state, which would be lost; the target must be empty")
        store.set_setting("version", b"an unfinished copy")
        yield store
        store.set_setting("version", b"%d" % STORE_VERSION)


def _load_model(store: Store, arm: str | None) -> Shader:
    state = store.load().state
    arms = list_stored_arms(state)
    with wrap_decode_errors(store.name):
        shader = load_stored_shader(arm or (arms[0] if len(arms) == 1 else ""), state)
    if shader is None:
        raise InputError(f"choose an arm of {store.name} with --arm: {', '.join(sorted(arms))}")
    return shader


def _save_model(shader: Shader, address: str, arm: str | None) -> None:
    if address.endswith(MODEL_SUFFIX):
        return shader.save(address)
    with _open_empty_store(address) as store:
        _commit_state(store, encode_model_changes(arm or shader.name, shader, -1))
        store.set_setting("tick", repr(shader.tick).encode())
        store.set_setting("policy", shader.policy.encode())


def copy_store(source: Store, address: str, is_backup: bool = False) -> None:
    """Copy the state, journal, counters and settings of `source` to the empty store at `address`.

    With `is_backup`, the source stays in use. The copy then skips _RESERVED_EPOCH_COUNT process epochs (the counter
    "run"), so that the bid ids of the two stores do not collide.
    """
    start_time, (state, position, _) = time.time(), source.load()
    with _open_empty_store(address) as target:
        for name, count in source.get_counters().items():
            count += _RESERVED_EPOCH_COUNT * (is_backup and name == "run")
            target.increment_counter(name, count, count)
        _commit_state(target, dict(state))
        while entries := source.read(position, _COPY_BATCH_SIZE):
            target.append(*(entry.batch for entry in entries))
            position = entries[-1].position
            if is_backup and len(entries) < _COPY_BATCH_SIZE:  # a live journal may never be empty
                break
        for name, value in source.get_settings().items():
            if name != "version":
                target.set_setting(name, value)
        if is_backup:
            target.set_setting(BACKUP_TIME_SETTING, b"%d" % start_time)


def _commit_state(store: Store, state: dict[str, bytes | None]) -> None:
    if not (store.acquire_leadership() and store.commit(state, START_POSITION)):
        raise InputError(f"{store.name} is in use")
