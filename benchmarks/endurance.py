"""What a process holds early and late in a long run."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import psutil

import dethost
from benchmarks import mixtures
from benchmarks import pipelines as p
from benchmarks.data import prepared
from benchmarks.harness import consume, fresh, megabytes, ratios, spread, table

_BATCH = 32
_SAMPLES = 25

# Goes on by so many steps or iterators.
Advance = Callable[[int], None]


class _Holdings(NamedTuple):
    megabytes: float
    threads: int
    files: int


def _steps(work: p.Workload, **options: Any) -> Advance:
    loader = work.loader(global_batch_size=_BATCH, **options)
    return partial(consume, loader.iterate(host_id=0, host_count=1))


def _block_steps() -> Advance:
    return _steps(p.TOKENS, shuffle=dethost.BlockShuffle())


def _host_share_steps() -> Advance:
    dataset = dethost.create_dataset(p.TOKENS.builder(), split="train", batch_dims=[_BATCH], rng=0)
    return partial(consume, dataset.as_numpy_iterator())


def _iterators() -> Advance:
    loader = p.TOKENS.loader(global_batch_size=_BATCH)

    def advance(count: int) -> None:
        for _ in range(count):
            consume(loader.iterate(host_id=0, host_count=1), 3)

    return advance


_CASES: list[tuple[str, Callable[[], Advance], int, int]] = [
    ("Steps of tokens", partial(_steps, p.TOKENS), 10_000, 100_000),
    ("The same, for longer", partial(_steps, p.TOKENS), 100_000, 500_000),
    ("Under `BlockShuffle()`", _block_steps, 10_000, 100_000),
    ("The same, for longer", _block_steps, 100_000, 500_000),
    ("Through `create_dataset`", _host_share_steps, 10_000, 100_000),
    ("Steps of text", partial(_steps, p.TEXT), 10_000, 100_000),
    ("Steps of Fashion-MNIST", partial(_steps, p.FASHION), 10_000, 100_000),
    ("Iterators made and dropped", _iterators, 100, 1000),
]


def _holdings() -> _Holdings:
    """Adds up this process and its workers."""
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    own = [(megabytes("RssAnon", x.pid), x.num_threads(), x.num_fds()) for x in family]
    return _Holdings(*map(sum, zip(*own, strict=True)))


def _medians_at(start: Callable[[], Advance], early: int, late: int) -> list[_Holdings]:
    """Samples the stretch before each mark, since one moment may fall anywhere within a task."""
    advance, stride, medians = start(), early // (2 * _SAMPLES), []
    for length in (early, late - early):
        advance(length - _SAMPLES * stride)
        samples = []
        for _ in range(_SAMPLES):
            advance(stride)
            samples.append(_holdings())
        medians.append(_Holdings(*map(statistics.median_low, zip(*samples, strict=True))))
    return medians


def run(runs: int) -> None:
    for work in (p.TOKENS, p.TEXT, p.FASHION):
        fresh(partial(prepared, work.dataset))
    _measure(_CASES, runs)


def _mixed_steps(workers: int) -> Advance:
    """Takes each source in another form."""
    forms = zip(mixtures.WEIGHTS, mixtures.FORMS.values(), strict=True)
    mixture = dethost.Mixture({name: form(name) for name, form in forms}, mixtures.WEIGHTS)
    options = {"num_workers": workers}
    return partial(consume, p.batches_of(mixture, options, global_batch_size=mixtures.BATCH))


def run_mixtures(runs: int) -> None:
    fresh(partial(mixtures.write_all, list(mixtures.FORMS)))
    _measure([(f"{n} workers", partial(_mixed_steps, n), 10_000, 100_000) for n in (0, 2)], runs)


def _measure(cases: Sequence[tuple[str, Callable[[], Advance], int, int]], runs: int) -> None:
    rows = []
    for name, start, *marks in cases:
        results = [fresh(partial(_medians_at, start, *marks)) for _ in range(runs)]
        before, after = ([each.megabytes for each in at] for at in zip(*results, strict=True))
        threads = max(late.threads - early.threads for early, late in results)
        files = max(late.files - early.files for early, late in results)
        span = f"{marks[0]:,} to {marks[1]:,}"
        rows.append([name, span, spread(before), ratios(after, before), threads, files])
    header = ["", "From, to", "MB at first", "Later / first", "More threads", "More files"]
    table("Long runs", header, rows)
