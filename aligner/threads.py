"""The worker threads. numpy, ONNX Runtime and file reads all let go of the interpreter's lock."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

WORKERS = min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, 4)
_QUICK = 5e-4  # seconds


def in_parallel(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map`, in order. Items are drawn only as workers come free, so a generator can cut the work short.

    Threads start once the items have proved slow: on quick ones they only fight for the lock.
    """
    items, spent, slowest = iter(items), 0.0, 0.0
    for count, item in enumerate(items, 1):
        start = time.thread_time()
        result = function(item)
        spent += (took := time.thread_time() - start)
        slowest = max(slowest, took)  # it may have paid for an import
        yield result
        if spent - slowest > _QUICK * (count + 4):
            yield from _on_threads(function, items)


def in_batches(function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """`map` on threads from the start, with few hand-overs, for many items that let go of the lock."""
    size = min(len(items) // (8 * WORKERS) + 1, 16)
    batches = (items[start : start + size] for start in range(0, len(items), size))
    return chain.from_iterable(_on_threads(lambda batch: [*map(function, batch)], batches))


def _on_threads(function: Callable[[T], R], items: Iterator[T]) -> Iterator[R]:
    pool = ThreadPoolExecutor(WORKERS)
    running: deque[Future[R]] = deque()
    try:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > 3 * WORKERS:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
