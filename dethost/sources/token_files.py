"""Files of tokens."""

import contextlib
import functools
import os
import re
from typing import Any

import numpy as np
from absl import logging

from dethost.errors import ArgumentError, ArgumentTypeError, DataError
from dethost.formats import discovery, megatron, tokens
from dethost.formats.naming import format_of
from dethost.formats.records import MakeReader, Records
from dethost.formats.shards import UNCOUNTED, Shard, files_of
from dethost.formats.shelves import Indexes, samples
from dethost.sources.documents import Documents
from dethost.sources.files import Files, NamedFiles
from dethost.sources.sharded import (
    as_index_dir,
    digest_of,
    indexed_content,
    names_and_sizes,
    uncounted,
)
from dethost.sources.source import as_name
from dethost.storage.files import store_for
from dethost.storage.store import Store, redact_url
from dethost.util import arguments

_SUFFIX = re.compile(r"\.(bin|idx|npy)$")
_INT32 = np.iinfo(np.int32)


class TokenSource(NamedFiles):
    """Documents of tokens, each as `{"tokens": array}` of int32.

    It reads Megatron's `.idx` and `.bin`, llm.c's `.bin`, NumPy's `.npy`, and files without a
    header. Megatron's table says where documents end, and so do the rows of a NumPy matrix. Any
    other file is one document, unless there is an `eos_id`.

    >>> import tempfile
    >>> path = tempfile.mkdtemp() + "/train.bin"
    >>> np.array([5, 6, 0, 7, 0], np.uint16).tofile(path)
    >>> TokenSource(path, dtype="uint16", eos_id=0)[0]
    {'tokens': array([5, 6, 0], dtype=int32)}

    Args:
        files: As for `FileSource`. For Megatron, name either file, or the prefix of both.
        dtype: How a file without a header stores its tokens. It is never guessed.
        eos_id: The token that ends each document, and stays its last.
        name: What a state calls this dataset, beside the names and sizes of its files.
        index_dir: A folder or URL with the indexes that an `eos_id` needs.
    """

    def __init__(
        self,
        files: Files,
        *,
        dtype: Any = None,
        eos_id: int | None = None,
        name: str | None = None,
        index_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        places, name = discovery.places_of(files), as_name(name, "")
        eos_id = arguments.optional_integer("eos_id", eos_id, most=_INT32.max)
        dtype, folder = as_dtype(dtype), as_index_dir(index_dir)
        store, shards, indexes = token_files(places)
        if indexes:
            reader = _with_tables(store, shards, indexes, dtype)
        else:
            reader = _without_tables(store, shards, dtype, eos_id, folder)
        super().__init__(reader, places, name)


def as_dtype(dtype: Any) -> np.dtype[Any] | None:
    if dtype is None:
        return None
    with contextlib.suppress(TypeError, ValueError, SyntaxError):
        given: np.dtype[Any] = np.dtype(dtype)
        # Not `int`, whose width the user has not chosen.
        if given.kind in "iu" and dtype is not int:
            return given
    raise ArgumentTypeError(f"dtype must be an integer's, such as 'uint16', not {dtype!r:.80}.")


def token_files(places: list[str]) -> tuple[Store, list[Shard], list[Shard]]:
    """Returns the files of tokens, and for each its Megatron index if they have such."""
    store = store_for(places[0])
    bare = [place for place in places if not _SUFFIX.search(place)]
    stamps = zip(bare, store.stat_if_exists([f"{place}.idx" for place in bare]), strict=True)
    prefixes = {place for place, stamp in stamps if stamp and not stamp.is_folder}
    store, files = discovery.listed([x + ".idx" * (x in prefixes) for x in places])
    files = discovery.without_auxiliary(files)
    # Without a telling suffix, only a glob or a list says that files are meant.
    is_telling = any(_SUFFIX.search(file.name) for file in files)
    is_meant = all(file.found_by is None or "*" in file.found_by for file in files)
    if not files or not (is_telling or is_meant):
        raise DataError(
            f"{discovery.abbreviate(places)} has no .bin, .idx or .npy file. Name others by a glob."
        )
    files = discovery.chosen(store, files, lambda x: bool(_SUFFIX.search(x)) == is_telling)
    for file in files:
        if format_of(file.name) or re.search(rf"({discovery.COMPRESSED}|\.npz)$", file.name):
            raise DataError(
                f"{redact_url(file.path)} holds no bare tokens, as its name says. Unpack it, or use "
                "FileSource."
            )
    stamp_of = {file.path: file.version for file in files}
    files = [
        file._replace(path=file.path[:-4] + ".bin") if file.path.endswith(".idx") else file
        for file in files
        if not (file.path.endswith(".idx") and file.path[:-4] + ".bin" in stamp_of)
    ]
    tables = [file.path[:-4] + ".idx" for file in files if file.path.endswith(".bin")]
    found = {
        x: stamp for x, stamp in zip(tables, store.stat_if_exists(tables), strict=True) if stamp
    }
    if not found:
        return store, uncounted(files, may_be_empty=True), []
    if alone := [x.path for x in files if x.path[:-4] + ".idx" not in found]:
        raise DataError(
            f"{discovery.abbreviate(alone)} has no .idx beside it, as the other files do. Restore that, "
            "or join two sources with dethost.concatenate."
        )
    paths = [file.path for file in files]
    shards = [Shard(x, UNCOUNTED, s) for x, s in zip(paths, store.stat(paths), strict=True)]
    return store, shards, [Shard(path, UNCOUNTED, found[path]) for path in tables]


def _one_dtype(dtypes: dict[str, np.dtype[Any]]) -> np.dtype[Any]:
    examples = {dtype: path for path, dtype in dtypes.items()}
    if len(examples) > 1:
        held = " and ".join(f"{redact_url(path)} holds {dtype}" for dtype, path in examples.items())
        raise DataError(f"{held}. Make a source for each dtype, and join them with concatenate.")
    return next(iter(examples), np.dtype(np.int32))


def _with_tables(store: Store, files: list[Shard], indexes: list[Shard], dtype: Any) -> Documents:
    pairs = list(zip(files, megatron.tables_of(store, indexes, files), strict=True))
    for _, table in pairs:
        tokens.refuse_other_dtype(table.file.path, table.dtype, dtype)
    dtype = _one_dtype({file.path: table.dtype for file, table in pairs})
    shards = [file._replace(length=table.file.length) for file, table in pairs]
    reader = functools.partial(megatron.MegatronReader, tables={x.path: t for x, t in pairs})
    what = {"files": names_and_sizes([*files, *indexes])}
    content = digest_of(samples(store, [*files, *indexes]))
    documents = Documents(Records(store, shards, reader), dtype, what, content)
    documents.files = [*files, *indexes]
    return documents


def bodies_of(
    store: Store, files: list[Shard], dtype: Any, eos_id: int | None
) -> tuple[dict[str, tokens.Body], np.dtype[Any]]:
    bodies = {
        file.path: tokens.body_of(file.path, head, file.version.size, dtype)
        for file, head in zip(files, files_of(store, files).heads(tokens.HEAD), strict=True)
    }
    dtype = _one_dtype({path: body.dtype for path, body in bodies.items()})
    if eos_id is not None and eos_id > np.iinfo(dtype).max:
        raise ArgumentError(f"eos_id={eos_id} is no {dtype.name}, as the tokens are. Check both.")
    return bodies, dtype


def _without_tables(
    store: Store, files: list[Shard], dtype: Any, eos_id: int | None, index_dir: str | None
) -> Documents:
    bodies, dtype = bodies_of(store, files, dtype, eos_id)
    reader: MakeReader
    if eos_id is None:
        shapes = (bodies[file.path].shape for file in files)
        lengths = (shape[0] if len(shape) == 2 else min(shape[0], 1) for shape in shapes)
        shards = [x._replace(length=length) for x, length in zip(files, lengths, strict=True)]
        reader = functools.partial(tokens.RowReader, bodies=bodies)
        content = digest_of(samples(store, files))
    else:
        kind = tokens.ended_by(eos_id, dtype)
        shards = Indexes(store, kind, index_dir).counted(files)
        reader = functools.partial(tokens.EndedReader, kind=kind, index_dir=index_dir)
        content = indexed_content(shards)
        if all(shard.length <= 1 for shard in shards) and any(x.version.size > 1e5 for x in shards):
            logging.warning(
                "eos_id=%d divides none of the files, so each is one document. Check it and dtype.",
                eos_id,
            )
    what = {"files": names_and_sizes(shards), "eos_id": eos_id}
    return Documents(Records(store, shards, reader), dtype, what, content)
