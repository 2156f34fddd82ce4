"""Cooperative scheduling of long computations on the event loop that serves bids."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from time import perf_counter
from typing import TypeVar

Item = TypeVar("Item")

_MIN_TIME_SLICE_SECONDS = 0.0002
_MAX_TIME_SLICE_SECONDS = 0.002


async def iterate_cooperatively(items: Iterable[Item]) -> AsyncIterator[Item]:
    """Yield `items`, and release the event loop after each time slice.

    A slice is as long as the preceding pause, within bounds, so the iteration still progresses under heavy load.
    """
    slice_end = perf_counter() + _MIN_TIME_SLICE_SECONDS
    for item in items:
        yield item
        if (pause_time := perf_counter()) > slice_end:
            await asyncio.sleep(0)
            resume_time = perf_counter()
            slice_end = resume_time + min(
                max(resume_time - pause_time, _MIN_TIME_SLICE_SECONDS), _MAX_TIME_SLICE_SECONDS
            )
