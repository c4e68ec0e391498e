"""What planning packed rows costs, as the documents grow in number."""

import pathlib
from functools import partial

import numpy as np

import dethost
from benchmarks.corpus import log_normal_lengths, write_megatron, written
from benchmarks.harness import fresh, in_turn, peak_megabytes, ratios, seconds_of, spread, table

LENGTH = 2048


def log_normal(count: int) -> pathlib.Path:
    """Planning reads no token, so there are none."""
    lengths = log_normal_lengths(count, np.random.default_rng(0))
    return written(f"log-normal-{count}", lambda folder: write_megatron(folder, lengths, None))


def _packed(folder: pathlib.Path) -> dethost.Source:
    return dethost.TokenSource(folder).pack(LENGTH, overflow="split")


def _first_batch(folder: pathlib.Path) -> None:
    loader = dethost.Loader(_packed(folder), global_batch_size=512, seed=0)
    loader.batch(10**9, host_id=0, host_count=1)


def _fill(folder: pathlib.Path) -> float:
    return _packed(folder).efficiency


def run(runs: int) -> None:
    folders = [fresh(partial(log_normal, count)) for count in (10**6, 10**7)]
    rows = []
    for name, (measure, work) in {
        "Seconds for `pack`": (seconds_of, _packed),
        "Peak MB": (peak_megabytes, _packed),
        "Seconds to the first shuffled batch, `pack` included": (seconds_of, _first_batch),
        "Peak MB for that": (peak_megabytes, _first_batch),
    }.items():
        tasks = {folder: partial(measure, partial(work, folder)) for folder in folders}
        small, large = in_turn(tasks, runs).values()
        rows.append([name, spread(small), spread(large), ratios(large, small)])
    rows.append(["Real tokens", *(f"{fresh(partial(_fill, x)):.2%}" for x in folders), ""])
    table("Planning packed rows", ["", "1 million documents", "10 million", "Ratio"], rows)
