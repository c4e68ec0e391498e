"""The user's cache folder, which holds indexes and copies of remote shards."""

import contextlib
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
    for entry in _entries(kind):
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
    copies = [entry for entry in _entries("shards") if not entry.path.endswith(PARTIAL)]
    total = size + sum(entry.size for entry in copies)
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


def _entries(kind: str) -> list[_Entry]:
    """Lists a subfolder, oldest first. Other processes may be removing its files meanwhile."""
    entries = []
    with contextlib.suppress(OSError), os.scandir(_folder(kind)) as listing:
        for file in listing:
            with contextlib.suppress(OSError):
                status = file.stat()
                entries.append(_Entry(status.st_mtime, status.st_size, file.path))
    return sorted(entries)


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.remove(path)
