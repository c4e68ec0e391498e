"""From what a user calls `files` to the files that hold data."""

import collections
import fnmatch
import itertools
import os
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from absl import logging

from dethost.errors import ArgumentError, ArgumentTypeError, DataError
from dethost.storage.files import refuse_chain, store_for
from dethost.storage.listing import Lister, is_glob
from dethost.storage.store import FileVersion, Store, base_name, is_url, redact_url, without_query

_AUXILIARY = re.compile(
    r"""\..* | _[^.]*(\.json)? | (readme|license|licence|notice|citation)(\.(txt|rst|cff))?
    | thumbs\.db | desktop\.ini | .*\.(md|crc|md5|sha1|sha256|lock|index|partial) | .*_\$folder\$
    | (dataset_infos?|dataset_dict|features|state|metadata|dethost_\w+)\.json
    | shard-\d+-of-\d+\.safetensors""",
    re.VERBOSE | re.IGNORECASE,
)
_SERIES = re.compile(r"(.*?)(\d+)[-_]of[-_](\d+)([^/]*)")
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|valid|validation|dev)(?![a-z])")
COMPRESSED = r"\.(gz|gzip|zst|zstd|bz2|xz|lz4|zip)"


class File(NamedTuple):
    """A file that the user has named itself, or else the folder or glob that found it."""

    path: str
    found_by: str | None = None
    version: FileVersion | None = None

    @property
    def name(self) -> str:
        return base_name(self.path)


def as_place(name: str, place: Any) -> str:
    """Returns a URL or an absolute path, which holds in a worker and after `chdir`."""
    if not isinstance(place, str | os.PathLike) or not isinstance(path := os.fspath(place), str):
        raise ArgumentTypeError(f"{name} must be a path or a URL, not {place!r:.80}.")
    if not path or "\0" in path:
        raise ArgumentError(f"{name} must be a path or a URL, not {path!r:.80}.")
    refuse_chain(path)
    if is_url(path):
        return path
    path = os.path.join(os.getcwd(), os.path.expanduser(path))
    # After a link, ".." leads elsewhere than its spelling says.
    return path if ".." in path.split(os.sep) else os.path.normpath(path)


def places_of(files: Any) -> list[str]:
    if isinstance(files, str | bytes | os.PathLike | dict) or not isinstance(files, Iterable):
        return [as_place("files", files)]
    places = [as_place("Each of files", each) for each in files]
    if not places:
        raise ArgumentError("files is empty. Give a path, a glob, a folder, a URL or a list.")
    if len(kinds := {is_url(place) and place.split(":")[0] for place in places}) > 1:
        raise ArgumentError(
            f"files lie in several kinds of store: {sorted(kind or 'local' for kind in kinds)}. "
            "Make a source for each, and join them with dethost.concatenate."
        )
    # A set, or what `Path.glob` yields, has another order on each host.
    return places if hasattr(files, "__getitem__") else sorted(places)


def _is_hidden(folder: str) -> bool:
    return (folder.startswith((".", "_")) and "=" not in folder) or folder == "dethost_index"


def listed(places: list[str]) -> tuple[Store, list[File]]:
    """Returns all files that the places name, hold or match."""
    store = store_for(places[0])
    lister, files = Lister(store, _is_hidden), []
    for place, stamp in zip(places, store.stat_if_exists(places), strict=True):
        if stamp is None and not is_glob(without_query(place)):
            (stamp,) = store.stat([place])
        if stamp is not None and not stamp.is_folder:
            files.append(File(place, None, stamp))
        elif stamp is not None and _is_hidden(base_name(place)) and len(places) > 1:
            continue
        elif paths := lister.matching(place) if stamp is None else lister.under(place):
            files += [File(path, place) for path in paths]
        else:
            raise DataError(f"{redact_url(place)} {'holds' if stamp else 'matches'} no file.")
    _warn_of_skipped(sorted(lister.skipped))
    return store, files


def _warn_of_skipped(folders: list[str]) -> None:
    if logs := [x for x in folders if base_name(x) in ("_delta_log", ".hoodie")]:
        logging.warning(
            "%s is a table's log, which dethost does not read. It reads all files, also those with "
            "rows that were deleted or replaced. Pass the table's current files as a list.",
            abbreviate(logs),
        )
    others = [x for x in folders if base_name(x)[0] == "_" and x not in logs]
    if others := [x for x in others if base_name(x) not in ("_temporary", "__pycache__")]:
        logging.warning("These folders are left out, for their names: %s.", abbreviate(others))


def without_auxiliary(files: list[File]) -> list[File]:
    """Also a list may hold them, if it came from a listing."""
    if len(files) == 1 and files[0].found_by is None:
        return files
    return [
        file
        for file in files
        if not _AUXILIARY.fullmatch(file.name)
        or (file.found_by is None and file.name.endswith(".json") and file.name[0] != ".")
    ]


def abbreviate(paths: Iterable[str]) -> str:
    names = list(map(redact_url, paths))
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


def chosen(store: Store, files: list[File], is_data: Callable[[str], bool]) -> list[File]:
    """Returns the named files and the found ones whose name `is_data`, each with its stamp."""
    kept = [file for file in files if file.found_by is None or is_data(file.name)]
    if others := [file.path for file in files if file.found_by and not is_data(file.name)]:
        logging.warning("These files are left out, for their names: %s.", abbreviate(others))
    _refuse_gaps(kept)
    _warn_of_twins(kept)
    _warn_of_splits(kept)
    stamps = iter(store.stat([file.path for file in kept if file.version is None]))
    return [file if file.version else file._replace(version=next(stamps)) for file in kept]


def is_in_series(file: File) -> bool:
    return _SERIES.fullmatch(file.name) is not None


def _refuse_gaps(files: list[File]) -> None:
    """Refuses a series such as `train-00002-of-00004` from which a file is missing."""
    series: dict[tuple[str, str, str, int], dict[int, re.Match[str]]] = {}
    for file in files:
        if file.found_by and (match := _SERIES.fullmatch(file.name)):
            key = file.found_by, os.path.dirname(file.path), match[1], int(match[3])
            series.setdefault(key, {})[int(match[2])] = match
    for (found_by, folder, _, count), present in series.items():
        first = int(count in present and 0 not in present)
        if max(present) >= first + count:  # The numbers mean something else.
            continue
        like = present[min(present)]
        pattern = base_name(found_by)
        is_narrowed = is_glob(pattern) and fnmatch.fnmatchcase(like[0], pattern)
        for number in range(first, first + min(count, len(present) + 100_000)):
            name = f"{like[1]}{number:0{len(like[2])}}{like[0][like.end(2) :]}"
            if number not in present and (not is_narrowed or fnmatch.fnmatchcase(name, pattern)):
                raise DataError(
                    f"{redact_url(os.path.join(folder, name))} is missing: {len(present)} of the "
                    f"{count} files of its series are there. Restore it. To read only some, pass "
                    "them as a list."
                )


def _warn_of_twins(files: list[File]) -> None:
    stems = collections.defaultdict(list)
    counts: dict[tuple[str, str], dict[str, str]] = collections.defaultdict(dict)
    for file in files:
        stems[re.sub(f"{COMPRESSED}$", "", file.path)].append(file.path)
        if match := _SERIES.fullmatch(file.name):
            counts[os.path.dirname(file.path), match[1]][match[3]] = file.path
    groups = [*stems.values(), *(list(paths.values()) for paths in counts.values())]
    if twins := next((paths for paths in groups if len(paths) > 1), None):
        logging.warning("The same examples seem to be read more than once: %s.", abbreviate(twins))


def _warn_of_splits(files: list[File]) -> None:
    for place in dict.fromkeys(file.found_by for file in files if file.found_by):
        paths = [file.path for file in files if file.found_by == place]
        # Folders that all of them lie in say nothing.
        folders = zip(*(path.split("/")[:-1] for path in paths), strict=False)
        shared = sum(len(x[0]) + 1 for x in itertools.takewhile(lambda x: len(set(x)) < 2, folders))
        by_split = {
            match[1] == "train": path
            for path in paths
            if (match := _SPLIT.search(path[shared:].lower()))
        }
        if len(by_split) > 1:
            logging.warning(
                "%s seems to hold several splits, and all of them are read: %s. To read one, "
                "give a glob such as '.../train*'.",
                *(redact_url(place), abbreviate(by_split.values())),
            )
