"""Nested examples and batches, without the tree utilities of TensorFlow or JAX.

Mappings, tuples, lists of mappings and JAX's registered pytrees are branches, and `None` is a
branch without leaves. Any other list is a leaf, since a list of token ids is one feature.
"""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

Tree: TypeAlias = Any
Path: TypeAlias = tuple[Any, ...]

_LEAVES = (np.ndarray, np.generic, int, float, str, bytes)
_COMMON_LEAVES = frozenset([np.ndarray, int, float, bool, str, bytes, *np.sctypeDict.values()])
MAPPINGS = (dict, Mapping)  # Asking for an abstract class is slow.


def children(tree: Tree) -> list[tuple[Any, Tree]] | None:
    """Returns the keys and subtrees of a branch, or None for a leaf."""
    if isinstance(tree, _LEAVES):
        return None
    if isinstance(tree, MAPPINGS):
        return list(tree.items())
    if isinstance(tree, tuple):
        return list(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    if isinstance(tree, list):
        return list(enumerate(tree)) if tree and isinstance(tree[0], Mapping) else None
    return [] if tree is None else _registered(tree)[0]


def _registered(node: Any) -> tuple[list[tuple[Any, Tree]] | None, Any]:
    """Returns the children of a class that JAX knows, and JAX's description of the node."""
    # No class is registered before JAX is imported.
    flatten = getattr(sys.modules.get("jax.tree_util"), "tree_flatten_with_path", None)
    if flatten is None:
        return None, None
    pairs, definition = flatten(node, lambda child: child is not node)
    if pairs and not pairs[0][0]:
        return None, None
    names = [getattr(key, "name", place) for place, ((key,), _) in enumerate(pairs)]
    return [(name, child) for name, (_, child) in zip(names, pairs, strict=True)], definition


def registered_nodes(tree: Tree) -> list[Any]:
    """Lists the classes in a tree that JAX knows, with their static fields."""
    branches = children(tree)
    if branches is None or tree is None:
        return []
    own = [] if isinstance(tree, Mapping | tuple | list) else [_registered(tree)[1]]
    return own + [node for _, child in branches for node in registered_nodes(child)]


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
    """Whether a tree is of the commonest kind, which needs no walk."""
    return type(tree) is dict and _COMMON_LEAVES.issuperset(map(type, tree.values()))


def leaves(tree: Tree) -> list[Any]:
    return [leaf for _, leaf in flatten(tree)]


def rebuild(branch: Tree, values: list[Tree]) -> Tree:
    """Makes a branch of the same kind and keys from other subtrees."""
    if isinstance(branch, MAPPINGS):
        return dict(zip(branch, values, strict=True))
    if hasattr(branch, "_fields"):
        return type(branch)(*values)
    if isinstance(branch, tuple | list):
        return tuple(values) if isinstance(branch, tuple) else values
    return None if branch is None else _registered(branch)[1].unflatten(values)


def tupled(tree: Tree) -> Tree:
    """Returns the tree in the form of a batch, where, as in tf.data, no branch is a list."""
    branches = children(tree)
    if branches is None:
        return tree
    values = [tupled(child) for _, child in branches]
    return tuple(values) if isinstance(tree, list) else rebuild(tree, values)


def map_leaves(function: Callable[[Any], Any], tree: Tree) -> Tree:
    branches = children(tree)
    if branches is None:
        return function(tree)
    return rebuild(tree, [map_leaves(function, child) for _, child in branches])


def unflatten(structure: Tree, values: Iterable[Any]) -> Tree:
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
    keys = dict.fromkeys(path[0] for path in paths)
    branches = {key: from_paths([path[1:] for path in paths if path[0] == key]) for key in keys}
    return branches if isinstance(paths[0][0], str) else tuple(branches.values())


def name_of(path: Path) -> str:
    return "/".join(map(str, path)) or "example"
