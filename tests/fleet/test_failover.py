"""Test failover after a service process is killed or suspended, and after Sentinel promotes a replica."""

import signal
import subprocess
from contextlib import suppress

import redis
from server_process import ServerProcess, wait_until

from fleet.fake_exchange import FakeExchange
from fleet.fixtures import REDIS_SERVER_PATH, RedisProcess, find_free_port, suspend_process


def wait_for_additional_bids(exchange, bid_count=100):
    expected_count = exchange.bid_count + bid_count
    wait_until(lambda: exchange.bid_count >= expected_count)


def test_killing_leader_or_follower_neither_loses_nor_duplicates_wins(fleet):
    exchange = FakeExchange(fleet.start_servers(3))
    with exchange.run_in_background():
        for get_server in (fleet.wait_for_leader, fleet.get_follower):
            wait_for_additional_bids(exchange)
            process = get_server().process
            process.send_signal(signal.SIGKILL)
            process.wait()
            fleet.wait_for_leader(timeout_seconds=10)
        wait_for_additional_bids(exchange)
    stats = fleet.wait_for_consistent_stats(pending=0, **exchange.expected_totals)
    # A bid whose response was lost in a kill may be counted. A bid that was never journaled is counted from its notice.
    assert exchange.bid_count <= stats["bids"] <= exchange.bid_count + 2
    assert 0.9 * exchange.bid_count < stats["learned"]["landscape"] <= stats["bids"]


def test_resumed_leader_does_not_overwrite_newer_checkpoint(fleet):
    exchange = FakeExchange(fleet.start_servers(2))
    exchange.run_auctions(100)
    old_leader, new_leader = fleet.wait_for_leader(), fleet.get_follower()
    with suspend_process(old_leader.process):
        exchange.servers = [new_leader]
        exchange.run_auctions(100)
        fleet.wait_for_leader([new_leader], timeout_seconds=10)
        exchange.run_auctions(100)
        # After the new leader stops, the old one resumes to a free lease and a trimmed journal.
        new_leader.stop()
    exchange.servers = [old_leader]
    exchange.run_auctions(100)
    assert fleet.wait_for_leader() is old_leader
    stats = fleet.wait_for_consistent_stats(bids=exchange.bid_count, pending=0, **exchange.expected_totals)
    assert stats["learned"]["landscape"] <= exchange.bid_count
    assert stats["losses"] == exchange.bid_count - exchange.win_count


def test_service_reconnects_to_new_primary_after_sentinel_failover(tmp_path):
    port = find_free_port()
    with RedisProcess(tmp_path / "a") as old_primary, RedisProcess(tmp_path / "b") as new_primary:
        new_primary.replicate_from(old_primary)
        config_lines = [
            f"port {port}",
            "bind 127.0.0.1",
            f"sentinel monitor main 127.0.0.1 {old_primary.port} 1",
            "logfile sentinel.log",
        ]
        (tmp_path / "sentinel.conf").write_text("\n".join(config_lines))
        sentinel = subprocess.Popen([REDIS_SERVER_PATH, "sentinel.conf", "--sentinel"], cwd=tmp_path)
        try:
            client = redis.Redis("127.0.0.1", port)

            def request_failover():
                with suppress(redis.RedisError):
                    return client.execute_command("SENTINEL FAILOVER", "main")

            wait_until(lambda: "+slave" in "".join(path.read_text() for path in tmp_path.glob("sentinel.log")))
            with ServerProcess(tmp_path / "server", "", "--state", f"redis+sentinel://127.0.0.1:{port}/main") as server:
                bid = server.request_bid()
                new_primary.wait_for_replication(old_primary)
                wait_until(request_failover, 60)
                wait_until(lambda: "+switch-master" in (tmp_path / "sentinel.log").read_text(), 60)
                old_primary.replicate_from(new_primary)  # Sentinel would do this some seconds later
                assert server.send_notice("win", bid["id"]) == 200
                wait_until(
                    lambda: (
                        server.get_stats()["wins"] == 1 and "the shared store" not in server.get("/healthz")["failing"]
                    ),
                    60,
                )
        finally:
            sentinel.kill()
            sentinel.wait()
