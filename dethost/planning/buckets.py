"""The order of `Buckets`, in which each step draws from one source. It is a stored format.

Each epoch of a bucket is cut into batches. A mixture with one slot a step, whose examples are those
batches, says which of them each step has. Without weights, that mixture gives each batch once an
epoch, and the steps are then permuted within windows.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Unpack

import numpy as np
from absl import logging

from dethost.errors import ArgumentError, ArgumentTypeError
from dethost.planning import state
from dethost.planning.block_shuffle import BlockShuffle
from dethost.planning.mixture import MixtureCodec, MixturePlan, Stages
from dethost.planning.order import (
    FILLER,
    MAX_POSITIONS,
    Cells,
    Described,
    EpochStart,
    Order,
    OrderSettings,
    Shape,
    StateCodec,
    repeats_setting,
)
from dethost.planning.permutation import derive, permute, permute_each
from dethost.planning.schedule import examples_in
from dethost.planning.seeds import Purpose, epoch_keys
from dethost.planning.shares import batch_count
from dethost.planning.state import State
from dethost.util import arguments
from dethost.util.arguments import check_range, format_list
from dethost.util.vectors import Ints, UInt64s

VERSION = 1
# The steps that are permuted together. `drawn` looks at no more than these.
WINDOW = 4096


class _Batches(NamedTuple):
    """For each of some steps: its bucket, that bucket's epoch, and the batch's number in that."""

    buckets: Ints
    epochs: Ints
    numbers: Ints


class BucketPlan(Order):
    """The order of a `Loader` on `Buckets`: any step costs the same time and memory.

    >>> sizes = {"short": 5, "long": 2}
    >>> plan = BucketPlan(sizes, {"short": 3, "long": 1}, shuffle=False, num_epochs=1)
    >>> [(plan.sources(step)[0], plan.indices(step).tolist()) for step in range(plan.num_steps)]
    [('long', [0]), ('short', [0, 1, 2]), ('long', [1]), ('short', [3, 4, -1])]

    Args:
        sizes: The number of examples in each bucket.
        batch_sizes: The rows of a step, for the buckets that do not have `global_batch_size`.
        stages: The buckets' shares of the steps. With None, an epoch has each example once.

    Attributes:
        names: The buckets that have a step.
        num_steps: The number of steps, or None if there is no end.
    """

    kind = "Buckets"
    has_buckets = True
    allows_end = True

    def __init__(
        self,
        sizes: Mapping[str, int],
        batch_sizes: Mapping[str, int],
        stages: Stages | None = None,
        *,
        is_labelled: bool = False,
        **settings: Unpack[OrderSettings],
    ) -> None:
        self.is_weighted = stages is not None
        self.is_labelled = is_labelled
        self._check_settings(settings)
        drawn = stages.names() if stages else [name for name in sizes if sizes[name]]
        rows = _rows_by_name(drawn, batch_sizes, settings.get("global_batch_size"))
        repeats = arguments.integer("repeats", settings.get("repeats", 1), least=1)
        slots = {
            name: examples_in(_argument_for(name, batch_sizes), rows[name], repeats)
            for name in rows
        }
        settings["global_batch_size"] = max(rows.values())
        super().__init__(sizes, **settings)
        self.allows_end = not self.is_weighted
        self.allows_filler = self.last_batch != "drop"
        batch_counts = self._count_batches(slots)
        # Its examples are batches, and its positions are steps, before any are permuted.
        self.interleaving = MixturePlan(
            {**dict.fromkeys(sizes, 0), **batch_counts},
            stages or Stages(batch_counts),
            global_batch_size=1,
            shuffle=False,
            is_labelled=is_labelled,
        )
        self.names = self.interleaving.names
        self._sizes = np.array([sizes[name] for name in self.names], np.int64)
        self._slots = np.array([slots[name] for name in self.names], np.int64)
        self._batch_counts = np.array([batch_counts[name] for name in self.names], np.int64)
        self._steps_per_epoch = arguments.integer(
            "The steps of an epoch", sum(batch_counts.values()), most=MAX_POSITIONS
        )
        self._permutes_steps = bool(self.shuffle) and not self.is_weighted
        if self.num_epochs is not None:
            self.num_steps = self.num_epochs * self._steps_per_epoch

    def _check_settings(self, settings: OrderSettings) -> None:
        if isinstance(settings.get("shuffle"), BlockShuffle):
            raise ArgumentError(
                "Buckets cannot use BlockShuffle, since a bucket's examples do not lie in blocks "
                "that all steps draw from. Use shuffle=True."
            )
        schedule = settings.get("global_batch_size")
        if isinstance(schedule, Mapping):
            raise ArgumentError(
                f"Buckets cannot use the schedule global_batch_size={schedule}, since an epoch's "
                "steps follow from the batch sizes. Use one number, and batch_sizes= for the "
                "buckets that need another."
            )
        if self.is_weighted and settings.get("num_epochs") is not None:
            raise ArgumentError(
                f"num_epochs={settings['num_epochs']!r} does not apply to Buckets with weights, "
                "which have no end. Stop after a number of steps, or leave the weights out."
            )

    def _count_batches(self, slots: Mapping[str, int]) -> dict[str, int]:
        """Returns the batches in an epoch of each bucket that has any."""
        counts = {
            name: batch_count(self.sizes[name], count, whole_only=not self.allows_filler)
            for name, count in slots.items()
        }
        lost = {name: self.sizes[name] for name, count in counts.items() if not count}
        if lost:
            problem = (
                f"The buckets {format_list(map(repr, lost))} have {sum(lost.values())} "
                "examples, too few for one batch each, so last_batch='drop' leaves out all of "
                "them. To use them, lower their batch sizes, or use last_batch='pad'."
            )
            if self.is_weighted or len(lost) == len(counts):
                raise ArgumentError(problem)
            logging.warning("%s", problem)
        return {name: count for name, count in counts.items() if count}

    # Which batch of which bucket a step has.

    def _batches(self, step: int, count: int) -> _Batches:
        if not self._permutes_steps:
            numbers, epochs, buckets = self.interleaving.cells(step, count, np.zeros(1, np.int64))
            return _Batches(buckets, epochs, numbers)
        epochs, offsets = np.divmod(step + np.arange(count), self._steps_per_epoch)
        windows, within = np.divmod(offsets, WINDOW)
        sizes = np.minimum(WINDOW, self._steps_per_epoch - windows * WINDOW)
        mixed = windows * WINDOW + permute_each(within, sizes, self._window_keys(epochs, windows))
        # Its slots of step 0 are its positions.
        numbers, _, buckets = self.interleaving.cells(0, 1, mixed)
        return _Batches(buckets, epochs, numbers)

    def _window_keys(self, epochs: Ints | int, windows: Ints | int) -> UInt64s:
        return derive(epoch_keys(self.seed, Purpose.STEPS, epochs), windows)

    def _step_of(self, bucket: int, epoch: int, number: int) -> int | None:
        """Inverts `_batches`."""
        place = self.interleaving.place_of(bucket, number, epoch if self.is_weighted else 0)
        if place is None:
            return None
        offset, _ = place
        if self._permutes_steps:
            window, mixed = divmod(offset, WINDOW)
            size = min(WINDOW, self._steps_per_epoch - window * WINDOW)
            key = self._window_keys(epoch, window)
            offset = window * WINDOW + int(permute(np.array([mixed]), size, key, inverse=True)[0])
        return offset if self.is_weighted else epoch * self._steps_per_epoch + offset

    def step_sizes(self, step: int, count: int) -> list[int]:
        return list((self._slots[self._batches(step, count).buckets] * self.repeats).tolist())

    def shapes(self, start_step: int = 0) -> list[Shape]:
        return [Shape(bucket, int(x) * self.repeats) for bucket, x in enumerate(self._slots)]

    def mean_batch_size(self, step: int) -> float:
        stages = self.interleaving.stages
        ratios = stages.values[stages.number_at(step)]
        sizes = dict(zip(self.names, self.batch_sizes(), strict=True))
        return float(sum(x * sizes[name] for name, x in ratios.items()) / sum(ratios.values()))

    # Which example stands in which slot of such a batch.

    def cells(self, step: int, count: int, slots: Ints) -> Cells:
        return self.cells_by_size(step, count, dict.fromkeys(self.batch_sizes(), slots))

    def cells_by_size(self, step: int, count: int, slots: Mapping[int, Ints]) -> Cells:
        batches = self._batches(step, count)
        sizes = self._slots[batches.buckets]
        wanted = [slots[size * self.repeats] for size in sizes.tolist()]
        widths = list(map(len, wanted))
        buckets = batches.buckets.repeat(widths)
        offsets = (batches.numbers * sizes).repeat(widths) + np.concatenate(wanted)
        real = np.flatnonzero(offsets < self._sizes[buckets])
        indices = np.full_like(offsets, FILLER)
        indices[real] = offsets[real]
        if self.shuffle:
            keys = self._epoch_keys(batches.buckets, batches.epochs).repeat(widths)
            indices[real] = permute_each(offsets[real], self._sizes[buckets[real]], keys[real])
        return Cells(indices, batches.epochs.repeat(widths), buckets)

    def _epoch_keys(self, buckets: Ints | int, epochs: Ints | int) -> UInt64s:
        return epoch_keys(self.source_seeds[buckets], Purpose.ORDER, epochs)

    def place_of(self, source: int, index: int, epoch: int) -> tuple[int, int] | None:
        offset = index
        if self.shuffle:
            key = self._epoch_keys(source, epoch)
            offset = int(permute(np.array([index]), int(self._sizes[source]), key, inverse=True)[0])
        number, slot = divmod(offset, int(self._slots[source]))
        is_dropped = number >= self._batch_counts[source]
        step = None if is_dropped else self._step_of(source, epoch, number)
        return None if step is None else (step, slot)

    def counts_before(self, step: int) -> list[int]:
        steps, last_batches = self._steps_and_last_batches(step)
        filler = np.maximum(self._batch_counts * self._slots - self._sizes, 0)
        # In Python's integers, since the products may pass 64 bits.
        examples = steps.astype(object) * self._slots - last_batches.astype(object) * filler
        return list(map(int, examples))

    def steps_before(self, step: int) -> list[int]:
        steps, _ = self._steps_and_last_batches(step)
        return list(steps.tolist())

    def _steps_and_last_batches(self, step: int) -> tuple[Ints, Ints]:
        """Counts each bucket's steps before this one, and those of them that end its epochs."""
        # Before a window, permuting has only moved steps among themselves.
        in_window = step % self._steps_per_epoch % WINDOW if self._permutes_steps else 0
        start = step - in_window
        epochs, offset = (0, start) if self.is_weighted else divmod(start, self._steps_per_epoch)
        steps = epochs * self._batch_counts + self.interleaving.counts_before(offset)
        last_batches = steps // self._batch_counts
        if in_window:
            buckets, _, numbers = self._batches(start, in_window)
            np.add.at(steps, buckets, 1)
            np.add.at(last_batches, buckets, numbers == self._batch_counts[buckets] - 1)
        return steps, last_batches

    # The rest of an order.

    def checked_step(self, step: Any, name: str = "step", *, may_be_end: bool = False) -> int:
        limit = min(self.num_steps or MAX_POSITIONS, MAX_POSITIONS)
        return check_range(name, step, limit + 1 if may_be_end else limit)

    @property
    def stage_steps(self) -> list[int]:
        return self.interleaving.stage_steps

    def epoch_starts(self, step: int) -> Iterator[EpochStart]:
        return self.interleaving.epoch_starts(step) if self.is_weighted else iter(())

    def steps_in_one_pass(self) -> int:
        return self._steps_per_epoch

    def state_codec(self, sources: Sequence[Described]) -> StateCodec:
        return _BucketCodec(self, sources)

    def describe_sources(self) -> str:
        count = len(self.sizes)
        return f"{sum(self.sizes.values()):,} examples in {count} bucket{'' if count == 1 else 's'}"

    def describe_batch_size(self) -> str:
        least = min(self.batch_sizes())
        largest = super().describe_batch_size()
        return largest if least == self.schedule.value else f"{least} to {largest}"

    def __repr__(self) -> str:
        batch_sizes = dict(zip(self.names, self.batch_sizes(), strict=True))
        return f"BucketPlan({batch_sizes=!r:.300}, seed={self.seed}, shuffle={self.shuffle})"


def bucket_name(key: Any) -> str:
    """Returns the name for a user's key, which `group_by` may have made a number or a tuple."""
    return key.decode(errors="backslashreplace") if isinstance(key, bytes) else str(key)


def _rows_by_name(names: list[str], batch_sizes: Mapping[str, int], default: Any) -> dict[str, int]:
    if default is not None:
        default = arguments.integer(
            "global_batch_size", default, least=1, most=arguments.MAX_BATCH_SIZE
        )
    missing = [name for name in names if name not in batch_sizes]
    if missing and default is None:
        raise ArgumentTypeError(
            f"The buckets {format_list(map(repr, missing))} have no batch size. Pass "
            "global_batch_size, or name them in batch_sizes."
        )
    return {name: batch_sizes.get(name, default) for name in names}


def _argument_for(name: str, batch_sizes: Mapping[str, int]) -> str:
    return f"batch_sizes[{name!r}]" if name in batch_sizes else "global_batch_size"


class _Bucket(NamedTuple):
    """A bucket as `Described`, for a mixture of its batches."""

    identity: dict[str, Any]
    traits: dict[str, Any]


class _BucketCodec(StateCodec):
    """Adds to the states of the mixture of batches. Later weights and `num_epochs` may change."""

    order: BucketPlan

    def __init__(self, order: BucketPlan, sources: Sequence[Described]) -> None:
        super().__init__(order, sources)
        buckets = [
            _Bucket({**x.identity, "examples": order.sizes[name], "batch_size": size}, x.traits)
            for name, x, size in zip(order.names, sources, order.batch_sizes(), strict=True)
        ]
        self._of_batches = MixtureCodec(order.interleaving, buckets)

    def _order_settings(self) -> State:
        order = self.order
        return {
            "order": order.kind,
            "buckets": VERSION,
            "has_weights": order.is_weighted,
            "seed": order.seed,
            "shuffle": order.shuffle,
            "last_batch": "pad" if order.allows_filler else "drop",
            **repeats_setting(order),
        }

    def settings(self) -> State:
        of_batches = self._of_batches.settings()
        return {**of_batches, **self._order_settings(), "num_epochs": self.order.num_epochs}

    def state_at(self, step: int) -> State:
        return {**self._of_batches.state_at(step), **self._order_settings()}

    def check(self, saved: State, step: int) -> None:
        state.check_version("buckets' order", saved.get("buckets"), VERSION)
        current = self._order_settings()
        state.require(saved, [*current, "sources"])
        for field, value in current.items():
            state.refuse_difference(field, saved[field], value)
        if not self.order.is_weighted:  # Each bucket's size decides the steps of all.
            sources = self._of_batches.settings()["sources"]
            state.refuse_difference("sources", saved["sources"], sources)
        self._of_batches.check({**saved, "seed": None, "shuffle": False}, step)
