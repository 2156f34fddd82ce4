"""Request validation, limits and authentication, on a running server."""

import gzip
import json
import os
import re
import resource
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
from server_process import ServerProcess

BID_REQUEST = {"id": "r", "imp": [{"id": "1"}]}
CLOSING_BID_HEADERS = b"POST /v1/bid HTTP/1.1\r\nHost: a\r\nContent-Length: 11\r\nConnection: close\r\n"


@pytest.mark.parametrize(
    "body",
    [
        "", "[]", "{", b'{"value": 1, "placement": "\xff"}', '{"value": NaN}', '{"value": 1e999}', '{"value": -1}',
        '{"value": 1e20}', '{"value": true}', '{"value": 1, "flor": 1}', '{"value": 1, "placement": "a\\u0000"}',
        '{"value": 1, "timestamp": "soon"}', '{"value": 1, "candidates": []}', '{"candidates": [{"cpc": 1}]}',
    ],
)  # fmt: skip
def test_invalid_bid_body_is_rejected_and_not_counted(half_ratio_server, get_metric_delta, body):
    reply = half_ratio_server.http.post("/v1/bid", content=body)
    assert reply.status_code == 400
    assert reply.json()["error"]
    assert get_metric_delta("auctions") == 0


@pytest.mark.parametrize(
    ("body", "encoding", "status", "message"),
    [
        (b" " * (2**20 + 1), "identity", 413, "larger than"),
        (gzip.compress(b" " * 2**25), "gzip", 413, "inflates"),
        (b"{}", "gzip", 400, "not gzip"),
        (gzip.compress(b"{}")[:-6], "gzip", 400, "truncated"),
        (b"{}", "br", 415, "gzip"),
        (b'{"response": ' + b"[" * 100_000, "identity", 400, "nested"),
        (json.dumps({"request": BID_REQUEST | {"imp": [{"id": "1"}] * 101}, "response": {}}), "identity", 400, "100"),
        (json.dumps({"request": BID_REQUEST, "response": {"seatbid": [{"bid": [{}] * 501}]}}), "identity", 400, "500"),
    ],
    ids=["size", "inflated", "not-gzip", "truncated", "encoding", "nesting", "impressions", "bids"],
)
def test_body_outside_limits_is_rejected(half_ratio_server, body, encoding, status, message):
    reply = half_ratio_server.http.post("/v1/openrtb", content=body, headers={"Content-Encoding": encoding})
    assert reply.status_code == status
    assert message in reply.json()["error"]
    assert half_ratio_server.request_bid()["price"] == 1


def test_chunked_body_is_read_up_to_the_size_limit(half_ratio_server):
    assert half_ratio_server.http.post("/v1/bid", content=iter([b'{"value"', b": 4}"])).json()["price"] == 2
    assert half_ratio_server.http.post("/v1/bid", content=iter([b" " * 2**16] * 17)).status_code == 413


def send_raw_request(server, *segments):
    """Send each segment, and return the bytes received after each. The last must make the server close the socket."""
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=30) as connection:
        replies = []
        for segment in segments[:-1]:
            connection.sendall(segment)
            replies.append(connection.recv(65_536))
        connection.sendall(segments[-1])
        return [*replies, connection.makefile("rb").read()]


def test_pipelined_requests_are_answered_in_order(half_ratio_server):
    slow_request = f"GET /v1/notice/win?id={half_ratio_server.request_bid()['id']} HTTP/1.1\r\nHost: a\r\n\r\n".encode()
    (replies,) = send_raw_request(
        half_ratio_server, slow_request + b"GET /healthz HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n"
    )
    assert replies.index(b'{"ok":true}') < replies.index(b'{"status":"ok"')


def test_pipeline_over_the_limit_is_answered_up_to_the_limit(half_ratio_server):
    (replies,) = send_raw_request(half_ratio_server, b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n" * 40)
    assert (replies.count(b"200 OK"), replies.count(b"connection: close")) == (33, 1)
    assert "Traceback" not in half_ratio_server.log_text


def test_expect_100_continue_gets_an_interim_response(half_ratio_server):
    interim_reply, reply = send_raw_request(
        half_ratio_server, CLOSING_BID_HEADERS + b"Expect: 100-continue\r\n\r\n", b'{"value":4}'
    )
    assert interim_reply.startswith(b"HTTP/1.1 100")
    assert b'"price":2.0' in reply


@pytest.mark.parametrize(
    ("message", "status"),
    [
        (b"nonsense\r\n\r\n", 400),
        (b"GET /healthz HTTP/1.0\r\n\r\n", 200),
        (CLOSING_BID_HEADERS + b'Connection: close, upgrade\r\nUpgrade: h2c\r\n\r\n{"value":4}', 200),
        (b"CONNECT a:1 HTTP/1.1\r\n\r\n", 400),
        (b"GET /healthz HTTP/1.1\r\nEndless: " + b"x" * 2**21, 431),
        (b"GET /healthz HTTP/1.1\r\nLarge: " + b"x" * 70_000 + b"\r\n\r\n", 431),
    ],
    ids=["nonsense", "http-1.0", "offers-http-2", "connect", "endless-header", "large-header"],
)
def test_unusual_raw_request_gets_the_expected_status(half_ratio_server, message, status):
    assert send_raw_request(half_ratio_server, message)[0].startswith(b"HTTP/1.1 %d" % status)


def test_head_and_accept_encoding_follow_rfc_9110(half_ratio_server, get_metric_delta):
    head = half_ratio_server.http.head("/healthz")
    assert (head.status_code, head.content) == (200, b"") and int(head.headers["content-length"])
    id = half_ratio_server.request_bid()["id"]
    assert half_ratio_server.http.head("/v1/notice/win", params={"id": id}).status_code == 405
    for accept_encoding, coding in {"gzip;q=0": None, "br, *;q=0.0": None, "*": "gzip", "GZIP; q=0.5": "gzip"}.items():
        reply = half_ratio_server.http.get("/openapi.json", headers={"Accept-Encoding": accept_encoding})
        assert reply.headers.get("content-encoding") == coding
    assert get_metric_delta("wins") == 0


def test_invalid_batch_item_does_not_affect_other_items(half_ratio_server, get_metric_delta):
    bids = half_ratio_server.http.post(
        "/v1/bids", json=[{"value": 2}, {"value": -1}, {"value": 2, "timestamp": "x"}, 7, {"value": 4}]
    ).json()
    assert [bid.get("price") or bid["status"] for bid in bids] == [1, 400, 400, 400, 2]
    reports = [
        {"id": bids[0]["id"], "won": True},
        {"id": "other", "won": True},
        {"won": 1},
        {"id": bids[4]["id"], "won": False},
    ]
    replies = half_ratio_server.http.post("/v1/feedback", json=reports).json()
    assert [reply.get("ok") or reply["status"] for reply in replies] == [True, 404, 400, True]
    assert (get_metric_delta("bids"), get_metric_delta("wins"), get_metric_delta("losses")) == (2, 1, 1)
    assert half_ratio_server.http.post("/v1/bids", json=[{"value": 2}] * 1_001).status_code == 400


def test_stalled_notice_connections_do_not_block_new_clients(tmp_path):
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 8_192), hard_limit))
    limit_script = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))"
    (tmp_path / "sitecustomize.py").write_text(limit_script)
    paths = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    with ServerProcess(tmp_path, "", "--notice-port", 0, env={"PYTHONPATH": paths}) as server, ExitStack() as stack:
        server.send_notice("win", server.request_bid()["id"])
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        max_bytes = int(re.search(r"VmData:\s+(\d+)", status)[1]) * 1024 + 400 * 2**20
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (max_bytes, max_bytes))
        upload = b"POST /v1/notice/win HTTP/1.1\r\nHost: a\r\nContent-Length: 1048576\r\n\r\n" + b" " * 1_000_000
        for data in [upload] * 900 + [b""] * 1_100:
            connection = stack.enter_context(
                socket.create_connection(("127.0.0.1", urlsplit(server.notice_url).port), 30)
            )
            with suppress(ConnectionError):
                connection.sendall(data)
        with httpx.Client(trust_env=False) as client:
            id = client.post(f"{server.url}/v1/bid", json={"value": 2}).json()["id"]
            assert client.get(f"{server.notice_url}/v1/notice/win", params={"id": id}).status_code == 200
        assert server.get_stats()["wins"] == 2 and "Traceback" not in server.log_text


def test_incomplete_request_is_disconnected(half_ratio_server):
    with suppress(ConnectionResetError):
        assert send_raw_request(half_ratio_server, CLOSING_BID_HEADERS + b"\r\n{") == [b""]


def test_notice_port_serves_only_notice_paths(half_ratio_server):
    for path in half_ratio_server.get("/openapi.json")["paths"]:
        statuses = {
            half_ratio_server.http.request(method, half_ratio_server.notice_url + path).status_code
            for method in ("GET", "POST")
        }
        assert statuses == ({400} if path.startswith("/v1/notice/") else {404}), path


@pytest.mark.parametrize(
    "headers", [{"Origin": "https://other.example"}, {"Host": "other.example", "User-Agent": "Mozilla/5.0"}]
)
def test_cross_site_browser_request_is_rejected(half_ratio_server, headers):
    assert half_ratio_server.http.post("/v1/rollout", json={"mode": "off"}, headers=headers).status_code == 403


def test_api_key_is_required_except_for_notices_and_health(tmp_path):
    with ServerProcess(tmp_path, env={"BIDSHADE_API_KEY": "sesame"}) as server:
        paths = server.http.get("/openapi.json", headers={"X-API-Key": "sesame"}).json()["paths"]
        for path, methods in paths.items():
            for method in methods:
                status = server.http.request(method, path, headers={"Authorization": "Bearer wrong"}).status_code
                assert (status != 401) == path.startswith(("/v1/notice/", "/healthz")), path
        assert server.http.get("/", auth=("anyone", "sesame")).status_code == 200
        id = server.http.post("/v1/bid", json={"value": 2}, headers={"Authorization": "Bearer sesame"}).json()["id"]
        assert server.send_notice("win", id) == 200


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ("", ["--host", "0.0.0.0"], "needs an API key"),
        ('public_url = "https://notices.example"', [], "needs --notice-port"),
    ],
)
def test_startup_that_would_expose_the_api_fails(tmp_path, config, options, message):
    assert message in ServerProcess(tmp_path, config, *options).get_startup_error()


def test_api_conforms_to_its_openapi_document(tmp_path):
    # An invalid item of a batch is reported inside a 200 response.
    (tmp_path / "schemathesis.toml").write_text(
        '[[operations]]\ninclude-path = ["/v1/bids", "/v1/feedback"]\nchecks.negative_data_rejection.enabled = false'
    )
    with ServerProcess(tmp_path) as server:
        # The schema cannot express rules such as "either value or candidates", so schema-valid data can get a 400.
        options = "--max-examples 15 --seed 1 --phases coverage,fuzzing --exclude-checks positive_data_acceptance"
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", *options.split()]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stdout + result.stderr
        assert "Traceback" not in server.log_text
        assert 'path="/v1/openrtb",status="200"' in server.http.get("/metrics").text


@pytest.mark.parametrize("count", [1, 5])
def test_half_closed_connection_receives_every_response(half_ratio_server, count):
    address = urlsplit(half_ratio_server.url)
    with socket.create_connection((address.hostname, address.port), 30) as connection:
        connection.sendall(b"GET /v1/stats HTTP/1.1\r\nHost: a\r\n\r\n" * count)
        connection.shutdown(socket.SHUT_WR)
        assert connection.makefile("rb").read().count(b"HTTP/1.1 200") == count


def test_notice_port_has_a_lower_header_limit(half_ratio_server):
    headers = {"Padding": "x" * 20_000}
    assert half_ratio_server.http.get("/healthz", headers=headers).status_code == 200
    notice_url = f"{half_ratio_server.notice_url}/v1/notice/win"
    assert half_ratio_server.http.get(notice_url, headers=headers).status_code == 431
