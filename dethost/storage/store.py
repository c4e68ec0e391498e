"""What every store promises, the errors that it gives, and helpers for paths and URLs."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from dethost.errors import DataError
from dethost.util.vectors import Ints

OnForbidden = Callable[[DataError], None] | None


class MissingError(DataError):
    """The store says that there is no such file."""


class ForbiddenError(DataError):
    """The store refuses. Without the right to list, a bucket does so for absent files too."""


class FileVersion(NamedTuple):
    """A file's metadata, by which a change of its content is noticed.

    Attributes:
        size: The size in bytes.
        tag: 64 bits that change with the content: the modification time of a local file, or a
            hash of a remote file's ETag or the like.
        ctime_ns: The `ctime` of a local file. It also changes when the modification time is put
            back, and when only the permissions change.
        settled: The Unix time before which the content may change under the same `tag`, as on a
            server that counts whole seconds. It is infinite if the server reports no version.
        is_folder: Whether the path is a folder.
    """

    size: int
    tag: int
    ctime_ns: int = 0
    settled: float = 0
    is_folder: bool = False


FOLDER = FileVersion(0, 0, is_folder=True)
# By name, each entry's version as `stat` gives it, or None for a file whose listing tells none.
Listing = dict[str, FileVersion | None]


class Ranges(NamedTuple):
    """Byte ranges of some files. The ranges of one file are adjacent in the arrays.

    Attributes:
        paths: The files. Not all of them need have a range.
        sizes: The size that each file had when it was first seen.
        files: For each range, the index of its file in `paths`.
        starts: For each range, its first byte.
        lengths: For each range, its number of bytes.
    """

    paths: Sequence[str]
    sizes: Ints
    files: Ints
    starts: Ints
    lengths: Ints

    @classmethod
    def of(cls, path: str, size: int, starts: Sequence[int], lengths: Sequence[int]) -> "Ranges":
        """Returns ranges of a single file."""
        return cls(
            paths=[path],
            sizes=np.array([size], np.int64),
            files=np.zeros(len(starts), np.int64),
            starts=np.array(starts, np.int64),
            lengths=np.array(lengths, np.int64),
        )


class RangeReader(Protocol):
    """Reads byte ranges of files. Any number of threads may use it at once."""

    @property
    def is_remote(self) -> bool:
        """Whether each request goes over a network, so that few large ones are best."""

    def read(self, ranges: Ranges) -> bytes:
        """Returns all the ranges laid end to end. A short read is a `DataError`."""


class Store(RangeReader, Protocol):
    """Files on this machine or behind a URL. Every failure is a `DataError` that names the file.

    No answer comes from a cache. A store pickles, and the copy has nothing open.
    """

    @property
    def can_create(self) -> bool:
        """Whether the store supports `create`."""

    def read_pieces(self, ranges: Ranges) -> list[Any]:
        """Returns what `read` does in several buffers, if joining them would cost a copy.

        No range lies in two of them.
        """

    def stat(self, paths: Sequence[str]) -> list[FileVersion]:
        """Returns the current version of each file. A bucket lists many that share a folder."""

    def stat_if_exists(self, paths: Sequence[str]) -> list[FileVersion | None]:
        """Like `stat`, with None for the files that are missing or forbidden."""

    def require(self, path: str, version: FileVersion) -> None:
        """Makes each later `read` of a remote file an error, unless the file has this version.

        A bucket tells that with the bytes. Elsewhere it costs a request for each `read`.
        """

    def read_optional(
        self, paths: Sequence[str], on_forbidden: OnForbidden = None, expected_bytes: int = 0
    ) -> list[bytes | None]:
        """Returns whole files, with None for those that are missing.

        Args:
            paths: The files.
            on_forbidden: If given, a forbidden file counts as missing, and this gets the error.
            expected_bytes: Roughly the files' total size, which lengthens a remote timeout.
        """

    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        """Writes or replaces a file atomically: readers see all of it or none."""

    def create(self, path: str, chunks: Iterable[bytes]) -> bool:
        """Writes a new file atomically and durably. If it exists, leaves it and returns False."""

    def children(self, folder: str) -> Listing:
        """Lists a folder. Its folders are `FOLDER`, and so is a link that leads nowhere."""

    def descendants(self, folder: str) -> Listing | None:
        """Lists the files at any depth below a bucket's folder, by their paths from there.

        Any other store returns None, and has to be asked for each subfolder.
        """


def is_url(path: str) -> bool:
    return re.match(r"(\w+::)*[A-Za-z][\w+.-]+://", path) is not None


def redact_url(text: str) -> str:
    """Removes passwords and signatures from the URLs in a text.

    >>> redact_url("https://me:secret@host/data?signature=secret")
    'https://host/data'
    """
    text = re.sub(r"(?<=://)[^/\s]*:[^\s]*@|(?<=://)[^/\s]*@", "", text)
    return re.sub(r"(://[^\n?]*)\?[^\s'\"]*", r"\1", text)


def without_query(path: str) -> str:
    """Removes the query of an HTTP URL. In any other path, `?` is a character or a wildcard."""
    return path.partition("?")[0] if path.startswith(("http://", "https://")) else path


def base_name(path: str) -> str:
    """Returns the file's name in a path or URL."""
    return os.path.basename(without_query(path))


def common_prefix(texts: Sequence[str]) -> str:
    """Returns the longest start that all have. Python 3.15 deprecates `os.path.commonprefix`."""
    first = min(texts)
    pairs = enumerate(zip(first, max(texts), strict=False))
    return first[: next((n for n, (one, other) in pairs if one != other), len(first))]


def common_folder(paths: Sequence[str]) -> str:
    """Returns the folder of all paths. Unlike `os.path.commonpath`, it keeps a URL's `//`."""
    folder = paths[0] if paths else ""
    while folder and not all(path.startswith(f"{folder}/") for path in paths):
        folder = folder.rpartition("/")[0]
    return folder


def unreadable(path: str, error: BaseException) -> DataError:
    """Translates the error of a failed read to a `DataError` that names the file."""
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return MissingError(
            f"{redact_url(path)} is missing. Restore it, or prepare the dataset again."
        )
    kind = ForbiddenError if isinstance(error, PermissionError) else DataError
    reason = str(error) or type(error).__name__
    return kind(redact_url(f"{path} cannot be read: {reason}"))


def changed(path: str) -> DataError:
    """Returns the error for a file that is no longer as it was when it was opened."""
    return DataError(
        f"{redact_url(path)} changed while it was being read. Restore it, or restart the job on "
        "the new data."
    )
