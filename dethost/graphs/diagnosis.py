"""Telling a damaged record from a valid one on which something else has failed."""

import functools
import types
from typing import Any

from dethost.batching.failures import RowError
from dethost.graphs import parsing
from dethost.graphs.decoders import RecordDecoder, TfdsSpec, WithAbsent, chosen_features, keys_in
from dethost.graphs.runtime import on_cpu, trace_function
from dethost.graphs.tracing import error_summary, graph_error_types
from dethost.util import trees
from dethost.util.lazy import tf


class Diagnosis:
    """Judges single records by the features that a source reads, with TFDS's stock decoders."""

    def __init__(self, spec: TfdsSpec) -> None:
        self._spec = spec

    @functools.cached_property
    def _features(self) -> Any:
        return chosen_features(self._spec.info, self._spec.decoders)[0]

    @functools.cached_property
    def optional(self) -> list[str]:
        """The features that a valid record can lack, and for which TFDS has no default."""
        return list(parsing.stand_ins(self._features))

    @functools.cached_property
    def _known_keys(self) -> set[str]:
        return parsing.keys_of(self._spec.info.features.get_serialized_info())

    @functools.cached_property
    def _decode(self) -> Any:
        info = types.SimpleNamespace(features=self._features)
        decoder = RecordDecoder(info, WithAbsent(), as_supervised=False)

        def decode(record: Any) -> Any:
            return decoder.example(decoder.fields(record))

        return trace_function(decode, tf.TensorSpec([], tf.string))

    def blame(self, row: int, record: bytes, error: Exception) -> None:
        """Raises a `RowError`, if the record explains why a graph failed on it with `error`."""
        if self.is_damaged(record):
            problem = f"its record cannot be decoded: {error_summary(error)}"
            raise RowError(row, problem, is_damage=True) from error
        absent = [] if isinstance(self._spec.decoders, WithAbsent) else self.absent(record)
        if absent:
            raise RowError(
                row,
                f"the optional features {absent} hold None, which no tensor can. Make "
                "preprocess_fn a dethost.numpy_fn, which gets None and can replace it, or leave "
                "them out with decoders=tfds.decode.PartialDecoding({...}).",
            ) from error

    def is_damaged(self, record: bytes) -> bool:
        """Whether the record cannot be decoded, or is of another dataset."""
        try:
            with on_cpu():
                _exhaust(self._decode(tf.constant(record)))
        except graph_error_types():
            return True
        return self.foreign(record) is not None

    def absent(self, record: bytes) -> list[str]:
        """Returns the optional features that a valid record lacks."""
        if not self.optional:
            return []
        held = keys_in(record) or []
        return [key for key in self.optional if key not in held]

    def foreign(self, record: bytes) -> str | None:
        """Says why, if what a record lacks is no None: it is garbled, or of another dataset."""
        absent = self.absent(record)
        if not absent:
            return None
        held = keys_in(record)
        if held is None:  # Protobuf is stricter than TensorFlow's parser.
            return "its record cannot be parsed."
        unknown = [key for key in held if key not in self._known_keys]
        if unknown:
            return f"its record lacks the features {absent}, and has the unknown ones {unknown}."
        return None


def _exhaust(tree: Any) -> None:
    """A `Dataset` feature is decoded only when it is read."""
    for leaf in trees.leaves(tree):
        if isinstance(leaf, tf.data.Dataset):
            for element in leaf:
                _exhaust(element)
