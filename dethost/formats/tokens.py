"""Files of bare tokens: their headers, and documents that are rows or that a token marks."""

import abc
import dataclasses
import io
import itertools
import math
import re
import struct
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, Self

import google_crc32c
import numpy as np
from absl import logging

from dethost.batching.columns import Columns, Ragged
from dethost.batching.failures import RowError
from dethost.batching.processors import Processor
from dethost.batching.raw import RawBatch, RawRecords, check_budget
from dethost.batching.slices import PackedFeatures, Slicer, Slices
from dethost.batching.spec import ArraySpec
from dethost.errors import ArgumentError, ArgumentTypeError, DataError
from dethost.formats.base import Description, Format, ShardFiles, ShardReader, ShardSet
from dethost.formats.discovery import abbreviate, refuse_other_content
from dethost.formats.index import EntryBuilder, IndexFormat
from dethost.formats.index_reader import IndexedReader, Spans
from dethost.formats.shards import Shard, file_set, heads_and_digests
from dethost.planning.packing import PackRules
from dethost.storage.files import StoreFile
from dethost.storage.store import Store
from dethost.util.threads import stop_if_cancelled
from dethost.util.vectors import Ints, UInt64s, objects

MAX_DOCUMENT_BYTES = 1 << 30
HEAD_BYTES = 4096
MEGATRON_MAGIC = b"MMIDIDX\0\0"

_INT32 = np.dtype(np.int32)
# The largest vocabularies have about a million ids, and labels use -100.
_MAX_ID = 1 << 21
_MIN_ID = -1000
_NO_TOKENS = "%s may hold no %s tokens: %s. Check dtype, and that only files of tokens are listed."
# By magic number and version.
_LLM_C_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLM_C_HEADER_BYTES = 1024
_CHUNK_BYTES = 8 << 20
# A slice of a longer document is read alone, and so without the document's checksum.
_MAX_CHECKED_BYTES = 64 << 10


class DocumentReader(ShardReader):
    """Also reads documents' sizes and parts of them, in any order, for `pack`."""

    format: "TokenFormat"
    _has_warned = False

    def read(self, shards: Ints, records: Ints, max_bytes: float = math.inf) -> RawBatch:
        raw = super().read(shards, records, max_bytes)
        assert isinstance(raw, RawRecords)
        if self._watches_ids and not raw.failures:
            self.warn_of_ids(b"".join(raw.data), shards, map(len, raw.data))
        return raw

    @property
    def _watches_ids(self) -> bool:
        limits = np.iinfo(self.format.dtype)
        can_be_odd = limits.min < _MIN_ID or limits.max > _MAX_ID
        return can_be_odd and not self._has_warned and not self.format.has_warned

    def warn_of_ids(self, content: Any, shards: Ints, sizes: Iterable[int]) -> None:
        """Warns once if pieces of these shards, which lie end to end, have an impossible id."""
        ids = np.frombuffer(content, self.format.dtype)
        place = _odd_id_among(ids) if self._watches_ids else None
        if place is not None:
            self._has_warned = True
            row = np.cumsum(list(sizes)).searchsorted(place * ids.itemsize, "right")
            problem = f"no vocabulary has the id {ids[place]}"
            logging.warning(_NO_TOKENS, self.files.shards[shards[row]], ids.dtype, problem)

    @abc.abstractmethod
    def sizes(self, shards: Ints, records: Ints) -> Ints:
        """Returns each document's bytes."""

    @abc.abstractmethod
    def slices(
        self, shards: Ints, records: Ints, offsets: Ints, lengths: Ints
    ) -> tuple[np.ndarray, list[RowError]]:
        """Returns byte ranges of documents end to end, and the failures of damaged ones."""

    def refuse_long(self, shards: Ints, records: Ints, sizes: Ints) -> None:
        row = sizes.argmax()
        if sizes[row] > MAX_DOCUMENT_BYTES:
            raise DataError(
                f"Document {records[row]} of {self.files.shards[shards[row]]} has {sizes[row]} "
                f"bytes, and the limit is {MAX_DOCUMENT_BYTES >> 30} GiB. If the file holds many "
                "documents, pass the eos_id that ends each, or the bos_id that begins each."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenFormat(Format[DocumentReader]):
    """What all files of tokens share. An example is `{"tokens": array}` of int32.

    Attributes:
        given_dtype: The user's dtype, which a file without a header needs.
        dtype: How the files store their tokens, once they are surveyed.
        has_warned: Whether the survey has warned of bytes that seem to be no tokens.
    """

    unit = "document"
    has_columns = False
    is_mergeable = True

    given_dtype: np.dtype[Any] | None = dataclasses.field(compare=False)
    dtype: np.dtype[Any] = _INT32
    has_warned: bool = dataclasses.field(default=False, compare=False)

    @property
    def flags(self) -> tuple[str, ...]:
        return (
            "--format",
            "tokens",
            *(("--dtype", str(self.given_dtype)) if self.given_dtype else ()),
        )

    def surveyed(self, shards: Sequence[Shard]) -> Self:
        """Returns the format with the files' one dtype. Their descriptions begin with a `Head`."""
        heads = {shard.path: Head(*shard.metadata.values[0]) for shard in shards}
        examples = {heads[shard.path].dtype: shard for shard in shards}
        for name, shard in examples.items():
            refuse_other_dtype(shard.sidecar or shard, np.dtype(name), self.given_dtype)
        if len(examples) > 1:
            held = " and ".join(f"{shard} holds {np.dtype(x)}" for x, shard in examples.items())
            raise DataError(
                f"{held}. Make a source for each dtype, and join them with concatenate."
            )
        dtype = np.dtype(next(iter(examples), _INT32))
        _warn_of_copies({path: head.checksums for path, head in heads.items() if head.checksums})
        problems = {
            path: head.problem or head.dtype_problem
            for path, head in heads.items()
            if head.problem or (head.dtype_problem and self.given_dtype is not None)
        }
        if problems:
            logging.warning(_NO_TOKENS, abbreviate(problems), dtype, next(iter(problems.values())))
        return dataclasses.replace(self, dtype=dtype, has_warned=bool(problems))

    def describe_body(self, shard: Shard, head: bytes, digest: str = "") -> Description:
        """Describes a file of bare tokens, which begins with these bytes."""
        dtype, offset, shape = _body_of(shard, head, self.given_dtype)
        first = Head.of(head[offset:HEAD_BYTES], dtype)
        return Description([list(first), offset, list(shape), digest])

    def accepts(self, description: Description) -> bool:
        """A file without a header was described in the dtype that was given then."""
        (dtype, *_), offset, *_ = description.values
        return offset > 0 or (self.given_dtype is not None and self.given_dtype == dtype)

    def decoder(self) -> Processor[RawRecords]:
        return _Decoder(self.dtype)

    def slicer(self, dataset: ShardSet[DocumentReader], rules: PackRules) -> Slicer:
        features = PackedFeatures.among({("tokens",): ArraySpec((None,), _INT32)}, rules)
        lacking = features.lacking(rules)
        if lacking:
            raise ArgumentError(f"pack finds {lacking}. Token files have only 'tokens'.")
        return _TokenSlicer(dataset, self.dtype, features)

    def identity(self, shards: Sequence[Shard]) -> dict[str, Any]:
        return {**super().identity(shards), "format": f"{self.dtype} tokens"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenRows(TokenFormat):
    """Files that are one document each, or a matrix with a document in each row."""

    name = "tokens"

    def describe(self, store: Store, shards: list[Shard], is_stored: bool) -> list[Description]:
        pairs = zip(shards, heads_and_digests(store, shards), strict=True)
        return [self.describe_body(shard, head, digest) for shard, (head, digest) in pairs]

    def survey(self, store: Store, shards: list[Shard]) -> tuple[Self, list[Shard]]:
        counted = []
        for shard in shards:
            _, offset, shape, digest = shard.metadata.values
            length = shape[0] if len(shape) == 2 else min(shape[0], 1)
            counted.append(shard.counted(length, _Rows(offset, shape[-1], digest)))
        return self.surveyed(shards), counted

    def content_digests(self, store: Store, shards: Sequence[Shard]) -> list[str]:
        return [shard.metadata.digest for shard in shards]

    def open(self, files: ShardFiles) -> DocumentReader:
        return _RowReader(files, self)

    def identity(self, shards: Sequence[Shard]) -> dict[str, Any]:
        return {**super().identity(shards), "eos_id": None}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DelimitedTokens(TokenFormat):
    """Files in which one token ends each document, or begins it.

    Attributes:
        role: `"eos"` or `"bos"`, as in the name of the user's argument.
        marker: The token.
    """

    name = "delimited tokens"

    role: Literal["eos", "bos"]
    marker: int

    @property
    def index_format(self) -> IndexFormat:
        dtype = f"{self.dtype.name}-be" if self.dtype.byteorder == ">" else self.dtype.name
        return IndexFormat(self._scan, f".{self.role}-{self.marker}-{dtype}", flags=self.flags)

    @property
    def catalog_key(self) -> str:
        return f"{self.role}-{self.marker}"

    @property
    def flags(self) -> tuple[str, ...]:
        return *super().flags, f"--{self.role}-id", str(self.marker)

    def describe(self, store: Store, shards: list[Shard], is_stored: bool) -> list[Description]:
        return list(map(self.describe_body, shards, file_set(store, shards).heads(HEAD_BYTES)))

    def survey(self, store: Store, shards: list[Shard]) -> tuple[Self, list[Shard]]:
        format = self.surveyed(shards)
        if self.marker > np.iinfo(format.dtype).max:
            raise ArgumentError(
                f"{self.role}_id={self.marker} is no {format.dtype.name}, as the tokens are. Check "
                "both."
            )
        return format, shards

    def open(self, files: ShardFiles) -> DocumentReader:
        return _DelimitedReader(files, self)

    def check(self, dataset: ShardSet[DocumentReader]) -> None:
        shards = dataset.listed
        if all(shard.length <= 1 for shard in shards) and any(x.size > 1e5 for x in shards):
            logging.warning(
                "%s_id=%d divides none of the files, so each is one document. Check it and dtype.",
                self.role,
                self.marker,
            )

    def identity(self, shards: Sequence[Shard]) -> dict[str, Any]:
        return {**super().identity(shards), "eos_id": None, f"{self.role}_id": self.marker}

    def _scan(self, store: Store, shard: Shard) -> np.ndarray:
        file = StoreFile(store, shard.path, shard.size)
        body = _body_of(shard, file.read(HEAD_BYTES), self.dtype)
        file.seek(body.offset)
        builder = EntryBuilder(body.offset)
        while chunk := file.read(_CHUNK_BYTES):
            stop_if_cancelled()
            markers = np.flatnonzero(np.frombuffer(chunk, self.dtype) == self.marker)
            ends = (markers + 1 if self.role == "eos" else markers) * self.dtype.itemsize
            # No document ends where the file begins.
            builder.add(chunk, ends[builder.position + ends > body.offset])
        builder.end_record()
        return builder.entries()


class _Rows(NamedTuple):
    """A shard's metadata: its first row's byte, the tokens in each, and the digest of its ends."""

    offset: int
    width: int
    digest: str


class _RowReader(DocumentReader):
    def __init__(self, files: ShardFiles, format: TokenRows) -> None:
        super().__init__(files)
        self.format = format
        layouts: list[_Rows] = [shard.metadata for shard in files.shards]
        self._offsets = np.array([rows.offset for rows in layouts], np.int64)
        self._sizes = np.array([rows.width for rows in layouts], np.int64) * format.dtype.itemsize

    def stored_bytes(self, shards: Ints, records: Ints) -> int:
        return int(self._sizes[shards].sum())

    def sizes(self, shards: Ints, records: Ints) -> Ints:
        return self._sizes[shards]

    def _starts(self, shards: Ints, records: Ints) -> Ints:
        starts: Ints = self._offsets[shards] + records * self._sizes[shards]
        return starts

    def read_sorted(self, shards: Ints, records: Ints, max_bytes: float) -> RawRecords:
        sizes = self._sizes[shards]
        check_budget(sizes.sum(), max_bytes)
        self.refuse_long(shards, records, sizes)
        with self.files.guard.over(shards):
            data = self.files.ranges.cut(shards, self._starts(shards, records), sizes)
        return RawRecords(objects(data))

    def slices(
        self, shards: Ints, records: Ints, offsets: Ints, lengths: Ints
    ) -> tuple[np.ndarray, list[RowError]]:
        starts = self._starts(shards, records) + offsets
        with self.files.guard.over(shards):
            return self.files.ranges.joined(shards, starts, lengths), []


class _DelimitedReader(IndexedReader, DocumentReader):
    def __init__(self, files: ShardFiles, format: DelimitedTokens) -> None:
        super().__init__(files, format)
        self.format = format
        self._is_verified = np.zeros(len(files.shards), bool)

    def _verified_spans(self, shards: Ints, records: Ints) -> Spans:
        """Checks whole indexes, where no document's checksum would tell of a corrupt entry."""
        spans = self.spans(shards, records)
        unverified = np.unique(shards[~self._is_verified[shards]]).tolist()
        for shard in unverified:
            if not self.files.store.is_remote:
                self.files.shards[shard].check_unchanged(self.files.store)
            self.entries.verify(shard)
            self._is_verified[shard] = True
        return self.spans(shards, records) if unverified else spans

    def sizes(self, shards: Ints, records: Ints) -> Ints:
        return self._verified_spans(shards, records).lengths

    def slices(
        self, shards: Ints, records: Ints, offsets: Ints, lengths: Ints
    ) -> tuple[np.ndarray, list[RowError]]:
        spans = self._verified_spans(shards, records)
        is_long = spans.lengths > np.maximum(lengths, _MAX_CHECKED_BYTES)
        order = np.lexsort([offsets, records, shards])
        short = order[~is_long[order]]
        long = order[is_long[order]]
        data = np.empty(len(shards), object)
        failures = []
        if len(short):
            whole = self.read_sorted(shards[short], records[short], math.inf)
            bounds = map(slice, offsets[short].tolist(), (offsets + lengths)[short].tolist())
            data[short] = objects(list(map(bytes.__getitem__, whole.data, bounds)))
            failures = [failure.among(short) for failure in whole.failures]
        with self.files.guard.over(shards[long]):
            starts = spans.starts[long] + offsets[long]
            data[long] = objects(self.files.ranges.cut(shards[long], starts, lengths[long]))
        for failure in failures:
            data[failure.row] = bytes(int(lengths[failure.row]))
        return np.frombuffer(b"".join(data), np.uint8), failures

    def cut(self, shards: Ints, starts: Ints, lengths: Ints) -> list[bytes]:
        # A length beyond the limit may be a corrupt entry's, so the index is verified first.
        return super().cut(shards, starts, np.where(lengths <= MAX_DOCUMENT_BYTES, lengths, 0))

    def failure(self, row: int, shard: int, record: int, is_suspect: bool) -> RowError:
        place = np.array([shard]), np.array([record])
        self.refuse_long(*place, self.spans(*place).lengths)
        return super().failure(row, shard, record, is_suspect)


def _odd_id_among(ids: np.ndarray) -> int | None:
    """Returns the place of an id that no vocabulary has, if there is one."""
    if int(ids.max(initial=0)) > _MAX_ID:
        return int(ids.argmax())
    if ids.dtype.kind == "i" and int(ids.min(initial=0)) < _MIN_ID:
        return int(ids.argmin())
    return None


class Head(NamedTuple):
    """What a file's first tokens show, in JSON values.

    Attributes:
        checksums: Of its first 8, 16, 32, ... bytes, so that they begin alike if files do.
        problem: Why they seem to be no tokens.
        dtype_problem: Why they seem to have another dtype, which counts only if a user gave it.
    """

    dtype: str
    checksums: str
    problem: str | None
    dtype_problem: str | None

    @classmethod
    def of(cls, head: bytes, dtype: np.dtype[Any]) -> "Head":
        # Padding, or a file of a few tokens, is alike by chance.
        powers = range(3, len(head).bit_length()) if len(set(head)) > 4 else ()
        checksums = "".join(f"{google_crc32c.value(head[: 1 << n]):08x}" for n in powers)
        return cls(dtype.str, checksums, _why_no_tokens(head, dtype), _why_other_dtype(head, dtype))


def _why_no_tokens(head: bytes, dtype: np.dtype[Any]) -> str | None:
    ids = np.frombuffer(head, dtype, len(head) // dtype.itemsize)
    place = _odd_id_among(ids)
    if place is not None:
        return f"no vocabulary has the id {ids[place]}"
    # In a narrow dtype, any id is possible. Only many of them together tell anything.
    if len(head) >= 32 and set(head) == {0, 1}:
        return "each byte is 0 or 1, as in a mask"
    is_text = not re.search("[\0-\b\x0e-\x1f\ufffd]", head.decode(errors="replace")[:-1])
    if is_text and dtype.itemsize > 1 and len(set(head)) > 8:
        return "the bytes are text"
    return None


def _why_other_dtype(head: bytes, dtype: np.dtype[Any]) -> str | None:
    if len(head) < 256:
        return None
    ids = np.frombuffer(head, dtype, len(head) // dtype.itemsize)
    for width in (4, 8):
        wide = np.frombuffer(head, f"<u{width}", len(head) // width)
        step = width // dtype.itemsize
        if step > 1 and wide.max() < 1 << 18 and np.median(ids[::step]) >= 4:
            return f"only one id in {step} is far from 0, as if the dtype were {wide.dtype}"
    if dtype.itemsize == 2 and len(np.unique(ids >> 8)) > 1.2 * len(np.unique(ids & 255)) + 16:
        return "the high bytes vary more than the low ones, as in the other byte order"
    return None


def _warn_of_copies(heads: dict[str, str]) -> None:
    for one, other in itertools.pairwise(sorted(heads, key=heads.__getitem__)):
        if heads[other].startswith(heads[one]):
            logging.warning(
                "Two files begin with the same tokens, as a merged file and its first part do, so "
                "documents may be read twice: %s. List only the parts, or only the whole.",
                abbreviate([one, other]),
            )
            return


def _to_int32(tokens: np.ndarray, lengths: Ints) -> tuple[np.ndarray, list[RowError]]:
    """Converts documents that lie end to end. One with a token beyond int32 has failed."""
    values = tokens.astype(np.int32)
    if np.can_cast(tokens.dtype, np.int32):
        return values, []
    wrong = np.flatnonzero(values != tokens)
    rows, firsts = np.unique(lengths.cumsum().searchsorted(wrong, "right"), return_index=True)
    failures = []
    for row, token in zip(rows.tolist(), tokens[wrong[firsts]], strict=True):
        problem = (
            f"it has the token {token}, which is no int32. The file is damaged, or its dtype is "
            f"not {tokens.dtype.name}."
        )
        failures.append(RowError(row, problem, is_damage=True))
    return values, failures


class _Decoder(Processor[RawRecords]):
    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._dtype = dtype

    def run(self, raw: RawRecords, keys: UInt64s) -> Columns:
        tokens = np.frombuffer(b"".join(raw.data), self._dtype)
        lengths = np.fromiter(map(len, raw.data), np.int64) // self._dtype.itemsize
        values, failures = _to_int32(tokens, lengths)
        if failures:
            raise failures[0]
        return Columns({"tokens": 0}, [Ragged(values, lengths[:, None])])


class _TokenSlicer(Slicer):
    def __init__(
        self, dataset: ShardSet[DocumentReader], dtype: np.dtype[Any], features: PackedFeatures
    ) -> None:
        self._dataset = dataset
        self._dtype = dtype
        self.features = features

    def lengths(self, indices: Ints) -> Ints:
        sizes = self._dataset.reader.sizes(*self._dataset.shard_map.locate(indices))
        return sizes[:, None] // self._dtype.itemsize

    def slices(self, indices: Ints, starts: Ints, lengths: Ints) -> Slices:
        shards, records = self._dataset.shard_map.locate(indices)
        width = self._dtype.itemsize
        sizes = lengths[:, 0] * width
        content, failures = self._dataset.reader.slices(shards, records, starts * width, sizes)
        self._dataset.reader.warn_of_ids(content, shards, sizes)
        tokens = content.view(self._dtype)
        if np.can_cast(self._dtype, np.int32):  # The rows widen them, which saves a copy.
            return Slices([tokens], failures)
        values, too_large = _to_int32(tokens, lengths[:, 0])
        return Slices([values], failures + too_large)


def as_dtype(dtype: Any) -> np.dtype[Any] | None:
    """Checks a user's `dtype=`."""
    if dtype is None:
        return None
    try:
        given: np.dtype[Any] = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        given = np.dtype(object)
    # Not `int`, whose width the user has not chosen.
    if given.kind not in "iu" or dtype is int:
        raise ArgumentTypeError(f"dtype must be an integer's, such as 'uint16', not {dtype!r:.80}.")
    return given


def refuse_other_dtype(shard: Shard, stored: np.dtype[Any], given: np.dtype[Any] | None) -> None:
    if stored.kind not in "iu":
        raise DataError(f"{shard} holds {stored} values, but tokens must be integers.")
    if given is not None and given.name != stored.name:
        raise ArgumentError(
            f"dtype is {given.name}, but {shard} says that it holds {stored.name}. Leave dtype out."
        )


class Body(NamedTuple):
    """Where a file's tokens begin, and their shape: one run of them, or rows."""

    dtype: np.dtype[Any]
    offset: int
    shape: tuple[int, ...]


def _body_of(shard: Shard, head: bytes, dtype: np.dtype[Any] | None) -> Body:
    # Shorter signatures are also tokens.
    refuse_other_content(shard.path, head, "tokens", "Convert it.", min_signature=6)
    if head.startswith(MEGATRON_MAGIC):
        raise DataError(f"{shard} is Megatron's index. Name it NAME.idx, and its tokens NAME.bin.")
    body = _numpy_body(shard, head) or _llm_c_body(shard, head)
    if body is None:
        return _bare_body(shard, dtype)
    refuse_other_dtype(shard, body.dtype, dtype)
    expected = body.offset + math.prod(body.shape) * body.dtype.itemsize
    if expected != shard.size:
        raise DataError(
            f"{shard} has {shard.size} bytes, but its header announces {expected}. "
            + ("Restore it." if shard.size < expected else "Save each array in a file of its own.")
        )
    return body


def _numpy_body(shard: Shard, head: bytes) -> Body | None:
    if not head.startswith(b"\x93NUMPY"):
        return None
    file = io.BytesIO(head)
    try:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(file)
    except Exception as error:  # Its parser raises also those of `ast` and `tokenize`.
        raise DataError(
            f"{shard} has no header of a plain array: {error}. Restore it, or save only its tokens."
        ) from error
    if len(shape) not in (1, 2) or min(shape) < 0 or (is_fortran and len(shape) == 2):
        order = " in Fortran order" if is_fortran else ""
        raise DataError(
            f"{shard} has the shape {shape}{order}, but tokens must be one run, or rows in C "
            "order. Save them so, or use ArraySource."
        )
    return Body(dtype, file.tell(), shape)


def _llm_c_body(shard: Shard, head: bytes) -> Body | None:
    if len(head) < 12:
        return None
    magic, version, count = struct.unpack_from("<iiI", head)
    if all(magic != known for known, _ in _LLM_C_DTYPES):
        return None
    if (magic, version) not in _LLM_C_DTYPES:
        raise DataError(
            f"{shard} has llm.c's magic number {magic} with the version {version}, and dethost "
            f"knows only these pairs: {list(_LLM_C_DTYPES)}."
        )
    return Body(np.dtype(_LLM_C_DTYPES[magic, version]), _LLM_C_HEADER_BYTES, (count,))


def _bare_body(shard: Shard, dtype: np.dtype[Any] | None) -> Body:
    if dtype is None:
        raise ArgumentError(
            f"{shard} has no header, and no .idx beside it, so its dtype is unknown. Pass the one "
            "that it was written with: dtype='uint16' is usual for up to 65,536 ids, as in nanoGPT "
            "and OLMo 1, and 'uint32' for more, as in OLMo 2. Of a signed pair, list both URLs."
        )
    if shard.size % dtype.itemsize:
        raise DataError(
            f"{shard} has {shard.size} bytes, which is no whole number of {dtype.name} tokens. It "
            "is cut, or has another dtype."
        )
    return Body(dtype, 0, (shard.size // dtype.itemsize,))
