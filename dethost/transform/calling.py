"""How users' functions receive an example and its key."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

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
    a `numpy.random.Generator`. Several threads may call it at once.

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


class Preprocess:
    """A `preprocess_fn`, called with the example's key wherever the function expects it."""

    def __init__(self, function: Function, *, seeded: bool) -> None:
        self._function = function
        self._seeded = seeded
        try:
            parameter = inspect.signature(function).parameters.get("rng")
        except (TypeError, ValueError):
            parameter = None
        self._has_keyword = parameter is not None
        if parameter is not None and parameter.default is parameter.empty and not seeded:
            raise ArgumentError(
                "preprocess_fn has a parameter `rng`, but there is no seed to make keys from. "
                "Pass `seed=` to the Loader, or `rng=` to create_dataset."
            )

    def __call__(self, example: Tree, make_key: Callable[[], Any], call: Function = invoke) -> Tree:
        if self._seeded and self._has_keyword:
            return call(self._function, *unpacked(example), rng=make_key())
        if not self._seeded or not isinstance(example, Mapping):
            return call(self._function, *unpacked(example))
        if "rng" in example:
            raise ArgumentError(
                "The examples have a feature 'rng', which the example's key would replace. Give "
                "preprocess_fn a parameter named `rng`, and the key arrives there instead."
            )
        result = call(self._function, {**example, "rng": make_key()})
        if isinstance(result, Mapping):
            return {name: value for name, value in result.items() if name != "rng"}
        return result
