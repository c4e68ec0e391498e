"""Write a dataset's indexes once, for all hosts to share."""

import argparse
import os

from dethost.cli import flags, output
from dethost.errors import ArgumentError
from dethost.formats import registry, tfds_splits, tokens
from dethost.formats.discovery import Lister, as_index_dir, is_glob, places_of
from dethost.formats.index import Index, IndexCache, IndexFormat
from dethost.formats.prepared_folder import is_prepared
from dethost.formats.registry import FORMATS, Listing, format_of
from dethost.formats.shards import Shard
from dethost.storage.files import store_for
from dethost.storage.store import base_name, redact_url, without_query
from dethost.util import arguments
from dethost.util.progress import progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_dataset(parser, required=True, also="files, a folder or a glob, ")
    parser.fromfile_prefix_chars = "@"
    add = parser.add_argument
    add("more", metavar="FILE", nargs="*", default=[], help="more, or @LIST with one on each line")
    add("--index-dir", "--output", "-o", help="a folder or URL (default: beside the data)")
    add(
        "--format",
        type=flags.word,
        choices=list(FORMATS),
        help="of files (default: by their names)",
    )
    add("--eos-id", type=flags.number, metavar="N", help="for tokens: what ends each document")
    add("--bos-id", type=flags.number, metavar="N", help="or what begins each document")
    add("--dtype", help="for tokens without a header, such as uint16")


def run(options: argparse.Namespace) -> int:
    listing = _find_tfds(options) if _is_tfds(options) else _find_files(options)
    written = []
    if isinstance(listing, Listing) and listing.shards:
        # Tokens are indexed in the dtype that their headers tell.
        format, shards = listing.format.survey(listing.store, listing.shards)
        assert format.index_format is not None
        written = _write_indexes(format.index_format, shards, options.index_dir or None)
    if options.json:
        output.print_json({"indexes": written})
    elif written:
        first, *others = dict.fromkeys(map(os.path.dirname, written))
        more = f" and {len(others)} more folders" if others else ""
        print(f"Wrote {len(written)} indexes to {first}{more}.")
    else:
        kind = listing if isinstance(listing, str) else "empty"
        print(f"Nothing to index: these files are {kind}, and need no index.")
    return 0


def _has_marker(options: argparse.Namespace) -> bool:
    return options.eos_id is not None or options.bos_id is not None


def _is_tfds(options: argparse.Namespace) -> bool:
    name = options.dataset
    if options.more or options.format or _has_marker(options) or options.dtype:
        return False
    if options.data_dir is not None or options.split is not None:
        return True
    (place,) = places_of(name)
    store = store_for(place)
    (version,) = store.stat_if_exists([place])
    if version is None:
        # A TFDS name, or a folder on a server that lists none.
        return not is_glob(without_query(name)) and format_of(base_name(name)) is None
    if not version.is_folder:
        return False
    # Older versions of TFDS wrote no features.json, and Hugging Face writes the other file too.
    names = map(base_name, Lister(store, lambda _: False).under(place))
    known = {format_of(name) or name for name in names}
    return "features.json" in known or {"dataset_info.json", "tfrecord"} <= known or not known


def _find_tfds(options: argparse.Namespace) -> Listing | str:
    """Returns the shards to index, or else the name of their format."""
    catalog = flags.open_dataset(options)
    ranges = catalog.shard_ranges(tfds_splits.resolve(options.split or "all", catalog.info.splits))
    if catalog.file_format != "tfrecord":
        return catalog.file_format
    dataset = registry.open_tfds(ranges, catalog.file_format)
    return Listing(dataset.format, dataset.files.store, list(dataset.listed))


def _find_files(options: argparse.Namespace) -> Listing | str:
    """Returns the files to index, or else the name of their format."""
    places = places_of([options.dataset, *options.more])
    seem_tokens = any(place.endswith((".bin", ".npy")) for place in places)
    if _has_marker(options):
        eos_id = arguments.optional_integer("--eos-id", options.eos_id, most=2**31 - 1)
        bos_id = arguments.optional_integer("--bos-id", options.bos_id, most=2**31 - 1)
        listing = registry.find_token_files(places, tokens.as_dtype(options.dtype), eos_id, bos_id)
    elif options.dtype or (not options.format and seem_tokens):
        raise ArgumentError(
            "Tokens need an index only for a token that divides the documents. Name it with "
            "--eos-id or --bos-id."
        )
    elif is_prepared(places[0]):
        return "prepared"
    else:
        listing = registry.find_files(places, options.format)
    return listing if listing.format.index_format else listing.format.name


def _write_indexes(format: IndexFormat, shards: list[Shard], index_dir: str | None) -> list[str]:
    """Scans each shard, whether or not it has an index, and returns the paths that it wrote."""
    folder = as_index_dir(index_dir)
    source = store_for(shards[0].path)
    target = store_for(folder or shards[0].path)
    cache = IndexCache(source, format, folder)
    written = []
    owners: dict[str, Shard] = {}
    with progress("Indexing", sum(shard.size for shard in shards), "B") as bar:
        for shard in shards:
            index = Index.build(format, source, shard)
            path = cache.shared_path(index)
            owner = owners.setdefault(path, index.shard)
            if owner.index_summary != index.shard.index_summary:
                raise ArgumentError(
                    f"{owner} and {shard} differ, but would share an index. Rename one, or leave "
                    "--index-dir out."
                )
            target.write(path, [index.head])
            written.append(redact_url(path))
            bar.update(shard.size)
    return written
