"""A split of a prepared TFDS dataset."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

from dethost.arrays import Ints
from dethost.errors import ArgumentTypeError
from dethost.planning.shares import Part, describe
from dethost.sources.base import Source, digest
from dethost.storage import specs
from dethost.storage.catalog import Catalog
from dethost.storage.records import Records
from dethost.transform.forms import Raw, RecordForm

_LONGEST_SPLIT_NAME = 200


class TfdsSource(Source):
    """A split of a prepared TFDS dataset, stored as TFRecord, ArrayRecord or Parquet.

    Index `i` is the spec's `i`-th example in stored order, in every format.

    >>> len(TfdsSource(small_builder, "train[:80%]+test"))
    819

    Args:
        builder_or_directory: A TFDS builder, a prepared directory, or its `gs://`, `s3://` or
            other fsspec URL. Of a dataset's folder without a version, the latest is read.
        split: Any spec that TFDS takes. It is the same on every host.
        decoders: TFDS's decoders.
        as_supervised: Whether examples are TFDS's `(input, target)` pairs.
        index_dir: A folder or URL with TFRecord indexes, as `dethost index` writes them. Missing
            ones are added to a local folder.
    """

    def __init__(
        self,
        builder_or_directory: Any,
        split: Any,
        *,
        decoders: Any = None,
        as_supervised: bool = False,
        index_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(index_dir, str | os.PathLike | None):
            raise ArgumentTypeError(f"index_dir must be a path, a URL or None, not {index_dir!r}.")
        catalog = Catalog.of(builder_or_directory)
        info = catalog.info
        self._name = str(info.full_name)
        self._parts = specs.resolve(split, info.splits)
        specs.warn_of_overlap(split, self._parts)
        folder = None if index_dir is None else os.path.expanduser(index_dir)
        self._records = Records(catalog.shard_ranges(self._parts), catalog.file_format, folder)
        self.form = RecordForm(info, decoders, bool(as_supervised))
        self.is_remote = self._records.is_remote
        listed = [info.splits[name] for name in {part.split for part in self._parts}]
        if all(split.num_bytes for split in listed):
            total, count = sum(s.num_bytes for s in listed), sum(s.num_examples for s in listed)
        else:
            shards = self._records.shards
            total, count = sum(s.stamp.size for s in shards), sum(s.length for s in shards)
        self.example_bytes = int(total) / max(count, 1)

    def __len__(self) -> int:
        return self._records.layout.size

    def read(self, indices: Ints) -> Raw:
        return [self._records.read(indices)]

    @property
    def identity(self) -> dict[str, Any]:
        return {"dataset": self._name, "split": canonical(self._parts), "selection": None}

    def stored_bytes(self, indices: Ints) -> float:
        exact = self._records.stored_bytes(indices)
        return super().stored_bytes(indices) if exact is None else exact

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        return self._records.kept_open()

    def describe(self, index: int) -> str:
        return f"index {index} ({self._records.layout.describe(index)})"

    def __repr__(self) -> str:
        return f"TfdsSource({self._name!r}, {canonical(self._parts)!r})"


def canonical(parts: Sequence[Part]) -> str:
    """Names ranges alike however they were spelt, in few enough bytes for a state."""
    joined: list[Part] = []
    for part in filter(lambda part: part.size, parts):
        if joined and (joined[-1].split, joined[-1].stop) == (part.split, part.start):
            part = part._replace(start=joined.pop().start)
        joined.append(part)
    text = describe(joined)
    return text if len(text) <= _LONGEST_SPLIT_NAME else f"{text[:100]}... {digest(text.encode())}"
