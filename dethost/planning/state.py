"""An iterator's state: a step, and what the order up to it depends on."""

import copy
import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, TypeAlias

from dethost.errors import ArgumentError, FormatError
from dethost.planning.block_shuffle import BlockShuffle
from dethost.planning.exclusion import Exclusion
from dethost.planning.order import Order
from dethost.planning.plan import Plan
from dethost.planning.schedule import Schedule
from dethost.util import arguments

State: TypeAlias = dict[str, Any]

VERSION = 1
# The format keeps an identity of these fields at its top, and any other whole under the first.
_IDENTITY = ("dataset", "split", "selection")
_MUST_EQUAL = (*_IDENTITY, "size", "seed", "shuffle", "last_batch")
_ABSENT = "absent"
_DEEPEST = 32
OTHER_ORDER = "Make the loader as it was, or begin a new order with iterate(start_step=...)."


class Described(Protocol):
    @property
    def identity(self) -> dict[str, Any]: ...

    @property
    def traits(self) -> dict[str, Any]: ...


class Ledger(Protocol):
    """Writes and checks the states of one order."""

    def settings(self) -> State:
        """Returns all that the order depends on, for hosts to agree on."""

    def traits(self) -> dict[str, Any]: ...

    def state_at(self, step: int) -> State: ...

    def restored_step(self, given: Any) -> int:
        """Returns a state's step, if the order goes on from there with nothing lost or repeated."""


def settings_of(plan: Plan, identity: Mapping[str, Any]) -> State:
    """Returns all that the order depends on, as JSON values."""
    shuffle = plan.shuffle
    if not identity.keys() <= set(_IDENTITY):
        identity = {_IDENTITY[0]: identity}
    return {
        **dict.fromkeys(_IDENTITY),
        **copy.deepcopy(identity),
        "size": plan.size,
        "seed": plan.seed,
        "shuffle": dataclasses.asdict(shuffle) if isinstance(shuffle, BlockShuffle) else shuffle,
        "last_batch": plan.last_batch,
        "global_batch_size": sizes_of(plan.schedule),
        "num_epochs": plan.num_epochs,
    }


def sizes_of(schedule: Schedule) -> int | dict[str, int]:
    sizes = schedule.value
    return sizes if isinstance(sizes, int) else {str(step): size for step, size in sizes.items()}


class PlainLedger:
    def __init__(self, plan: Plan, source: Described) -> None:
        self._plan, self._source = plan, source

    def settings(self) -> State:
        return settings_of(self._plan, self._source.identity)

    def traits(self) -> dict[str, Any]:
        return {**self._source.traits}

    def state_at(self, step: int) -> State:
        return {"version": VERSION, "step": step, **self.settings(), "traits": self.traits()}

    def restored_step(self, given: Any) -> int:
        plan, current = self._plan, self.settings()
        if "mixture" in parse(given, []):
            raise ArgumentError(
                f"The state is of a Mixture, and this loader has a single source. {OTHER_ORDER}"
            )
        saved = parse(given, ["step", *current])
        step = arguments.integer("The state's step", saved["step"])
        schedule = Schedule(saved["global_batch_size"])
        if not plan.allows_schedule:
            # First, since a BlockShuffle's defaults follow from the batch size.
            check_schedule(schedule, plan, step)
        for field in _MUST_EQUAL:
            refuse_difference(field, saved[field], current[field])
        check_schedule(schedule, plan, step)
        _check_epochs(saved["num_epochs"], plan, step)
        return plan.checked_step(step, "The state's step", may_be_end=True)


def changed_traits(state: Any, traits: Mapping[str, Any]) -> list[str]:
    """Describes the traits that both the state and the source have, and that differ."""
    saved = parse(state, []).get("traits")
    shared = [name for name in traits if isinstance(saved, Mapping) and name in saved]
    before = saved or {}
    return [
        f"{name} ({before[name]!r:.80}, now {traits[name]!r})"
        for name in shared
        if before[name] != traits[name]
    ]


def returned_examples(state: Any, exclusion: Exclusion | None) -> list[str]:
    """Describes the examples that the state's run has excluded, and this one does not."""
    try:
        return (exclusion or Exclusion({}, [])).returned(parse(state, []).get("excluded"))
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
        return ["its list of them is damaged"]


def check_version(kind: str, version: Any, known: int) -> None:
    if type(version) is not int or version != known:
        raise FormatError(
            f"The {kind} has the format version {version!r:.40}, and this dethost reads version "
            f"{known}. If a newer dethost wrote it, upgrade dethost."
        )


def refuse_difference(field: str, saved: Any, current: Any) -> None:
    for name, before, now in differences(field, saved, current):
        raise ArgumentError(
            f"The state was saved with {name}={before:.200}, but this loader has "
            f"{name}={now:.200}, so its batches are others. {OTHER_ORDER}"
        )


def differences(name: str, saved: Any, current: Any) -> Iterator[tuple[str, str, str]]:
    """Yields the innermost places at which two JSON values differ, with both values in words."""
    if saved == current:
        return
    if isinstance(saved, list) and isinstance(current, list):
        saved, current = dict(enumerate(saved)), dict(enumerate(current))
    if not (isinstance(saved, dict) and isinstance(current, dict)):
        yield name, repr(saved), repr(current)
        return
    for key in {**saved, **current}:
        if key in saved and key in current:
            yield from differences(f"{name}/{key}", saved[key], current[key])
        else:
            before, now = (repr(x[key]) if key in x else _ABSENT for x in (saved, current))
            yield f"{name}/{key}", before, now


def parse(state: Any, fields: list[str]) -> Mapping[str, Any]:
    if isinstance(state, str | bytes):
        try:
            state = json.loads(state.lstrip("\ufeff") if isinstance(state, str) else state)
        except (ValueError, RecursionError) as error:
            raise FormatError(f"The state is not valid JSON: {error}") from error
    if not isinstance(state, Mapping) or "version" not in state:
        raise FormatError(f"The state must be what get_state returned, not {state!r:.80}.")
    plain = {field: _plain(value) for field, value in state.items()}
    check_version("state", plain["version"], VERSION)
    if missing := [field for field in fields if field not in plain]:
        raise FormatError(f"The state lacks {missing}. Pass all that get_state returned.")
    return plain


def _plain(value: Any, depth: int = 0) -> Any:
    """Undoes a checkpoint library's conversion of numbers to arrays, and of lists to tuples."""
    if isinstance(value, Mapping) and depth < _DEEPEST:
        return {key: _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple) and depth < _DEEPEST:
        return [_plain(item, depth + 1) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def check_schedule(saved: Schedule, plan: Order, step: int) -> None:
    past = saved.changes(before=step)
    if past == plan.schedule.changes(before=step):
        return
    hint = f"Use global_batch_size={saved.value}: under these settings it cannot change."
    if plan.allows_schedule:
        future = {at: size for at, size in plan.schedule.changes().items() if at > step}
        onward = Schedule({**past, step: plan.schedule.size(step), **future})
        hint = (
            f"To go on with no example skipped or repeated, use global_batch_size={onward.value}."
        )
    raise ArgumentError(
        f"The state was saved at step {step} with global_batch_size={saved.value}, but this loader "
        f"has global_batch_size={plan.schedule.value}. {hint}"
    )


def _check_epochs(saved: Any, plan: Plan, step: int) -> None:
    epochs = arguments.optional_integer("The state's num_epochs", saved, least=1)
    position = plan.schedule.position(step)
    # Under "carry", a run's last batch has filler where a longer run has the next epoch.
    filled = plan.last_batch == "carry" and any(
        count is not None and count * plan.size < position for count in (epochs, plan.num_epochs)
    )
    ended = plan.num_steps is not None and step > plan.num_steps
    if epochs != plan.num_epochs and (filled or ended):
        raise ArgumentError(
            f"The state was saved at step {step} with num_epochs={epochs}, but this loader has "
            f"num_epochs={plan.num_epochs}, under which the steps before {step} are not the same. "
            f"Use num_epochs={epochs}, or a state from before the shorter run's last batch."
        )
