"""Startup, shutdown and configuration reloading of the service process."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import uvloop

from bidshade.core.errors import InputError
from bidshade.routing.choice import validate_exchange_names
from bidshade.routing.engine import create_routing_model
from bidshade.service.config import API_KEY_ENV_VAR, ServiceConfig, read_config
from bidshade.service.deployment import deploy_startup_model
from bidshade.service.failures import SETTINGS_COMPONENT
from bidshade.service.http.app import AsgiApp
from bidshade.service.http.listeners import HttpServer, bind_tcp_socket, bind_unix_socket, format_listener_url
from bidshade.service.http.openapi import build_openapi_document
from bidshade.service.http.routes import NOTICE_PATHS, HttpRoute, create_routes
from bidshade.service.http.validation import is_loopback
from bidshade.service.node import Node
from bidshade.service.reporting.request_metrics import RequestMetrics
from bidshade.service.settings import resolve_settings
from bidshade.service.storage.factory import open_store
from bidshade.service.storage.store import Store, StoreError
from bidshade.service.warmup import warm_up_kernels
from bidshade.shading.shader import Shader

_RETRY_SECONDS, _STARTUP_POLL_SECONDS = 2, 0.01
_GC_THRESHOLD = 2_000  # allocations between collections; low, so that each pause is short
_GIL_SWITCH_SECONDS = 0.0002  # bounds how long a storage thread can hold the GIL while a bid waits

log = logging.getLogger("bidshade")


@dataclass(frozen=True)
class ServeOptions:
    """The options of `bidshade serve`."""

    config: Path | None
    state: str
    host: str
    port: int
    notice_port: int | None
    socket: Path | None
    model: Path | None

    def load_config(self) -> tuple[ServiceConfig, str | None]:
        """Return the configuration and the API key. Raise InputError if they would expose the API."""
        config = read_config(self.config)
        api_key = os.environ.get(API_KEY_ENV_VAR) or config.api_key
        if not api_key and not is_loopback(self.host):
            raise InputError(f"--host {self.host} needs an API key: set {API_KEY_ENV_VAR}, or api_key in --config")
        if config.public_url and self.notice_port is None:
            raise InputError("public_url needs --notice-port, so that a proxy for notices exposes nothing else")
        return config, api_key


def validate_startup(options: ServeOptions) -> None:
    """Raise the errors that startup would, except those that depend on the store, which may be in use."""
    with tempfile.TemporaryDirectory() as directory, closing(open_store(f"{directory}/check.sqlite")) as store:
        initial_model = Shader.load(options.model) if options.model else None
        settings = resolve_settings(options.load_config()[0], store, initial_model)
        for arm in settings.arms:
            settings.create_shader(arm)
        if log_path := settings.config.bid_log:
            ancestor = next(path for path in Path(log_path, "file").absolute().parents if path.exists())
            if not (ancestor.is_dir() and os.access(ancestor, os.W_OK)):
                raise InputError(f"bid_log {log_path!r} cannot be written: {ancestor} is not a writable directory")
        routing = settings.config.routing
        exchange_count = len(validate_exchange_names(routing.exchanges))
        create_routing_model(routing.policy, exchange_count, routing.alpha, 0, routing.half_life)


def run_service(options: ServeOptions, on_ready: Callable[[str], object] = lambda url: None) -> None:
    """Serve until SIGINT or SIGTERM. `on_ready` is called with the API's URL once requests are accepted."""
    (config, api_key), ports = options.load_config(), (options.port, options.notice_port)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until the reload handler is installed
    try:
        with ExitStack() as stack:
            store = stack.enter_context(closing(open_store(options.state)))
            api_socket, *notice_sockets = (
                stack.enter_context(bind_tcp_socket(options.host, port)) for port in ports if port is not None
            )
            unix_sockets = [stack.enter_context(bind_unix_socket(options.socket))] if options.socket else []
            settings = resolve_settings(config, store, Shader.load(options.model) if options.model else None)
            spool_path = config.spool or f"bidshade-spool-{api_socket.getsockname()[1]}.sqlite"
            spool = stack.enter_context(closing(open_store(spool_path))) if store.is_shared else None
            log.info("compiling the policies: under a minute at the first start, and about a second once cached")
            warm_up_kernels(settings)
            node = Node(settings, store, spool)
            uvloop.run(
                _run_servers(options, node, store, api_key, [api_socket, *unix_sockets], notice_sockets, on_ready)
            )
    except StoreError as error:
        raise InputError(f"cannot use the state in {error}") from error


async def _run_servers(
    options: ServeOptions, node: Node, store: Store, api_key: str | None, api_sockets: list[socket.socket],
    notice_sockets: list[socket.socket], on_ready: Callable[[str], object],
) -> None:  # fmt: skip
    await node.start()
    metrics = RequestMetrics()
    routes = create_routes(node, metrics)
    routes["GET", "/openapi.json"] = HttpRoute(lambda query: document, "Get this OpenAPI document")
    document, app = build_openapi_document(routes), AsgiApp(routes, api_key, metrics)
    stop_event, reload_event = asyncio.Event(), asyncio.Event()
    _install_signal_handlers(stop_event, reload_event)
    node.start_background_jobs()
    failure_task = asyncio.create_task(node.wait_for_job_failure())
    reload_task = asyncio.create_task(_run_config_reload_loop(options, node, app, reload_event))
    await deploy_startup_model(node, store, options.model.read_bytes() if options.model else None)
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    gc.set_threshold(_GC_THRESHOLD)
    gc.collect()
    gc.freeze()  # otherwise each full collection would traverse the compiler's objects while bids wait
    servers = {HttpServer(app, is_for_notices=False): api_sockets}
    if notice_sockets:
        notice_routes = {(method, path): route for (method, path), route in routes.items() if path in NOTICE_PATHS}
        servers[HttpServer(AsgiApp(notice_routes, None, metrics), is_for_notices=True)] = notice_sockets
    server_tasks = [asyncio.create_task(server.serve(sockets)) for server, sockets in servers.items()]
    for task in (failure_task, *server_tasks):
        task.add_done_callback(lambda task: stop_event.set())
    while not (all(server.is_started for server in servers) or stop_event.is_set()):
        await asyncio.sleep(_STARTUP_POLL_SECONDS)
    _install_signal_handlers(stop_event, reload_event)  # again, because uvicorn has installed its own
    outcome_count = sum(shader.outcome_count for shader in node.checkpoints.state.shaders.values())
    url = format_listener_url(api_sockets[0])
    log.info("bidshade is ready at %s, having learned from %d results", url, outcome_count)
    for listener in notice_sockets:
        log.info("notices only at %s", format_listener_url(listener))
    on_ready(url)
    await stop_event.wait()
    reload_task.cancel()
    for server in servers:
        server.stop()
    await asyncio.gather(*server_tasks)
    if not failure_task.done():
        await node.stop()
    await failure_task


def _install_signal_handlers(stop_event: asyncio.Event, reload_event: asyncio.Event) -> None:
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, stop_event.set)
    loop.add_signal_handler(signal.SIGTERM, stop_event.set)
    loop.add_signal_handler(signal.SIGHUP, reload_event.set)


async def _run_config_reload_loop(options: ServeOptions, node: Node, app: AsgiApp, event: asyncio.Event) -> None:
    while await event.wait():
        event.clear()
        try:
            config, api_key = options.load_config()
            await node.apply_config(config)
        except StoreError:  # health reports store failures separately
            asyncio.get_running_loop().call_later(_RETRY_SECONDS, event.set)
        except (InputError, OSError) as error:
            log.error("the settings were rejected, and the previous ones remain in effect: %s", error)
            node.failures.set_error(SETTINGS_COMPONENT, error)
        else:
            app.api_key = api_key.encode() if api_key else None
            node.failures.set_error(SETTINGS_COMPONENT, None)
            log.info("the settings were reread")
