"""Another source's examples, each passed through a function."""

import contextlib
import functools
import types
from typing import Any

import numpy as np

from dethost.batching.columns import Columns, RowError
from dethost.batching.processors import Processed, Processor
from dethost.batching.raw import Arrays
from dethost.batching.user_functions import Function, Preprocess, is_numpy_fn, signature_of
from dethost.errors import ArgumentError, ArgumentTypeError, DataError, ExampleError
from dethost.graphs.tracing import ProcessOptions
from dethost.sources.reader import Reader, Wrapper, processed
from dethost.util.pickling import Snapshot
from dethost.util.vectors import UInt64s

_ROLE = "map's function"
_NOTHING = f"{_ROLE} must return the example. To leave examples out, use filter or prepare."


def refuse_keyed(role: str, function: Any) -> None:
    if not callable(function):
        raise ArgumentTypeError(f"{role} must be a function, not {function!r:.80}.")
    signature = signature_of(function)
    rng = signature.parameters.get("rng") if signature else None
    if rng and rng.default is rng.empty:
        raise ArgumentError(
            f"{role} has a parameter `rng`, but gets no key: its result is the same in every "
            "epoch. Draw random numbers in the Loader's preprocess_fn."
        )


class _Checked:
    # A variable shape is no error until a batch is to be made.
    known = None

    def __init__(self, processor: Processor) -> None:
        self._processor = processor

    def run(self, arrays: Arrays, keys: UInt64s) -> Processed:
        results = self._processor.run(arrays, keys)
        if isinstance(results, Columns):
            if not results.columns:
                raise RowError(0, _NOTHING)
            return results
        for row, result in enumerate(results):
            if result is None:
                raise RowError(row, _NOTHING)
            if isinstance(result, types.GeneratorType):
                raise RowError(row, f"{_ROLE} yields. For several examples from one, use prepare.")
        return results


class Mapped(Wrapper):
    def __init__(self, reader: Reader, function: Function) -> None:
        refuse_keyed(_ROLE, function)
        super().__init__(reader)
        self._function = function
        self.runs_python, self.holds_gil = reader.runs_python or is_numpy_fn(function), False
        self._as_traced: Snapshot | None = None
        if not is_numpy_fn(function):
            # A graph keeps the values that it was traced with, and workers trace it later.
            with contextlib.suppress(Exception):
                self._as_traced = Snapshot(function)
            self._trace()

    def _trace(self) -> None:
        if len(self):
            with contextlib.suppress(RowError, ExampleError, DataError):
                processed(self.decoder, self.read(np.array([0])))

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_function": self._as_traced or self._function, "_as_traced": None}
        return {name: value for name, value in state.items() if name != "decoder"}

    @functools.cached_property
    def decoder(self) -> Processor:
        settings = ProcessOptions(_ROLE, Preprocess(self._function, seeded=False))
        return _Checked(self._reader.processor(settings))

    def fused(self, settings: ProcessOptions) -> None:
        return None

    @property
    def identity(self) -> dict[str, Any]:
        return {"dataset": {"mapped": self._reader.identity}}
