"""The store for multiple instances: a Redis or Valkey stream for the journal, hashes for state, and a leader lease."""

import hashlib
import logging
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from redis.sentinel import Sentinel

from bidshade.core.errors import InputError
from bidshade.service.storage.records import LEADER_ONLY_PREFIX
from bidshade.service.storage.store import START_POSITION, Checkpoint, JournalEntry, StoreError, wrap_decode_errors

_LEASE_MILLISECONDS = 4_000
_SHORT_TIMEOUT_SECONDS = 1  # for calls that a notice's response waits for
_LONG_TIMEOUT_SECONDS = 20  # for transfers of whole models
_LARGE_WRITE_BYTES = 2**22  # a larger append, such as a model deployment, gets the long timeout
_MIN_REDIS_VERSION = 7  # the first with script flags
_DEFAULT_SENTINEL_PORT = 26_379
_JOURNAL_KEY, _STATE_KEY, _CHANGED_KEY, _HEAD_KEY, _LEASE_KEY, _SETTINGS_KEY, _COUNTERS_KEY = _KEYS = tuple(
    f"bidshade:{name}" for name in ("journal", "state", "changed", "head", "lease", "settings", "counters")
)
_STATE_LOST_MESSAGE = "it has lost this fleet's state; restore its data, or restart every process with an empty state"

log = logging.getLogger("bidshade")


def _build_script(body: str, *, allow_oom: bool = True) -> str:
    """Return a Lua script that runs `body` only if ARGV[1] is empty or the SHA-1 digest of the stored bid id key.

    Without this check, an emptied Redis would lease every budget again. With `allow_oom`, the script also runs at
    Redis's memory limit: election and commits must, because a commit frees memory by trimming the journal.
    """
    return f"""#!lua{" flags=allow-oom" * allow_oom}
local journal, state, changed, head, lease, settings, counters = unpack(KEYS)
if ARGV[1] ~= '' and ARGV[1] ~= redis.sha1hex(redis.call('HGET', settings, 'key') or '') then
  return redis.error_reply("ERR {_STATE_LOST_MESSAGE}")
end
{body}"""


_CHECK_IDENTITY_SCRIPT = _build_script("")
_APPEND_SCRIPT = _build_script(
    "for index = 2, #ARGV do redis.call('XADD', journal, '*', '', ARGV[index]) end", allow_oom=False
)
_SET_SETTING_SCRIPT = _build_script(
    """
redis.call(ARGV[2], settings, ARGV[3], ARGV[4])
redis.call('HSET', head, 'settings', ARGV[5])"""
)
_ACQUIRE_LEASE_SCRIPT = _build_script(
    """
local holder = redis.call('GET', lease)
if not holder or holder == ARGV[2] then return redis.call('SET', lease, ARGV[2], 'PX', ARGV[3]) end"""
)
_RELEASE_LEASE_SCRIPT = _build_script("if redis.call('GET', lease) == ARGV[2] then redis.call('DEL', lease) end")
# A commit holds only changes, so the generation must be the one that the leader last saw. Checking the lease is not
# enough: a paused leader can reacquire it after another leader has committed and stopped.
_COMMIT_SCRIPT = _build_script(
    f"""
if redis.call('GET', lease) ~= ARGV[2] or (redis.call('HGET', head, 'generation') or '0') ~= ARGV[3] then
  return false
end
local generation = redis.call('HINCRBY', head, 'generation', 1)
redis.call('HSET', head, 'position', ARGV[4])
for index = 5, #ARGV, 2 do
  local key, value = ARGV[index], ARGV[index + 1]
  if value == '' then
    redis.call('HDEL', state, key)
  else
    redis.call('HSET', state, key, value)
    if key:sub(1, {len(LEADER_ONLY_PREFIX)}) ~= '{LEADER_ONLY_PREFIX}' then
      redis.call('ZADD', changed, generation, key)
    end
  end
end
redis.call('XTRIM', journal, 'MINID', ARGV[4])
return generation"""
)
_INCREMENT_COUNTER_SCRIPT = _build_script(
    """
local count = tonumber(redis.call('HGET', counters, ARGV[2]) or 0)
if count < tonumber(ARGV[5]) then
  count = tonumber(ARGV[5])
  redis.call('HSET', counters, ARGV[2], ARGV[5])
end
local increment = math.max(0, math.min(tonumber(ARGV[3]), tonumber(ARGV[4]) - count))
if increment == 0 then return {count, count} end
return {count, redis.call('HINCRBY', counters, ARGV[2], string.format('%d', increment))}"""
)


class RedisStore:
    """A Store on Redis 7 or later, or on Valkey, with append-only persistence enabled."""

    is_shared = True

    def __init__(self, url: str) -> None:
        self._lease_token, self._key_digest, self._generation = secrets.token_hex(16), "", 0
        self._settings_cache: tuple[object, dict[str, bytes]] = (None, {})
        try:
            parts = urlsplit(url)
            self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
            self._short_timeout_client = _create_client(url, _SHORT_TIMEOUT_SECONDS)
            self._long_timeout_client = _create_client(url, _LONG_TIMEOUT_SECONDS)
            with self._wrap_redis_errors():
                self._short_timeout_client.ping()
        except (ValueError, TypeError) as error:
            raise InputError(
                f"--state must be a file or a redis://, rediss://, redis+sentinel:// or unix:// URL: {error}"
            ) from error
        self._validate_server()

    def _validate_server(self) -> None:
        info: dict[str, Any] = {}
        with self._wrap_redis_errors(), suppress(redis.ResponseError):  # a hosted Redis may disable INFO
            info = self._long_timeout_client.info()
        if int(str(info.get("redis_version", _MIN_REDIS_VERSION)).partition(".")[0]) < _MIN_REDIS_VERSION:
            raise InputError(f"{self.name} is Redis {info['redis_version']}; {_MIN_REDIS_VERSION} or later is needed")
        if not info.get("aof_enabled", True):
            raise InputError(
                f"{self.name} would lose wins and budget leases if it restarts: start it with --appendonly yes, "
                "or run CONFIG SET appendonly yes"
            )
        if info.get("maxmemory_policy", "").startswith("allkeys"):
            log.warning("%s will delete state if it fills up: set maxmemory-policy noeviction", self.name)

    @contextmanager
    def _wrap_redis_errors(self) -> Iterator[None]:
        try:
            with wrap_decode_errors(self.name):
                yield
        except (redis.RedisError, OSError) as error:
            if isinstance(error, redis.ReadOnlyError) or "READONLY" in str(error):
                # A demoted primary keeps its connections open. Reconnecting resolves the address to the new primary.
                for client in (self._short_timeout_client, self._long_timeout_client):
                    client.connection_pool.disconnect(inuse_connections=False)
            cause = _STATE_LOST_MESSAGE if _STATE_LOST_MESSAGE in str(error) else error
            raise StoreError(f"{self.name}: {cause}") from error

    def _run_script(self, script: str, *arguments: Any, client: Any = None) -> Any:
        """Evaluate `script` on `client`, which defaults to the short-timeout client."""
        with self._wrap_redis_errors():
            return (client or self._short_timeout_client).eval(script, len(_KEYS), *_KEYS, self._key_digest, *arguments)

    def _start_checked_pipeline(self, client: Any = None) -> Any:
        """Return a pipeline whose first command is the identity check.

        It is not a transaction, because Redis rejects MULTI at its memory limit; callers rely on command order.
        """
        pipeline = (client or self._short_timeout_client).pipeline(transaction=False)
        return self._run_script(_CHECK_IDENTITY_SCRIPT, client=pipeline)

    def append(self, *batches: bytes) -> None:
        is_large = sum(map(len, batches)) > _LARGE_WRITE_BYTES
        self._run_script(_APPEND_SCRIPT, *batches, client=self._long_timeout_client if is_large else None)

    def read(self, after: str, limit: int) -> list[JournalEntry]:
        with self._wrap_redis_errors():
            pipeline = self._start_checked_pipeline().xrange(_JOURNAL_KEY, f"({after}", count=limit)
            _, rows, committed_position = pipeline.hget(_HEAD_KEY, "position").execute()
            if committed_position and _parse_stream_id(committed_position.decode()) > _parse_stream_id(after):
                return []  # another leader has trimmed entries that this process has not read
            return [
                JournalEntry(id.decode(), _parse_stream_id(id.decode())[0] / 1000, fields[b""]) for id, fields in rows
            ]

    def acquire_leadership(self) -> bool:
        return bool(self._run_script(_ACQUIRE_LEASE_SCRIPT, self._lease_token, _LEASE_MILLISECONDS))

    def commit(self, changes: Mapping[str, bytes | None], position: str) -> bool:
        pairs = [argument for key, value in changes.items() for argument in (key, value or b"")]
        generation = self._run_script(
            _COMMIT_SCRIPT, self._lease_token, self._generation, position, *pairs, client=self._long_timeout_client
        )
        self._generation = generation or self._generation
        return bool(generation)

    def load(self) -> Checkpoint:
        with self._wrap_redis_errors():
            # A head older than the state is harmless: a replica fetches again, and a leader's commit fails.
            pipeline = self._start_checked_pipeline(self._long_timeout_client)
            _, head, state = pipeline.hgetall(_HEAD_KEY).hgetall(_STATE_KEY).execute()
            checkpoint = _decode_checkpoint(state, head)
        self._generation = checkpoint.generation
        return checkpoint

    def get_updates(self, generation: int) -> Checkpoint:
        with self._wrap_redis_errors():
            pipeline = self._start_checked_pipeline().hgetall(_HEAD_KEY)
            _, head, keys = pipeline.zrangebyscore(_CHANGED_KEY, f"({generation}", "+inf").execute()
            values = self._long_timeout_client.hmget(_STATE_KEY, keys) if keys else []
            return _decode_checkpoint({key: value for key, value in zip(keys, values, strict=True) if value}, head)

    def get_settings(self) -> Mapping[str, bytes]:
        with self._wrap_redis_errors():
            # Each `set_setting` writes a new random token. The length detects a setting that was deleted manually.
            _, *revision = self._start_checked_pipeline().hget(_HEAD_KEY, "settings").hlen(_SETTINGS_KEY).execute()
            cached_revision, settings = self._settings_cache
            if revision != cached_revision:
                _, fields = self._start_checked_pipeline().hgetall(_SETTINGS_KEY).execute()
                settings = {name.decode(): value for name, value in fields.items()}
                self._settings_cache = revision, settings
                if "key" in settings:
                    self._key_digest = hashlib.sha1(settings["key"], usedforsecurity=False).hexdigest()
            return settings

    def set_setting(self, name: str, value: bytes, *, replace: bool = True) -> None:
        self._run_script(_SET_SETTING_SCRIPT, "HSET" if replace else "HSETNX", name, value, secrets.token_hex(8))

    def get_counters(self) -> dict[str, int]:
        with self._wrap_redis_errors():
            counters = self._long_timeout_client.hgetall(_COUNTERS_KEY)
            return {name.decode(): int(value) for name, value in counters.items()}

    def drop_counters(self, names: Sequence[str]) -> None:
        if names:
            with self._wrap_redis_errors():
                self._long_timeout_client.hdel(_COUNTERS_KEY, *names)

    def increment_counter(self, counter: str, amount: int, limit: int, min_count: int = 0) -> range:
        return range(*self._run_script(_INCREMENT_COUNTER_SCRIPT, counter, amount, limit, min_count))

    def close(self) -> None:
        with suppress(StoreError):
            self._run_script(_RELEASE_LEASE_SCRIPT, self._lease_token)
        self._short_timeout_client.close()
        self._long_timeout_client.close()


def _create_client(url: str, timeout: float) -> Any:
    """Return a client with a read timeout of `timeout` seconds and no retries, through Sentinel if `url` says so."""
    options: dict[str, Any] = {"socket_timeout": timeout, "socket_connect_timeout": 1, "retry": Retry(NoBackoff(), 0)}
    parts = urlsplit(url)
    if parts.scheme not in ("redis+sentinel", "rediss+sentinel"):
        return redis.Redis.from_url(url, **options)
    service, _, database = parts.path.strip("/").partition("/")
    if not service:
        raise ValueError("the Sentinel URL has no service name; expected redis+sentinel://HOST:PORT,HOST:PORT/SERVICE")
    hosts = (urlsplit(f"//{host}") for host in parts.netloc.rpartition("@")[2].split(","))
    options["ssl"] = parts.scheme.startswith("rediss")
    sentinel_password = dict(parse_qsl(parts.query)).get("sentinel_password")
    sentinel_options = options | {"socket_timeout": 1, "password": sentinel_password}
    addresses = [(host.hostname or "", host.port or _DEFAULT_SENTINEL_PORT) for host in hosts]
    return Sentinel(addresses, sentinel_kwargs=sentinel_options).master_for(
        unquote(service),
        db=int(database or 0),
        username=parts.username and unquote(parts.username),
        password=parts.password and unquote(parts.password),
        **options,
    )


def _parse_stream_id(position: str) -> tuple[int, int]:
    milliseconds, _, sequence = position.partition("-")
    return int(milliseconds), int(sequence or 0)


def _decode_checkpoint(state: Mapping[bytes, bytes], head: Mapping[bytes, bytes]) -> Checkpoint:
    position = head.get(b"position", START_POSITION.encode()).decode()
    return Checkpoint({key.decode(): value for key, value in state.items()}, position, int(head.get(b"generation", 0)))
