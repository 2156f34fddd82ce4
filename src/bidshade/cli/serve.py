"""The `bidshade serve` command."""

import logging
import tempfile
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from bidshade.cli.extras import require_service_extra
from bidshade.core.errors import InputError

_DEMO_CONFIG = """
holdout = 0.2
[exchanges.default]
timeout = 2
[budgets.spring]
amount = 150
period = 3600
goal = "value"
"""
_DEMO_AUCTIONS_PER_SECOND, _DEMO_AUCTION_COUNT = 500, 2_000_000


def run_serve(
    port: Annotated[int, typer.Option(min=0, max=65_535, help="The TCP port; 0 selects a free port.")] = 8000,
    state: Annotated[
        str, typer.Option(metavar="PATH_OR_REDIS_URL", help="Where to store models, budgets and results.")
    ] = "bidshade.sqlite",
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="Settings, in TOML. SIGHUP rereads them.")] = None,
    model: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A trained model. It is deployed only the first time that it is passed."),
    ] = None,
    host: Annotated[str, typer.Option(help="The bind address. Any but loopback needs an API key.")] = "127.0.0.1",
    notice_port: Annotated[
        int | None, typer.Option(min=0, max=65_535, help="A second port that accepts only notices.")
    ] = None,
    socket: Annotated[Path | None, typer.Option(metavar="PATH", help="Also serve the API on this Unix socket.")] = None,
    check: Annotated[bool, typer.Option("--check", help="Check the settings and the model, and exit.")] = False,
    demo: Annotated[bool, typer.Option("--demo", help="Bid on simulated traffic, with a temporary state.")] = False,
) -> None:
    """Run the sidecar: shade live bids, and measure the saving against a holdout."""
    with require_service_extra():
        from bidshade.service import server

    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("bidshade").setLevel(logging.INFO)
    options = server.ServeOptions(config, state, host, port, notice_port, socket, model)
    if check:
        server.validate_startup(options)
        typer.echo("The settings are good.")
    elif demo:
        with tempfile.TemporaryDirectory() as directory:
            demo_config_path = Path(directory, "demo.toml")
            demo_config_path.write_text(_DEMO_CONFIG, encoding="utf-8")
            options = replace(options, state=f"{directory}/demo.sqlite", config=config or demo_config_path)
            key = options.load_config()[1]
            server.run_service(
                options, lambda url: threading.Thread(target=_send_demo_traffic, args=(url, key), daemon=True).start()
            )
    else:
        server.run_service(options)


def _send_demo_traffic(url: str, key: str | None) -> None:
    from bidshade.cli.client import ServiceClient
    from bidshade.cli.traffic_driver import generate_simulated_batches, send_traffic

    typer.echo(f"Simulated traffic is running. Open {url}, and press Ctrl-C to stop.", err=True)
    batches = generate_simulated_batches(_DEMO_AUCTION_COUNT, "spring")
    with suppress(InputError):  # raised when the service stops
        send_traffic([ServiceClient(url, key)], batches, rate=_DEMO_AUCTIONS_PER_SECOND)
