"""Write a dataset's indexes once, for all hosts to share."""

import argparse
import os

from dethost.cli import flags, output
from dethost.errors import ArgumentError
from dethost.formats import jsonl, manifest, tfds_splits, tokens
from dethost.formats.discovery import places_of
from dethost.formats.index import Index, IndexFormat
from dethost.formats.naming import FORMATS, data_files, format_of
from dethost.formats.records import Records
from dethost.formats.shards import Shard
from dethost.formats.shelves import Indexes
from dethost.formats.tfrecord import LISTED_RECORDS, LOOSE_RECORDS
from dethost.sources import token_files
from dethost.sources.sharded import as_index_dir, uncounted
from dethost.storage.files import store_for
from dethost.storage.listing import Lister, is_glob
from dethost.storage.store import base_name, redact_url, without_query
from dethost.util import arguments
from dethost.util.progress import progress

# The kind of index, or else the words for files that need none, and the files.
_Work = tuple[IndexFormat | str, list[Shard]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_dataset(parser, required=True, also="files, a folder or a glob, ")
    add = parser.add_argument
    add("more", metavar="FILE", nargs="*", default=[], help="more, as when a shell expands a glob")
    add("--index-dir", "--output", "-o", help="a folder or URL (default: beside the data)")
    add("--format", type=flags.word, choices=FORMATS, help="of files (default: by their names)")
    add("--eos-id", type=flags.number, metavar="N", help="for tokens: what ends each document")
    add("--dtype", help="for tokens without a header, such as uint16")


def _is_tfds(options: argparse.Namespace) -> bool:
    name = options.dataset
    if options.more or options.format or options.eos_id is not None or options.dtype:
        return False
    if options.data_dir is not None or options.split is not None:
        return True
    (place,) = places_of(name)
    (stamp,) = (store := store_for(place)).stat_if_exists([place])
    if stamp is None:
        # A TFDS name, or a folder on a server that lists none.
        return not is_glob(without_query(name)) and format_of(base_name(name)) is None
    if not stamp.is_folder:
        return False
    # Older versions of TFDS wrote no features.json, and Hugging Face writes the other file too.
    names = map(base_name, Lister(store, lambda _: False).under(place))
    known = {format_of(name) or name for name in names}
    return "features.json" in known or {"dataset_info.json", "tfrecord"} <= known or not known


def _of_tfds(options: argparse.Namespace) -> _Work:
    catalog = flags.open_dataset(options)
    ranges = catalog.shard_ranges(tfds_splits.resolve(options.split or "all", catalog.info.splits))
    if catalog.file_format != "tfrecord":
        return catalog.file_format, []
    return LISTED_RECORDS, Records.of_tfds(ranges, "tfrecord").shards


def _of_files(options: argparse.Namespace) -> _Work:
    places = places_of([options.dataset, *options.more])
    if options.eos_id is not None:
        eos_id = arguments.integer("--eos-id", options.eos_id, most=2**31 - 1)
        store, shards, tables = token_files.token_files(places)
        if tables:
            return "Megatron's", []
        dtype = token_files.bodies_of(store, shards, token_files.as_dtype(options.dtype), eos_id)[1]
        return tokens.ended_by(eos_id, dtype), shards
    if options.dtype or any(place.endswith((".bin", ".npy")) for place in places):
        raise ArgumentError("Tokens need an index only for an end token. Name it with --eos-id.")
    if manifest.is_prepared(places[0]):
        return "prepared", []
    _, format, files = data_files(places, options.format)
    kind = {"jsonl": jsonl.LINES, "tfrecord": LOOSE_RECORDS}.get(format)
    return (kind, uncounted(files, may_be_empty=True)) if kind else (format, [])


def run(options: argparse.Namespace) -> int:
    kind, shards = _of_tfds(options) if _is_tfds(options) else _of_files(options)
    written = []
    owners: dict[str, Shard] = {}
    if shards and isinstance(kind, IndexFormat):
        folder = as_index_dir(options.index_dir or None)
        data, target = store_for(shards[0].path), store_for(folder or shards[0].path)
        indexes = Indexes(data, kind, folder)
        with progress("Indexing", sum(shard.version.size for shard in shards), "B") as bar:
            for shard in shards:
                index = Index.built(kind, data, shard)
                path = indexes.place_for(index)
                if (other := owners.setdefault(path, index.shard)).summary != index.shard.summary:
                    raise ArgumentError(
                        f"{redact_url(other.path)} and {redact_url(shard.path)} differ, but would share an "
                        "index. Rename one, or leave --index-dir out."
                    )
                target.write(path, [index.head])
                written.append(redact_url(path))
                bar.update(shard.version.size)
    if options.json:
        output.print_json({"indexes": written})
    elif written:
        folders = list(dict.fromkeys(map(os.path.dirname, written)))
        others = f" and {len(folders) - 1} more folders" * (len(folders) > 1)
        print(f"Wrote {len(written)} indexes to {folders[0]}{others}.")
    else:
        print(
            "Nothing to index: only TFRecord, JSON Lines and bare tokens need it, and these files "
            f"are {kind if isinstance(kind, str) else 'empty'}."
        )
    return 0
