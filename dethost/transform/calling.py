"""How users' functions receive an example and its key."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from dethost import trees
from dethost.errors import ArgumentError, ArgumentTypeError
from dethost.trees import Tree

Function = Callable[..., Any]


class NumpyFunction:
    def __init__(self, function: Function) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def numpy_fn(function: Function) -> Function:
    """Marks a Loader's `preprocess_fn` or `batch_fn`, or a predicate, as plain Python.

    It then runs on NumPy values rather than being traced by TensorFlow, and an example's key is
    a `numpy.random.Generator`. It gets a copy of the example, and its result is copied. Several
    threads may call it at once.

    >>> @numpy_fn
    ... def jitter(example, rng):
    ...     return {**example, "x": example["x"] + rng.normal()}
    """
    if not callable(function):
        raise ArgumentTypeError(f"numpy_fn needs a function, not {function!r:.80}.")
    return NumpyFunction(function)


def is_numpy_fn(function: Function | None) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return isinstance(function, NumpyFunction)


def invoke(function: Function, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def unpacked(example: Tree) -> tuple[Any, ...]:
    """Returns the arguments for an example: as in tf.data, a plain tuple is several."""
    return example if type(example) is tuple else (example,)


def signature_of(function: Function) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return None


def takes(function: Function, count: int) -> bool:
    """Whether the function can be called with this many arguments, as far as can be told."""
    try:
        inspect.signature(function, follow_wrapped=is_numpy_fn(function)).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # It has no signature.
        pass
    return True


def refuse_key_for_batches(function: Function, count: int) -> None:
    """Refuses a `batch_fn` that wants a key beside the `count` arguments of a batch."""
    signature = signature_of(function)
    if signature and "rng" in signature.parameters and not takes(function, count):
        raise ArgumentError(
            "batch_fn has a parameter `rng`, but batches have no key: a host's batch is other "
            "rows on another host count. For mixup and the like, draw in the jitted step, on the "
            "global batch, with jax.random.fold_in(key, step). Examples get keys in preprocess_fn."
        )


def code_of(function: Any) -> Any:
    """Returns what holds a function's state: the unwrapped function, or a method's object."""
    while isinstance(function, functools.partial | NumpyFunction):
        function = function.func if isinstance(function, functools.partial) else function.function
    return function.__self__ if inspect.ismethod(function) else function


def _binds_rng(function: Any) -> bool:
    while isinstance(function, functools.partial | NumpyFunction):
        if isinstance(function, functools.partial) and "rng" in function.keywords:
            return True
        function = function.func if isinstance(function, functools.partial) else function.function
    return False


class Preprocess:
    """A `preprocess_fn`, called with the example's key wherever the function expects it."""

    def __init__(self, function: Function, *, seeded: bool, like_clu: bool = False) -> None:
        """`like_clu` also gives the feature to a function whose `rng` has a default."""
        self.function = function
        self._seeded, self._like_clu = seeded, like_clu
        signature = signature_of(function)
        parameters = dict(signature.parameters) if signature else {}
        rng = parameters.pop("rng", None)
        is_required = rng is not None and rng.default is rng.empty
        if is_required and not seeded:
            raise ArgumentError(
                "preprocess_fn has a parameter `rng`, but there is no seed to make keys from. "
                "Pass `seed=` to the Loader, or `rng=` to create_dataset."
            )
        self._has_parameter = rng is not None
        self._as_parameter = seeded and rng is not None and not _binds_rng(function)
        self._as_feature = seeded and (not self._as_parameter or (like_clu and not is_required))
        positional = [p for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._spreads_lists = sum(p.default is p.empty for p in positional) > 1 or any(
            p.kind is p.VAR_POSITIONAL for p in parameters.values()
        )

    def __call__(self, example: Tree, make_key: Callable[[], Any], call: Function = invoke) -> Tree:
        if self._spreads_lists and isinstance(example, list) and trees.children(example):
            example = tuple(example)
        keywords = {"rng": make_key()} if self._as_parameter else {}
        if not self._as_feature or not isinstance(example, Mapping):
            return call(self.function, *unpacked(example), **keywords)
        if "rng" in example and self._has_parameter:
            return call(self.function, example, **keywords)
        if "rng" in example:
            raise ArgumentError(
                "The examples have a feature 'rng', which the example's key would replace. Give "
                "preprocess_fn a parameter named `rng`, and the key arrives there instead."
            )
        # Another object than the parameter, which the function may return on purpose.
        key = copy.copy(keywords["rng"]) if keywords else make_key()
        result = call(self.function, {**example, "rng": key}, **keywords)
        if isinstance(result, Mapping) and not (keywords and result.get("rng") is keywords["rng"]):
            result = {name: value for name, value in result.items() if name != "rng"}
        return result if self._like_clu else _without_key(result, key, example)


def _without_key(tree: Tree, key: Any, example: Mapping[Any, Any]) -> Tree:
    """Takes the key out again wherever the function has passed the example on, as in `(e, 1)`."""
    if all(leaf is not key for _, leaf in trees.flatten(tree)):
        return tree
    if isinstance(tree, Mapping) and tree.get("rng") is key and not example.keys().isdisjoint(tree):
        tree = {name: value for name, value in tree.items() if name != "rng"}
    branches = trees.children(tree)
    if branches is None:
        return tree
    return trees.rebuild(tree, [_without_key(child, key, example) for _, child in branches])
