"""Playing every host of a job through the real pipeline."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dethost import trees
from dethost.arrays import Words
from dethost.errors import Error
from dethost.factory.dataset import create_dataset
from dethost.factory.instruction import host_share, plain_instruction
from dethost.lazy import jax, tf
from dethost.loader.loader import Loader
from dethost.planning.plan import FILLER
from dethost.planning.shares import Part
from dethost.progress import progress
from dethost.sources.tfds import TfdsSource
from dethost.transform.runtime import as_written
from dethost.verify.findings import Finding, Report, listed, named_hosts, unequal_counts
from dethost.verify.job import Job

_CURE = "If the data is sound, this is a defect in dethost. Please report it."


def fingerprint(example: Any) -> Any:
    """Returns 8 bytes that stand for all of a decoded example."""
    parts = []
    for _, leaf in sorted(trees.flatten(example), key=lambda pair: pair[0]):
        if isinstance(leaf, tf.data.Dataset):
            chain = as_written(lambda before, one: _hash(tf.concat([before, fingerprint(one)], 0)))
            leaf = leaf.reduce(tf.zeros([8], tf.uint8), chain)
        for tensor in tf.nest.flatten(leaf, expand_composites=True):
            parts += [_hash(tensor), _hash(tf.shape(tensor, tf.int64))]
    return _hash(tf.concat(parts, 0))


def _hash(tensor: Any) -> Any:
    return tf.reshape(tf.fingerprint(tf.reshape(tensor, [1, -1])), [8])


def _preprocess() -> Any:
    return as_written(lambda example, rng=None: {"fingerprint": fingerprint(example)})


def real_rows(batch: Any) -> Words:
    words: Words = np.ascontiguousarray(batch["fingerprint"]).view("<u8")[:, 0]
    return words[batch["mask"]] if "mask" in batch else words


def loader_for(job: Job, **settings: Any) -> Loader:
    source = TfdsSource(job.catalog, plain_instruction(job.parts), index_dir=job.index_dir)
    plan = job.plan
    own: dict[str, Any] = {
        "global_batch_size": job.batch_size,
        "seed": plan.seed,
        "shuffle": plan.shuffle,
        "num_epochs": plan.num_epochs,
        "last_batch": plan.last_batch,
    }
    return Loader(source, preprocess_fn=_preprocess(), **{**own, **settings})


def share_dataset(job: Job, host: int, host_count: int) -> Any:
    assert job.catalog is not None
    return create_dataset(
        job.catalog,
        split=host_share(job.cut(host_count), host),
        batch_dims=[job.batch_size // host_count],
        rng=host_key(job.seed, host),
        shuffle=job.seed is not None,
        num_epochs=job.epochs,
        preprocess_fn=_preprocess(),
    )


def host_key(seed: int | None, host: int) -> Any:
    return (
        None
        if seed is None
        else jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), host)
    )


def stored_fingerprints(job: Job) -> Words:
    """Returns each example's fingerprint by index, from one pass in stored order."""
    loader = loader_for(job, global_batch_size=256, shuffle=False, num_epochs=1, last_batch="pad")
    found = [np.zeros(0, np.uint64)]
    with progress("Decoding", job.size, " examples") as bar:
        for batch in loader.iterate(host_id=0, host_count=1):
            found.append(real_rows(batch))
            bar.update(len(found[-1]))
    return np.concatenate(found)


def play(job: Job, host_count: int) -> Iterator[list[Words]]:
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
                own.append(real_rows(batch))
                bar.update(len(own[-1]))
            yield own


def check_played(job: Job, host_count: int, stored: Words) -> tuple[Report, list[Words]]:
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
        report.findings.append(Finding("wrong examples", message, _CURE))
    return report, played


def _of_share(job: Job, share: Sequence[Part], stored: Words) -> list[int]:
    return [word for part in share for word in stored[job.index_of(part) :][: part.size].tolist()]
