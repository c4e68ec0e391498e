"""Write a dataset's indexes and its catalog once, for all hosts to share."""

import argparse
import contextlib
import importlib
import os
from collections.abc import Iterator
from concurrent.futures import CancelledError, Executor

from dethost.cli import flags, output
from dethost.errors import ArgumentError, DataError, WorkerError
from dethost.formats import registry, tfds_splits, tokens
from dethost.formats.discovery import Lister, as_index_dir, has_braces, is_glob, places_of
from dethost.formats.indexing import Outcome, write_indexes
from dethost.formats.prepared_folder import is_prepared
from dethost.formats.registry import FORMATS, TAR_INDEX, TOKEN_SUFFIX, Listing, format_of
from dethost.formats.webdataset import WebDataset
from dethost.storage.files import store_for
from dethost.storage.store import base_name, without_query
from dethost.util import arguments

_TOKENS = tokens.TokenRows.name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_dataset(parser, required=True, also="files, a folder or a glob, ")
    parser.fromfile_prefix_chars = "@"
    add = parser.add_argument
    add("more", metavar="FILE", nargs="*", default=[], help="more, or @LIST with one on each line")
    add("--index-dir", "--output", "-o", help="a folder or URL (default: beside the data)")
    add(
        "--format",
        type=flags.word,
        choices=[*FORMATS, _TOKENS],
        help="of files (default: by their names)",
    )
    add("--eos-id", type=flags.number, metavar="N", help="for tokens: what ends each document")
    add("--bos-id", type=flags.number, metavar="N", help="or what begins each document")
    add("--dtype", help="for tokens without a header, such as uint16")
    add("--dask", metavar="ADDRESS", help="work on this Dask cluster (default: on all cores here)")


def run(options: argparse.Namespace) -> int:
    outcome = Outcome([], 0, [])
    with _executor(options.dask) as executor:
        listing = _find(options)
        if isinstance(listing, Listing) and listing.shards:
            outcome = write_indexes(listing, as_index_dir(options.index_dir or None), executor)
    if options.json:
        output.print_json({"indexes": outcome.indexes, "catalogs": outcome.catalogs})
        return 0
    if outcome.indexes:
        first, *others = dict.fromkeys(map(os.path.dirname, outcome.indexes))
        more = f" and {len(others)} more folders" if others else ""
        kept = f" {outcome.kept} others were up to date." if outcome.kept else ""
        print(f"Wrote {len(outcome.indexes) - outcome.kept} indexes to {first}{more}.{kept}")
    elif isinstance(listing, Listing) and listing.shards:
        hint = (
            ", unless --eos-id or --bos-id divides them" if listing.format.name == _TOKENS else ""
        )
        print(f"No indexes: these files are {listing.format.name}, and need none{hint}.")
    else:
        kind = listing if isinstance(listing, str) else "empty"
        print(f"Nothing to index: these files are {kind}, and need no index.")
    for path in outcome.catalogs:
        print(f"Wrote the catalog {path}.")
    return 0


@contextlib.contextmanager
def _executor(address: str | None) -> Iterator[Executor | None]:
    if address is None:
        yield None
        return
    try:
        distributed = importlib.import_module("distributed")
    except ImportError:
        raise ArgumentError("--dask needs `pip install 'dask[distributed]'`.") from None
    try:
        # With no address, Dask would start a cluster of its own.
        client = distributed.Client(address or "none://", set_as_default=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise ArgumentError(
            f"No Dask scheduler answers at {address!r}: {error}. Give the address that `dask "
            "scheduler` prints, or leave --dask out."
        ) from None
    with client:
        try:
            yield client.get_executor(pure=False)
        except (distributed.KilledWorker, CancelledError, ImportError) as error:
            raise WorkerError(
                f"The Dask cluster has failed: {error!r:.300}. Its workers need this version of "
                "dethost, and enough memory. What is done stays, so run the command again."
            ) from None


def _find(options: argparse.Namespace) -> Listing | str:
    """Returns the files to index, or else the name of their format."""
    if options.eos_id is not None or options.bos_id is not None or options.dtype:
        return _find_tokens(options)
    if not (options.more or options.format) and (options.data_dir, options.split) != (None, None):
        return _find_tfds(options)
    places = places_of([options.dataset, *options.more])
    if is_prepared(places[0]):
        return "prepared"
    kind = options.format or _kind_of(places)
    if kind == "tfds":
        return _find_tfds(options)
    if kind == _TOKENS:
        try:
            return _find_tokens(options)
        except DataError as error:
            raise DataError(f"{error} Tokens take --dtype, and --eos-id or --bos-id.") from None
    return registry.find_files(places, options.format)


def _kind_of(places: list[str]) -> str | None:
    """Returns "tfds" or "tokens", if the first place or the names in it say so."""
    place = places[0]
    name = base_name(place)
    if TOKEN_SUFFIX.search(name):
        return _TOKENS
    store = store_for(place)
    (version,) = store.stat_if_exists([place])
    if format_of(name) and not (version and version.is_folder):
        return None
    if version is None and not is_glob(without_query(place)):
        if store.stat_if_exists([f"{place}.idx"]) != [None]:
            return _TOKENS
        # A TFDS name, or a folder on a server that lists none.
        return "tfds" if len(places) == 1 and not has_braces(place) else None
    lister = Lister(store)
    paths = [place] if version else lister.matching(place)
    is_folder = version is not None and version.is_folder
    names = {format_of(x) or x for x in map(base_name, lister.under(place) if is_folder else paths)}
    # Older versions of TFDS wrote no features.json, and Hugging Face writes the other file too.
    seems_tfds = "features.json" in names or {"dataset_info.json", "tfrecord"} <= names or not names
    if is_folder and seems_tfds and len(places) == 1:
        return "tfds"
    has_tokens = any(TOKEN_SUFFIX.search(x) and not x.endswith(TAR_INDEX) for x in names)
    return _TOKENS if has_tokens and names.isdisjoint(FORMATS.keys() - {WebDataset.name}) else None


def _find_tfds(options: argparse.Namespace) -> Listing | str:
    catalog = flags.open_dataset(options)
    ranges = catalog.shard_ranges(tfds_splits.resolve(options.split or "all", catalog.info.splits))
    if catalog.file_format != "tfrecord":
        return catalog.file_format
    dataset = registry.open_tfds(ranges, catalog.file_format)
    return Listing(dataset.format, dataset.files.store, list(dataset.listed))


def _find_tokens(options: argparse.Namespace) -> Listing:
    places = places_of([options.dataset, *options.more])
    eos_id = arguments.optional_integer("--eos-id", options.eos_id, most=2**31 - 1)
    bos_id = arguments.optional_integer("--bos-id", options.bos_id, most=2**31 - 1)
    return registry.find_token_files(places, tokens.as_dtype(options.dtype), eos_id, bos_id)
