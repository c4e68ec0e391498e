"""Documents of tokens as a reader."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from dethost.batching.columns import Columns, Ragged, RowError
from dethost.batching.packable import PackedFeatures
from dethost.batching.processors import Processor
from dethost.batching.raw import Arrays, Failure, Stored
from dethost.batching.spec import ArraySpec
from dethost.errors import ArgumentError
from dethost.formats.records import Records
from dethost.planning.packing import PackRules
from dethost.sources.reader import Reader
from dethost.sources.sharded import ShardedReader
from dethost.sources.slicers import Slicer, Slices
from dethost.util.vectors import Ints, UInt64s


def _no_int32(token: Any, dtype: np.dtype[Any]) -> str:
    return (
        f"it has the token {token}, which is no int32. The file is damaged, or its dtype is not "
        f"{dtype.name}."
    )


class _Decoder:
    known = None

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._dtype = dtype

    def run(self, arrays: Arrays, keys: UInt64s | None = None) -> Columns:
        stored = np.frombuffer(b"".join(arrays[0]), self._dtype)
        lengths = np.fromiter(map(len, arrays[0]), np.int64) // self._dtype.itemsize
        values = stored.astype(np.int32)
        if not np.can_cast(self._dtype, np.int32) and (wrong := values != stored).any():
            raise RowError(
                int(np.searchsorted(lengths.cumsum(), wrong.argmax(), "right")),
                _no_int32(stored[wrong.argmax()], self._dtype),
                is_damage=True,
            )
        return Columns({"tokens": 0}, [Ragged(values, lengths[:, None])])


class Documents(ShardedReader):
    noun = "document"

    def __init__(
        self, records: Records, dtype: np.dtype[Any], what: dict[str, Any], content: str
    ) -> None:
        super().__init__(records, {"format": f"{dtype} tokens", **what}, {"content": content})
        self._dtype = dtype

    @property
    def decoder(self) -> Processor:
        return _Decoder(self._dtype)

    @property
    def kin(self) -> Hashable | None:
        return self._dtype, self._records.kin

    def joined(self, readers: Sequence[Any]) -> Reader | None:
        records = Records.joined([reader._records for reader in readers])
        return None if records is None else Documents(records, self._dtype, {}, "")

    def slicer(self, rules: PackRules) -> Slicer | None:
        chosen = PackedFeatures.among({("tokens",): ArraySpec((None,), np.dtype(np.int32))}, rules)
        if lacking := chosen.lacking(rules):
            raise ArgumentError(f"pack finds {lacking}. Token files have only 'tokens'.")
        return _TokenSlicer(self._records, self._dtype, chosen)

    def is_damaged(self, stored: Stored, row: int) -> bool:
        try:
            _Decoder(self._dtype).run([stored.arrays[0][row : row + 1]])
        except RowError:
            return True
        return False


class _TokenSlicer:
    def __init__(self, records: Records, dtype: np.dtype[Any], chosen: PackedFeatures) -> None:
        self._records, self._width, self.chosen = records, dtype.itemsize, chosen
        self._dtype = dtype

    def lengths(self, indices: Ints) -> Ints:
        sizes: Ints = self._records.reader.sizes(*self._records.shard_map.locate(indices))
        return sizes[:, None] // self._width

    def slices(self, indices: Ints, starts: Ints, lengths: Ints) -> Slices:
        places = self._records.shard_map.locate(indices)
        ranges = starts * self._width, lengths[:, 0] * self._width
        content, failures = self._records.reader.slices(*places, *ranges)
        tokens = content.view(self._dtype)
        if np.can_cast(self._dtype, np.int32):
            return Slices([tokens], failures)
        values = tokens.astype(np.int32)
        wrong = np.flatnonzero(values != tokens)
        rows, firsts = np.unique(lengths.cumsum().searchsorted(wrong, "right"), return_index=True)
        for row, token in zip(rows.tolist(), tokens[wrong[firsts]], strict=True):
            failures.setdefault(row, Failure(_no_int32(token, self._dtype), is_damage=True))
        return Slices([values], failures)
