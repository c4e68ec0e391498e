"""Catalogs, in which `dethost index` stores all that opening has to know of each file.

An entry counts only for the version of its file that a listing shows now. So a catalog spares
requests, and never decides a count: a file without a current entry is read as if there were none.
"""

import collections
import contextlib
import gzip
import json
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from absl import logging

from dethost.errors import DataError
from dethost.formats import discovery
from dethost.formats.base import Description, Format
from dethost.formats.discovery import abbreviate
from dethost.formats.index import FOLDER, advise_command
from dethost.formats.shards import UNCOUNTED, Shard, collector_paused, digest
from dethost.planning.state import check_version
from dethost.storage.files import store_for
from dethost.storage.store import Store, base_name, common_folder, redact_url, without_query

VERSION = 1
# TFDS's metadata counts the shards, so a catalog helps only with many.
MIN_TFDS_SHARDS = 32

_MAX_HOMES = 8
_EXPECTED_BYTES = 16 << 20
# From so many remote files on, opening without a catalog is worth a warning.
_MANY_FILES = 1000


class Entry(NamedTuple):
    """What a catalog says of a file. docs/formats.md defines the fields."""

    stamp: str
    sidecar: str
    values: list[Any]
    common: str
    length: int = UNCOUNTED
    index_summary: str = ""
    index_name: str = ""
    index_checksum: int = 0

    @classmethod
    def of(cls, shard: Shard, description: Description) -> "Entry":
        return cls(
            _stamp(shard), base_name(shard.sidecar.path) if shard.sidecar else "", *description
        )

    def applied_to(self, shard: Shard) -> Shard:
        """Returns the shard with its description, and counted if it has an index."""
        return Shard(
            shard.path,
            self.length if shard.length == UNCOUNTED else shard.length,
            shard.version,
            bytes.fromhex(self.index_summary),
            shard.sidecar,
            Description(self.values, self.common),
            shard.found_by,
            self.index_name,
        )


def _stamp(shard: Shard) -> str:
    """Changes with a file's version. The ctime gives away an edit whose time was put back."""
    stamp = f"{shard.size:x}.{shard.version.tag:x}.{shard.version.ctime_ns:x}"
    return f"{stamp} {_stamp(shard.sidecar)}" if shard.sidecar else stamp


class Catalogs:
    """Finds what catalogs say of some listed files, and writes theirs.

    A catalog lists files at any depth below one folder. The files' *homes* are the folders that the
    user has spelt out. Each gets a catalog, and the search begins there.

    Attributes:
        current: By path, the entries that hold for the files as they are now.
        missing: The files that a catalog lists and the user's folders or globs would find, but
            that are gone or empty.
    """

    @collector_paused()
    def __init__(
        self,
        format: Format[Any],
        store: Store,
        shards: Sequence[Shard],
        emptied: Sequence[str],
        index_dir: str | None,
    ) -> None:
        self._format = format
        self._store = store
        self._index_dir = index_dir
        self._index_store = store_for(index_dir) if index_dir else store
        self._shards = shards
        self._listed_at = time.time()
        # A query may hold a secret, or say which file is meant.
        self._files = {x.path: x for x in shards if without_query(x.path) == x.path}
        found = {x.found_by: x.path for x in self._files.values() if x.found_by}
        self._roots = {place: discovery.root_of(place, path) for place, path in found.items()}
        named = {x.path.rpartition("/")[0] for x in self._files.values() if not x.found_by}
        self._homes = sorted({*self._roots.values(), *named})
        if len(self._homes) > _MAX_HOMES:
            common = common_folder([f"{home}/" for home in self._homes])
            self._homes = [common] if _is_folder(common) else self._homes
        # Only a catalog of its own may tell that all files of a folder are gone.
        folders = {path.rpartition("/")[0] for path in self._files} if emptied else set()
        self._emptied = set(emptied).difference(*map(_folders_above, folders))
        self.current: dict[str, Entry] = {}
        self._changed: set[str] = set()
        # By path, the other files that catalogs list, and the folders and places of those catalogs.
        self._others: dict[str, list[tuple[str, str | None]]] = collections.defaultdict(list)
        for place in dict.fromkeys([index_dir, None]):
            # A store may refuse the folders above the data in any way.
            with _absent_on_error():
                self._search(place)
        matched = discovery.would_find(store, self._roots, self._others)
        versions = zip(matched, store.stat_if_exists(matched), strict=True)
        self.missing = [path for path, version in versions if version is None or not version.size]

    def _search(self, index_dir: str | None) -> None:
        """Looks in the homes, then in each folder above them, and then in those below them."""
        seen: set[str] = set()
        for folders in self._folders():
            if len(self.current) == len(self._files):
                return
            folders = sorted(set(folders) - seen)
            seen.update(folders)
            for folder, entries in self._read(folders, index_dir, self._homes):
                for path, entry in entries:
                    self._consider(path, entry, (folder, index_dir))

    def _folders(self) -> Iterator[Iterable[str]]:
        yield [*self._homes, *self._emptied]
        for home in self._homes if len(self._homes) <= _MAX_HOMES else ():
            yield from ([folder] for folder in _folders_above(home))
        folders = {x.rpartition("/")[0] for x in self._files if x not in self.current}
        yield folders.union(*map(_folders_above, folders))

    def _consider(self, path: str, entry: Entry, catalog: tuple[str, str | None]) -> None:
        shard = self._files.get(path)
        if shard is None:
            self._others[path].append(catalog)
            if entry.sidecar:
                self._others[f"{path.rpartition('/')[0]}/{entry.sidecar}"].append(catalog)
        elif entry.stamp != _stamp(shard):
            if entry.stamp:
                self._changed.add(path)
        elif self._format.accepts(Description(entry.values, entry.common)):
            self.current.setdefault(path, entry)

    def refuse_missing(self) -> None:
        if self.missing:
            raise DataError(
                f"{abbreviate(self.missing)} is missing or empty, though it had data when the "
                "files were indexed. Restore it. If it was deleted on purpose, run "
                f"{self._advise_command()}, or pass the other files as a list."
            )

    def warn_of_cost(self) -> None:
        """Names changed files, and says how opening becomes cheap."""
        changed = sorted(self._changed - self.current.keys())
        unknown = len(self._files) - len(self.current)
        if changed:
            cause = (
                f"These files were changed or copied since they were indexed: {abbreviate(changed)}"
            )
        elif self._store.is_remote and unknown >= _MANY_FILES:
            cause = f"No catalog lists {unknown} of the files in {abbreviate(self._homes)}"
        else:
            return
        logging.warning(
            "%s. So each host reads from each before its first batch. To spare that, run %s.",
            cause,
            self._advise_command(),
        )

    def _advise_command(self) -> str:
        return advise_command(self._shards, self._format.flags, self._index_dir)

    def described(self) -> list[Shard]:
        """Returns the shards for the format's survey. It reads those without a current entry."""
        unknown = [shard for shard in self._shards if shard.path not in self.current]
        fresh = iter(self._format.describe(self._store, unknown, is_stored=False))
        with collector_paused():
            return [
                self.current[shard.path].applied_to(shard)
                if shard.path in self.current
                else shard.counted(shard.length, next(fresh))
                for shard in self._shards
            ]

    def write(self, entries: Mapping[str, Entry]) -> list[str]:
        """Adds entries to the homes' catalogs, and drops the missing files from all that list them.

        Returns the paths of the homes' catalogs.
        """
        missing = set(self.missing)
        added: dict[tuple[str, str | None], dict[str, Entry]] = collections.defaultdict(dict)
        for path in missing:
            for catalog in self._others[path]:
                added.setdefault(catalog, {})
        homes = set(self._homes)
        for path in entries.keys() & self._files.keys():
            home = path
            while home not in homes:
                home = home.rpartition("/")[0]
            # An entry whose version does not vouch for the content only says that the file exists.
            is_settled = self._files[path].version.settled < self._listed_at
            entry = entries[path] if is_settled else entries[path]._replace(stamp="")
            added[home, self._index_dir][path] = entry
        written = []
        for (folder, index_dir), new in added.items():
            # Read again, since another command may have added other files meanwhile.
            old = [pair for _, pairs in self._read([folder], index_dir, [folder]) for pair in pairs]
            kept = {path: entry for path, entry in old if not _is_among(path, entry, missing)}
            path = self._path(folder, index_dir)
            self._store_of(index_dir).write(path, [_encode(folder, kept | new)])
            written += [redact_url(path)] if new else []
        return sorted(written)

    def _store_of(self, index_dir: str | None) -> Store:
        return self._index_store if index_dir else self._store

    def _path(self, folder: str, index_dir: str | None) -> str:
        name = f"_catalog-{self._format.catalog_key}".replace(".", "-")
        if index_dir is None:
            return f"{folder}/{FOLDER}/{name}"
        tag = digest(redact_url(folder).encode(errors="surrogateescape"))
        return f"{index_dir.rstrip('/')}/{name}-{tag}"

    def _read(
        self, folders: list[str], index_dir: str | None, within: list[str]
    ) -> Iterator[tuple[str, Iterator[tuple[str, Entry]]]]:
        """Yields each folder that has a catalog, with its entries `within` some folders."""
        paths = [self._path(folder, index_dir) for folder in folders]
        contents = self._store_of(index_dir).read_optional(paths, lambda _: None, _EXPECTED_BYTES)
        for folder, path, content in zip(folders, paths, contents, strict=True):
            if content is not None:
                yield folder, _decode(path, content, folder, within)


def _is_among(path: str, entry: Entry, paths: set[str]) -> bool:
    return path in paths or f"{path.rpartition('/')[0]}/{entry.sidecar}" in paths


@contextlib.contextmanager
def _absent_on_error() -> Iterator[None]:
    try:
        yield
    except DataError as error:
        logging.info("%s. The search for catalogs ends there.", error)


def _is_folder(path: str) -> bool:
    """Not so the root of a disk, or a URL's scheme."""
    return bool(path) and not path.endswith((":", ":/", "://"))


def _folders_above(path: str) -> Iterator[str]:
    while _is_folder(path := path.rpartition("/")[0]):
        yield path


def _encode(folder: str, entries: Mapping[str, Entry]) -> bytes:
    numbers: dict[str, int] = {}
    lines = []
    for path, entry in sorted(entries.items()):
        number = numbers.setdefault(entry.common, len(numbers))
        fields = [path[len(folder) + 1 :], number, *entry[:3], *entry[4:]]
        lines.append(json.dumps(fields, separators=(",", ":")))
    header = json.dumps({"version": VERSION, "common": list(numbers)})
    return gzip.compress("\n".join([header, *lines]).encode(), compresslevel=1, mtime=0)


def _decode(
    path: str, content: bytes, folder: str, within: list[str]
) -> Iterator[tuple[str, Entry]]:
    try:
        first, *lines = gzip.decompress(content).split(b"\n")
        header = json.loads(first)
    except (OSError, EOFError, zlib.error, ValueError):
        logging.warning(
            "The catalog %s is damaged, so it is not used. Run `dethost index` again.",
            redact_url(path),
        )
        return
    check_version(f"catalog {redact_url(path)}", header.get("version"), VERSION)
    # A source may be one of many small parts of a catalog, so the other lines are not parsed.
    if not any(f"{folder}/".startswith(f"{home}/") for home in within):
        names = [f"{home}/".removeprefix(f"{folder}/") for home in within]
        starts = tuple(json.dumps([name]).removesuffix('"]').encode() for name in names)
        lines = [line for line in lines if line.startswith(starts)]
    rows = json.loads(b"[%s]" % b",".join(lines))
    for name, number, stamp, sidecar, values, *index in rows:
        yield f"{folder}/{name}", Entry(stamp, sidecar, values, header["common"][number], *index)
