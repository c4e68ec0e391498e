"""Scanning a source for the examples that a predicate holds for."""

import numpy as np

from dethost.batching.columns import Columns, RowError
from dethost.batching.processors import Processed, examples_of
from dethost.batching.user_functions import Function, Preprocess
from dethost.errors import ArgumentTypeError
from dethost.graphs.tracing import ProcessOptions
from dethost.sources.reader import Reader, naming_rows, processed
from dethost.util.progress import progress
from dethost.util.vectors import Ints

_SCAN_ROWS = 256


def find(reader: Reader, predicate: Function) -> Ints:
    if not callable(predicate):
        raise ArgumentTypeError(f"predicate must be a function, not {predicate!r:.80}.")
    processor = reader.processor(
        ProcessOptions("the predicate", Preprocess(predicate, seeded=False))
    )
    found = [np.zeros(0, np.int64)]
    with reader.kept_open(), progress("Finding", len(reader), " examples") as bar:
        for start in range(0, len(reader), _SCAN_ROWS):
            indices = np.arange(start, min(start + _SCAN_ROWS, len(reader)))
            with naming_rows(reader, indices):
                found.append(indices[_verdicts(processed(processor, reader.read(indices)))])
            bar.update(len(indices))
    return np.concatenate(found)


def _verdicts(results: Processed) -> np.ndarray:
    if isinstance(results, Columns) and len(results.columns) == 1:
        (column,) = results.columns
        if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype == bool:
            return column
    verdicts = list(examples_of(results))
    for row, verdict in enumerate(verdicts):
        if (
            isinstance(verdict, tuple | list)
            or np.ndim(verdict)
            or np.asarray(verdict).dtype.kind not in "biu"
        ):
            raise RowError(row, f"the predicate must return one boolean, not {verdict!r:.80}.")
    return np.array(verdicts, bool)
