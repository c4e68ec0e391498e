"""The metadata of a prepared TFDS dataset: finding its latest version, and opening its builder.

A folder that fails to list is never taken for an empty one, which would select an older version.
"""

import contextlib
import dataclasses
import itertools
import os
import pathlib
import re
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from absl import logging

from dethost.errors import ArgumentError, ArgumentTypeError, DataError
from dethost.formats import tfds_splits
from dethost.formats.shards import ShardRange
from dethost.planning.shares import Part
from dethost.storage.files import store_for
from dethost.storage.store import (
    FOLDER,
    ForbiddenError,
    Listing,
    MissingError,
    OnForbidden,
    Store,
    is_url,
    redact_url,
)
from dethost.util.lazy import require, tfds

_INFO = "dataset_info.json"
_FEATURES = "features.json"
_METADATA = "metadata.json"
_VERSION = re.compile(r"\d+\.\d+\.\d+")
_MAX_NAMED_DATASETS = 8
_FEATURES_HINT = (
    f" If it only lacks {_FEATURES}, write that with `builder.info.features.save_config(folder)`."
)


@dataclasses.dataclass(frozen=True)
class Catalog:
    """A TFDS dataset's metadata, and where its shards are.

    Attributes:
        builder: The dataset's TFDS builder.
        url: The remote folder with the shards, if the builder was made from a temporary local copy
            of the metadata. Then the builder's paths lead nowhere, and `shard_ranges` mends them.
    """

    builder: Any
    url: str | None = None

    @classmethod
    def of(cls, dataset: Any) -> "Catalog":
        """Opens a builder, a prepared directory or its URL."""
        if isinstance(dataset, Catalog):
            return dataset
        if isinstance(dataset, str | os.PathLike):
            return _open(_normalize(os.fspath(dataset)))
        if not hasattr(getattr(dataset, "info", None), "splits"):
            raise ArgumentTypeError(
                f"Expected a TFDS builder or a prepared directory, not {dataset!r:.80}."
            )
        return cls(dataset)

    @classmethod
    def named(cls, name: str, data_dir: str) -> "Catalog":
        """Opens `dataset`, `dataset/config` or either with `:version`, without TFDS's bucket."""
        root = _normalize(data_dir)
        folder = f"{root}/{name.replace(':', '/')}".rstrip("/")
        return _open(folder, root)

    @property
    def info(self) -> Any:
        return self.builder.info

    @property
    def file_format(self) -> str:
        """The shards' format, by TFDS's name for it. Old datasets name none, and are TFRecord."""
        return "tfrecord" if self.info.file_format is None else str(self.info.file_format.value)

    def shard_ranges(self, parts: Sequence[Part]) -> list[ShardRange]:
        """Returns where the examples of these ranges lie, in order."""
        ranges = tfds_splits.shard_ranges(parts, self.info.splits)
        if self.url is None:
            return ranges
        return [
            shard._replace(path=f"{self.url}/{os.path.relpath(shard.path, self.builder.data_dir)}")
            for shard in ranges
        ]


def overrides(builder: Any) -> list[str]:
    """Names the methods by which a builder, or a mock, replaces TFDS's way of making examples."""
    stock = tfds.core.DatasetBuilder.__module__
    return [
        name
        for name in ("as_dataset", "_as_dataset")
        if hasattr(builder, name) and getattr(getattr(builder, name), "__module__", None) != stock
    ]


def is_stock(builder: Any) -> bool:
    """Whether the builder reads its files as TFDS does, with no override and no mock."""
    return isinstance(builder, tfds.core.DatasetBuilder) and not overrides(builder)


def _normalize(path: str) -> str:
    path = path.removeprefix("file://")
    return path.rstrip("/") if is_url(path) else os.path.abspath(os.path.expanduser(path))


def _open(folder: str, root: str | None = None) -> Catalog:
    """Opens the folder of a version, or the latest version in the folder of a dataset.

    `root` is TFDS's `data_dir`. With it, an old dataset whose files do not describe its features
    takes them from the builder class of its name.
    """
    store = store_for(folder)
    (info,) = store.read_optional([f"{folder}/{_INFO}"])
    if info is None:
        folder = _find_latest(store, folder)
        (info,) = store.read_optional([f"{folder}/{_INFO}"])
    if info is None:
        raise MissingError(f"{redact_url(folder)}/{_INFO} is listed, but cannot be found.")
    require("tensorflow_datasets", f"Opening the TFDS dataset {redact_url(folder)}")
    name_parts = _name_parts(folder, root)
    if not store.is_remote:
        builder = _make_builder(folder, folder, name_parts)
        # TFDS silently does without the files that it cannot read, so this reports them.
        _fetch_feature_files(store, folder, builder)
        return Catalog(builder)
    # With TensorFlow installed, TFDS would open the URL through it, and it does not know s3://.
    with tempfile.TemporaryDirectory() as temporary:
        copy = pathlib.Path(temporary, *name_parts)
        copy.mkdir(parents=True, exist_ok=True)
        (copy / _INFO).write_bytes(info)
        return Catalog(_builder_from_copy(store, folder, copy, name_parts), folder)


def _name_parts(folder: str, root: str | None) -> list[str]:
    """Returns the dataset's name, its config if any, and its version, or nothing if unknown."""
    if not root:
        return []
    parts = folder.removeprefix(f"{root}/").split("/")
    # A part such as ".." would lead the local copy out of its temporary folder.
    return parts if all(part and not part.startswith(".") for part in parts) else []


def _find_latest(store: Store, folder: str) -> str:
    """Returns the latest version of the one dataset that lies one or two levels below a folder."""
    try:
        children = store.children(folder)
    except MissingError:
        children = {}
    found = list(itertools.islice(_find_datasets(store, folder, children), _MAX_NAMED_DATASETS))
    if not found:
        raise DataError(
            f"{redact_url(folder)} is no prepared TFDS dataset: {_INFO} is missing. Give a "
            "directory such as ~/tensorflow_datasets/mnist/3.0.1. For other data, use FileSource, "
            "and give a command --loader."
        )
    if len(found) > 1:
        raise ArgumentError(
            f"{redact_url(folder)} holds several datasets or configs. Add one of: "
            f"{', '.join(found)}."
        )
    return f"{folder}/{found[0]}"


def _find_datasets(store: Store, folder: str, children: Listing) -> Iterator[str]:
    """Yields the latest version in a folder and in each of its subfolders, as relative paths."""
    top_version = _latest_version(store, folder, children)
    if top_version:
        yield top_version
    for name in _subfolders(children):
        # A config may be named like a version, but not beside real ones.
        if top_version and _VERSION.fullmatch(name):
            continue
        try:
            grandchildren = store.children(f"{folder}/{name}")
        except (MissingError, ForbiddenError) as error:
            logging.warning("Not looking for a dataset in the folder %r: %s", name, error)
            continue
        version = _latest_version(store, f"{folder}/{name}", grandchildren)
        if version:
            yield f"{name}/{version}"


def _latest_version(store: Store, folder: str, children: Listing) -> str | None:
    versions = [name for name in _subfolders(children) if _VERSION.fullmatch(name)]
    versions.sort(key=lambda name: [int(number) for number in name.split(".")], reverse=True)
    for version in versions:
        (info,) = store.read_optional([f"{folder}/{version}/{_INFO}"])
        # A version is passed over only if a listing confirms that it has no metadata. Listing a
        # link to an absent disk is an error.
        if info is not None or _INFO in store.children(f"{folder}/{version}"):
            return version
    return None


def _subfolders(children: Listing) -> list[str]:
    return sorted(name for name in children if children[name] == FOLDER and name[0] != ".")


def _make_builder(directory: str, origin: str, name_parts: list[str]) -> Any:
    """Returns the builder for a local directory. Errors name `origin`, of which it is a copy."""
    try:
        try:
            builder = tfds.builder_from_directory(directory)
        except ValueError:
            builder = _builder_from_class(directory, name_parts)
            if builder is None:
                raise
        _ = builder.info
    except Exception as error:  # TFDS passes on whatever JSON, protobuf or a feature raises.
        lines = str(error).strip().splitlines()
        reason = lines[-1] if lines else type(error).__name__
        hint = "" if os.path.exists(os.path.join(directory, _FEATURES)) else _FEATURES_HINT
        message = f"The metadata in {redact_url(origin)} cannot be read: {reason}{hint}"
        raise DataError(message) from error
    return builder


def _builder_from_class(directory: str, name_parts: list[str]) -> Any:
    """Returns a builder of the class that TFDS knows by this name, or None."""
    if len(name_parts) < 2:
        return None
    name, *config, version = name_parts
    try:
        builder_class = tfds.builder_cls(name)
    except (tfds.core.DatasetNotFoundError, ValueError):
        return None
    # A class that looked in another folder would find nothing, and ask TFDS's bucket instead.
    if builder_class.name != name or bool(builder_class.BUILDER_CONFIGS) != bool(config):
        return None
    root = pathlib.Path(directory).parents[len(name_parts) - 1]
    return builder_class(data_dir=str(root), config="/".join(config) or None, version=version)


def _builder_from_copy(store: Store, url: str, copy: pathlib.Path, name_parts: list[str]) -> Any:
    """Downloads the rest of a remote dataset's metadata to `copy`, and returns a builder for it."""

    def build_with(files: dict[str, bytes]) -> Any:
        for name, content in files.items():
            (copy / name).write_bytes(content)
        return _make_builder(str(copy), url, name_parts)

    refusals: list[DataError] = []
    files = _fetch(store, url, [_FEATURES, _METADATA], refusals.append)
    try:
        builder = build_with(files)
    except DataError:
        # Only now does it matter whether a forbidden file is there.
        for refusal in refusals:
            if _FEATURES in str(refusal):
                raise refusal from None
        raise
    feature_files = _fetch_feature_files(store, url, builder)
    if feature_files:
        builder = build_with(feature_files)
    # TFDS would read metadata.json on first use, when the copy is gone. No example depends on it.
    with contextlib.suppress(ValueError):
        builder.info.metadata.keys()
    return builder


def _fetch(
    store: Store, folder: str, names: list[str], on_forbidden: OnForbidden
) -> dict[str, bytes]:
    """Returns the contents of those of the named files that exist."""
    contents = store.read_optional([f"{folder}/{name}" for name in names], on_forbidden)
    pairs = zip(names, contents, strict=True)
    return {name: content for name, content in pairs if content is not None}


def _fetch_feature_files(store: Store, folder: str, builder: Any) -> dict[str, bytes]:
    """Returns the files that the features load, such as the names of classes."""
    names: list[str] = []
    has_custom_feature = False
    for name, feature in _walk_features(builder.info.features, None):
        if isinstance(feature, tfds.features.ClassLabel | tfds.features.LabeledImage):
            names.append(f"{name}.labels.txt")
        if not feature.load_metadata.__module__.startswith("tensorflow_datasets."):
            has_custom_feature = True
    if has_custom_feature and store.is_remote:  # It may load any file.
        names = sorted({*names, *_files_beside_shards(store, folder, builder.name)})
    return _fetch(store, folder, names, _warn_of_absence)


def _walk_features(feature: Any, name: str | None) -> Iterator[tuple[str | None, Any]]:
    """Yields each feature in a tree, with the name that TFDS gives its files."""
    yield name, feature
    if isinstance(feature, tfds.features.Sequence):
        yield from _walk_features(feature.feature, name)
    elif isinstance(feature, tfds.features.FeaturesDict):
        prefix = "" if name is None else f"{name}-"
        for key, child in feature.items():
            yield from _walk_features(child, prefix + key.replace("/", "."))


def _files_beside_shards(store: Store, folder: str, dataset: str) -> list[str]:
    try:
        children = store.children(folder)
    except (MissingError, ForbiddenError) as error:
        _warn_of_absence(error)
        return []
    files = [name for name, version in children.items() if version != FOLDER]
    return [name for name in files if not name.startswith(f"{dataset}-")]


def _warn_of_absence(error: DataError) -> None:
    logging.warning(
        "%s. The features go without what it may hold, such as the names of classes. To tell "
        "whether it exists, dethost needs the rights to read it and to list its folder.",
        str(error).rstrip("."),
    )
