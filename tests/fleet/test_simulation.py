"""Run service nodes on a simulated clock with injected faults, and compare their totals with the exchange's.

Clock steps, restarts, Redis failovers, and lost, late and duplicate notices are injected at random.
"""

import asyncio
import heapq
import json
import random
import time
import tomllib
from collections import Counter
from contextlib import ExitStack
from unittest import mock

import msgspec
import pytest

from bidshade.service.config import parse_config
from bidshade.service.errors import HttpError
from bidshade.service.http.routes import create_routes
from bidshade.service.node import Node
from bidshade.service.reporting.request_metrics import RequestMetrics
from bidshade.service.settings import resolve_settings
from bidshade.service.storage.factory import open_store
from fleet.fixtures import REDIS_SERVER_PATH, RedisProcess

DURATION_SECONDS, BIDS_PER_SECOND, BUDGET_AMOUNT = 400, 12, 1.5
CONFIG = f"horizon = 60\n[exchanges.default]\ntimeout = 3\n[budgets.c]\namount = {BUDGET_AMOUNT}\nperiod = 1000000000"
DATA_LOSS_PROBLEM_KINDS = {"the store's history", "unbooked"}


class SimulatedClock:
    """The true time, and the clock offset in seconds of the process that is currently running."""

    now, offset_seconds = 1_800_000_000.0, 0.0


class SimulatedProcess:
    """A Node with its stores, its routes and its own clock offset."""

    def __init__(self, clock, store_address, spool_path):
        self.clock, self.store_address, self.spool_path, self.offset_seconds = clock, store_address, spool_path, 0.0

    async def start(self):
        self.clock.offset_seconds = self.offset_seconds
        self.stores = [
            open_store(self.store_address),
            *([open_store(self.spool_path)] if "://" in self.store_address else []),
        ]
        for store in self.stores:
            if not store.is_shared:
                store._database.execute("PRAGMA synchronous = OFF")
        self.node = Node(resolve_settings(parse_config(tomllib.loads(CONFIG)), self.stores[0]), *self.stores)
        await self.node.start()
        self.routes = create_routes(self.node, RequestMetrics())

    def kill(self):
        for store in self.stores:
            store.close()

    def call_handler(self, method, path, arguments):
        self.clock.offset_seconds, route = self.offset_seconds, self.routes[method, path]
        return route.handler(
            msgspec.json.decode(json.dumps(arguments), type=route.body_type) if route.body_type else arguments
        )

    async def handle_requests(self, *requests):
        """Run the async handlers of `requests`, and return each one's response, or the status of its HttpError."""
        tasks = [asyncio.ensure_future(self.call_handler(*request)) for request in requests]
        while not all(task.done() for task in tasks):
            await asyncio.sleep(0)
            await self.node.outbox.send_batch()
        return [task.exception().status if isinstance(task.exception(), HttpError) else task.result() for task in tasks]

    async def run_jobs(self):
        """Run each background job once, and return the kinds of the current health problems."""
        self.clock.offset_seconds = self.offset_seconds
        await self.node.outbox.send_batch()
        for job in self.node.job_intervals:
            await self.node.try_job(job)
        return {problem.kind for problem in await self.node.update_problems()}


class RedisPair:
    """A Redis primary and replica behind one symlinked socket. A demoted primary keeps its connections open."""

    def __init__(self, stack, directory):
        self.primary, self.replica = (stack.enter_context(RedisProcess(directory / name)) for name in "ab")
        self.socket_link = self.primary.socket_path.with_suffix(".link")
        stack.callback(self.socket_link.unlink)
        self.socket_link.symlink_to(self.primary.socket_path)
        self.replica.replicate_from(self.primary)
        self.is_replication_stopped = False

    def stop_replication(self):
        """Stop replication, so that later writes to the primary are lost in the failover."""
        self.replica.wait_for_replication(self.primary)
        self.replica.client.replicaof("NO", "ONE")
        self.is_replication_stopped = True

    def expire_lease(self, processes):
        """Delete the lease of a dead process. Redis expires it in real time, which may outlast the whole test."""
        holder = self.primary.client.get("bidshade:lease")
        if holder and holder.decode() not in {process.stores[0]._lease_token for process in processes}:
            self.primary.client.delete("bidshade:lease")

    def fail_over(self):
        if not self.is_replication_stopped:
            self.stop_replication()
        self.primary, self.replica, self.is_replication_stopped = self.replica, self.primary, False
        self.socket_link.unlink()
        self.socket_link.symlink_to(self.primary.socket_path)
        self.replica.replicate_from(self.primary)


async def run_simulation(clock, processes, redis_pair, rng, may_lose_writes):
    notice_queue = []  # heap of (due second, bid id)
    billed_bids = {}  # bid id to (cost, campaign)
    recoveries = {}  # second to the functions that end a fault
    accepted_ids, problem_kinds, fault_counts = set(), set(), Counter()
    for process in processes:
        await process.start()
    for second in range(DURATION_SECONDS + 120):
        clock.now += 1
        process, is_fault_free = rng.choice(processes), second > DURATION_SECONDS - 100
        for recover in recoveries.pop(second, ()):
            recover()
        if redis_pair and second % 4 == 0:
            redis_pair.expire_lease(processes)
        fault = (
            None if is_fault_free or rng.random() > 0.05 else rng.choice(["step", "step", "kill", "stop", "failover"])
        )
        fault_counts[fault] += 1
        if fault == "step" and not process.offset_seconds:
            process.offset_seconds = rng.choice([7_200, -7_200, 90, 40 * 86_400])
            recovery_second = second + rng.choice([5, 5, 80])
            recoveries.setdefault(recovery_second, []).append(
                lambda process=process: setattr(process, "offset_seconds", 0.0)
            )
        elif fault in ("kill", "stop") and not (redis_pair and redis_pair.is_replication_stopped):
            if fault == "stop":
                await process.node.stop()
            process.kill()
            await process.start()
        elif fault == "failover" and redis_pair and not redis_pair.is_replication_stopped:
            if may_lose_writes:
                redis_pair.stop_replication()
            recoveries.setdefault(second + 2, []).append(redis_pair.fail_over)
        for _ in range(BIDS_PER_SECOND * (second < DURATION_SECONDS)):
            campaign = rng.choice(["c", None])
            bid = process.call_handler("POST", "/v1/bid", {"value": 2.4, "campaign": campaign})
            if bid.price and bid.price >= rng.lognormvariate(0, 0.4):
                billed_bids[bid.id] = bid.price / 1000, campaign
                for _ in range(rng.choices([0, 1, 2], [0.02, 0.78, 0.2])[0]):
                    heapq.heappush(notice_queue, (second + rng.choices([0, 2, 40], [0.8, 0.15, 0.05])[0], bid.id))
        bid_ids = [
            heapq.heappop(notice_queue)[1] for _ in range(sum(due_second <= second for due_second, _ in notice_queue))
        ]
        responses = await rng.choice(processes).handle_requests(
            *(("GET", "/v1/notice/win", {"id": bid_id}) for bid_id in bid_ids)
        )
        for bid_id, response in zip(bid_ids, responses, strict=True):
            if response == 503:
                heapq.heappush(notice_queue, (second + 2, bid_id))
            elif response != 410:
                accepted_ids.add(bid_id)
        for worker in processes:
            problem_kinds |= await worker.run_jobs()
        if second == DURATION_SECONDS - 50:
            outcome_count = processes[0].node.checkpoints.state.shaders["landscape"].outcome_count
    (stats,) = await processes[0].handle_requests(("GET", "/v1/stats", {}))
    assert stats["learned"]["landscape"] > outcome_count + 100, "the model was not trained after the last fault"
    if not (may_lose_writes and problem_kinds & DATA_LOSS_PROBLEM_KINDS):
        assert stats["wins"] == len(accepted_ids)
        assert stats["spend"] == pytest.approx(sum(billed_bids[bid_id][0] for bid_id in accepted_ids))
    # While a clock is stepped forward, notices appear expired and are rejected.
    assert len(accepted_ids) > (0.75 if fault_counts["step"] else 0.9) * len(billed_bids)
    assert sum(cost for cost, campaign in billed_bids.values() if campaign) <= 1.05 * BUDGET_AMOUNT
    assert ("clock" in problem_kinds) >= bool(fault_counts["step"])
    for process in processes:
        process.kill()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("store", ["sqlite", "redis", "redis that loses writes"])
def test_totals_match_exchange_unless_health_reports_data_loss(tmp_path, store, seed):
    if store != "sqlite" and REDIS_SERVER_PATH is None:
        pytest.skip("redis-server, or the executable set in REDIS_SERVER, is not on PATH")
    clock = SimulatedClock()
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(time, "time", lambda: clock.now + clock.offset_seconds))
        stack.enter_context(mock.patch("bidshade.service.clock.monotonic", lambda: clock.now))
        redis_pair = None if store == "sqlite" else RedisPair(stack, tmp_path)
        store_address = f"unix://{redis_pair.socket_link}" if redis_pair else str(tmp_path / "state.sqlite")
        processes = [
            SimulatedProcess(clock, store_address, str(tmp_path / f"spool-{index}"))
            for index in range(2 if redis_pair else 1)
        ]
        asyncio.run(run_simulation(clock, processes, redis_pair, random.Random(f"{store}{seed}"), "loses" in store))
