"""The order of a mixture: its weights by step, the rows that follow from them, and its states.

The interleaving, which says from which source each position draws, is a stored format.
"""

import copy
import difflib
import heapq
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias, Unpack

import numpy as np
from absl import logging

from dethost.errors import ArgumentError, ArgumentTypeError, Error, FormatError
from dethost.planning import state
from dethost.planning.order import (
    MAX_POSITIONS,
    Cells,
    Described,
    Order,
    OrderSettings,
    StateCodec,
    loader_settings,
)
from dethost.planning.permutation import permute, permute_each
from dethost.planning.schedule import StepFunction, step_number
from dethost.planning.seeds import Purpose, epoch_keys
from dethost.planning.state import State
from dethost.util import arguments
from dethost.util.vectors import Ints, UInt64s, runs

VERSION = 1
_MAX_PROBLEMS_SHOWN = 5
# The part of its due draws by which a source may be off, without a warning.
_MAX_DRIFT = 0.01

# Coprime integers above 0, sorted by name. Where those would reach `_TOO_LONG`, they are multiples
# of the first weight, as `Fraction`s.
Ratios: TypeAlias = dict[str, Any]
# Python does not print an integer from here on.
_TOO_LONG = 10**4300

_FORMS = "{'web': 7, 'code': 3}, or a schedule such as {0: {'web': 1}, 1000: {'web': 7, 'code': 3}}"
# Shares are fixed-point fractions of 64 bits.
_WHOLE = 2**64
_HALF = 2**63
_LOW_BITS, _WORD, _TOP_BIT, _HALF_WORD = np.array([2**32 - 1, 32, 63, _HALF], np.uint64)


class Stages(StepFunction[Ratios]):
    """The weights, without those that are 0, from each step on at which they change.

    >>> Stages({0: {"b": 0.3, "a": 0.7}, 5: {"a": 7, "b": 3}, 9: {"a": 2, "b": 0}}).value
    {0: {'a': 7, 'b': 3}, 9: {'a': 1}}

    Args:
        weights: As `Mixture` takes them.
        names: If given, any other name in the weights is refused.
    """

    def __init__(self, weights: Any, names: Collection[str] | None = None) -> None:
        changes: dict[int, Ratios] = {}
        for given, stage in _as_schedule(weights).items():
            step = arguments.integer(
                "a step of weights", step_number(given), most=arguments.MAX_SIZE
            )
            if step in changes:
                raise ArgumentError(f"weights has the step {step} twice. Give it once.")
            changes[step] = _ratios(stage, f" at step {step}" if step else "", names)
        if 0 not in changes:
            raise ArgumentError(
                f"The schedule of weights begins at step {min(changes)}, but must begin at step 0."
            )
        super().__init__(sorted(changes.items()))

    def names(self, before: int | None = None) -> list[str]:
        """Returns the sources that have weight, in the order in which they first do."""
        stages = self.changes(before).values()
        return list(dict.fromkeys(name for ratios in stages for name in ratios))


def _as_schedule(weights: Any) -> Mapping[Any, Any]:
    if isinstance(weights, Mapping):
        is_stage = [isinstance(value, Mapping) for value in weights.values()]
        if not any(is_stage):
            return {0: weights}
        if all(is_stage):
            return weights
    raise ArgumentTypeError(f"weights must be a dict such as {_FORMS}, not {weights!r:.80}.")


def _ratios(stage: Mapping[Any, Any], when: str, names: Collection[str] | None) -> Ratios:
    """Reduces one stage's weights. `when` names the stage in an error."""
    for name in stage:
        if names is not None and name not in names:
            near = difflib.get_close_matches(str(name), list(names), n=5, cutoff=0)
            raise ArgumentError(
                f"weights names {name!r}{when}, which is not among the sources. Add that source, "
                f"or use one of their names, such as {arguments.join_with_or(map(repr, near))}."
            )
    exact = {
        name: arguments.fraction(f"The weight of {name!r}{when}", weight)
        for name, weight in stage.items()
    }
    if not any(exact.values()):
        raise ArgumentError(
            f"The weights{when} are {dict(stage)!r:.200}, so nothing can be drawn. At least one "
            "must be above 0."
        )
    drawn = sorted(name for name in exact if exact[name])
    relative = {name: exact[name] / exact[drawn[0]] for name in drawn}
    scale = math.lcm(*(weight.denominator for weight in relative.values()))
    if max(relative.values()) * scale < _TOO_LONG:
        return {name: int(weight * scale) for name, weight in relative.items()}
    if any(max(weight.as_integer_ratio()) >= _TOO_LONG for weight in relative.values()):
        raise ArgumentError(f"The weights{when} have too many digits for a state. Pass floats.")
    return relative


class MixturePlan(Order):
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
        steps_per_round: Only under a `BlockShuffle`. The weights may change at its multiples.
    """

    kind = state.MIXTURE
    allows_blocks = True  # `RoundPlan` is that order.
    allows_schedule = True

    def __init__(
        self,
        sizes: Mapping[str, int],
        stages: Stages,
        *,
        is_labelled: bool = False,
        **settings: Unpack[OrderSettings],
    ) -> None:
        super().__init__(sizes, **settings)
        self.stages = stages
        # With a `source_key`, the sources' places in `sizes` show in the batches.
        self.is_labelled = is_labelled
        # A source that joins later comes later, so source 0 stays the same.
        self.names = stages.names()
        self._numbers = {name: number for number, name in enumerate(self.names)}
        self._sizes = np.array([sizes[name] for name in self.names], np.int64)
        self._trees = [Interleaving(ratios, self._numbers) for ratios in stages.values]
        starts = [min(self.schedule.position(step), MAX_POSITIONS) for step in stages.steps]
        # Each stage's first position, and the end of the last stage.
        self._starts = [*starts, MAX_POSITIONS]
        lengths = [stop - start for start, stop in itertools.pairwise(self._starts)]
        counts = [tree.counts(length) for tree, length in zip(self._trees, lengths, strict=True)]
        # For each stage and source, the draws before that stage.
        self._before = np.cumsum([np.zeros_like(self._sizes), *counts], axis=0)
        self._warn_of_rounding(counts)

    def _warn_of_rounding(self, counts: list[Ints]) -> None:
        """Warns where a stage misses a source, or the stages before the last add up errors."""
        last = len(counts) - 1
        problems = []
        due = np.zeros(len(self.names))
        for stage, (step, ratios) in enumerate(self.stages.changes().items()):
            rows = self._starts[stage + 1] - self._starts[stage] if stage < last else 0
            total = sum(ratios.values())
            for name, weight in ratios.items():
                due[self._numbers[name]] += float(rows * weight / total)
                if not counts[stage][self._numbers[name]]:
                    problems.append(f"{name!r} in the stage from step {step} is never drawn.")
        excess = abs(self._before[last] - due) - np.maximum(_MAX_DRIFT * due, 2)
        worst = excess.argmax()
        if excess[worst] > 0:
            problems.append(
                f"By step {self.stages.steps[last]}, {self.names[worst]!r} is drawn "
                f"{self._before[last, worst]} times where its weights ask for {due[worst]:.0f}."
            )
        if problems:
            logging.warning(
                "Each stage rounds its counts anew, so the mixture departs from its weights. For "
                "example: %s Make the stages longer, or the weights larger.",
                " ".join(problems[:_MAX_PROBLEMS_SHOWN]),
            )

    def cells(self, step: int, count: int, rows: Ints) -> Cells:
        sources, counts = self._interleave(step, count, rows)
        epochs, offsets = np.divmod(counts, self._sizes[sources])
        return Cells(self._indices_at(sources, epochs, offsets), epochs, sources)

    def _interleave(self, step: int, count: int, rows: Ints) -> tuple[Ints, Ints]:
        """Returns each row's source, and how many examples that source has given before."""
        positions = self._interleaved_positions(step, count, rows).reshape(count, len(rows))
        stages = np.searchsorted(self.stages.steps, step + np.arange(count), "right") - 1
        all_sources = []
        all_counts = []
        for stage, steps in runs(stages):
            in_stage = positions[steps].ravel() - self._starts[stage]
            sources, counts = self._trees[stage].draws(in_stage)
            all_sources.append(sources)
            all_counts.append(counts + self._before[stage][sources])
        return np.concatenate(all_sources), np.concatenate(all_counts)

    def counts_before(self, step: int) -> list[int]:
        stage = self.stages.number_at(step)
        in_stage = self._trees[stage].counts(self.schedule.position(step) - self._starts[stage])
        return list((self._before[stage] + in_stage).tolist())

    def place_of(self, source: int, index: int, epoch: int) -> tuple[int, int] | None:
        count = epoch * int(self._sizes[source]) + self._offset_of(source, epoch, index)
        before_stages = self._before[:, source].tolist()
        for stage, (first, stop) in enumerate(itertools.pairwise(before_stages)):
            if count < stop:
                position = self._trees[stage].position(source, count - first)
                return self._place_of_position(self._starts[stage] + position)
        return None

    # What another shuffle overrides: two maps with their inverses, and where stages may begin.

    def _interleaved_positions(self, step: int, count: int, rows: Ints) -> Ints:
        """Returns each row's position in the interleaving, which lies in the stage of its step."""
        return self.positions(step, count, rows)

    def _place_of_position(self, position: int) -> tuple[int, int]:
        return self.schedule.place(position)

    def _indices_at(self, sources: Ints, epochs: Ints, offsets: Ints) -> Ints:
        """Returns the example at each offset of a source's epoch."""
        if not self.shuffle:
            return offsets
        assert self.shuffle is True
        keys = epoch_keys(self.source_seeds[sources], Purpose.ORDER, epochs)
        return permute_each(offsets, self._sizes[sources], keys)

    def _offset_of(self, source: int, epoch: int, index: int) -> int:
        if not self.shuffle:
            return index
        key = epoch_keys(self.source_seeds[source], Purpose.ORDER, epoch)
        return int(permute(np.array([index]), int(self._sizes[source]), key, inverse=True)[0])

    def next_stage_start(self, step: int) -> int:
        """Returns the first step from this one on at which the weights may change."""
        return step

    @property
    def stage_steps(self) -> list[int]:
        return self.stages.steps

    def state_codec(self, sources: Sequence[Described]) -> StateCodec:
        return MixtureCodec(self, sources)

    def __repr__(self) -> str:
        return (
            f"MixturePlan(weights={self.stages.value!r:.300}, "
            f"global_batch_size={self.schedule.value}, seed={self.seed}, shuffle={self.shuffle})"
        )


class MixtureCodec(StateCodec):
    """A mixture's states record only the past, so later weights and sources may change."""

    order: MixturePlan

    def settings(self, before: int | None = None) -> State:
        """With `before`, leaves out the stages from that step on, and the sources only they use."""
        plan = self.order
        # As text, since they may be too large for the integers of a checkpoint library.
        weights = {
            str(step): {name: str(weight) for name, weight in ratios.items()}
            for step, ratios in plan.stages.changes(before).items()
        }
        return {
            "mixture": VERSION,
            "weights": weights,
            "sources": {name: self._identity_of(name) for name in plan.stages.names(before)},
            "source_order": list(plan.sizes) if plan.is_labelled else None,
            "seed": plan.seed,
            "shuffle": loader_settings(plan)["shuffle"],
            "global_batch_size": plan.schedule.as_json(),
        }

    def _identity_of(self, name: str) -> State:
        return {**copy.deepcopy(self.sources[name].identity), "size": self.order.sizes[name]}

    def state_at(self, step: int) -> State:
        before = max(step, 1)
        return {
            "version": state.VERSION,
            "step": step,
            **self.settings(before),
            "traits": self.fingerprint_of(self.order.stages.names(before)),
        }

    def check(self, saved: State, step: int) -> None:
        state.check_version("mixture's order", saved.get("mixture"), VERSION)
        current = self.settings(before=0)
        state.require(saved, current)
        for field in ("seed", "shuffle"):
            state.refuse_difference(field, saved[field], current[field])
        self.check_schedule(saved, step)
        stages = _stages_in(saved)
        self._check_weights(stages, step)
        for name in stages.names():
            if name in self.sources:
                identity = self._identity_of(name)
                state.refuse_difference(f"sources/{name}", saved["sources"][name], identity)
        self._check_labels(saved["source_order"], current["source_order"])

    def _check_weights(self, saved: Stages, step: int) -> None:
        stages = self.order.stages
        past = saved.changes(before=step)
        if past == stages.changes(before=step):
            return
        start = self.order.next_stage_start(step)
        future = {at: ratios for at, ratios in stages.changes().items() if at > start}
        onward = Stages({**past, start: stages.values[stages.number_at(start)], **future})
        in_round = f"Its round must end as it began, at step {start}. " if start > step else ""
        missing = [name for name in saved.names(step) if name not in self.order.sizes]
        keep = f"keep {missing} among the sources, and " if missing else ""
        raise ArgumentError(
            f"The state was saved at step {step}, and this mixture has other weights before that, "
            f"so its sources would not be where they were. {in_round}To go on with no example "
            f"skipped or repeated, {keep}use weights={onward.value}."
        )

    @staticmethod
    def _check_labels(saved: Sequence[str] | None, current: Sequence[str] | None) -> None:
        if saved is None or current is None:
            return
        for number, (before, now) in enumerate(zip(saved, current, strict=False)):
            if before != now:
                raise ArgumentError(
                    f"When the state was saved, source_key gave {number} for {before!r}, and now "
                    f"it does for {now!r}. Keep the sources in the order {list(saved)}, and put "
                    "new ones last."
                )


def _stages_in(saved: State) -> Stages:
    """Returns the weights in a state, and refuses a state whose mixture is malformed."""
    try:
        weights = {
            step: {name: Fraction(*map(int, str(x).split("/"))) for name, x in ratios.items()}
            for step, ratios in saved["weights"].items()
        }
        stages = Stages(weights)
        if not set(stages.names()) <= saved["sources"].keys():
            raise ValueError("a source that has weight is not described")
        if not isinstance(saved["source_order"], list | None):
            raise ValueError("source_order is no list")
    except (Error, AttributeError, TypeError, ValueError, ZeroDivisionError) as error:
        raise FormatError(
            f"The state's mixture is damaged ({error}). Pass all that get_state returned."
        ) from error
    return stages


class _Subtree(NamedTuple):
    """Sorts by weight, and then by the first name among its sources."""

    weight: int
    name: str
    node: int


class Interleaving:
    """A Huffman tree over the weights, in which each node rounds its lighter child's share.

    A leaf's rounding errors shrink like Fibonacci's numbers towards the root, so that they add up
    to less than 1.7 draws, however small its weight.

    >>> Interleaving({"a": 1, "b": 3}, {"a": 0, "b": 1}).draws(np.arange(6))
    (array([1, 0, 1, 1, 1, 0]), array([0, 0, 1, 2, 3, 1]))
    """

    def __init__(self, weights: Ratios, numbers: Mapping[str, int]) -> None:
        """`numbers` has the number of every source, also of those that have no weight here."""
        # A node is its place in these lists, and a leaf the complement of its source's number.
        light: list[int] = []
        heavy: list[int] = []
        shares: list[int] = []
        heap = sorted(_Subtree(weight, name, ~numbers[name]) for name, weight in weights.items())
        while len(heap) > 1:
            lighter = heapq.heappop(heap)
            heavier = heapq.heappop(heap)
            total = lighter.weight + heavier.weight
            heapq.heappush(heap, _Subtree(total, min(lighter.name, heavier.name), len(shares)))
            light.append(lighter.node)
            heavy.append(heavier.node)
            # The lighter child's share, rounded to the nearest.
            shares.append((2 * _WHOLE * lighter.weight + total) // (2 * total))
        self._root = heap[0].node
        self._source_count = len(numbers)
        self._light = np.array(light, np.int64)
        self._heavy = np.array(heavy, np.int64)
        self._shares = np.array(shares, np.uint64)

    def draws(self, positions: Ints) -> tuple[Ints, Ints]:
        """Returns each position's source, and how often that was drawn before it."""
        nodes = np.full(len(positions), self._root)
        counts = positions.astype(np.uint64)
        # Those that have not reached a leaf yet.
        rows = np.flatnonzero(nodes >= 0)
        while len(rows):
            node = nodes[rows]
            count = counts[rows]
            share = self._shares[node]
            whole, fraction = _product(count, share)
            lighter = whole + (fraction >> _TOP_BIT)
            rounded = fraction + _HALF_WORD
            # One more share carries into the whole part just when the light child draws.
            is_light = rounded + share < rounded
            counts[rows] = np.where(is_light, lighter, count - lighter)
            children = np.where(is_light, self._light[node], self._heavy[node])
            nodes[rows] = children
            rows = rows[children >= 0]
        return ~nodes, counts.astype(np.int64)

    def counts(self, length: int) -> Ints:
        """Returns how many of the first positions each source has."""
        counts = np.zeros(self._source_count, np.int64)
        # Python's integers, since the products pass 64 bits.
        light = self._light.tolist()
        heavy = self._heavy.tolist()
        shares = self._shares.tolist()
        waiting = [(self._root, length)]
        while waiting:
            node, count = waiting.pop()
            if node < 0:
                counts[~node] = count
            else:
                lighter = (count * shares[node] + _HALF) // _WHOLE
                waiting += [(light[node], lighter), (heavy[node], count - lighter)]
        return counts

    def position(self, source: int, count: int) -> int:
        """Inverts `draws`. The source must be drawn more than `count` times in this stage."""
        node = ~source
        while node != self._root:
            parent = int(((self._light == node) | (self._heavy == node)).argmax())
            share = int(self._shares[parent])
            if self._light[parent] == node:
                count = (count * _WHOLE + _HALF - 1) // share
            else:
                count = (count * _WHOLE + _HALF) // (_WHOLE - share)
            node = parent
        return count


def _product(a: UInt64s, b: UInt64s) -> tuple[UInt64s, UInt64s]:
    """Returns the high and the low word of each product."""
    a_high = a >> _WORD
    a_low = a & _LOW_BITS
    b_high = b >> _WORD
    b_low = b & _LOW_BITS
    middle = a_high * b_low + (a_low * b_low >> _WORD)
    carried = a_low * b_high + (middle & _LOW_BITS)
    high = a_high * b_high + (middle >> _WORD) + (carried >> _WORD)
    return high, a * b
