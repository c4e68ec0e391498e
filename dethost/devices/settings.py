"""Carrying JAX's settings to other threads and to worker processes.

These settings change what a user's function computes, and can be set for one thread alone.
"""

import contextlib
import importlib
import operator
import sys
from collections.abc import Iterator
from typing import Any

_NAMES = ("enable_x64", "threefry_partitionable", "default_prng_impl", "default_matmul_precision")
_values_of = operator.attrgetter(*(f"jax_{name}" for name in _NAMES))


def current() -> list[Any]:
    """Returns this thread's settings, or an empty list if JAX has not been imported."""
    config = getattr(sys.modules.get("jax"), "config", None)
    return list(_values_of(config)) if config else []


def as_environment() -> dict[str, str]:
    """Returns the variables that give a new process this thread's settings."""
    pairs = zip(_NAMES, current(), strict=False)
    return {f"JAX_{name.upper()}": str(value) for name, value in pairs if value is not None}


@contextlib.contextmanager
def applied(settings: list[Any]) -> Iterator[None]:
    """Gives this thread, for a while, the settings that `current` returned in another."""
    with contextlib.ExitStack() as stack:
        for name, wanted, actual in zip(_NAMES, settings, current(), strict=False):
            if wanted != actual:
                # Before JAX 0.8, `enable_x64` is experimental.
                module = "jax" if hasattr(sys.modules["jax"], name) else "jax.experimental"
                stack.enter_context(getattr(importlib.import_module(module), name)(wanted))
        yield
