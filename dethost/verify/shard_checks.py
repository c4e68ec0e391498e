"""Checks of a TFDS dataset's stored shards, record by record."""

import collections
import contextlib
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dethost.errors import DataError
from dethost.formats.registry import open_tfds
from dethost.formats.shards import ShardRange
from dethost.formats.tfds import Catalog
from dethost.planning.shares import Part
from dethost.storage.files import store_for
from dethost.storage.store import ForbiddenError, MissingError, redact_url
from dethost.util.arguments import format_list
from dethost.util.progress import progress
from dethost.verify.findings import Finding, Report

_CHUNK_BYTES = 16 << 20
_RESTORE_HINT = "Restore it, or prepare the dataset again."


def check_shards(catalog: Catalog, parts: Sequence[Part], index_dir: str | None) -> Report:
    """Finds missing, cut, miscounted, damaged and duplicated shards among those of `parts`."""
    used = {shard.path: shard for shard in catalog.shard_ranges(parts)}
    shards = [*used.values(), *_possible_originals(catalog, used)]
    total = sum(shard.length for shard in used.values())
    report = Report(checked=[f"Read all {total} records of {len(used)} shards."])
    paths_by_digest = collections.defaultdict(list)
    with progress("Reading shards", sum(shard.length for shard in shards), " records") as bar:
        for shard in shards:
            outcome = _digest_or_fault(shard, catalog.file_format, index_dir, bar)
            if isinstance(outcome, bytes):
                paths_by_digest[outcome].append(shard.path)
            elif shard.path in used:
                report.findings.append(outcome)
    for paths in paths_by_digest.values():
        if len(paths) > 1 and any(path in used for path in paths):
            message = f"These shards hold the same records: {format_list(map(redact_url, paths))}."
            hint = "If one was overwritten by a copy of another, restore it."
            report.findings.append(Finding("duplicated shard", message, hint))
    return report


def _possible_originals(catalog: Catalog, used: Mapping[str, ShardRange]) -> list[ShardRange]:
    """Returns the dataset's other shards that have the length and size of a used one."""
    everything = [Part(name, 0, split.num_examples) for name, split in catalog.info.splits.items()]
    store = store_for(next(iter(used), ""))
    lengths = {shard.length for shard in used.values()}
    sizes = {}
    for shard in catalog.shard_ranges(everything):
        if shard.length in lengths:
            # A used shard that is missing is reported when it is read.
            with contextlib.suppress(MissingError, ForbiddenError):
                sizes[shard] = store.stat([shard.path])[0].size
    used_sizes = {size for shard, size in sizes.items() if shard.path in used}
    return [shard for shard, size in sizes.items() if size in used_sizes and shard.path not in used]


def _digest_or_fault(
    shard: ShardRange, file_format: str, index_dir: str | None, bar: Any
) -> bytes | Finding:
    """Returns a digest of a shard's records, or the reason why not all of them can be read."""
    digest = hashlib.sha256()
    problems: list[str] = []
    try:
        dataset = open_tfds([shard._replace(skip=0, take=shard.length)], file_format, index_dir)
        count = max(1, _CHUNK_BYTES * shard.length // max(dataset.listed[0].size, 1))
        with dataset.reader.kept_open():
            for start in range(0, shard.length, count):
                chunk = dataset.read_records(np.arange(start, min(start + count, shard.length)))
                problems += [failure.problem for failure in chunk.failures]
                digest.update(b"".join(filter(None, chunk.data)))
                bar.update(len(chunk))
    except DataError as error:
        message = str(error).removesuffix(f" {_RESTORE_HINT}")
        return Finding("unreadable shard", message, _RESTORE_HINT)
    if not problems:
        return digest.digest()
    message = problems[0]
    if len(problems) > 1:
        message += f" So are {len(problems) - 1} more of its records."
    return Finding("damaged record", message, _RESTORE_HINT)
