"""Parquet as a reader."""

import functools

from dethost.batching.processors import Processor
from dethost.formats.block_cache import BlockStats
from dethost.formats.footers import survey
from dethost.formats.parquet import ParquetDecoder, ParquetReader
from dethost.formats.records import Records
from dethost.formats.shards import Shard
from dethost.sources.sharded import ShardedReader, digest_of, names_and_sizes
from dethost.storage.store import Store


class ParquetTable(ShardedReader):
    noun = "row"

    def __init__(self, store: Store, files: list[Shard], columns: list[str] | None) -> None:
        footers, self._kinds = survey(store, files, columns)
        pairs = list(zip(files, footers, strict=True))
        shards = [file._replace(length=int(footer.rows.sum())) for file, footer in pairs]
        by_path = {file.path: footer for file, footer in pairs}
        reader = functools.partial(ParquetReader, footers=by_path, kinds=self._kinds)
        super().__init__(
            Records(store, shards, reader),
            {"format": "parquet", "files": names_and_sizes(shards)},
            {"columns": columns, "content": digest_of(footer.digest for footer in footers)},
        )
        decoded = sum(int(footer.decoded.sum()) for footer in footers)
        groups = sum(len(footer.rows) for footer in footers)
        self.example_bytes = decoded / max(len(self), 1)
        self.block_stats = BlockStats(decoded, len(self) / max(groups, 1))
        self.runs_python = not ParquetDecoder(self._kinds).is_flat

    @functools.cached_property
    def decoder(self) -> Processor:
        return ParquetDecoder(self._kinds)

    def block_start(self, index: int) -> int:
        shard, record = self._records.shard_map.place_of(index)
        return int(index - record + self._records.reader.group_start(shard, record))
