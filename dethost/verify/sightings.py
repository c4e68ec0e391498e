"""What is kept of a Loader's batches to compare them later, and the steps that are worth it."""

import contextlib
from typing import Any, NamedTuple

import numpy as np

from dethost.batching.columns import RowError
from dethost.errors import Error
from dethost.loader.collate import readings_of
from dethost.loader.loader import Loader, engine_of
from dethost.planning.mixture import MixturePlan
from dethost.planning.order import FILLER, Draws
from dethost.sources import scanning
from dethost.verify.batches import features_of
from dethost.verify.contents import copy_of, digest, form_of, row_digests

_MOST_CHANGES, _MOST_PARTS = 8, 32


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
    return {
        **engine.order.state_codec(engine.readers).settings(),
        "exclude": engine.exclusion and engine.exclusion.describe(),
    }


def traits_of(loader: Loader) -> dict[str, Any]:
    engine = engine_of(loader)
    return engine.order.state_codec(engine.readers).traits()


def chosen_steps(loader: Loader, count: int) -> tuple[list[int], list[str]]:
    """Returns the first steps and some later ones, and the examples whose parts these miss."""
    plan = loader.plan
    changes = [plan.schedule.steps, plan.stages.steps if isinstance(plan, MixturePlan) else []]
    later = [step for own in changes for step in own[1 : 1 + _MOST_CHANGES]]
    last = (plan.num_steps or 1) - 1
    steps = {step for step in (*range(count), *later, last) if has_step(loader, step)}
    met = {n for step in steps for n in sources_at(loader, step)}
    added, missed = 0, []
    for source, reader in enumerate(engine_of(loader).readers):
        landmarks = reader.landmarks()
        for index in landmarks if len(landmarks) > 1 or source not in met else []:
            step = _step_near(loader, source, index) if added < _MOST_PARTS else None
            if step is None:
                missed.append(reader.describe(index))
            elif step not in steps:
                steps.add(step)
                added += 1
    return sorted(steps), missed


def sources_at(loader: Loader, step: int) -> list[int]:
    draws = draws_at(loader, step)
    return list(draws.sources[draws.indices != FILLER].tolist())


def _step_near(loader: Loader, source: int, index: int) -> int | None:
    """Returns the step of this example, or of the next that is not excluded."""
    engine, plan = engine_of(loader), loader.plan
    excluded = engine.exclusion.indices(source) if engine.exclusion else np.zeros(0, np.int64)
    later = np.arange(index, min(index + len(excluded) + 1, len(engine.readers[source])))
    named = {"source": plan.names[source]} if isinstance(plan, MixturePlan) else {}
    for own in np.setdiff1d(later, excluded)[:1].tolist():
        if place := plan.locate(own, **named):
            return int(place[0])
    return None


def has_step(loader: Loader, step: int) -> bool:
    with contextlib.suppress(Error):
        return bool(loader.plan.checked_step(step) == step)
    return False
