"""WebDataset: tar files, in which neighbouring members with one key are an example.

A record is all bytes from the end of one example to the end of the next, with their headers.
`tarfile` reads the headers when a file is indexed. It takes longer than all else about an example,
so a record is then cut up by `split`, which the scan holds to the same result on every record.
"""

import dataclasses
import io
import itertools
import re
import struct
import tarfile
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
from absl import logging

from dethost.batching.processors import Processed, Processor
from dethost.batching.raw import RawRecords
from dethost.errors import ArgumentError, DataError
from dethost.formats.base import Facts, Format, ShardFiles, ShardSet
from dethost.formats.discovery import COMPRESSED, abbreviate, refuse_other_content
from dethost.formats.index import IndexFormat, entries_of
from dethost.formats.index_reader import IndexedReader
from dethost.formats.shards import Shard
from dethost.storage.files import StoreFile
from dethost.storage.store import Store
from dethost.util.threads import stop_if_cancelled
from dethost.util.vectors import Ints, UInt64s

KEY = "__key__"
Example = dict[str, bytes | str]

_BLOCK = tarfile.BLOCKSIZE
# A header's name, size, type and the prefix of its name.
_HEADER = struct.Struct("100s24x12s20xc188x155s")
# A tar ends with two blocks of zeros, and padding. `tar --concatenate` leaves up to 21 KiB.
_MIN_END_BYTES = 2 * _BLOCK
_MAX_END_BYTES = 32 << 10
_METADATA = re.compile(r"__[^/]*__($|/)")
_PROBED_EXAMPLES = 64
_DECOMPRESS = (
    "The examples of a compressed tar cannot be reached by number, so decompress it, as with "
    "`gunzip` or `zstd -d`."
)
_REPACK = "Extract it, and pack it again with `tar --sort=name --dereference --hard-dereference`."


@dataclasses.dataclass(frozen=True)
class WebDataset(Format[IndexedReader]):
    """An example has `bytes` by suffix. Its `columns` are suffixes, and an absent one is None."""

    name = "webdataset"
    suffix = rf"\.(tar({COMPRESSED})?|tgz)"
    unit = "example"

    @property
    def index_format(self) -> IndexFormat:
        return IndexFormat(_scan, ".members", flags=self.flags)

    def open(self, files: ShardFiles) -> IndexedReader:
        return _ViewReader(files, self)

    def decoder(self) -> Processor[RawRecords]:
        return _Splitter(self.columns)

    def check(self, dataset: ShardSet[IndexedReader]) -> None:
        """Refuses a column that no example has, and warns where a sample cannot tell."""
        if not self.columns or not len(dataset):
            return
        seen: dict[str, object] = {}
        count = min(len(dataset), _PROBED_EXAMPLES)
        for index in np.linspace(0, len(dataset) - 1, count).round().astype(np.int64):
            raw = dataset.read_records(np.array([index]))
            if raw.failures:
                return
            seen |= dict.fromkeys(split(raw.data[0].data))
            missing = [name for name in self.columns if name not in seen]
            if not missing:
                return
        files = abbreviate(shard.path for shard in dataset.listed)
        problem = f"examples of {files} has the column {missing[0]!r}. They have {list(seen)[:50]}."
        problem += " A column is all that follows the first dot of a file's name, in lower case."
        if count == len(dataset) or missing[0] != missing[0].lower():
            raise ArgumentError(f"None of the {problem}")
        logging.warning("None of %d sampled %s It is None where absent.", count, problem)

    def facts(self, store: Store, shards: Sequence[Shard]) -> Facts:
        return dataclasses.replace(super().facts(store, shards), runs_python=True)


class _ViewReader(IndexedReader):
    """Its records are arrays of bytes. Copying them would take longer than fetching them."""

    def cut(self, shards: Ints, starts: Ints, lengths: Ints) -> list[Any]:
        return self.files.ranges.views(shards, starts, lengths)


class _Splitter(Processor[RawRecords]):
    def __init__(self, columns: Sequence[str] | None) -> None:
        self._columns = columns

    def run(self, raw: RawRecords, keys: UInt64s) -> Processed:
        examples: list[Any] = [split(record.data) for record in raw.data]
        if self._columns is None:
            return examples
        return [{name: example.get(name) for name in self._columns} for example in examples]


def key_and_suffix(path: str) -> tuple[str, str] | None:
    """Returns None for a file that belongs to no example.

    >>> key_and_suffix("v1.0/cat.Seg.PNG"), key_and_suffix("README"), key_and_suffix("a/._cat.png")
    (('v1.0/cat', 'seg.png'), None, None)
    """
    start = path.rfind("/") + 1
    dot = path.find(".", start)
    if dot <= start or (path[0] == "_" and _METADATA.match(path)):
        return None
    return path[:dot], path[dot + 1 :].lower()


def split(record: bytes | memoryview) -> Example:
    """Returns a record's example. It checks nothing, since the record is as the scan saw it."""
    example: Example = {}
    long_name = None
    start = _BLOCK
    while start <= len(record):
        name, digits, kind, prefix = _HEADER.unpack_from(record, start - _BLOCK)
        stop = start if kind == tarfile.DIRTYPE else start + int(digits.strip(b"\0 ") or b"0", 8)
        if kind == tarfile.XHDTYPE:
            fields = bytes(record[start:stop])
            if b" path=" in fields:
                long_name = _pax_path(fields)
        elif kind == tarfile.GNUTYPE_LONGNAME:
            long_name = _unpadded(bytes(record[start:stop]))
        elif kind != tarfile.XGLTYPE:
            name = _unpadded(name)
            if long_name is not None:
                name = long_name
            elif prefix[0]:
                name = _unpadded(prefix) + b"/" + name
            long_name = None
            parts = key_and_suffix(name.decode("utf-8", "surrogateescape"))
            if parts and kind != tarfile.DIRTYPE:
                example[KEY] = parts[0]
                example[parts[1]] = bytes(record[start:stop])
        start += _padded(stop - start) + _BLOCK
    return example


def _unpadded(text: bytes) -> bytes:
    return text.partition(b"\0")[0]


def _pax_path(fields: bytes) -> bytes | None:
    """Finds the path among fields of the form `LENGTH NAME=VALUE`, each with a newline."""
    while fields:
        digits, _, _ = fields.partition(b" ")
        stop = max(int(digits), 1)
        name, _, value = fields[len(digits) + 1 : stop - 1].partition(b"=")
        if name == b"path":
            return value
        fields = fields[stop:]
    return None


def _padded(size: int) -> int:
    if size < 0:
        raise ValueError(f"a member claims {size} bytes")
    return size + -size % _BLOCK


class _Tape(io.RawIOBase):
    """A file that is fetched once, in large pieces. It holds all bytes from `start` on."""

    def __init__(self, store: Store, shard: Shard) -> None:
        self.start = 0
        self._file = StoreFile(store, shard.path, shard.size)
        self._held = bytearray()
        self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (self._position if whence == io.SEEK_CUR else 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        content = self.between(self._position, self._position + size)
        self._position += len(content)
        return content

    def between(self, start: int, stop: int) -> bytes:
        while self.start + len(self._held) < stop:
            stop_if_cancelled()
            piece = self._file.read(self._file.read_size)
            if not piece:
                break
            self._held += piece
        return bytes(self._held[start - self.start : stop - self.start])

    def take(self, stop: int) -> bytes:
        """Returns the bytes from `start` up to `stop`, and forgets them."""
        content = self.between(self.start, stop)
        del self._held[: len(content)]
        self.start = stop
        return content


class _Member(NamedTuple):
    """A file of an example, whose data lies from `start` to `stop` in the tar."""

    key: str
    suffix: str
    start: int
    stop: int


def _scan(store: Store, shard: Shard) -> np.ndarray:
    tape = _Tape(store, shard)
    starts = [0]
    checksums = []
    suffixes_by_key: dict[str, list[str]] = {}
    scattered = None
    for key, run in itertools.groupby(_members(tape, shard), lambda member: member.key):
        members = list(run)
        suffixes = [member.suffix for member in members]
        earlier = suffixes_by_key.get(key)
        if earlier and set(earlier).isdisjoint(suffixes):
            scattered = key
        suffixes_by_key[key] = suffixes
        expected: Example = {KEY: key}
        for member in members:
            if member.suffix in expected:
                raise DataError(
                    f"{shard} has the suffix {member.suffix!r} twice in the example {key!r}. A key "
                    "ends at the first dot of a file's name, and a suffix is the rest in lower "
                    "case. Rename or remove one of the files."
                )
            expected[member.suffix] = tape.between(member.start, member.stop)
        record = tape.take(_padded(members[-1].stop))
        if not _splits_into(record, expected):
            raise DataError(
                f"{shard} has headers that dethost cannot read, in or before the example {key!r}. "
                f"A member must have less than 8 GiB. {_REPACK}"
            )
        starts.append(tape.start)
        checksums.append(google_crc32c.value(record))
    if scattered:
        logging.warning(
            "The files of the key %r are not neighbours in %s, so they are read as several "
            "examples. %s",
            scattered,
            shard,
            _REPACK,
        )
    return entries_of(np.array(starts, np.uint64), np.array(checksums, np.uint32))


def _splits_into(record: bytes, expected: Example) -> bool:
    try:
        return list(split(record).items()) == list(expected.items())
    except ValueError:
        return False


def _members(tape: _Tape, shard: Shard) -> Iterator[_Member]:
    """Yields the files that belong to examples, and refuses what would be lost."""
    skipped = None
    has_members = False
    for header in _headers(tape, shard):
        parts = key_and_suffix(header.name)
        if header.issparse() or (parts and not header.isreg() and not header.isdir()):
            kind = "a link" if header.islnk() or header.issym() else "no regular file"
            kind = "sparse" if header.issparse() else kind
            raise DataError(
                f"The member {header.name!r} of {shard} is {kind}, so its bytes are not stored "
                f"with its example. {_REPACK}"
            )
        if parts and header.isreg():
            has_members = True
            yield _Member(*parts, header.offset_data, header.offset_data + header.size)
        elif header.isreg():
            skipped = header.name
    if skipped and not has_members:
        raise DataError(
            f"{shard} has no example, but only files like {skipped!r}. Name each file KEY.SUFFIX."
        )


def _headers(tape: _Tape, shard: Shard) -> Iterator[tarfile.TarInfo]:
    """Yields all headers. `tarfile` would take a cut or a damaged header for the end."""
    end = 0
    try:
        with tarfile.TarFile(fileobj=tape, encoding="utf-8", errors="surrogateescape") as archive:
            for header in archive:
                has_data = header.isreg() or header.type not in tarfile.SUPPORTED_TYPES
                stop = header.offset_data + _padded(header.size if has_data else 0)
                if stop > shard.size and not header.issparse():
                    raise DataError(f"{shard} is cut in its member {header.name!r}. Restore it.")
                yield header
                end = stop
    except DataError:
        raise
    except (tarfile.TarError, ValueError, IndexError, RecursionError):
        pass  # What follows the last sound member tells the cause.
    _check_end(shard, end, tape.between(end, end + _MAX_END_BYTES + 1))


def _check_end(shard: Shard, end: int, rest: bytes) -> None:
    """Raises unless `rest`, which follows the last member, is the mark of a tar's end."""
    zeros = len(rest) - len(rest.lstrip(b"\0"))
    if not shard.size:
        problem = "has 0 bytes, so it is cut. Restore it."
    elif zeros > _MAX_END_BYTES:
        problem = (
            f"has more zeros from byte {end} on than a tar ends with, as after a download that has "
            f"not finished. Restore it. Or was it written with `tar --blocking-factor`? {_REPACK}"
        )
    elif zeros == len(rest):
        if zeros >= _MIN_END_BYTES:
            return
        problem = (
            "lacks the zeros that end a tar, so it is cut, or its writer was not closed. Restore "
            f"it. If you know that it is whole, add them with `truncate -s +{_MIN_END_BYTES}`."
        )
    elif zeros >= _MIN_END_BYTES:
        problem = (
            f"goes on after the end of a tar at byte {end}, as tars do that were joined with "
            "`cat`. Keep those apart, or use `tar --concatenate`. If it is damaged, restore it."
        )
    elif end:
        problem = f"is cut or damaged in the header at byte {end}. Restore it."
    else:
        refuse_other_content(shard.path, rest, "a plain tar", _DECOMPRESS)
        problem = f"does not begin as a tar does. If it is damaged, restore it. {_DECOMPRESS}"
    raise DataError(f"{shard} {problem}")
