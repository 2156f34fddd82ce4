"""Prefetch and resize streams of record batches."""

from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import pyarrow as pa

CHUNK_ROWS = 131072  # default rows per batch; a round value, 2**17

Item = TypeVar("Item")


def prefetch_items(items: Iterator[Item]) -> Generator[Item, None, None]:
    """Yield `items`, fetching the next in a background thread. No item may be None."""
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(next, items, None)
        while (item := future.result()) is not None:
            future = executor.submit(next, items, None)
            yield item


def resize_batches(batches: Iterable[pa.RecordBatch], size: int) -> Iterator[pa.RecordBatch]:
    """Yield the same rows in batches of exactly `size` rows. The last batch may be smaller."""
    slices: list[pa.RecordBatch] = []
    remaining_count = size
    for batch in batches:
        while len(batch):
            slices.append(batch[:remaining_count])
            batch, remaining_count = batch[len(slices[-1]) :], remaining_count - len(slices[-1])
            if not remaining_count:
                yield _concat_batches(slices)
                slices, remaining_count = [], size
    if slices:
        yield _concat_batches(slices)


def _concat_batches(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    return batches[0] if len(batches) == 1 else pa.concat_batches(batches)
