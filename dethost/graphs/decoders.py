"""Decoders: from what a stream holds to one example, a whole batch at a time where possible."""

import abc
import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from dethost.batching.columns import Column, Ragged
from dethost.batching.failures import RowError
from dethost.errors import ArgumentError, ArgumentTypeError
from dethost.graphs import parsing
from dethost.graphs.runtime import on_cpu
from dethost.graphs.tracing import error_summary, graph_error_types
from dethost.util import trees
from dethost.util.lazy import require, tf, tfds
from dethost.util.trees import Tree

_OP_NAMES = re.compile(r"{{.*?}} *| *\[Op:.*")


class Decoder(abc.ABC):
    """Turns elements into fields, and one element's fields into an example.

    An element is what a stream holds for one example, such as a serialized record. Its fields are
    a flat list of tensors. Getting them, as by parsing, can be done for a whole batch at once, and
    `example`, which decodes images and the like, runs for each row. All methods build ops.

    Attributes:
        specs: The type of each field of one element.
        batchable: Whether elements can be stacked before they are decoded.
    """

    specs: list[Any]
    batchable: bool

    @abc.abstractmethod
    def columns(self, elements: Any) -> list[Column]:
        """Returns a column for each field, from elements that are stacked on a first axis."""

    @abc.abstractmethod
    def fields(self, element: Any) -> list[Any]:
        """Returns the fields of one element."""

    @abc.abstractmethod
    def example(self, fields: Sequence[Any]) -> Tree:
        """Returns the example that one element's fields stand for."""


def is_fixed(spec: Any) -> bool:
    """Whether `spec` is that of a dense tensor whose shape is known before it is computed."""
    return isinstance(spec, tf.TensorSpec) and bool(spec.shape.is_fully_defined())


def static_shape(spec: Any) -> tuple[int | None, ...] | None:
    """Returns the shape with None for each open axis, or None if even the rank is unknown."""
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


@dataclasses.dataclass(frozen=True)
class WithAbsent:
    """Passed as `decoders`, it makes a `Maybe` of each feature that a valid record can lack.

    Attributes:
        decoders: TFDS's decoders.
        decodes: Whether to decode at all. If not, features come as they are stored.
    """

    decoders: Any = None
    decodes: bool = True


class Maybe(NamedTuple):
    """A feature whose `value` is only a stand-in, unless it `is_present`."""

    value: Any
    is_present: Any


def map_maybes(function: Callable[[Maybe], Any], tree: Tree) -> Tree:
    """Replaces each `Maybe` in a tree by what `function` returns for it."""
    if isinstance(tree, Maybe):
        return function(tree)
    if not isinstance(tree, dict | tuple):
        return tree
    children = [map_maybes(function, child) for _, child in trees.children(tree) or ()]
    return trees.rebuild(tree, children)


def chosen_features(info: Any, decoders: Any) -> tuple[Any, Any]:
    """Returns the features that `decoders` leaves in, and the decoders for them."""
    if isinstance(decoders, WithAbsent):
        decoders = decoders.decoders
    if isinstance(decoders, tfds.decode.PartialDecoding):
        return decoders.extract_features(info.features), decoders.decoders
    return info.features, decoders


@dataclasses.dataclass(frozen=True)
class TfdsSpec:
    """Says that raw rows are TFDS's serialized records, and how to decode them.

    Attributes:
        info: Has the dataset's `name`, `features` and `supervised_keys`.
        decoders: TFDS's decoders, or a `WithAbsent`.
        as_supervised: Whether examples are TFDS's `(input, target)` pairs.
    """

    info: Any
    decoders: Any
    as_supervised: bool


class ParsingDecoder(Decoder):
    """For serialized `tf.train.Example`s."""

    batchable = True

    def fields(self, element: Any) -> list[Any]:
        columns = self.columns(element[tf.newaxis])
        return list(map(_only_row, columns, self.specs))


def _only_row(column: Column, spec: Any) -> Any:
    if not isinstance(column, Ragged):
        return column[0]
    return tf.ensure_shape(tf.reshape(column.values, column.shapes[0]), spec.shape)


class RecordDecoder(ParsingDecoder):
    """For TFDS's serialized examples. It gives what `builder.as_dataset` does.

    It also reads nested sequences of fixed length and empty tensors, which TFDS only writes.
    Under `WithAbsent`, the fields end with a flag for each feature that can be absent.
    """

    def __init__(self, info: Any, decoders: Any, as_supervised: bool) -> None:
        self._features, self._decoders = chosen_features(info, decoders)
        self._decodes = not isinstance(decoders, WithAbsent) or decoders.decodes
        self._supervised_keys = info.supervised_keys if as_supervised else None
        if as_supervised and not self._supervised_keys:
            raise ArgumentError(
                f"as_supervised=True, but the dataset {info.name!r} has no supervised keys. "
                "Make the pair in preprocess_fn."
            )
        self._serialized_info = self._features.get_serialized_info()
        self._fields = parsing.fields_of(self._serialized_info)
        self._stand_ins: dict[str, bytes] = {}
        if isinstance(decoders, WithAbsent):
            self._stand_ins = parsing.stand_ins(self._features)
        for key, stand_in in self._stand_ins.items():
            self._fields[key] = self._fields[key]._replace(default=stand_in)
        self.specs = [tf.TensorSpec(field.shape, field.dtype) for field in self._fields.values()]
        self.specs += [tf.TensorSpec([], tf.bool) for _ in self._stand_ins]

    def columns(self, elements: Any) -> list[Column]:
        return parsing.parse(elements, self._fields) + parsing.presence(elements, self._stand_ins)

    def example(self, fields: Sequence[Any]) -> Tree:
        count = len(self._fields)
        by_key = dict(zip(self._fields, fields[:count], strict=True))
        example = parsing.assemble(self._serialized_info, by_key)
        if self._decodes:
            example = self._features.decode_example(example, decoders=self._decoders)
        if any(map(parsing.is_rectangular_nest, trees.leaves(self._serialized_info))):
            example = tf.nest.map_structure(parsing.dense_if_uniform, example)
        if self._stand_ins:
            is_present = dict(zip(self._stand_ins, fields[count:], strict=True))
            example = _wrap_in_maybes(example, is_present, ())
        if self._supervised_keys is None:
            return example
        return tf.nest.map_structure(example.__getitem__, self._supervised_keys)


def _wrap_in_maybes(tree: Tree, is_present: dict[str, Any], path: trees.Path) -> Tree:
    key = parsing.key_of(path)
    if key in is_present:
        return Maybe(tree, is_present[key])
    if not isinstance(tree, dict):
        return tree
    return {name: _wrap_in_maybes(child, is_present, (*path, name)) for name, child in tree.items()}


@dataclasses.dataclass(frozen=True)
class FeatureSpec:
    """Says that raw rows are serialized `tf.train.Example`s, and which features to parse.

    Attributes:
        keys: For each feature of an example, its key in the record.
        fields: What to parse, by those keys.
    """

    keys: dict[str, str]
    fields: dict[str, parsing.Field]

    @classmethod
    def of(cls, features: Any) -> "FeatureSpec":
        """Checks and reads a dict of features, as `tf.io.parse_example` takes it."""
        require("tensorflow", "Parsing records by features=", "Without that, they come as bytes.")
        if not isinstance(features, Mapping) or not features:
            raise ArgumentTypeError(
                "features must be a dict such as {'text': tf.io.FixedLenFeature([], tf.string)}, "
                f"not {features!r:.80}."
            )
        keys = {name: getattr(spec, "value_key", None) or name for name, spec in features.items()}
        if len(set(keys.values())) < len(keys):
            raise ArgumentError(f"features reads one key twice: {keys}. Copy it in preprocess_fn.")
        fields = {keys[name]: _field_for(name, spec) for name, spec in features.items()}
        try:
            with on_cpu():
                tf.io.parse_example(tf.constant([], tf.string), features)
        except (ValueError, TypeError, tf.errors.OpError) as error:
            raise ArgumentError(f"TensorFlow refuses features: {error_summary(error)}") from error
        return cls(keys, fields)

    def blame(self, row: int, record: bytes) -> None:
        """Raises a `RowError`, if the record cannot be parsed."""
        try:
            with on_cpu():
                parsing.parse(tf.constant([record]), self.fields)
        except graph_error_types() as error:
            keys = keys_in(record)
            found = "It is no tf.train.Example." if keys is None else f"It has the keys {keys}."
            cause = _OP_NAMES.sub("", error_summary(error))
            raise RowError(row, f"its record does not fit features: {cause} {found}") from error


def keys_in(record: bytes) -> list[str] | None:
    """Returns a record's keys in order, or None if it is no `tf.train.Example`."""
    try:
        return sorted(tf.train.Example.FromString(record).features.feature)
    except Exception:  # Protobuf's DecodeError.
        return None


def _field_for(name: str, spec: Any) -> parsing.Field:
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


class FeatureDecoder(ParsingDecoder):
    """For serialized examples whose features the user has listed."""

    def __init__(self, spec: FeatureSpec) -> None:
        self._spec = spec
        self.specs = [tf.TensorSpec(field.shape, field.dtype) for field in spec.fields.values()]

    def columns(self, elements: Any) -> list[Column]:
        return parsing.parse(elements, self._spec.fields)

    def example(self, fields: Sequence[Any]) -> Tree:
        return dict(zip(self._spec.keys, fields, strict=True))
