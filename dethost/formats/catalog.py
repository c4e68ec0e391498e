"""A prepared TFDS dataset: its metadata, and where its shards are."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from dethost.errors import ArgumentTypeError
from dethost.formats import metadata, specs
from dethost.formats.specs import ShardRange
from dethost.planning.shares import Part
from dethost.storage.stores import is_url
from dethost.util.lazy import tfds


@dataclasses.dataclass(frozen=True)
class Catalog:
    """A builder, and the URL of its shards if it was made from a local copy of the metadata."""

    builder: Any
    url: str | None = None

    @classmethod
    def of(cls, dataset: Any) -> "Catalog":
        """Opens a builder, a prepared directory or its URL."""
        if isinstance(dataset, Catalog):
            return dataset
        if isinstance(dataset, str | os.PathLike):
            return cls._at(_place(os.fspath(dataset)))
        if not hasattr(getattr(dataset, "info", None), "splits"):
            raise ArgumentTypeError(
                f"Expected a TFDS builder or a prepared directory, not {dataset!r:.80}."
            )
        return cls(dataset)

    @classmethod
    def named(cls, name: str, data_dir: str) -> "Catalog":
        """Opens `dataset`, `dataset/config` or either with `:version`, without the network."""
        root = _place(data_dir)
        return cls._at(f"{root}/{name.replace(':', '/')}".rstrip("/"), root)

    @classmethod
    def _at(cls, place: str, root: str | None = None) -> "Catalog":
        builder, folder = metadata.open_folder(place, root)
        return cls(builder, folder if is_url(folder) else None)

    @property
    def info(self) -> Any:
        return self.builder.info

    @property
    def file_format(self) -> str:
        return "tfrecord" if self.info.file_format is None else str(self.info.file_format.value)

    def shard_ranges(self, parts: Sequence[Part]) -> list[ShardRange]:
        ranges = specs.shard_ranges(parts, self.info.splits)
        if self.url is None:
            return ranges
        return [
            each._replace(path=f"{self.url}/{os.path.relpath(each.path, self.builder.data_dir)}")
            for each in ranges
        ]


def _place(path: str) -> str:
    path = path.removeprefix("file://")
    return path.rstrip("/") if is_url(path) else os.path.abspath(os.path.expanduser(path))


def overrides(builder: Any) -> list[str]:
    """Names the methods by which a builder, or a mock, makes examples in a way of its own."""
    stock = tfds.core.DatasetBuilder.__module__
    return [
        name
        for name in ("as_dataset", "_as_dataset")
        if hasattr(builder, name) and getattr(getattr(builder, name), "__module__", None) != stock
    ]


def is_stock(builder: Any) -> bool:
    """Whether the builder reads its files as TFDS does, with no override and no mock."""
    return isinstance(builder, tfds.core.DatasetBuilder) and not overrides(builder)
