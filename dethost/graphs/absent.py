"""Decoding records to NumPy values, with None for the optional features that a record lacks."""

import dataclasses
import functools
from typing import Any

from dethost.batching.columns import RowError, Stacked
from dethost.batching.stored import Arrays
from dethost.graphs.decoders import Maybe, RecordForm, WithAbsent, map_maybes
from dethost.graphs.diagnosis import Diagnosis
from dethost.graphs.traced import GraphProcessor
from dethost.graphs.tracing import Settings
from dethost.util.trees import Tree
from dethost.util.vectors import Words


class AbsentAsNone:
    """Decodes records. It looks for absent features, which costs time, once one has failed."""

    known = None

    def __init__(self, form: RecordForm) -> None:
        self._form, self._settings = form, Settings("decoding")
        self._strict = GraphProcessor(form, self._settings)
        self._diagnosis = Diagnosis(form)
        self._has_failed = False

    @functools.cached_property
    def _lenient(self) -> GraphProcessor:
        form = dataclasses.replace(self._form, decoders=WithAbsent(self._form.decoders))
        return GraphProcessor(form, self._settings)

    def run(self, arrays: Arrays, keys: Words) -> Stacked | list[Tree]:
        if not self._has_failed:
            try:
                return self._strict.run(arrays, keys)
            except RowError:
                if not self._diagnosis.optional:
                    raise
                self._has_failed = True
        decoded = self._lenient.run(arrays, keys)
        examples = decoded.examples() if isinstance(decoded, Stacked) else decoded
        return [
            map_maybes(functools.partial(self._value, row, record), example)
            for row, (record, example) in enumerate(zip(arrays[0], examples, strict=True))
        ]

    def _value(self, row: int, record: bytes, feature: Maybe) -> Any:
        if feature.is_present:
            return feature.value
        if problem := self._diagnosis.foreign(record):
            raise RowError(row, problem, is_damage=True)
        return None
