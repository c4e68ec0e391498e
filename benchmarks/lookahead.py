"""The look-ahead's memory on awkward inputs, and what `io_submit` gains."""

import time
from functools import partial
from typing import Any

import numpy as np

import dethost
from benchmarks import pipelines as p
from benchmarks.harness import (
    consume,
    in_turn,
    peak_megabytes,
    rate,
    ratios,
    spread,
    table,
)
from dethost.storage import linux_aio


class _Blobs:
    def __init__(self, small_until: int = 0) -> None:
        self._small_until = small_until

    def __len__(self) -> int:
        return 10**6

    def __getitem__(self, index: int) -> p.Example:
        return {"blob": b"x" * (100 if index < self._small_until else 200_000)}


def _cases() -> dict[str, tuple[dethost.Source, dict[str, Any]]]:
    images = dethost.ArraySource(np.broadcast_to(np.uint8(1), (10**6, 224, 224, 3)))
    crop = dethost.numpy_fn(lambda image: image[:32, :32])
    grow = dethost.numpy_fn(lambda batch: np.ones((8, 125_000), np.uint8))
    return {
        "Examples of 200 KB": (dethost.SequenceSource(_Blobs()), {}),
        "100 bytes, then 200 KB": (dethost.SequenceSource(_Blobs(40_000)), {}),
        "150 KB images that a `numpy_fn` crops": (images, {"preprocess_fn": crop}),
        "A `batch_fn` that makes 1 MB": (dethost.ArraySource(np.arange(10**6)), {"batch_fn": grow}),
    }


def _peak(case: str, threads: int) -> float:
    source, functions = _cases()[case]
    options = {"num_threads": threads}
    batches = p.batches_of(source, options, global_batch_size=8, shuffle=False, **functions)

    def run() -> None:
        for _ in range(4):
            consume(batches, 2000)
            time.sleep(0.5)  # A slow consumer lets the look-ahead fill.

    return peak_megabytes(run)


def lookahead(runs: int) -> None:
    rows = [
        [case, *map(spread, in_turn({n: partial(_peak, case, n) for n in (3, 16)}, runs).values())]
        for case in _cases()
    ]
    table("Peak MB above the imports, at a batch size of 8", ["", "3 threads", "16 threads"], rows)


def _rate_with_io_submit(is_on: bool) -> float:
    linux_aio._IS_SUPPORTED &= is_on
    return rate(p.loader(p.TOKENS))


def io_submit(runs: int) -> None:
    tasks = {each: partial(_rate_with_io_submit, each) for each in (True, False)}
    on, off = in_turn(tasks, runs).values()
    row = [spread(on), spread(off), ratios(on, off)]
    table("Examples a second of tokens", ["With `io_submit`", "With `pread`", "Ratio"], [row])


SECTIONS = {"lookahead": lookahead, "io-submit": io_submit}
