"""Loose files of examples."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dethost.errors import ArgumentError, ArgumentTypeError
from dethost.formats import manifest
from dethost.formats.discovery import places_of
from dethost.formats.naming import data_files
from dethost.planning.packing import PackRules
from dethost.sources.lines import JsonLines
from dethost.sources.prepared import PreparedReader
from dethost.sources.reader import Reader, Wrapper
from dethost.sources.serialized import Serialized
from dethost.sources.sharded import as_index_dir, uncounted
from dethost.sources.slicers import Slicer
from dethost.sources.source import NativeSource, as_name
from dethost.storage.store import redact_url
from dethost.util.vectors import Ints

Files = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


class NamedFiles(Wrapper, NativeSource):
    def __init__(self, reader: Reader, places: list[str], name: str) -> None:
        super().__init__(reader)
        self._name = name
        self._shown = repr(redact_url(places[0])) + f" and {len(places) - 1} more" * (
            len(places) > 1
        )

    def underlying(self, indices: Ints) -> tuple[Reader, Ints]:
        return self._reader.underlying(indices)

    def slicer(self, rules: PackRules) -> Slicer | None:
        return self._reader.slicer(rules)

    @property
    def identity(self) -> dict[str, Any]:
        named = {"name": self._name} if self._name else {}
        return {"dataset": {**named, **self._reader.identity["dataset"]}}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._shown})"


class FileSource(NamedFiles):
    """The examples in Parquet, JSON Lines, TFRecord or ArrayRecord files, or in a prepared folder.

    >>> import pathlib, tempfile
    >>> folder = pathlib.Path(tempfile.mkdtemp())
    >>> _ = (folder / "a.jsonl").write_text('{"text": "one", "id": 1}\\n{"text": "two", "id": 2}')
    >>> FileSource(folder, columns=["text"])[1]
    {'text': 'two'}

    Args:
        files: A path, a glob, a folder, a URL of any of these, or a list of them. A list keeps its
            order, and all else is sorted by path.
        format: `"parquet"`, `"jsonl"`, `"tfrecord"` or `"array_record"`. By default, the names of
            the files tell.
        columns: The columns of Parquet, or the keys of JSON Lines, that examples keep.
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
        places, name = places_of(files), as_name(name, "")
        reader = _opened(places, format, _as_columns(columns), features, as_index_dir(index_dir))
        super().__init__(reader, places, name)

    def input_of(self, index: int) -> int:
        """For a prepared folder, returns the index of the input that gave this example."""
        if not isinstance(self._reader, PreparedReader):
            raise ArgumentError(f"Only a prepared folder has inputs, and {self!r} is none.")
        return self._reader.input_at(self._checked(index))


def _as_columns(columns: Any) -> list[str] | None:
    if columns is None:
        return None
    is_list = isinstance(columns, Iterable) and not isinstance(columns, str | bytes)
    names = list(columns) if is_list else []
    if not names or not all(isinstance(name, str) for name in names):
        raise ArgumentTypeError(f"columns must be a list such as ['text'], not {columns!r:.80}.")
    return sorted(names) if isinstance(columns, set | frozenset) else list(dict.fromkeys(names))


def _opened(
    places: list[str], format: Any, columns: list[str] | None, features: Any, index_dir: str | None
) -> Reader:
    if len(places) == 1 and format is None and manifest.is_prepared(places[0]):
        _refuse("features", features, "a prepared folder", "Leave it out.")
        return PreparedReader(manifest.Folder(places[0]), columns)
    store, format, files = data_files(places, format)
    shards = uncounted(files, may_be_empty=format in ("jsonl", "tfrecord"))
    if format in ("tfrecord", "array_record"):
        _refuse("columns", columns, format, "Name the features that you need in features=.")
        return Serialized(store, shards, format, features, index_dir)
    _refuse("features", features, format, "Choose among its columns with columns=.")
    if format == "jsonl":
        return JsonLines(store, shards, columns, index_dir)
    from dethost.sources.tables import ParquetTable  # pyarrow takes a while to import.

    return ParquetTable(store, shards, columns)


def _refuse(name: str, value: Any, what: str, hint: str) -> None:
    if value is not None:
        raise ArgumentError(f"{name}= does not apply to {what}. {hint}")
