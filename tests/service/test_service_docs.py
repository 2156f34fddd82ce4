"""The examples and reference tables of docs/service.md and docs/wiring.md match the service."""

import random
import re
import tomllib
from pathlib import Path

import msgspec
import pytest
from doc_examples import read_released_file
from server_process import ServerProcess

from bidshade.service import config

ROOT = Path(__file__).parents[2]
MANUAL, WIRING = ((ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("service.md", "wiring.md"))


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("edition", ["current", "released"])
def test_wiring_guide_code_runs(edition, tmp_path, monkeypatch):
    guide = WIRING if edition == "current" else read_released_file("docs/wiring.md")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ServerProcess(tmp_path, find_code_blocks(guide, "toml")[0]) as server:
        code = "\n".join(find_code_blocks(guide, "python")).replace("http://127.0.0.1:8000", server.url)
        exec(code.replace("timeout=0.02", "timeout=30"), {})  # a busy machine must not fail the test
        assert server.get_stats()["wins"] == 2


def test_manual_config_example_is_valid():
    assert (
        config.parse_config(tomllib.loads(find_code_blocks(MANUAL, "toml")[0])).get_exchange_config("adx").timeout == 60
    )


def test_manual_documents_every_setting_and_path(half_ratio_server):
    for section in config.ConfigSection.__subclasses__():
        for field in msgspec.structs.fields(section):
            assert re.search(rf"`\[?{field.name}[`.\]]", MANUAL), field.name
    for path in half_ratio_server.get("/openapi.json")["paths"]:
        assert path.startswith("/dashboard.") or path.replace("/v1/notice", "") in MANUAL


def test_wiring_guide_keeps_prices_unchanged_before_the_rollout(tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    namespace, rng = {}, random.Random(0)

    def get_submitted_price(price):
        bid = {"id": "1", "impid": "1", "price": price, "ext": {"bidshade": {"value": price / 0.7}}}
        response = namespace["shade"]({"id": "r", "imp": [{"id": "1"}]}, {"seatbid": [{"bid": [bid]}]}, "adx")
        assert "value" not in str(response)
        return response["seatbid"][0]["bid"][0]["price"]

    current_bids = [rng.uniform(0.5, 3) for _ in range(200)]
    with ServerProcess(tmp_path, find_code_blocks(WIRING, "toml")[0]) as server:
        exec(
            find_code_blocks(WIRING, "python")[0].replace("http://127.0.0.1:8000", server.url).replace("0.02", "30"),
            namespace,
        )
        assert [*map(get_submitted_price, current_bids)] == current_bids
        assert server.get_stats()["bids"] == 200
    assert (
        get_submitted_price(1.68) == 1.68
    )  # with the server stopped, the guide's code falls back to the original price
