"""Running preprocessing and I/O in threads, concurrently with the network."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import batched


def submit_tasks[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Future[Result]]:
    """Call `function` on each item in threads that exit when the tasks are done, and return the futures in order.

    A thread that has used PyTorch keeps its OpenMP worker threads until it exits. With more workers than cores,
    OpenMP sleeps between operations, and a small network runs no faster on two cores than on one.
    """
    executor = ThreadPoolExecutor(os.process_cpu_count())
    futures = [executor.submit(function, item) for item in items]
    executor.shutdown(wait=False)
    return futures


def run_concurrently[First, Second](first: Callable[[], First], second: Callable[[], Second]) -> tuple[First, Second]:
    """Call `first` in this thread and `second` in another, and return their results when both have finished."""
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(second)
        return first(), future.result()


def prefetch_batches[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], batch_size: int
) -> Iterator[Future[Result]]:
    """Yield a future for each item in order, while `submit_tasks` processes the next batch.

    Args:
        function: called on each item.
        items: inputs, which are consumed one batch at a time.
        batch_size: number of items that are submitted together.
    """
    running_futures: list[Future[Result]] = []
    try:
        for batch in batched(items, batch_size, strict=False):
            wait(running_futures)
            completed_futures = deque(running_futures)
            running_futures = submit_tasks(function, batch)
            while completed_futures:  # popping releases each result as soon as the consumer does
                yield completed_futures.popleft()
        yield from running_futures
    finally:
        wait(running_futures)


def prefetch_items[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], prefetch_count: int
) -> Iterator[Future[Result]]:
    """Yield a future for each item in order, while a persistent thread pool processes the following items.

    Args:
        function: called on each item.
        items: inputs, which are consumed lazily.
        prefetch_count: number of items that are submitted beyond the one that is yielded.
    """
    with ThreadPoolExecutor(min(prefetch_count, os.process_cpu_count() or 1)) as executor:
        pending_futures: deque[Future[Result]] = deque()
        for item in items:
            pending_futures.append(executor.submit(function, item))
            if len(pending_futures) > prefetch_count:
                yield pending_futures.popleft()
        while pending_futures:
            yield pending_futures.popleft()
