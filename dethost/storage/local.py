"""Files on this machine."""

import contextlib
import errno
import itertools
import os
import stat
import uuid
from collections.abc import Generator, Iterable, Iterator, Sequence

import numpy as np

from dethost.errors import DataError
from dethost.storage import linux_aio
from dethost.storage.store import (
    FileVersion,
    ForbiddenError,
    MissingError,
    OnForbidden,
    Ranges,
    changed,
    unreadable,
)
from dethost.util.threads import stop_if_cancelled
from dethost.util.vectors import Ints, runs

# Those below are left to the program, since `select` takes no others.
_FIRST_KEPT = 1024
_MOST_AT_ONCE = 64
# The n-th thread at work takes 1 / (8 n) of the process's descriptors, and 16 take under half.
_SHARE_AT_ONCE = 8
_at_work: list[None] = []


def open_descriptor(path: str) -> int:
    try:
        return os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    except OSError as error:
        raise unreadable(path, error) from error


class _Kept:
    """A descriptor that closes when the last thread lets go of it."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self._close = descriptor, os.close

    def __del__(self) -> None:
        self._close(self.descriptor)


class OpenFiles:
    """Opens files on Linux. Those that it keeps take up to half of the descriptors above 1024."""

    def __init__(self) -> None:
        self._users: list[None] = []
        self._kept: dict[str, _Kept] = {}
        self._folders: dict[str, object] = {}

    @contextlib.contextmanager
    def kept_open(self) -> Iterator[None]:
        self._users.append(None)
        try:
            yield
        finally:
            self._users.pop()
            if not self._users:
                self._kept, self._folders = {}, {}

    def in_groups(self, paths: Sequence[str]) -> Generator[list[int], None, None]:
        """Yields the files' descriptors. A group is open until the next is asked for."""
        # Deleting or replacing a file changes its folder, and one look at that serves them all.
        if any(_state(folder) != state for folder, state in self._folders.copy().items()):
            self._kept, self._folders = {}, {}
        kept, folders = self._kept, self._folders
        limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 0
        room = (limit - _FIRST_KEPT) // 2 if self._users else 0
        group: list[int] = []
        opened: list[int] = []
        _at_work.append(None)
        try:
            at_once = min(max(limit // (_SHARE_AT_ONCE * len(_at_work)), 1), _MOST_AT_ONCE)
            for path in paths:
                if path in kept:
                    group.append(kept[path].descriptor)
                    continue
                if len(opened) == at_once:
                    yield group
                    group = []
                    _close(opened)
                opened.append(open_descriptor(path))
                group.append(opened[-1])
                if len(kept) < room:
                    _keep(path, opened[-1], kept, folders, room)
            yield group
        finally:
            _at_work.pop()
            _close(opened)


def _keep(
    path: str, descriptor: int, kept: dict[str, _Kept], folders: dict[str, object], room: int
) -> None:
    import fcntl

    with contextlib.suppress(OSError):
        twin = _Kept(fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _FIRST_KEPT))
        target = os.readlink(f"/proc/self/fd/{descriptor}")
        for folder in {os.path.dirname(path), os.path.dirname(target)}:
            if folder not in folders:
                folders[folder] = _state(folder)
        if twin.descriptor < _FIRST_KEPT + room:
            kept.setdefault(path, twin)


def _close(descriptors: list[int]) -> None:
    """Empties the list first, so that an interrupt cannot have one closed twice."""
    ordered = sorted(descriptors)
    descriptors.clear()
    for _, pairs in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [descriptor for _, descriptor in pairs]
        os.closerange(run[0], run[-1] + 1)


def _state(folder: str) -> object:
    try:
        status = os.stat(folder or ".")
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns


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

    def stat(self, paths: Sequence[str]) -> list[FileVersion]:
        return list(map(_stamp, paths))

    def stat_if_exists(self, paths: Sequence[str]) -> list[FileVersion | None]:
        return list(map(_stat_if_exists, paths))

    def read(self, ranges: Ranges) -> bytes:
        if linux_aio.suits(ranges):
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
        if not linux_aio.suits(ranges):
            return False
        reads = linux_aio.Reads(ranges, target, offsets)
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


def _stamp(path: str) -> FileVersion:
    try:
        status = os.stat(path)
    except OSError as error:
        raise unreadable(path, error) from error
    is_folder = stat.S_ISDIR(status.st_mode)
    return FileVersion(status.st_size, status.st_mtime_ns % 2**64, status.st_ctime_ns, 0, is_folder)


def _stat_if_exists(path: str) -> FileVersion | None:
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
