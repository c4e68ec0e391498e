"""Nested examples and batches, without the tree utilities of TensorFlow or JAX.

Mappings, tuples, lists of mappings and JAX's registered pytrees are branches, and `None` is a
branch without leaves. Any other list is a leaf, since a list of token ids is one feature.
"""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

Tree: TypeAlias = Any
# The keys that lead from a tree's root to a leaf.
Path: TypeAlias = tuple[Any, ...]

_LEAVES = (np.ndarray, np.generic, int, float, str, bytes)
_COMMON_LEAVES = frozenset([np.ndarray, int, float, bool, str, bytes, *np.sctypeDict.values()])
# For `isinstance`, which is slow on an abstract class, so `dict` comes first.
MAPPINGS = (dict, Mapping)


def children(tree: Tree) -> list[tuple[Any, Tree]] | None:
    """Returns the keys and subtrees of a branch, or None for a leaf."""
    if isinstance(tree, _LEAVES):
        return None
    if isinstance(tree, MAPPINGS):
        return list(tree.items())
    if isinstance(tree, tuple):
        keys = getattr(tree, "_fields", range(len(tree)))
        return list(zip(keys, tree, strict=True))
    if isinstance(tree, list):
        return list(enumerate(tree)) if tree and isinstance(tree[0], Mapping) else None
    if tree is None:
        return []
    branches, _ = _flatten_with_jax(tree)
    return branches


def _flatten_with_jax(node: Any) -> tuple[list[tuple[Any, Tree]] | None, Any]:
    """Returns the children and the treedef of a registered pytree node, and else two Nones."""
    # No class is registered before JAX is imported.
    flatten = getattr(sys.modules.get("jax.tree_util"), "tree_flatten_with_path", None)
    if flatten is None:
        return None, None
    pairs, treedef = flatten(node, lambda child: child is not node)
    branches = []
    for index, (path, child) in enumerate(pairs):
        if not path:  # JAX takes the node itself for a leaf.
            return None, None
        branches.append((getattr(path[0], "name", index), child))
    return branches, treedef


def registered_nodes(tree: Tree) -> list[Any]:
    """Lists the treedefs of a tree's registered pytree nodes: their classes and static fields."""
    branches = children(tree)
    if branches is None or tree is None:
        return []
    treedefs = []
    if not isinstance(tree, Mapping | tuple | list):
        _, treedef = _flatten_with_jax(tree)
        treedefs.append(treedef)
    for _, child in branches:
        treedefs += registered_nodes(child)
    return treedefs


def flatten(tree: Tree, path: Path = ()) -> list[tuple[Path, Any]]:
    """Lists the leaves with their paths.

    >>> flatten({"a": (1, None), "b": [2, 3]})
    [(('a', 0), 1), (('b',), [2, 3])]
    """
    branches = children(tree)
    if branches is None:
        return [(path, tree)]
    found = []
    for key, child in branches:
        if isinstance(child, _LEAVES):
            found.append(((*path, key), child))
        else:
            found += flatten(child, (*path, key))
    return found


def is_flat_dict(tree: Tree) -> bool:
    """Whether a tree is a plain dict of arrays and scalars, which needs no walk."""
    return type(tree) is dict and _COMMON_LEAVES.issuperset(map(type, tree.values()))


def leaves(tree: Tree) -> list[Any]:
    """Lists the leaves. Unlike in JAX, a dict's come in the order of insertion."""
    return [leaf for _, leaf in flatten(tree)]


def rebuild(branch: Tree, values: list[Tree]) -> Tree:
    """Makes a branch of the same kind and keys from other subtrees."""
    if isinstance(branch, MAPPINGS):
        return dict(zip(branch, values, strict=True))
    if hasattr(branch, "_fields"):
        return type(branch)(*values)
    if isinstance(branch, tuple):
        return tuple(values)
    if isinstance(branch, list):
        return values
    if branch is None:
        return None
    _, treedef = _flatten_with_jax(branch)
    return treedef.unflatten(values)


def tupled(tree: Tree) -> Tree:
    """Turns each branch that is a list into a tuple, as tf.data does in a batch."""
    branches = children(tree)
    if branches is None:
        return tree
    values = [tupled(child) for _, child in branches]
    return tuple(values) if isinstance(tree, list) else rebuild(tree, values)


def map_leaves(function: Callable[[Any], Any], tree: Tree) -> Tree:
    """Returns the tree with the function's result for each leaf."""
    branches = children(tree)
    if branches is None:
        return function(tree)
    return rebuild(tree, [map_leaves(function, child) for _, child in branches])


def unflatten(structure: Tree, values: Iterable[Any]) -> Tree:
    """Returns the structure with the values for its leaves, in the order of `leaves`."""
    if is_flat_dict(structure):
        return dict(zip(structure, values, strict=False))
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), structure)


def structure_of(tree: Tree) -> Tree:
    """Returns the tree with 0 for each leaf, so that it keeps no data alive."""
    return map_leaves(lambda _: 0, tree)


def from_paths(paths: Sequence[Path]) -> Tree:
    """Returns a structure with these leaves: dicts where keys are strings, and else tuples.

    >>> from_paths([("a", 0), ("a", 1), ("b",)])
    {'a': (0, 0), 'b': 0}
    """
    if list(paths) in ([], [()]):
        return 0
    branches = {}
    for key in dict.fromkeys(path[0] for path in paths):
        branches[key] = from_paths([path[1:] for path in paths if path[0] == key])
    return branches if isinstance(paths[0][0], str) else tuple(branches.values())


def name_of(path: Path) -> str:
    """Returns the name by which messages refer to a leaf.

    >>> name_of(("a", 0)), name_of(())
    ('a/0', 'example')
    """
    return "/".join(map(str, path)) or "example"
