"""What is kept of a Loader's batches to compare them later, and the steps that are worth it."""

import bisect
import contextlib
from typing import Any, NamedTuple

import numpy as np

from dethost.batching.columns import RowError
from dethost.errors import Error
from dethost.loader.iterator import ledger_of
from dethost.loader.loader import Loader, engine_of
from dethost.loader.rows import readings_of
from dethost.planning.mixing import MixturePlan
from dethost.planning.order import FILLER, Draws
from dethost.sources import scanning
from dethost.verify.batches import features_of
from dethost.verify.contents import copy_of, digest, form_of, row_digests

_MOST_LANDMARKS = 8


class Sighting(NamedTuple):
    """One feature of one global batch. `rows` has a digest for each row, if an axis has them."""

    form: str
    whole: bytes
    rows: list[bytes]


Sightings = dict[str, Sighting]


class Difference(NamedTuple):
    """Where two runs first differ, and in words how."""

    step: int
    feature: str
    row: int | None
    how: str = "differs"


class Stages(NamedTuple):
    """Digests of some rows on their way into a batch."""

    read: bytes
    preprocessed: bytes


def arrays_of(batch: Any) -> dict[str, np.ndarray]:
    features = features_of([copy_of(batch)], lambda _: False)
    return {name: array for name, (array,) in features if array is not None}


def sightings_of(batch: Any, size: int) -> Sightings:
    found = {}
    for name, array in arrays_of(batch).items():
        rows = []
        if size in array.shape:
            rows = row_digests(np.moveaxis(array, array.shape.index(size), 0)).tolist()
        found[name] = Sighting(form_of(array), digest(array), rows)
    return found


def sightings_at(loader: Loader, step: int) -> Sightings:
    return sightings_of(
        loader.batch(step, host_id=0, host_count=1), loader.plan.schedule.size(step)
    )


def difference(step: int, first: Sightings, second: Sightings) -> Difference | None:
    for name in sorted({*first, *second}):
        if name not in first or name not in second:
            return Difference(step, name, None, "is there in only one run")
        one, other = first[name], second[name]
        if one.form != other.form:
            return Difference(step, name, None, f"is first {one.form} and then {other.form}")
        if one.whole != other.whole:
            pairs = enumerate(zip(one.rows, other.rows, strict=True))
            return Difference(step, name, next((row for row, (a, b) in pairs if a != b), None))
    return None


def draws_at(loader: Loader, step: int, row: int | None = None) -> Draws:
    rows = np.arange(loader.plan.schedule.size(step)) if row is None else np.array([row])
    return engine_of(loader).without_excluded(loader.plan.draws(step, 1, rows))


def stages_at(loader: Loader, step: int, row: int | None) -> Stages:
    """Makes a row, or all rows, once more, and stops short of `batch_fn`."""
    engine, draws = engine_of(loader), draws_at(loader, step, row)
    readings, read, leaves = readings_of(draws, len(engine.readers)), [], []
    # A damaged record that the Loader masks has no stages.
    with contextlib.suppress(Error, RowError):
        for source, rows, _ in readings:
            if len(rows):
                read += scanning.examples_at(engine.readers[source], draws.indices[rows])
    with contextlib.suppress(Error, RowError):
        leaves = engine.row_maker.make(draws, readings, 0, len(draws.indices)).leaves
    return Stages(digest(copy_of(tuple(read))), digest(copy_of(tuple(leaves))))


def example_at(loader: Loader, step: int, row: int) -> str:
    (source,), (index,), _ = draws_at(loader, step, row)
    return "filler" if index == FILLER else engine_of(loader).readers[source].describe(int(index))


def settings_of(loader: Loader) -> dict[str, Any]:
    engine = engine_of(loader)
    excluded = engine.exclusion and engine.exclusion.digests()
    return {**ledger_of(engine).settings(), "exclude": excluded or None}


def traits_of(loader: Loader) -> dict[str, Any]:
    return ledger_of(engine_of(loader)).traits()


def chosen_steps(loader: Loader, count: int) -> list[int]:
    """Returns the first steps, and later ones at which something comes for the first time."""
    plan = loader.plan
    later = [plan.schedule.steps[1:]]
    if isinstance(plan, MixturePlan):
        later += [plan.stages.steps[1:], _first_draws(plan, count)]
    else:
        places = map(plan.locate, engine_of(loader).readers[0].seams[:_MOST_LANDMARKS])
        later += [[place[0] for place in places if place], [(plan.num_steps or 1) - 1]]
    steps = {*range(count), *(step for own in later for step in own[:_MOST_LANDMARKS])}
    return sorted(step for step in steps if has_step(loader, step))


def _first_draws(plan: MixturePlan, after: int) -> list[int]:
    unseen = [name for name in plan.names if not plan.drawn(after)[name]]
    steps = []
    for name in unseen[:_MOST_LANDMARKS]:
        # Any of its examples bounds the search.
        if place := plan.locate(0, source=name):
            ends = range(1, place[0] + 1)
            steps.append(bisect.bisect(ends, 0, key=lambda end: plan.drawn(end)[name]))
    return steps


def has_step(loader: Loader, step: int) -> bool:
    with contextlib.suppress(Error):
        return bool(loader.plan.checked_step(step) == step)
    return False
