"""Libraries that take seconds to import, loaded when they are first used.

dethost-lite comes without some of them, and the error for that is made here. Call `require` where
the need first shows, so that the error comes early, and no handler takes it for a fault of data.
"""

import importlib
import importlib.util
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from dethost.errors import MissingLibraryError

__all__ = ["is_installed", "jax", "load", "pa", "pq", "require", "tf", "tfds"]

_EXTRA = 'To add it to dethost-lite, run `pip install "./lite[tensorflow]"` in the clone.'
# For each library that may be absent: its usual name, and how to get it.
_OPTIONAL = {
    "tensorflow": ("TensorFlow", _EXTRA),
    "tensorflow_datasets": ("TensorFlow Datasets", _EXTRA),
    "array_record": ("array_record", "To add it, run `pip install array_record`."),
}


def is_installed(library: str) -> bool:
    """Returns whether a top-level package can be imported, without importing it."""
    if getattr(sys.modules.get(library), "__file__", None):
        return True
    try:
        spec = importlib.util.find_spec(library)
    except ImportError:
        return False
    # A mere folder of that name, such as ~/tensorflow_datasets, is found too, but has no origin.
    return spec is not None and spec.origin is not None


def require(library: str, what: str = "This", other_way: str = "") -> None:
    """Raises if `library` is not installed. `what` needs it, and `other_way` does without."""
    if not is_installed(library):
        name, how = _OPTIONAL[library]
        sentences = [f"{what} needs {name}, which is not installed.", other_way, how]
        raise MissingLibraryError(" ".join(filter(None, sentences)))


def load(name: str) -> ModuleType:
    """Imports a module, with a clear error if it is part of a library that is not installed."""
    library = name.partition(".")[0]
    if library in _OPTIONAL:
        require(library)
    return importlib.import_module(name)


class _LazyModule:
    """Stands for a module, which it imports when an attribute is first read."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        # doctest and `inspect` probe for dunder names, which must not start an import.
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        return getattr(load(self._name), attribute)


if TYPE_CHECKING:
    import jax
    import pyarrow as pa
    import pyarrow.parquet as pq
    import tensorflow as tf
    import tensorflow_datasets as tfds
else:
    jax = _LazyModule("jax")
    pa = _LazyModule("pyarrow")
    pq = _LazyModule("pyarrow.parquet")
    tf = _LazyModule("tensorflow")
    tfds = _LazyModule("tensorflow_datasets")
