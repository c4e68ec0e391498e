"""Playing every host of a job through the real pipeline."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from absl import logging

from dethost.errors import DataError, Error
from dethost.factory.dataset import create_dataset
from dethost.factory.instruction import host_share, plain_instruction
from dethost.graphs.decoders import WithAbsent
from dethost.loader.loader import Loader
from dethost.planning.order import FILLER
from dethost.planning.shares import Part
from dethost.sources.tfds import TfdsSource
from dethost.util.lazy import jax, tf
from dethost.util.progress import progress
from dethost.util.vectors import Ints, UInt64s
from dethost.verify import fingerprints
from dethost.verify.findings import Finding, Report, listed, named_hosts, unequal_counts
from dethost.verify.job import Job

_BATCH_ROWS = 256
_BATCH_BYTES = 32 << 20
_HINT = "If the data is sound, this is a defect in dethost. Please report it."


def _source(job: Job, decodes: bool) -> TfdsSource:
    return TfdsSource(
        job.catalog,
        plain_instruction(job.parts),
        decoders=WithAbsent(decodes=decodes),
        index_dir=job.index_dir,
    )


def loader_for(job: Job, *, decodes: bool = True, **settings: Any) -> Loader:
    return Loader(
        _source(job, decodes),
        preprocess_fn=fingerprints.preprocess_fn(job.seed),
        **{**job.loader_settings, **settings},
    )


def share_dataset(job: Job, host: int, host_count: int, **settings: Any) -> Any:
    own: dict[str, Any] = {
        "preprocess_fn": fingerprints.preprocess_fn(job.seed),
        "decoders": WithAbsent(),
    }
    assert job.catalog is not None
    return create_dataset(
        job.catalog,
        split=host_share(job.cut(host_count), host),
        batch_dims=[job.batch_size // host_count],
        rng=host_key(job.seed, host),
        shuffle=job.seed is not None,
        num_epochs=job.epochs,
        **{**own, **settings},
    )


def host_key(seed: int | None, host: int) -> Any:
    return (
        None
        if seed is None
        else jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), host)
    )


def stored_fingerprints(job: Job) -> UInt64s:
    """Returns each example's fingerprint by index, from one pass in stored order."""
    rows = int(np.clip(_BATCH_BYTES / max(example_bytes(job), 1), 1, _BATCH_ROWS))
    loader = loader_for(job, global_batch_size=rows, shuffle=False, num_epochs=1, last_batch="pad")
    assert isinstance(loader.source, TfdsSource)
    found = [np.zeros(0, np.uint64)]
    absent: collections.Counter[str] = collections.Counter()
    with progress("Decoding", job.size, " examples") as bar:
        for step, batch in enumerate(loader.iterate(host_id=0, host_count=1)):
            found.append(fingerprints.real_rows(batch))
            bar.update(len(found[-1]))
            if len(indices := step * rows + np.flatnonzero(batch["mask"] & ~batch["is_whole"])):
                absent.update(_absent_features(loader.source, indices))
    for name, count in absent.items():
        logging.warning(
            "The feature %r is None in %d of the examples, which is sound if it is optional.",
            name,
            count,
        )
    return np.concatenate(found)


def _absent_features(source: TfdsSource, indices: Ints) -> Iterator[str]:
    (records,), failures = source.read(indices)
    if failures:
        raise DataError(failures[min(failures)].problem)
    for index, record in zip(indices.tolist(), records, strict=True):
        if problem := source.diagnosis.foreign(record):
            raise DataError(f"At {source.describe(index)}: {problem}")
        yield from source.diagnosis.absent(record)


def example_bytes(job: Job) -> float:
    return _source(job, decodes=False).example_bytes or 0


def play(job: Job, host_count: int) -> Iterator[list[UInt64s]]:
    """Yields, for each host, the fingerprints in the real rows of each of its batches."""
    loader = None if job.policy else loader_for(job)
    with progress(f"Playing {host_count} hosts", job.size * job.epochs, " examples") as bar:
        for host in range(host_count):
            if loader is None:
                batches = share_dataset(job, host, host_count).as_numpy_iterator()
            else:
                batches = loader.iterate(host_id=host, host_count=host_count)
            own = []
            for batch in batches:
                own.append(fingerprints.real_rows(batch))
                bar.update(len(own[-1]))
            yield own


def check_played(job: Job, host_count: int, stored: UInt64s) -> tuple[Report, list[UInt64s]]:
    """Compares what each host yields with what it is meant to. Also returns what they yielded."""
    report = Report(checked=[f"Played {named_hosts(range(host_count))} through the real pipeline."])
    counts, played, wrong = [], [], []
    try:
        for host, (load, batches) in enumerate(
            zip(job.loads(host_count), play(job, host_count), strict=True)
        ):
            counts.append(len(batches))
            played.append(seen := np.concatenate([np.zeros(0, np.uint64), *batches]))
            if job.policy:
                due = collections.Counter(_of_share(job, load.share, stored) * job.epochs)
                fits = collections.Counter(seen.tolist()) <= due and len(seen) == load.examples
            else:
                rows = np.array(load.rows)
                indices = (
                    job.plan.cells(0, load.batches, rows).indices if load.batches else rows[:0]
                )
                fits = np.array_equal(seen, stored[indices[indices != FILLER]])
            if not fits or len(batches) != load.batches:
                wrong.append(host)
    except (Error, tf.errors.OpError) as error:
        message = f"Host {len(counts)} fails: {str(error).strip().splitlines()[0]}"
        report.findings.append(
            Finding("pipeline error", message, "Mend the data and run this again.")
        )
        return report, played
    report.findings += unequal_counts(counts, "Use --remainder pad (remainder_options='pad').")
    if wrong:
        sizes = listed(len(played[host]) for host in wrong)
        message = (
            f"The examples of {named_hosts(wrong)} ({sizes} of them) are not the planned ones."
        )
        report.findings.append(Finding("wrong examples", message, _HINT))
    return report, played


def _of_share(job: Job, share: Sequence[Part], stored: UInt64s) -> list[int]:
    return [word for part in share for word in stored[job.index_of(part) :][: part.size].tolist()]
