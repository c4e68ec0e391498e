"""Opening many files in few calls.

Each `open` and `close` lets go of the GIL, which a busy thread then holds for 5 ms.
"""

import contextlib
import itertools
import os
from collections.abc import Generator, Iterator, Sequence

from dethost.storage.stores import unreadable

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
