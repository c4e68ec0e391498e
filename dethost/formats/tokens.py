"""Files of bare tokens: their headers, and documents that are rows or that end with a token."""

import contextlib
import functools
import io
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from absl import logging

from dethost.batching.raw import Failure, Stored
from dethost.errors import ArgumentError, DataError
from dethost.formats import signatures
from dethost.formats.entries import Spans
from dethost.formats.index import IndexFormat
from dethost.formats.shards import Shard, files_of
from dethost.formats.spans import Cutter, SpanReader
from dethost.formats.watch import Guard
from dethost.storage.files import StoreFile
from dethost.storage.store import Store, redact_url
from dethost.util.threads import stop_if_cancelled
from dethost.util.vectors import Ints, objects

HEAD = 4096
LONGEST_DOCUMENT = 1 << 30

_LLM_C = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLM_C_HEADER = 1024
_CHUNK = 8 << 20
_MOST_CHECKED_BYTES = 64 << 10

# The bytes of pieces of documents, end to end, and those that are damaged.
Pieces = tuple[np.ndarray, dict[int, Failure]]


class Body(NamedTuple):
    """Where a file's tokens begin, and their shape: one run of them, or rows."""

    dtype: np.dtype[Any]
    offset: int
    shape: tuple[int, ...]


def body_of(path: str, head: bytes, size: int, dtype: np.dtype[Any] | None) -> Body:
    # Shorter signatures are also tokens.
    signatures.refuse_other(path, head, "tokens", "Convert it.", fewest=6)
    if head.startswith(b"\x93NUMPY"):
        body = _numpy_body(path, head)
    elif len(head) >= 12 and (words := struct.unpack_from("<3i", head))[0] in dict(list(_LLM_C)):
        if words[:2] not in _LLM_C:
            raise DataError(
                f"{redact_url(path)} has llm.c's magic number {words[0]} with the version {words[1]}, "
                f"and dethost knows only these pairs: {list(_LLM_C)}."
            )
        body = Body(np.dtype(_LLM_C[words[:2]]), _LLM_C_HEADER, (words[2] % 2**32,))
    else:
        return _bare_body(path, head, size, dtype)
    refuse_other_dtype(path, body.dtype, dtype)
    if (expected := body.offset + math.prod(body.shape) * body.dtype.itemsize) != size:
        raise DataError(
            f"{redact_url(path)} has {size} bytes, but its header announces {expected}. Restore it."
        )
    return body


def refuse_other_dtype(path: str, stored: np.dtype[Any], given: np.dtype[Any] | None) -> None:
    if stored.kind not in "iu":
        raise DataError(f"{redact_url(path)} holds {stored} values, but tokens must be integers.")
    if given is not None and given.name != stored.name:
        raise ArgumentError(
            f"dtype is {given.name}, but {redact_url(path)} says that it holds {stored.name}. Leave "
            "dtype out."
        )


def _numpy_body(path: str, head: bytes) -> Body:
    file, npy = io.BytesIO(head), np.lib.format
    try:
        is_first = npy.read_magic(file) == (1, 0)
        read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        shape, is_fortran, dtype = read(file)
    except Exception as error:  # Its parser raises also those of `ast` and `tokenize`.
        raise DataError(f"{redact_url(path)} has a damaged header: {error}. Restore it.") from error
    if len(shape) not in (1, 2) or min(shape) < 0 or (is_fortran and len(shape) == 2):
        raise DataError(
            f"{redact_url(path)} has the shape {shape}{' in Fortran order' * is_fortran}, but tokens "
            "must be one run, or rows in C order. Save them so, or use ArraySource."
        )
    return Body(dtype, file.tell(), shape)


def _bare_body(path: str, head: bytes, size: int, dtype: np.dtype[Any] | None) -> Body:
    if dtype is None:
        raise ArgumentError(
            f"{redact_url(path)} has no header, and no .idx beside it, so its dtype is unknown. Pass "
            "the one that it was written with: nanoGPT uses dtype='uint16', and OLMo 'uint32'."
        )
    if size % dtype.itemsize:
        raise DataError(
            f"{redact_url(path)} has {size} bytes, which is no whole number of {dtype.name} tokens. It "
            "is cut, or has another dtype."
        )
    if dtype.itemsize == 2 and len(head) >= 256:
        low, high = np.frombuffer(head, "<u2", len(head) // 4 * 2).reshape(-1, 2).T
        if high.max() < 4 and np.median(low) >= 4:
            logging.warning(
                "Every second token of %s is close to 0, as if it held uint32 and not %s.",
                *(redact_url(path), dtype.name),
            )
    if dtype.kind == "i" and np.frombuffer(head, dtype).min(initial=0) < -1000:
        logging.warning(
            "%s has tokens far below 0, as if it held no %s.", redact_url(path), dtype.name
        )
    return Body(dtype, 0, (size // dtype.itemsize,))


def refuse_long(shards: Sequence[Shard], numbers: Ints, records: Ints, lengths: Ints) -> None:
    if lengths.max() > LONGEST_DOCUMENT:
        row = lengths.argmax()
        raise DataError(
            f"Document {records[row]} of {redact_url(shards[numbers[row]].path)} has {lengths[row]} "
            f"bytes, and the limit is {LONGEST_DOCUMENT >> 30} GiB. If the file holds many "
            "documents, pass the eos_id that ends each."
        )


class RowReader:
    """For files that are one document each, or rows of one length."""

    def __init__(self, store: Store, shards: Sequence[Shard], bodies: dict[str, Body]) -> None:
        self._shards, self._files = shards, files_of(store, shards)
        self.guard = Guard(store, shards)
        own = [bodies[shard.path] for shard in shards]
        self._offsets = np.array([body.offset for body in own], np.int64)
        self._lengths = np.array([body.shape[-1] * body.dtype.itemsize for body in own], np.int64)

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        return self._files.kept_open()

    def stored_bytes(self, shards: Ints, records: Ints) -> int:
        return int(self._lengths[shards].sum())

    def sizes(self, shards: Ints, records: Ints) -> Ints:
        return self._lengths[shards]

    def _starts(self, shards: Ints, records: Ints) -> Ints:
        starts: Ints = self._offsets[shards] + records * self._lengths[shards]
        return starts

    def slices(self, shards: Ints, records: Ints, offsets: Ints, lengths: Ints) -> Pieces:
        with self.guard.over(np.unique(shards).tolist()):
            return self._files.joined(shards, self._starts(shards, records) + offsets, lengths), {}

    def read(self, shards: Ints, records: Ints, most_bytes: float) -> Stored | None:
        lengths = self._lengths[shards]
        if lengths.sum() > most_bytes:
            return None
        refuse_long(self._shards, shards, records, lengths)
        with self.guard.over(np.unique(shards).tolist()):
            data = self._files.cut(shards, self._starts(shards, records), lengths)
        return Stored([objects(data)], {})


@functools.cache  # So that two of them compare equal.
def ended_by(eos_id: int, dtype: np.dtype[Any]) -> IndexFormat:
    name = dtype.name + "-be" * (dtype.byteorder == ">")
    return IndexFormat(functools.partial(_scan, eos_id, dtype), f".eos-{eos_id}-{name}")


def _scan(eos_id: int, dtype: np.dtype[Any], store: Store, shard: Shard) -> np.ndarray:
    file = StoreFile(store, shard.path, size := shard.version.size)
    cutter = Cutter(file.seek(body_of(shard.path, file.read(HEAD), size, dtype).offset))
    while chunk := file.read(_CHUNK):
        stop_if_cancelled()
        is_end = np.frombuffer(chunk, dtype) == eos_id
        is_end[-1] |= file.tell() == size
        cutter.add(chunk, (np.flatnonzero(is_end) + 1) * dtype.itemsize)
    return cutter.entries()


class EndedReader(SpanReader):
    def __init__(
        self, store: Store, shards: Sequence[Shard], kind: IndexFormat, index_dir: str | None
    ) -> None:
        super().__init__(store, shards, kind, index_dir)
        self.guard = Guard(store, shards)
        self._is_verified = np.zeros(len(shards), bool)

    def _verified_spans(self, shards: Ints, records: Ints) -> Spans:
        """Checks whole indexes, where no document's checksum would tell of a corrupt entry."""
        spans = self._entries.spans(shards, records, self.longest)
        if self._is_verified[shards].all():
            return spans
        for shard in np.unique(shards[~self._is_verified[shards]]).tolist():
            self._entries.renew(shard)
            self._is_verified[shard] = True
        return self._entries.spans(shards, records, self.longest)

    def sizes(self, shards: Ints, records: Ints) -> Ints:
        return self._verified_spans(shards, records).lengths

    def slices(self, shards: Ints, records: Ints, offsets: Ints, lengths: Ints) -> Pieces:
        """A checksum covers a whole document, so a slice of a long one goes without."""
        spans = self._verified_spans(shards, records)
        is_long = spans.lengths > np.maximum(lengths, _MOST_CHECKED_BYTES)
        order = np.lexsort([offsets, records, shards])
        short, long = order[~is_long[order]], order[is_long[order]]
        data, damage = np.empty(len(shards), object), {}
        if len(short):
            whole = self.read(shards[short], records[short], math.inf)
            assert whole is not None
            bounds = map(slice, offsets[short].tolist(), (offsets + lengths)[short].tolist())
            data[short] = objects(list(map(bytes.__getitem__, whole.arrays[0], bounds)))
            damage = {int(short[row]): why for row, why in whole.failures.items()}
        with self.guard.over(np.unique(shards[long]).tolist()):
            starts = spans.starts[long] + offsets[long]
            data[long] = objects(self._files.cut(shards[long], starts, lengths[long]))
        for row in damage:
            data[row] = bytes(int(lengths[row]))
        return np.frombuffer(b"".join(data), np.uint8), damage

    def _cut(self, shards: Ints, starts: Ints, lengths: Ints) -> list[bytes]:
        return super()._cut(shards, starts, lengths * (lengths <= LONGEST_DOCUMENT))

    def _damage(self, shard: int, record: int, indexes: dict[int, str]) -> Any:
        place = np.array([shard]), np.array([record])
        refuse_long(self._shards, *place, self._entries.spans(*place, self.longest).lengths)
        return super()._damage(shard, record, indexes)
