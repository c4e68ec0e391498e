"""What is known of some data without reading it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dethost.formats.block_cache import BlockStats
from dethost.formats.shards import Shard


@dataclasses.dataclass(frozen=True)
class Facts:
    """What the Loader, `pack` and `prepare` go by to size their work, and to warn of slow orders.

    Attributes:
        is_remote: Whether a read costs a request.
        example_bytes: The average size of a row as it is read, where that is known.
        runs_python: Whether each row takes calls of Python code.
        holds_gil: Whether it is known that a second thread would only slow the reading down.
        is_scattered: Whether a row's data lies in many places, so that no order reads in runs.
        block_stats: The blocks that the examples lie in, if they cannot be decoded one by one.
        files: The files that are read, where identity and fingerprint could miss an edit of them.
        part_boundaries: The indices at which examples may begin to have other features.
        pad_values: For packed rows, what each feature holds in the padding, by name.
    """

    is_remote: bool = False
    example_bytes: float | None = None
    runs_python: bool = False
    holds_gil: bool = False
    is_scattered: bool = False
    block_stats: BlockStats | None = None
    files: Sequence[Shard] = ()
    part_boundaries: Sequence[int] = ()
    pad_values: Mapping[str, Any] | None = None

    @classmethod
    def merged(cls, parts: Sequence["Facts"], sizes: Sequence[int]) -> "Facts":
        """Returns the facts of parts with so many examples, end to end. Empty ones do not count."""
        parts = [part for part, size in zip(parts, sizes, strict=True) if size]
        sizes = [size for size in sizes if size]
        boundaries = []
        start = 0
        for part, size in zip(parts, sizes, strict=True):
            boundaries += [start + index for index in (0, *part.part_boundaries)]
            start += size
        return cls(
            is_remote=any(part.is_remote for part in parts),
            example_bytes=_mean_bytes([part.example_bytes for part in parts], sizes),
            runs_python=any(part.runs_python for part in parts),
            holds_gil=all(part.holds_gil for part in parts),
            is_scattered=any(part.is_scattered for part in parts),
            block_stats=_merge_blocks([part.block_stats for part in parts if part.block_stats]),
            files=[file for part in parts for file in part.files],
            part_boundaries=boundaries[1:],
            pad_values=next((part.pad_values for part in parts if part.pad_values), None),
        )


def _mean_bytes(means: Sequence[float | None], sizes: Sequence[int]) -> float | None:
    if not means or None in means:
        return None
    return sum((mean or 0) * size for mean, size in zip(means, sizes, strict=True)) / sum(sizes)


def _merge_blocks(parts: Sequence[BlockStats]) -> BlockStats | None:
    if not parts:
        return None
    totals, examples = zip(*parts, strict=True)
    return BlockStats(sum(totals), float(np.average(examples, weights=np.add(totals, 1))))
