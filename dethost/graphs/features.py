"""Parsing records by a user's `tf.io.parse_example` spec."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from dethost.batching.columns import Column, RowError
from dethost.errors import ArgumentError, ArgumentTypeError
from dethost.graphs import parsing
from dethost.graphs.decoders import ParsingDecoder
from dethost.graphs.runtime import on_cpu
from dethost.graphs.tracing import failures, gist
from dethost.util.lazy import tf
from dethost.util.trees import Tree


@dataclasses.dataclass(frozen=True)
class SpecForm:
    """One array of serialized examples.

    Attributes:
        keys: For each feature of an example, its key in the record.
    """

    keys: dict[str, str]
    fields: dict[str, parsing.Field]

    @classmethod
    def of(cls, features: Any) -> "SpecForm":
        if not isinstance(features, Mapping) or not features:
            raise ArgumentTypeError(
                "features must be a dict such as {'text': tf.io.FixedLenFeature([], tf.string)}, "
                f"not {features!r:.80}."
            )
        keys = {name: getattr(spec, "value_key", None) or name for name, spec in features.items()}
        if len(set(keys.values())) < len(keys):
            raise ArgumentError(f"features reads one key twice: {keys}. Copy it in preprocess_fn.")
        form = cls(keys, {keys[name]: _field(name, spec) for name, spec in features.items()})
        try:
            with on_cpu():
                tf.io.parse_example(tf.constant([], tf.string), features)
        except (ValueError, TypeError, tf.errors.OpError) as error:
            raise ArgumentError(f"TensorFlow refuses features: {gist(error)}") from error
        return form

    def blame(self, row: int, record: bytes) -> None:
        """Raises a `RowError`, if the record cannot be parsed."""
        try:
            with on_cpu():
                parsing.parse(tf.constant([record]), self.fields)
        except failures() as error:
            held = keys_in(record)
            has = "It is no tf.train.Example." if held is None else f"It has the keys {held}."
            cause = re.sub(r"{{.*?}} *| *\[Op:.*", "", gist(error))
            raise RowError(row, f"its record does not fit features: {cause} {has}") from error


def keys_in(record: bytes) -> list[str] | None:
    try:
        return sorted(tf.train.Example.FromString(record).features.feature)
    except Exception:  # Protobuf's DecodeError.
        return None


def _field(name: str, spec: Any) -> parsing.Field:
    if isinstance(spec, tf.io.FixedLenFeature):
        shape = tuple(tf.TensorShape(spec.shape).as_list())
        return parsing.Field(shape, tf.as_dtype(spec.dtype), spec.default_value)
    if isinstance(spec, tf.io.FixedLenSequenceFeature):
        shape = (None, *tf.TensorShape(spec.shape).as_list())
        return parsing.Field(shape, tf.as_dtype(spec.dtype))
    is_flat = isinstance(spec, tf.io.RaggedFeature) and not spec.partitions
    if is_flat or isinstance(spec, tf.io.VarLenFeature):
        return parsing.Field((None,), tf.as_dtype(spec.dtype))
    raise ArgumentTypeError(
        f"features[{name!r}] is {spec!r:.80}, but must be a FixedLenFeature, a VarLenFeature, a "
        "FixedLenSequenceFeature or a RaggedFeature without partitions. Read the keys of any other "
        "one by one, and put them together in preprocess_fn."
    )


class SpecDecoder(ParsingDecoder):
    def __init__(self, form: SpecForm) -> None:
        self._form = form
        self.specs = [tf.TensorSpec(field.shape, field.dtype) for field in form.fields.values()]

    def columns(self, elements: Any) -> list[Column]:
        return parsing.parse(elements, self._form.fields)

    def example(self, fields: Sequence[Any]) -> Tree:
        return dict(zip(self._form.keys, fields, strict=True))
