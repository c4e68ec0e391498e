"""Where indexes are found and kept: in `index_dir`, beside the data, or in the cache folder."""

import contextlib
import os
import struct
from collections.abc import Sequence

from absl import logging

from dethost.errors import DataError
from dethost.formats.index import VERSION, Index, IndexFormat, header_of, match_header
from dethost.formats.shards import UNCOUNTED, Shard, digest, digests_of_ends, file_set
from dethost.storage import cache
from dethost.storage.files import FileSet, store_for
from dethost.storage.store import Store, base_name, is_url
from dethost.util.progress import progress

FOLDER = "dethost_index"

_TAGGED_BYTES = 4096
_MAX_DOUBTED_BYTES = 1 << 30
_MAX_NAME_BYTES = 160


class IndexCache:
    """Finds the indexes of one format, and builds missing ones.

    A *shared* index lies in `index_dir` or beside the data. A *tag* in its name is a digest that
    tells shards of one name apart, and holds for copies of them. A loose file's index always has
    one, and that of a TFDS shard only where its plain name is taken.
    """

    def __init__(self, store: Store, format: IndexFormat, index_dir: str | None) -> None:
        self._store = store
        self._format = format
        self._is_loose = bool(format.suffix)
        self._index_dir = index_dir
        self._has_announced = False
        self._has_warned = False
        self._end_digests: dict[str, str] = {}

    def count(self, shards: Sequence[Shard]) -> list[Shard]:
        """Returns loose files with their lengths. Of a remote index, only the header is read."""
        return [index.shard for index in self.get(shards, shards)]

    def get(self, shards: Sequence[Shard], dataset: Sequence[Shard]) -> list[Index]:
        """Returns the indexes of some of a dataset's shards."""
        found = self._find(shards)
        # A file that is newer than its index may only have been copied, so few are scanned again.
        doubted = [n for n, index in enumerate(found) if index and _is_older(index, shards[n])]
        if sum(shards[number].size for number in doubted) <= _MAX_DOUBTED_BYTES:
            for number in doubted:
                found[number] = None
        missing = [number for number, index in enumerate(found) if index is None]
        if missing:
            self._announce(dataset)
            with progress("Indexing", sum(shards[n].size for n in missing), "B") as bar:
                for number in missing:
                    shards[number].check_unchanged(self._store)
                    found[number] = self.build(shards[number])
                    bar.update(shards[number].size)
        return [index for index in found if index is not None]

    def build(self, shard: Shard) -> Index:
        """Scans a shard, and keeps its index in a local `index_dir`, or else in the cache."""
        index = Index.build(self._format, self._store, shard)
        folder = self._index_dir
        if folder and not is_url(folder) and not os.path.exists(self._cache_path(shard)):
            try:
                path = self.shared_path(index)
                # One that is there may be in use for another shard, or for a copy of this one.
                if not os.path.exists(path):
                    return index.write(path)
            except DataError as error:
                logging.info("%s Using the cache folder instead.", error)
        return self._keep(index)

    def shared_path(self, index: Index) -> str:
        """Returns where to share an index so that it is found, and replaces no other shard's."""
        (plain,) = self._paths([index.shard], self._index_dir, is_tagged=False)
        if not self._index_dir or self._is_loose:
            return plain
        (tagged,) = self._paths([index.shard], self._index_dir, is_tagged=True)
        store = store_for(self._index_dir)
        at_plain, at_tagged = store.read_optional([plain, tagged], _log_absent, 2 * len(index.head))
        entries = slice(self._format.header_size, None)
        is_free = at_plain is None or at_plain[entries] == index.head[entries]
        return plain if is_free and at_tagged is None else tagged

    def _find(self, shards: Sequence[Shard]) -> list[Index | None]:
        # The cache goes first: it holds the rebuilt index where a shared one proved stale.
        found = [self._open(self._cache_path(shard), shard, is_cached=True) for shard in shards]
        for folder, is_tagged in self._shared_places():
            missing = [number for number, index in enumerate(found) if index is None]
            shared = self._find_shared([shards[number] for number in missing], folder, is_tagged)
            for number, index in zip(missing, shared, strict=True):
                found[number] = index
        return found

    def _shared_places(self) -> list[tuple[str | None, bool]]:
        """Returns each folder to search, and whether for tagged names. None is beside the data."""
        places: list[tuple[str | None, bool]] = []
        if self._index_dir:
            places.append((self._index_dir, True))
            if not self._is_loose:
                places.append((self._index_dir, False))
        return [*places, (None, False)]

    def _find_shared(
        self, shards: Sequence[Shard], folder: str | None, is_tagged: bool
    ) -> list[Index | None]:
        paths = self._paths(shards, folder, is_tagged)
        if not paths or not is_url(paths[0]):
            return [self._open(*pair, is_cached=False) for pair in zip(paths, shards, strict=True)]
        store = store_for(folder) if folder else self._store
        if shards[0].length == UNCOUNTED:
            return self._fetch_headers(store, paths, shards)
        return self._download(store, paths, shards)

    def _fetch_headers(
        self, store: Store, paths: list[str], shards: Sequence[Shard]
    ) -> list[Index | None]:
        sizes = [version.size if version else 0 for version in store.stat_if_exists(paths)]
        heads = FileSet(store, paths, sizes).heads(self._format.header_size)
        return [
            self._match(path, head, size, shard, is_cached=False)
            for path, head, size, shard in zip(paths, heads, sizes, shards, strict=True)
        ]

    def _download(
        self, store: Store, paths: list[str], shards: Sequence[Shard]
    ) -> list[Index | None]:
        expected_bytes = sum(map(self._format.file_size, shards))
        contents = store.read_optional(paths, _log_absent, expected_bytes)
        found: list[Index | None] = []
        for path, shard, content in zip(paths, shards, contents, strict=True):
            if content and self._match(path, content, len(content), shard, is_cached=False):
                # With this shard's version in its header, by which the cache knows it.
                local = header_of(shard) + content[self._format.header_size :]
                found.append(self._keep(Index(self._format, shard, local)))
            else:
                found.append(None)
        return found

    def _open(self, path: str, shard: Shard, *, is_cached: bool) -> Index | None:
        try:
            with open(path, "rb", buffering=0) as file:
                head = file.read(self._format.header_size)
                size = os.fstat(file.fileno()).st_size
        except OSError:
            return None
        return self._match(path, head, size, shard, is_cached=is_cached)

    def _match(
        self, path: str, head: bytes, size: int, shard: Shard, *, is_cached: bool
    ) -> Index | None:
        counted = match_header(self._format, path, head, size, shard, is_cached=is_cached)
        return None if counted is None else Index(self._format, counted, head, path)

    def _paths(self, shards: Sequence[Shard], folder: str | None, is_tagged: bool) -> list[str]:
        paths = []
        for shard, tag in zip(shards, self._tags(shards, is_tagged), strict=True):
            name = base_name(shard.path)
            if self._is_loose and len(os.fsencode(name)) > _MAX_NAME_BYTES:
                name = digest(os.fsencode(name))
            beside = os.path.join(os.path.dirname(shard.path), FOLDER)
            paths.append(os.path.join(folder or beside, f"{name}{tag}.index"))
        return paths

    def _tags(self, shards: Sequence[Shard], is_tagged: bool) -> list[str]:
        if self._is_loose:
            new = [shard for shard in shards if shard.path not in self._end_digests]
            for shard, ends in zip(new, digests_of_ends(self._store, new), strict=True):
                self._end_digests[shard.path] = ends
            return [f".{self._end_digests[shard.path]}{self._format.suffix}" for shard in shards]
        if not is_tagged:
            return [""] * len(shards)
        tails = file_set(self._store, shards).tails(_TAGGED_BYTES)
        return [
            "." + digest(struct.pack("<QQ", shard.length, shard.size) + tail)
            for shard, tail in zip(shards, tails, strict=True)
        ]

    def _cache_path(self, shard: Shard) -> str:
        return cache.path_for("indexes", shard.path, f"{self._format.suffix}.v{VERSION}.index")

    def _keep(self, index: Index) -> Index:
        try:
            return index.write(self._cache_path(index.shard))
        except DataError as error:
            if not self._has_warned:
                logging.warning(
                    "%s. The indexes stay in memory, and the next run builds them again. Set "
                    "DETHOST_CACHE_DIR to a writable folder, or run `dethost index`.",
                    error,
                )
            self._has_warned = True
            return index

    def _announce(self, shards: Sequence[Shard]) -> None:
        """Runs before the first index is built."""
        if self._has_announced:
            return
        self._has_announced = True
        cache.remove_abandoned("indexes")
        if self._store.is_remote:
            folder = str(shards[0]).rsplit("/", 1)[0]
            logging.warning(
                "There are no indexes beside %s. To build them, each host downloads every shard "
                "that it uses: up to %.1f MB in %d shards. `dethost index %s` does that once, for "
                "all hosts and runs.",
                folder,
                sum(shard.size for shard in shards) / 1e6,
                len(shards),
                folder,
            )


def _is_older(index: Index, shard: Shard) -> bool:
    """Whether a local file that is yet to be counted was written after this index."""
    if shard.length != UNCOUNTED or is_url(shard.path) or index.head == header_of(index.shard):
        return False
    with contextlib.suppress(OSError):
        return os.stat(str(index.path)).st_mtime_ns < shard.version.tag
    return False


def _log_absent(error: DataError) -> None:
    logging.info("%s. The index counts as absent.", error)
