"""What the footers of Parquet files say: the columns, and the rows of each group."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow
import pyarrow.parquet

from dethost.errors import ArgumentError, DataError
from dethost.formats import arrow, signatures
from dethost.formats.shards import Shard, files_of
from dethost.storage.store import Store, redact_url, unreadable
from dethost.util.vectors import Ints

LARGEST_GROUP = 16 << 30

_MAGIC = b"PAR1"
_FOOTERS_AT_ONCE = 64


class Footer(NamedTuple):
    """What is kept of a footer. The whole of it can take megabytes.

    Attributes:
        rows: The rows of each group.
        stored: The bytes of each group's chosen columns.
        decoded: The same, decompressed.
    """

    length: int
    digest: str
    rows: Ints
    stored: Ints
    decoded: Ints


@contextlib.contextmanager
def translated(path: str) -> Iterator[None]:
    try:
        yield
    except (pyarrow.ArrowException, OSError, ValueError, LookupError, OverflowError) as error:
        detail = f"{str(error).strip().rstrip('.')}. If it is damaged, restore it."
        raise unreadable(path, OSError(detail)) from error


def digest_of(footer: bytes) -> str:
    return hashlib.sha256(footer).hexdigest()[:16]


def metadata_of(footer: bytes) -> Any:
    return pyarrow.parquet.read_metadata(pyarrow.BufferReader(_MAGIC + footer))


def opened(file: Any, metadata: Any, **options: Any) -> Any:
    # In nanoseconds, Spark's times before 1677 or after 2262 would wrap around.
    return pyarrow.parquet.ParquetFile(
        file, metadata=metadata, coerce_int96_timestamp_unit="us", **options
    )


def _labels(schema: Any, columns: Any) -> dict[str, Any]:
    """Returns the names of the classes in each column, as Hugging Face lists them."""
    with contextlib.suppress(TypeError, ValueError, KeyError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {x: features[x]["names"] for x in columns if "names" in features.get(x, ())}
    return {}


def _footer_length(store: Store, shard: Shard, tail: bytes) -> int:
    length = int.from_bytes(tail[:4], "little") + len(tail)
    if tail[4:] == _MAGIC and length + len(_MAGIC) <= shard.version.size:
        return length
    (head,) = files_of(store, [shard]).heads(signatures.HEAD)
    signatures.refuse_other(shard.path, head, "Parquet", "Decompress or convert it.")
    cause = "encrypted" if tail[4:] == b"PARE" else "cut, still being written, or no Parquet"
    raise DataError(f"{redact_url(shard.path)} has no readable footer: it is {cause}. Restore it.")


def _raw_footers(store: Store, shards: Sequence[Shard]) -> Iterator[bytes]:
    for start in range(0, len(shards), _FOOTERS_AT_ONCE):
        files = files_of(store, own := shards[start : start + _FOOTERS_AT_ONCE])
        pairs = zip(own, files.tails(8), strict=True)
        lengths = np.array([_footer_length(store, *pair) for pair in pairs])
        yield from files.cut(np.arange(len(own)), files.sizes - lengths, lengths)


def survey(
    store: Store, shards: Sequence[Shard], columns: list[str] | None
) -> tuple[list[Footer], dict[str, Any]]:
    """Returns each file's footer, and the type of each chosen column in all of them."""
    common: dict[str, Any] = {}
    labels: dict[str, Any] = {}
    footers, first = [], ""
    for shard, raw in zip(shards, _raw_footers(store, shards), strict=True):
        with translated(shard.path):
            metadata = metadata_of(raw)
            schema = opened(pyarrow.BufferReader(raw), metadata).schema_arrow
            own = [(field.name, arrow.plain_type(field.type)) for field in schema]
            footer = _footer(raw, metadata, leaves_of(schema, columns))
        _check_groups(shard, footer, metadata.num_rows)
        footers.append(footer)
        if footer.rows.sum():
            kinds = _chosen(shard.path, own, columns)
            common = _merged(common, kinds, first, shard.path) if first else kinds
            first = first or shard.path
            for name, classes in _labels(schema, kinds).items():
                if labels.setdefault(name, classes) != classes:
                    raise DataError(
                        f"The labels in {name!r} stand for {classes!r:.100} in "
                        f"{redact_url(shard.path)}, but for {labels[name]!r:.100} in the files before "
                        "it. Make a source of each kind, map their labels, and concatenate them."
                    )
    return footers, common


def leaves_of(schema: Any, columns: Any) -> list[int]:
    """Returns the numbers of the stored columns that make up these fields."""
    owners = [field.name for field in schema for _ in range(_leaf_count(field.type))]
    return [number for number, name in enumerate(owners) if columns is None or name in columns]


def _leaf_count(kind: Any) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_leaf_count(kind.field(n).type) for n in range(kind.num_fields)) or 1


def _footer(raw: bytes, metadata: Any, leaves: list[int]) -> Footer:
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    chunks = [[group.column(leaf) for leaf in leaves] for group in groups]
    numbers = (
        [group.num_rows for group in groups],
        [sum(chunk.total_compressed_size for chunk in own) for own in chunks],
        [sum(chunk.total_uncompressed_size for chunk in own) for own in chunks],
    )
    return Footer(len(raw), digest_of(raw), *(np.array(each, np.int64) for each in numbers))


def _check_groups(shard: Shard, footer: Footer, rows: int) -> None:
    if (footer.rows < 0).any() or sum(footer.rows.tolist()) != rows or rows > 2**48:
        raise DataError(
            f"{redact_url(shard.path)} is damaged: it claims {rows} rows, and its row groups "
            f"{sum(footer.rows.tolist())}. Restore it."
        )
    if (largest := footer.decoded.max(initial=0)) > LARGEST_GROUP:
        raise DataError(
            f"A row group of {redact_url(shard.path)} decodes to {largest} bytes, and the limit is "
            f"{LARGEST_GROUP >> 30} GiB. Write smaller row groups, or choose fewer columns."
        )


def _chosen(path: str, own: list[tuple[str, Any]], columns: list[str] | None) -> dict[str, Any]:
    names, kinds = [name for name, _ in own], dict(own)
    if missing := [name for name in columns or () if name not in kinds]:
        hint = " A partition's folder is no column: make a source of each, and add it with map."
        hint *= f"/{missing[0]}=" in path
        raise ArgumentError(
            f"{redact_url(path)} has no column {missing[0]!r}. It has {names}.{hint}"
        )
    if twice := [name for name in columns or names if names.count(name) > 1]:
        raise DataError(
            f"{redact_url(path)} has several columns named {twice[0]!r}. Leave them out with columns=."
        )
    return {name: kinds[name] for name in columns or names}


def _merged(common: dict[str, Any], own: dict[str, Any], first: str, path: str) -> dict[str, Any]:
    merged = {}
    for name in {**common, **own}:
        if name in common and name in own:
            merged[name] = arrow.common_type(common[name], own[name])
        if merged.get(name) is None:
            here, there = (str(x.get(name, "absent")).replace("large_", "") for x in (own, common))
            raise DataError(
                f"The column {name!r} is {here} in {redact_url(path)}, but {there} in {redact_url(first)}. "
                "All files need the same columns: choose those that they share with columns=, or "
                "join several sources with dethost.concatenate."
            )
    return merged
