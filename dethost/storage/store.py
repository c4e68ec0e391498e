"""What every store promises, and the errors that it gives."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from dethost.errors import DataError
from dethost.util.vectors import Ints

OnForbidden = Callable[[DataError], None] | None


class MissingError(DataError):
    """The store says that there is no such file."""


class ForbiddenError(DataError):
    """The store refuses. Without the right to list, a bucket does so for absent files too."""


class FileVersion(NamedTuple):
    """What tells one content of a file from the next.

    `touched` also changes when `tag` was put back, and when only permissions changed.
    Before the time `settled`, the content can change under the same `tag`.
    """

    size: int
    tag: int
    touched: int = 0
    settled: float = 0
    is_folder: bool = False


class Ranges(NamedTuple):
    """Byte ranges of some files. Those of one file stand together.

    Attributes:
        paths: The files. Not all of them need have a range.
        sizes: The bytes that each file had when it was first seen.
        files: For each range, the place of its file in `paths`.
    """

    paths: Sequence[str]
    sizes: Ints
    files: Ints
    starts: Ints
    lengths: Ints

    @classmethod
    def of(cls, path: str, size: int, starts: Sequence[int], lengths: Sequence[int]) -> "Ranges":
        columns = [size], [0] * len(starts), starts, lengths
        return cls([path], *(np.array(column, np.int64) for column in columns))


class Store(Protocol):
    """Every failure is a `DataError` that names the file."""

    is_remote: bool
    can_create: bool

    def stat(self, paths: Sequence[str]) -> list[FileVersion]: ...

    def read(self, ranges: Ranges) -> bytes:
        """Returns all the ranges laid end to end. None is ever short."""

    def stat_if_exists(self, paths: Sequence[str]) -> list[FileVersion | None]:
        """Returns None for the files that are missing or forbidden."""

    def read_optional(
        self, paths: Sequence[str], on_forbidden: OnForbidden = None, expected_bytes: int = 0
    ) -> list[bytes | None]:
        """Returns whole files, with None for those that are not there.

        With `on_forbidden`, which gets the error, a forbidden file counts as not there.
        """

    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        """Writes a file so that readers see all of it or none."""

    def create(self, path: str, chunks: Iterable[bytes]) -> bool:
        """Writes likewise, and lastingly. If the file is there, it stays, and this is False."""

    def children(self, folder: str) -> dict[str, bool]:
        """Returns all names in a folder, and whether each may be a folder itself."""


def is_url(path: str) -> bool:
    return re.match(r"(\w+::)*[A-Za-z][\w+.-]+://", path) is not None


def redact_url(text: str) -> str:
    """Removes passwords and signatures from the URLs in a text.

    >>> redact_url("https://me:secret@host/data?signature=secret")
    'https://host/data'
    """
    text = re.sub(r"(?<=://)[^/\s]*:[^\s]*@|(?<=://)[^/\s]*@", "", text)
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", text)


def without_query(path: str) -> str:
    """Only on the web does `?` begin a query. Elsewhere it is a character, or a wildcard."""
    return path.partition("?")[0] if path.startswith(("http://", "https://")) else path


def base_name(path: str) -> str:
    return os.path.basename(without_query(path))


def unreadable(path: str, error: BaseException) -> DataError:
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return MissingError(
            f"{redact_url(path)} is missing. Restore it, or prepare the dataset again."
        )
    kind = ForbiddenError if isinstance(error, PermissionError) else DataError
    return kind(redact_url(f"{path} cannot be read: {str(error) or type(error).__name__}"))


def changed(path: str) -> DataError:
    return DataError(
        f"{redact_url(path)} changed while it was being read. Restore it, or restart the job on the "
        "new data."
    )
