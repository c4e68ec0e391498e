"""The state of an iterator over a mixture: a step, and the past up to it."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from dethost.errors import ArgumentError, Error, FormatError
from dethost.planning import mixing, state
from dethost.planning.mixing import MixturePlan
from dethost.planning.schedule import Schedule
from dethost.planning.state import State
from dethost.planning.weights import Stages
from dethost.util import arguments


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
            "mixture": mixing.VERSION,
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
        state.check_version("mixture's order", state.parse(given, [])["mixture"], mixing.VERSION)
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
