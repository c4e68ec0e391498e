"""The batches of anyone's pipeline, in a form that can be compared."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

from dethost import trees
from dethost.errors import ArgumentError
from dethost.transform.columns import as_array
from dethost.trees import Tree

MakeBatches: TypeAlias = Callable[[int, int], Iterable[Any]]
Leaves: TypeAlias = dict[str, np.ndarray]

PAD_CURE = (
    "Fill every host up to one count and mask the filler, as remainder_options='pad' and the "
    "Loader do."
)


def leaves_of(batch: Tree) -> Leaves:
    """Copies a batch, since a pipeline may use its buffers again."""

    def convert(leaf: Any) -> np.ndarray:
        try:
            return as_array(leaf.to_list() if hasattr(leaf, "nested_row_splits") else leaf).copy()
        except ValueError:  # Rows of unequal length.
            rows = leaf.to_list() if hasattr(leaf, "to_list") else leaf
            return np.array([repr(np.asarray(row, object).tolist()) for row in rows], object)

    flat = sorted(trees.flatten(batch), key=lambda pair: trees.name_of(pair[0]))
    return {trees.name_of(path): convert(leaf) for path, leaf in flat}


def content(leaf: np.ndarray) -> bytes:
    return repr(leaf.tolist()).encode() if leaf.dtype == object else leaf.tobytes()


def finite(batches: Any) -> Any:
    cardinality = getattr(batches, "cardinality", None)
    plan = getattr(batches, "plan", None)
    if (cardinality and cardinality() == -1) or (plan and plan.num_steps is None):
        raise ArgumentError("make_batches returned an endless pipeline. Set num_epochs.")
    return batches
