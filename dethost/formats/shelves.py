"""Where indexes are found and kept: in `index_dir`, beside the data, or in the cache."""

import contextlib
import hashlib
import os
import struct
from collections.abc import Sequence

from absl import logging

from dethost.errors import DataError
from dethost.formats.index import VERSION, Index, IndexFormat, described, header
from dethost.formats.shards import UNCOUNTED, Shard, files_of
from dethost.storage import cache
from dethost.storage.files import FileSet, store_for
from dethost.storage.store import Store, base_name, is_url, redact_url
from dethost.util.progress import progress

FOLDER = "dethost_index"

_TAGGED_BYTES = 4096
_SAMPLED_BYTES = 16 << 10
_SAMPLED_AT_ONCE = 1024
_MOST_DOUBTED_BYTES = 1 << 30
_LONGEST_NAME = 160


def samples(store: Store, shards: Sequence[Shard]) -> list[str]:
    """Returns a digest of each file's size and of both its ends."""
    digests = []
    for start in range(0, len(shards), _SAMPLED_AT_ONCE):
        files = files_of(store, shards[start : start + _SAMPLED_AT_ONCE])
        ends = files.heads(_SAMPLED_BYTES), files.tails(_SAMPLED_BYTES)
        for size, head, tail in zip(files.sizes, *ends, strict=True):
            digests.append(_tag(struct.pack("<Q", size) + head + tail))
    return digests


def _tag(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _is_older(index: Index, shard: Shard) -> bool:
    """Whether a local file that is yet to be counted was written after this index."""
    if shard.length != UNCOUNTED or is_url(shard.path) or index.head == header(index.shard):
        return False
    with contextlib.suppress(OSError):
        return os.stat(str(index.path)).st_mtime_ns < shard.version.tag
    return False


def _note(error: DataError) -> None:
    logging.info("%s. The index counts as absent.", error)


class Indexes:
    """Finds the indexes of one kind, and builds missing ones."""

    def __init__(self, store: Store, kind: IndexFormat, index_dir: str | None) -> None:
        self._store, self._kind, self._index_dir = store, kind, index_dir
        self._has_announced = self._has_warned = False
        self._samples: dict[str, str] = {}

    def _paths(self, shards: Sequence[Shard], folder: str | None, is_tagged: bool) -> list[str]:
        """A tag tells shards of one name apart, and holds for copies of them."""
        tags = [""] * len(shards)
        if self._kind.suffix:
            new = [shard for shard in shards if shard.path not in self._samples]
            self._samples.update(zip((s.path for s in new), samples(self._store, new), strict=True))
            tags = [f".{self._samples[shard.path]}{self._kind.suffix}" for shard in shards]
        elif is_tagged:
            tails = files_of(self._store, shards).tails(_TAGGED_BYTES)
            numbers = (struct.pack("<QQ", shard.length, shard.version.size) for shard in shards)
            tags = [f".{_tag(b''.join(pair))}" for pair in zip(numbers, tails, strict=True)]
        return [
            os.path.join(
                folder or os.path.join(os.path.dirname(shard.path), FOLDER),
                f"{self._name_of(shard)}{tag}.index",
            )
            for shard, tag in zip(shards, tags, strict=True)
        ]

    def _name_of(self, shard: Shard) -> str:
        name = base_name(shard.path)
        if not self._kind.suffix or len(os.fsencode(name)) <= _LONGEST_NAME:
            return name
        return _tag(os.fsencode(name))

    def _shelves(self) -> list[tuple[str | None, bool]]:
        own = [(self._index_dir, True), (self._index_dir, False)] if self._index_dir else []
        return [*own[: 1 if self._kind.suffix else 2], (None, False)]

    def place_for(self, index: Index) -> str:
        """Returns where to share an index so that it is found, and replaces no other shard's."""
        (plain,) = self._paths([index.shard], self._index_dir, is_tagged=False)
        if not self._index_dir or self._kind.suffix:
            return plain
        (tagged,) = self._paths([index.shard], self._index_dir, is_tagged=True)
        store, size = store_for(self._index_dir), self._kind.header_size
        at_plain, at_tagged = store.read_optional([plain, tagged], _note, 2 * len(index.head))
        is_free = at_plain is None or at_plain[size:] == index.head[size:]
        return plain if is_free and at_tagged is None else tagged

    def counted(self, shards: Sequence[Shard]) -> list[Shard]:
        """Returns loose files with their lengths. Of a remote index, only the header is read."""
        return [index.shard for index in self.get(shards, shards)]

    def get(self, shards: Sequence[Shard], among: Sequence[Shard]) -> list[Index]:
        """Returns the indexes of some of a dataset's shards."""
        found = self._find(shards)
        # Newer than its index, a file may only have been copied, so not much is scanned for that.
        doubted = {n for n, index in enumerate(found) if index and _is_older(index, shards[n])}
        if sum(shards[number].version.size for number in doubted) <= _MOST_DOUBTED_BYTES:
            found = [None if n in doubted else index for n, index in enumerate(found)]
        missing = sum(s.version.size for s, index in zip(shards, found, strict=True) if not index)
        if missing:
            self._announce(among)
        indexes = []
        with progress("Indexing", missing, "B") if missing else contextlib.nullcontext() as bar:
            for shard, index in zip(shards, found, strict=True):
                if not index:
                    shard.check_unchanged(self._store)
                indexes.append(index or self.build(shard))
                if bar is not None and not index:
                    bar.update(shard.version.size)
        return indexes

    def _announce(self, shards: Sequence[Shard]) -> None:
        if self._has_announced:
            return
        self._has_announced = True
        cache.remove_abandoned("indexes")
        if self._store.is_remote:
            folder = redact_url(shards[0].path).rsplit("/", 1)[0]
            logging.warning(
                "There are no indexes beside %s. To build them, each host downloads every shard "
                "that it uses: up to %.1f MB in %d shards. `dethost index %s` does that once, for "
                "all hosts and runs.",
                *(folder, sum(shard.version.size for shard in shards) / 1e6, len(shards), folder),
            )

    def _find(self, shards: Sequence[Shard]) -> list[Index | None]:
        # The cache goes first: it holds the rebuilt index where a shared one proved stale.
        found = [self._open(self._cache_path(shard), shard, is_cached=True) for shard in shards]
        for folder, is_tagged in self._shelves():
            missing = [number for number, index in enumerate(found) if index is None]
            shared = self._shared([shards[number] for number in missing], folder, is_tagged)
            for number, index in zip(missing, shared, strict=True):
                found[number] = index
        return found

    def _shared(
        self, shards: Sequence[Shard], folder: str | None, is_tagged: bool
    ) -> list[Index | None]:
        kind, paths = self._kind, self._paths(shards, folder, is_tagged)
        if not paths or not is_url(paths[0]):
            return [self._open(*pair, is_cached=False) for pair in zip(paths, shards, strict=True)]
        store = store_for(folder) if folder else self._store
        if shards[0].length == UNCOUNTED:
            return self._headers(store, paths, shards)
        contents = store.read_optional(paths, _note, sum(map(kind.file_size, shards)))
        return [
            self._keep(Index(kind, shard, header(shard) + content[kind.header_size :]))
            if content and described(kind, path, content, len(content), shard, is_cached=False)
            else None
            for path, shard, content in zip(paths, shards, contents, strict=True)
        ]

    def _headers(
        self, store: Store, paths: list[str], shards: Sequence[Shard]
    ) -> list[Index | None]:
        sizes = [stamp.size if stamp else 0 for stamp in store.stat_if_exists(paths)]
        heads = FileSet(store, paths, sizes).heads(self._kind.header_size)
        found: list[Index | None] = []
        for path, head, size, shard in zip(paths, heads, sizes, shards, strict=True):
            counted = described(self._kind, path, head, size, shard, is_cached=False)
            found.append(counted and Index(self._kind, counted, head, path))
        return found

    def _open(self, path: str, shard: Shard, *, is_cached: bool) -> Index | None:
        try:
            with open(path, "rb", buffering=0) as file:
                head, size = file.read(self._kind.header_size), os.fstat(file.fileno()).st_size
        except OSError:
            return None
        counted = described(self._kind, path, head, size, shard, is_cached=is_cached)
        return counted and Index(self._kind, counted, head, path)

    def _cache_path(self, shard: Shard) -> str:
        return cache.path_for("indexes", shard.path, f"{self._kind.suffix}.v{VERSION}.index")

    def build(self, shard: Shard) -> Index:
        index, folder = Index.built(self._kind, self._store, shard), self._index_dir
        if folder and not is_url(folder) and not os.path.exists(self._cache_path(shard)):
            try:
                # One that is there may be in use for another shard, or for a copy of this one.
                if not os.path.exists(own := self.place_for(index)):
                    return index.written_to(own)
            except DataError as error:
                logging.info("%s Using the cache folder instead.", error)
        return self._keep(index)

    def _keep(self, index: Index) -> Index:
        try:
            return index.written_to(self._cache_path(index.shard))
        except DataError as error:
            if not self._has_warned:
                logging.warning(
                    "%s. The indexes stay in memory, and the next run builds them again. Set "
                    "DETHOST_CACHE_DIR to a writable folder, or run `dethost index`.",
                    error,
                )
            self._has_warned = True
            return index
