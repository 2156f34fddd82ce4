"""Measure the throughput, latency and memory of the service on the loopback interface.

Usage: python benchmarks/service.py [rate] [latency] [budgets] [memory]
"""

import argparse
import gc
import random
import select
import socket
import subprocess
import sys
import tempfile
import time
from collections import deque
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from timeit import timeit

import msgspec
import numpy as np
import psutil

from bidshade.cli.client import ServiceClient

CONNECTION_COUNT, PLACEMENT_COUNT, BATCH_SIZE = 32, 200, 64
NOTICE_TEMPLATE = b"GET /v1/notice/%s HTTP/1.1\r\nhost: 127.0.0.1\r\n\r\n"
CONFIG_TEMPLATE = "horizon = {horizon}\n[exchanges.default]\ntimeout = {timeout}\n"


def build_bid_body(index, campaign=None):
    features = {"domain": f"site{index % 40}.example", "size": "300x250", "country": "DEU"}
    value = round(2 + index % 17 / 8, 2)
    body = {"value": value, "placement": f"p{index}", "floor": 0.2, "exchange": "adx", "features": features}
    return body | {"campaign": campaign} if campaign else body


def build_openrtb_body(index):
    simple_body = build_bid_body(index)
    banner = {"w": 300, "h": 250, "pos": 1, "battr": [1, 3, 8], "format": [{"w": 300, "h": 250}]}
    request = {
        "id": f"request-{index:024}", "at": 1, "tmax": 120, "cur": ["USD"], "bcat": ["IAB25", "IAB26"],
        "imp": [{"id": "1", "tagid": simple_body["placement"], "bidfloor": 0.2, "secure": 1, "banner": banner}],
        "site": {
            "id": "17", "domain": simple_body["features"]["domain"], "page": "https://site.example/news/a-story",
            "cat": ["IAB12"], "publisher": {"id": "9", "name": "A publisher"},
        },
        "device": {
            "ua": "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Safari/537.36",
            "ip": "192.0.2.1", "devicetype": 2, "language": "de", "geo": {"country": "DEU", "city": "Bonn"},
        },
        "user": {"id": "u" * 32, "buyeruid": "b" * 24},
    }  # fmt: skip
    bid = {
        "id": "1", "impid": "1", "price": simple_body["value"], "crid": "c1", "adomain": ["brand.example"],
        "nurl": "https://dsp.example/win?shade=${BIDSHADE_ID}&price=${AUCTION_PRICE}",
        "adm": f"<a href='https://brand.example/{'x' * 300}'><img src='https://cdn.example/a.png'></a>",
    }  # fmt: skip
    response = {"id": request["id"], "cur": "USD", "seatbid": [{"seat": "1", "bid": [bid]}]}
    return {"request": request, "response": response, "exchange": "adx"}


BODY_BUILDERS = {"/v1/bid": build_bid_body, "/v1/openrtb": build_openrtb_body}


def encode_post(path, body):
    header_template = (
        b"POST %s HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
    )
    content = msgspec.json.encode(body)
    return header_template % (path.encode(), len(content)) + content


def serve_baseline(port):
    """Serve a baseline that only parses requests, with FastAPI and pydantic on the same uvloop and httptools.

    Its models declare only the fields that shading needs.
    """
    import uvicorn
    from fastapi import FastAPI
    from pydantic import create_model

    def create_optional_model(name, **fields):
        return create_model(name, **{field: (field_type | None, None) for field, field_type in fields.items()})

    impression = create_optional_model(
        "Impression", id=str, tagid=str, bidfloor=float, banner=create_optional_model("Banner", w=int, h=int)
    )
    device = create_optional_model("Device", devicetype=int, geo=create_optional_model("Geo", country=str))
    site = create_optional_model("Site", domain=str)
    request = create_optional_model(
        "Request", id=str, at=int, cur=list[str], imp=list[impression], site=site, device=device
    )
    seat = create_optional_model(
        "Seat", bid=list[create_optional_model("Bid", id=str, impid=str, price=float, nurl=str)]
    )
    response = create_optional_model("Response", id=str, cur=str, seatbid=list[seat])
    envelope = create_optional_model("Envelope", request=request, response=response, exchange=str)
    simple_body = create_optional_model(
        "Plain", value=float, placement=str, floor=float, exchange=str, features=dict[str, str]
    )
    app = FastAPI()

    @app.post("/v1/bid")
    async def handle_bid(body: simple_body):
        return {}

    @app.post("/v1/openrtb")
    async def handle_openrtb(body: envelope):
        return {}

    uvicorn.run(app, port=port, log_level="warning", access_log=False, timeout_keep_alive=600)


@contextmanager
def run_server(config=None):
    """Run the service with the TOML text `config`, or the baseline if it is None. Yield the port and the process."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as directory:
        command = [Path(__file__).resolve(), "--baseline-port", str(port)]
        if config is not None:
            Path(directory, "config.toml").write_text(config)
            command = ["-m", "bidshade", "serve", "--port", str(port), "--config", "config.toml"]
        process = subprocess.Popen([sys.executable, *command], cwd=directory, stderr=subprocess.DEVNULL)
        try:
            while process.poll() is None:
                with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield port, psutil.Process(process.pid)
        finally:
            process.terminate()
            process.wait()


def fetch_stats(port):
    return ServiceClient(f"http://127.0.0.1:{port}").request_json("/v1/stats")


def is_response_complete(response):
    headers, separator, body = response.partition(b"\r\n\r\n")
    return separator and len(body) == int(headers.partition(b"content-length: ")[2].partition(b"\r")[0])


def build_outcome_notice(response, bid_count):
    """Return the win or loss notice for a bid against a log-normal market price, or None if there was no bid."""
    if (id_offset := response.find(b'"id":"', max(0, response.find(b'"bidshade"')))) < 0:
        return None
    bid_id = response[id_offset + 6 : id_offset + 70]
    price = response.partition(b'"price":')[2].partition(b",")[0]
    if float(price) >= random.lognormvariate(0, 0.5):
        return NOTICE_TEMPLATE % (b"win?id=%s&price=%s" % (bid_id, price))
    return NOTICE_TEMPLATE % (b"loss?id=%s&loss=102" % bid_id)


def build_batch_feedback(response, bid_count):
    bids = msgspec.json.decode(response.partition(b"\r\n\r\n")[2])
    results = [{"id": bid["id"], "won": bid["price"] >= random.lognormvariate(0, 0.5)} for bid in bids]
    return encode_post("/v1/feedback", results)


def build_sampled_notice(response, bid_count):
    """Return a notice for every tenth bid. The other bids time out and are trained on as losses."""
    return None if bid_count % 10 else build_outcome_notice(response, bid_count)


def generate_load(port, path, duration_seconds, build_notice=None, rate=None, bodies=None):
    """Send requests for `duration_seconds`, and return the latencies in seconds of "bids" and of "notices".

    `build_notice(response, bid_count)` returns a follow-up request or None. With `rate`, in bids per second, arrivals
    are a Poisson process and latency is measured from the scheduled time. Otherwise every connection is kept busy.
    """
    if not bodies and path == "/v1/bids":
        bodies = [[*map(build_bid_body, random.choices(range(PLACEMENT_COUNT), k=BATCH_SIZE))] for _ in range(50)]
    elif not bodies:
        bodies = map(BODY_BUILDERS[path], range(PLACEMENT_COUNT))
    requests = [encode_post(path, body) for body in bodies]
    idle_connections = [
        socket.create_connection(("127.0.0.1", port)) for _ in range(4 if path == "/v1/bids" else CONNECTION_COUNT)
    ]
    busy_connections, notices, latencies = {}, deque(), {"bids": [], "notices": []}
    next_bid_time = time.perf_counter()
    end_time = next_bid_time + duration_seconds
    while (now := time.perf_counter()) < end_time or busy_connections:
        while idle_connections and now < end_time and (notices or next_bid_time <= now):
            if notices:
                kind, (start_time, request) = "notices", notices.popleft()
            else:
                kind, start_time, request = "bids", next_bid_time if rate else now, random.choice(requests)
                next_bid_time += random.expovariate(rate) if rate else 0
            busy_connections[idle_connections[-1]] = (kind, start_time, b"")
            idle_connections.pop().sendall(request)
        timeout_seconds = max(0, next_bid_time - time.perf_counter()) if idle_connections and now < end_time else 1
        for connection in select.select(busy_connections, [], [], timeout_seconds)[0]:
            kind, start_time, response = busy_connections.pop(connection)
            response += connection.recv(65_536) or sys.exit("the server closed a connection")
            if not is_response_complete(response):
                busy_connections[connection] = (kind, start_time, response)
                continue
            now = time.perf_counter()
            assert response.startswith(b"HTTP/1.1 200"), response
            latencies[kind].append(now - start_time)
            idle_connections.append(connection)
            if kind == "bids" and build_notice and (notice := build_notice(response, len(latencies[kind]))):
                notices.append((now, notice))
    for connection in idle_connections:
        connection.close()
    return latencies


def report_throughput(options):
    """Print the maximum throughput. The cases are interleaved, so that background load affects all of them."""
    print(f"{'Median of 3 rounds':44}{'bids/s':>9}{'requests/s':>12}{'CPU us/bid':>12}{'x baseline':>12}")
    with run_server() as baseline, run_server(CONFIG_TEMPLATE.format(horizon=1_800, timeout=0.5)) as service:
        for path in BODY_BUILDERS:
            cases = {
                "FastAPI, parsing only": (path, *baseline, None),
                "bidshade, 1 bid in 10 with a notice": (path, *service, build_sampled_notice),
                "bidshade, every bid with a notice": (path, *service, build_outcome_notice),
            }
            if path == "/v1/bid":
                cases[f"bidshade, batches of {BATCH_SIZE} with results"] = ("/v1/bids", *service, build_batch_feedback)
            measurements = [
                [measure_throughput(options.seconds / 3, *case) for case in cases.values()] for _ in range(3)
            ]
            medians = np.median(measurements, axis=0)
            print(path)
            for name, (bid_rate, request_rate, cpu_per_bid) in zip(cases, medians, strict=True):
                print(
                    f"  {name:42}{bid_rate:9,.0f}{request_rate:12,.0f}"
                    f"{cpu_per_bid:12.0f}{bid_rate / medians[0, 0]:12.2f}"
                )
        stats = fetch_stats(service[0])
        print(f"Trained on {sum(stats['learned'].values()):,} of {stats['bids']:,} bids; the holdout is 10%.")


def measure_throughput(seconds, path, port, process, build_notice):
    """Return bids per second, requests per second, and CPU microseconds per bid.

    An untimed first second warms the server up and lets training on timed-out bids reach its steady rate.
    """
    generate_load(port, path, 1, build_notice)
    cpu_seconds = sum(process.cpu_times()[:2])
    bid_count, notice_count = map(len, generate_load(port, path, seconds, build_notice).values())
    cpu_seconds = sum(process.cpu_times()[:2]) - cpu_seconds
    time.sleep(0.7)  # let the last bids time out before the next measurement
    request_count, bid_count = bid_count + notice_count, bid_count * (BATCH_SIZE if path == "/v1/bids" else 1)
    return bid_count / seconds, request_count / seconds, cpu_seconds / bid_count * 1e6


def report_latency(options):
    timeout = min(options.seconds, 12)  # long enough for checkpoints to include pending bids
    print(f"\n{f'At {options.rate:,} bids/s, ms':28}{'count':>9}{'p50':>8}{'p90':>8}{'p99':>8}{'p99.9':>8}{'max':>8}")
    with run_server() as baseline, run_server(CONFIG_TEMPLATE.format(horizon=1_800, timeout=timeout)) as service:
        generate_load(service[0], "/v1/bid", timeout, build_outcome_notice, options.rate)
        cases = [("FastAPI", baseline[0], "/v1/bid", None)]
        for name, port, path, build_notice in cases + [
            (path, service[0], path, build_outcome_notice) for path in BODY_BUILDERS for _ in range(options.runs)
        ]:
            generate_load(port, path, 1, build_notice, options.rate)
            for kind, latencies in generate_load(port, path, options.seconds, build_notice, options.rate).items():
                if latencies:
                    percentiles = np.percentile(latencies, (50, 90, 99, 99.9, 100)) * 1e3
                    print(f"{f'{name}, {kind}':28}{len(latencies):9,}" + "".join(f"{ms:8.2f}" for ms in percentiles))


def report_budgets(options):
    """Print throughput and latency with few and many budgets. Bids are uniformly distributed over the campaigns."""
    print(f"\n{'Budgets':>8}{'bids/s':>9}{'idle CPU':>10}{'p99 ms':>8}{'max':>8}{'stats ms':>10}{'metrics':>9}")
    for budget_count in (20, 10_000):
        config = CONFIG_TEMPLATE.format(horizon=1_800, timeout=0.5)
        config += "".join(f"[budgets.c{index}]\namount = 1e6\n" for index in range(budget_count))
        bodies = [build_bid_body(index % PLACEMENT_COUNT, f"c{index % budget_count}") for index in range(10_000)]
        with run_server(config) as (port, process):
            generate_load(port, "/v1/bid", 2, build_sampled_notice, bodies=bodies)
            bid_count = len(
                generate_load(port, "/v1/bid", options.seconds, build_sampled_notice, bodies=bodies)["bids"]
            )
            time.sleep(2)
            idle_cpu = process.cpu_percent(3)
            latencies = generate_load(port, "/v1/bid", options.seconds, build_sampled_notice, options.rate, bodies)[
                "bids"
            ]
            p99_ms, max_ms = np.percentile(latencies, (99, 100)) * 1e3
            client = ServiceClient(f"http://127.0.0.1:{port}")
            stats_ms, metrics_ms = (
                timeit(partial(client.request_bytes, path), number=1) * 1e3 for path in ("/v1/stats", "/metrics")
            )
            print(
                f"{budget_count:8,}{bid_count / options.seconds:9,.0f}{idle_cpu:9.0f}%"
                f"{p99_ms:8.1f}{max_ms:8.1f}{stats_ms:10.0f}{metrics_ms:9.0f}"
            )


def report_memory(options):
    with run_server(CONFIG_TEMPLATE.format(horizon=1_800, timeout=1_800)) as (port, process):
        readings = []
        for seconds in (2, options.seconds):
            generate_load(port, "/v1/bid", seconds)
            readings.append((fetch_stats(port)["pending"], process.memory_info().rss))
        bid_count, resident_bytes = np.subtract(readings[1], readings[0])
        print(f"\n{resident_bytes / bid_count:.0f} resident bytes per pending bid, over {bid_count:,} bids")
    with run_server(CONFIG_TEMPLATE.format(horizon=3, timeout=2)) as (port, process):
        print(f"Resident MB through {options.soak:g} s at {options.rate:,} bids/s, with a horizon of 3 s:")
        for _ in range(10):
            generate_load(port, "/v1/bid", options.soak / 10, build_outcome_notice, options.rate)
            print(f"{process.memory_info().rss / 2**20:.1f}", end="  ", flush=True)
        print()


if __name__ == "__main__":
    benchmarks = {
        "rate": report_throughput,
        "latency": report_latency,
        "budgets": report_budgets,
        "memory": report_memory,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(benchmarks)}; all by default")
    parser.add_argument("--seconds", type=float, default=30, help="duration of each measurement")
    parser.add_argument("--runs", type=int, default=5, help="number of latency measurements per route")
    parser.add_argument("--soak", type=float, default=120, help="duration of the memory soak test in seconds")
    parser.add_argument("--rate", type=int, default=2_000, help="bids per second in the fixed-rate measurements")
    parser.add_argument("--baseline-port", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.baseline_port:
        serve_baseline(arguments.baseline_port)
    else:
        gc.disable()  # garbage collection in the load generator would count as server latency
        for name in arguments.names or benchmarks:
            benchmarks[name](arguments)
