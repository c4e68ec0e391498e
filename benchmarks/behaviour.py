"""What matters beside the top speed: resuming, small batches, memory, waiting and contention."""

import os
import threading
import time
from functools import partial
from typing import Any

import numpy as np

from benchmarks import pipelines as p
from benchmarks.harness import (
    consume,
    in_turn,
    peak_megabytes,
    rate,
    ratios,
    seconds_of,
    spread,
    table,
)
from dethost.sources.source import reader_of
from dethost.util.lazy import jax

_TOOLS = {"Loader": p.loader, "`create_dataset`": p.create_dataset, "clu": p.clu}


def _loader_resumes(step: int) -> float:
    loader = p.FASHION.loader()
    return seconds_of(lambda: next(loader.iterate(start_step=step, host_id=0, host_count=1)))


def _clu_resumes(step: int) -> float:
    dataset = p.clu_dataset(p.FASHION)
    return seconds_of(lambda: next(dataset.skip(step).as_numpy_iterator()))


def _grain_resumes(step: int) -> float:
    batches = p.grain_batches(p.FASHION, threads=0, workers=0)
    state = {**batches.get_state(), "next_index": step}
    return seconds_of(lambda: (batches.set_state(state), next(batches)))


def resume(runs: int) -> None:
    cases = {
        "Loader": (_loader_resumes, 10**9),
        "clu": (_clu_resumes, 1000),
        "Grain": (_grain_resumes, 10**9),
    }
    rows = []
    for tool, (resumes, step) in cases.items():
        first, late = in_turn({at: partial(resumes, at) for at in (0, step)}, runs).values()
        rows.append([tool, spread(first), f"{step:,}", spread(late), ratios(late, first)])
    header = ["Tool", "Step 0", "Later step", "At that step", "Ratio"]
    table("Seconds to the first batch of Fashion-MNIST", header, rows)


def _one_host(work: p.Workload, batch_size: int, hosts: int) -> p.Batches:
    return work.loader(global_batch_size=batch_size).iterate(host_id=0, host_count=hosts)


def _cost_of_a_run(hosts: int) -> tuple[float, float]:
    loader = p.FASHION.loader(global_batch_size=512, num_epochs=8)
    loader.batch(0, host_id=0, host_count=hosts)
    reader = reader_of(loader.source)
    read = reader.read
    counts = []
    reader.read = lambda indices, *budget: counts.append(len(indices)) or read(indices, *budget)
    started = time.process_time()
    consume(loader.iterate(host_id=0, host_count=hosts), len(loader))
    return sum(counts), time.process_time() - started


def _rate_of_one_host(work: p.Workload, hosts: int) -> float:
    return rate(_one_host(work, p.BATCH, hosts))


def hosts(runs: int) -> None:
    one, many = in_turn({n: partial(_cost_of_a_run, n) for n in (1, 64)}, runs).values()
    rows = [
        [name, spread(alone), spread(among), ratios(alone, among)]
        for name, alone, among in zip(
            ["Records", "CPU seconds"], zip(*one, strict=True), zip(*many, strict=True), strict=True
        )
    ]
    table("8 epochs of Fashion-MNIST", ["", "The only host", "One of 64", "Ratio"], rows)
    rows = []
    for work in (p.TOKENS, p.FASHION):
        tasks = {count: partial(_rate_of_one_host, work, count) for count in (1, 32)}
        large, small = in_turn(tasks, runs).values()
        rows.append([work.dataset, spread(large), spread(small), ratios(small, large)])
    table("Examples a second by rows a host", ["Data", "256 rows", "8 rows", "Ratio"], rows)


def _peak(tool: str) -> float:
    p.JPEGS.builder()

    def run() -> None:
        batches = _TOOLS[tool](p.JPEGS)
        consume(batches, 40)
        time.sleep(2)  # A slow consumer lets the look-ahead fill.

    return peak_megabytes(run)


def memory(runs: int) -> None:
    peaks = in_turn({tool: partial(_peak, tool) for tool in _TOOLS}, runs)
    rows = [[tool, spread(each), ratios(each, peaks["clu"])] for tool, each in peaks.items()]
    table("Peak memory above the imports, on the JPEGs", ["Tool", "MB", "Tool / clu"], rows)


def _waiting(work: p.Workload) -> tuple[float, float]:
    """Returns the step's time in batches, and the percentage of the loop spent waiting."""
    wanted = 2 * p.BATCH / rate(p.loader(work))

    @jax.jit
    def step(batch: Any, rounds: int) -> Any:
        total = sum(leaf.sum(dtype=np.float32) for leaf in jax.tree.leaves(batch))
        return jax.lax.fori_loop(0, rounds, lambda _, x: jax.numpy.sin(x), total)

    mesh = jax.sharding.Mesh(jax.devices(), ["data"])
    rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
    with work.loader().iterate(sharding=rows) as batches:
        first = next(batches)
    rounds = 1000
    for _ in range(8):
        alone = min(seconds_of(lambda n=rounds: float(step(first, n))) for _ in range(5))
        rounds = int(rounds * wanted / alone)
    with work.loader().iterate(sharding=rows) as batches:
        for length in (1, 6):
            waited, started = batches.wait_seconds, time.perf_counter()
            while (elapsed := time.perf_counter() - started) < length:
                step(next(batches), rounds).block_until_ready()
    return 2 * alone / wanted, 100 * (batches.wait_seconds - waited) / elapsed


def waiting(runs: int) -> None:
    tasks = {work.dataset: partial(_waiting, work) for work in (p.TOKENS, p.FASHION, p.JPEGS)}
    rows = [
        [name, *map(spread, zip(*each, strict=True))] for name, each in in_turn(tasks, runs).items()
    ]
    table("Beside a jitted step", ["Data", "Step / batch", "Waiting, %"], rows)


def _evict(work: p.Workload) -> None:
    os.sync()
    for path in work.directory.glob("*.tfrecord-*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _spin() -> None:
    while True:
        sum(range(100))


def _rate_when(condition: str, tool: str, work: p.Workload) -> float:
    """Times at most the first epoch, since later ones would find the files cached."""
    size = work.builder().info.splits["train"].num_examples
    next(_TOOLS[tool](work))
    batches = _TOOLS[tool](work)
    if condition == "cold":
        _evict(work)
    if condition == "busy":
        threading.Thread(target=_spin, daemon=True).start()
    examples, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < 8 and examples < size:
        examples += p.BATCH * bool(next(batches))
    return examples / elapsed


def contention(runs: int) -> None:
    rows = []
    for name, work in {"tokens": p.TOKENS, "Fashion-MNIST": p.FASHION}.items():
        for tool in ("Loader", "clu"):
            tasks = {c: partial(_rate_when, c, tool, work) for c in ("warm", "cold", "busy")}
            rows.append([name, tool, *map(spread, in_turn(tasks, runs).values())])
    header = ["Data", "Tool", "Undisturbed", "Cold page cache", "Busy Python thread"]
    table("Examples a second from a standing start", header, rows)


SECTIONS = {section.__name__: section for section in (resume, hosts, memory, waiting, contention)}
