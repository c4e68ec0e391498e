"""Play several hosts on a real dataset, with no download."""

import argparse
import dataclasses
import functools
import hashlib
import itertools
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from dethost.cli import output
from dethost.cli.demo_mixture import mixed_loader
from dethost.cli.flags import default_split
from dethost.errors import ArgumentError
from dethost.formats import tfds_splits
from dethost.formats.tfds import Catalog
from dethost.graphs.runtime import as_written
from dethost.loader.loader import Loader
from dethost.loader.options import LoaderOptions
from dethost.planning.shares import RemainderOptions, describe
from dethost.testing.datasets import write_dataset
from dethost.util.lazy import tfds
from dethost.verify.job import Job

_HOSTS, _BATCH_SIZE, _STEPS = 4, 40, 30
# Of large examples, a run takes smaller batches and fewer steps, to read about this much.
_RUN_BYTES = 128 << 20
_FEWEST_STEPS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "dataset", metavar="DATASET_DIR", nargs="?", help="a prepared dataset (default: a new one)"
    )
    parser.add_argument("--split", help="a TFDS split spec (default: train)")


def run(options: argparse.Namespace) -> int:
    catalog = None if options.dataset is None else Catalog.of(options.dataset)
    output.start_tensorflow()
    with tempfile.TemporaryDirectory() as folder:
        catalog = catalog or Catalog(write_dataset(folder, {"train": 1003}, name="demo", shards=3))
        parts = tfds_splits.resolve(options.split or default_split(catalog), catalog.info.splits)
        # The indexes of a dataset that is about to be deleted are of no use in the cache.
        job = Job(
            catalog, parts, _BATCH_SIZE, seed=0, index_dir=None if options.dataset else folder
        )
        if not job.size:
            raise ArgumentError(f"{describe(parts)} has no examples to play.")
        job, steps = _scaled(job)
        print(
            f"{catalog.info.full_name} {describe(parts)}: {job.size:,} examples, global batch "
            f"{job.batch_size}"
        )
        _show_shares(dataclasses.replace(job, seed=None if catalog.info.disable_shuffling else 0))
        verdicts = [_show_loader(job, steps)]
        mixed = mixed_loader(folder, _STEPS)
        verdicts.append(_show_digests("The mixture", lambda: mixed, "tokens", _STEPS))
        return 0 if all(verdicts) else 1


def _scaled(job: Job) -> tuple[Job, int]:
    """Returns the job with a batch size that suits its examples, and the steps to play."""
    from dethost.verify import playing

    rows = int(_RUN_BYTES / max(playing.example_bytes(job), 1))
    each = max(1, min(_BATCH_SIZE, rows // _STEPS) // _HOSTS)
    steps = max(_FEWEST_STEPS, min(_STEPS, rows // (each * _HOSTS)))
    return dataclasses.replace(job, batch_size=each * _HOSTS), steps


def _show_shares(job: Job) -> None:
    print(f"\nHost shares on {_HOSTS} hosts, counted from create_dataset's batches\n")
    rows: list[Sequence[Any]] = []
    for policy in RemainderOptions:
        hosts = list(_hosts(dataclasses.replace(job, policy=policy)))
        batches, read, _, filler = zip(*(host[2:] for host in hosts), strict=True)
        verdict = "equal" if len(set(batches)) == 1 else "UNEQUAL"
        rows += [[policy.value if not host[0] else "", str(host[0]), *host[1:]] for host in hosts]
        rows += [["", "all", "", verdict, sum(read), job.size - sum(read), sum(filler)], [""] * 7]
    print(output.table(["policy", "host", "share", "batches", "read", "dropped", "filler"], rows))
    print("Dropped are the examples of a partial last batch and, under drop, the remainder.")


def _hosts(job: Job) -> Iterator[tuple[Any, ...]]:
    from dethost.verify import playing

    class NoFeatures(tfds.decode.PartialDecoding):  # type: ignore[misc]
        def extract_features(self, features: Any) -> Any:
            return tfds.features.FeaturesDict({})

    # Counting rows takes every record, but none of its features.
    counting = {"decoders": NoFeatures({}), "preprocess_fn": as_written(lambda _: {"row": 0})}
    for host in range(_HOSTS):
        batches = list(playing.share_dataset(job, host, _HOSTS, **counting).as_numpy_iterator())
        read = sum(len(batch["row"][batch.get("mask", ...)]) for batch in batches)
        filler = sum(len(batch["row"]) for batch in batches) - read
        cut = job.cut(_HOSTS)
        yield host, describe(cut.share(host)), len(batches), read, cut.size(host) - read, filler


def _show_loader(job: Job, steps: int) -> bool:
    from dethost.verify import playing

    # The stored values tell examples apart as well as decoded ones, and far sooner.
    new_loader = functools.partial(
        playing.loader_for, job, decodes=False, num_epochs=None, options=LoaderOptions(prefetch=1)
    )
    return _show_digests("The Loader", new_loader, "fingerprint", steps)


def _show_digests(title: str, new_loader: Callable[[], Loader], key: str, steps: int) -> bool:
    loader, cut = new_loader(), steps * 2 // 5
    runs = {f"on {n} host{'s' * (n > 1)}": _run(loader, key, n, steps)[0] for n in (1, 2, 4)}
    before, state = _run(loader, key, 4, cut)
    after, _ = _run(new_loader(), key, 2, steps - cut, state)
    runs[f"{cut} step{'s' * (cut > 1)} on 4 hosts, resumed on 2"] = before + after
    digests = {
        name: hashlib.sha256(np.stack(run).tobytes()).hexdigest()[:16] for name, run in runs.items()
    }
    print(f"\n{title}: a digest of the first {steps} global batches\n")
    print(output.table(["run", "digest"], digests.items()))
    alike = len(set(digests.values())) == 1
    print(
        f"\nThe digests {'are equal' if alike else 'DIFFER'}. The state to resume from took "
        f"{len(state)} bytes."
    )
    return alike


def _run(
    loader: Loader, key: str, hosts: int, steps: int, state: str | None = None
) -> tuple[list[np.ndarray], str]:
    played = []
    for host in range(hosts):
        with loader.iterate(host_id=host, host_count=hosts) as iterator:
            if state is not None:
                iterator.set_state(json.loads(state))
            played.append([batch[key] for batch in itertools.islice(iterator, steps)])
    return list(map(np.concatenate, zip(*played, strict=True))), json.dumps(iterator.get_state())
