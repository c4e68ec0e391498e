"""JSON Lines, plain or compressed: finding the lines, reading them, and parsing them.

A record is a line with the blank ones before it, which the index counts.
"""

import codecs
import contextlib
import dataclasses
import functools
import io
import json
import re
from collections.abc import Iterator, Sequence
from typing import IO, Any, Self

import numpy as np
from absl import logging

from dethost.batching.failures import RowError
from dethost.batching.processors import Processor
from dethost.batching.raw import RawRecords
from dethost.errors import ArgumentError, DataError
from dethost.formats.base import Facts, Format, ShardFiles, ShardSet
from dethost.formats.block_cache import Blocks, BlockStats, Piece
from dethost.formats.discovery import (
    COMPRESSED,
    NUMBERED,
    SIGNATURE_BYTES,
    abbreviate,
    refuse_other_content,
)
from dethost.formats.index import ENTRY, EntryBuilder, IndexFormat, data_end
from dethost.formats.index_reader import IndexedReader
from dethost.formats.shards import Shard
from dethost.storage.files import StoreFile
from dethost.storage.store import Store, unreadable, without_query
from dethost.util.lazy import pa
from dethost.util.threads import stop_if_cancelled
from dethost.util.trees import Tree
from dethost.util.vectors import Ints, UInt64s, runs

MAX_LINE_BYTES = 256 << 20
MAX_DEPTH = 100
# A compressed file may decode to either of these: bytes, or a multiple of its size.
MAX_DECODED_BYTES = 512 << 20
MAX_EXPANSION = 500

_COMPRESSED = re.compile(COMPRESSED)
_CODECS = {"gz": "gzip", "gzip": "gzip", "zst": "zstd", "zstd": "zstd"}
# Files that were joined with `cat` have byte-order marks in the middle too.
_BLANK = b" \t\r\n" + codecs.BOM_UTF8
_PIECE_BYTES = 1 << 20
_ENTRY = np.dtype([*ENTRY.descr, ("blanks", "<u4")])
# A column is looked for in the first lines, and then within these bounds.
_FIRST_LINES = 1000
_PROBED_LINES = 100_000
_PROBED_BYTES = 32 << 20
_PROBED_FILES = 64
# By what zstd says of a sound file that pyarrow cannot decode.
_UNSUPPORTED = {
    "too much memory": "Its window is over 128 MiB. Decompress it with `zstd -d --long=31`.",
    "Dictionary mismatch": "It needs a dictionary. Decompress it with `zstd -d -D DICTIONARY`.",
}
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep, which is the limit. Flatten it"


@dataclasses.dataclass(frozen=True)
class JsonLines(Format["LineReader"]):
    """An example is a line's JSON object. Its `columns` are keys, and an absent one is None."""

    name = "jsonl"
    suffix = rf"\.((jsonl|ndjson|ldjson|jsonlines){NUMBERED}({COMPRESSED})?|json{COMPRESSED})"
    unit = "line"
    may_be_empty = True

    @property
    def index_format(self) -> IndexFormat:
        return IndexFormat(_scan, ".lines", _ENTRY, flags=self.flags)

    def survey(self, store: Store, shards: list[Shard]) -> tuple[Self, list[Shard]]:
        for shard in shards:
            _codec_of(shard)  # Refuses an unknown one before any file is indexed.
        return self, shards

    def open(self, files: ShardFiles) -> "LineReader":
        return LineReader(files, self)

    def decoder(self) -> Processor[RawRecords]:
        return _Parser(self.columns)

    def check(self, dataset: ShardSet["LineReader"]) -> None:
        """Refuses a column that no line has, as a misspelt one, and warns where it cannot tell."""
        missing = list(self.columns or ())
        seen: dict[str, None] = {}
        count = 0
        for indices in _lines_to_probe(dataset.listed):
            if not missing:
                return
            for line in dataset.read_records(indices).data:
                with contextlib.suppress(ValueError):
                    seen.update(dict.fromkeys(parse(line)))
            count += len(indices)
            missing = [name for name in missing if name not in seen]
        if not seen or not missing:
            return
        files = abbreviate(shard.path for shard in dataset.listed)
        problem = f"of {files} has the column {missing[0]!r}. They have {list(seen)[:50]}."
        if count == len(dataset):
            raise ArgumentError(f"None of the {count} lines {problem}")
        logging.warning("None of %d sampled lines %s It is None where absent.", count, problem)

    def facts(self, store: Store, shards: Sequence[Shard]) -> Facts:
        compressed = [shard for shard in shards if _codec_of(shard)]
        block_stats = None
        if compressed:
            lines = sum(shard.length for shard in compressed)
            block_stats = BlockStats(sum(map(data_end, compressed)), lines / len(compressed))
        return dataclasses.replace(
            super().facts(store, shards),
            example_bytes=sum(map(data_end, shards)) / max(sum(x.length for x in shards), 1),
            runs_python=True,
            holds_gil=not store.is_remote and not compressed,
            block_stats=block_stats,
        )


def _lines_to_probe(shards: Sequence[Shard]) -> Iterator[Ints]:
    """Yields runs of indices, none twice: all of a small dataset, or the first of some files."""
    starts = np.cumsum([0, *(shard.length for shard in shards)])
    first = np.arange(min(starts[-1], _FIRST_LINES))
    yield from np.split(first, range(8, len(first), 8))
    if starts[-1] <= _PROBED_LINES and sum(map(data_end, shards)) <= _PROBED_BYTES:
        yield from np.array_split(np.arange(len(first), starts[-1]), _PROBED_FILES)
        return
    chosen = np.unique(np.linspace(0, len(shards) - 1, _PROBED_FILES).astype(int)).tolist()
    for number in chosen:
        shard = shards[number]
        fitting = min(_PROBED_LINES, _PROBED_BYTES * shard.length // max(data_end(shard), 1))
        count = min(shard.length, max(fitting // len(chosen), 1))
        yield np.arange(max(starts[number], len(first)), starts[number] + count)


class LineReader(IndexedReader):
    """An index counts decompressed bytes. Those come from the block cache, in pieces."""

    max_record_bytes = MAX_LINE_BYTES

    def __init__(self, files: ShardFiles, format: JsonLines) -> None:
        super().__init__(files, format)
        self._is_compressed = np.array([_codec_of(shard) is not None for shard in files.shards])
        self._blocks = Blocks()

    def record_numbers(self, shard: int, records: Ints) -> Ints:
        entries, _ = self.entries.pairs(np.full_like(records, shard), records)
        lines: Ints = records + entries["blanks"] + 1
        return lines

    def block_start(self, shard: int, record: int) -> int:
        return 0 if self._is_compressed[shard] else record

    def cut(self, shards: Ints, starts: Ints, lengths: Ints) -> list[bytes]:
        is_compressed = self._is_compressed[shards]
        if not is_compressed.any():
            return super().cut(shards, starts, lengths)
        lines = super().cut(shards, starts, np.where(is_compressed, 0, lengths))
        for shard, rows in runs(shards):
            if self._is_compressed[shard]:
                lines[rows] = self._decompress(shard, starts[rows], lengths[rows])
        return lines

    def _decompress(self, shard: int, starts: Ints, lengths: Ints) -> Iterator[bytes]:
        store = self.files.store
        file = self.files.shards[shard]
        if not store.is_remote:
            file.check_unchanged(store)
        decode = functools.partial(_pieces, store, file)

        @functools.lru_cache(1)
        def piece(number: int) -> bytes:
            return self._blocks.piece(shard, number, decode) or b""

        for start, length in zip(starts.tolist(), lengths.tolist(), strict=True):
            number, offset = divmod(start, _PIECE_BYTES)
            stop = offset + length
            line = piece(number)[offset:stop] if length else b""
            if length and stop > _PIECE_BYTES:
                later = range(_PIECE_BYTES, stop, _PIECE_BYTES)
                rest = (piece(number + at // _PIECE_BYTES)[: stop - at] for at in later)
                line = b"".join([line, *rest])
            yield line


class _Parser(Processor[RawRecords]):
    def __init__(self, columns: Sequence[str] | None) -> None:
        self._columns = columns

    def run(self, raw: RawRecords, keys: UInt64s) -> list[Tree]:
        examples = []
        try:
            for line in raw.data:
                examples.append(parse(line))
        except ValueError as error:
            raise RowError(len(examples), f"{error}.", is_damage=True) from None
        if self._columns is None:
            return examples
        return [{name: example.get(name) for name in self._columns} for example in examples]


def parse(line: bytes) -> dict[str, Any]:
    """Returns a line's object, or raises a ValueError with the cause."""
    try:
        example = json.loads(line.lstrip(_BLANK).decode())
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not UTF-8 ({error}). Save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        near = error.doc[max(error.pos - 30, 0) : error.pos + 30]
        problem = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}, in {near!r}"
        raise ValueError(f"it is not valid JSON: {problem}") from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if type(example) is not dict:
        raise ValueError(f"it must be a JSON object, but is {example!r:.60}")
    if len(line) > 2 * MAX_DEPTH and _has_containers(example.values()) and _is_too_deep(example):
        raise ValueError(_TOO_DEEP)
    return example


def _has_containers(values: Any) -> bool:
    return not {dict, list}.isdisjoint(map(type, values))


def _is_too_deep(example: dict[str, Any]) -> bool:
    level: list[Any] = [example]
    for _ in range(MAX_DEPTH):
        groups = (each.values() if type(each) is dict else each for each in level)
        nested = filter(_has_containers, groups)
        level = [value for group in nested for value in group if type(value) in (dict, list)]
        if not level:
            return False
    return True


def _codec_of(shard: Shard) -> str | None:
    match = _COMPRESSED.fullmatch("." + without_query(shard.path).rpartition(".")[2].lower())
    if not match:
        return None
    if match[1] not in _CODECS:
        raise DataError(
            f"{shard} is compressed with {match[1]}, but JSON Lines must be plain, gzip or zstd. "
            "Decompress it."
        )
    return _CODECS[match[1]]


def _open(store: Store, shard: Shard) -> IO[bytes]:
    """Returns the file's text, decompressed."""
    raw = StoreFile(store, shard.path, shard.size)
    file = io.BufferedReader(raw, min(raw.read_size, shard.size + 1))
    codec = _codec_of(shard)
    expected = f"compressed with {codec}" if codec else "JSON Lines"
    hint = "Name it so: .jsonl, .jsonl.gz, .jsonl.zst or .parquet."
    head = file.peek(SIGNATURE_BYTES)
    refuse_other_content(shard.path, head, expected, hint)
    if codec is None:
        return file
    if head.lstrip(_BLANK).startswith(b'{"'):
        raise DataError(f"{shard} should be {expected}, but is plain text. {hint}")
    return io.BufferedReader(pa.CompressedInputStream(file, codec), 64 << 10)


@contextlib.contextmanager
def _translate_errors(shard: Shard) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        hints = (hint for symptom, hint in _UNSUPPORTED.items() if symptom in str(error))
        hint = next(hints, "It is cut or damaged, so restore it.")
        raise unreadable(shard.path, OSError(f"{error}. {hint}")) from error


def _pieces(store: Store, shard: Shard) -> Iterator[Piece]:
    file = _open(store, shard)
    left = data_end(shard)
    buffer_bytes = min(shard.size, 8 << 20 if store.is_remote else 1 << 20) + (2 << 20)
    try:
        with _translate_errors(shard):
            while content := file.read(_PIECE_BYTES):
                left -= len(content)
                yield Piece(content, len(content), buffer_bytes if left > 0 else 0)
    except DataError:
        shard.check_unchanged(store)
        raise


def _scan(store: Store, shard: Shard) -> np.ndarray:
    builder = EntryBuilder()
    blanks = []
    line_count = record_count = 0
    chunk = b""
    for chunk in _chunks(store, shard):
        ends, is_record = _find_records(chunk)
        lines = line_count + np.flatnonzero(is_record)
        if len(ends) and not record_count:
            is_only = len(ends) == 1 and not chunk.endswith(b"\n")
            _refuse_other_layout(shard, chunk[: ends[0]], lines[0] + 1, is_only)
        # The first length includes what earlier chunks left open, and the last is still open.
        is_long = np.diff([builder.end - builder.position, *ends, len(chunk)]) > MAX_LINE_BYTES
        if is_long.any():
            line = np.append(lines, line_count)[is_long.argmax()] + 1
            raise DataError(
                f"Line {line} of {shard} is longer than {MAX_LINE_BYTES >> 20} MiB, which is the "
                "limit. Split its document."
            )
        builder.add(chunk, ends)
        blanks.append(lines - np.arange(record_count, record_count + len(ends)))
        line_count += len(is_record)
        record_count += len(ends)
    _refuse_cut(shard, chunk[chunk.rfind(b"\n") + 1 :], line_count)
    entries = builder.entries(_ENTRY)
    entries["blanks"] = np.concatenate([*blanks, [0]])
    return entries


def _chunks(store: Store, shard: Shard) -> Iterator[bytes]:
    """Yields runs of whole lines, except that a line which is too long is cut."""
    file = _open(store, shard)
    left = max(MAX_DECODED_BYTES, MAX_EXPANSION * shard.size)
    with _translate_errors(shard):
        while chunk := file.read(_PIECE_BYTES):
            stop_if_cancelled()
            chunk += file.readline(MAX_LINE_BYTES + 1)
            left -= len(chunk)
            if left < 0:
                raise DataError(
                    f"{shard} decodes to more than {MAX_EXPANSION} times its size and "
                    f"{MAX_DECODED_BYTES >> 20} MiB, which is the limit. Decompress it first."
                )
            yield chunk


def _find_records(chunk: bytes) -> tuple[Ints, np.ndarray]:
    """Returns where each line that is not blank ends, and for all lines whether they are such."""
    if not chunk.strip(_BLANK):
        return np.zeros(0, np.int64), np.zeros(chunk.count(b"\n"), bool)
    codes = np.frombuffer(chunk, np.uint8)
    ends = np.append(np.flatnonzero(codes[:-1] == ord("\n")) + 1, len(chunk))
    starts = np.append(0, ends[:-1])
    is_record = codes[starts] == ord("{")
    for line in np.flatnonzero(~is_record & (codes[starts] != ord("\n"))).tolist():
        is_record[line] = bool(chunk[starts[line] : ends[line]].strip(_BLANK))
    return ends[is_record], is_record


def _refuse_cut(shard: Shard, unended_line: bytes, number: int) -> None:
    if not unended_line.strip(_BLANK):
        return
    try:
        parse(unended_line)
    except ValueError as error:
        # A line that is whole and has another fault fails when it is read, as it would anywhere.
        with contextlib.suppress(ValueError, RecursionError):
            json.loads(unended_line.lstrip(_BLANK).decode(errors="replace"))
            return
        raise DataError(
            f"{shard} seems to be cut in line {number}, its last: {error}. Restore the file, or "
            "delete that line."
        ) from None


def _refuse_other_layout(shard: Shard, first: bytes, number: int, is_only: bool) -> None:
    line = first.strip(_BLANK)
    convert = "Write one object on each line, as `jq -c '%s'` does."
    if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in line[:2]:
        cause = "is UTF-16 or UTF-32. Save the file as UTF-8."
    elif line.startswith(b"["):
        cause = f"begins a JSON array. {convert % '.[]'}"
    elif line == b"{":
        cause = f"begins an object that takes several lines. {convert % '.'}"
    elif is_only and re.match(rb'{"[^"]*":{"0":', line):
        cause = "holds whole columns. In pandas, write with orient='records' and lines=True."
    elif re.search(rb"}\r+{", line):
        cause = "ends in a bare carriage return. Save the file with LF or CRLF line endings."
    else:
        return
    raise DataError(f"{shard} is not JSON Lines as dethost reads it: line {number} {cause}")
