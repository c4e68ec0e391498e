"""A mixture's weights by step, as exact ratios."""

import bisect
import contextlib
import difflib
import math
from collections.abc import Collection, Mapping
from fractions import Fraction
from typing import Any, TypeAlias

from dethost.errors import ArgumentError, ArgumentTypeError
from dethost.planning.schedule import step_number
from dethost.util import arguments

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
