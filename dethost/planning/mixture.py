"""A mixture's weights by step, as exact ratios."""

import bisect
import contextlib
import copy
import difflib
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np
from absl import logging

from dethost.errors import ArgumentError, ArgumentTypeError, Error, FormatError
from dethost.planning import state
from dethost.planning.block_shuffle import BlockShuffle
from dethost.planning.interleaving import Interleaving
from dethost.planning.order import Draws
from dethost.planning.permutation import permute, permute_each
from dethost.planning.plan import as_shuffle, refuse_unseeded
from dethost.planning.schedule import Schedule, step_number
from dethost.planning.seeds import Purpose, Seed, as_seed, epoch_keys, example_keys, source_seed
from dethost.planning.state import State
from dethost.util import arguments
from dethost.util.arguments import check_range
from dethost.util.vectors import Ints, UInt64s, objects, runs

# Coprime integers above 0, sorted by name.
Ratios: TypeAlias = dict[str, int]

_FORMS = "{'web': 7, 'code': 3}, or a schedule such as {0: {'web': 1}, 1000: {'web': 7, 'code': 3}}"


class Stages:
    """The weights from each step on at which they change.

    >>> Stages({0: {"b": 0.3, "a": 0.7}, 5: {"a": 7, "b": 3}, 9: {"a": 2, "b": 0}}).value
    {0: {'a': 7, 'b': 3}, 9: {'a': 1}}
    """

    def __init__(self, weights: Any, names: Collection[str] | None = None) -> None:
        changes: dict[int, Ratios] = {}
        for given, stage in _as_schedule(weights).items():
            step = arguments.integer(
                "a step of weights", step_number(given), most=arguments.MAX_SIZE
            )
            if step in changes:
                raise ArgumentError(f"weights has the step {step} twice. Give it once.")
            changes[step] = _ratios(stage, f" at step {step}" * bool(step), names)
        if 0 not in changes:
            raise ArgumentError(
                f"The schedule of weights begins at step {min(changes)}, but must begin at step 0."
            )
        self.steps: list[int] = []
        self.ratios: list[Ratios] = []
        for step in sorted(changes):
            if [changes[step]] != self.ratios[-1:]:
                self.steps.append(step)
                self.ratios.append(changes[step])

    def number_at(self, step: int) -> int:
        return bisect.bisect(self.steps, step) - 1

    def changes(self, before: int | None = None) -> dict[int, Ratios]:
        pairs = zip(self.steps, self.ratios, strict=True)
        return {step: ratios for step, ratios in pairs if before is None or step < before}

    def names(self, before: int | None = None) -> list[str]:
        """Returns the sources that have weight, in the order in which they first do."""
        return list({name: 0 for ratios in self.changes(before).values() for name in ratios})

    @property
    def value(self) -> Ratios | dict[int, Ratios]:
        """The weights as a user would write them."""
        return self.ratios[0] if len(self.steps) == 1 else self.changes()


def _as_schedule(weights: Any) -> Mapping[Any, Any]:
    if isinstance(weights, Mapping):
        are_stages = {isinstance(value, Mapping) for value in weights.values()}
        if len(are_stages) < 2:
            return weights if True in are_stages else {0: weights}
    raise ArgumentTypeError(f"weights must be a dict such as {_FORMS}, not {weights!r:.80}.")


def _ratios(stage: Mapping[Any, Any], when: str, names: Collection[str] | None) -> Ratios:
    for name in stage:
        if names is not None and name not in names:
            near = difflib.get_close_matches(str(name), list(names), n=5, cutoff=0)
            raise ArgumentError(
                f"weights names {name!r}{when}, which is not among the sources. Add that source, "
                f"or use one of their names, such as {arguments.either(map(repr, near))}."
            )
    exact = {name: _exact(weight, f"{name!r}{when}") for name, weight in stage.items()}
    if not any(exact.values()):
        raise ArgumentError(
            f"The weights{when} are {dict(stage)!r:.200}, so nothing can be drawn. At least one "
            "must be above 0."
        )
    scale = math.lcm(*(weight.denominator for weight in exact.values()))
    whole = {name: int(exact[name] * scale) for name in sorted(exact) if exact[name]}
    divisor = math.gcd(*whole.values())
    return {name: weight // divisor for name, weight in whole.items()}


def _exact(weight: Any, whose: str) -> Fraction:
    """Takes a float for the decimal that it prints as, so that 0.7 : 0.3 is 7 : 3."""
    if isinstance(weight, bool) or not hasattr(weight, "__float__"):
        raise ArgumentTypeError(
            f"The weight of {whose} must be a number, not the {type(weight).__name__} "
            f"{weight!r:.80}."
        )
    with contextlib.suppress(ValueError):
        if (exact := Fraction(str(weight))) >= 0:
            return exact
    raise ArgumentError(
        f"The weight of {whose} is {weight!r:.80}. It must be a finite number, 0 or above."
    )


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
        return check_range(name, step, self.schedule.place(_MOST_POSITIONS)[0])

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
        index, epoch = (
            check_range("index", index, self.sizes[name]),
            check_range("epoch", epoch, 2**62),
        )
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

    def first_key(self, index: int, source: int = 0) -> UInt64s:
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


class MixedLedger:
    def __init__(self, plan: MixturePlan, sources: Sequence[state.Described]) -> None:
        self._plan, self._labels = plan, list(plan.sizes) if plan.is_labelled else None
        self._sources = dict(zip(plan.names, sources, strict=True))

    def _described(self, name: str) -> State:
        return {**copy.deepcopy(self._sources[name].identity), "size": self._plan.sizes[name]}

    def settings(self, before: int | None = None) -> State:
        plan = self._plan
        # As text, since they may be too large for the integers of a checkpoint library.
        weights = {
            str(step): {name: str(weight) for name, weight in ratios.items()}
            for step, ratios in plan.stages.changes(before).items()
        }
        return {
            "mixture": VERSION,
            "weights": weights,
            "sources": {name: self._described(name) for name in plan.stages.names(before)},
            "source_order": self._labels and list(self._labels),
            "seed": plan.seed,
            "shuffle": plan.shuffle,
            "global_batch_size": state.sizes_of(plan.schedule),
        }

    def traits(self, before: int | None = None) -> dict[str, Any]:
        return {
            f"{trait} of {name!r}": value
            for name in self._plan.stages.names(before)
            for trait, value in self._sources[name].traits.items()
        }

    def state_at(self, step: int) -> State:
        past = max(step, 1)
        fields = {**self.settings(past), "traits": self.traits(past)}
        return {"version": state.VERSION, "step": step, **fields}

    def restored_step(self, given: Any) -> int:
        if "mixture" not in state.parse(given, []):
            raise ArgumentError(
                "The state is of a single source, and this loader has a Mixture, in which that "
                f"source has another order. {state.OTHER_ORDER}"
            )
        state.check_version("mixture's order", state.parse(given, [])["mixture"], VERSION)
        current = self.settings(0)
        saved = state.parse(given, ["step", *current])
        step = arguments.integer("The state's step", saved["step"])
        for field in ("seed", "shuffle"):
            state.refuse_difference(field, saved[field], current[field])
        state.check_schedule(Schedule(saved["global_batch_size"]), self._plan, step)
        stages = _stages_in(saved)
        self._check_weights(stages, step)
        for name in stages.names():
            if name in self._sources:
                described = saved["sources"][name], self._described(name)
                state.refuse_difference(f"sources/{name}", *described)
        self._check_labels(saved["source_order"])
        return self._plan.checked_step(step, "The state's step")

    def _check_weights(self, saved: Stages, step: int) -> None:
        own, past = self._plan.stages, saved.changes(before=step)
        if past == own.changes(before=step):
            return
        future = {at: ratios for at, ratios in own.changes().items() if at > step}
        onward = Stages({**past, step: own.ratios[own.number_at(step)], **future})
        missing = [name for name in saved.names(step) if name not in self._plan.sizes]
        raise ArgumentError(
            f"The state was saved at step {step}, and this mixture has other weights before that, "
            "so its sources would not be where they were. To go on with no example skipped or "
            f"repeated, {f'keep {missing} among the sources, and ' * bool(missing)}use "
            f"weights={onward.value}."
        )

    def _check_labels(self, saved: Sequence[str] | None) -> None:
        if saved is None or self._labels is None:
            return
        for number, (before, now) in enumerate(zip(saved, self._labels, strict=False)):
            if before != now:
                raise ArgumentError(
                    f"When the state was saved, source_key gave {number} for {before!r}, and now "
                    f"it does for {now!r}. Keep the sources in the order {list(saved)}, and put "
                    "new ones last."
                )


def _stages_in(saved: Mapping[str, Any]) -> Stages:
    try:
        weights = saved["weights"].items()
        stages = Stages({at: {name: int(x) for name, x in own.items()} for at, own in weights})
        if not set(stages.names()) <= saved["sources"].keys():
            raise ValueError("a source that has weight is not described")
        if not isinstance(saved["source_order"], list | None):
            raise ValueError("source_order is no list")
    except (Error, AttributeError, TypeError, ValueError) as error:
        raise FormatError(
            f"The state's mixture is damaged ({error}). Pass all that get_state returned."
        ) from error
    return stages
