"""The order of a mixture: its weights by step, the rows that follow from them, and its states.

The interleaving, which says from which source each position draws, is a stored format.
"""

import copy
import difflib
import heapq
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias, Unpack

import numpy as np
from absl import logging

from dethost.errors import ArgumentError, ArgumentTypeError, Error, FormatError
from dethost.planning import state
from dethost.planning.order import (
    FILLER,
    MAX_POSITIONS,
    Cells,
    Described,
    EpochStart,
    Order,
    OrderSettings,
    StateCodec,
    loader_settings,
    repeats_setting,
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

_REQUIRED_FIELDS = ("weights", "sources", "source_order", "seed", "shuffle", "global_batch_size")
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


def refuse_unknown_names(
    argument: str, given: Collection[Any], names: Collection[str], when: str = ""
) -> None:
    """Refuses an argument by name, such as `weights`, that names something other than a source."""
    for name in given:
        if name not in names:
            near = difflib.get_close_matches(str(name), list(names), n=5, cutoff=0)
            raise ArgumentError(
                f"{argument} names {name!r}{when}, which is not among the sources. Add that "
                f"source, or use one of their names, such as "
                f"{arguments.join_with_or(map(repr, near))}."
            )


def counts_of_epochs(epochs: Any, sizes: Mapping[str, int]) -> dict[str, int]:
    """Returns how many examples each source gives, for `Mixture`'s argument `epochs`.

    >>> counts_of_epochs({"chat": 3, "math": 0.5}, {"chat": 10, "math": 9, "web": 7})
    {'chat': 30, 'math': 4}
    """
    given = epochs if isinstance(epochs, Mapping) else dict.fromkeys(sizes, epochs)
    refuse_unknown_names("epochs", given, sizes)
    counts = {}
    for name, value in given.items():
        exact = arguments.fraction(f"The epochs of {name!r}", value)
        is_float = exact.denominator > 1 and not isinstance(value, Fraction)
        counts[name] = round((float(exact) if is_float else exact) * sizes[name])
        if exact and not counts[name]:
            logging.warning(
                "%s epochs of %r, with %d examples, are none.", value, name, sizes[name]
            )
    if not any(counts.values()):
        raise ArgumentError(f"epochs={epochs!r:.200} gives no example. Raise one of the numbers.")
    arguments.integer("The examples in all epochs", sum(counts.values()), most=MAX_POSITIONS - 1)
    return counts


def _ratios(stage: Mapping[Any, Any], when: str, names: Collection[str] | None) -> Ratios:
    """Reduces one stage's weights. `when` names the stage in an error."""
    if names is not None:
        refuse_unknown_names("weights", stage, names, when)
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

    Args:
        length: For a mixture that ends, the examples that it gives in all. Its one stage then has
            each source's count as its weight, and `Interleaving` gives exactly those counts.

    Attributes:
        num_steps: None, unless the mixture has `epochs`.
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
        length: int | None = None,
        **settings: Unpack[OrderSettings],
    ) -> None:
        self.length = length
        self.allows_end = length is not None
        super().__init__(sizes, **settings)
        # The first position that no step holds.
        self._end = MAX_POSITIONS
        if length is not None:
            self._end_at(length)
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

    def _end_at(self, length: int) -> None:
        if self.num_epochs is not None:
            raise ArgumentError(
                f"num_epochs={self.num_epochs} does not apply to a Mixture, whose epochs= say how "
                "often each source comes. Leave it out, and multiply those."
            )
        whole_steps, left_over = self.schedule.place(length)
        self.allows_filler = self.last_batch != "drop"
        self.num_steps = whole_steps + 1 if left_over and self.allows_filler else whole_steps
        self._end = length if self.allows_filler else length - left_over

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

    def cells(self, step: int, count: int, slots: Ints) -> Cells:
        positions = self._interleaved_positions(step, count, slots)
        sources, counts = self._interleave(step, positions.reshape(count, len(slots)))
        epochs, offsets = np.divmod(counts, self._sizes[sources])
        indices = self._indices_at(sources, epochs, offsets)
        if self.allows_filler:
            indices[positions >= self._end] = FILLER
        return Cells(indices, epochs, sources)

    def _interleave(self, step: int, positions: Ints) -> tuple[Ints, Ints]:
        """Returns each position's source, and how many examples that source has given before.

        `positions` has a row for each step from `step` on.
        """
        count = len(positions)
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
        position = min(self.schedule.position(step), self._end)
        in_stage = self._trees[stage].counts(position - self._starts[stage])
        return list((self._before[stage] + in_stage).tolist())

    def place_of(self, source: int, index: int, epoch: int) -> tuple[int, int] | None:
        count = epoch * int(self._sizes[source]) + self._offset_of(source, epoch, index)
        return self._place_of_draw(source, count)

    def _place_of_draw(self, source: int, count: int) -> tuple[int, int] | None:
        """Returns the step and slot of the example that a source gives after `count` others."""
        before_stages = self._before[:, source].tolist()
        for stage, (first, stop) in enumerate(itertools.pairwise(before_stages)):
            if count < stop:
                position = self._starts[stage] + self._trees[stage].position(source, count - first)
                return self._place_of_position(position) if position < self._end else None
        return None

    def epoch_starts(self, step: int) -> Iterator[EpochStart]:
        """In a mixture without end, these are each source's epochs 1, 2, 4, 8 and so on."""
        if self.length is not None:
            return iter(())
        counts = self.counts_before(step)
        return heapq.merge(*map(self._doubling_epochs, range(len(counts)), counts))

    def _doubling_epochs(self, source: int, drawn: int) -> Iterator[EpochStart]:
        size = int(self._sizes[source])
        epochs_begun = -(-drawn // size)
        epoch = 1 << max(epochs_begun - 1, 0).bit_length()
        while place := self._place_of_draw(source, epoch * size):
            yield EpochStart(place[0], self.names[source], epoch)
            epoch *= 2

    # What another shuffle overrides: two maps with their inverses, and where stages may begin.

    def _interleaved_positions(self, step: int, count: int, slots: Ints) -> Ints:
        """Returns each slot's position in the interleaving, which lies in the stage of its step."""
        return self.positions(step, count, slots)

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
        ending = {"length": str(plan.length), "drops": not plan.allows_filler}
        return {
            "mixture": VERSION,
            "weights": weights,
            "sources": {name: self._identity_of(name) for name in plan.stages.names(before)},
            "source_order": list(plan.sizes) if plan.is_labelled else None,
            "seed": plan.seed,
            "shuffle": loader_settings(plan)["shuffle"],
            "global_batch_size": plan.schedule.as_json(),
            **({} if plan.length is None else ending),
            **repeats_setting(plan),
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
        state.require(saved, _REQUIRED_FIELDS)
        for field in ("seed", "shuffle"):
            state.refuse_difference(field, saved[field], current[field])
        self.check_schedule(saved, step)
        stages = _stages_in(saved)
        if "length" in saved or self.order.length is not None:
            self._check_epochs(saved.get("length"), stages, step)
        self._check_weights(stages, step)
        for name in stages.names():
            if name in self.sources:
                identity = self._identity_of(name)
                state.refuse_difference(f"sources/{name}", saved["sources"][name], identity)
        self._check_labels(saved["source_order"], current["source_order"])

    def _check_epochs(self, saved_length: Any, saved: Stages, step: int) -> None:
        """All epochs may be multiplied alike, unless a step so far has felt either run's end."""
        plan = self.order
        lengths = [_length_in(saved_length), plan.length or MAX_POSITIONS]
        reached = plan.schedule.position(plan.next_stage_start(step))
        has_same_past = lengths[0] == lengths[1] or reached <= min(lengths)
        if has_same_past and saved.changes(before=step) == plan.stages.changes(before=step):
            return
        raise ArgumentError(
            f"The state was saved at step {step} of a mixture with {_describe(saved, lengths[0])}, "
            f"but this one has {_describe(plan.stages, lengths[1])}, under which the steps before "
            "that are others. Give it the same epochs and sources as before."
        )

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


def _length_in(saved: Any) -> int:
    if saved is not None and not (isinstance(saved, str) and saved.isdecimal() and len(saved) < 20):
        raise FormatError(f"The state's length {saved!r:.40} is damaged. Pass it as it was saved.")
    return MAX_POSITIONS if saved is None else int(saved)


def _describe(stages: Stages, length: int) -> str:
    """Describes a mixture by its weights, or if it ends by its counts."""
    if length == MAX_POSITIONS:
        return f"the weights {stages.value!r:.200}"
    ratios = stages.values[0]
    counts = {name: weight * length // sum(ratios.values()) for name, weight in ratios.items()}
    return f"so many examples from each source: {counts!r:.200}"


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
