"""Loose files and `prepare`, beside pyarrow, Grain and Hugging Face."""

import collections
import contextlib
import importlib
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import psutil

import dethost
from benchmarks import corpus
from benchmarks import pipelines as p
from benchmarks.data import ROOT
from benchmarks.harness import fresh, in_turn, rate, ratios, seconds_of, spread, table
from benchmarks.throughput import best_of, check_same_work


def _beside_first(title: str, rates: dict[str, list[float]]) -> None:
    first = next(iter(rates))
    rows = [[x, spread(own), ratios(rates[first], own) * (x != first)] for x, own in rates.items()]
    table(title, ["Tool", "Examples a second", f"{first} / tool"], rows)


def _in_order(source: dethost.Source, length: int | None = None) -> p.Batches:
    padding = dethost.Padding(shapes={"tokens": [length]}) if length else None
    return p.batches_of(source, {}, shuffle=False, num_epochs=1, padding=padding)


def _by_loader(folder: Any) -> int:
    return sum(int(batch["mask"].sum()) for batch in _in_order(dethost.FileSource(folder)))


def _by_iteration(folder: Any) -> int:
    return sum(1 for _ in dethost.FileSource(folder))


def _by_pyarrow(folder: Any) -> int:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(folder / "train.parquet", page_checksum_verification=True)
    return sum(len(batch.to_pylist()) for batch in file.iter_batches(1024))


def _import_libraries() -> None:
    """pyarrow imports pandas on first use, where that is installed."""
    for name in ("pyarrow.parquet", "pyarrow.compute", "pandas"):
        importlib.import_module(name)


def _a_second(count: Callable[[], int]) -> float:
    _import_libraries()
    started = time.perf_counter()
    return count() / (time.perf_counter() - started)


def parquet(runs: int) -> None:
    tools = {"Loader": _by_loader, "iterating the source": _by_iteration, "pyarrow": _by_pyarrow}
    for title, is_short in {"Documents": False, "Single sentences": True}.items():
        folder = fresh(partial(corpus.parquet, is_short=is_short))
        tasks = {name: partial(_a_second, partial(tool, folder)) for name, tool in tools.items()}
        _beside_first(f"{title} in Parquet, one pass in order", in_turn(tasks, runs))


def _shuffled() -> p.Batches:
    padding = dethost.Padding(shapes={"tokens": [corpus.LENGTH]})
    return p.batches_of(dethost.FileSource(corpus.prepared()), {}, padding=padding)


def _padded(record: bytes) -> p.Example:
    tokens = np.zeros(corpus.LENGTH, np.int32)
    tokens[: len(record) // 4] = np.frombuffer(record, np.int32)
    return {"tokens": tokens}


def _grain(threads: int, workers: int) -> p.Batches:
    import grain

    source = grain.sources.ArrayRecordDataSource([str(corpus.array_record())])
    return p.grain_batched(p.grain_shuffled(source).map(_padded), threads, workers)


def _rate(make: Callable[[], p.Batches]) -> float:
    return rate(make())


def prepared(runs: int) -> None:
    fresh(corpus.array_record)
    makers = {"Loader": _shuffled, "Grain": best_of(_grain)}
    check_same_work(makers, corpus.DOCUMENTS, 1e-9)
    tasks = {name: partial(_rate, make) for name, make in makers.items()}
    _beside_first("Prepared documents, fully shuffled and padded", in_turn(tasks, runs))


def _prepare(count: int, tokenizes: bool = True) -> float:
    function = partial(corpus.tokenize, corpus.tokenizer()) if tokenizes else None
    with tempfile.TemporaryDirectory(dir=ROOT) as folder:
        source = dethost.FileSource(corpus.parquet(count))
        return count / seconds_of(lambda: source.prepare(folder, function))


def _map(count: int) -> float:
    """Converting Parquet to Hugging Face's own cache, which comes first, is not counted."""
    import multiprocess

    multiprocess.set_start_method("fork", force=True)
    import datasets

    datasets.disable_progress_bars()
    function = partial(corpus.tokenize, corpus.tokenizer())
    with tempfile.TemporaryDirectory(dir=ROOT) as folder:
        path = str(corpus.parquet(count) / "train.parquet")
        dataset = datasets.Dataset.from_parquet(path, cache_dir=folder)
        return count / seconds_of(lambda: dataset.map(function, num_proc=2, remove_columns="text"))


def preparing(runs: int) -> None:
    fresh(corpus.tokenizer)
    fresh(corpus.parquet)
    tools = {"`prepare`": _prepare, "`Dataset.map(num_proc=2)`": _map}
    tasks = {name: partial(tool, corpus.DOCUMENTS) for name, tool in tools.items()}
    _beside_first("Tokenizing", in_turn(tasks, runs))


def _opening(kind: Any, folder: Any, length: int | None) -> tuple[float, float]:
    """Returns the seconds to the first batch, and to the last."""
    started = time.perf_counter()
    next(batches := _in_order(kind(folder), length))
    first = time.perf_counter() - started
    collections.deque(batches, 0)
    return first, time.perf_counter() - started


def opening(runs: int) -> None:
    many = 10 * corpus.DOCUMENTS
    layouts = {
        "JSON Lines, 1 million documents": (dethost.FileSource, partial(corpus.jsonl, many), None),
        "prepared, 100,000 documents": (dethost.FileSource, corpus.prepared, corpus.LENGTH),
        "Megatron, 10 million documents": (dethost.TokenSource, corpus.megatron, 64),
    }
    tasks = {name: partial(_opening, x, fresh(make), n) for name, (x, make, n) in layouts.items()}
    in_turn(tasks, 1)
    rows = []
    for name, results in in_turn(tasks, runs).items():
        first, whole = np.transpose(results)
        rows.append([name, spread(first), spread(whole), ratios(100 * first, whole)])
    table("Opening again", ["Data", "Seconds to the first batch", "To the last", "%"], rows)


def _indexing(count: int) -> float:
    with tempfile.TemporaryDirectory() as os.environ["DETHOST_CACHE_DIR"]:
        return seconds_of(partial(dethost.FileSource, corpus.jsonl(count)))


def _pass(count: int) -> float:
    _import_libraries()
    return seconds_of(partial(_by_loader, corpus.parquet(count)))


def _preparing_seconds(count: int) -> float:
    return count / _prepare(count, tokenizes=False)


def _preparing_megabytes(count: int) -> float:
    return megabytes_with_workers(partial(_prepare, count, tokenizes=False))


def megabytes_with_workers(function: Callable[[], Any]) -> float:
    """Returns the peak of what this process gains, and what its workers hold."""

    def held(process: psutil.Process) -> int:
        with contextlib.suppress(psutil.Error):
            memory = process.memory_info()
            return memory.rss - memory.shared
        return 0

    before = peak = held(own := psutil.Process())
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(function)
        while not running.done():
            peak = max(peak, sum(map(held, [own, *own.children()])))
            time.sleep(0.02)
    running.result()
    return (peak - before) / 1e6


def growth(runs: int) -> None:
    counts = corpus.DOCUMENTS, 10 * corpus.DOCUMENTS
    for count in counts:
        fresh(partial(corpus.parquet, count))
        fresh(partial(corpus.jsonl, count))
    rows = []
    for name, task in {
        "Seconds to index JSON Lines": _indexing,
        "Seconds for a pass over Parquet": _pass,
        "Seconds to prepare it, with no function": _preparing_seconds,
        "MB that this takes, with its 2 workers": _preparing_megabytes,
    }.items():
        small, large = in_turn({count: partial(task, count) for count in counts}, runs).values()
        rows.append([name, spread(small), spread(large), ratios(large, small)])
    table("Ten times the data", ["", "100,000 documents", "1 million", "Ratio"], rows)


SECTIONS = {each.__name__: each for each in (parquet, prepared, preparing, opening, growth)}
