"""The store for files on this machine, and its handling of file descriptors."""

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
    FOLDER,
    FileVersion,
    ForbiddenError,
    Listing,
    MissingError,
    OnForbidden,
    Ranges,
    changed,
    unreadable,
)
from dethost.util.threads import stop_if_cancelled
from dethost.util.vectors import Ints, runs, starts_of

# The suffix of a file that is still being written.
PARTIAL = ".partial"

# What `os.link` fails with on a file system that has no hard links.
_NO_HARD_LINKS = (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP, errno.EMLINK)
# Lower descriptors are left to the program, since `select` takes no others.
_MIN_KEPT_DESCRIPTOR = 1024
_MAX_GROUP_SIZE = 64
# The n-th thread at work takes 1 / (8 n) of the process's descriptors, so 16 take under half.
_GROUP_DIVISOR = 8

# An item for each thread that has a group of files open. A list counts without a lock.
_active_threads: list[None] = []


class LocalStore:
    """The `Store` for local paths. It reads any number of files under any descriptor limit.

    It never maps a file, since reading a mapped file that has shrunk kills the process.
    """

    is_remote = False
    can_create = True

    def __init__(self) -> None:
        # An item for each open `kept_open` context.
        self._users: list[None] = []
        # Replaced and never emptied, since another thread may still be reading from its files.
        self._kept = _KeptFiles()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return LocalStore, ()

    @contextlib.contextmanager
    def kept_open(self) -> Iterator[None]:
        """Within this, Linux keeps files open, on up to half of the descriptors above 1024."""
        self._users.append(None)
        try:
            yield
        finally:
            self._users.pop()
            if not self._users:
                self._kept = _KeptFiles()

    def stat(self, paths: Sequence[str]) -> list[FileVersion]:
        return list(map(_stat, paths))

    def stat_if_exists(self, paths: Sequence[str]) -> list[FileVersion | None]:
        return list(map(_stat_if_exists, paths))

    def require(self, path: str, version: FileVersion) -> None:
        pass

    def read(self, ranges: Ranges) -> bytes:
        if linux_aio.suits(ranges):
            # Nobody sees these bytes before the system has filled them, which saves a copy.
            content = bytes(int(ranges.lengths.sum()))
            if self.read_into(ranges, np.frombuffer(content, np.uint8), starts_of(ranges.lengths)):
                return content
        parts = []
        for file, run in runs(ranges.files):
            path = ranges.paths[file]
            parts += _pread_each(path, ranges.sizes[file], ranges.starts[run], ranges.lengths[run])
        return b"".join(parts)

    def read_pieces(self, ranges: Ranges) -> list[bytes]:
        return [self.read(ranges)]

    def read_into(self, ranges: Ranges, target: np.ndarray, offsets: Ints) -> bool:
        """Tries to read each range to its offset in `target`, through `io_submit`.

        If this returns False, the caller must use `read`, which also reports any fault.
        """
        if not linux_aio.suits(ranges):
            return False
        reads = linux_aio.Reads(ranges, target, offsets)
        paths = [ranges.paths[file] for file in reads.files]
        files_done = 0
        with contextlib.closing(self._open_in_groups(paths)) as groups:
            for descriptors in groups:
                stop_if_cancelled()
                if not reads.perform(files_done, descriptors):
                    return False
                files_done += len(descriptors)
        return reads.are_complete()

    def _open_in_groups(self, paths: Sequence[str]) -> Generator[list[int], None, None]:
        """Yields the files' descriptors in order. A group is open until the next is asked for."""
        if self._kept.may_be_stale():
            self._kept = _KeptFiles()
        kept = self._kept
        limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 0
        max_kept = (limit - _MIN_KEPT_DESCRIPTOR) // 2 if self._users else 0
        group: list[int] = []
        opened: list[int] = []
        _active_threads.append(None)
        try:
            share = limit // (_GROUP_DIVISOR * len(_active_threads))
            max_opened = min(max(share, 1), _MAX_GROUP_SIZE)
            for path in paths:
                if path in kept.files:
                    group.append(kept.files[path].descriptor)
                    continue
                if len(opened) == max_opened:
                    yield group
                    group = []
                    _close_all(opened)
                opened.append(_open(path))
                group.append(opened[-1])
                if len(kept.files) < max_kept:
                    kept.add(path, opened[-1], max_kept)
            yield group
        finally:
            _active_threads.pop()
            _close_all(opened)

    def read_optional(
        self, paths: Sequence[str], on_forbidden: OnForbidden = None, expected_bytes: int = 0
    ) -> list[bytes | None]:
        return [_read_optional(path, on_forbidden) for path in paths]

    def children(self, folder: str) -> Listing:
        try:
            with os.scandir(folder) as entries:
                return {entry.name: FOLDER if _may_be_folder(entry) else None for entry in entries}
        except NotADirectoryError:
            return {}
        except OSError as error:
            raise unreadable(folder, error) from error

    def descendants(self, folder: str) -> None:
        return None

    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        with _partial_path(path) as partial:
            with open(partial, "wb") as file:
                file.writelines(chunks)
            os.replace(partial, path)

    def create(self, path: str, chunks: Iterable[bytes]) -> bool:
        with _partial_path(path) as partial:
            with open(partial, "wb") as file:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
            try:
                os.link(partial, path)
            except OSError as error:
                if os.path.exists(path):
                    return False
                if error.errno not in _NO_HARD_LINKS:
                    raise
                os.rename(partial, path)  # As on a mounted bucket.
            return True


@contextlib.contextmanager
def _partial_path(path: str) -> Iterator[str]:
    """Gives a temporary path beside `path`, and removes whatever is left there at the end."""
    partial = f"{path}.{uuid.uuid4().hex[:12]}{PARTIAL}"
    try:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        yield partial
    except OSError as error:
        raise DataError(f"{path} cannot be written: {error}") from error
    finally:
        with contextlib.suppress(OSError):
            os.remove(partial)


def _may_be_folder(entry: os.DirEntry[str]) -> bool:
    return not os.path.isfile(entry.path) if entry.is_symlink() else entry.is_dir()


def _stat(path: str) -> FileVersion:
    try:
        status = os.stat(path)
    except OSError as error:
        raise unreadable(path, error) from error
    return FileVersion(
        size=status.st_size,
        tag=status.st_mtime_ns % 2**64,
        ctime_ns=status.st_ctime_ns,
        is_folder=stat.S_ISDIR(status.st_mode),
    )


def _stat_if_exists(path: str) -> FileVersion | None:
    with contextlib.suppress(MissingError, ForbiddenError):
        return _stat(path)
    return None


def _read_optional(path: str, on_forbidden: OnForbidden) -> bytes | None:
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


def _pread_each(path: str, size: int, starts: Ints, lengths: Ints) -> list[bytes]:
    """Reads ranges of one file with a system call each, and checks that it still has its size."""
    descriptor = _open(path)
    try:
        parts = read_each(descriptor, starts, lengths)
        size_now = os.lseek(descriptor, 0, os.SEEK_END)
    except OSError as error:
        raise unreadable(path, error) from error
    finally:
        os.close(descriptor)
    if size_now != size or sum(map(len, parts)) != lengths.sum():
        raise changed(path)
    return parts


def read_each(descriptor: int, starts: Ints, lengths: Ints) -> list[bytes]:
    """Reads ranges of an open file. It may move the file's position."""
    pread = getattr(os, "pread", _seek_and_read)  # Windows has no `pread`.
    return list(map(pread, [descriptor] * len(starts), lengths.tolist(), starts.tolist()))


def _seek_and_read(descriptor: int, length: int, start: int) -> bytes:
    os.lseek(descriptor, start, os.SEEK_SET)
    return os.read(descriptor, length)


def _open(path: str) -> int:
    try:
        return os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    except OSError as error:
        raise unreadable(path, error) from error


def _close_all(descriptors: list[int]) -> None:
    """Closes the descriptors, with one call for each run of consecutive ones."""
    ordered = sorted(descriptors)
    descriptors.clear()  # First, so that an interrupt cannot have one closed twice.
    for _, pairs in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [descriptor for _, descriptor in pairs]
        os.closerange(run[0], run[-1] + 1)


class _KeptFiles:
    """Open files by path, with the version that each one's folder had when it was opened."""

    def __init__(self) -> None:
        self.files: dict[str, _OpenFile] = {}
        self._folders: dict[str, tuple[int, int] | None] = {}

    def add(self, path: str, descriptor: int, max_kept: int) -> None:
        """Keeps a duplicate of the descriptor, if one of the first `max_kept` high ones is free."""
        import fcntl

        with contextlib.suppress(OSError):
            file = _OpenFile(fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _MIN_KEPT_DESCRIPTOR))
            real_path = os.readlink(f"/proc/self/fd/{descriptor}")
            for folder in {os.path.dirname(path), os.path.dirname(real_path)}:
                if folder not in self._folders:
                    self._folders[folder] = _folder_version(folder)
            if file.descriptor < _MIN_KEPT_DESCRIPTOR + max_kept:
                self.files.setdefault(path, file)

    def may_be_stale(self) -> bool:
        """Deleting or replacing a file changes its folder, so one `stat` covers all its files."""
        folders = self._folders.copy()
        return any(_folder_version(folder) != version for folder, version in folders.items())


class _OpenFile:
    """A descriptor that closes when the last thread lets go of it."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._close = os.close  # At exit, the module `os` may be gone before this object.

    def __del__(self) -> None:
        self._close(self.descriptor)


def _folder_version(folder: str) -> tuple[int, int] | None:
    try:
        status = os.stat(folder or ".")
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns
