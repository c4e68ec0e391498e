"""Calling users' functions: `numpy_fn`, a `preprocess_fn` with its key, and a `batch_fn`."""

import contextlib
import copy
import functools
import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

from dethost.batching.columns import as_array
from dethost.batching.copying import copying_caller
from dethost.errors import ArgumentError, ArgumentTypeError
from dethost.util import trees
from dethost.util.trees import Tree

Function = Callable[..., Any]


class NumpyFunction:
    """What `numpy_fn` returns. It calls, binds and pickles as the function inside it does."""

    def __init__(self, function: Function) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __get__(self, instance: Any, kind: type | None = None) -> Function:
        # A function that is no method may be a class's attribute too, and takes no instance.
        signature = signature_of(self.function)
        first_parameter = next(iter(signature.parameters), None) if signature else None
        if instance is not None and first_parameter in ("self", "cls"):
            return types.MethodType(self, instance)
        return self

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
    """Whether a function is marked with `numpy_fn`, even inside partials and methods."""
    return any(isinstance(layer, NumpyFunction) for layer in _layers(function))


def invoke(function: Function, *args: Any, **kwargs: Any) -> Any:
    """Calls the function. It is the default wherever a caller can choose how to make a call."""
    return function(*args, **kwargs)


def unpacked(example: Tree) -> tuple[Any, ...]:
    """Returns the arguments for an example: as in tf.data, a plain tuple is several."""
    return example if type(example) is tuple else (example,)


def signature_of(function: Function) -> inspect.Signature | None:
    """Returns None for a callable without a signature, such as some builtins."""
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return None


def accepts_arguments(function: Function, count: int) -> bool:
    """Whether the function can be called with this many arguments, as far as is known."""
    try:
        inspect.signature(function, follow_wrapped=is_numpy_fn(function)).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # It has no signature.
        pass
    return True


def code_of(function: Any) -> Any:
    """Returns what holds a function's state: the unwrapped function, or a method's object."""
    for layer in _layers(function):
        if inspect.ismethod(layer):
            return layer.__self__
    return layer


class Preprocess:
    """A `preprocess_fn`, called with the example's key wherever the function expects it.

    The key goes to a parameter `rng` if there is one that no partial has bound. Otherwise a dict
    gets it as the feature `"rng"`, which is taken out of the result again.

    Args:
        function: The user's function.
        seeded: Whether examples have keys at all.
        like_clu: Follows CLU, where a function whose `rng` has a default gets the feature too, and
            only the result's top level loses it.
    """

    def __init__(self, function: Function, *, seeded: bool, like_clu: bool = False) -> None:
        self.function = function
        self._like_clu = like_clu
        signature = signature_of(function)
        parameters = dict(signature.parameters) if signature else {}
        rng = parameters.pop("rng", None)
        requires_rng = rng is not None and rng.default is rng.empty
        if requires_rng and not seeded:
            raise ArgumentError(
                "preprocess_fn has a parameter `rng`, but there is no seed to make keys from. "
                "Pass `seed=` to the Loader, or `rng=` to create_dataset."
            )
        self._has_rng_parameter = rng is not None
        self._key_as_parameter = seeded and self._has_rng_parameter and not _binds_rng(function)
        wants_both = like_clu and not requires_rng
        self._key_as_feature = seeded and (not self._key_as_parameter or wants_both)
        self._unpacks_lists = _needs_several_arguments(parameters.values())

    def __call__(self, example: Tree, make_key: Callable[[], Any], call: Function = invoke) -> Tree:
        """Returns the function's result. `call` makes the call, and has `invoke`'s signature."""
        if self._unpacks_lists and isinstance(example, list) and trees.children(example):
            example = tuple(example)
        keywords = {"rng": make_key()} if self._key_as_parameter else {}
        if not self._key_as_feature or not isinstance(example, trees.MAPPINGS):
            return call(self.function, *unpacked(example), **keywords)
        if "rng" in example:
            if self._has_rng_parameter:
                return call(self.function, example, **keywords)
            raise ArgumentError(
                "The examples have a feature 'rng', which the example's key would replace. Give "
                "preprocess_fn a parameter named `rng`, and the key arrives there instead."
            )
        # The feature is another object than the parameter, which may be returned on purpose.
        key = copy.copy(keywords["rng"]) if keywords else make_key()
        result = call(self.function, {**example, "rng": key}, **keywords)
        if isinstance(result, trees.MAPPINGS):
            returns_parameter = keywords and result.get("rng") is keywords["rng"]
            if not returns_parameter:
                result = dict(result)
                result.pop("rng", None)
        if self._like_clu or trees.is_flat_dict(result):
            return result
        return _without_key(result, key, example)


def _binds_rng(function: Any) -> bool:
    partials = (layer for layer in _layers(function) if isinstance(layer, functools.partial))
    return any("rng" in partial.keywords for partial in partials)


def _needs_several_arguments(parameters: Iterable[inspect.Parameter]) -> bool:
    """Whether there is a `*args`, or more than one required positional parameter."""
    required = 0
    for parameter in parameters:
        if parameter.kind is parameter.VAR_POSITIONAL:
            return True
        is_positional = parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        if is_positional and parameter.default is parameter.empty:
            required += 1
    return required > 1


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
    """A `batch_fn`, whether it is plain Python or traced by TensorFlow."""

    def check(self, row: Tree, batch_size: int) -> None:
        """Raises any error that every batch of such rows would, whatever the hosts and dims."""

    def outline(self, batch: Tree) -> Tree | None:
        """Returns a stand-in for the result, if its shapes are known without running it."""

    def __call__(self, batch: Tree) -> Tree:
        """Returns the function's result for a batch, as NumPy arrays that no user code holds."""


class PythonBatchFunction:
    """The `BatchFunction` for a `batch_fn` that is marked with `numpy_fn`."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._caller = copying_caller(code_of(function))

    def check(self, row: Tree, batch_size: int) -> None:
        check_parameters(self._function, row)

    def outline(self, batch: Tree) -> None:
        return None

    def __call__(self, batch: Tree) -> Tree:
        result = self._caller.call(self._function, *unpacked(batch))
        return trees.map_leaves(as_array, as_batch(result))


def check_parameters(function: Function, batch: Tree) -> None:
    """Refuses a `batch_fn` that cannot be called with such a batch."""
    count = len(unpacked(batch))
    refuse_key_for_batches(function, count)
    if not accepts_arguments(function, count):
        noun = "arguments" if count > 1 else "argument"
        raise ArgumentError(
            f"batch_fn cannot be called with {count} {noun}. It gets the batch, or, if that is a "
            "plain tuple, its items, the mask included."
        )


def refuse_key_for_batches(function: Function, count: int) -> None:
    """Refuses a `batch_fn` that wants a key beside the `count` arguments of a batch."""
    signature = signature_of(function)
    if signature and "rng" in signature.parameters and not accepts_arguments(function, count):
        raise ArgumentError(
            "batch_fn has a parameter `rng`, but batches have no key: a host's batch is other "
            "rows on another host count. For mixup and the like, draw in the jitted step, on the "
            "global batch, with jax.random.fold_in(key, step). Examples get keys in preprocess_fn."
        )


def as_batch(result: Tree) -> Tree:
    """Returns a `batch_fn`'s result with tuples for lists, as tf.data would."""
    if result is None:
        raise ArgumentError("batch_fn returned None. It must return the batch.")
    return trees.tupled(tuple(result) if isinstance(result, list) else result)
