"""Checks of the stored shards, record by record."""

import collections
import contextlib
import hashlib
from collections.abc import Iterator, Sequence

import numpy as np

from dethost.batching.raw import Stored
from dethost.errors import DataError
from dethost.formats.records import Records
from dethost.formats.tfds import Catalog
from dethost.formats.tfds_splits import ShardRange
from dethost.planning.shares import Part
from dethost.storage.files import store_for
from dethost.storage.store import ForbiddenError, MissingError, redact_url
from dethost.util.progress import progress
from dethost.verify.findings import Finding, Report, listed

_RESTORE = "Restore it, or prepare the dataset again."
_CHUNK_BYTES = 16 << 20


def _chunks(shard: ShardRange, catalog: Catalog, index_dir: str | None) -> Iterator[Stored]:
    whole = shard._replace(skip=0, take=shard.length)
    records = Records.of_tfds([whole], catalog.file_format, index_dir)
    chunk = max(1, _CHUNK_BYTES * shard.length // max(records.shards[0].version.size, 1))
    with records.kept_open():
        for start in range(0, shard.length, chunk):
            yield records.read(np.arange(start, min(start + chunk, shard.length)))


def _lookalikes(catalog: Catalog, used: dict[str, ShardRange]) -> list[ShardRange]:
    """Returns the dataset's other shards that could be the original of a used one."""
    everything = [Part(name, 0, split.num_examples) for name, split in catalog.info.splits.items()]
    store = store_for(next(iter(used), ""))
    lengths = {shard.length for shard in used.values()}
    sizes = {}
    for shard in catalog.shard_ranges(everything):
        with contextlib.suppress(MissingError, ForbiddenError):  # Reading tells of a used one.
            if shard.length in lengths:
                sizes[shard] = store.stat([shard.path])[0].size
    wanted = {size for shard, size in sizes.items() if shard.path in used}
    return [shard for shard, size in sizes.items() if size in wanted and shard.path not in used]


def check_shards(catalog: Catalog, parts: Sequence[Part], index_dir: str | None) -> Report:
    """Finds missing, cut, miscounted, damaged and duplicated shards."""
    used = {shard.path: shard for shard in catalog.shard_ranges(parts)}
    shards = [*used.values(), *_lookalikes(catalog, used)]
    total = sum(shard.length for shard in used.values())
    report = Report(checked=[f"Read all {total} records of {len(used)} shards."])
    copies = collections.defaultdict(list)
    with progress("Reading shards", sum(shard.length for shard in shards), " records") as bar:
        for shard in shards:
            digest = hashlib.sha256()
            damaged: list[str] = []
            try:
                for (data,), damage in _chunks(shard, catalog, index_dir):
                    damaged += [failure.problem for failure in damage.values()]
                    digest.update(b"".join(filter(None, data)))
                    bar.update(len(data))
            except DataError as error:
                finding = Finding(
                    "unreadable shard", str(error).removesuffix(f" {_RESTORE}"), _RESTORE
                )
                if shard.path in used:
                    report.findings.append(finding)
                continue
            if damaged and shard.path in used:
                more = f" So are {len(damaged) - 1} more of its records." * (len(damaged) > 1)
                report.findings.append(Finding("damaged record", damaged[0] + more, _RESTORE))
            elif not damaged:
                copies[digest.digest()].append(shard.path)
    for paths in copies.values():
        if len(paths) > 1 and not used.keys().isdisjoint(paths):
            message = f"These shards hold the same records: {listed(map(redact_url, paths))}."
            hint = "If one was overwritten by a copy of another, restore it."
            report.findings.append(Finding("duplicated shard", message, hint))
    return report
