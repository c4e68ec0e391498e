"""Giving a `numpy_fn` None for the optional features that a record lacks."""

import dataclasses
import functools
from typing import Any

from dethost.arrays import Words
from dethost.transform.columns import RowError, Stacked
from dethost.transform.decoders import Maybe, WithAbsent, map_maybes
from dethost.transform.diagnosis import Diagnosis
from dethost.transform.forms import Raw, RecordForm
from dethost.transform.traced import GraphProcessor, Settings
from dethost.trees import Tree


class AbsentAsNone:
    """Decodes records. It looks for absent features, which costs time, once one has failed."""

    known = None

    def __init__(self, form: RecordForm, role: str) -> None:
        self._form, self._settings = form, Settings(role)
        self._strict = GraphProcessor(form, self._settings)
        self._diagnosis = Diagnosis(form)
        self._has_failed = False

    @functools.cached_property
    def _lenient(self) -> GraphProcessor:
        form = dataclasses.replace(self._form, decoders=WithAbsent(self._form.decoders))
        return GraphProcessor(form, self._settings)

    def run(self, raw: Raw, keys: Words) -> Stacked | list[Tree]:
        if not self._has_failed:
            try:
                return self._strict.run(raw, keys)
            except RowError:
                if not self._diagnosis.optional:
                    raise
                self._has_failed = True
        decoded = self._lenient.run(raw, keys)
        examples = decoded.examples() if isinstance(decoded, Stacked) else decoded
        return [
            map_maybes(functools.partial(self._value, row, record), example)
            for row, (record, example) in enumerate(zip(raw[0], examples, strict=True))
        ]

    def _value(self, row: int, record: bytes, feature: Maybe) -> Any:
        if feature.is_present:
            return feature.value
        if problem := self._diagnosis.foreign(record):
            raise RowError(row, problem, is_damage=True)
        return None
