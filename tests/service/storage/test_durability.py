"""Durability of the SQLite store across a shutdown, a kill and a full disk."""

import itertools
import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest
from server_process import ServerProcess, wait_until

CONFIG = "holdout = 0\n[exchanges.default]\ntimeout = 1"


def test_clean_shutdown_preserves_events_and_second_process_is_rejected(tmp_path):
    with ServerProcess(tmp_path, CONFIG.replace("= 1", "= 600")) as server:
        second_server = ServerProcess(tmp_path / "second", "", "--state", tmp_path / "bidshade.sqlite")
        assert "in use by another process" in second_server.get_startup_error()
        bids = [server.request_bid() for _ in range(30)]
        server.send_notice("loss", bids[0]["id"])
        server.stop(signal.SIGINT)
        server.start().send_notice("win", bids[1]["id"])
        stats = server.get_stats()
    assert [stats[name] for name in ("bids", "pending", "wins", "losses")] == [30, 30, 1, 1]


def test_kill_under_load_records_each_acknowledged_win_once(tmp_path):
    prices_by_id, acknowledged_ids = {}, set()

    def send_wins_until_killed():
        with httpx.Client(base_url=server.url, trust_env=False, timeout=30) as client, suppress(httpx.HTTPError):
            while True:
                bid = client.post("/v1/bid", json={"value": 2.0}).json()
                prices_by_id[bid["id"]] = bid["price"]
                client.get("/v1/notice/win", params={"id": bid["id"]}).raise_for_status()
                acknowledged_ids.add(bid["id"])

    with ServerProcess(tmp_path, CONFIG) as server, ThreadPoolExecutor(3) as pool:
        try:
            for _ in range(2):
                outcome_count = server.get_stats()["learned"]["landscape"]
                workers = [pool.submit(send_wins_until_killed) for _ in range(3)]
                wait_until(
                    lambda outcome_count=outcome_count: server.get_stats()["learned"]["landscape"] > outcome_count
                )
                outcome_count = server.get_stats()["learned"]["landscape"]
                server.process.kill()
                for worker in workers:
                    worker.result()
                server.kill()
                stats = server.start().get_stats()
                assert len(acknowledged_ids) <= stats["wins"] <= len(prices_by_id)
                assert stats["learned"]["landscape"] >= outcome_count
            for bid_id in [*prices_by_id.keys() - acknowledged_ids, *itertools.islice(reversed(prices_by_id), 100)]:
                assert server.send_notice("win", bid_id) == 200
            stats = server.get_stats()
        finally:
            server.kill()
    assert (stats["wins"], stats["spend"]) == (len(prices_by_id), pytest.approx(sum(prices_by_id.values()) / 1000))


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="resource.prlimit requires Linux")
def test_full_disk_allows_bids_rejects_notices_and_degrades_health(tmp_path):
    with ServerProcess(tmp_path, CONFIG) as server:
        server.send_notice("win", server.request_bid()["id"])
        limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (4_096, limits[1]))
        bids = [server.request_bid() for _ in range(20)]
        assert all(bid["price"] for bid in bids)
        assert server.send_notice("win", bids[0]["id"]) == server.send_notice("loss", bids[1]["id"]) == 503
        health = server.get("/healthz")
        assert (health["status"], health["failing"]) == ("degraded", ["storage"])
        assert health["problems"][0]["kind"] == "storage"
        assert "bidshade_storage_failing 1" in server.http.get("/metrics").text
        assert "storage" in server.get_stats()["process"]["trouble"]
        assert "problem: 'Storage: " in server.log_text
        assert server.post("/v1/rollout", mode="off")["stored"] is False
        assert server.request_bid()["price"] == 2

        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)
        wait_until(lambda: server.get("/healthz")["status"] == "ok")
        assert server.send_notice("win", bids[0]["id"]) == 200
        server.kill()
        stats = server.start().get_stats()
    assert (stats["bids"], stats["wins"]) == (22, 2)
