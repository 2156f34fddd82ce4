"""Run independent jobs on local threads or on a Dask cluster, with identical results."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from bidshade.core.errors import InputError

MapFunction = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]
_CONNECT_TIMEOUT_SECONDS = 10


@contextmanager
def open_worker_pool(cluster: str | None = None) -> Iterator[MapFunction]:
    """Yield an order-preserving parallel `map`. `cluster` is a Dask scheduler's address, or None for local threads."""
    if cluster is None:
        # Kernels release the GIL, so threads can use every core.
        core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        executor = ThreadPoolExecutor(core_count)
        try:
            yield executor.map
        finally:
            executor.shutdown(wait=False, cancel_futures=True)
        return
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--cluster needs Dask: install bidshade with its [cluster] extra") from None
    try:
        client = Client(cluster, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach a Dask scheduler at {cluster}: {error}") from error
    with client:
        yield client.get_executor(pure=False).map
