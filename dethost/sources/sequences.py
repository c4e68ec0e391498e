"""Anything with `len()` and `[i]`."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from dethost.batching.copying import copying_caller
from dethost.errors import ArgumentTypeError
from dethost.formats.base import Facts
from dethost.sources.examples import ExampleReader, integer_digest, sample_digest, sampled_indices
from dethost.sources.source import BuiltInSource, as_name
from dethost.storage.store import base_name
from dethost.util.pickling import ByPath
from dethost.util.trees import Tree


class SequenceSource(BuiltInSource):
    """Examples from a list, a Hugging Face or PyTorch dataset, a Grain source, or the like.

    >>> SequenceSource([{"text": "a"}, {"text": "b"}], name="letters")[1]
    {'text': 'b'}

    Args:
        sequence: Anything with `len()` and `[i]`. It must give the same example for `i` every
            time, also when several threads ask at once.
        name: What a state calls this dataset, so that it is not restored onto another.
    """

    def __init__(self, sequence: Any, *, name: str | None = None) -> None:
        is_columns = isinstance(sequence, Mapping) and sequence and 0 not in sequence
        is_sequence = hasattr(sequence, "__len__") and hasattr(sequence, "__getitem__")
        if is_columns or not is_sequence or isinstance(sequence, str | bytes):
            raise ArgumentTypeError(
                f"SequenceSource needs examples with len() and [i], not {sequence!r:.80}. Make a "
                "list of a generator, and use ArraySource for a dict of arrays."
            )
        super().__init__(_SequenceReader(sequence, as_name(name, "sequence")))


class _SequenceReader(ExampleReader):
    def __init__(self, sequence: Any, name: str) -> None:
        super().__init__(sequence, "sequence", name)
        self.facts = Facts(runs_python=True, holds_gil=self.reads_many and self._is_plain_table)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_sequence": ByPath(self._sequence), "_caller": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _sequence=state["_sequence"].value)
        self._caller = copying_caller(self._sequence)

    @property
    def _is_hugging_face(self) -> bool:
        kind = type(self._sequence)
        return (kind.__module__, kind.__name__) == ("datasets.arrow_dataset", "Dataset")

    @property
    def _is_plain_table(self) -> bool:
        # Images and sound, which decode outside the GIL, are structs.
        return self._is_hugging_face and "struct" not in str(self._sequence.data.schema.types)

    @property
    def reads_many(self) -> bool:
        # With a format or transform, or in another class, an example may depend on its neighbours.
        return self._is_hugging_face and self._sequence.format["type"] is None

    @property
    def identity(self) -> dict[str, Any]:
        return {"dataset": self._name}

    @functools.cached_property
    def fingerprint(self) -> dict[str, Any]:
        sample = self._sample()
        return {} if sample is None else {"sampled rows": sample_digest(sample)}

    @functools.cached_property
    def undecoded_digest(self) -> str | None:
        sample = self._undecoded_sample()
        return sample_digest(sample) if sample else None

    @functools.cached_property
    def exact_digest(self) -> str | None:
        return integer_digest(self._sample() or self._undecoded_sample())

    def _sample(self) -> list[Tree] | None:
        rows = self._sequence
        if self._is_plain_table:
            rows = rows if self.reads_many else rows.with_format(None)
        elif type(rows) not in (list, tuple, range, np.ndarray):
            return None  # Any other sequence may be slow to ask, or count what it is asked for.
        return [rows[index] for index in sampled_indices(len(rows))]

    def _undecoded_sample(self) -> list[Tree]:
        if not self._is_hugging_face or self._is_plain_table:
            return []
        table = self._sequence.with_format("arrow")
        return [_without_folders(table[index].to_pylist()) for index in sampled_indices(len(table))]


def _without_folders(value: Any) -> Any:
    """Hugging Face stores an image or a sound as its bytes or its path, which a move changes."""
    if isinstance(value, list):
        return list(map(_without_folders, value))
    if not isinstance(value, dict):
        return value
    if value.keys() == {"bytes", "path"}:
        return value["bytes"] or base_name(value["path"] or "")
    return {name: _without_folders(item) for name, item in value.items()}
