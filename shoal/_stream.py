"""Runs a model over a data set, so that loading, computing and using the results overlap."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

#: The batches that may be loaded or computed before their results are asked for.
_AHEAD = 3
_END = object()


def stream(run: Callable[[Any], Any], batches: Iterable[Any]) -> Iterator[Any]:
    """Gives ``run(batch)`` for each batch, in order. An error is raised in the place of its batch."""
    source, pending = iter(batches), deque[Future]()
    loader, runner = ThreadPoolExecutor(1, "shoal-load"), ThreadPoolExecutor(1, "shoal-run")

    def compute(loading: Future) -> Any:
        batch = loading.result()
        return batch if batch is _END else run(batch)

    try:
        while True:
            while len(pending) < _AHEAD:
                pending.append(runner.submit(compute, loader.submit(lambda: _detached(next(source, _END)))))
            if (result := pending.popleft().result()) is _END:
                return
            yield result
    finally:
        for pool in (loader, runner):
            pool.shutdown(wait=False, cancel_futures=True)


def _detached(batch: Any) -> Any:
    """A copy, since a loader may fill the same buffers with the next batch while this one waits."""
    if not hasattr(batch, "items"):
        return batch
    return {name: _copy(value) for name, value in batch.items()}


def _copy(value: Any) -> Any:
    make = getattr(value, "clone", None) or getattr(value, "copy", None)
    return make() if make else value
