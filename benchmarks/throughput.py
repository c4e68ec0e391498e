"""Examples a second, beside the peers."""

import itertools
import math
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks import pipelines as p
from benchmarks.harness import fresh, in_turn, rate, ratios, spread, table

Make = Callable[[], p.Batches]

_OWN = {"Loader": p.loader, "`create_dataset`": p.create_dataset}
_PEERS = {
    "tokens": (p.TOKENS, {"clu": p.clu, "Grain": None, "tf.data by hand": p.by_hand}),
    "shifted": (p.SHIFTED, {"clu": p.clu}),
    "fashion": (p.FASHION, {"clu": p.clu, "Grain": None, "tf.data by hand": p.by_hand}),
    "text": (p.TEXT, {"`padded_batch`": p.padded_batch}),
    "jpegs": (p.JPEGS, {"clu": p.clu, "decoding alone": p.decoding_alone}),
}
WORKLOADS = [*_PEERS, "arrays"]


def _rate(make: Make, seconds: float = 3) -> float:
    return rate(make(), seconds)


def best_grain(work: p.Workload) -> Make:
    cores = len(os.sched_getaffinity(0))
    settings = [(0, 0), (cores, 0), (16, 0), (0, cores)]
    makers = {each: partial(p.grain_batches, work, *each) for each in settings}
    best = max(makers, key=lambda each: fresh(partial(_rate, makers[each])))
    print(f"\nGrain is fastest with {best[0]} threads and {best[1]} workers.")
    return makers[best]


def _first_epoch(make: Make, size: int) -> dict[str, Any]:
    """Returns each feature's shape, dtype and sum, which neither order nor flips change."""
    sums: dict[str, float] = {}
    for start, batch in zip(range(0, size, p.BATCH), make(), strict=False):
        for name, leaf in batch.items():
            sums[name] = sums.get(name, 0) + leaf[: size - start].sum(dtype=np.float64)
    return {name: (leaf.shape, leaf.dtype, sums[name]) for name, leaf in batch.items()}


def _check_same_work(makers: dict[str, Make], size: int, tolerance: float) -> None:
    epochs = {name: fresh(partial(_first_epoch, make, size)) for name, make in makers.items()}
    for one, other in itertools.pairwise(epochs.values()):
        if one.keys() != other.keys() or not all(
            one[n][:2] == other[n][:2] and math.isclose(one[n][2], other[n][2], rel_tol=tolerance)
            for n in one
        ):
            raise SystemExit(f"The tools deliver different work: {epochs}")


def _size(work: p.Workload) -> int:
    return work.builder().info.splits["train"].num_examples


def run(name: str, runs: int) -> None:
    makers: dict[str, Make] = {"Loader": p.array_loader, "bare NumPy": p.bare_numpy}
    size = 60_000
    if name in _PEERS:
        work, peers = _PEERS[name]
        size = fresh(partial(_size, work))
        tools = {**_OWN, **peers}.items()
        makers = {tool: partial(make, work) if make else best_grain(work) for tool, make in tools}
    delivering = {tool: make for tool, make in makers.items() if tool != "decoding alone"}
    # Each tool draws other crops, so those sums agree only roughly.
    _check_same_work(delivering, size, 2e-3 if name == "jpegs" else 1e-6)
    seconds = 9 if name == "jpegs" else 3
    rates = in_turn({tool: partial(_rate, make, seconds) for tool, make in makers.items()}, runs)
    own = [tool for tool in _OWN if tool in rates]
    rows = [
        [tool, spread(each), *("" if tool in own else ratios(rates[o], each) for o in own)]
        for tool, each in rates.items()
    ]
    table(name, ["Tool", "Examples a second", *(f"{tool} / tool" for tool in own)], rows)
