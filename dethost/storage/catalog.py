"""A prepared TFDS dataset: its metadata, and where its shards are."""

import dataclasses
import os
import pathlib
import re
import tempfile
from collections.abc import Sequence
from typing import Any

from dethost.errors import ArgumentError, ArgumentTypeError, DataError
from dethost.lazy import tfds
from dethost.planning.shares import Part
from dethost.storage import specs
from dethost.storage.specs import ShardRange
from dethost.storage.stores import is_url, shown, store_for

_METADATA = ("dataset_info.json", "features.json")
_VERSION = re.compile(r"\d+\.\d+\.\d+")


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
            path = os.fspath(dataset).removeprefix("file://")
            if is_url(path):
                return _remote(path.rstrip("/"))
            directory = _version_directory(os.path.abspath(os.path.expanduser(path)))
            return cls(_builder(directory, directory))
        if not hasattr(getattr(dataset, "info", None), "splits"):
            raise ArgumentTypeError(
                f"Expected a TFDS builder or a prepared directory, not {dataset!r:.80}."
            )
        return cls(dataset)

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


def _builder(directory: str, origin: str) -> Any:
    try:
        builder = tfds.builder_from_directory(directory)
        _ = builder.info
    except Exception as error:  # TFDS passes on whatever JSON, protobuf or a feature raises.
        reason = str(error).strip().splitlines()[-1:] or [type(error).__name__]
        raise DataError(f"The metadata in {shown(origin)} cannot be read: {reason[0]}") from error
    return builder


def _remote(url: str) -> Catalog:
    store = store_for(url)
    contents = store.read_optional([f"{url}/{name}" for name in _METADATA])
    if contents[0] is None:
        found = [f"{url}/{path}" for path in store.find(url, _METADATA[0])]
        return _remote(_only_dataset(url, found))
    # With TensorFlow installed, TFDS would open the URL through it, and it does not know s3://.
    with tempfile.TemporaryDirectory() as copy:
        for name, content in zip(_METADATA, contents, strict=True):
            if content is not None:
                pathlib.Path(copy, name).write_bytes(content)
        return Catalog(_builder(copy, url), url)


def _version_directory(path: str) -> str:
    if os.path.isfile(os.path.join(path, _METADATA[0])):
        return path
    return _only_dataset(
        path, [f"{path}/{found}" for found in store_for(path).find(path, _METADATA[0])]
    )


def _only_dataset(place: str, metadata_files: Sequence[str]) -> str:
    """Returns the latest version of the one dataset below `place`."""
    folders = map(os.path.dirname, metadata_files)
    versions = [folder for folder in folders if _VERSION.fullmatch(os.path.basename(folder))]
    if not versions:
        raise DataError(
            f"{shown(place)} is no prepared TFDS dataset: {_METADATA[0]} is missing. Give a "
            "directory such as ~/tensorflow_datasets/mnist/3.0.1."
        )
    if len(set(map(os.path.dirname, versions))) > 1:
        names = ", ".join(sorted(folder[len(place) + 1 :] for folder in versions)[:8])
        raise ArgumentError(
            f"{shown(place)} holds several datasets or configs. Add one of: {names}."
        )
    return max(versions, key=lambda folder: [int(n) for n in os.path.basename(folder).split(".")])
