"""Libraries that take seconds to import, loaded when they are first used."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["jax", "pa", "pq", "tf", "tfds"]


class _LazyModule:
    """Stands for a module, which it imports when an attribute is first read."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        # doctest and `inspect` probe for dunder names, which must not start an import.
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self._name), attribute)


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
