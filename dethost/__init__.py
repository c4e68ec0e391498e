"""Deterministic multi-host data loading for JAX."""

import importlib
from typing import Any

from dethost.batching.padding import Padding
from dethost.batching.user_functions import numpy_fn
from dethost.devices.hosts import shared_seed
from dethost.devices.placement import to_global
from dethost.errors import DataError, Error
from dethost.factory.dataset import create_dataset, create_distributed_dataset, pad_dataset
from dethost.factory.planner import get_read_instruction_for_host
from dethost.loader.iterator import LoaderIterator
from dethost.loader.loader import Loader
from dethost.loader.options import LoaderOptions
from dethost.planning.block_shuffle import BlockShuffle
from dethost.planning.plan import Plan
from dethost.planning.shares import RemainderOptions
from dethost.sources.arrays import ArraySource
from dethost.sources.buckets import Buckets
from dethost.sources.files import FileSource, TokenSource
from dethost.sources.mixture import Mixture
from dethost.sources.prepare_rows import Packing
from dethost.sources.sequences import SequenceSource
from dethost.sources.source import Source, concatenate
from dethost.sources.tfds import TfdsSource

__version__ = "0.3.0"

__all__ = [
    "ArraySource",
    "BlockShuffle",
    "Buckets",
    "DataError",
    "Error",
    "FileSource",
    "Loader",
    "LoaderIterator",
    "LoaderOptions",
    "Mixture",
    "Packing",
    "Padding",
    "Plan",
    "RemainderOptions",
    "SequenceSource",
    "Source",
    "TfdsSource",
    "TokenSource",
    "concatenate",
    "create_dataset",
    "create_distributed_dataset",
    "get_read_instruction_for_host",
    "numpy_fn",
    "pad_dataset",
    "shared_seed",
    "to_global",
]

# Not in `__all__`, since `from dethost import *` would then import TensorFlow.
_CLU_NAMES = ("AUTOTUNE", "DatasetBuilder", "Features", "StrOrReadInstruction", "Tensor")


def __getattr__(name: str) -> Any:
    if name in ("checkpoint", "testing"):
        return importlib.import_module(f"dethost.{name}")
    if name in _CLU_NAMES:
        return getattr(importlib.import_module("dethost.factory.clu_names"), name)
    raise AttributeError(f"module 'dethost' has no attribute {name!r}")
