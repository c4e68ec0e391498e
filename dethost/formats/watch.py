"""Noticing that a shard was overwritten, also if its size and time were put back."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence

import google_crc32c
from absl import logging

from dethost.errors import DataError
from dethost.formats.shards import Shard
from dethost.storage.local import LocalStore
from dethost.storage.store import Ranges, Store, changed

_SAMPLED_BYTES_IN_ALL = 32 << 20
_FEWEST_SAMPLED_BYTES = 128 << 10
_SAMPLES = 4


class Watch:
    """Compares a shard's content whenever its ctime changes, as it also does under `chmod`."""

    def __init__(self, shard: Shard, shard_count: int) -> None:
        self._shard, self._store = shard, LocalStore()
        size = shard.version.size
        sampled = max(_SAMPLED_BYTES_IN_ALL // shard_count, _FEWEST_SAMPLED_BYTES)
        self._is_whole = size <= sampled
        if self._is_whole:
            self._sample = Ranges.of(shard.path, size, [0], [size])
        else:
            length, stride = sampled // _SAMPLES, size // _SAMPLES
            starts = [n * stride + (stride - length) // 2 for n in range(_SAMPLES)]
            self._sample = Ranges.of(shard.path, size, starts, [length] * _SAMPLES)
        self._touched = shard.check_unchanged(self._store).touched
        self._checksum = self._checksum_now()

    def _checksum_now(self) -> int:
        return int(google_crc32c.value(self._store.read(self._sample)))

    def check(self) -> None:
        touched = self._shard.check_unchanged(self._store).touched
        if touched == self._touched:
            return
        if self._checksum_now() != self._checksum:
            raise changed(self._shard.path)
        self._touched = touched
        if not self._is_whole:
            logging.warning(
                "%s was touched while it was being read, as by chmod or a new link. Its size, its "
                "time and samples of its content are the same, so reading goes on. If it was "
                "overwritten, restart the job.",
                self._shard.path,
            )


class Guard:
    """For files without checksums, where a read is right only if the file has not changed."""

    def __init__(self, store: Store, shards: Sequence[Shard]) -> None:
        self._store, self._shards = store, shards
        self._watches: dict[int, Watch] = {}
        self._sharers: dict[int, list[tuple[Guard, int]]] = {}

    def adopt(self, other: "Guard") -> None:
        """Shares watches with a guard of some of these files, so that both find any change."""
        for theirs, shard in enumerate(other._shards):
            self._sharers.setdefault(self._numbers[shard.path], []).append((other, theirs))

    def _begin(self, number: int) -> None:
        sharers = [*self._sharers.get(number, []), (self, number)]
        earlier = (guard._watches.get(own) for guard, own in sharers)
        watch = next(filter(None, earlier), None) or Watch(self._shards[number], len(self._shards))
        for guard, own in sharers:
            guard._watches.setdefault(own, watch)

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return {shard.path: number for number, shard in enumerate(self._shards)}

    @contextlib.contextmanager
    def over(self, numbers: Iterable[int]) -> Iterator[None]:
        """Checks these files after they were read. A change also explains any other error."""
        numbers = list(numbers)
        for number in numbers:
            if not self._store.is_remote and number not in self._watches:
                self._begin(number)
        try:
            yield
        except DataError:
            self._check(numbers)
            raise
        self._check(numbers)

    def _check(self, numbers: list[int]) -> None:
        if not self._store.is_remote:
            for number in numbers:
                self._watches[number].check()
            return
        shards = [self._shards[number] for number in numbers]
        for shard, now in zip(shards, self._store.stat([s.path for s in shards]), strict=True):
            if now != shard.version:
                raise changed(shard.path)
