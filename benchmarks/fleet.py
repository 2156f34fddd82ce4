"""Measure several service instances on a real Redis: leader throughput, failover, shared learning and an outage.

Usage: python benchmarks/fleet.py [learner] [takeover] [sharing] [outage]
"""

import argparse
import math
import os
import sys
import tempfile
import time
import tomllib
from contextlib import closing
from pathlib import Path

import pyarrow as pa

from bidshade.backtest.markets import PRESETS, simulate
from bidshade.backtest.replay.config import ReplayConfig
from bidshade.cli.traffic_driver import iterate_bid_requests, send_traffic
from bidshade.logs.reader import read_log
from bidshade.service.bidding.bidder import Opportunity
from bidshade.service.config import ExchangeConfig, ServiceConfig, parse_config
from bidshade.service.learning.state import SharedState
from bidshade.service.node import Node
from bidshade.service.settings import resolve_settings
from bidshade.service.storage import records
from bidshade.service.storage.factory import open_store

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from fleet.fixtures import Fleet, suspend_process
from server_process import wait_until

SHORT_TIMEOUT_CONFIG = "[exchanges.default]\ntimeout = 1\n"
BIDS_PER_BATCH, BATCHES_PER_SECOND = 100, 1_000
HEADROOM_FRACTION = 0.5  # fraction of the leader's throughput reserved for the backlog after an outage


def create_durable_fleet(directory, config=""):
    return Fleet(directory, config, fsync="always")


def create_simulated_log(row_count):
    return read_log(pa.Table.from_batches(simulate(PRESETS["default"], row_count)))


def build_journal(url, row_count):
    """Return encoded journal batches as a bidder sends them, and their event count.

    Each bid's win or loss notice is in the following batch.
    """
    with closing(open_store(url)) as store:
        node = Node(resolve_settings(parse_config(tomllib.loads(SHORT_TIMEOUT_CONFIG)), store), store)
    node.checkpoints.state = SharedState(node.settings, {})
    bidder, batches, notices = node.bidder, [], []
    bidder.arm_assigner.update_split(node.settings, node.checkpoints.state.summary)
    for batch in create_simulated_log(row_count).batches():
        for auction_count, (body, market_price) in enumerate(iterate_bid_requests(batch), start=1):
            features = body["features"]
            opportunity = Opportunity(
                body["value"], body["floor"], body["placement"], features, features["exchange"], None,
                body["timestamp"],
            )  # fmt: skip
            quote = bidder.compute_quote(opportunity, bidder.draw_arm(opportunity))
            if bidder.commit_bid(opportunity, quote, price := quote.bid.price):
                won, payload = price >= market_price, node.outbox.events[-1].payload
                notices.append(records.NoticeEvent(payload, records.WIN if won else records.OUTBID, won * price * 100))
                if quote.learning_arm:
                    node.checkpoints.state.shaders[quote.learning_arm].observe(quote.bid, won)
            if auction_count % BIDS_PER_BATCH == 0 or auction_count == len(batch):
                batches.append((node.outbox.events, time.time()))
                node.outbox.events, notices = notices, []
    empty_batches = [([], time.time())] * 5 * BATCHES_PER_SECOND  # 5 s of uptime, so that the last bids time out
    batches += [(node.outbox.events, time.time()), *empty_batches]
    encoded_batches = [
        records.encode(
            records.EventBatch(
                node.settings.process_epoch,
                sequence,
                events,
                {},
                send_time=send_time,
                uptime_seconds=sequence / BATCHES_PER_SECOND,
            )
        )
        for sequence, (events, send_time) in enumerate(batches, start=1)
    ]
    return encoded_batches, sum(len(events) for events, _ in batches)


def get_cpu_seconds(process):
    """Return the user and system CPU time of `process`, or NaN on a system without /proc."""
    stat_path = Path(f"/proc/{process.pid}/stat")
    clock_ticks = sum(map(int, stat_path.read_text().split()[13:15])) if stat_path.exists() else math.nan
    return clock_ticks / os.sysconf("SC_CLK_TCK")


def get_stored_bytes(client, key_group):
    keys = [key for key in client.hkeys("bidshade:state") if key.startswith(f"private/{key_group}/".encode())]
    return sum(client.hstrlen("bidshade:state", key) for key in keys)


def report_leader_throughput(directory, options):
    """Time the leader on a journal backlog, from its first read to the checkpoint that includes the last event."""
    with create_durable_fleet(directory, SHORT_TIMEOUT_CONFIG) as fleet:
        (server,), client = fleet.start_servers(1), fleet.redis.client
        batches, event_count = build_journal(fleet.redis.url, options.bids)
        with suspend_process(server.process):
            pipeline = client.pipeline(transaction=False)
            for batch in batches:
                pipeline.xadd("bidshade:journal", {"": batch})
            last_position = int(pipeline.execute()[-1].split(b"-")[0])
            journal_bytes = client.memory_usage("bidshade:journal", samples=0) / options.bids
            start_time, cpu_seconds = time.perf_counter(), get_cpu_seconds(server.process)
        wait_until(lambda: int(client.hget("bidshade:head", "position").split(b"-")[0]) >= last_position, 600)
        elapsed_seconds, cpu_seconds = time.perf_counter() - start_time, get_cpu_seconds(server.process) - cpu_seconds
        stats = server.get_stats()
        assert (stats["auctions"], stats["pending"], stats["evicted"]) == (options.bids, 0, 0)
        ledger_bytes = get_stored_bytes(client, "facts") / options.bids
    print(f"\n{event_count:,} events of {options.bids:,} auctions; learned from {stats['learned']['landscape']:,}")
    print(f"leader: {event_count / elapsed_seconds:,.0f} events/s; {event_count / cpu_seconds:,.0f} per CPU second")
    pending_bid_bytes = measure_pending_bytes(directory / "pending")
    print(
        f"bytes per bid in Redis: {journal_bytes:.0f} in the journal, "
        f"{pending_bid_bytes:.0f} pending, {ledger_bytes:.1f} in the ledger"
    )
    print_sizing(options.bids / elapsed_seconds, journal_bytes, pending_bid_bytes, ledger_bytes)


def measure_pending_bytes(directory, row_count=20_000):
    """Return the Redis memory, in bytes, of one bid that has not timed out yet."""
    with create_durable_fleet(directory, "[exchanges.default]\ntimeout = 600") as fleet:
        (server,), client = fleet.start_servers(1), fleet.redis.client
        initial_bytes = client.memory_usage("bidshade:state", samples=0)
        for batch in build_journal(fleet.redis.url, row_count)[0]:
            client.xadd("bidshade:journal", {"": batch})
        server.stop()
        (server,) = fleet.start_servers(1)
        return (client.memory_usage("bidshade:state", samples=0) - initial_bytes) / server.get_stats()["pending"]


def print_sizing(leader_bids_per_second, journal_bytes, pending_bid_bytes, ledger_bytes):
    """Print the capacity needed at several bid rates, extrapolated from one leader's throughput and bytes per bid."""
    timeout, horizon = ExchangeConfig().timeout, ServiceConfig().horizon
    print(
        f"\nCalculated, not measured: one notice per bid, a {timeout:.0f} s timeout, a {horizon} s horizon, "
        f"leaders {1 - HEADROOM_FRACTION:.0%} busy"
    )
    print("| Bids/s | Leaders | Journal, MB/s | Redis memory, MB | Backlog of one minute, MB |")
    print("|--:|--:|--:|--:|--:|")
    for bid_rate in (1_000, 10_000, 100_000, 1_000_000):
        leader_count = math.ceil(bid_rate / (leader_bids_per_second * (1 - HEADROOM_FRACTION)))
        memory_mb = bid_rate * (journal_bytes + pending_bid_bytes * timeout + ledger_bytes * 2 * horizon) / 1e6
        journal_mb_per_second = bid_rate * journal_bytes / 1e6
        print(
            f"| {bid_rate:,} | {leader_count} | {journal_mb_per_second:,.1f} | {memory_mb:,.0f} | "
            f"{journal_mb_per_second * 60:,.0f} |"
        )


def report_takeover(directory, options):
    durations = []
    with create_durable_fleet(directory) as fleet:
        fleet.start_servers(1)
        for _ in range(options.kills):
            (follower,) = fleet.start_servers(1)
            fleet.wait_for_leader().kill()
            start_time = time.perf_counter()
            assert fleet.wait_for_leader() is follower
            durations.append(time.perf_counter() - start_time)
    print(f"\ntakeover after kill -9 of the leader: {', '.join(f'{seconds:.1f}' for seconds in durations)} s")


def report_shared_learning(directory, options):
    log = read_log(options.log) if options.log else create_simulated_log(options.rows)
    batches = list(ReplayConfig(max_row_count=options.rows).iterate_batches(log))
    max_surplus = sum(
        max(body["value"] - max(price, body.get("floor") or 0), 0) / 1000
        for batch in batches
        for body, price in iterate_bid_requests(batch)
    )
    print(f"\nsurplus share on {options.log or 'a simulated market'}, at up to {options.rate:,} auctions/s")
    for instance_count in (1, 4):
        with create_durable_fleet(directory / str(instance_count), f"holdout = 0\n{SHORT_TIMEOUT_CONFIG}") as fleet:
            fleet.start_servers(instance_count)
            start_time = time.perf_counter()
            traffic = send_traffic(fleet.create_clients(), batches, rate=options.rate)
            rate = traffic.auctions / (time.perf_counter() - start_time)
            fleet.wait_for_consistent_stats(wins=traffic.wins, bids=traffic.bids)
        print(
            f"{instance_count} instances: {traffic.surplus / max_surplus:.2%} of "
            f"{traffic.auctions:,} auctions at {rate:.0f}/s"
        )


def report_outage(directory, options):
    rate = 200
    batches = list(create_simulated_log(options.outage * rate).batches())
    with create_durable_fleet(directory, SHORT_TIMEOUT_CONFIG) as fleet:
        servers = fleet.start_servers(2)
        initial_traffic = send_traffic(fleet.create_clients(), create_simulated_log(2_000).batches())
        fleet.wait_for_consistent_stats(wins=initial_traffic.wins, pending=0)
        fleet.redis.kill()
        start_time = time.perf_counter()
        outage_traffic = send_traffic(fleet.create_clients(), batches, rate=rate)
        outage_seconds = time.perf_counter() - start_time
        spooled_bytes = sum(server.get_stats()["process"]["spooled_bytes"] for server in servers)
        fleet.redis.start()
        start_time = time.perf_counter()
        stats = fleet.wait_for_consistent_stats(
            120, wins=initial_traffic.wins + outage_traffic.wins, bids=initial_traffic.bids + outage_traffic.bids
        )
        recovery_seconds = time.perf_counter() - start_time
        assert math.isclose(stats["spend"], initial_traffic.spend + outage_traffic.spend)
        wait_until(lambda: fleet.redis.client.xlen("bidshade:journal") < 50)
    print(
        f"\nRedis killed for {outage_seconds:.0f} s: {outage_traffic.bids:,} bids, "
        f"{outage_traffic.wins:,} wins, {spooled_bytes:,} bytes spooled"
    )
    print(f"both instances reported all bids, wins and spend {recovery_seconds:.1f} s after its restart")


def main():
    benchmarks = {
        "learner": report_leader_throughput,
        "takeover": report_takeover,
        "sharing": report_shared_learning,
        "outage": report_outage,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="|".join(benchmarks), help="benchmarks to run; all by default")
    parser.add_argument("--bids", type=int, default=500_000, help="learner: number of auctions in the backlog")
    parser.add_argument("--kills", type=int, default=3, help="takeover: number of times that the leader is killed")
    parser.add_argument("--log", type=Path, help="sharing: auction log; a simulated market by default")
    parser.add_argument("--rows", type=int, default=50_000, help="sharing: number of log rows to send")
    parser.add_argument("--rate", type=int, default=500, help="sharing: auctions per second, for 1 and 4 instances")
    parser.add_argument("--outage", type=int, default=60, help="outage: duration in seconds")
    options = parser.parse_args()
    for name in options.names or benchmarks:
        with tempfile.TemporaryDirectory() as directory:
            benchmarks[name](Path(directory), options)


if __name__ == "__main__":
    main()
