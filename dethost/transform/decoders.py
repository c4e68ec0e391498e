"""Decoders: from what a stream holds to one example, a whole batch at a time where possible."""

import abc
import math
from collections.abc import Mapping, Sequence
from typing import Any

from dethost import trees
from dethost.errors import ArgumentError
from dethost.lazy import tf, tfds
from dethost.transform.columns import Column, Uneven
from dethost.trees import Tree


class Decoder(abc.ABC):
    """Turns elements into fields, and one element's fields into an example.

    Attributes:
        specs: The type of each field of one element.
        batchable: Whether elements can be stacked before they are decoded.
    """

    specs: list[Any]
    batchable: bool

    @abc.abstractmethod
    def columns(self, elements: Any) -> list[Column]:
        """Returns the fields of stacked elements."""

    @abc.abstractmethod
    def fields(self, element: Any) -> list[Any]:
        """Returns the fields of one element."""

    @abc.abstractmethod
    def example(self, fields: Sequence[Any]) -> Tree: ...


def is_fixed(spec: Any) -> bool:
    """Whether `spec` is that of a dense tensor whose shape is known before it is computed."""
    return isinstance(spec, tf.TensorSpec) and bool(spec.shape.is_fully_defined())


def static_shape(spec: Any) -> tuple[int | None, ...] | None:
    return None if spec.shape.rank is None else tuple(spec.shape.as_list())


class TreeDecoder(Decoder):
    """For elements that are examples already."""

    def __init__(self, element_spec: Tree) -> None:
        self._structure = trees.map_leaves(_none_if_absent, element_spec)
        self.specs = trees.leaves(self._structure)
        self.batchable = all(map(is_fixed, self.specs))

    def fields(self, element: Tree) -> list[Any]:
        by_path = dict(trees.flatten(element))
        return [by_path[path] for path, _ in trees.flatten(self._structure)]

    def columns(self, elements: Tree) -> list[Column]:
        return self.fields(elements)

    def example(self, fields: Sequence[Any]) -> Tree:
        return trees.unflatten(self._structure, fields)


def _none_if_absent(spec: Any) -> Any:
    return None if spec == tf.type_spec_from_value(None) else spec


class RecordDecoder(Decoder):
    """For TFDS's serialized examples. It gives what `builder.as_dataset` does."""

    batchable = True

    def __init__(self, info: Any, decoders: Any, as_supervised: bool) -> None:
        self._features = info.features
        self._decoders = decoders
        if isinstance(decoders, tfds.decode.PartialDecoding):
            self._features = decoders.extract_features(info.features)
            self._decoders = decoders.decoders
        self._supervised_keys = info.supervised_keys if as_supervised else None
        if as_supervised and not self._supervised_keys:
            raise ArgumentError(
                f"as_supervised=True, but the dataset {info.name!r} has no supervised keys. "
                "Make the pair in preprocess_fn."
            )
        self._stored = self._features.get_serialized_info()
        self._parse_specs: dict[str, Any] = {}
        self._shapes: dict[str, tuple[tuple[int | None, ...], Any]] = {}
        for path, stored in trees.flatten(self._stored):
            self._add_fields("/".join(path), stored)
        self.specs = [tf.TensorSpec(*field) for field in self._shapes.values()]

    def _add_fields(self, key: str, stored: Any) -> None:
        shape, dtype = tuple(stored.shape), stored.tf_dtype
        if stored.sequence_rank > 1 and shape.count(None) > 1:
            inner = shape[stored.sequence_rank :]
            self._add_field(f"{key}/ragged_flat_values", (None, *inner), dtype)
            for level in range(stored.sequence_rank - 1):
                self._add_field(f"{key}/ragged_row_lengths_{level}", (None,), tf.int64)
        else:
            self._add_field(key, shape, dtype)

    def _add_field(self, key: str, shape: tuple[int | None, ...], dtype: Any) -> None:
        spec = self._features.tf_example_spec[key]
        # Parsed as a batch, TFDS's own spec pads variable lengths to the longest, silently.
        if isinstance(spec, tf.io.FixedLenSequenceFeature):
            spec = tf.io.RaggedFeature(spec.dtype, row_splits_dtype=tf.int64)
        self._parse_specs[key] = spec
        self._shapes[key] = (shape, dtype)

    def columns(self, elements: Any) -> list[Column]:
        parsed = tf.io.parse_example(elements, self._parse_specs)
        return [_as_column(parsed[key], *field) for key, field in self._shapes.items()]

    def fields(self, element: Any) -> list[Any]:
        return [
            tf.ensure_shape(tf.reshape(column.values, column.shapes[0]), spec.shape)
            if isinstance(column, Uneven)
            else column[0]
            for column, spec in zip(self.columns(element[tf.newaxis]), self.specs, strict=True)
        ]

    def example(self, fields: Sequence[Any]) -> Tree:
        by_key = dict(zip(self._shapes, fields, strict=True))
        stored = [
            _gather("/".join(path), info, by_key) for path, info in trees.flatten(self._stored)
        ]
        stored = trees.unflatten(self._stored, stored)
        example = self._features.decode_example(stored, decoders=self._decoders)
        if self._supervised_keys is None:
            return example
        return tf.nest.map_structure(example.__getitem__, self._supervised_keys)


def _as_column(parsed: Any, shape: tuple[int | None, ...], dtype: Any) -> Column:
    if not isinstance(parsed, tf.RaggedTensor):
        return tf.cast(parsed, dtype)
    lengths = parsed.row_lengths() // max(1, math.prod(dim for dim in shape if dim is not None))
    dims = [lengths if dim is None else tf.zeros_like(lengths) + dim for dim in shape]
    return Uneven(tf.cast(parsed.values, dtype), tf.stack(dims, axis=1))


def _gather(key: str, stored: Any, fields: Mapping[str, Any]) -> Any:
    if key in fields:
        return fields[key]
    lengths = [fields[f"{key}/ragged_row_lengths_{n}"] for n in range(stored.sequence_rank - 1)]
    return tf.RaggedTensor.from_nested_row_lengths(fields[f"{key}/ragged_flat_values"], lengths)
