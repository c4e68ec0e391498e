"""Going through a source's examples outside a Loader: by index, in order, or with a function."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from dethost.batching.columns import Columns
from dethost.batching.failures import RowError
from dethost.batching.processors import Processed, examples_of, no_keys
from dethost.batching.raw import RawBatch, size_of
from dethost.batching.user_functions import Function, Preprocess, is_numpy_fn
from dethost.errors import ArgumentTypeError, Error
from dethost.graphs.tracing import ProcessOptions
from dethost.sources.reader import Reader, is_damage, process_rows, processor_for
from dethost.util.progress import progress
from dethost.util.trees import Tree
from dethost.util.vectors import Ints, as_ints, grouped

T = TypeVar("T")

_MAX_ROWS = 1024
_MAX_REMOTE_ROWS = 8192
_MAX_BYTES = 8 << 20
_FOUND_AT_ONCE = 256


def examples_at(reader: Reader, indices: Ints) -> list[Tree]:
    """Returns these examples, or raises the error of the first that fails."""
    return [example for run in _decode(reader, indices, reader.read(indices)) for example in run]


def examples(
    reader: Reader, indices: range | Sequence[int], *, yields_damage: bool = False
) -> Iterator[Tree]:
    """Reads more at a time while examples are small. One that fails does so in its turn.

    With `yields_damage`, the `DataError` of a damaged example takes the example's place.
    """
    max_rows = _MAX_REMOTE_ROWS if reader.facts.is_remote else _MAX_ROWS
    start = 0
    count = 1
    with reader.kept_open():
        while start < len(indices):
            wanted = as_ints(indices[start : start + count])
            try:
                raw = reader.read(wanted)
            except Error:
                if len(wanted) == 1:
                    raise
                count = 1  # The file at fault may be a later example's.
                continue
            nbytes = 1
            for run in _decode(reader, wanted, raw, yields_damage):
                nbytes += size_of(run)
                yield from run
            nbytes = max(nbytes, len(wanted) * int(reader.facts.example_bytes or 0))
            start += len(wanted)
            count = min(4 * count, max_rows, _MAX_BYTES * count // nbytes + 1)


def find(reader: Reader, predicate: Function) -> Ints:
    """Returns the indices of the examples for which the predicate holds."""
    if not callable(predicate):
        raise ArgumentTypeError(f"predicate must be a function, not {predicate!r:.80}.")
    results = _apply(reader, predicate, "the predicate", _as_booleans, "Finding")
    found = [indices[verdicts] for indices, verdicts in results]
    return np.concatenate([np.zeros(0, np.int64), *found])


def group(reader: Reader, function: Function) -> dict[Any, Ints]:
    """Returns the indices of the examples by the function's result, sorted if those sort."""
    if not callable(function):
        raise ArgumentTypeError(f"group_by needs a function, not {function!r:.80}.")
    as_keys = functools.partial(_as_keys, decodes_text=not is_numpy_fn(function))
    numbers: dict[Any, int] = {}
    groups = np.empty(len(reader), np.int64)
    for indices, keys in _apply(reader, function, "group_by's function", as_keys, "Grouping"):
        groups[indices] = [numbers.setdefault(key, len(numbers)) for key in keys]
    by_number = dict(grouped(groups))
    ordered = list(numbers)
    with contextlib.suppress(TypeError):
        ordered = sorted(numbers)
    return {key: by_number[numbers[key]] for key in ordered}


def _apply(
    reader: Reader, function: Function, role: str, convert: Callable[[Processed], T], label: str
) -> Iterator[tuple[Ints, T]]:
    """Calls a user's function on all examples. It yields runs of indices, with their results."""
    processor = processor_for(reader, ProcessOptions(role, Preprocess(function, seeded=False)))

    def process(raw: RawBatch, rows: Ints) -> T:
        return convert(processor.run(raw, no_keys(len(rows))))

    with reader.kept_open(), progress(label, len(reader), " examples") as bar:
        for start in range(0, len(reader), _FOUND_AT_ONCE):
            indices = np.arange(start, min(start + _FOUND_AT_ONCE, len(reader)))
            for outcome in process_rows(reader, indices, reader.read(indices), process):
                if isinstance(outcome, RowError):
                    raise _named(outcome, reader, indices)
                rows, results = outcome
                yield indices[rows], results
            bar.update(len(indices))


def _decode(
    reader: Reader, indices: Ints, raw: RawBatch, yields_damage: bool = False
) -> Iterator[list[Tree]]:
    def decode(part: RawBatch, rows: Ints) -> list[Tree]:
        return list(examples_of(reader.decoder.run(part, no_keys(len(rows)))))

    for outcome in process_rows(reader, indices, raw, decode):
        if not isinstance(outcome, RowError):
            yield outcome[1]
        elif yields_damage and is_damage(reader, outcome, raw):
            outcome.is_damage = True
            yield [_named(outcome, reader, indices)]
        else:
            raise _named(outcome, reader, indices)


def _named(failure: RowError, reader: Reader, indices: Ints) -> Error:
    if failure.row is None:
        return failure.named(f"At or soon after index {indices[0]}")
    return failure.named(f"At {reader.provenance.describe(indices[failure.row])}")


def _as_booleans(results: Processed) -> np.ndarray:
    if isinstance(results, Columns) and len(results.columns) == 1:
        (column,) = results.columns
        if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype == bool:
            return column
    verdicts = list(examples_of(results))
    for row, verdict in enumerate(verdicts):
        is_scalar = not isinstance(verdict, tuple | list) and not np.ndim(verdict)
        if not is_scalar or np.asarray(verdict).dtype.kind not in "biu":
            raise RowError(row, f"the predicate must return one boolean, not {verdict!r:.80}.")
    return np.array(verdicts, bool)


def _as_keys(results: Processed, decodes_text: bool) -> list[Any]:
    """TensorFlow has only bytes, so with `decodes_text` those become text where they are UTF-8."""

    def as_key(row: int, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        if isinstance(value, list | tuple):
            return tuple(as_key(row, item) for item in value)
        if decodes_text and isinstance(value, bytes):
            with contextlib.suppress(UnicodeDecodeError):
                return value.decode()
        if not isinstance(value, int | float | str | bytes | None) or value != value:
            raise RowError(
                row,
                "group_by's function must return a string, a number other than NaN, None or a "
                f"tuple of those, not {value!r:.80}.",
            )
        return value

    return [as_key(row, result) for row, result in enumerate(examples_of(results))]
