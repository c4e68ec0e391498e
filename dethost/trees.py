"""Nested examples and batches, without the tree utilities of TensorFlow or JAX.

Mappings, tuples and lists of mappings are branches, and `None` is a branch without leaves.
Any other list is a leaf, since a list of token ids is one feature.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

Tree: TypeAlias = Any
Path: TypeAlias = tuple[Any, ...]


def children(tree: Tree) -> list[tuple[Any, Tree]] | None:
    """Returns the keys and subtrees of a branch, or None for a leaf."""
    if isinstance(tree, Mapping):
        return list(tree.items())
    if isinstance(tree, tuple):
        return list(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    if isinstance(tree, list) and tree and isinstance(tree[0], Mapping):
        return list(enumerate(tree))
    return [] if tree is None else None


def flatten(tree: Tree, path: Path = ()) -> list[tuple[Path, Any]]:
    """Lists the leaves with their paths.

    >>> flatten({"a": (1, None), "b": [2, 3]})
    [(('a', 0), 1), (('b',), [2, 3])]
    """
    branches = children(tree)
    if branches is None:
        return [(path, tree)]
    return [leaf for key, child in branches for leaf in flatten(child, (*path, key))]


def leaves(tree: Tree) -> list[Any]:
    return [leaf for _, leaf in flatten(tree)]


def rebuild(branch: Tree, values: list[Tree]) -> Tree:
    """Makes a branch of the same kind and keys from other subtrees."""
    if isinstance(branch, Mapping):
        return dict(zip(branch, values, strict=True))
    if hasattr(branch, "_fields"):
        return type(branch)(*values)
    return None if branch is None else tuple(values)


def map_leaves(function: Callable[[Any], Any], tree: Tree) -> Tree:
    branches = children(tree)
    if branches is None:
        return function(tree)
    return rebuild(tree, [map_leaves(function, child) for _, child in branches])


def unflatten(structure: Tree, values: Iterable[Any]) -> Tree:
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), structure)


def structure_of(tree: Tree) -> Tree:
    """Returns the tree with 0 for each leaf, so that it keeps no data alive."""
    return map_leaves(lambda _: 0, tree)


def name_of(path: Path) -> str:
    return "/".join(map(str, path)) or "example"
