"""Test the service while Redis is killed, suspended or flushed."""

import asyncio
from contextlib import closing

import pytest
from server_process import wait_until

from bidshade.service.bidding import outbox
from bidshade.service.clock import Clock
from bidshade.service.failures import ComponentFailures
from bidshade.service.storage.factory import open_store
from bidshade.service.storage.records import WIN, LeaseReturnEvent, NoticeEvent, decode_batch
from bidshade.service.storage.store import START_POSITION
from fleet.fake_exchange import FakeExchange
from fleet.fixtures import suspend_process


def get_health_status(server):
    return server.get("/healthz")["status"]


def test_bidding_continues_during_outage_and_all_events_are_counted_afterwards(fleet):
    first_server, second_server = servers = fleet.start_servers(2)
    exchange = FakeExchange(servers)
    # In small batches: after 200 wins with no learning between them, the model would bid too low to win again.
    for _ in range(20):
        exchange.run_auctions(10)
        learned_counts = fleet.wait_for_consistent_stats(bids=exchange.bid_count, pending=0)["learned"]

    fleet.redis.kill()
    assert all(exchange.run_auctions(200))
    assert [server.get_stats()["learned"] for server in servers] == [learned_counts] * 2
    assert [get_health_status(server) for server in servers] == ["degraded"] * 2
    assert not first_server.post("/v1/rollout", share=0.9999999)["stored"]
    second_server.kill()  # its spool contains acknowledged notices
    fleet.redis.start()
    exchange.servers = [first_server, second_server.start()]
    fleet.wait_for_consistent_stats(
        bids=exchange.bid_count, rollout={"mode": "shade", "share": 0.9999999}, **exchange.expected_totals
    )

    # A suspended Redis applies a write after the sender's timeout, and then receives it again from the spool.
    with exchange.run_in_background():
        with suspend_process(fleet.redis.process):
            expected_count = exchange.bid_count + 100
            wait_until(lambda: exchange.bid_count >= expected_count)
        wait_until(lambda: [get_health_status(server) for server in servers] == ["ok"] * 2)
    stats = fleet.wait_for_consistent_stats(
        bids=exchange.bid_count, pending=0, losses=exchange.bid_count - exchange.win_count, **exchange.expected_totals
    )
    assert stats["learned"]["landscape"] > 0.9 * exchange.bid_count
    assert [server.get_stats()["process"]["spooled_bytes"] for server in servers] == [0, 0]
    assert wait_until(lambda: fleet.redis.client.xlen("bidshade:journal") < 50)


def test_full_spool_rejects_notices_and_spool_of_another_store_prevents_startup(fleet):
    server = fleet.create_server(f"spool_mb = 0.01\n{fleet.config}").start()
    fleet.redis.kill()
    bid_ids = [server.request_bid()["id"] for _ in range(300)]
    statuses = [server.send_notice("win", bid_id) for bid_id in bid_ids]
    assert 503 in statuses and set(statuses) <= {200, 503}
    assert server.request_bid()["price"] and server.get_stats()["process"]["spooled_bytes"] <= 0.01 * 2**20
    fleet.redis.start()
    fleet.wait_for_consistent_stats(bids=301, wins=statuses.count(200))
    wait_until(lambda: get_health_status(server) == "ok")
    assert {server.send_notice("win", bid_id) for bid_id in bid_ids} == {200}
    fleet.wait_for_consistent_stats(bids=301, wins=300)

    fleet.redis.client.flushall()
    assert server.send_notice("win", server.request_bid()["id"]) == 200
    assert wait_until(lambda: "lost this fleet's state" in str(server.get_stats()["process"]["trouble"]))
    server.stop()
    assert "spool.sqlite holds events for another store" in server.get_startup_error()


@pytest.fixture
def stores(redis, tmp_path):
    with closing(open_store(redis.url)) as store, closing(open_store(str(tmp_path / "spool"))) as spool:
        yield store, spool


def test_spool_drains_in_order_while_new_batches_are_sent(redis, stores):
    async def send_continuously():
        event_outbox = outbox.Outbox(*stores, 2**20, 1, ComponentFailures(), Clock())
        redis.kill()
        await event_outbox.send_batch()
        redis.start()
        drain_task = asyncio.create_task(event_outbox.drain_spool())
        while not drain_task.done():
            await event_outbox.send_batch()
        await event_outbox.send_batch()
        return event_outbox.spooled_bytes

    assert asyncio.run(send_continuously()) == 0
    sequences = [decode_batch(entry.batch).sequence for entry in stores[0].read(START_POSITION, 10_000)]
    assert sequences == [*range(1, len(sequences) + 1)]


def test_outbox_is_bounded_when_store_and_spool_are_unavailable(redis, stores):
    event_outbox = outbox.Outbox(*stores, 0, 1, ComponentFailures(), Clock())
    redis.kill()
    event_outbox.events += [*[NoticeEvent(b"", WIN)] * 150_000, LeaseReturnEvent(1, 1, 1)]
    asyncio.run(event_outbox.send_batch())
    assert (len(event_outbox.events), event_outbox.counters["dropped"]) == (100_000, 50_000)
    assert LeaseReturnEvent(1, 1, 1) not in event_outbox.events  # it may have been stored, and is not idempotent
