"""One layout for the examples of several sources."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dethost.batching.columns import wider
from dethost.batching.layout import Layout, Leaf
from dethost.errors import ArgumentError
from dethost.util import trees
from dethost.util.trees import Tree

_TYPED = (np.ndarray, np.generic)
_CURE = "Make them alike with map, pack, preprocess_fn or Padding.shapes."


def merged(layouts: Mapping[str, Layout]) -> Layout:
    """Follows the first source, with the widest of each feature's dtypes. It names any misfit."""
    (first, layout), *others = layouts.items()
    leaves = {leaf.path: (first, leaf) for leaf in layout.leaves}
    for name, other in others:
        if leaves.keys() != {leaf.path for leaf in other.leaves}:
            own, theirs = ([leaf.rule.name for leaf in each.leaves] for each in (layout, other))
            raise ArgumentError(
                f"The source {first!r} has the features {own}, but {name!r} has {theirs}. {_CURE}"
            )
        for leaf in other.leaves:
            holder, known = leaves[leaf.path]
            if leaf.shape != known.shape or (dtype := wider(known.dtype, leaf.dtype)) is None:
                raise ArgumentError(
                    f"The feature {leaf.rule.name!r} is {_words(known)} in the source {holder!r}, "
                    f"but {_words(leaf)} in {name!r}. {_CURE}"
                )
            if dtype != known.dtype:
                leaves[leaf.path] = name, _as(known, dtype)
    return Layout(layout.structure, [leaf for _, leaf in leaves.values()])


def widened(layout: Layout, example: Tree) -> Layout:
    """Makes room for the dtypes of an example's arrays, where they are of the same kind."""
    dtypes = {path: x.dtype for path, x in trees.flatten(example) if isinstance(x, _TYPED)}
    leaves = []
    for leaf in layout.leaves:
        dtype = wider(leaf.dtype, dtypes.get(leaf.path, leaf.dtype))
        leaves.append(leaf if dtype is None else _as(leaf, dtype))
    return Layout(layout.structure, leaves)


def _as(leaf: Leaf, dtype: np.dtype[Any]) -> Leaf:
    return leaf if dtype == leaf.dtype else leaf._replace(dtype=dtype, fill=leaf.rule.fill(dtype))


def _words(leaf: Leaf) -> str:
    return f"{'text' if leaf.dtype == object else leaf.dtype}{list(leaf.shape)}"
