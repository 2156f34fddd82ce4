"""Settings that all processes on a store share: the format version, the bid id key, and the numeric ids of names."""

import secrets
from collections.abc import Iterable, Mapping

from bidshade.core.errors import InputError
from bidshade.service.storage.store import STORE_VERSION, Store

ARMS, EXCHANGES, CAMPAIGNS, CURRENCIES = "arm", "exchange", "campaign", "currency"
# Limited by the width of each id's field in a bid token.
_MAX_NAME_COUNTS = {ARMS: 255, EXCHANGES: 255, CAMPAIGNS: 65_535, CURRENCIES: 255}


def validate_store_version(store: Store, upgrade: bool = False) -> None:
    """Reject a store with a corrupt or newer version. If `upgrade` is true, raise an older one to STORE_VERSION."""
    store.set_setting("version", b"%d" % STORE_VERSION, replace=False)
    version = store.get_settings()["version"].decode(errors="replace")
    if not version.isdecimal():
        raise InputError(f"cannot use {store.name}: it is corrupt (version must be an integer, got {version!r})")
    if int(version) > STORE_VERSION:
        raise InputError(f"{store.name} has format version {version}, newer than {STORE_VERSION}; upgrade bidshade")
    if upgrade and int(version) < STORE_VERSION:
        # Set before any record is migrated, so that an earlier release rejects the store from now on.
        store.set_setting("version", b"%d" % STORE_VERSION)


def get_or_create_setting(store: Store, name: str, default: str) -> str:
    """Return the setting `name`, first storing `default` if no process has set it."""
    store.set_setting(name, default.encode(), replace=False)
    return store.get_settings()[name].decode()


def get_or_create_id_key(store: Store) -> bytes:
    """Return the 256-bit key that encrypts bid ids, generating it on first use."""
    return bytes.fromhex(get_or_create_setting(store, "key", secrets.token_hex(32)))


def register_names(store: Store, kind: str, names: Iterable[str]) -> None:
    """Allocate a permanent id for each of `names` that does not yet have one of this `kind`."""
    settings = store.get_settings()
    for name in dict.fromkeys(names):
        if f"{kind}/{name}" not in settings:
            allocated_ids = store.increment_counter(kind, 1, _MAX_NAME_COUNTS[kind])
            if not allocated_ids:
                raise InputError(f"cannot add {kind} {name!r}: {store.name} is limited to {_MAX_NAME_COUNTS[kind]}")
            store.set_setting(f"{kind}/{name}", b"%d" % allocated_ids.stop, replace=False)


class NameRegistry:
    """Two-way mapping between names and ids, by kind. Ids start at 1 and survive configuration changes."""

    def __init__(self, settings: Mapping[str, bytes]) -> None:
        self.ids_by_name: dict[str, dict[str, int]] = {kind: {} for kind in _MAX_NAME_COUNTS}
        self.names_by_id: dict[str, dict[int, str]] = {kind: {} for kind in _MAX_NAME_COUNTS}
        self.load_settings(settings)

    def load_settings(self, settings: Mapping[str, bytes]) -> None:
        for key, name_id in settings.items():
            kind, _, name = key.partition("/")
            if name and kind in _MAX_NAME_COUNTS:
                self.ids_by_name[kind][name], self.names_by_id[kind][int(name_id)] = int(name_id), name
