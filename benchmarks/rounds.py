"""A mixture of stored rows in object storage: what `BlockShuffle()` fetches, holds and gains."""

import os
import pathlib
import time
from functools import partial
from typing import Any

import dethost
from benchmarks import bucket
from benchmarks import mixtures as m
from benchmarks.corpus import written
from benchmarks.data import ROOT
from benchmarks.harness import (
    consume,
    figure,
    fresh,
    in_turn,
    peak_megabytes,
    rate,
    ratios,
    spread,
    table,
)

_BATCH, _HOSTS, _ROUNDS, _SECONDS = 256, 8, 2, 6
_DOCUMENTS = 200_000
_SOURCE_COUNTS = (3, 100)


def _write(folder: pathlib.Path) -> None:
    """The sources are hard links to one folder, which the server tells apart by their paths."""
    tokens = dethost.TokenSource(m.token_files("0", _DOCUMENTS))
    tokens.prepare(folder / "0", pack=dethost.Packing(m.LENGTH, overflow="split"))
    for name in range(1, max(_SOURCE_COUNTS)):
        (folder / str(name)).mkdir(exist_ok=True)
        for path in filter(pathlib.Path.is_file, (folder / "0").iterdir()):
            os.link(path, folder / str(name) / path.name)


def _loader(address: str, count: int, shuffle: Any, **options: Any) -> dethost.Loader:
    bucket.use(address)
    key = written("rounds", _write).relative_to(ROOT)
    sources = {str(name): dethost.FileSource(f"s3://{key}/{name}") for name in range(count)}
    return dethost.Loader(
        dethost.Mixture(sources),
        global_batch_size=_BATCH,
        seed=0,
        shuffle=shuffle,
        options=dethost.LoaderOptions(**options),
    )


def _counted(count: int) -> tuple[float, float]:
    """Returns the rows in a request, and the bytes that all hosts fetch over those of the rows."""
    with bucket.server() as (address, counts):
        loader = _loader(address, count, dethost.BlockShuffle(), prefetch=0)
        steps = _ROUNDS * loader.plan.steps_per_round
        counts.reset()
        for host in range(_HOSTS):
            with loader.iterate(host_id=host, host_count=_HOSTS) as batches:
                consume(batches, steps)
    rows = steps * _BATCH
    row_bytes = loader.source.sources["0"].example_bytes  # type: ignore[union-attr]
    return rows / counts.requests, counts.bytes / (rows * row_bytes)


def _timed(address: str, count: int, shuffle: Any) -> tuple[float, float, float]:
    """Returns one host's rows a second, its microseconds of CPU for a row, and its megabytes."""
    batches = _loader(address, count, shuffle).iterate(host_id=0, host_count=_HOSTS)
    rates = []
    started = time.process_time()
    megabytes = peak_megabytes(lambda: rates.append(rate(batches, _SECONDS)))
    cpu = (time.process_time() - started) / (batches.step * _BATCH // _HOSTS)
    return rates[0], 1e6 * cpu, megabytes


def run(runs: int) -> None:
    fresh(partial(written, "rounds", _write))
    rows = []
    with bucket.server() as (address, _):
        for count in _SOURCE_COUNTS:
            counted = fresh(partial(_counted, count))
            tasks = {x: partial(_timed, address, count, x) for x in (dethost.BlockShuffle(), True)}
            blocks, full = (list(zip(*x, strict=True)) for x in in_turn(tasks, runs).values())
            speeds = [spread(full[0]), ratios(blocks[0], full[0])]
            rows.append(
                [count, figure(counted[0]), f"{counted[1]:.3f}", *map(spread, blocks), *speeds]
            )
    header = [
        "Sources",
        "Rows in a request",
        "Bytes fetched, to those used",
        "Rows a second",
        "CPU for a row, microseconds",
        "Memory, MB",
        "The full shuffle's rows a second",
        "Ratio",
    ]
    table(
        f"`BlockShuffle()` on stored rows of {m.LENGTH:,}, on one of {_HOSTS} hosts", header, rows
    )
