"""Bytes from files, on this machine or behind a URL."""

import contextlib
import os
import re
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from dethost.errors import ArgumentError, DataError
from dethost.storage.calls import file_calls

PARTIAL = ".partial"

OnForbidden = Callable[[DataError], None] | None


class MissingError(DataError):
    """The store says that there is no such file."""


class ForbiddenError(DataError):
    """The store refuses. Without the right to list, a bucket does so for absent files too."""


class Stamp(NamedTuple):
    """What tells one content of a file from the next.

    `touched` also changes when `version` was put back, and when only permissions changed.
    Before the time `settled`, the content can change under the same `version`.
    """

    size: int
    version: int
    touched: int = 0
    settled: float = 0


class Ranges(NamedTuple):
    """Byte ranges of a file that had `size` bytes when it was first seen."""

    path: str
    size: int
    starts: Sequence[int]
    lengths: Sequence[int]


class Store(Protocol):
    """Every failure is a `DataError` that names the file."""

    is_remote: bool

    def stamps(self, paths: Sequence[str]) -> list[Stamp]: ...

    def read(self, files: Sequence[Ranges]) -> bytes:
        """Returns all the ranges laid end to end. None is ever short."""

    def read_optional(
        self, paths: Sequence[str], on_forbidden: OnForbidden = None, expected_bytes: int = 0
    ) -> list[bytes | None]:
        """Returns whole files, with None for those that are not there.

        With `on_forbidden`, which gets the error, a forbidden file counts as not there.
        """

    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        """Writes a file so that readers see all of it or none."""

    def children(self, folder: str) -> dict[str, bool]:
        """Returns all names in a folder, and whether each may be a folder itself."""


def is_url(path: str) -> bool:
    return re.match(r"(\w+::)*[A-Za-z][\w+.-]+://", path) is not None


def refuse_chain(path: str) -> None:
    if is_url(path) and (inner := re.search(r".*::([A-Za-z][\w+.-]+://.*)", path)):
        raise ArgumentError(
            f"{shown(path)} chains file systems with '::', which dethost does not support. Give "
            f"a plain URL such as {shown(inner[1])}, or copy the files to a local folder."
        )


def store_for(path: str) -> Store:
    if not is_url(path):
        return LocalStore()
    refuse_chain(path)
    from dethost.storage.remote import RemoteStore

    return RemoteStore(path)


def shown(text: str) -> str:
    """Removes passwords and signatures from the URLs in a text.

    >>> shown("https://me:secret@host/data?signature=secret")
    'https://host/data'
    """
    text = re.sub(r"(?<=://)[^/\s]*:[^\s]*@|(?<=://)[^/\s]*@", "", text)
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", text)


def unreadable(path: str, error: BaseException) -> DataError:
    if isinstance(error, FileNotFoundError):
        return MissingError(f"{shown(path)} is missing. Restore it, or prepare the dataset again.")
    kind = ForbiddenError if isinstance(error, PermissionError) else DataError
    return kind(shown(f"{path} cannot be read: {str(error) or type(error).__name__}"))


def changed(path: str) -> DataError:
    return DataError(
        f"{shown(path)} changed while it was being read. Restore it, or restart the job on the "
        "new data."
    )


class LocalStore:
    """Holds no file open between calls, so any number of shards fits any descriptor limit.

    It never maps a file, since reading a mapped file that has shrunk kills the process.
    """

    is_remote = False

    def stamps(self, paths: Sequence[str]) -> list[Stamp]:
        stamps = []
        for path in paths:
            try:
                status = os.stat(path)
            except OSError as error:
                raise unreadable(path, error) from error
            stamps.append(Stamp(status.st_size, status.st_mtime_ns % 2**64, status.st_ctime_ns))
        return stamps

    def read(self, files: Sequence[Ranges]) -> bytes:
        pieces: list[bytes | memoryview] = []
        for path, size, starts, lengths in files:
            calls = file_calls()
            try:
                descriptor = calls.open(path)
                try:
                    own = calls.read(descriptor, starts, lengths)
                    size_now = calls.size(descriptor)
                finally:
                    calls.close(descriptor)
            except OSError as error:
                raise unreadable(path, error) from error
            if size_now != size or sum(map(len, own)) != sum(lengths):
                raise changed(path)
            pieces += own
        return b"".join(pieces)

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
        partial = f"{path}.{uuid.uuid4().hex[:12]}{PARTIAL}"
        try:
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            with open(partial, "wb") as file:
                file.writelines(chunks)
            os.replace(partial, path)
        except OSError as error:
            raise DataError(f"{path} cannot be written: {error}") from error
        finally:
            with contextlib.suppress(OSError):
                os.remove(partial)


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
