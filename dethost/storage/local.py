"""Files on this machine."""

import contextlib
import errno
import os
import stat
import uuid
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from dethost.errors import DataError
from dethost.storage import batched
from dethost.storage.descriptors import OpenFiles, open_descriptor
from dethost.storage.stores import (
    ForbiddenError,
    MissingError,
    OnForbidden,
    Ranges,
    Stamp,
    changed,
    unreadable,
)
from dethost.util.threads import stop_if_cancelled
from dethost.util.vectors import Ints, runs

PARTIAL = ".partial"
_WITHOUT_LINKS = (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP, errno.EMLINK)


class LocalStore:
    """Reads any number of files under any descriptor limit.

    It never maps a file, since reading a mapped file that has shrunk kills the process.
    """

    is_remote = False
    can_create = True

    def __init__(self) -> None:
        self._files = OpenFiles()

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        return self._files.kept_open()

    def stamps(self, paths: Sequence[str]) -> list[Stamp]:
        return list(map(_stamp, paths))

    def stamp_if_there(self, paths: Sequence[str]) -> list[Stamp | None]:
        return list(map(_stamp_if_there, paths))

    def read(self, ranges: Ranges) -> bytes:
        if batched.suits(ranges):
            # Nobody sees these bytes before the system has filled them, which saves a copy.
            content = bytes(int(ranges.lengths.sum()))
            offsets = ranges.lengths.cumsum() - ranges.lengths
            if self.read_into(ranges, np.frombuffer(content, np.uint8), offsets):
                return content
        parts = []
        for file, run in runs(ranges.files):
            path, size = ranges.paths[file], ranges.sizes[file]
            parts += _read_singly(path, size, ranges.starts[run], ranges.lengths[run])
        return b"".join(parts)

    def read_into(self, ranges: Ranges, target: np.ndarray, offsets: Ints) -> bool:
        """Reads a group of files in each submission. False means that `read` must do it."""
        if not batched.suits(ranges):
            return False
        reads = batched.Reads(ranges, target, offsets)
        paths, done = [ranges.paths[file] for file in reads.files], 0
        with contextlib.closing(self._files.in_groups(paths)) as groups:
            for descriptors in groups:
                stop_if_cancelled()
                if not reads.perform(done, descriptors):
                    return False
                done += len(descriptors)
        return reads.are_whole()

    def read_optional(
        self, paths: Sequence[str], on_forbidden: OnForbidden = None, expected_bytes: int = 0
    ) -> list[bytes | None]:
        return [_contents(path, on_forbidden) for path in paths]

    def children(self, folder: str) -> dict[str, bool]:
        try:
            with os.scandir(folder) as entries:
                return {entry.name: entry.is_symlink() or entry.is_dir() for entry in entries}
        except NotADirectoryError:
            return {}
        except OSError as error:
            raise unreadable(folder, error) from error

    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        with _partial(path) as partial:
            with open(partial, "wb") as file:
                file.writelines(chunks)
            os.replace(partial, path)

    def create(self, path: str, chunks: Iterable[bytes]) -> bool:
        with _partial(path) as partial:
            with open(partial, "wb") as file:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
            try:
                os.link(partial, path)
            except OSError as error:
                if os.path.exists(path):
                    return False
                if error.errno not in _WITHOUT_LINKS:
                    raise
                os.rename(partial, path)  # As on a mounted bucket.
            return True


@contextlib.contextmanager
def _partial(path: str) -> Iterator[str]:
    partial = f"{path}.{uuid.uuid4().hex[:12]}{PARTIAL}"
    try:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        yield partial
    except OSError as error:
        raise DataError(f"{path} cannot be written: {error}") from error
    finally:
        with contextlib.suppress(OSError):
            os.remove(partial)


def _stamp(path: str) -> Stamp:
    try:
        status = os.stat(path)
    except OSError as error:
        raise unreadable(path, error) from error
    is_folder = stat.S_ISDIR(status.st_mode)
    return Stamp(status.st_size, status.st_mtime_ns % 2**64, status.st_ctime_ns, 0, is_folder)


def _stamp_if_there(path: str) -> Stamp | None:
    with contextlib.suppress(MissingError, ForbiddenError):
        return _stamp(path)
    return None


def _contents(path: str, on_forbidden: OnForbidden) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        if on_forbidden and isinstance(error, PermissionError):
            on_forbidden(unreadable(path, error))
            return None
        raise unreadable(path, error) from error


def _read_singly(path: str, size: int, starts: np.ndarray, lengths: np.ndarray) -> list[bytes]:
    descriptor = open_descriptor(path)
    try:
        pread = getattr(os, "pread", _seek_and_read)
        parts = list(map(pread, [descriptor] * len(starts), lengths.tolist(), starts.tolist()))
        size_now = os.lseek(descriptor, 0, os.SEEK_END)
    except OSError as error:
        raise unreadable(path, error) from error
    finally:
        os.close(descriptor)
    if size_now != size or sum(map(len, parts)) != lengths.sum():
        raise changed(path)
    return parts


def _seek_and_read(descriptor: int, length: int, start: int) -> bytes:
    os.lseek(descriptor, start, os.SEEK_SET)
    return os.read(descriptor, length)
