"""A language model's input: its speed, resuming it, one host's part, and more of it."""

import json
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import psutil

from benchmarks import mixtures as m
from benchmarks.harness import consume, fresh, in_turn, rate, ratios, seconds_of, spread, table
from benchmarks.pipelines import Batches
from dethost.storage import linux_aio

Make = Callable[[], Batches]

_MANY = {str(n): n + 1 for n in range(100)}
_PEERS_STEP = 1000


def _speed(make: Make) -> float:
    return rate(make(), 6, m.real_tokens) / 1e6


def _check_work(name: str, make: Make) -> None:
    """Zephon draws by documents, in chunks, so it takes this many steps to come close."""
    batches, counts = make(), np.zeros(100)
    for _ in range(600):
        batch = next(batches)
        if any(rows.shape != (m.BATCH, m.LENGTH) for rows in batch.values()):
            raise SystemExit(f"{name} delivers another shape.")
        counts += np.bincount(batch["tokens"][batch["tokens"] != 0] % 100, minlength=100)
    if not np.allclose(100 * counts[:3] / counts.sum(), list(m.WEIGHTS.values()), atol=1):
        raise SystemExit(f"{name} delivers other shares: {counts[:3]}.")


def _fastest(name: str, makers: dict[str, Make]) -> Make:
    best = max(makers, key=lambda settings: fresh(partial(_speed, makers[settings])))
    print(f"\n{name} is fastest with {best}.")
    return makers[best]


def speed(runs: int) -> None:
    fresh(partial(m.write_all, list(m.FORMS)))
    makers: dict[str, Make] = {form: partial(m.batches, form) for form in m.FORMS}
    grains = {f"{n} workers": partial(m.grain_batches, n) for n in (0, 2)}
    zephons = {
        f"the runner {runner!r} and chunks of {size}": partial(m.zephon_batches, runner, size)
        for runner in ("inline", "threads")
        for size in (1024, 16_384)
    }
    makers |= {"Grain": _fastest("Grain", grains), "Zephon": _fastest("Zephon", zephons)}
    makers["NumPy"] = m.memory_maps
    for name, make in makers.items():
        fresh(partial(_check_work, name, make))
    rates = in_turn({name: partial(_speed, make) for name, make in makers.items()}, runs)
    faster = list(map(max, rates["Grain"], rates["Zephon"]))
    rows = [
        [x, spread(own), ratios(own, faster), ratios(own, rates["NumPy"])]
        for x, own in rates.items()
    ]
    table("Mixed and packed", ["", "Million tokens a second", "/ the faster peer", "/ NumPy"], rows)


def _loader_resumes(step: int) -> tuple[float, int]:
    state = m.loader("token files").iterate(start_step=step, host_id=0, host_count=1).get_state()

    def resume() -> None:
        (batches := m.batches("token files")).set_state(state)
        next(batches)

    return seconds_of(resume), len(json.dumps(state))


def _grain_resumes(step: int) -> tuple[float, int]:
    consume(batches := m.grain_batches(0), step)
    state = batches.get_state()

    def resume() -> None:
        (batches := m.grain_batches(0)).set_state(state)
        next(batches)

    return seconds_of(resume), len(json.dumps(state))


def _zephon_resumes(chunk_size: int, step: int) -> tuple[float, int]:
    pipeline = m.zephon_pipeline("inline", chunk_size)
    consume(batches := iter(pipeline), max(step, 1))
    state = pipeline.checkpoint()
    batches.close()

    def resume() -> None:
        (pipeline := m.zephon_pipeline("inline", chunk_size)).restore(state)
        next(m.zephon_arrays(pipeline))

    return seconds_of(resume), len(json.dumps(state, default=str))


def resume(runs: int) -> None:
    cases: dict[str, tuple[Callable[[int], Any], int]] = {
        "Loader": (_loader_resumes, 10**9),
        "Grain": (_grain_resumes, _PEERS_STEP),
        "Zephon, chunks of 1,024": (partial(_zephon_resumes, 1024), _PEERS_STEP),
        "Zephon": (partial(_zephon_resumes, 16_384), _PEERS_STEP),
    }
    rows = []
    for tool, (resumes, step) in cases.items():
        results = in_turn({at: partial(resumes, at) for at in (0, step)}, runs)
        first, late = ([seconds for seconds, _ in own] for own in results.values())
        size = results[step][0][1]
        rows.append(
            [tool, spread(first), f"{step:,}", spread(late), ratios(late, first), f"{size:,}"]
        )
    header = ["Tool", "At the start", "Later step", "There", "Ratio", "Bytes of state"]
    table("Seconds from opening the files to the first batch of a mixture", header, rows)


def _cost(form: str, hosts: int) -> tuple[float, float]:
    """Returns the KB that the system has read for a step, and its CPU milliseconds."""
    loader, steps = m.loader(form, batch=512), 200 * hosts
    with loader.iterate(host_id=hosts // 2, host_count=hosts) as batches:
        consume(batches, steps // 4)
        started = time.process_time()
        consume(batches, steps)
        seconds = time.process_time() - started
    linux_aio._IS_SUPPORTED = False  # The system does not count what io_submit reads.
    before = psutil.Process().io_counters().read_chars
    for step in range(50):
        loader.batch(step, host_id=hosts // 2, host_count=hosts)
    return (psutil.Process().io_counters().read_chars - before) / 50e3, 1e3 * seconds / steps


def hosts(runs: int) -> None:
    rows = []
    for form in m.FORMS:
        one, many = in_turn({n: partial(_cost, form, n) for n in (1, 64)}, runs).values()
        alone, among = (list(zip(*own, strict=True)) for own in (one, many))
        rows.append(
            [form, ratios(alone[0], among[0]), spread(among[1]), ratios(alone[1], among[1])]
        )
    header = ["Data", "Bytes read, all / own", "CPU ms a step", "CPU, all / own"]
    table("One host of 64, at a global batch of 512", header, rows)


def growth(runs: int) -> None:
    cases = {
        "3 sources": (m.WEIGHTS, m.DOCUMENTS),
        "100 sources of 2,000 documents": (_MANY, m.DOCUMENTS // 10),
        "3 sources of 200,000": (m.WEIGHTS, 10 * m.DOCUMENTS),
    }
    rows = []
    for form in m.FORMS:
        for case in cases.values():
            fresh(partial(m.write_all, [form], *case))
        tasks = {x: partial(_speed, partial(m.batches, form, *case)) for x, case in cases.items()}
        usual, *others = in_turn(tasks, runs).values()
        rows.append([form, spread(usual), *(ratios(own, usual) for own in others)])
    table("Million tokens a second, and others as a share of that", ["Data", *cases], rows)


SECTIONS = {f"language-{section.__name__}": section for section in (speed, resume, hosts, growth)}
