"""Deterministic multi-host data loading for JAX."""

from dethost.errors import DataError, Error
from dethost.factory.dataset import create_dataset, pad_dataset
from dethost.factory.distributed import create_distributed_dataset
from dethost.factory.planner import get_read_instruction_for_host
from dethost.planning.shares import RemainderOptions
from dethost.transform.padding import Padding

__version__ = "0.1.0"

__all__ = [
    "DataError",
    "Error",
    "Padding",
    "RemainderOptions",
    "create_dataset",
    "create_distributed_dataset",
    "get_read_instruction_for_host",
    "pad_dataset",
]
