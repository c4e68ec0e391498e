"""Runs measurements in fresh processes, in turn, and prints them as Markdown tables."""

import itertools
import multiprocessing
import pathlib
import re
import statistics
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, TypeVar

from dethost.util import trees

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


def fresh(task: Callable[[], T]) -> T:
    """Calls `task` in a new process, forked from one that has only imported the libraries."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tensorflow", "tensorflow_datasets.public_api", "jax"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(task).result()


def in_turn(tasks: Mapping[K, Callable[[], T]], runs: int) -> dict[K, list[T]]:
    """Runs all tasks once and then all again, so that a slow minute hits each of them alike."""
    rounds = [{name: fresh(task) for name, task in tasks.items()} for _ in range(runs)]
    return {name: [results[name] for results in rounds] for name in tasks}


def _rows(batch: Any) -> int:
    return len(trees.leaves(batch)[0])


def rate(batches: Iterator[Any], seconds: float = 3, count: Callable[[Any], int] = _rows) -> float:
    """Returns examples a second, after a warm-up that also empties what was fetched ahead."""
    next(batches)
    for length in (seconds / 3, seconds):
        examples, started = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < length:
            examples += count(next(batches))
    return examples / elapsed


def seconds_of(function: Callable[[], Any]) -> float:
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def consume(batches: Iterator[Any], count: int) -> None:
    for _ in itertools.islice(batches, count):
        pass


def megabytes(field: str, process: int | str = "self") -> float:
    """Returns a figure of a process's memory, such as `VmHWM` or `RssAnon`."""
    status = pathlib.Path(f"/proc/{process}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024 / 1e6


def peak_megabytes(function: Callable[[], Any]) -> float:
    """Returns how far this process's own memory rises while the function runs."""
    before = peak = megabytes("RssAnon")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(function)
        while not running.done():
            peak = max(peak, megabytes("RssAnon"))
            time.sleep(0.005)
    running.result()
    return peak - before


def figure(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def spread(values: Iterable[float]) -> str:
    """Words a median, with the least and the greatest value."""
    ordered = sorted(values)
    return f"{figure(statistics.median(ordered))} ({figure(ordered[0])} to {figure(ordered[-1])})"


def ratios(own: Sequence[float], peer: Sequence[float]) -> str:
    return spread(one / other for one, other in zip(own, peer, strict=True))


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    print(f"\n{title}\n")
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
