"""One layout for the examples of several sources."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dethost.batching.layout import Layout, Leaf
from dethost.errors import ArgumentError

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
            if leaf.shape != known.shape or (dtype := _common(known, leaf)) is None:
                raise ArgumentError(
                    f"The feature {leaf.rule.name!r} is {_words(known)} in the source {holder!r}, "
                    f"but {_words(leaf)} in {name!r}. {_CURE}"
                )
            if dtype != known.dtype:
                leaves[leaf.path] = name, known._replace(dtype=dtype, fill=known.rule.fill(dtype))
    return Layout(layout.structure, [leaf for _, leaf in leaves.values()])


def _common(one: Leaf, other: Leaf) -> np.dtype[Any] | None:
    """Integers go only with integers, and floats with floats, so that no value changes."""
    if one.dtype == other.dtype:
        return one.dtype
    for kinds in ("iu", "f"):
        if one.dtype.kind in kinds and other.dtype.kind in kinds:
            dtype = np.result_type(one.dtype, other.dtype)
            return dtype if dtype.kind in kinds else None
    return None


def _words(leaf: Leaf) -> str:
    return f"{'text' if leaf.dtype == object else leaf.dtype}{list(leaf.shape)}"
