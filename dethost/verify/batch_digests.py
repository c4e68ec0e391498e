"""Digests of a Loader's batches, to compare them between runs, and the steps worth comparing."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dethost.errors import Error
from dethost.loader.loader import Loader, engine_of
from dethost.loader.reading import readings_of
from dethost.planning.exclusion import first_outside
from dethost.planning.order import FILLER, Draws, Order
from dethost.sources import scanning
from dethost.verify.snapshots import digest, features_of, row_digests, snapshot_of, spec_of

# Bounds on the later steps that `choose_steps` adds.
_MAX_CHANGE_STEPS = 8
_MAX_PART_STEPS = 32


class FeatureDigest(NamedTuple):
    """One feature of one global batch.

    Attributes:
        spec: Its dtype and shape.
        digest: The digest of the whole array.
        row_digests: One for each row, or none if no axis has the batch size.
    """

    spec: str
    digest: bytes
    row_digests: list[bytes]


# A global batch, by the names of its features.
BatchDigest: TypeAlias = dict[str, FeatureDigest]


class Difference(NamedTuple):
    """Where two runs first differ. `how` completes the sentence "The feature ..."."""

    step: int
    feature: str
    row: int | None
    how: str = "differs"


class StageDigests(NamedTuple):
    """Digests of some rows on their way into a batch: from the source, and after preprocessing."""

    read: bytes
    preprocessed: bytes


class Replay(NamedTuple):
    """What another loader gave.

    Attributes:
        description: The result of `describe_loader`.
        deviation: Where it first left the expected batches, with its stages there, if it did.
    """

    description: dict[str, Any]
    deviation: tuple[Difference, StageDigests] | None


def arrays_of(batch: Any) -> dict[str, np.ndarray]:
    """Returns a copy of each feature of a Loader's batch, in which no list holds rows."""
    features = features_of([snapshot_of(batch)], holds_rows=lambda _: False)
    return {name: array for name, (array,) in features if array is not None}


def digest_batch(batch: Any, batch_size: int) -> BatchDigest:
    features = {}
    for name, array in arrays_of(batch).items():
        rows = []
        if batch_size in array.shape:
            rows_first = np.moveaxis(array, array.shape.index(batch_size), 0)
            rows = row_digests(rows_first).tolist()
        features[name] = FeatureDigest(spec_of(array), digest(array), rows)
    return features


def digest_step(loader: Loader, step: int) -> BatchDigest:
    """Makes a step's global batch on one host, and digests it."""
    batch = loader.batch(step, host_id=0, host_count=1)
    return digest_batch(batch, loader.plan.batch_size(step))


def digest_stages(loader: Loader, step: int, row: int | None) -> StageDigests:
    """Makes a row, or with None all rows, once more, and stops short of `batch_fn`."""
    engine = engine_of(loader)
    draws = draws_at(loader, step, row)
    readings = readings_of(draws)
    examples = []
    leaves = []
    # A damaged record that the Loader masks has no stages.
    with contextlib.suppress(Error):
        for source, rows, _ in readings:
            examples += scanning.examples_at(engine.readers[source], draws.indices[rows])
    with contextlib.suppress(Error):
        made = engine.collator.collate(draws, readings, 0, len(draws.indices))
        leaves = [] if made.failure else made.leaves
    return StageDigests(digest(snapshot_of(tuple(examples))), digest(snapshot_of(tuple(leaves))))


def first_difference(step: int, first: BatchDigest, second: BatchDigest) -> Difference | None:
    """Compares two digests of one step."""
    for name in sorted({*first, *second}):
        if name not in first or name not in second:
            return Difference(step, name, None, "is there in only one run")
        one = first[name]
        other = second[name]
        if one.spec != other.spec:
            return Difference(step, name, None, f"is first {one.spec} and then {other.spec}")
        if one.digest != other.digest:
            pairs = enumerate(zip(one.row_digests, other.row_digests, strict=True))
            rows = [row for row, (a, b) in pairs if a != b]
            return Difference(step, name, min(rows, default=None))
    return None


def replay(loader: Loader, expected: Mapping[int, BatchDigest]) -> Replay:
    """Makes the steps of `expected` in the order given, up to the first that differs."""
    for step, batch in expected.items():
        if not has_step(loader, step):
            continue
        if difference := first_difference(step, batch, digest_step(loader, step)):
            stages = digest_stages(loader, step, difference.row)
            return Replay(describe_loader(loader), (difference, stages))
    return Replay(describe_loader(loader), None)


def settings_of(loader: Loader) -> dict[str, Any]:
    """Returns all that decides which examples come, as a lock holds it."""
    engine = engine_of(loader)
    settings = engine.order.state_codec(engine.readers).settings()
    return {**settings, "exclude": engine.exclusion and engine.exclusion.describe()}


def describe_loader(loader: Loader) -> dict[str, Any]:
    """Returns the settings, and the sources' fingerprints, which sample their content."""
    engine = engine_of(loader)
    fingerprint = engine.order.state_codec(engine.readers).fingerprint()
    return {**settings_of(loader), **fingerprint}


def describe_row(loader: Loader, step: int, row: int) -> str:
    """Names the example that stands in a row."""
    draws = draws_at(loader, step, row)
    index = int(draws.indices[0])
    if index == FILLER:
        return "filler"
    return engine_of(loader).members[int(draws.sources[0])].describe(index)


def draws_at(loader: Loader, step: int, row: int | None = None) -> Draws:
    """Returns what stands in a row, or with None in all rows. An excluded example is filler."""
    size = loader.plan.batch_size(step)
    rows = np.arange(size) if row is None else np.array([row])
    return engine_of(loader).draws(step, 1, {size: rows})


def sources_at(loader: Loader, step: int) -> set[int]:
    """Returns the numbers of the sources that give this step an example."""
    draws = draws_at(loader, step)
    return set(draws.sources[draws.indices != FILLER].tolist())


def has_step(loader: Loader, step: int) -> bool:
    try:
        loader.plan.checked_step(step)
    except Error:
        return False
    return True


def choose_steps(loader: Loader, first_count: int) -> tuple[list[int], list[str]]:
    """Chooses steps that between them pass through all of a pipeline.

    They are the first steps and the last, those at which the size or the weights change, and
    one for each source, and for each part of a concatenation, that the others may not reach.

    Returns:
        The steps, and the name of an example from each part that they may still miss.
    """
    order: Order = loader.plan
    last = (order.num_steps or 1) - 1
    stage_changes = order.stage_steps[1 : 1 + _MAX_CHANGE_STEPS]
    candidates = [*range(first_count), last, *stage_changes, *_size_changes(order)]
    steps = {step for step in candidates if has_step(loader, step)}
    reached = {source for step in steps for source in sources_at(loader, step)}
    max_steps = len(steps) + _MAX_PART_STEPS
    missed = []
    for source, member in enumerate(engine_of(loader).members):
        part_samples = member.reader.provenance.part_samples()
        if source in reached and len(part_samples) <= 1:
            continue
        for index in part_samples:
            step = _step_near(loader, source, index) if len(steps) < max_steps else None
            if step is None:
                missed.append(member.describe(index))
            else:
                steps.add(step)
    return sorted(steps), missed


def _size_changes(order: Order) -> list[int]:
    """Returns the first few steps at which the schedule has another batch size."""
    steps: list[int] = []
    step = order.next_size_change(0)
    while step is not None and len(steps) < _MAX_CHANGE_STEPS:
        steps.append(step)
        step = order.next_size_change(step)
    return steps


def _step_near(loader: Loader, source: int, index: int) -> int | None:
    """Returns the first step of this example, or of the next that is not excluded."""
    engine = engine_of(loader)
    excluded = engine.exclusion.indices(source) if engine.exclusion else np.zeros(0, np.int64)
    included = int(first_outside(excluded, index, 1)[0])
    if included >= len(engine.readers[source]):
        return None
    place = engine.order.locate(included, source=engine.order.names[source])
    return None if place is None else int(place[0])
