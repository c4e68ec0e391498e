"""JSON Lines, plain or compressed: finding the lines, reading them, and parsing one."""

import codecs
import contextlib
import functools
import io
import json
import re
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np

from dethost.errors import DataError
from dethost.formats import signatures
from dethost.formats.block_cache import Blocks, Piece
from dethost.formats.discovery import COMPRESSED
from dethost.formats.index import ENTRY, IndexFormat, end_of
from dethost.formats.shards import Shard
from dethost.formats.spans import Cutter, SpanReader
from dethost.storage.files import StoreFile
from dethost.storage.store import Store, base_name, redact_url, unreadable
from dethost.util.threads import stop_if_cancelled
from dethost.util.vectors import Ints, runs

LONGEST_LINE = 256 << 20
DEEPEST = 100
# A compressed file may decode to either of these: bytes, or a multiple of its size.
MOST_DECODED, MOST_EXPANSION = 512 << 20, 500

_CODECS = {"gz": "gzip", "gzip": "gzip", "zst": "zstd", "zstd": "zstd"}
# Files that were joined with `cat` have byte-order marks in the middle too.
_BLANK = b" \t\r\n" + codecs.BOM_UTF8
_PIECE = 1 << 20
_ENTRY = np.dtype([*ENTRY.descr, ("blanks", "<u4")])


def codec_of(path: str) -> str | None:
    if not (match := re.search(f"{COMPRESSED}$", base_name(path).lower())):
        return None
    if match[1] not in _CODECS:
        raise DataError(
            f"{redact_url(path)} is compressed with {match[1]}, but JSON Lines must be plain, gzip or "
            "zstd. Decompress it."
        )
    return _CODECS[match[1]]


def parse(line: bytes) -> dict[str, Any]:
    """Raises a ValueError with the cause."""
    try:
        example = json.loads(line.lstrip(_BLANK).decode())
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not UTF-8 ({error}). Save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        near = error.doc[max(error.pos - 30, 0) : error.pos + 30]
        problem = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}, in {near!r}"
        raise ValueError(f"it is not valid JSON: {problem}") from None
    except RecursionError:
        raise _too_deep() from None
    if type(example) is not dict:
        raise ValueError(f"it must be a JSON object, but is {example!r:.60}")
    if len(line) > 2 * DEEPEST and _may_be_deep(example):
        _refuse_deep(example)
    return example


def _may_be_deep(example: dict[str, Any]) -> bool:
    return not {dict, list}.isdisjoint(map(type, example.values()))


def _refuse_deep(example: dict[str, Any]) -> None:
    level: list[Any] = [example]
    for _ in range(DEEPEST):
        groups = (each.values() if type(each) is dict else each for each in level)
        nested = (group for group in groups if not {dict, list}.isdisjoint(map(type, group)))
        if not (level := [x for group in nested for x in group if type(x) in (dict, list)]):
            return
    raise _too_deep()


def _too_deep() -> ValueError:
    return ValueError(f"it is nested more than {DEEPEST} deep, which is the limit. Flatten it")


@contextlib.contextmanager
def _decompressing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unreadable(path, OSError(f"{error}. It is cut or damaged, so restore it.")) from error


def _opened(store: Store, shard: Shard) -> IO[bytes]:
    raw = StoreFile(store, shard.path, shard.version.size)
    file = io.BufferedReader(raw, min(raw.best_read, shard.version.size + 1))
    codec = codec_of(shard.path)
    expected = f"compressed with {codec}" if codec else "JSON Lines"
    hint = "Name it so: .jsonl, .jsonl.gz, .jsonl.zst or .parquet."
    head = file.peek(signatures.HEAD)
    signatures.refuse_other(shard.path, head, expected, hint)
    if codec is None:
        return file
    if head.lstrip(_BLANK).startswith(b'{"'):
        raise DataError(f"{redact_url(shard.path)} should be {expected}, but is plain text. {hint}")
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(file, codec), 64 << 10)


def _chunks(store: Store, shard: Shard) -> Iterator[bytes]:
    """Yields runs of whole lines, except that a line which is too long is cut."""
    file, left = _opened(store, shard), max(MOST_DECODED, MOST_EXPANSION * shard.version.size)
    with _decompressing(shard.path):
        while chunk := file.read(_PIECE):
            stop_if_cancelled()
            chunk += file.readline(LONGEST_LINE + 1)
            if (left := left - len(chunk)) < 0:
                raise DataError(
                    f"{redact_url(shard.path)} decodes to more than {MOST_EXPANSION} times its size "
                    f"and {MOST_DECODED >> 20} MiB, which is the limit. Decompress it first."
                )
            yield chunk


def _lines_of(chunk: bytes) -> tuple[Ints, np.ndarray]:
    """Returns where each line ends, and whether it holds anything."""
    codes = np.frombuffer(chunk, np.uint8)
    ends = np.append(np.flatnonzero(codes[:-1] == ord("\n")) + 1, len(chunk))
    starts = np.append(0, ends[:-1])
    is_real = codes[starts] == ord("{")
    for line in np.flatnonzero(~is_real & (codes[starts] != ord("\n"))).tolist():
        is_real[line] = bool(chunk[starts[line] : ends[line]].strip(_BLANK))
    return ends, is_real


def _scan(store: Store, shard: Shard) -> np.ndarray:
    """A record is a line with the blank ones before it, which the entries count."""
    cutter, pad_values, lines, records, chunk = Cutter(), [], 0, 0, b""
    for chunk in _chunks(store, shard):
        if not chunk.strip(_BLANK):
            ends, is_real = np.zeros(0, np.int64), np.zeros(chunk.count(b"\n"), bool)
        else:
            ends, is_real = _lines_of(chunk)
            ends = ends[is_real]
        numbers = lines + np.flatnonzero(is_real)
        if len(ends) and not records:
            is_only = len(ends) == 1 and not chunk.endswith(b"\n")
            _refuse_other_layout(shard.path, chunk[: ends[0]], numbers[0] + 1, is_only)
        lengths = np.diff([cutter.end - cutter.position, *ends, len(chunk)])
        if (is_long := lengths > LONGEST_LINE).any():
            raise DataError(
                f"Line {np.append(numbers, lines)[is_long.argmax()] + 1} of {redact_url(shard.path)} "
                f"is longer than {LONGEST_LINE >> 20} MiB, which is the limit. Split its document."
            )
        cutter.add(chunk, ends)
        pad_values.append(numbers - np.arange(records, records + len(ends)))
        lines, records = lines + len(is_real), records + len(ends)
    if (last := chunk[chunk.rfind(b"\n") + 1 :]).strip(_BLANK):
        try:
            parse(last)
        except ValueError as error:
            raise DataError(
                f"{redact_url(shard.path)} seems to be cut in line {lines}, its last: {error}. Restore "
                "the file, or delete that line."
            ) from None
    entries = cutter.entries(_ENTRY)
    entries["blanks"] = np.concatenate([*pad_values, [0]])
    return entries


def _refuse_other_layout(path: str, first: bytes, number: int, is_only: bool) -> None:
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
    raise DataError(
        f"{redact_url(path)} is not JSON Lines as dethost reads it: line {number} {cause}"
    )


LINES = IndexFormat(_scan, ".lines", _ENTRY)


class LineReader(SpanReader):
    noun = "Line"
    longest = LONGEST_LINE

    def __init__(self, store: Store, shards: Sequence[Shard], index_dir: str | None) -> None:
        super().__init__(store, shards, LINES, index_dir)
        self._is_compressed = np.array([codec_of(shard.path) is not None for shard in shards])
        self._blocks = Blocks()

    def number_of(self, shard: int, record: int) -> int:
        entries, _ = self._entries.pairs(np.array([shard]), np.array([record]))
        return int(record) + int(entries["blanks"][0]) + 1

    def _cut(self, shards: Ints, starts: Ints, lengths: Ints) -> list[bytes]:
        if not (is_compressed := self._is_compressed[shards]).any():
            return super()._cut(shards, starts, lengths)
        lines = super()._cut(shards, starts, lengths * ~is_compressed)
        for shard, run in runs(shards):
            if self._is_compressed[shard]:
                lines[run] = self._decoded(shard, starts[run], lengths[run])
        return lines

    def _decoded(self, shard: int, starts: Ints, lengths: Ints) -> Iterator[bytes]:
        if not self._store.is_remote:
            self._shards[shard].check_unchanged(self._store)
        decode = functools.partial(_pieces, self._store, self._shards[shard])

        @functools.lru_cache(1)
        def piece(number: int) -> bytes:
            return self._blocks.piece(shard, number, decode) or b""

        for start, length in zip(starts.tolist(), lengths.tolist(), strict=True):
            number, offset = divmod(start, _PIECE)
            line = piece(number)[offset : offset + length] if length else b""
            if length and offset + length > _PIECE:
                more = range(_PIECE, offset + length, _PIECE)
                rest = (piece(number + n // _PIECE)[: offset + length - n] for n in more)
                line = b"".join([line, *rest])
            yield line


def _pieces(store: Store, shard: Shard) -> Iterator[Piece]:
    file, left = _opened(store, shard), end_of(shard)
    buffers = min(shard.version.size, 8 << 20 if store.is_remote else 1 << 20) + (2 << 20)
    try:
        with _decompressing(shard.path):
            while content := file.read(_PIECE):
                left -= len(content)
                yield Piece(content, len(content), buffers * (left > 0))
    except DataError:
        shard.check_unchanged(store)
        raise
