"""The list of formats, and the one way from paths to an open dataset.

A `find_` function lists files, takes their versions and chooses their format. `Listing.open` then
counts their records, by a catalog, by the format's survey or by indexes.
"""

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from absl import logging

from dethost.errors import ArgumentError, DataError
from dethost.formats import discovery, prepared
from dethost.formats.array_record import ArrayRecord
from dethost.formats.base import Format, ShardSet
from dethost.formats.catalog import MIN_TFDS_SHARDS, Catalogs
from dethost.formats.discovery import File, Lister, abbreviate
from dethost.formats.index import IndexCache
from dethost.formats.jsonl import JsonLines
from dethost.formats.megatron import Megatron
from dethost.formats.parquet import Parquet
from dethost.formats.prepared_folder import HEADER, Folder
from dethost.formats.prepared_rows import PreparedRows
from dethost.formats.shards import UNCOUNTED, Shard, ShardRange, collector_paused
from dethost.formats.tfrecord import TfRecord
from dethost.formats.tokens import DelimitedTokens, TokenRows
from dethost.formats.webdataset import WebDataset
from dethost.storage.files import store_for
from dethost.storage.store import Store, base_name, without_query

# What `FileSource` and `dethost index` read. A new format needs its line here, and nothing else.
FORMATS: dict[str, type[Format[Any]]] = {
    Parquet.name: Parquet,
    JsonLines.name: JsonLines,
    TfRecord.name: TfRecord,
    ArrayRecord.name: ArrayRecord,
    WebDataset.name: WebDataset,
}

TOKEN_SUFFIX = re.compile(r"\.(bin|idx|npy)$")
# Energon and NeMo keep their indexes beside the tars.
TAR_INDEX = ".tar.idx"


class Listing(NamedTuple):
    """Files with their versions and their format. None of them has been read.

    Attributes:
        emptied: The folders met on the way that have indexes, and no file of data.
    """

    format: Format[Any]
    store: Store
    shards: list[Shard]
    emptied: Sequence[str] = ()

    def open(self, index_dir: str | None) -> ShardSet[Any]:
        """Counts the records, which may take a scan of each file that has no index yet."""
        catalogs = Catalogs(*self, index_dir)
        catalogs.refuse_missing()
        catalogs.warn_of_cost()
        shards = catalogs.described()
        del catalogs  # Its entries take as much memory as all that follows.
        with collector_paused():
            format, shards = self.format.survey(self.store, shards)
        if format.index_format:
            shards = IndexCache(self.store, format.index_format, index_dir).count(shards)
        is_counted = all(shard.length != UNCOUNTED for shard in shards)
        assert is_counted, f"The format {format.name} has no index, and has not counted its files."
        dataset = ShardSet(format, self.store, shards, index_dir)
        format.check(dataset)
        return dataset


def format_of(name: str) -> str | None:
    """Returns the format that a file's name tells."""
    name = name.lower()
    for format in FORMATS.values():
        if _ending(format.suffix).search(name):
            return format.name
    return None


@functools.cache
def _ending(suffix: str) -> re.Pattern[str]:
    return re.compile(f"({suffix})$")


def find_files(
    places: list[str], format: str | None, columns: tuple[str, ...] | None = None
) -> Listing:
    """Finds the files of a format, which by default is the only one among them."""
    if format is not None and format not in tuple(FORMATS):
        raise ArgumentError(f"format must be one of {tuple(FORMATS)} or None, not {format!r:.80}.")
    store = store_for(places[0])
    lister = Lister(store)
    everything = discovery.list_files(places, lister)
    files = [x for x in discovery.without_auxiliary(everything) if not x.name.endswith(TAR_INDEX)]
    if not files:
        names = [file.name for file in everything]
        message = f"{abbreviate(places)} has no data, but only {abbreviate(names)}."
        if HEADER in names:
            message += " A prepared folder opens alone, by its path. Join several with concatenate."
        raise DataError(message)
    formats = _formats_by_name(files, format)
    format = format or _only_format(files, formats)
    # If no name tells the format that the user has given, it is that of the names that tell none.
    wanted = format if format in formats.values() else None
    shards = discovery.choose_files(store, files, lambda name: formats[name] == wanted)
    if not shards:
        raise ArgumentError(f"format is {format!r}, but the files are {abbreviate(formats)}.")
    if format != WebDataset.name:  # No writer leaves a tar of 0 bytes, so its scan refuses one.
        shards = discovery.without_empty(shards, may_be_empty=FORMATS[format].may_be_empty)
    return Listing(FORMATS[format](columns=columns), store, shards, lister.emptied())


def _formats_by_name(files: list[File], given: str | None) -> dict[str, str | None]:
    formats = {file.name: format_of(file.name) for file in files}
    # Beside files of a sure format, a plain .json is likelier to describe them than to hold lines.
    sure = set(formats.values()) - {None, WebDataset.name}
    has_sure_files = given in sure if given == JsonLines.name else bool(sure)
    for file in files:
        if file.name.lower().endswith(".json") and not (has_sure_files and file.found_by):
            formats[file.name] = JsonLines.name
    # Beside other data, a tar may as well be a backup, or the images that a table describes.
    others = {given} if given else set(formats.values())
    tars = [x for x in files if formats[x.name] == WebDataset.name and (given or x.found_by)]
    if tars and others - {None, WebDataset.name}:
        formats.update(dict.fromkeys(file.name for file in tars))
        if not given:
            logging.warning(
                'To read %s in place of the other files, give a glob or format="webdataset".',
                abbreviate(file.path for file in tars),
            )
    return formats


def _only_format(files: list[File], formats: dict[str, str | None]) -> str:
    examples = {format: file.path for file in files if (format := formats[file.name])}
    if len(examples) > 1:
        raise ArgumentError(
            f"The files have several formats, as {abbreviate(examples.values())} do. Choose one "
            "with format= or a glob, and join several sources with dethost.concatenate."
        )
    for file in files:
        if not formats[file.name] and (file.found_by is None or not examples):
            raise ArgumentError(
                f"The name of {abbreviate([file.path])} does not tell its format. "
                f"{_advise_on(file.name.lower())}"
            )
    return next(iter(examples))


def _advise_on(name: str) -> str:
    if TOKEN_SUFFIX.search(name):
        return "For tokens, use TokenSource."
    recipe = 'as "CSV and Arrow" in docs/sources.md shows.'
    if re.search(rf"\.[ct]sv({discovery.COMPRESSED})?$", name):
        return f"Convert CSV to Parquet with pyarrow.csv.read_csv, {recipe}"
    if name.endswith((".arrow", ".feather")):
        return (
            "For Hugging Face's own folders, use SequenceSource(datasets.load_from_disk(...)). "
            f"Convert other Arrow files to Parquet, {recipe}"
        )
    return f"If it is one of {tuple(FORMATS)}, pass that as format=."


def find_token_files(
    places: list[str], dtype: np.dtype[Any] | None, eos_id: int | None, bos_id: int | None = None
) -> Listing:
    """Finds files of tokens. They are Megatron's if each has an `.idx` beside it."""
    if eos_id is not None and bos_id is not None:
        raise ArgumentError(
            f"eos_id={eos_id} and bos_id={bos_id} would both divide the documents. Give one: where "
            "each document has both tokens, either finds the same bounds."
        )
    store = store_for(places[0])
    lister = Lister(store)
    listed = _list_token_files(lister, places)
    known = {_unsigned(shard.path): shard for shard in listed}
    shards = _tables_to_bins(lister, listed, known)
    pairs = _pair_with_tables(lister, shards, known)
    if pairs:
        return Listing(Megatron(given_dtype=dtype), store, pairs, lister.emptied())
    format: Format[Any] = TokenRows(given_dtype=dtype)
    if eos_id is not None:
        format = DelimitedTokens(given_dtype=dtype, role="eos", marker=eos_id)
    if bos_id is not None:
        format = DelimitedTokens(given_dtype=dtype, role="bos", marker=bos_id)
    shards = discovery.without_empty(shards, may_be_empty=True)
    return Listing(format, store, shards, lister.emptied())


def _list_token_files(lister: Lister, places: list[str]) -> list[Shard]:
    """Returns the files that hold tokens or their tables. A prefix stands for its `.idx`."""
    store = lister.store
    bare = [x for x in places if not TOKEN_SUFFIX.search(x) and without_query(x) == x]
    bare = [x for x in bare if not re.fullmatch(r"[^/]+://[^/]*", x)]  # Not a bucket's name.
    versions = store.stat_if_exists([f"{place}.idx" for place in bare])
    prefixes = {x for x, found in zip(bare, versions, strict=True) if found and not found.is_folder}
    files = discovery.list_files([f"{x}.idx" if x in prefixes else x for x in places], lister)
    files = discovery.without_auxiliary(files)
    # Without a telling suffix, only a glob or a list says that files are meant.
    is_telling = any(TOKEN_SUFFIX.search(file.name) for file in files)
    is_meant = all(file.found_by is None or "*" in file.found_by for file in files)
    if not files or not (is_telling or is_meant):
        raise DataError(
            f"{abbreviate(places)} has no .bin, .idx or .npy file. Name others by a glob."
        )
    shards = discovery.choose_files(
        store, files, lambda name: bool(TOKEN_SUFFIX.search(name)) == is_telling
    )
    for shard in shards:
        if shard.path.endswith((".bin", ".idx", ".npy")):
            continue
        name = base_name(shard.path)
        if format_of(name) or re.search(rf"({discovery.COMPRESSED}|\.npz)$", name):
            raise DataError(
                f"{shard} holds no bare tokens, as its name says. Unpack it, or use FileSource."
            )
    _warn_of_sidecars([shard.path for shard in shards])
    return shards


def _warn_of_sidecars(paths: list[str]) -> None:
    """Warns of files that are named as another and a word, as `x.ds.loss` is beside `x.ds`."""
    listed = set(paths)
    word = re.compile(r"\.[A-Za-z]")
    sidecars = [x for x in paths for dot in word.finditer(x) if x[: dot.start()] in listed]
    if sidecars:
        logging.warning(
            "These files are read as tokens, but their names say that they only describe other "
            "files: %s. Leave them out with a narrower glob.",
            abbreviate(dict.fromkeys(sidecars)),
        )


def _unsigned(path: str) -> str:
    """Removes a query that hides the suffix of a URL."""
    return without_query(path) if "?" in path and TOKEN_SUFFIX.search(base_name(path)) else path


def _tables_to_bins(lister: Lister, listed: list[Shard], known: dict[str, Shard]) -> list[Shard]:
    """Puts the `.bin` in the place of each `.idx`, unless that `.bin` is listed itself."""
    kept = []
    for shard in listed:
        name = _unsigned(shard.path)
        if not name.endswith(".idx"):
            kept.append((shard.path, shard))
        elif _with_suffix(name, ".bin") not in known:
            if name != shard.path:
                raise ArgumentError(
                    f"{shard} is signed, and its signature does not hold for its .bin. List both "
                    "URLs."
                )
            kept.append((_with_suffix(name, ".bin"), shard))
    unknown = [(path, shard) for path, shard in kept if path != shard.path]
    versions = lister.stat_if_exists([path for path, _ in unknown])
    bins = {}
    for (path, table), version in zip(unknown, versions, strict=True):
        version = version or lister.store.stat([path])[0]  # This raises, with the cause.
        bins[path] = Shard(path, UNCOUNTED, version, found_by=table.found_by)
    return [bins.get(path, shard) for path, shard in kept]


@collector_paused()
def _pair_with_tables(lister: Lister, shards: list[Shard], known: dict[str, Shard]) -> list[Shard]:
    """Returns each `.bin` with its `.idx` as the sidecar, or nothing if none has one."""
    bins = [shard.path for shard in shards if _unsigned(shard.path).endswith(".bin")]
    paths = {tokens: _with_suffix(_unsigned(tokens), ".idx") for tokens in bins}
    tables = {tokens: known[path] for tokens, path in paths.items() if path in known}
    sought = [tokens for tokens in bins if tokens not in tables and _unsigned(tokens) == tokens]
    versions = lister.stat_if_exists([paths[tokens] for tokens in sought])
    for tokens, version in zip(sought, versions, strict=True):
        if version:
            tables[tokens] = Shard(paths[tokens], UNCOUNTED, version)
    if not tables:
        return []
    alone = [shard.path for shard in shards if shard.path not in tables]
    if alone:
        raise DataError(
            f"{abbreviate(alone)} has no .idx beside it, as the other files do. Restore that, or "
            "join two sources with dethost.concatenate."
        )
    return [
        Shard(x.path, UNCOUNTED, x.version, sidecar=tables[x.path], found_by=x.found_by)
        for x in shards
    ]


def _with_suffix(path: str, suffix: str) -> str:
    return path.rpartition(".")[0] + suffix


def open_tfds(
    ranges: Sequence[ShardRange], file_format: str, index_dir: str | None = None
) -> ShardSet[Any]:
    """Opens shards that TFDS's metadata has listed and counted. A missing one is an error now."""
    lengths = {part.path: part.length for part in ranges}
    store = store_for(next(iter(lengths), ""))
    shards = list(map(Shard, lengths, lengths.values(), store.stat(list(lengths))))
    format = FORMATS[file_format].for_tfds() if file_format in FORMATS else None
    if format is None:
        raise ArgumentError(
            f"The file format {file_format!r} cannot be read. Prepare the dataset as tfrecord, "
            "array_record or parquet."
        )
    # The names of indexes in an `index_dir` would take two more requests for each shard.
    if index_dir and format.index_format and store.is_remote and len(shards) >= MIN_TFDS_SHARDS:
        shards = Catalogs(format, store, shards, (), index_dir).described()
    return ShardSet(format, store, shards, index_dir, ranges)


def open_prepared(folder: Folder, columns: tuple[str, ...] | None = None) -> ShardSet[Any]:
    """Opens a finished folder of `prepare`."""
    header, shards = prepared.list_shards(folder)
    kind = prepared.Prepared if header.rows is None else PreparedRows
    format = kind.of(folder.place, header, shards, columns)
    missing = [name for name in columns or () if name not in format.all_columns]
    if missing:
        raise ArgumentError(f"{folder} has no column {missing[0]!r}. It has {format.all_columns}.")
    return ShardSet(format, folder.store, shards)
