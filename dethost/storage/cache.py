"""The user's cache folder, which holds indexes and copies of remote shards."""

import contextlib
import functools
import hashlib
import os
import time
from collections.abc import Iterator
from typing import NamedTuple

import platformdirs

from dethost.storage.local import PARTIAL, LocalStore
from dethost.storage.store import FileVersion, Ranges, Store, changed, is_url, redact_url
from dethost.util import arguments

_ABANDONED_SECONDS = 3600
_REQUEST_BYTES = 8 << 20
# A download holds this much in memory at a time.
_CHUNK_BYTES = 8 * _REQUEST_BYTES
# A process looks through the copies once for each such part of the limit that it downloads.
_LOOKS_PER_LIMIT = 256

# By folder and limit, the bytes that this process may add before it looks again.
_room: dict[tuple[str, int], int] = {}


class _Entry(NamedTuple):
    modified: float
    size: int
    path: str


def path_for(kind: str, original: str, suffix: str) -> str:
    """Returns where the cache's subfolder `kind` keeps what was made from the file `original`."""
    location = redact_url(original) if is_url(original) else os.path.realpath(original)
    name = os.path.basename(location)[-120:]
    digest = hashlib.sha256(os.fsencode(location)).hexdigest()[:24]
    return os.path.join(_folder(kind), f"{name}.{digest}{suffix}")


def remove_abandoned(kind: str) -> None:
    """Removes the partial files of processes that were killed while writing."""
    _remove_abandoned_once(_folder(kind), time.time() // _ABANDONED_SECONDS)


@functools.cache
def _remove_abandoned_once(folder: str, period: float) -> None:
    for entry in _entries(folder):
        if entry.path.endswith(PARTIAL) and entry.modified < time.time() - _ABANDONED_SECONDS:
            _remove(entry.path)


def local_copy(store: Store, url: str, version: FileVersion, owner: str = "") -> str:
    """Returns the path of a copy of a remote shard, which it downloads if need be.

    Callers share a copy if they give the same `owner`.
    """
    path = path_for("shards", url, f".{version.tag:x}{owner}")
    with contextlib.suppress(OSError):
        if os.path.getsize(path) == version.size:
            os.utime(path)  # Eviction goes by this time.
            return path
    _make_room(version.size)
    LocalStore().write(path, _download(store, url, version))
    return path


def _make_room(size: int) -> None:
    """Evicts the least recently used shards, until `size` more bytes fit under the limit."""
    remove_abandoned("shards")
    limit = arguments.from_environment("DETHOST_SHARD_CACHE_BYTES", 16 << 30)
    folder = _folder("shards")
    room = _room.get((folder, limit), 0)
    if size <= room:
        _room[folder, limit] = room - size
        return
    room = _room[folder, limit] = limit // _LOOKS_PER_LIMIT
    copies = [entry for entry in _entries(folder) if not entry.path.endswith(PARTIAL)]
    total = size + room + sum(entry.size for entry in copies)
    for entry in copies:
        if total <= limit:
            break
        _remove(entry.path)
        total -= entry.size


def _download(store: Store, url: str, version: FileVersion) -> Iterator[bytes]:
    for first in range(0, version.size, _CHUNK_BYTES):
        stop = min(first + _CHUNK_BYTES, version.size)
        starts = range(first, stop, _REQUEST_BYTES)
        lengths = [min(_REQUEST_BYTES, stop - start) for start in starts]
        content = store.read(Ranges.of(url, version.size, starts, lengths))
        if store.stat([url]) != [version]:
            raise changed(url)
        yield content


def _folder(kind: str) -> str:
    root = os.environ.get("DETHOST_CACHE_DIR") or platformdirs.user_cache_dir("dethost")
    return os.path.join(os.path.expanduser(root), kind)


def _entries(folder: str) -> list[_Entry]:
    """Lists a subfolder, oldest first. Other processes may be removing its files meanwhile."""
    entries = []
    with contextlib.suppress(OSError), os.scandir(folder) as listing:
        for file in listing:
            with contextlib.suppress(OSError):
                status = file.stat()
                entries.append(_Entry(status.st_mtime, status.st_size, file.path))
    return sorted(entries)


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.remove(path)
