"""`map`: another reader's examples, each passed through a function."""

import contextlib
import dataclasses
import math
import types
from typing import Any

from dethost.batching.columns import Columns
from dethost.batching.failures import RowError
from dethost.batching.processors import Processed, Processor, no_keys
from dethost.batching.raw import RawBatch
from dethost.batching.user_functions import Function, Preprocess, is_numpy_fn, signature_of
from dethost.errors import ArgumentError, ArgumentTypeError, DataError, ExampleError
from dethost.graphs.tracing import ProcessOptions
from dethost.sources.provenance import Provenance
from dethost.sources.reader import Reader, process_one, processor_for
from dethost.util.pickling import Snapshot
from dethost.util.vectors import Ints, UInt64s

_ROLE = "map's function"
_NOTHING_RETURNED = (
    f"{_ROLE} must return the example. To leave examples out, use filter or prepare."
)


class MappedReader(Reader):
    """Reads as the inner reader does. The function is a part of its decoder."""

    def __init__(self, inner: Reader, function: Function) -> None:
        refuse_keyed(_ROLE, function)
        self._inner = inner
        self.parts = [inner]
        self._function = function
        runs_python = inner.facts.runs_python or is_numpy_fn(function)
        self.facts = dataclasses.replace(inner.facts, runs_python=runs_python, holds_gil=False)
        self._as_traced: Snapshot | None = None
        if not is_numpy_fn(function):
            # A graph keeps the values that it was traced with, and workers trace it later.
            with contextlib.suppress(Exception):
                self._as_traced = Snapshot(function)
            self._trace()

    def _trace(self) -> None:
        if len(self):
            with contextlib.suppress(RowError, ExampleError, DataError):
                process_one(self, self.decoder, 0, no_keys(1))

    def __getstate__(self) -> dict[str, Any]:
        function = self._as_traced or self._function
        return {**super().__getstate__(), "_function": function, "_as_traced": None}

    def __len__(self) -> int:
        return len(self._inner)

    def read(self, indices: Ints, max_bytes: float = math.inf) -> RawBatch:
        return self._inner.read(indices, max_bytes)

    def make_decoder(self) -> Processor[Any]:
        options = ProcessOptions(_ROLE, Preprocess(self._function, seeded=False))
        return _OneExampleEach(processor_for(self._inner, options))

    @property
    def identity(self) -> dict[str, Any]:
        return {"dataset": {"mapped": self._inner.identity}}

    @property
    def fingerprint(self) -> dict[str, Any]:
        return self._inner.fingerprint

    @property
    def provenance(self) -> Provenance:
        return self._inner.provenance

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        return self._inner.kept_open()

    def stored_bytes(self, indices: Ints) -> float:
        return self._inner.stored_bytes(indices)

    def is_damaged(self, raw: RawBatch, row: int) -> bool:
        return self._inner.is_damaged(raw, row)


class _OneExampleEach(Processor[RawBatch]):
    """Refuses a function that returns nothing, or yields.

    It has no `output_spec`, since a variable shape is no error until a batch is to be made.
    """

    def __init__(self, processor: Processor[Any]) -> None:
        self._processor = processor

    def run(self, raw: RawBatch, keys: UInt64s) -> Processed:
        results = self._processor.run(raw, keys)
        if isinstance(results, Columns):
            if not results.columns:
                raise RowError(0, _NOTHING_RETURNED)
            return results
        for row, result in enumerate(results):
            if result is None:
                raise RowError(row, _NOTHING_RETURNED)
            if isinstance(result, types.GeneratorType):
                raise RowError(row, f"{_ROLE} yields. For several examples from one, use prepare.")
        return results


def refuse_keyed(role: str, function: Any) -> None:
    """Refuses what is no function, or needs a random key."""
    if not callable(function):
        raise ArgumentTypeError(f"{role} must be a function, not {function!r:.80}.")
    signature = signature_of(function)
    rng = signature.parameters.get("rng") if signature else None
    if rng and rng.default is rng.empty:
        raise ArgumentError(
            f"{role} has a parameter `rng`, but gets no key: its result is the same in every "
            "epoch. Draw random numbers in the Loader's preprocess_fn."
        )
