"""Finding the latest version in a dataset's folder. A folder that fails is not an empty one."""

import itertools
import re
from collections.abc import Iterator, Mapping

from absl import logging

from dethost.errors import ArgumentError, DataError
from dethost.storage.stores import ForbiddenError, MissingError, Store, shown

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
            f"{shown(place)} is no prepared TFDS dataset: {INFO} is missing. Give a "
            "directory such as ~/tensorflow_datasets/mnist/3.0.1."
        )
    if len(found) > 1:
        raise ArgumentError(
            f"{shown(place)} holds several datasets or configs. Add one of: {', '.join(found)}."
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
