"""Checks of any library's pipeline, from its batches alone.

`check_sharded` looks at how hosts divide the examples. `check_topology_independent` and
`check_resumable` look at whether the global batches survive another host count and a resume.
"""

import collections
import copy
import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeAlias

import numpy as np

from dethost.errors import ArgumentError
from dethost.loader.iterator import LoaderIterator, order_of
from dethost.loader.loader import Loader
from dethost.util import arguments
from dethost.util.arguments import format_list
from dethost.verify.findings import (
    Finding,
    check_batch_counts,
    format_by_host,
    format_hosts,
    pipeline_error,
)
from dethost.verify.snapshots import (
    Snapshot,
    digest,
    features_of,
    fields_of,
    row_digests,
    snapshot_of,
    spec_of,
    to_numpy,
    without_values,
)

# From `(host_id, host_count)` to that host's batches.
MakeBatches: TypeAlias = Callable[[int, int], Iterable[Any]]
# The name or position of the feature that holds ids, or a function from a batch to its ids.
Key: TypeAlias = str | int | Callable[[Any], Any]
# The batches that hosts 0, 1, ... have at one step.
_Step: TypeAlias = Sequence[Snapshot]
_P = ParamSpec("_P")

_STEPS_AFTER_SECOND_RESUME = 2
_PAD_HINT = (
    "Fill every host up to one count and mask the filler, as remainder_options='pad' and the "
    "Loader do."
)
_NO_EXAMPLES = Finding(
    "no examples",
    "No host yields an example, so nothing was checked.",
    "Look at the split, the filter and the batch size, and make a new iterator in each call.",
)


def _catch_exit(check: Callable[_P, list[Finding]]) -> Callable[_P, list[Finding]]:
    """Turns a pipeline's `sys.exit(0)` into a finding. It would end the program as a success."""

    @functools.wraps(check)
    def guarded(*args: _P.args, **kwargs: _P.kwargs) -> list[Finding]:
        try:
            return check(*args, **kwargs)
        except SystemExit as exit_:
            message = f"It called sys.exit({exit_.code!r}) before the check was done."
            return [pipeline_error(message, "Return its batches, and do not exit.")]

    return guarded


def _refuse_endless(batches: Iterable[Any], steps: int | None = None) -> Iterable[Any]:
    """Returns the pipeline, unless it is endless and `steps` sets no limit."""
    if steps is None and _is_endless(batches):
        raise ArgumentError(
            "make_batches returned an endless pipeline. Set num_epochs, or pass steps= to an "
            "assertion that takes it."
        )
    return batches


def _is_endless(batches: Any) -> bool:
    if isinstance(batches, Loader):
        return batches.plan.num_steps is None
    if isinstance(batches, LoaderIterator):
        return order_of(batches).num_steps is None
    if callable(getattr(batches, "cardinality", None)):
        return bool(batches.cardinality() == -1)
    try:
        # Grain gives a dataset that repeats without end this length.
        return isinstance(batches, itertools.cycle) or len(batches) == sys.maxsize
    except (TypeError, NotImplementedError):
        return False


def _check_specs(step: int, name: str, arrays: Mapping[int, np.ndarray | None]) -> list[Finding]:
    """Checks that a feature has one shape and dtype. `arrays` has its array on each host."""
    specs = {host: spec_of(array) for host, array in arrays.items()}
    if len(set(specs.values())) <= 1:
        return []
    message = f"At step {step}, the feature {name!r} is {format_by_host(specs)}."
    hint = "Pad partial batches and variable lengths to fixed shapes, of one dtype."
    return [Finding("differing shapes or dtypes", message, hint)]


# How hosts divide the examples.


class _BatchSummary(NamedTuple):
    """What is kept of one host's batch. `ids` are those of its real rows."""

    structure: Snapshot
    digest: bytes
    row_count: int
    ids: list[Hashable]


# For each host, the summary of each of its batches.
_Summaries: TypeAlias = Sequence[Sequence[_BatchSummary]]


@_catch_exit
def check_sharded(
    make_batches: MakeBatches,
    host_count: int,
    key: Key,
    expected: Iterable[Any] | None,
    mask_key: str | None,
) -> list[Finding]:
    """Plays every host twice. `dethost.testing.assert_sharded` explains the arguments."""
    count = arguments.integer("host_count", host_count, least=1, most=arguments.MAX_HOSTS)

    def play() -> _Summaries:
        return [_summarize(make_batches(host, count), key, mask_key) for host in range(count)]

    first = play()
    second = play()
    return [
        *check_batch_counts(map(len, first), _PAD_HINT),
        *_check_summary_specs(first),
        *_check_coverage(first, expected),
        *_check_repeatable(first, second),
    ]


def _summarize(batches: Iterable[Any], key: Key, mask_key: str | None) -> list[_BatchSummary]:
    summaries = []
    for batch in _refuse_endless(batches):
        snapshot = snapshot_of(batch)
        ids = _ids_of(batch, key)
        mask = _mask_of(batch, mask_key, ids)
        row_count = len(np.atleast_1d(ids if mask is None else mask))
        real_ids = _real_ids(ids, mask, key, mask_key)
        summaries.append(
            _BatchSummary(without_values(snapshot), digest(snapshot), row_count, real_ids)
        )
    return summaries


def _ids_of(batch: Any, key: Key) -> np.ndarray:
    try:
        return to_numpy(key(batch) if callable(key) else _feature_of(batch, key))
    except (AttributeError, LookupError, TypeError) as error:
        raise ArgumentError(
            f"key={key!r} finds no ids in a batch with the features {list(fields_of(batch))}. Name "
            "one of them, or pass a function from a batch to its ids."
        ) from error


def _feature_of(batch: Any, key: str | int) -> Any:
    try:
        return batch[key]
    except (LookupError, TypeError):
        fields = fields_of(batch)
        if isinstance(key, int) and not isinstance(batch, Mapping):
            return list(fields.values())[key]
        return fields[str(key)] if str(key) in fields else getattr(batch, str(key))


def _mask_of(batch: Any, mask_key: str | None, ids: np.ndarray) -> np.ndarray | None:
    """Returns the flags that are False in filler rows, if the batch has them."""
    if mask_key is None:
        return None
    if isinstance(batch, Mapping):
        return None if batch.get(mask_key) is None else to_numpy(batch[mask_key]).astype(bool)
    is_triple = type(batch) in (tuple, list) and len(batch) == 3
    mask = snapshot_of(batch[2] if is_triple else fields_of(batch).get(mask_key))
    if not isinstance(mask, np.ndarray) or mask.dtype == object:
        return None
    if is_triple and mask.dtype != bool:
        return None
    # In a list or an object, what has no flag for each id may well be a mask of tokens.
    fits_ids = mask.ndim > 0 and (ids.shape[: mask.ndim] == mask.shape or ids.size == mask.size)
    return mask.astype(bool) if type(batch) is tuple or fits_ids else None


def _real_ids(
    ids: np.ndarray, mask: np.ndarray | None, key: Key, mask_key: str | None
) -> list[Hashable]:
    if mask is None:
        return list(ids.reshape(-1).tolist())
    if ids.shape[: mask.ndim] != mask.shape:
        if callable(key) and ids.size == mask.sum():  # The function left the filler out itself.
            return list(ids.reshape(-1).tolist())
        if ids.size != mask.size:
            raise ArgumentError(
                f"The ids have the shape {ids.shape} and {mask_key!r} has {mask.shape}, so that is "
                "no mask of rows. Pass the right mask_key, or None."
            )
        ids = ids.reshape(mask.shape)
    values_per_id = ids.size // max(mask.size, 1)
    rows = ids[mask].reshape(mask.sum(), values_per_id).tolist()
    return [row[0] if len(row) == 1 else tuple(row) for row in rows]


def _check_summary_specs(hosts: _Summaries) -> list[Finding]:
    # All batches are lined up at once, since it takes several to tell rows from features.
    batches = [batch for summaries in hosts for batch in summaries]
    holds_rows = functools.partial(_are_ragged_rows, [batch.row_count for batch in batches])
    features = list(features_of([batch.structure for batch in batches], holds_rows))
    counts = [len(summaries) for summaries in hosts]
    starts = [0, *itertools.accumulate(counts)]
    for step in range(max(counts)):
        running = [host for host, count in enumerate(counts) if step < count]
        for name, arrays in features:
            on_hosts = {host: arrays[starts[host] + step] for host in running}
            if findings := _check_specs(step, name, on_hosts):
                return findings
    return []


def _are_ragged_rows(row_counts: Sequence[int], lists: Sequence[Snapshot]) -> bool:
    """Whether each batch's list has an item for each row, and the items may vary in shape."""
    pairs = zip(lists, row_counts, strict=True)
    present = [(items, rows) for items, rows in pairs if items is not None]
    if not all(isinstance(items, list) and len(items) == rows for items, rows in present):
        return False
    # A batch `[x, y]` of two rows has that length too, but `x` then always has two rows.
    for position in range(min(rows for _, rows in present)):
        if all(_has_rows(items[position], rows) for items, rows in present):
            return False
    return any(len(set(map(digest, items))) > 1 for items, _ in present)


def _has_rows(snapshot: Snapshot, rows: int) -> bool:
    if isinstance(snapshot, dict):
        return bool(snapshot) and all(_has_rows(field, rows) for field in snapshot.values())
    return isinstance(snapshot, np.ndarray) and snapshot.shape[:1] == (rows,)


def _check_coverage(hosts: _Summaries, expected: Iterable[Any] | None) -> list[Finding]:
    seen_on = collections.defaultdict(list)  # For each id, a host for each time that it came.
    for host, summaries in enumerate(hosts):
        for batch in summaries:
            for id_ in batch.ids:
                seen_on[_hashable(id_)].append(host)
    if expected is None and not seen_on:
        return [_NO_EXAMPLES]
    wanted = collections.Counter(map(_hashable, () if expected is None else expected))
    repeated = [id_ for id_ in seen_on if len(seen_on[id_]) > max(wanted[id_], 1)]
    missing = [id_ for id_, times in wanted.items() if len(seen_on.get(id_, ())) < times]
    findings = []
    if repeated:
        found = format_list(f"{id_!r} ({format_hosts(seen_on[id_])})" for id_ in repeated)
        hint = "Shuffle with one seed, then give each host examples of its own, and mask filler."
        findings.append(Finding("overlap", f"These ids are seen twice or more: {found}.", hint))
    if missing:
        found = format_list(map(repr, missing))
        message = f"No host yields {len(missing)} of the expected ids: {found}."
        findings.append(Finding("missing", message, _PAD_HINT))
    return findings


def _hashable(value: Any) -> Any:
    plain = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(plain, bytes):  # TensorFlow gives strings as bytes.
        return plain.decode(errors="surrogateescape")
    return tuple(map(_hashable, plain)) if isinstance(plain, list | tuple) else plain


def _check_repeatable(first: _Summaries, second: _Summaries) -> list[Finding]:
    for host, runs in enumerate(zip(first, second, strict=True)):
        for step, (one, other) in enumerate(itertools.zip_longest(*runs)):
            if one and other and one.digest == other.digest:
                continue
            before = format_list(one.ids) if one else "no batch"
            after = format_list(other.ids) if other else "no batch"
            how = "other values" if before == after else f"ids {before}, then {after}"
            message = f"A second run differs on host {host} at step {step}: {how}."
            hint = "Seed every shuffle, and draw random numbers only from each example's key."
            return [Finding("not repeatable", message, hint)]
    return []


# Whether the global batches survive another host count.


@_catch_exit
def check_topology_independent(
    make_batches: MakeBatches, host_counts: Iterable[int], steps: int | None
) -> list[Finding]:
    """Compares the global batches on each host count with those on the first."""
    counts = [arguments.integer("a host count", count, least=1) for count in host_counts]
    if len(set(counts)) < 2:
        raise ArgumentError(f"host_counts={counts} leaves nothing to compare. Give two or more.")
    reference: list[_Step] | None = None
    for count in counts:
        hosts = []
        for host in range(count):
            batches = _refuse_endless(make_batches(host, count), steps)
            hosts.append([snapshot_of(batch) for batch in itertools.islice(batches, steps)])
        if findings := check_batch_counts(map(len, hosts), _PAD_HINT):
            return findings
        run: list[_Step] = list(zip(*hosts, strict=True))
        if reference is None:
            reference = run
        if findings := _check_run_specs(run, reference):
            return findings
        if difference := _run_difference(reference, run):
            message = (
                f"The global batches on {count} hosts are not those on {counts[0]}: {difference}."
            )
            hint = "Order and augment the whole stream by one seed, and only then cut each batch."
            return [Finding("depends on the topology", message, hint)]
    return [_NO_EXAMPLES] if _is_empty(reference or []) else []


def _check_run_specs(run: Sequence[_Step], reference: Sequence[_Step]) -> list[Finding]:
    for number, (step, other) in enumerate(zip(run, reference, strict=False)):
        if len(step) == len(other):  # Only another host count shows which lists hold rows.
            continue
        for name, arrays in features_of([*step, *other], _lengths_differ):
            for hosts in (arrays[: len(step)], arrays[len(step) :]):
                if findings := _check_specs(number, name, dict(enumerate(hosts))):
                    return findings
    return []


def _run_difference(
    expected: Sequence[_Step], actual: Sequence[_Step], first_step: int = 0
) -> str | None:
    """Says where two runs first differ in their global batches, if they do."""
    for step, (one, other) in enumerate(zip(expected, actual, strict=False), first_step):
        if difference := _step_difference(one, other):
            return f"at step {step}, {difference}"
    if len(expected) == len(actual):
        return None
    actual_end = first_step + len(actual)
    expected_end = first_step + len(expected)
    return f"the batches end at step {actual_end} rather than {expected_end}"


def _step_difference(expected: _Step, actual: _Step) -> str | None:
    has_same_hosts = len(expected) == len(actual)
    if has_same_hosts and list(map(digest, expected)) == list(map(digest, actual)):
        return None
    features = list(features_of([*expected, *actual], _lengths_differ))
    has_rows = any(array is not None and array.ndim for _, arrays in features for array in arrays)
    for name, arrays in features:
        one = _concatenate_hosts(arrays[: len(expected)], has_rows)
        other = _concatenate_hosts(arrays[len(expected) :], has_rows)
        if one is None or other is None or spec_of(one) != spec_of(other):
            return f"{name!r} is {spec_of(other)} rather than {spec_of(one)}"
        if digest(one) != digest(other):
            if one.ndim == 0:
                return f"{name!r} differs"
            rows = np.flatnonzero(row_digests(one) != row_digests(other))
            return f"{name!r} differs in rows {format_list(rows)}"
    return "the rows are on other hosts" if has_same_hosts else None


def _concatenate_hosts(hosts: Sequence[np.ndarray | None], has_rows: bool) -> np.ndarray | None:
    """Returns a feature of the global batch. `has_rows` is whether any feature has an axis."""
    arrays = [array for array in hosts if array is not None]
    if not arrays:
        return None
    # Beside rows, a scalar that all hosts share describes the whole batch, as its step does.
    if has_rows and arrays[0].ndim == 0 and len(set(map(digest, arrays))) == 1:
        return arrays[0]
    if len({(array.shape[1:], array.dtype) for array in arrays}) > 1:
        arrays = [row_digests(array) for array in arrays]
    return np.concatenate([np.atleast_1d(array) for array in arrays])


def _lengths_differ(lists: Sequence[Snapshot]) -> bool:
    """A list of rows is shorter on more hosts, and a list of features is not."""
    return len({len(items) for items in lists if items is not None}) > 1


def _is_empty(steps: Sequence[_Step]) -> bool:
    for step in steps:
        for _, arrays in features_of(step, _lengths_differ):
            if any(array is not None and array.size for array in arrays):
                return False
    return True


# Whether the global batches survive a resume.


class _HostRun(NamedTuple):
    """A host's batches, and its states before the first of them, the second and so on."""

    batches: list[Snapshot]
    states: list[Any]


@_catch_exit
def check_resumable(
    make_batches: MakeBatches, host_count: int, resume_host_count: int, steps: int | None
) -> list[Finding]:
    """Resumes after every step, and once more from the first states of each resumed run."""
    runs = []
    for host in range(host_count):
        iterator = iter(_refuse_endless(make_batches(host, host_count), steps))
        _require_state_methods(iterator)
        runs.append(_run_host(iterator, steps))
    if findings := check_batch_counts((len(run.batches) for run in runs), _PAD_HINT):
        return findings
    uninterrupted = _batches_by_step(runs)
    if _is_empty(uninterrupted):
        return [_NO_EXAMPLES]
    saved = _states_by_step(
        runs if resume_host_count == host_count else runs[:1] * resume_host_count
    )
    resumer = _Resumer(make_batches, uninterrupted, has_ended=len(uninterrupted) != steps)
    for start, states in enumerate(saved):
        once = f"Resumed after {start} steps"
        resumed, findings = resumer.resume(states, start, len(uninterrupted) + 1, once)
        if findings:
            return findings
        for step, new_states in enumerate(_states_by_step(resumed), start):
            if digest(snapshot_of(new_states)) == digest(snapshot_of(saved[step])):
                continue  # The outer loop tries this very state.
            twice = f"{once}, and from that run's state again after {step} steps"
            _, findings = resumer.resume(new_states, step, _STEPS_AFTER_SECOND_RESUME, twice)
            if findings:
                return findings
    return []


@dataclasses.dataclass(frozen=True)
class _Resumer:
    """Resumes a pipeline, and compares with its uninterrupted run.

    Attributes:
        has_ended: Whether that run came to its end, rather than to the limit of `steps`.
    """

    make_batches: MakeBatches
    uninterrupted: Sequence[_Step]
    has_ended: bool

    def resume(
        self, states: Sequence[Any], start: int, max_steps: int, description: str
    ) -> tuple[list[_HostRun], list[Finding]]:
        """Runs a host from each of the states, which were taken before the step `start`."""
        remaining = len(self.uninterrupted) - start
        if self.has_ended:
            remaining += 1  # One more than expected shows a resumed run that goes on for too long.
        steps = min(max_steps, remaining)
        runs = []
        for host, state in enumerate(states):
            iterator: Any = iter(self.make_batches(host, len(states)))
            _require_state_methods(iterator)
            iterator.set_state(copy.deepcopy(state))
            runs.append(_run_host(iterator, steps, max_states=2))
        if findings := check_batch_counts((len(run.batches) for run in runs), _PAD_HINT):
            return runs, findings
        expected = self.uninterrupted[start : start + steps]
        difference = _run_difference(expected, _batches_by_step(runs), start)
        if not difference:
            return runs, []
        message = f"{description} on {len(states)} hosts, {difference}."
        hint = (
            "Count only batches handed out, from the start of the run, and put all that "
            "decides the rest in the state."
        )
        return runs, [Finding("not resumable", message, hint)]


def _require_state_methods(iterator: Any) -> None:
    if not hasattr(iterator, "get_state") or not hasattr(iterator, "set_state"):
        raise ArgumentError(
            f"Resuming needs an iterator with get_state and set_state, not {iterator!r:.80}."
        )


def _run_host(iterator: Any, steps: int | None, max_states: int | None = None) -> _HostRun:
    run = _HostRun([], [copy.deepcopy(iterator.get_state())])
    for batch in itertools.islice(iterator, steps):
        run.batches.append(snapshot_of(batch))
        if max_states is None or len(run.states) < max_states:
            run.states.append(copy.deepcopy(iterator.get_state()))
    return run


def _batches_by_step(runs: Sequence[_HostRun]) -> list[_Step]:
    return list(zip(*(run.batches for run in runs), strict=True))


def _states_by_step(runs: Sequence[_HostRun]) -> list[tuple[Any, ...]]:
    return list(zip(*(run.states for run in runs), strict=True))
