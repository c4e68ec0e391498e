"""The rules of padding: target shapes, fill values and the place of the mask."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dethost.errors import ArgumentError, ArgumentTypeError
from dethost.util import arguments, trees
from dethost.util.trees import Path, Tree

Shape: TypeAlias = tuple[int | None, ...]


@dataclasses.dataclass(frozen=True)
class Padding:
    """How variable-length features are brought to one shape, and how filler is made.

    >>> padding = Padding(shapes={"tokens": [128]}, values={"tokens": -1})

    Attributes:
        shapes: The shape of each feature after padding, in the structure of one preprocessed
            example. A dict names only the features that need it. A feature that is longer is
            an error, and is never cut. In `create_dataset`, a `None` pads to the longest of the
            host's batch.
        values: What padding and filler hold, in the same structure, or one value for all
            features. By default, zeros and empty strings.
        mask_key: The mask's key in a dict. `None` adds no mask.
        filler: `"zeros"` fills rows with `values`. `"repeat"` copies the first example of the
            whole source, for models that cannot take an empty row.
        side: `"right"` pads each axis at its end, and `"left"` at its start, as generating from
            prompts needs.
    """

    shapes: Any = None
    values: Any = None
    mask_key: str | None = "mask"
    filler: str = "zeros"
    side: str = "right"

    def __post_init__(self) -> None:
        filler = arguments.choice("filler", self.filler, ("zeros", "repeat"))
        object.__setattr__(self, "filler", filler)
        object.__setattr__(self, "side", arguments.choice("side", self.side, ("right", "left")))
        if not isinstance(self.mask_key, str | None):
            raise ArgumentTypeError(f"mask_key must be a string or None, not {self.mask_key!r}.")


def with_shapes(padding: Padding, shapes: Any) -> Padding:
    """Returns the padding with a bucket's shapes, which override its own feature by feature."""

    def merged(general: Any, special: Any) -> Any:
        if isinstance(general, Mapping) and isinstance(special, Mapping):
            return {**general, **{key: merged(general.get(key), special[key]) for key in special}}
        return general if special is None else special

    return dataclasses.replace(padding, shapes=merged(padding.shapes, shapes))


def as_padding(padding: Any) -> Padding:
    """Checks the argument `padding`, and returns the default rules for None."""
    if not isinstance(padding, Padding | None):
        raise ArgumentTypeError(f"padding must be a dethost.Padding or None, not {padding!r:.80}.")
    return padding or Padding()


class PadRule(NamedTuple):
    """How to pad one feature.

    Attributes:
        name: The feature's name in messages.
        shape: Its entry of `Padding.shapes`, or None if it has none.
        value: Its entry of `Padding.values`, or None if it has none.
        value_is_shared: Whether `value` was given for several features at once. Then a string for
            numbers, or a number for strings, is no error: the feature gets the default.
        is_left: Whether the padding comes before the values.
    """

    name: str
    shape: Shape | None
    value: Any
    value_is_shared: bool
    is_left: bool = False

    def target(self, shape: Shape | None) -> Shape | None:
        """Returns the shape after padding, given what is known of the shape before it."""
        if self.shape is None:
            return shape
        if shape is None:
            return self.shape
        if len(shape) != len(self.shape):
            raise ArgumentError(
                f"Padding.shapes gives {self.name!r} the shape {list(self.shape)}, but the "
                f"feature has the shape {list(shape)}. Give one length for each of its axes."
            )
        axes = zip(shape, self.shape, strict=True)
        return tuple(length if padded is None else padded for length, padded in axes)

    def refuse_too_long(self, shape: Shape | None) -> None:
        """Refuses padding that no example could fit, given the shape that all of them have."""
        if shape is None or self.shape is None:
            return
        for length, padded in zip(shape, self.target(shape) or (), strict=True):
            if length is not None and padded is not None and length > padded:
                raise ArgumentError(
                    f"The feature {self.name!r} has the shape {list(shape)}, which does not fit "
                    f"Padding.shapes={list(self.shape)}. Raise that, or cut the feature in "
                    "preprocess_fn."
                )

    def fill(self, dtype: np.dtype[Any]) -> np.ndarray:
        """Returns the fill value as a scalar array. Strings have the dtype `object`."""
        is_text = dtype.kind == "O"
        value = np.asarray(self.value).item() if np.ndim(self.value) == 0 else self.value
        is_right_kind = isinstance(value, str | bytes) == is_text
        if value is None or (self.value_is_shared and not is_right_kind):
            return np.array(b"", object) if is_text else np.zeros((), dtype)
        if is_right_kind and np.ndim(value) == 0:
            with np.errstate(all="ignore"):
                fill = np.asarray(value, object if is_text else None).astype(dtype)
            # A float may be rounded, but an integer or a bool must be exact.
            if dtype.kind not in "biu" or fill.item() == value:
                return fill
        raise ArgumentError(
            f"Padding.values gives {self.name!r} the value {self.value!r}, which a feature of "
            f"{'strings' if is_text else dtype} cannot hold. Give it one scalar of that type."
        )


def rules_for(padding: Padding, structure: Tree) -> list[PadRule]:
    """Returns a rule for each leaf of an example."""
    shapes = _match("shapes", padding.shapes, structure, ())
    values = _match("values", padding.values, structure, ())
    is_left = padding.side == "left"
    rules = []
    for shape, value in zip(shapes, values, strict=True):
        name = trees.name_of(shape.path)
        padded = _as_shape(name, shape.given)
        rules.append(PadRule(name, padded, value.given, value.is_shared, is_left))
    return rules


class _Match(NamedTuple):
    """What a field of `Padding` gives a leaf. It is shared if it was given for a whole subtree."""

    path: Path
    given: Any
    is_shared: bool


def _match(field: str, given: Any, node: Tree, path: Path) -> Iterator[_Match]:
    """Walks `given`, which is part of a field of `Padding`, along the same part of an example."""
    branches = trees.children(node)
    if branches is None:
        yield _Match(path, given, is_shared=False)
        return
    keys = [key for key, _ in branches]
    if isinstance(given, Mapping) and set(given) <= set(keys):
        entries = [given.get(key) for key in keys]
    elif _is_sequence(given) and _is_sequence(node) and len(given) == len(keys):
        entries = list(given)
    elif given is None or node is None or (field == "values" and _is_scalar(given)):
        for leaf_path, _ in trees.flatten(node, path):
            yield _Match(leaf_path, given, is_shared=True)
        return
    else:
        raise ArgumentError(
            f"Padding.{field} has {given!r} where the {trees.name_of(path)!r} has the features "
            f"{keys}. It must follow the structure of an example after preprocess_fn."
        )
    for entry, (key, child) in zip(entries, branches, strict=True):
        yield from _match(field, entry, child, (*path, key))


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list)


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, Mapping | tuple | list)


def _as_shape(name: str, given: Any) -> Shape | None:
    """Takes a sequence, a `TensorShape` or a single length. As in tf.data, -1 means None."""
    if given is None:
        return None
    dims = given.as_list() if hasattr(given, "as_list") else given
    if not np.ndim(dims):
        dims = [dims]
    argument = f"Padding.shapes of {name!r}"
    shape = tuple(
        None if dim is None or dim == -1 else arguments.integer(argument, dim) for dim in dims
    )
    size = math.prod(filter(None, shape))
    arguments.integer(f"The padded size of {name!r}", size, most=arguments.MAX_PADDED_SIZE)
    return shape


def add_mask(batch: Tree, mask: Any, mask_key: str | None) -> Tree:
    """Puts the mask where consumers of this kind of batch look for it.

    >>> add_mask({"x": 1}, True, "mask")
    {'x': 1, 'mask': True}
    >>> add_mask((1, 2), True, "mask")
    (1, 2, True)
    >>> add_mask(1, True, "mask")
    {'example': 1, 'mask': True}
    """
    if mask_key is None:
        return batch
    if type(batch) is tuple and len(batch) != 2:
        batch = {"example": batch}
    return with_feature(batch, "Padding.mask_key", mask_key, mask)


def with_feature(example: Tree, option: str, key: str, value: Any) -> Tree:
    """Adds a last leaf to an example or a batch. `option` is the argument that asked for it."""
    if type(example) is tuple:
        return (*example, value)
    features = example if isinstance(example, trees.MAPPINGS) else {"example": example}
    if key in features:
        raise ArgumentError(
            f"The examples already have a feature {key!r}, which {option}={key!r} would replace. "
            f"Choose another {option}."
        )
    return {**features, key: value}
