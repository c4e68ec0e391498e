"""A TFDS builder from a prepared folder's metadata, with the files that its features keep."""

import contextlib
import os
import pathlib
import tempfile
from collections.abc import Iterator
from typing import Any

from absl import logging

from dethost.errors import DataError
from dethost.formats import versions
from dethost.storage.opening import store_for
from dethost.storage.stores import ForbiddenError, MissingError, OnForbidden, Store, shown
from dethost.util.lazy import tfds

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
    (info,) = store.read_optional([f"{place}/{versions.INFO}"])
    if info is None:
        place = versions.latest(store, place)
        (info,) = store.read_optional([f"{place}/{versions.INFO}"])
    if info is None:
        raise MissingError(f"{shown(place)}/{versions.INFO} is listed, but cannot be found.")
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
        (copy / versions.INFO).write_bytes(info)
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
        cure = "" if os.path.exists(os.path.join(directory, _FEATURES)) else _WITHOUT_FEATURES
        message = f"The metadata in {shown(origin)} cannot be read: {reason[0]}{cure}"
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
