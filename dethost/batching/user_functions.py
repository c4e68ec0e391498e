"""How users' functions receive an example and its key."""

import contextlib
import copy
import functools
import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

from dethost.batching.columns import as_array
from dethost.batching.copying import copying_caller
from dethost.errors import ArgumentError, ArgumentTypeError
from dethost.util import trees
from dethost.util.trees import Tree

Function = Callable[..., Any]


class NumpyFunction:
    def __init__(self, function: Function) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __get__(self, instance: Any, kind: type | None = None) -> Function:
        # Any other function may be a class's attribute too, and takes no instance.
        signature = signature_of(self.function)
        is_method = signature and next(iter(signature.parameters), None) in ("self", "cls")
        return types.MethodType(self, instance) if is_method and instance is not None else self

    def __reduce__(self) -> tuple[Any, ...]:
        with contextlib.suppress(AttributeError, KeyError):
            find = operator.attrgetter(self.function.__qualname__)
            # As a decorator this has taken the function's name, by which pickle would look for it.
            if find(sys.modules[self.function.__module__]) is self:
                self.function.__qualname__ += ".__wrapped__"
        return NumpyFunction, (self.function,)


def numpy_fn(function: Function) -> Function:
    """Marks a Loader's `preprocess_fn` or `batch_fn`, or a predicate, as plain Python.

    It then runs on NumPy values rather than being traced by TensorFlow, and an example's key is
    a `numpy.random.Generator`. It gets a copy of the example, and its result is copied. Several
    threads may call it at once. On a method, the first parameter must be named `self`.

    >>> @numpy_fn
    ... def jitter(example, rng):
    ...     return {**example, "x": example["x"] + rng.normal()}
    """
    if not callable(function):
        raise ArgumentTypeError(f"numpy_fn needs a function, not {function!r:.80}.")
    return NumpyFunction(function)


def _layers(function: Any) -> Iterator[Any]:
    """Yields a function, and then whatever each partial, method or `numpy_fn` calls."""
    while True:
        yield function
        if isinstance(function, functools.partial):
            function = function.func
        elif isinstance(function, NumpyFunction):
            function = function.function
        elif inspect.ismethod(function):
            function = function.__func__
        elif isinstance(inspect.getattr_static(type(function), "__call__", None), NumpyFunction):
            function = function.__call__
        else:
            return


def is_numpy_fn(function: Function | None) -> bool:
    return any(isinstance(layer, NumpyFunction) for layer in _layers(function))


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
    layers = list(_layers(function))
    return next((layer.__self__ for layer in layers if inspect.ismethod(layer)), layers[-1])


def _binds_rng(function: Any) -> bool:
    partials = (layer for layer in _layers(function) if isinstance(layer, functools.partial))
    return any("rng" in partial.keywords for partial in partials)


class Preprocess:
    """A `preprocess_fn`, called with the example's key wherever the function expects it."""

    def __init__(self, function: Function, *, seeded: bool, like_clu: bool = False) -> None:
        """`like_clu` also gives the feature to a function whose `rng` has a default."""
        self.function = function
        self._like_clu = like_clu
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
        if not self._as_feature or not isinstance(example, trees.MAPPINGS):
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
        is_mapping = isinstance(result, trees.MAPPINGS)
        if is_mapping and not (keywords and result.get("rng") is keywords["rng"]):
            result = dict(result)
            result.pop("rng", None)
        if self._like_clu or trees.is_flat_dict(result):
            return result
        return _without_key(result, key, example)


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


class BatchFunction(Protocol):
    def check(self, row: Tree, batch_size: int) -> None:
        """Raises what every batch of such rows would, on any host count and `batch_dims`."""

    def outline(self, batch: Tree) -> Tree | None:
        """Returns a stand-in for the result, if its shapes are known without running."""

    def __call__(self, batch: Tree) -> Tree: ...


def check_parameters(function: Function, batch: Tree) -> None:
    count = len(unpacked(batch))
    refuse_key_for_batches(function, count)
    if not takes(function, count):
        raise ArgumentError(
            f"batch_fn cannot be called with {count} argument{'s' * (count > 1)}. It gets the "
            "batch, or, if that is a plain tuple, its items, the mask included."
        )


def as_batch(result: Tree) -> Tree:
    if result is None:
        raise ArgumentError("batch_fn returned None. It must return the batch.")
    return trees.tupled(tuple(result) if isinstance(result, list) else result)


class PythonBatchFunction:
    def __init__(self, function: Function) -> None:
        self._function, self._owner = function, copying_caller(code_of(function))

    def check(self, row: Tree, batch_size: int) -> None:
        check_parameters(self._function, row)

    def outline(self, batch: Tree) -> None:
        return None

    def __call__(self, batch: Tree) -> Tree:
        result = self._owner.call(self._function, *unpacked(batch))
        return trees.map_leaves(as_array, as_batch(result))
