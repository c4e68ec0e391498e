"""Examples a second, beside the peers."""

import itertools
import math
import os
import resource
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks import pipelines as p
from benchmarks import python_work
from benchmarks.harness import fresh, in_turn, rate, ratios, spread, table

Make = Callable[[], p.Batches]
# The tools by name, and the examples of an epoch.
Tools = tuple[dict[str, Make], int]

_ONE_THREAD = "Loader, one thread"
_FACTORY = "`create_dataset`"
# These stop short of the batches that the others deliver.
_PARTIAL = ("decoding alone", "its own `__getitems__`")


def _rate(make: Make, seconds: float = 3) -> float:
    return rate(make(), seconds)


def best_of(grain: Callable[[int, int], p.Batches]) -> Make:
    cores = len(os.sched_getaffinity(0))
    settings = [(0, 0), (cores, 0), (16, 0), (0, cores)]
    makers = {each: partial(grain, *each) for each in settings}
    best = max(makers, key=lambda each: fresh(partial(_rate, makers[each])))
    print(f"\nGrain is fastest with {best[0]} threads and {best[1]} workers.")
    return makers[best]


def _first_epoch(make: Make, size: int) -> dict[str, Any]:
    """Returns each feature's shape, dtype and sum, which neither order nor flips change."""
    sums: dict[str, float] = {}
    for start, batch in zip(range(0, size, p.BATCH), make(), strict=False):
        for name, leaf in batch.items():
            rows = leaf[: size - start]
            total = sum(map(len, rows)) if rows.dtype == object else rows.sum(dtype=np.float64)
            sums[name] = sums.get(name, 0) + total
    return {name: (leaf.shape, leaf.dtype, sums[name]) for name, leaf in batch.items()}


def check_same_work(makers: dict[str, Make], size: int, tolerance: float) -> None:
    epochs = {name: fresh(partial(_first_epoch, make, size)) for name, make in makers.items()}
    for one, other in itertools.pairwise(epochs.values()):
        if one.keys() != other.keys() or not all(
            one[n][:2] == other[n][:2] and math.isclose(one[n][2], other[n][2], rel_tol=tolerance)
            for n in one
        ):
            raise SystemExit(f"The tools deliver different work: {epochs}")


def _size(work: p.Workload) -> int:
    return work.builder().info.splits["train"].num_examples


def _with_few_files(make: Make) -> p.Batches:
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    return make()


def _loaders(make: Callable[..., p.Batches]) -> dict[str, Make]:
    return {"Loader": make, _ONE_THREAD: partial(make, num_threads=1)}


def _stored(work: p.Workload, peers: dict[str, Any], more: dict[str, Make] | None = None) -> Tools:
    makers = {
        tool: partial(make, work) if make else best_of(partial(p.grain_batches, work))
        for tool, make in peers.items()
    }
    loaders = _loaders(partial(p.loader, work))
    return {**loaders, **makers, **(more or {})}, fresh(partial(_size, work))


def _tokenizer() -> Tools:
    make = python_work.tokenizing_loader
    return {
        "Loader, 2 workers": partial(make, num_workers=2),
        **_loaders(make),
        "Grain, 2 workers": python_work.tokenizing_grain,
    }, python_work.DOCUMENTS


def _hugging_face_size(kind: str) -> int:
    return len(python_work.hugging_face(kind))


def _hugging_face(kind: str) -> Tools:
    return {
        **_loaders(partial(python_work.hugging_face_loader, kind)),
        "its own `__getitems__`": partial(python_work.its_own_reading, kind),
    }, fresh(partial(_hugging_face_size, kind))


_ALL_PEERS = {_FACTORY: p.create_dataset, "clu": p.clu, "Grain": None, "tf.data by hand": p.by_hand}
WORKLOADS: dict[str, Callable[[], Tools]] = {
    "tokens": partial(_stored, p.TOKENS, _ALL_PEERS),
    "sharded": partial(
        _stored,
        p.SHARDED,
        {"tf.data by hand": p.by_hand},
        {
            "Loader, `ulimit -n 256`": partial(_with_few_files, partial(p.loader, p.SHARDED)),
            "Loader, 16 shards": partial(p.loader, p.TOKENS),
        },
    ),
    "array-record": partial(_stored, p.ARRAY_RECORD, {"Grain": None}),
    "shifted": partial(_stored, p.SHIFTED, {_FACTORY: p.create_dataset, "clu": p.clu}),
    "unchanged": partial(_stored, p.UNCHANGED, {}, {"clu": partial(p.clu, p.TOKENS)}),
    "fashion": partial(_stored, p.FASHION, _ALL_PEERS),
    "text": partial(
        _stored, p.TEXT, {_FACTORY: p.create_dataset, "`padded_batch`": p.padded_batch}
    ),
    "jpegs": partial(
        _stored,
        p.JPEGS,
        {_FACTORY: p.create_dataset, "clu": p.clu, "decoding alone": p.decoding_alone},
    ),
    "arrays": lambda: ({**_loaders(p.array_loader), "bare NumPy": p.bare_numpy}, 60_000),
    "tokenizer": _tokenizer,
    "hugging-face-text": partial(_hugging_face, "text"),
    "hugging-face-tokens": partial(_hugging_face, "tokens"),
}


def run(name: str, runs: int) -> None:
    makers, size = WORKLOADS[name]()
    delivering = {tool: make for tool, make in makers.items() if tool not in _PARTIAL}
    # Each tool draws other crops, so those sums agree only roughly.
    check_same_work(delivering, size, 2e-3 if name == "jpegs" else 1e-6)
    # Threads finish their batches together, so slow ones need a long window.
    seconds = {"jpegs": 20, "tokenizer": 9}.get(name, 3)
    rates = in_turn({tool: partial(_rate, make, seconds) for tool, make in makers.items()}, runs)
    first = next(iter(rates))
    rows = [
        [tool, spread(each), "" if tool == first else ratios(rates[first], each)]
        for tool, each in rates.items()
    ]
    table(name, ["Tool", "Examples a second", f"{first} / tool"], rows)
