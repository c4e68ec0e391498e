"""The Loader's `host_keys`: features that a batch holds as objects, whatever they are."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dethost.batching.processors import Processed, Processor, examples_of
from dethost.batching.raw import RawBatch
from dethost.errors import ArgumentError, ArgumentTypeError
from dethost.util import trees
from dethost.util.trees import Tree
from dethost.util.vectors import UInt64s


def as_host_keys(given: Any) -> tuple[str, ...]:
    """Checks the argument `host_keys`. It may be a single name."""
    keys = [given] if isinstance(given, str) else given
    if not isinstance(keys, Sequence | set | frozenset) or not all(
        isinstance(x, str) for x in keys
    ):
        raise ArgumentTypeError(
            f"host_keys must be a list of features' names, such as ['answer'], not {given!r:.80}."
        )
    return tuple(sorted(set(keys)))


def boxed(value: Any) -> np.ndarray:
    """Returns an array without axes that holds the value. It is one leaf, and stacks as one."""
    box = np.empty((), object)
    box[()] = value
    return box


class HostFeatureProcessor(Processor[RawBatch]):
    """Boxes some features of another processor's results. One that is absent is None.

    Attributes:
        met: The keys that some example has had.
    """

    def __init__(self, processor: Processor[Any], keys: Sequence[str]) -> None:
        self._processor = processor
        self._keys = keys
        self.met: set[str] = set()

    def run(self, raw: RawBatch, keys: UInt64s) -> Processed:
        return list(map(self._with_boxes, examples_of(self._processor.run(raw, keys))))

    def _with_boxes(self, example: Tree) -> Tree:
        if not isinstance(example, trees.MAPPINGS):
            raise ArgumentError(
                f"host_keys names features of a dict, but an example is {example!r:.80}. Return a "
                "dict from preprocess_fn."
            )
        self.met.update(key for key in self._keys if key in example)
        return {**example, **{key: boxed(example.get(key)) for key in self._keys}}
