"""Whether a user's Loader gives the same batches however it is run, and if not, why."""

import contextlib
import itertools
import json
import math
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from dethost.errors import ArgumentError, ArgumentTypeError, Error
from dethost.loader.loader import Loader, engine_of
from dethost.loader.prefetch import thread_count
from dethost.util import arguments
from dethost.util.arguments import format_list
from dethost.verify import batch_digests, fresh_processes
from dethost.verify.batch_digests import (
    BatchDigest,
    Difference,
    Replay,
    StageDigests,
    digest_stages,
    digest_step,
    first_difference,
)
from dethost.verify.findings import (
    Finding,
    Report,
    format_changes,
    format_ranges,
    pipeline_error,
)
from dethost.verify.fresh_processes import MakeLoader
from dethost.verify.snapshots import digest, row_digests, spec_of

MAX_FIRST_STEPS = 2**20
_MAX_ADDED_HOST_COUNT = 64
_MAX_RACING_THREADS = 3
_ROWS_PER_RACING_THREAD = 256
# Python's default of 5 ms would seldom cut into a function that keeps the GIL.
_RACING_SWITCH_INTERVAL = 1e-5

_NO_EXAMPLES = Finding(
    "no examples",
    "The loader gives no example, so nothing was checked.",
    "Look at its source's length, and at exclude.",
)


class _Cause(NamedTuple):
    """What a check's finding most likely comes from. `fault` completes "A function ..."."""

    kind: str
    fault: str
    hint: str


_STATE_BETWEEN_CALLS = _Cause(
    "not repeatable",
    "draws from the global np.random or random, keeps state between calls, such as a counter or a "
    "generator, or reads the clock",
    "Draw only from preprocess_fn's `rng`, or in the jitted step. index_key= numbers rows.",
)
_STATE_OF_LOADER = _Cause(
    "not repeatable",
    "holds a random value, a time or a counter from when the loader was made",
    "Use a fixed seed, or preprocess_fn's parameter `rng`. A TensorFlow function runs np.random "
    "only once, while it is traced.",
)
_STATE_OF_PROCESS = _Cause(
    "depends on the process",
    "depends on the order of a set or on hash(), on the clock, on a random value from when its "
    "module was imported, or on which examples it met first, as a vocabulary that grows does",
    "Sort what comes from a set, and use hashlib in place of hash(). Fix all seeds.",
)
_MIXED_ROWS = _Cause(
    "depends on the host count",
    "mixes rows, as a mean, a sort or a cut to the longest row does, or rounds otherwise for "
    "another number of rows",
    "A host sees only its rows, so treat each alone. Do inexact arithmetic in preprocess_fn, and "
    "what needs the global batch in the jitted step.",
)
_RACE = _Cause(
    "depends on the threads",
    "shares a buffer between its calls, or a global generator that it seeds",
    "Give each call its own, as preprocess_fn's `rng` is, or use workers or num_threads=1.",
)
_STATE_OF_ITERATOR = _Cause(
    "depends on the iterator",
    "has state that threads share, or that workers do not get",
    "Let each call use only its arguments, and constants that are set at import.",
)


def as_loader(value: object, maker: str) -> Loader:
    """Refuses what a user's function has returned, unless it is a Loader. `maker` names it."""
    if not isinstance(value, Loader):
        raise ArgumentTypeError(
            f"{maker} must return a dethost.Loader, but returned {type(value).__name__}. Return "
            "the Loader itself, without calling iterate."
        )
    return value


def usable_host_counts(
    batch_sizes: Sequence[int], may_skip: Mapping[int, bool]
) -> tuple[list[int], list[int]]:
    """Returns the host counts that divide all batch sizes, and those that are skipped.

    `may_skip` has the counts, and says of each whether it may be left out. Not all may be.
    """
    common = math.gcd(*batch_sizes)
    usable = [count for count in may_skip if common % count == 0]
    skipped = [count for count in may_skip if common % count != 0]
    for count in skipped:
        if not may_skip[count] or not usable:
            size = next(size for size in batch_sizes if size % count)
            raise ArgumentError(arguments.indivisible_message(size, count, "hosts"))
    return usable, skipped


class ReproducibilityCheck:
    """Makes some steps of a Loader in many ways, and compares each with the first.

    Each check rules a cause out for the next, so the run stops at the first finding.

    Args:
        loader: A result of `make_loader`.
        make_loader: Makes the same Loader anew, also in another process.
        host_counts: Counts that divide every batch size.
        first_count: How many of the first steps to compare, beside a few later ones.

    Attributes:
        digests: After `run`, the batches that all others were compared with, by step.
    """

    def __init__(
        self, loader: Loader, make_loader: MakeLoader, host_counts: Sequence[int], first_count: int
    ) -> None:
        self._loader = loader
        self._make_loader = make_loader
        self._pickled_maker = fresh_processes.pickle_maker(make_loader)
        self._host_counts = _counts_above_one(loader, host_counts)
        self._steps, self._missed_parts = batch_digests.choose_steps(loader, first_count)
        self._first_steps = range(min(first_count, len(self._steps)))
        self.digests: dict[int, BatchDigest] = {}

    def run(self) -> Report:
        if not any(batch_digests.sources_at(self._loader, step) for step in self._steps):
            return Report([_NO_EXAMPLES])
        report = Report(notes=self._notes())
        for check, description in self._checks():
            try:
                finding = check()
            except Error as error:
                finding = pipeline_error(f"{str(error).rstrip('.')}.")
            except (Exception, SystemExit) as error:
                finding = pipeline_error(f"{error!r}.")
            if finding:
                report.findings.append(finding)
                break
            report.checked.append(description)
        return report

    def _checks(self) -> Iterator[tuple[Callable[[], Finding | None], str]]:
        """Yields each check that applies, with the sentence that reports it."""
        steps = format_ranges(self._steps)
        yield self._check_repeat, f"Made the steps {steps} twice, and compared each feature."
        yield self._check_second_loader, "Compared them with those of a second loader."
        if self._host_counts:
            counts = format_list([1, *self._host_counts])
            yield self._check_host_counts, f"Compared them across the host counts {counts}."
        if _racing_thread_count(self._loader) > 1:
            yield self._check_threads, "Made the first ones on several threads at once."
        yield (
            self._check_resumes,
            f"Iterated over the steps {format_ranges(self._first_steps)}, and resumed twice on the "
            "way, each time on a new loader.",
        )
        yield (
            self._check_fresh_processes,
            f"Compared them in {fresh_processes.PROCESS_COUNT} fresh processes, each with another "
            "hash seed.",
        )

    def _notes(self) -> list[str]:
        notes = []
        if not self._host_counts:
            notes.append("Host counts were not compared, since only 1 divides the batch size.")
        if self._missed_parts:
            examples = format_list(self._missed_parts)
            notes.append(f"These steps may hold nothing from the parts with {examples}.")
        return notes

    def _check_repeat(self) -> Finding | None:
        loader = self._loader
        for step in self._steps:
            first = digest_step(loader, step)
            self.digests[step] = first
            # One row in between, for a counter whose period divides the batch size.
            digest_stages(loader, step, 0)
            difference = first_difference(step, first, digest_step(loader, step))
            if difference:
                stages = digest_stages(loader, step, difference.row)
                stage = _faulty_stage(loader, difference, stages)
                summary = "The same loader gave two results."
                return self._explain(summary, difference, _STATE_BETWEEN_CALLS, stage)
        return None

    def _check_second_loader(self) -> Finding | None:
        replay = batch_digests.replay(self._new_loader(), self.digests)
        return self._judge_replay("A second loader", replay, _STATE_OF_LOADER)

    def _check_host_counts(self) -> Finding | None:
        culprit = "a function" if engine_of(self._loader).batch_fn is None else "batch_fn"
        for step in self._steps:
            (whole,) = _arrays_by_host(self._loader, step, 1)
            for count in self._host_counts:
                if difference := _compare_hosts(self._loader, step, whole, count):
                    summary = f"{count} hosts gave other batches than one."
                    return self._explain(summary, difference, _MIXED_ROWS, culprit)
        return None

    def _check_threads(self) -> Finding | None:
        expected = {step: self.digests[step] for step in self._first_steps}
        if difference := _race_threads(self._loader, expected):
            return self._explain("Threads that ran at once gave other batches.", difference, _RACE)
        return None

    def _check_resumes(self) -> Finding | None:
        """Iterates over the first steps in thirds, each from the state of the one before."""
        names = ["An iterator", "A resumed iterator", "An iterator that was resumed twice"]
        bounds = [math.ceil(len(self._first_steps) * third / 3) for third in range(4)]
        state = None
        for name, (first, stop) in zip(names, itertools.pairwise(bounds), strict=True):
            loader = self._loader if state is None else self._new_loader()
            with loader.iterate(host_id=0, host_count=1) as iterator:
                if state is not None:
                    iterator.set_state(json.loads(state))
                for step in range(first, stop):
                    batch_size = loader.plan.batch_size(step)
                    batch = batch_digests.digest_batch(next(iterator), batch_size)
                    if difference := first_difference(step, self.digests[step], batch):
                        summary = f"{name} gave other batches than loader.batch."
                        return self._explain(summary, difference, _STATE_OF_ITERATOR)
                state = json.dumps(iterator.get_state())
        return None

    def _check_fresh_processes(self) -> Finding | None:
        outcomes = fresh_processes.replay_in_each(self._pickled_maker, self.digests)
        with contextlib.closing(outcomes):
            for hash_seed, outcome in outcomes:
                process = f"A fresh process with PYTHONHASHSEED={hash_seed}"
                if isinstance(outcome, str):
                    hint = "The function must make its loader without this process's help."
                    return pipeline_error(f"{process} {outcome}.", hint)
                if finding := self._judge_replay(process, outcome, _STATE_OF_PROCESS):
                    return finding
        return None

    def _new_loader(self) -> Loader:
        return as_loader(self._make_loader(), "The function")

    def _judge_replay(self, name: str, replay: Replay, cause: _Cause) -> Finding | None:
        """Compares the settings and the batches of another loader, which `name` introduces."""
        changes = format_changes(batch_digests.describe_loader(self._loader), replay.description)
        difference, stages = replay.deviation or (None, None)
        if changes:
            summary = f"{name} has other settings or data: {changes}."
            return self._explain(summary, difference, cause, "the function that makes the loader")
        if difference and stages:
            stage = _faulty_stage(self._loader, difference, stages)
            return self._explain(f"{name} gave other batches.", difference, cause, stage)
        return None

    def _explain(
        self,
        summary: str,
        difference: Difference | None,
        cause: _Cause,
        culprit: str = "a function",
    ) -> Finding:
        if difference:
            summary += f" {_where(self._loader, difference)}"
        return Finding(cause.kind, f"{summary} Most likely, {culprit} {cause.fault}.", cause.hint)


def _where(loader: Loader, difference: Difference) -> str:
    step, feature, row, how = difference
    sentence = f"At step {step}, the feature {feature!r} {how}"
    if row is None:
        return f"{sentence}."
    example = batch_digests.describe_row(loader, step, row)
    return f"{sentence}, first in row {row}, which is {example}."


def _faulty_stage(loader: Loader, difference: Difference, other: StageDigests) -> str:
    """Names the first stage at which this loader differs from another run."""
    stages = digest_stages(loader, difference.step, difference.row)
    engine = engine_of(loader)
    if stages.read == other.read:
        if engine.batch_fn is not None and stages.preprocessed == other.preprocessed:
            return "batch_fn"
        if engine.preprocess_fn is not None:
            return "preprocess_fn"
    return "the source, or a function given to its map,"


# Whether the hosts' batches, put together, are the batch of one host.


def _counts_above_one(loader: Loader, counts: Sequence[int]) -> list[int]:
    """Returns the counts above 1, or else the least that fits, so that there is a comparison."""
    common = math.gcd(*loader.plan.batch_sizes())
    fitting = [count for count in range(2, _MAX_ADDED_HOST_COUNT + 1) if common % count == 0]
    return [count for count in counts if count > 1] or fitting[:1]


def _arrays_by_host(loader: Loader, step: int, count: int) -> list[dict[str, np.ndarray]]:
    batches = (loader.batch(step, host_id=host, host_count=count) for host in range(count))
    return [batch_digests.arrays_of(batch) for batch in batches]


def _compare_hosts(
    loader: Loader, step: int, whole: Mapping[str, np.ndarray], count: int
) -> Difference | None:
    """Compares `whole`, the batch of one host, with those of `count` hosts."""
    hosts = _arrays_by_host(loader, step, count)
    for name in sorted(set(whole).union(*hosts)):
        if not all(name in arrays for arrays in [whole, *hosts]):
            return Difference(step, name, None, "is absent on some")
        parts = [arrays[name] for arrays in hosts]
        if difference := _compare_feature(loader, step, name, whole[name], parts):
            return difference
    return None


def _compare_feature(
    loader: Loader, step: int, name: str, whole: np.ndarray, parts: Sequence[np.ndarray]
) -> Difference | None:
    specs = list(dict.fromkeys(map(spec_of, parts)))
    if specs == [spec_of(whole)]:  # It has no rows, as a constant has none.
        is_equal = all(digest(part) == digest(whole) for part in parts)
        return None if is_equal else Difference(step, name, 0)

    axis = _divided_axis(whole, parts[0], len(parts)) if len(specs) == 1 else None
    if axis is None:
        how = f"is {spec_of(whole)} on one host, and {format_list(specs)} on several"
        return Difference(step, name, None, how)

    joined = np.concatenate(parts, axis)
    # This is for rows that are cut into a fixed number of groups, one for each device.
    regrouped = np.stack(parts).reshape(whole.shape)
    if digest(whole) in (digest(joined), digest(regrouped)):
        return None
    row = _first_differing_row(whole, joined, axis, loader.plan.batch_size(step))
    return Difference(step, name, row)


def _divided_axis(whole: np.ndarray, part: np.ndarray, count: int) -> int | None:
    """Returns the axis along which `count` arrays like `part` make up `whole`, if there is one."""
    if part.ndim != whole.ndim or part.dtype != whole.dtype:
        return None
    axes = [axis for axis in range(whole.ndim) if part.shape[axis] != whole.shape[axis]]
    if len(axes) == 1 and part.shape[axes[0]] * count == whole.shape[axes[0]]:
        return axes[0]
    return None


def _first_differing_row(
    one: np.ndarray, other: np.ndarray, axis: int, batch_size: int
) -> int | None:
    def digests(array: np.ndarray) -> np.ndarray:
        return row_digests(np.moveaxis(array, axis, 0).reshape(batch_size, -1))

    if one.shape[axis] % batch_size:
        return None
    return int(np.argmax(digests(one) != digests(other)))


# Making steps on several threads at once, which a short run of an iterator hardly does.


def _racing_thread_count(loader: Loader) -> int:
    engine = engine_of(loader)
    if engine.options.num_workers:  # A worker process makes one task at a time.
        return 1
    return min(thread_count(engine), _MAX_RACING_THREADS)


def _race_threads(loader: Loader, expected: Mapping[int, BatchDigest]) -> Difference | None:
    """Returns the earliest difference from `expected` that any of the threads meets."""
    count = _racing_thread_count(loader)
    rounds = max(2, _ROWS_PER_RACING_THREAD // loader.plan.batch_size(0))
    barrier = threading.Barrier(count)

    def race(thread: int) -> Difference | None:
        barrier.wait()
        for step in itertools.islice(itertools.cycle(expected), thread, thread + rounds):
            if difference := first_difference(step, expected[step], digest_step(loader, step)):
                return difference
        return None

    usual_interval = sys.getswitchinterval()
    sys.setswitchinterval(_RACING_SWITCH_INTERVAL)
    try:
        with ThreadPoolExecutor(count) as threads:
            outcomes = list(threads.map(race, range(count)))
    finally:
        sys.setswitchinterval(usual_interval)
    return min(filter(None, outcomes), key=lambda difference: difference.step, default=None)
