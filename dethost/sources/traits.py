"""A digest of a few examples, by which a state notices other data of the same name and size."""

import dataclasses
import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from dethost.util import trees

_ROWS = 16
_ELEMENTS = 64
# An example may point back at its dataset.
_DEPTH = 5


def digest(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def sampled_indices(size: int) -> list[int]:
    return sorted({n * (size - 1) // (_ROWS - 1) for n in range(_ROWS)}) if size else []


def sample_digest(sample: Any) -> str:
    return digest(b" ".join(_described(sample)))


def _described(value: Any, depth: int = 0) -> Iterator[bytes]:
    """Describes values alike in every process, and whichever type holds them."""
    if depth > _DEPTH:
        return
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {
            field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)
        }
    elif isinstance(value, np.ndarray):
        value = value.flat[:: max(1, value.size // _ELEMENTS)].tolist()
    elif isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, list):
        for item in value[:: max(1, len(value) // _ELEMENTS)]:
            yield from _described(item, depth + 1)
    elif isinstance(value, int | float | str | bytes):
        yield value if isinstance(value, bytes) else str(value).encode(errors="replace")
    else:
        for _, child in sorted(trees.children(value) or [], key=lambda pair: str(pair[0])):
            yield from _described(child, depth + 1)
