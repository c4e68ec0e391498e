"""Helpers for testing input pipelines, with pytest or absltest.

Only `dethost.testing.strategies` needs Hypothesis.
"""

import importlib
from typing import Any

from dethost.testing.assertions import (
    assert_reproducible,
    assert_resumable,
    assert_sharded,
    assert_topology_independent,
)
from dethost.testing.cluster import run_on_cluster
from dethost.testing.datasets import FakeBuilder, write_dataset

__all__ = [
    "FakeBuilder",
    "assert_reproducible",
    "assert_resumable",
    "assert_sharded",
    "assert_topology_independent",
    "run_on_cluster",
    "write_dataset",
]


def __getattr__(name: str) -> Any:
    if name == "strategies":
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
