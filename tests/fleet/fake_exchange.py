"""A minimal exchange whose own totals are compared with those of the service."""

import random
import threading
from contextlib import contextmanager

import httpx
import pytest


class FakeExchange:
    """Runs auctions with market prices uniform on [0.8, 1.2], sending each request to a random server.

    A request to a killed server is retried on another one.
    """

    def __init__(self, servers, **bid_parameters):
        self.servers, self._bid_parameters = list(servers), bid_parameters
        self.bid_count = self.win_count = self.no_bid_count = 0
        self.spend = 0.0
        self._random = random.Random(0)

    def run_auction(self, notice_count=1, **bid_parameters):
        """Request a bid and send its notice `notice_count` times. Return the price, or None for no bid."""
        response = self._call_with_failover(
            lambda server: server.request_bid(3.0, placement="top", **self._bid_parameters, **bid_parameters)
        )
        if (price := response["price"]) is None:
            self.no_bid_count += 1
            return None
        won = price >= self._random.uniform(0.8, 1.2)
        self.bid_count += 1
        self.win_count += won
        self.spend += won * price / 1000
        for _ in range(notice_count):
            status = self._call_with_failover(
                lambda server: server.send_notice("win" if won else "loss", response["id"])
            )
            assert status == 200
        return price

    def run_auctions(self, auction_count, notice_count=1):
        return [self.run_auction(notice_count) for _ in range(auction_count)]

    @contextmanager
    def run_in_background(self):
        stop_event, errors = threading.Event(), []

        def run_until_stopped():
            try:
                while not stop_event.wait(0.002):
                    self.run_auction()
            except BaseException as error:
                errors.append(error)

        thread = threading.Thread(target=run_until_stopped)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()
        if errors:
            raise errors[0]

    @property
    def expected_totals(self):
        return {"wins": self.win_count, "spend": pytest.approx(self.spend)}

    def _call_with_failover(self, send_request):
        while True:
            server = self._random.choice(self.servers)
            try:
                return send_request(server)
            except httpx.TransportError:
                assert server.process.wait(10) < 0  # only a killed server may fail to respond
                self.servers.remove(server)
