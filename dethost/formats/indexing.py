"""The work of `dethost index`: which files lack an entry or an index, and writing those."""

import contextlib
import functools
import os
import time
from collections.abc import Generator
from concurrent.futures import Executor
from typing import Any, NamedTuple

import google_crc32c
from absl import logging

from dethost.errors import ArgumentError, DataError
from dethost.formats.base import Format
from dethost.formats.catalog import MIN_TFDS_SHARDS, Catalogs, Entry
from dethost.formats.index import (
    TASK_BYTES,
    Index,
    IndexCache,
    IndexFormat,
    index_path,
    map_files,
    map_in_task,
)
from dethost.formats.registry import Listing
from dethost.formats.shards import UNCOUNTED, Shard, with_sidecars
from dethost.storage.files import store_for
from dethost.storage.store import Store, changed, redact_url

# A command that is killed loses the work of at most so long.
_SAVE_SECONDS = 60


class Outcome(NamedTuple):
    """The paths of all files' indexes, how many of them were up to date, and those of catalogs."""

    indexes: list[str]
    kept: int
    catalogs: list[str]


def write_indexes(listing: Listing, index_dir: str | None, executor: Executor | None) -> Outcome:
    """Brings the files' shared indexes and their catalog up to date."""
    format, store, listed, emptied = listing
    shards = list({shard.path: shard for shard in listed}.values())
    catalogs = Catalogs(format, store, shards, emptied, index_dir)
    is_cataloged = shards[0].length == UNCOUNTED or len(shards) >= MIN_TFDS_SHARDS
    done = dict(catalogs.current)
    kept = 0

    def save() -> list[str]:
        try:
            return catalogs.write(done) if is_cataloged else []
        except DataError as error:
            logging.warning("%s. To have a catalog, name another folder with --index-dir.", error)
            return []

    due = time.monotonic() + _SAVE_SECONDS
    try:
        entries = _entries(format, store, shards, dict(done), index_dir, executor)
        with contextlib.closing(entries):
            for shard, entry, is_kept in entries:
                done[shard.path] = entry
                kept += is_kept
                if time.monotonic() > due:
                    save()
                    due = time.monotonic() + _SAVE_SECONDS
    finally:
        written = save()
    indexed = shards if format.index_format else []
    paths = [index_path(shard, index_dir, done[shard.path].index_name) for shard in indexed]
    return Outcome(list(map(redact_url, paths)), kept, written)


def _entries(
    format: Format[Any],
    store: Store,
    shards: list[Shard],
    known: dict[str, Entry],
    index_dir: str | None,
    executor: Executor | None,
) -> Generator[tuple[Shard, Entry, bool], None, None]:
    """Yields finished entries, and whether the index of each was up to date."""
    unknown = [shard for shard in shards if shard.path not in known]
    describe = functools.partial(_describe, format, store)
    sizes = [shard.sidecar.size if shard.sidecar else 0 for shard in unknown]
    has_headers = type(format).describe is not Format.describe
    described = map_files(describe, unknown, sizes, executor) if has_headers else describe(unknown)
    for shard, entry in zip(unknown, described, strict=True):
        known[shard.path] = entry
        if not format.index_format:
            yield shard, entry, False
    if not format.index_format:
        return
    # Tokens are indexed in the dtype that their headers tell.
    format, _ = format.survey(store, [known[shard.path].applied_to(shard) for shard in shards])
    assert format.index_format
    target = store_for(index_dir) if index_dir else store
    indexed = [known[x.path].applied_to(x) for x in shards if known[x.path].index_name]
    paths = [index_path(shard, index_dir, shard.index_name) for shard in indexed]
    sizes = list(map(format.index_format.file_size, indexed))
    checksums = map_files(functools.partial(_checksums, target), paths, sizes, executor)
    pairs = zip(indexed, checksums, strict=True)
    intact = {x.path for x, checksum in pairs if checksum == known[x.path].index_checksum}
    write = functools.partial(_write_each, format.index_format, store, index_dir, target)
    files = [(shard, known[shard.path]) for shard in shards if shard.path not in intact]
    owners: dict[str, tuple[Shard, Entry]] = {}
    with contextlib.closing(map_files(write, files, [x.size for x, _ in files], executor)) as new:
        for shard in shards:
            entry = known[shard.path] if shard.path in intact else next(new)
            path = index_path(shard, index_dir, entry.index_name)
            owner, first = owners.setdefault(path, (shard, entry))
            if first.index_summary != entry.index_summary:
                raise ArgumentError(
                    f"{owner} and {shard} differ, but would share an index. Rename one, or leave "
                    "--index-dir out."
                )
            yield shard, entry, shard.path in intact


def _checksums(store: Store, paths: list[str]) -> list[int | None]:
    contents = store.read_optional(paths, lambda _: None, TASK_BYTES)
    return [None if content is None else google_crc32c.value(content) for content in contents]


def _describe(format: Format[Any], store: Store, shards: list[Shard]) -> list[Entry]:
    descriptions = format.describe(store, shards, is_stored=True)
    files = [] if format.index_format else with_sidecars(shards)  # A scan checks for itself.
    for file, version in zip(files, store.stat([file.path for file in files]), strict=True):
        if (version.size, version.tag) != (file.size, file.version.tag):
            raise changed(file.path)
    return list(map(Entry.of, shards, descriptions))


def _write_each(
    format: IndexFormat,
    store: Store,
    index_dir: str | None,
    target: Store,
    files: list[tuple[Shard, Entry]],
) -> list[Entry]:
    """Scans each file, writes its index, and adds that to its entry."""
    indexes = IndexCache(store, format, index_dir, target)

    def write(file: tuple[Shard, Entry]) -> Entry:
        shard, entry = file
        index = Index.build(format, store, shard)
        path = indexes.shared_path(index)
        target.write(path, [index.head])
        return entry._replace(
            length=index.shard.length,
            index_summary=index.shard.index_summary.hex(),
            index_name=os.path.basename(path),
            index_checksum=google_crc32c.value(index.head),
        )

    return map_in_task(write, files, store if store.is_remote else target)
