"""JSON Lines as a reader."""

import functools
from collections.abc import Sequence

import numpy as np

from dethost.batching.columns import RowError
from dethost.batching.processors import Processor
from dethost.batching.raw import Arrays, Stored
from dethost.errors import ArgumentError
from dethost.formats import jsonl
from dethost.formats.block_cache import BlockStats
from dethost.formats.index import end_of
from dethost.formats.records import Records
from dethost.formats.shards import Shard
from dethost.formats.shelves import Indexes
from dethost.sources.reader import PROBED_ROWS
from dethost.sources.sharded import ShardedReader, indexed_content, names_and_sizes
from dethost.storage.store import Store, redact_url
from dethost.util.trees import Tree
from dethost.util.vectors import UInt64s

_PROBED_AT_ONCE = 8


class _Parser:
    known = None

    def __init__(self, columns: list[str] | None) -> None:
        self._columns = columns

    def run(self, arrays: Arrays, keys: UInt64s) -> list[Tree]:
        examples = []
        try:
            for line in arrays[0]:
                examples.append(jsonl.parse(line))
        except ValueError as error:
            raise RowError(len(examples), f"{error}.", is_damage=True) from None
        if self._columns is None:
            return examples
        return [{name: example.get(name) for name in self._columns} for example in examples]


class JsonLines(ShardedReader):
    noun = "line"
    runs_python = True

    def __init__(
        self, store: Store, files: list[Shard], columns: list[str] | None, index_dir: str | None
    ) -> None:
        is_compressed = [jsonl.codec_of(shard.path) is not None for shard in files]
        shards = Indexes(store, jsonl.LINES, index_dir).counted(files)
        super().__init__(
            Records(store, shards, functools.partial(jsonl.LineReader, index_dir=index_dir)),
            {"format": "jsonl", "files": names_and_sizes(shards)},
            {"columns": columns, "content": indexed_content(shards)},
        )
        self._columns = columns
        self.example_bytes = sum(map(end_of, shards)) / max(len(self), 1)
        self.holds_gil = not store.is_remote and not any(is_compressed)
        if whole := [shard for shard, is_so in zip(shards, is_compressed, strict=True) if is_so]:
            lines = sum(shard.length for shard in whole)
            self.block_stats = BlockStats(sum(map(end_of, whole)), lines / len(whole))
        self._refuse_unknown(columns or [])

    def _refuse_unknown(self, columns: Sequence[str]) -> None:
        seen: dict[str, None] = {}
        count = min(len(self), PROBED_ROWS)
        for start in range(0, count, _PROBED_AT_ONCE):
            if seen.keys() >= set(columns):
                return
            stored = self.read(np.arange(start, min(start + _PROBED_AT_ONCE, count)))
            for row, line in enumerate(stored.arrays[0]):
                if not self.is_damaged(stored, row):
                    seen.update(dict.fromkeys(jsonl.parse(line)))
        if seen and (missing := [name for name in columns if name not in seen]):
            raise ArgumentError(
                f"None of the first {count} lines of {redact_url(self._records.shards[0].path)} has "
                f"the column {missing[0]!r}. They have {list(seen)[:50]}. For a rarer one, leave "
                "columns out."
            )

    @property
    def decoder(self) -> Processor:
        return _Parser(self._columns)

    def is_damaged(self, stored: Stored, row: int) -> bool:
        try:
            jsonl.parse(stored.arrays[0][row])
        except ValueError:
            return True
        return False

    def block_start(self, index: int) -> int:
        shard, record = self._records.shard_map.place_of(index)
        return index - record if jsonl.codec_of(self._records.shards[shard].path) else index

    def _number_of(self, shard: int, record: int) -> int:
        return int(self._records.reader.number_of(shard, record))
