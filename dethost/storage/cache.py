"""The user's cache folder."""

import contextlib
import hashlib
import os
import time

import platformdirs

from dethost.storage.local import PARTIAL, LocalStore
from dethost.storage.store import FileVersion, Ranges, Store, changed, is_url, redact_url
from dethost.util import arguments

_ABANDONED_SECONDS = 3600
_DOWNLOAD_CHUNK = 8 << 20


def folder(kind: str) -> str:
    root = os.environ.get("DETHOST_CACHE_DIR") or platformdirs.user_cache_dir("dethost")
    return os.path.join(os.path.expanduser(root), kind)


def path_for(kind: str, original: str, suffix: str) -> str:
    place = redact_url(original) if is_url(original) else os.path.realpath(original)
    digest = hashlib.sha256(os.fsencode(place)).hexdigest()[:24]
    return os.path.join(folder(kind), f"{os.path.basename(place)[-120:]}.{digest}{suffix}")


def _entries(kind: str) -> list[tuple[float, int, str]]:
    entries = []
    with contextlib.suppress(OSError), os.scandir(folder(kind)) as listing:
        for entry in listing:
            with contextlib.suppress(OSError):
                entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    return sorted(entries)


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.remove(path)


def remove_abandoned(kind: str) -> None:
    """Removes what processes left behind that were killed while writing."""
    for written, _, path in _entries(kind):
        if path.endswith(PARTIAL) and written < time.time() - _ABANDONED_SECONDS:
            _remove(path)


def local_copy(store: Store, url: str, stamp: FileVersion, owner: str = "") -> str:
    """Returns the path of a whole remote shard, after evicting the least recently used ones.

    A copy is shared by those who name the same `owner`.
    """
    path = path_for("shards", url, f".{stamp.tag:x}{owner}")
    with contextlib.suppress(OSError):
        if os.path.getsize(path) == stamp.size:
            os.utime(path)
            return path
    remove_abandoned("shards")
    copies = [entry for entry in _entries("shards") if not entry[2].endswith(PARTIAL)]
    excess = sum(size for _, size, _ in copies) + stamp.size
    excess -= arguments.from_environment("DETHOST_SHARD_CACHE_BYTES", 16 << 30)
    for _, size, oldest in copies:
        if excess > 0:
            _remove(oldest)
            excess -= size

    def download(start: int) -> bytes:
        starts = range(start, min(stamp.size, start + 8 * _DOWNLOAD_CHUNK), _DOWNLOAD_CHUNK)
        lengths = [min(_DOWNLOAD_CHUNK, stamp.size - each) for each in starts]
        content = store.read(Ranges.of(url, stamp.size, starts, lengths))
        if store.stat([url]) != [stamp]:
            raise changed(url)
        return content

    LocalStore().write(path, map(download, range(0, stamp.size, 8 * _DOWNLOAD_CHUNK)))
    return path
