"""Loose files of examples, and of tokens."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dethost.errors import ArgumentError, ArgumentTypeError
from dethost.formats import registry, tokens
from dethost.formats.discovery import as_index_dir, places_of
from dethost.formats.prepared_folder import Folder, is_prepared
from dethost.graphs.decoders import FeatureSpec
from dethost.sources.file_reader import FileReader, RecordReader
from dethost.sources.prepared_reader import PreparedReader
from dethost.sources.reader import Reader
from dethost.sources.source import BuiltInSource, PreparedSource, as_name
from dethost.storage.store import redact_url
from dethost.util import arguments

Files = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


class FileSource(PreparedSource):
    """The examples of Parquet, JSON Lines, WebDataset, TFRecord, ArrayRecord or a prepared folder.

    >>> import pathlib, tempfile
    >>> folder = pathlib.Path(tempfile.mkdtemp())
    >>> _ = (folder / "a.jsonl").write_text('{"text": "one", "id": 1}\\n{"text": "two", "id": 2}')
    >>> FileSource(folder, columns=["text"])[1]
    {'text': 'two'}

    Args:
        files: A path, a glob, a folder, a URL of any of these, or a list of them. A list keeps its
            order, and so do braces such as `{000..999}.tar`. All else is sorted by path.
        format: `"parquet"`, `"jsonl"`, `"webdataset"`, `"tfrecord"` or `"array_record"`. By
            default, the names of the files tell.
        columns: The columns of Parquet, the keys of JSON Lines, or the suffixes of WebDataset that
            examples keep. A WebDataset example has `bytes` by suffix, and a `"__key__"`.
        features: A `tf.io.parse_example` spec for TFRecord or ArrayRecord. A feature of variable
            length comes as a dense array. Without a spec, an example is the record's `bytes`.
        name: What a state calls this dataset, beside the names and sizes of its files.
        index_dir: A folder or URL with indexes, as `dethost index` writes them. Missing ones are
            added to a local folder.
    """

    def __init__(
        self,
        files: Files,
        *,
        format: str | None = None,
        columns: Sequence[str] | None = None,
        features: Mapping[str, Any] | None = None,
        name: str | None = None,
        index_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        places = places_of(files)
        name = as_name(name, "")
        reader = _open(
            places, format, _as_columns(columns), features, name, as_index_dir(index_dir)
        )
        super().__init__(reader, _describe(self, places))


class TokenSource(BuiltInSource):
    """Documents of tokens, each as `{"tokens": array}` of int32.

    It reads Megatron's `.idx` and `.bin`, llm.c's `.bin`, NumPy's `.npy`, and files without a
    header. Megatron's table says where documents end, and so do the rows of a NumPy matrix. Any
    other file is one document, unless there is an `eos_id` or a `bos_id`.

    >>> import tempfile
    >>> path = tempfile.mkdtemp() + "/train.bin"
    >>> np.array([5, 6, 0, 7, 0], np.uint16).tofile(path)
    >>> TokenSource(path, dtype="uint16", eos_id=0)[0]
    {'tokens': array([5, 6, 0], dtype=int32)}

    Args:
        files: As for `FileSource`. For Megatron, name either file, or the prefix of both.
        dtype: How a file without a header stores its tokens. It is never guessed.
        eos_id: The token that ends each document, and stays its last.
        bos_id: Instead, the token that begins each document, and stays its first.
        name: What a state calls this dataset, beside the names and sizes of its files.
        index_dir: A folder or URL with the indexes that an `eos_id` or a `bos_id` needs.
    """

    def __init__(
        self,
        files: Files,
        *,
        dtype: Any = None,
        eos_id: int | None = None,
        bos_id: int | None = None,
        name: str | None = None,
        index_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        places = places_of(files)
        name = as_name(name, "")
        eos_id = arguments.optional_integer("eos_id", eos_id, most=np.iinfo(np.int32).max)
        bos_id = arguments.optional_integer("bos_id", bos_id, most=np.iinfo(np.int32).max)
        folder = as_index_dir(index_dir)
        listing = registry.find_token_files(places, tokens.as_dtype(dtype), eos_id, bos_id)
        super().__init__(FileReader(listing.open(folder), name), _describe(self, places))


def _open(
    places: list[str],
    format: str | None,
    columns: tuple[str, ...] | None,
    features: Any,
    name: str,
    index_dir: str | None,
) -> Reader:
    if len(places) == 1 and format is None and is_prepared(places[0]):
        _refuse("features", features, "a prepared folder", "Leave it out.")
        return PreparedReader(registry.open_prepared(Folder(places[0]), columns), name)
    listing = registry.find_files(places, format, columns)
    if listing.format.has_columns:
        _refuse(
            "features", features, listing.format.name, "Choose among its columns with columns=."
        )
        return FileReader(listing.open(index_dir), name)
    _refuse(
        "columns", columns, listing.format.name, "Name the features that you need in features=."
    )
    spec = None if features is None else FeatureSpec.of(features)
    return RecordReader(listing.open(index_dir), name, spec)


def _refuse(argument: str, value: Any, data: str, hint: str) -> None:
    if value is not None:
        raise ArgumentError(f"{argument}= does not apply to {data}. {hint}")


def _as_columns(columns: Any) -> tuple[str, ...] | None:
    if columns is None:
        return None
    is_list = isinstance(columns, Iterable) and not isinstance(columns, str | bytes)
    names = list(columns) if is_list else []
    if not names or not all(isinstance(name, str) for name in names):
        raise ArgumentTypeError(f"columns must be a list such as ['text'], not {columns!r:.80}.")
    return tuple(sorted(names) if isinstance(columns, set | frozenset) else dict.fromkeys(names))


def _describe(source: BuiltInSource, places: list[str]) -> str:
    listed = arguments.format_list((repr(redact_url(place)) for place in places), limit=1)
    return f"{type(source).__name__}({listed})"
