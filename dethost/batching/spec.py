"""The shapes and dtypes of examples, and the one walk that learns them from examples."""

import abc
import dataclasses
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import numpy as np

from dethost.batching.padding import Shape
from dethost.util import trees
from dethost.util.trees import Path, Tree

S = TypeVar("S")


@dataclasses.dataclass(frozen=True)
class ArraySpec:
    """The shape and dtype of an array. None marks what is not known before the array is made."""

    shape: Shape | None
    dtype: np.dtype[Any]
    # The type of the first element, which says what an array of objects holds.
    holds: type = dataclasses.field(default=bytes, compare=False, repr=False)

    @classmethod
    def of(cls, array: np.ndarray) -> "ArraySpec":
        return cls(array.shape, array.dtype, type(next(array.flat, None)))

    @property
    def item_shape(self) -> tuple[int, ...]:
        """The shape less its first axis, where only that one varies."""
        return tuple(dim or 0 for dim in (self.shape or ())[1:])


@dataclasses.dataclass(frozen=True)
class ExampleSpec:
    """The structure of an example, and a spec for each of its leaves."""

    structure: Tree
    specs: list[ArraySpec]

    @property
    def names(self) -> list[str]:
        return [trees.name_of(path) for path, _ in trees.flatten(self.structure)]


class TypePolicy(abc.ABC, Generic[S]):
    """What counts as one feature of an example, and how a feature's type `S` follows from values.

    Batches, packed rows, prepared folders and arrays of objects each have a policy, since each can
    hold other things.
    """

    def children(self, path: Path, value: Any) -> list[tuple[Any, Any]] | None:
        """Returns the keys and values inside a value, or None if it is one feature."""
        return trees.children(value)

    @abc.abstractmethod
    def is_untyped(self, value: Any, *, is_first: bool) -> bool:
        """Whether a value, such as an empty list, leaves its feature's type to later examples."""

    @abc.abstractmethod
    def type_of(self, path: Path, value: Any) -> S:
        """Returns the type that one value asks for."""

    def widen(self, known: S, path: Path, value: Any) -> S:
        """Returns a feature's type after one more value. By default, the first one settles it."""
        return known

    def features(self, example: Tree, path: Path = ()) -> Iterator[tuple[Path, Any]]:
        """Yields the path and value of each feature."""
        children = self.children(path, example)
        if children is None:
            yield path, example
            return
        for key, child in children:
            yield from self.features(child, (*path, key))


class TypeInference(Generic[S]):
    """Learns the features from a first example, and their types from that and later ones.

    Attributes:
        first: The first example's values, by path.
        types: By path, the type of each feature that has had a typed value.
    """

    def __init__(self, policy: TypePolicy[S], example: Tree) -> None:
        self._policy = policy
        self.first = dict(policy.features(example))
        self.types = {
            path: policy.type_of(path, value)
            for path, value in self.first.items()
            if not policy.is_untyped(value, is_first=True)
        }

    @property
    def is_complete(self) -> bool:
        return len(self.types) == len(self.first)

    def add(self, example: Tree) -> None:
        """Learns from a later example. Features that it lacks or adds are passed over."""
        for path in self.first:
            try:
                value = _value_at(example, path)
            except KeyError:
                continue
            if self._policy.is_untyped(value, is_first=False):
                continue
            if path in self.types:
                self.types[path] = self._policy.widen(self.types[path], path, value)
            else:
                self.types[path] = self._policy.type_of(path, value)

    def complete(self, examples: Iterator[Tree]) -> None:
        """Takes examples until every feature has a type, or there are no more."""
        if self.is_complete:
            return
        for example in examples:
            self.add(example)
            if self.is_complete:
                return

    def result(self) -> dict[Path, S]:
        """Returns each feature's type. One that has none gets that of its first value."""
        return {
            path: self.types[path] if path in self.types else self._policy.type_of(path, value)
            for path, value in self.first.items()
        }


def _value_at(example: Tree, path: Path) -> Any:
    for key in path:
        example = dict(trees.children(example) or ())[key]
    return example
