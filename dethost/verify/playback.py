"""Playing every host of a job through the real pipeline, with a fingerprint for each example."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from absl import logging

from dethost.errors import Error
from dethost.factory.dataset import create_dataset
from dethost.graphs.decoders import Maybe, WithAbsent, map_maybes
from dethost.graphs.runtime import without_autograph
from dethost.loader.loader import Loader, engine_of
from dethost.planning.order import FILLER
from dethost.sources.tfds import TfdsReader, TfdsSource
from dethost.util import trees
from dethost.util.arguments import format_list
from dethost.util.lazy import jax, tf
from dethost.util.progress import progress
from dethost.util.vectors import UInt64s
from dethost.verify.findings import (
    Finding,
    Report,
    check_batch_counts,
    format_hosts,
    pipeline_error,
)
from dethost.verify.job import HostLoad, Job
from dethost.verify.plan_checks import PAD_HINT

# Bounds on a batch of the pass in stored order.
_MAX_BATCH_ROWS = 256
_MAX_BATCH_BYTES = 32 << 20


def check_played(job: Job, host_count: int, stored: UInt64s) -> tuple[Report, list[UInt64s]]:
    """Compares what each host yields with what it is meant to.

    Args:
        job: The job to play.
        host_count: The number of hosts.
        stored: The result of `stored_fingerprints`.

    Returns:
        The report, and for each host the fingerprints that it yielded.
    """
    hosts = format_hosts(range(host_count))
    report = Report(checked=[f"Played {hosts} through the real pipeline."])
    batch_counts = []
    played = []
    wrong_hosts = []
    try:
        loads = job.loads(host_count)
        for host, batches in enumerate(play(job, host_count)):
            fingerprints = _concatenate(batches)
            batch_counts.append(len(batches))
            played.append(fingerprints)
            load = loads[host]
            if len(batches) != load.batches or not _is_planned(job, load, fingerprints, stored):
                wrong_hosts.append(host)
    except (Error, tf.errors.OpError) as error:
        message = f"Host {len(played)} fails: {str(error).strip().splitlines()[0]}"
        report.findings.append(pipeline_error(message, "Mend the data and run this again."))
        return report, played
    report.findings += check_batch_counts(batch_counts, PAD_HINT)
    if wrong_hosts:
        sizes = format_list(len(played[host]) for host in wrong_hosts)
        message = (
            f"The examples of {format_hosts(wrong_hosts)} ({sizes} of them) are not the planned "
            "ones."
        )
        hint = "If the data is sound, this is a defect in dethost. Please report it."
        report.findings.append(Finding("wrong examples", message, hint))
    return report, played


def _is_planned(job: Job, load: HostLoad, played: UInt64s, stored: UInt64s) -> bool:
    if job.policy:  # TensorFlow shuffles a share, so only the set of its examples is planned.
        share = []
        for part in load.share:
            start = job.index_of(part)
            share += stored[start : start + part.size].tolist()
        available = collections.Counter(share * job.epochs)
        return len(played) == load.examples and collections.Counter(played.tolist()) <= available
    if not load.batches:
        return len(played) == 0
    indices = job.plan.cells(0, load.batches, np.array(load.rows)).indices
    return np.array_equal(played, stored[indices[indices != FILLER]])


def play(job: Job, host_count: int) -> Iterator[list[UInt64s]]:
    """Yields, for each host, the fingerprints in the real rows of each of its batches."""
    loader = None if job.policy else loader_for(job)
    with progress(f"Playing {host_count} hosts", job.size * job.epochs, " examples") as bar:
        for host in range(host_count):
            if loader is None:
                batches = share_dataset(job, host, host_count).as_numpy_iterator()
            else:
                batches = loader.iterate(host_id=host, host_count=host_count)
            played = []
            for batch in batches:
                played.append(_real_fingerprints(batch))
                bar.update(len(played[-1]))
            yield played


def stored_fingerprints(job: Job) -> UInt64s:
    """Returns each example's fingerprint by index, from one pass in stored order."""
    rows = int(np.clip(_MAX_BATCH_BYTES / max(example_bytes(job), 1), 1, _MAX_BATCH_ROWS))
    loader = loader_for(job, global_batch_size=rows, shuffle=False, num_epochs=1, last_batch="pad")
    (reader,) = engine_of(loader).readers
    assert isinstance(reader, TfdsReader)
    fingerprints = []
    absent: collections.Counter[str] = collections.Counter()
    with progress("Decoding", job.size, " examples") as bar:
        for step, batch in enumerate(loader.iterate(host_id=0, host_count=1)):
            fingerprints.append(_real_fingerprints(batch))
            bar.update(len(fingerprints[-1]))
            incomplete_rows = np.flatnonzero(batch["mask"] & ~batch["is_complete"])
            if len(incomplete_rows):
                absent.update(reader.absent_features(step * rows + incomplete_rows))
    for name, count in absent.items():
        logging.warning(
            "The feature %r is None in %d of the examples, which is fine if it is optional.",
            name,
            count,
        )
    return _concatenate(fingerprints)


def _concatenate(fingerprints: Sequence[UInt64s]) -> UInt64s:
    return np.concatenate([np.zeros(0, np.uint64), *fingerprints])


# The job's pipelines.


def loader_for(job: Job, *, decodes: bool = True, **overrides: Any) -> Loader:
    """Returns the job's Loader, whose batches hold a `"fingerprint"` in place of each example."""
    settings = {**job.loader_settings, **overrides}
    return Loader(_source(job, decodes), preprocess_fn=_preprocess_fn(job.seed), **settings)


def share_dataset(job: Job, host: int, host_count: int, **overrides: Any) -> Any:
    """Returns the `tf.data.Dataset` of a host's share, with the features of `loader_for`."""
    from dethost.factory.instruction import host_share  # It imports TFDS.

    assert job.catalog is not None
    settings = {"preprocess_fn": _preprocess_fn(job.seed), "decoders": WithAbsent(), **overrides}
    return create_dataset(
        job.catalog,
        split=host_share(job.cut(host_count), host),
        batch_dims=[job.batch_size // host_count],
        rng=host_key(job.seed, host),
        shuffle=job.seed is not None,
        num_epochs=job.epochs,
        **settings,
    )


def host_key(seed: int | None, host: int) -> Any:
    """Returns the `rng` that a host passes to `create_dataset`."""
    if seed is None:
        return None
    return jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), host)


def example_bytes(job: Job) -> float:
    """Returns the average size of a stored example, or 0 if that is unknown."""
    return _source(job, decodes=False).example_bytes or 0


def _source(job: Job, decodes: bool) -> TfdsSource:
    from dethost.factory.instruction import plain_instruction  # It imports TFDS.

    return TfdsSource(
        job.catalog,
        plain_instruction(job.parts),
        decoders=WithAbsent(decodes=decodes),
        index_dir=job.index_dir,
    )


def _preprocess_fn(seed: int | None) -> Any:
    def summarize(example: Any) -> dict[str, Any]:
        _, is_present = _unwrap_optional(example)
        is_complete = tf.reduce_all([True, *is_present])
        return {"fingerprint": fingerprint(example), "is_complete": is_complete}

    if seed is None:
        return without_autograph(summarize)
    # With a seed, only a required parameter keeps the key out of the example.
    return without_autograph(lambda example, rng: summarize(example))


def _real_fingerprints(batch: Any) -> UInt64s:
    fingerprints: UInt64s = np.ascontiguousarray(batch["fingerprint"]).view("<u8")[:, 0]
    return fingerprints[batch["mask"]] if "mask" in batch else fingerprints


# Fingerprints. Lock files hold digests of them, so they must not change.


def fingerprint(example: Any) -> Any:
    """Returns a tensor of 8 bytes that stand for all of a decoded example."""
    example, is_present = _unwrap_optional(example)
    hashes = []
    for _, leaf in sorted(trees.flatten(example), key=lambda pair: pair[0]):
        if isinstance(leaf, tf.data.Dataset):
            leaf = leaf.reduce(tf.zeros([8], tf.uint8), without_autograph(_chain_fingerprint))
        for tensor in tf.nest.flatten(leaf, expand_composites=True):
            hashes += [_hash(tensor), _hash(tf.shape(tensor, tf.int64))]
    of_values = _hash(tf.concat(hashes, 0))
    if not is_present:
        return of_values
    with_presence = _hash(tf.concat([of_values, _hash(tf.stack(is_present))], 0))
    return tf.where(tf.reduce_all(is_present), of_values, with_presence)


def _chain_fingerprint(previous: Any, element: Any) -> Any:
    return _hash(tf.concat([previous, fingerprint(element)], 0))


def _unwrap_optional(example: Any) -> tuple[Any, list[Any]]:
    """Returns the example with stand-ins for absent features, and which optional ones it has."""
    is_present = []

    def unwrap(maybe: Maybe) -> Any:
        is_present.append(maybe.is_present)
        return maybe.value

    return map_maybes(unwrap, example), is_present


def _hash(tensor: Any) -> Any:
    flat = tf.reshape(tensor, [-1])
    if flat.dtype == tf.string and not flat.shape[0]:
        # Of no strings at all, `tf.fingerprint` returns whatever its memory held.
        flat = tf.pad(flat, [[0, tf.maximum(1 - tf.size(flat), 0)]], constant_values="")
    return tf.reshape(tf.fingerprint(flat[tf.newaxis]), [8])
