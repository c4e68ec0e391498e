"""Finding the latest version in a dataset's folder. A folder that fails is not an empty one."""

import contextlib
import dataclasses
import itertools
import os
import pathlib
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from absl import logging

from dethost.errors import ArgumentError, ArgumentTypeError, DataError
from dethost.formats import tfds_splits
from dethost.formats.tfds_splits import ShardRange
from dethost.planning.shares import Part
from dethost.storage.files import store_for
from dethost.storage.store import (
    ForbiddenError,
    MissingError,
    OnForbidden,
    Store,
    is_url,
    redact_url,
)
from dethost.util.lazy import tfds

INFO = "dataset_info.json"

_VERSION = re.compile(r"\d+\.\d+\.\d+")
_MOST_NAMED = 8


def latest(store: Store, place: str) -> str:
    """Returns the latest version of the one dataset that lies one or two folders below `place`."""
    try:
        children = store.children(place)
    except MissingError:
        children = {}
    found = list(itertools.islice(_datasets(store, place, children), _MOST_NAMED))
    if not found:
        raise DataError(
            f"{redact_url(place)} is no prepared TFDS dataset: {INFO} is missing. Give a "
            "directory such as ~/tensorflow_datasets/mnist/3.0.1."
        )
    if len(found) > 1:
        raise ArgumentError(
            f"{redact_url(place)} holds several datasets or configs. Add one of: {', '.join(found)}."
        )
    return f"{place}/{found[0]}"


def _datasets(store: Store, place: str, children: Mapping[str, bool]) -> Iterator[str]:
    """Yields the latest version in `place` and in each of its folders, as relative paths."""
    own = _latest_in(store, place, children)
    if own:
        yield own
    for name in _folders(children):
        # A config may be named like a version, but not beside real ones.
        if own and _VERSION.fullmatch(name):
            continue
        try:
            inner = store.children(f"{place}/{name}")
        except (MissingError, ForbiddenError) as error:
            logging.warning("Not looking for a dataset in the folder %r: %s", name, error)
            continue
        if version := _latest_in(store, f"{place}/{name}", inner):
            yield f"{name}/{version}"


def _latest_in(store: Store, place: str, children: Mapping[str, bool]) -> str | None:
    versions = filter(_VERSION.fullmatch, _folders(children))
    for name in sorted(versions, key=lambda name: list(map(int, name.split("."))), reverse=True):
        (content,) = store.read_optional([f"{place}/{name}/{INFO}"])
        # Only a folder that can be listed is passed over, and not a link to an absent disk.
        if content is not None or INFO in store.children(f"{place}/{name}"):
            return name
    return None


def _folders(children: Mapping[str, bool]) -> list[str]:
    return sorted(name for name in children if children[name] and not name.startswith("."))


_FEATURES = "features.json"
_EXTRAS = "metadata.json"
_WITHOUT_FEATURES = (
    f" If it only lacks {_FEATURES}, write that with `builder.info.features.save_config(folder)`."
)


def open_folder(place: str, root: str | None = None) -> tuple[Any, str]:
    """Returns the builder of a version's folder, or of a dataset's latest, and that folder.

    With `root`, which is TFDS's `data_dir`, a dataset whose files do not give its features, as
    old ones do not, takes them from the class of its name.
    """
    store = store_for(place)
    (info,) = store.read_optional([f"{place}/{INFO}"])
    if info is None:
        place = latest(store, place)
        (info,) = store.read_optional([f"{place}/{INFO}"])
    if info is None:
        raise MissingError(f"{redact_url(place)}/{INFO} is listed, but cannot be found.")
    names = place.removeprefix(f"{root}/").split("/") if root else []
    if not all(name and name[0] != "." for name in names):
        names = []
    if not store.is_remote:
        builder = _builder(place, place, names)
        _feature_files(store, place, builder)  # TFDS does without those that it cannot read.
        return builder, place
    # With TensorFlow installed, TFDS would open the URL through it, and it does not know s3://.
    with tempfile.TemporaryDirectory() as temporary:
        copy = pathlib.Path(temporary, *names)
        copy.mkdir(parents=True, exist_ok=True)
        (copy / INFO).write_bytes(info)
        return _from_copy(store, place, copy, names), place


def _from_copy(store: Store, url: str, copy: pathlib.Path, names: list[str]) -> Any:
    def open_with(files: dict[str, bytes]) -> Any:
        for name, content in files.items():
            (copy / name).write_bytes(content)
        return _builder(str(copy), url, names)

    refusals: list[DataError] = []
    files = _fetch(store, url, [_FEATURES, _EXTRAS], refusals.append)
    try:
        builder = open_with(files)
    except DataError:
        # Only now does it matter whether a forbidden file is there.
        if refusal := next((each for each in refusals if _FEATURES in str(each)), None):
            raise refusal from None
        raise
    if files := _feature_files(store, url, builder):
        builder = open_with(files)
    # TFDS reads this file on first use, when the copy is gone. No example depends on it.
    with contextlib.suppress(ValueError):
        builder.info.metadata.keys()
    return builder


def _fetch(
    store: Store, folder: str, names: list[str], on_forbidden: OnForbidden
) -> dict[str, bytes]:
    contents = store.read_optional([f"{folder}/{name}" for name in names], on_forbidden)
    return {name: own for name, own in zip(names, contents, strict=True) if own is not None}


def _feature_files(store: Store, folder: str, builder: Any) -> dict[str, bytes]:
    """Returns the files that the features load, such as the names of classes."""
    names: list[str] = []
    has_own_files = False
    for name, feature in _features(builder.info.features, None):
        if isinstance(feature, tfds.features.ClassLabel | tfds.features.LabeledImage):
            names.append(f"{name}.labels.txt")
        has_own_files |= not feature.load_metadata.__module__.startswith("tensorflow_datasets.")
    if has_own_files and store.is_remote:
        names = sorted({*names, *_beside_shards(store, folder, builder.name)})
    return _fetch(store, folder, names, _warn_of_absence)


def _features(feature: Any, name: str | None) -> Iterator[tuple[str | None, Any]]:
    """Yields each feature in a tree, with the name that TFDS gives its files."""
    yield name, feature
    if isinstance(feature, tfds.features.Sequence):
        yield from _features(feature.feature, name)
    elif isinstance(feature, tfds.features.FeaturesDict):
        for key, child in feature.items():
            own = key.replace("/", ".")
            yield from _features(child, own if name is None else f"{name}-{own}")


def _beside_shards(store: Store, folder: str, dataset: str) -> list[str]:
    try:
        children = store.children(folder)
    except (MissingError, ForbiddenError) as error:
        _warn_of_absence(error)
        return []
    return [name for name in children if not children[name] and not name.startswith(f"{dataset}-")]


def _warn_of_absence(error: DataError) -> None:
    logging.warning(
        "%s. The features go without what it may hold, such as the names of classes. To tell "
        "whether it exists, dethost needs the rights to read it and to list its folder.",
        str(error).rstrip("."),
    )


def _builder(directory: str, origin: str, names: list[str]) -> Any:
    try:
        try:
            builder = tfds.builder_from_directory(directory)
        except ValueError:
            if (builder := _from_class(directory, names)) is None:
                raise
        _ = builder.info
    except Exception as error:  # TFDS passes on whatever JSON, protobuf or a feature raises.
        reason = str(error).strip().splitlines()[-1:] or [type(error).__name__]
        hint = "" if os.path.exists(os.path.join(directory, _FEATURES)) else _WITHOUT_FEATURES
        message = f"The metadata in {redact_url(origin)} cannot be read: {reason[0]}{hint}"
        raise DataError(message) from error
    return builder


def _from_class(directory: str, names: list[str]) -> Any:
    """Returns the builder of the class that TFDS knows by this name, or None."""
    if len(names) < 2:
        return None
    name, *config, version = names
    try:
        kind = tfds.builder_cls(name)
    except (tfds.core.DatasetNotFoundError, ValueError):
        return None
    # A class that looked in another folder would find nothing, and ask TFDS's bucket instead.
    if (kind.name, bool(kind.BUILDER_CONFIGS)) != (name, bool(config)):
        return None
    root = pathlib.Path(directory).parents[len(names) - 1]
    return kind(data_dir=str(root), config="/".join(config) or None, version=version)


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
        builder, folder = open_folder(place, root)
        return cls(builder, folder if is_url(folder) else None)

    @property
    def info(self) -> Any:
        return self.builder.info

    @property
    def file_format(self) -> str:
        return "tfrecord" if self.info.file_format is None else str(self.info.file_format.value)

    def shard_ranges(self, parts: Sequence[Part]) -> list[ShardRange]:
        ranges = tfds_splits.shard_ranges(parts, self.info.splits)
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
