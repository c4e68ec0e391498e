"""Write a dataset's TFRecord indexes once, for all hosts to share."""

import argparse
import os

from dethost.cli import flags, output
from dethost.formats import index, specs
from dethost.formats.records import Records
from dethost.storage.opening import store_for
from dethost.storage.stores import shown
from dethost.util.progress import progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_dataset(parser, required=True)
    parser.add_argument(
        "--index-dir",
        "--output",
        "-o",
        help="a folder or URL to write to (default: beside the data)",
    )


def run(options: argparse.Namespace) -> int:
    catalog = flags.open_dataset(options)
    ranges = catalog.shard_ranges(specs.resolve(options.split or "all", catalog.info.splits))
    written = []
    if ranges and catalog.file_format == "tfrecord":
        shards = Records(ranges, catalog.file_format).shards
        folder = options.index_dir and os.path.expanduser(options.index_dir)
        data, target = store_for(shards[0].path), store_for(folder or shards[0].path)
        with progress("Indexing", sum(shard.stamp.size for shard in shards), "B") as bar:
            for shard in shards:
                content = index.build(data, shard)
                path = index.place_for(data, shard, folder, content)
                target.write(path, [content])
                written.append(shown(path))
                bar.update(shard.stamp.size)
    if options.json:
        output.print_json({"indexes": written})
    elif written:
        print(f"Wrote {len(written)} indexes to {os.path.dirname(written[0])}.")
    else:
        print(
            f"Nothing to index: only TFRecord shards need it, and these are {catalog.file_format}."
        )
    return 0
