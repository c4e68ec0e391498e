"""Which example of which source stands in each row of a mixture's batches."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from absl import logging

from dethost.errors import ArgumentError
from dethost.planning.blocks import BlockShuffle
from dethost.planning.interleaving import Interleaving
from dethost.planning.order import Draws
from dethost.planning.permutation import permute, permute_each
from dethost.planning.plan import as_shuffle, below, refuse_unseeded
from dethost.planning.schedule import Schedule
from dethost.planning.seeds import Purpose, Seed, as_seed, epoch_keys, example_keys, source_seed
from dethost.planning.weights import Stages
from dethost.util import arguments
from dethost.util.vectors import Ints, Words, objects, runs

VERSION = 1
# Up to here, rounding the shares to 64 bits costs no source a quarter of a draw.
_MOST_POSITIONS = 2**60
_MOST_NAMED = 5
_MOST_DRIFT = 0.01


class MixturePlan:
    """The order of a `Loader` on a `Mixture`: any step costs the same time and memory.

    >>> import dethost
    >>> sources = {name: dethost.ArraySource(np.arange(5)) for name in ("web", "code")}
    >>> mixture = dethost.Mixture(sources, {"web": 3, "code": 1})
    >>> plan = dethost.Loader(mixture, global_batch_size=4, shuffle=False).plan
    >>> plan.sources(1).tolist(), plan.indices(1).tolist(), plan.drawn(1)
    (['web', 'code', 'web', 'web'], [3, 1, 4, 0], {'web': 3, 'code': 1})
    >>> plan.locate(0, epoch=1, source="web")
    (1, 3)

    Attributes:
        num_steps: None, since a mixture has no end.
    """

    num_steps: int | None = None
    num_epochs = None
    last_batch = "carry"
    allows_filler = False
    allows_schedule = True

    def __init__(
        self,
        sizes: Mapping[str, int],
        stages: Stages,
        *,
        is_labelled: bool = False,
        global_batch_size: int | Mapping[int, int],
        seed: Seed = None,
        shuffle: Any = True,
        num_epochs: Any = None,
        last_batch: Any = "carry",
    ) -> None:
        # With a `source_key`, the order of `sizes` shows in the batches.
        self.sizes, self.stages, self.is_labelled = dict(sizes), stages, is_labelled
        self.schedule, self.seed = Schedule(global_batch_size), as_seed(seed)
        _refuse_ends_and_blocks(shuffle, num_epochs, last_batch)
        self.shuffle = bool(as_shuffle(shuffle, self.schedule.sizes[0]))
        refuse_unseeded(self.shuffle, self.seed)
        # A source that joins later comes later, so source 0 stays the same.
        self.names = stages.names()
        self._numbers = {name: number for number, name in enumerate(self.names)}
        self._sizes = np.array([sizes[name] for name in self.names], np.int64)
        self._seeds = np.concatenate([source_seed(self.seed or 0, name) for name in self.names])
        self._trees = [Interleaving(ratios, self._numbers) for ratios in stages.ratios]
        starts = [min(self.schedule.position(step), _MOST_POSITIONS) for step in stages.steps]
        self._starts = [*starts, _MOST_POSITIONS]
        lengths = (stop - start for start, stop in itertools.pairwise(self._starts))
        counts = list(map(Interleaving.counts, self._trees, lengths))
        # For each stage and source, the draws before that stage.
        self._before = np.cumsum([0 * self._sizes, *counts], axis=0)
        self._warn_of_short_stages(counts)

    def _warn_of_short_stages(self, counts: list[Ints]) -> None:
        missed = [
            f"{name!r} in the stage from step {step}"
            for (step, ratios), own in zip(self.stages.changes().items(), counts, strict=True)
            for name in ratios
            if not own[self._numbers[name]]
        ]
        if not missed:
            self._warn_of_drift()
        else:
            logging.warning(
                "These have weight but are never drawn, since each stage begins counting anew and "
                "ends too soon: %s%s. Make the stages longer, or the weights larger.",
                ", ".join(missed[:_MOST_NAMED]),
                f" and {len(missed) - _MOST_NAMED} more" * (len(missed) > _MOST_NAMED),
            )

    def _warn_of_drift(self) -> None:
        """Short stages may all round the same way."""
        due, last = np.zeros(len(self.names)), len(self._trees) - 1
        for stage, ratios in enumerate(self.stages.ratios[:last]):
            rows, total = self._starts[stage + 1] - self._starts[stage], sum(ratios.values())
            for name, weight in ratios.items():
                due[self._numbers[name]] += rows * weight / total
        excess = abs(self._before[last] - due) - np.maximum(_MOST_DRIFT * due, 2)
        if excess[worst := excess.argmax()] > 0:
            logging.warning(
                "By step %d, %r is drawn %d times where its weights ask for %.0f, since each stage "
                "rounds its counts anew. Change the weights less often.",
                *(
                    self.stages.steps[last],
                    self.names[worst],
                    self._before[last, worst],
                    due[worst],
                ),
            )

    def checked_step(self, step: Any, name: str = "step", *, may_be_end: bool = False) -> int:
        return below(name, step, self.schedule.place(_MOST_POSITIONS)[0])

    def _whole_step(self, step: int) -> Draws:
        step = self.checked_step(step)
        return self.draws(step, 1, np.arange(self.schedule.size(step)))

    def sources(self, step: int) -> np.ndarray:
        """Returns an array with the name of each row's source."""
        names: np.ndarray = objects(self.names)[self._whole_step(step).sources]
        return names

    def indices(self, step: int) -> Ints:
        """Returns each row's index within its source."""
        return self._whole_step(step).indices

    def drawn(self, step: int) -> dict[str, int]:
        """Returns how many examples each source has given before this step."""
        step = self.checked_step(step)
        stage = self.stages.number_at(step)
        within = self._trees[stage].counts(self.schedule.position(step) - self._starts[stage])
        counts = dict(zip(self.names, (self._before[stage] + within).tolist(), strict=True))
        return {name: counts.get(name, 0) for name in self.sizes}

    def locate(
        self, index: int, epoch: int = 0, source: str | None = None
    ) -> tuple[int, int] | None:
        """Returns the step and row of a source's example in one of that source's epochs.

        It is None if the weights never let the source get that far.
        """
        name = self._source_named(source)
        index, epoch = below("index", index, self.sizes[name]), below("epoch", epoch, 2**62)
        if (number := self._numbers.get(name)) is None:
            return None
        if self.shuffle:
            key = epoch_keys(self._seeds[number], Purpose.ORDER, epoch)
            index = int(permute(np.array([index]), self.sizes[name], key, inverse=True)[0])
        count, before = epoch * self.sizes[name] + index, self._before[:, number].tolist()
        for stage, (first, stop) in enumerate(itertools.pairwise(before)):
            if count < stop:
                position = self._trees[stage].position(number, count - first)
                return self.schedule.place(self._starts[stage] + position)
        return None

    def _source_named(self, source: Any) -> str:
        if source is None and len(self.sizes) == 1:
            (source,) = self.sizes
        if isinstance(source, str) and source in self.sizes:
            return source
        some = arguments.either(map(repr, list(self.sizes)[:_MOST_NAMED]))
        raise ArgumentError(f"source={source!r:.80} is none of the mixture's. Pass one, as {some}.")

    def counts(self, step: int, count: int, rows: Ints) -> tuple[Ints, Ints]:
        """Returns each row's source, and how many examples that has given before."""
        ahead = np.arange(count, dtype=np.int64)[:, np.newaxis] * self.schedule.size(step) + rows
        positions = ahead + self.schedule.position(step)
        stages = np.searchsorted(self.stages.steps, step + np.arange(count), "right") - 1
        parts = []
        for stage, steps in runs(stages):
            own, within = self._trees[stage].draws(positions[steps].ravel() - self._starts[stage])
            parts.append((own, within + self._before[stage][own]))
        sources, counts = map(np.concatenate, zip(*parts, strict=True))
        return sources, counts

    def draws(self, step: int, count: int, rows: Ints) -> Draws:
        sources, counts = self.counts(step, count, rows)
        sizes, seeds = self._sizes[sources], self._seeds[sources]
        epochs, indices = np.divmod(counts, sizes)
        if self.shuffle:
            indices = permute_each(indices, sizes, epoch_keys(seeds, Purpose.ORDER, epochs))
        return Draws(sources, indices, example_keys(seeds, epochs, indices))

    def first_key(self, index: int, source: int = 0) -> Words:
        return example_keys(self._seeds[source], np.zeros(1, np.int64), np.array([index]))

    def __repr__(self) -> str:
        return (
            f"MixturePlan(weights={self.stages.value!r:.300}, "
            f"global_batch_size={self.schedule.value}, seed={self.seed}, shuffle={self.shuffle})"
        )


def _refuse_ends_and_blocks(shuffle: Any, num_epochs: Any, last_batch: Any) -> None:
    last_batch = arguments.choice("last_batch", last_batch, ("carry", "drop", "pad"))
    if num_epochs is not None or last_batch != "carry":
        given = f"last_batch={last_batch!r}" if num_epochs is None else f"{num_epochs=}"
        raise ArgumentError(
            f"{given} does not apply to a Mixture, which has no end: each source passes through "
            "epochs of its own. To train, stop after a number of steps. To see every example "
            "once, give the Loader dethost.concatenate(sources), or each source in turn."
        )
    if isinstance(shuffle, BlockShuffle):
        raise ArgumentError(
            "A Mixture cannot use BlockShuffle, whose lanes are fixed rows. Use shuffle=True. For "
            "data in a bucket, source.pack(...).prepare(directory) makes a row one request."
        )
