"""Going through a source's examples in order."""

from collections.abc import Iterator

import numpy as np

from dethost.batching.processors import examples_of
from dethost.batching.raw import size_of
from dethost.errors import Error
from dethost.sources.reader import Reader, naming_rows, processed
from dethost.util.trees import Tree
from dethost.util.vectors import Ints

_MOST_ROWS, _MOST_REMOTE_ROWS, _MOST_BYTES = 1024, 8192, 8 << 20


def examples_at(reader: Reader, indices: Ints) -> list[Tree]:
    with naming_rows(reader, indices):
        return list(examples_of(processed(reader.decoder, reader.read(indices))))


def examples(reader: Reader, indices: range) -> Iterator[Tree]:
    """Reads more at a time while examples are small. One that fails does so in its turn."""
    most = _MOST_REMOTE_ROWS if reader.is_remote else _MOST_ROWS
    start, count = indices.start, 1
    with reader.kept_open():
        while start < indices.stop:
            own = np.arange(start, min(start + count, indices.stop))
            try:
                found = examples_at(reader, own)
            except Error:
                if len(own) == 1:
                    raise
                count = 1
                continue
            size = max(size_of(found), len(own) * int(reader.example_bytes or 0), 1)
            start, count = start + len(own), min(4 * count, most, _MOST_BYTES * count // size + 1)
            yield from found
