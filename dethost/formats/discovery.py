"""From what a user calls `files` to the files that hold data, for every format."""

import bisect
import collections
import contextlib
import fnmatch
import itertools
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from absl import logging

from dethost.errors import ArgumentError, ArgumentTypeError, DataError
from dethost.formats.shards import UNCOUNTED, Shard, collector_paused
from dethost.storage.files import refuse_chain
from dethost.storage.store import (
    FOLDER,
    FileVersion,
    Listing,
    MissingError,
    Store,
    base_name,
    common_prefix,
    is_url,
    redact_url,
    without_query,
)
from dethost.util.arguments import format_list

# Parts of the regular expressions for formats' suffixes.
COMPRESSED = r"\.(gz|gzip|zst|zstd|bz2|xz|lz4|zip)"
NUMBERED = r"([-_.]\d+([-_]of[-_]\d+)?)?"

_AUXILIARY = re.compile(
    r"""\..* | _[^.]*(\.json)? | (readme|license|licence|notice|citation)(\.(txt|rst|cff))?
    | thumbs\.db | desktop\.ini | .*\.(md|crc|md5|sha1|sha256|lock|index|partial) | .*_\$folder\$
    | (dataset_infos?|dataset_dict|features|state|metadata|dethost_\w+)\.json
    | shard-\d+-of-\d+\.safetensors""",
    re.VERBOSE | re.IGNORECASE,
)
_COMPRESSED_END = re.compile(f"{COMPRESSED}$")
_SERIES = re.compile(r"(?P<stem>.*?)(?P<number>\d+)[-_]of[-_](?P<count>\d+)[^/]*")
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|valid|validation|dev)(?![a-z])")
_BRACES = re.compile(r"\{(\d+\.\.\d+|[^{},]*(?:,[^{},]*)+)\}")
_MAX_EXPANDED_PATHS = 1_000_000
# How many absent members of a series to look through for one that a glob would have matched.
_MAX_GAP = 100_000
# A folder is listed at all depths at once if it has a subfolder to enter for so many entries.
_ENTRIES_PER_SUBFOLDER = 500

_SIGNATURES = {
    b"version https://git-lfs": "a Git LFS pointer, so fetch the data with `git lfs pull`",
    b"<!DOCTYPE html": "a web page, so its download has failed",
    b"<!doctype html": "a web page, so its download has failed",
    b"\x1f\x8b\x08": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ\x00": "compressed with xz",
    b"PK\x03\x04": "a zip archive",
    b"PAR1": "Parquet",
    b"ARROW1": "an Arrow file",
}
SIGNATURE_BYTES = max(map(len, _SIGNATURES))


class File(NamedTuple):
    """A listed file.

    Attributes:
        found_by: The folder or glob that found it. None if the user has named the file itself.
        version: Its version, if the listing has told that.
    """

    path: str
    name: str
    found_by: str | None
    version: FileVersion | None


def as_place(name: str, place: Any) -> str:
    """Returns a URL or an absolute path, which holds in a worker and after `chdir`."""
    path = os.fspath(place) if isinstance(place, str | os.PathLike) else None
    if not isinstance(path, str):
        raise ArgumentTypeError(f"{name} must be a path or a URL, not {place!r:.80}.")
    if not path or "\0" in path:
        raise ArgumentError(f"{name} must be a path or a URL, not {path!r:.80}.")
    refuse_chain(path)
    if is_url(path):
        return path
    path = os.path.join(os.getcwd(), os.path.expanduser(path))
    # After a link, ".." leads elsewhere than its spelling says.
    return path if ".." in path.split(os.sep) else os.path.normpath(path)


def as_index_dir(index_dir: Any) -> str | None:
    return None if index_dir is None else as_place("index_dir", index_dir)


def places_of(files: Any) -> list[str]:
    """Returns the paths, globs, folders or URLs in a `files` argument, all in one kind of store."""
    if isinstance(files, str | bytes | os.PathLike | dict) or not isinstance(files, Iterable):
        return [as_place("files", files)]
    places = [as_place("Each of files", each) for each in files]
    if not places:
        raise ArgumentError("files is empty. Give a path, a glob, a folder, a URL or a list.")
    schemes = {place.split(":")[0] if is_url(place) else "local" for place in places}
    if len(schemes) > 1:
        raise ArgumentError(
            f"files lie in several kinds of store: {sorted(schemes)}. Make a source for each, and "
            "join them with dethost.concatenate."
        )
    # A set, or what `Path.glob` yields, has another order on each host.
    return places if hasattr(files, "__getitem__") else sorted(places)


def list_files(places: list[str], lister: "Lister") -> list[File]:
    """Returns all files that the places name, hold or match."""
    store = lister.store
    files = []
    places = [each for place in places for each in _expanded(place, lister)]
    for place, version in zip(places, store.stat_if_exists(places), strict=True):
        if version is None and not is_glob(without_query(place)):
            (version,) = store.stat([place])  # This raises, with the cause.
        if version is not None and not version.is_folder:
            files.append(File(place, base_name(place), None, version))
            continue
        if version is not None and _is_hidden(base_name(place)) and len(places) > 1:
            continue
        paths = lister.matching(place) if version is None else lister.under(place)
        if not paths:
            raise DataError(f"{redact_url(place)} {'holds' if version else 'matches'} no file.")
        files += [File(x, base_name(x), place, lister.version_of(x)) for x in paths]
    _warn_of_skipped(sorted(lister.skipped))
    if lister.repeated:
        logging.warning(
            "These are left out, as links have led to the same folders before: %s. To read a "
            "folder twice, give a list that names it twice.",
            abbreviate(sorted(lister.repeated)),
        )
    return files


def has_braces(place: str) -> bool:
    return _BRACES.search(without_query(place)) is not None


def _expanded(place: str, lister: "Lister") -> list[str]:
    """Expands `{08..11}` and `{a,b}` as a shell does, unless the place exists as it is spelt."""
    if not has_braces(place) or lister.store.stat_if_exists([place]) != [None]:
        return [place]
    path = without_query(place)
    if is_glob(path) and lister.matching(place):
        return [place]
    pieces = _BRACES.split(path)
    choices = [_choices(piece) if number % 2 else [piece] for number, piece in enumerate(pieces)]
    if math.prod(map(len, choices)) > _MAX_EXPANDED_PATHS:
        raise ArgumentError(
            f"{redact_url(place)} stands for more than {_MAX_EXPANDED_PATHS} paths, which is the "
            "limit. Use a glob."
        )
    return ["".join(parts) + place[len(path) :] for parts in itertools.product(*choices)]


def _choices(braced: str) -> list[str]:
    if "," in braced:
        return braced.split(",")
    ends = braced.split("..")
    first, last = map(int, ends)
    is_padded = any(len(end) > 1 and end[0] == "0" for end in ends)
    width = max(map(len, ends)) if is_padded else 0
    step = 1 if first <= last else -1
    numbers = range(first, last + step, step)[: _MAX_EXPANDED_PATHS + 1]
    return [str(number).zfill(width) for number in numbers]


def root_of(place: str, path: str) -> str:
    """Returns the deepest folder that a place spells out, given a file that it names or finds."""
    pairs = zip(place.split("/"), path.split("/")[:-1], strict=False)
    return "/".join(x for x, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def would_find(store: Store, roots: dict[str, str], paths: Iterable[str]) -> list[str]:
    """Returns those of some paths that folders or globs would find, each given with its root."""
    lister = Lister(store)
    lister.add(dict.fromkeys(paths), "")
    found: list[str] = []
    for place, root in roots.items():
        if root in lister.listings:
            found += lister.match(root or "/", list(filter(None, place[len(root) :].split("/"))))
    return sorted(set(found))


def without_auxiliary(files: list[File]) -> list[File]:
    """Leaves out READMEs, checksums and the like, which a list made by a listing has too."""
    if len(files) == 1 and files[0].found_by is None:
        return files

    def is_named_json(file: File) -> bool:
        return file.found_by is None and file.name.endswith(".json") and file.name[0] != "."

    return [file for file in files if not _AUXILIARY.fullmatch(file.name) or is_named_json(file)]


@collector_paused()
def choose_files(store: Store, files: list[File], is_data: Callable[[str], bool]) -> list[Shard]:
    """Returns the named files and the found ones whose name `is_data`, each with its version."""
    kept = [file for file in files if file.found_by is None or is_data(file.name)]
    others = [file.path for file in files if file.found_by and not is_data(file.name)]
    if others:
        logging.warning("These files are left out, for their names: %s.", abbreviate(others))
    series = [(x, match) for x in kept if "of" in x.name and (match := _SERIES.fullmatch(x.name))]
    _refuse_gaps(series)
    _warn_of_twins(kept, series)
    _warn_of_splits(kept)
    versions = iter(store.stat([file.path for file in kept if file.version is None]))
    return [
        Shard(file.path, UNCOUNTED, file.version or next(versions), found_by=file.found_by)
        for file in kept
    ]


def without_empty(shards: Sequence[Shard], *, may_be_empty: bool) -> list[Shard]:
    """Leaves out empty files, unless the format has none and one seems to be a lost shard."""
    empty = [shard for shard in shards if not shard.size]
    if not may_be_empty:
        for shard in empty:
            if _SERIES.fullmatch(base_name(shard.path)) or len(empty) == len(shards):
                raise DataError(f"{shard} has 0 bytes, so it is cut. Restore it.")
    if empty:
        logging.warning("These files are empty: %s.", abbreviate(shard.path for shard in empty))
    return [shard for shard in shards if shard.size]


def refuse_other_content(
    path: str, head: bytes, expected: str, hint: str, min_signature: int = 0
) -> None:
    """Raises if a file's first bytes say that it is something else than `expected`."""
    for signature, kind in _SIGNATURES.items():
        if head.startswith(signature) and len(signature) >= min_signature and kind != expected:
            hint = "" if ", so " in kind else f" {hint}"
            raise DataError(f"{redact_url(path)} should be {expected}, but is {kind}.{hint}")


def abbreviate(paths: Iterable[str]) -> str:
    """Lists the first few paths for a message, without their passwords and signatures."""
    return format_list(map(redact_url, paths), limit=3)


def _is_hidden(folder: str) -> bool:
    return (folder.startswith((".", "_")) and "=" not in folder) or folder == "dethost_index"


def _warn_of_skipped(folders: list[str]) -> None:
    logs = [folder for folder in folders if base_name(folder) in ("_delta_log", ".hoodie")]
    if logs:
        logging.warning(
            "%s is a table's log, which dethost does not read. It reads all files, also those with "
            "rows that were deleted or replaced. Pass the table's current files as a list.",
            abbreviate(logs),
        )
    expected = ("_delta_log", "_temporary", "__pycache__")
    others = [x for x in folders if base_name(x)[0] == "_" and base_name(x) not in expected]
    if others:
        logging.warning("These folders are left out, for their names: %s.", abbreviate(others))


def _refuse_gaps(members: list[tuple[File, re.Match[str]]]) -> None:
    """Refuses a series such as `train-00002-of-00004` from which a file is missing."""
    series: dict[tuple[str, str, str, int], dict[int, re.Match[str]]] = {}
    for file, match in members:
        if file.found_by:
            key = file.found_by, os.path.dirname(file.path), match["stem"], int(match["count"])
            series.setdefault(key, {})[int(match["number"])] = match
    for (found_by, folder, _, count), present in series.items():
        missing = _first_gap(present, count, base_name(found_by))
        if missing:
            raise DataError(
                f"{redact_url(os.path.join(folder, missing))} is missing: {len(present)} of the "
                f"{count} files of its series are there. Restore it. To read only some, pass them "
                "as a list."
            )


def _first_gap(present: dict[int, re.Match[str]], count: int, pattern: str) -> str | None:
    """Returns the name of a file that a series lacks, and that `pattern` does not leave out."""
    first = 1 if count in present and 0 not in present else 0
    if max(present) >= first + count:  # The numbers mean something else.
        return None
    model = present[min(present)]
    digits = len(model["number"])
    rest = model[0][model.end("number") :]
    is_narrowed = is_glob(pattern) and fnmatch.fnmatchcase(model[0], pattern)
    numbers = range(first, first + min(count, len(present) + _MAX_GAP))
    if is_narrowed and digits >= len(str(numbers[-1])):
        # Only numbers with the digits that the pattern spells out, as it may be one of thousands.
        spelt = _literal_start(pattern)[model.start("number") : model.end("number")]
        least, most = (int(spelt.ljust(digits, digit)) for digit in "09")
        numbers = range(max(first, least), min(numbers.stop, most + 1))
    for number in numbers:
        name = f"{model['stem']}{number:0{digits}}{rest}"
        if number not in present and (not is_narrowed or fnmatch.fnmatchcase(name, pattern)):
            return name
    return None


def _warn_of_twins(files: list[File], members: list[tuple[File, re.Match[str]]]) -> None:
    """Warns of a file beside its compressed copy, and of one series in two lengths."""
    by_stem: dict[str, str] = {}
    groups = []
    by_series: dict[tuple[str, str], dict[str, str]] = collections.defaultdict(dict)
    for file in files:
        stem = _COMPRESSED_END.sub("", file.path)
        if stem in by_stem:
            groups.append([by_stem[stem], file.path])
        by_stem[stem] = file.path
    for file, match in members:
        by_series[os.path.dirname(file.path), match["stem"]][match["count"]] = file.path
    groups += [list(paths.values()) for paths in by_series.values()]
    twins = next((paths for paths in groups if len(paths) > 1), None)
    if twins:
        logging.warning("The same examples seem to be read more than once: %s.", abbreviate(twins))


def _warn_of_splits(files: list[File]) -> None:
    by_place = collections.defaultdict(list)
    for file in files:
        if file.found_by:
            by_place[file.found_by].append(file.path)
    for place, paths in by_place.items():
        # Folders that all of them lie in say nothing.
        skipped = common_prefix(paths).rfind("/") + 1
        by_is_train = {}
        for path in paths:
            if match := _SPLIT.search(path[skipped:].lower()):
                by_is_train[match[1] == "train"] = path
        if len(by_is_train) > 1:
            logging.warning(
                "%s seems to hold several splits, and all of them are read: %s. To read one, "
                "give a glob such as '.../train*'.",
                redact_url(place),
                abbreviate(by_is_train.values()),
            )


def is_glob(path: str) -> bool:
    return re.search(r"[*?[]", path) is not None


def _literal_start(pattern: str) -> str:
    return re.split(r"[*?[]", pattern)[0]


class Lister:
    """Finds files in a store, and lists each folder only once.

    It skips the folders whose name `is_hidden`, unless a glob spells out the name's first
    character. A name with `[` or `*` in it stands for itself where there is such a file.

    Attributes:
        listings: By folder, without a slash at its end, what it holds.
        skipped: The hidden folders that were skipped so far.
        repeated: The folders that were skipped because another path had led to them.
    """

    def __init__(self, store: Store, is_hidden: Callable[[str], bool] = _is_hidden) -> None:
        self.store = store
        self._is_hidden = is_hidden
        self.listings: dict[str, Listing] = {}
        self._sorted_names: dict[str, list[str]] = {}
        self.skipped: set[str] = set()
        self.repeated: set[str] = set()

    def under(self, folder: str) -> list[str]:
        """Returns the files at any depth below a folder, sorted."""
        paths = []
        for parent in self._walk(folder, {}):
            start = os.path.join(parent, "")
            paths += [start + name for name, x in self._children(parent).items() if x != FOLDER]
        return sorted(paths)

    def emptied(self) -> list[str]:
        """Returns the listed folders that have indexes, and directly hold no file of data."""
        return [
            folder
            for folder, children in self.listings.items()
            if "dethost_index" in children
            and all(x == FOLDER or _AUXILIARY.fullmatch(name) for name, x in children.items())
        ]

    def version_of(self, path: str) -> FileVersion | None:
        """Returns a file's version, if a listing has told it."""
        folder, _, name = path.rpartition("/")
        return self.listings.get(folder, {}).get(name)

    def stat_if_exists(self, paths: Sequence[str]) -> list[FileVersion | None]:
        """Asks the store only for what no listing has told. A web page may leave files out."""
        versions = {}
        for path in paths:
            folder, _, name = path.rpartition("/")
            listing = None if path.startswith("http") else self.listings.get(folder)
            if listing and (name not in listing or listing[name]):
                versions[path] = listing.get(name)
        unknown = [path for path in paths if path not in versions]
        versions.update(zip(unknown, self.store.stat_if_exists(unknown), strict=True))
        return [versions[path] for path in paths]

    def add(self, files: Listing, top: str) -> None:
        """Takes all files at any depth below the folder `top`, by their whole paths."""
        for path, version in files.items():
            while path != top:
                path, _, name = path.rpartition("/")
                is_known = path in self.listings
                children = self.listings.setdefault(path, {})
                if version == FOLDER or name not in children:
                    children[name] = version
                if is_known:
                    break
                version = FOLDER

    def matching(self, pattern: str) -> list[str]:
        """Returns the files that match a glob, and those under the folders that do, sorted."""
        parts = pattern.rstrip("/").split("/")
        first_glob = next(number for number, part in enumerate(parts) if is_glob(part))
        root = "/".join(parts[:first_glob]) or "/"
        return sorted(set(self.match(root, parts[first_glob:])))

    def match(self, folder: str, parts: list[str]) -> Iterator[str]:
        """Yields the files below a folder that the parts of a glob match."""
        if parts in ([], ["**"]):
            yield from self.under(folder)
            return
        part, *rest = parts
        if part == "**":
            for parent in self._walk(folder, {}):
                yield from self.match(parent, rest)
            return
        children = self._children(folder)
        names = [part] if part in children else self._filter(folder, part)
        if len(names) > 1 and all(map(is_glob, rest[:-1])):
            self._list_deep(folder, names)
        start = os.path.join(folder, "")
        for name in names:
            is_folder = children[name] == FOLDER
            if is_folder and (name[0] == part[0] or self._may_enter(folder, name)):
                yield from self.match(start + name, rest)
            elif not is_folder and not rest:
                yield start + name

    def _filter(self, folder: str, pattern: str) -> list[str]:
        """Tries only the names that begin like the pattern, which may be one of thousands."""
        if folder not in self._sorted_names:
            self._sorted_names[folder] = sorted(self._children(folder))
        names = self._sorted_names[folder]
        start = _literal_start(pattern)
        first = bisect.bisect_left(names, start)
        stop = bisect.bisect_right(names, start, key=lambda name: name[: len(start)])
        return fnmatch.filter(names[first:stop], pattern)

    def _walk(self, folder: str, seen: dict[str, str]) -> Iterator[str]:
        """Yields a folder and all folders below it, each once even if links form a cycle."""
        real_path = folder if is_url(folder) else os.path.realpath(folder)
        if real_path in seen:
            if not folder.startswith(os.path.join(seen[real_path], "")):  # A cycle loses nothing.
                self.repeated.add(folder)
            return
        seen[real_path] = folder
        yield folder
        subfolders = sorted(name for name, x in self._children(folder).items() if x == FOLDER)
        self._list_deep(folder, subfolders)
        for name in subfolders:
            if self._may_enter(folder, name):
                yield from self._walk(os.path.join(folder, name), seen)

    def _may_enter(self, parent: str, name: str) -> bool:
        if self._is_hidden(name):
            self.skipped.add(os.path.join(parent, name))
            return False
        return True

    def _list_deep(self, folder: str, names: list[str]) -> None:
        """Lists all that lies below a bucket's folder at once, if these names are most of it."""
        top = folder.rstrip("/")
        children = self.listings[top]
        subfolders = {x for x in children if children[x] == FOLDER and not self._is_hidden(x)}
        wanted = [x for x in names if x in subfolders and f"{top}/{x}" not in self.listings]
        if len(wanted) <= max(len(subfolders) / 2, len(children) / _ENTRIES_PER_SUBFOLDER, 1):
            return
        with contextlib.suppress(MissingError):
            below = self.store.descendants(folder) or {}
            self.add({f"{top}/{path}": x for path, x in below.items() if "/" in path}, top)

    def _children(self, folder: str) -> Listing:
        key = folder.rstrip("/")
        if key not in self.listings:
            children = {}
            with contextlib.suppress(MissingError):
                children = self.store.children(folder)
            for name, version in () if is_url(folder) else children.items():
                if version == FOLDER and not os.path.isdir(os.path.join(folder, name)):
                    children[name] = None  # A link that leads nowhere is a missing file.
            self.listings[key] = children
        return self.listings[key]
