"""Play several hosts on a real dataset, with no download."""

import argparse
import dataclasses
import hashlib
import itertools
import json
import pathlib
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dethost.cli import flags, output
from dethost.errors import ArgumentError
from dethost.formats import tfds_splits
from dethost.formats.tfds import Catalog
from dethost.graphs.runtime import without_autograph
from dethost.loader.loader import Loader
from dethost.loader.options import LoaderOptions
from dethost.planning.shares import RemainderOptions, describe
from dethost.sources.arrays import ArraySource
from dethost.sources.files import TokenSource
from dethost.sources.mixture import Mixture
from dethost.testing.datasets import write_dataset
from dethost.util.lazy import is_installed, tfds
from dethost.verify import playback
from dethost.verify.findings import plural
from dethost.verify.job import Job

_EXAMPLES = 1003
_HOSTS = 4
_BATCH_SIZE = 40
_STEPS = 30
# Of large examples, a run takes smaller batches and fewer steps, to read about this much.
_RUN_BYTES = 128 << 20
_MIN_STEPS = 3

_MIXTURE_DOCUMENTS = {"web": 3000, "code": 500}
_ROW_TOKENS = 256
_EOS_ID = 0


class _HostCounts(NamedTuple):
    """A host's batches, and the rows that they hold or leave out."""

    batches: int
    read: int
    dropped: int
    filler: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "dataset", metavar="DATASET_DIR", nargs="?", help="a prepared dataset (default: a new one)"
    )
    parser.add_argument("--split", help="a TFDS split spec (default: train)")


def run(options: argparse.Namespace) -> int:
    has_tfds = is_installed("tensorflow") and is_installed("tensorflow_datasets")
    with tempfile.TemporaryDirectory() as folder:
        if has_tfds or options.dataset is not None or options.split:
            loader_passes = _show_tfds(options, folder)
        else:
            loader_passes = _show_arrays()
        mixture_passes = _show_mixture(folder)
    return 0 if loader_passes and mixture_passes else 1


def _show_tfds(options: argparse.Namespace, folder: str) -> bool:
    catalog = None if options.dataset is None else Catalog.of(options.dataset)
    output.start_tensorflow()
    index_dir = None
    if catalog is None:
        catalog = Catalog(write_dataset(folder, {"train": _EXAMPLES}, name="demo", shards=3))
        # The indexes of a dataset that is about to be deleted are of no use in the cache.
        index_dir = folder
    split = options.split or flags.default_split(catalog)
    parts = tfds_splits.resolve(split, catalog.info.splits)
    job = Job(catalog, parts, _BATCH_SIZE, seed=0, index_dir=index_dir)
    if not job.size:
        raise ArgumentError(f"{describe(parts)} has no examples to play.")
    job, steps = _scale_to_examples(job)
    print(
        f"{catalog.info.full_name} {describe(parts)}: {job.size:,} examples, global batch "
        f"{job.batch_size}"
    )
    _show_shares(dataclasses.replace(job, seed=None if catalog.info.disable_shuffling else 0))
    return _show_loader(job, steps)


def _show_arrays() -> bool:
    print(f"An array of {_EXAMPLES:,} examples, global batch {_BATCH_SIZE}")
    print("Host shares are left out, since they need TensorFlow and TFDS.")
    source = ArraySource({"id": np.arange(_EXAMPLES)})
    loader = Loader(source, global_batch_size=_BATCH_SIZE, seed=0)
    return _show_digests("The Loader", lambda: loader, "id", _STEPS)


def _scale_to_examples(job: Job) -> tuple[Job, int]:
    """Returns the job with a batch size that suits its examples, and the steps to play."""
    rows = int(_RUN_BYTES / max(playback.example_bytes(job), 1))
    host_batch_size = max(1, min(_BATCH_SIZE, rows // _STEPS) // _HOSTS)
    batch_size = host_batch_size * _HOSTS
    steps = max(_MIN_STEPS, min(_STEPS, rows // batch_size))
    return dataclasses.replace(job, batch_size=batch_size), steps


def _show_shares(job: Job) -> None:
    print(f"\nHost shares on {_HOSTS} hosts, counted from create_dataset's batches\n")
    header = ["policy", "host", "share", *_HostCounts._fields]
    rows: list[Sequence[Any]] = []
    for policy in RemainderOptions:
        job = dataclasses.replace(job, policy=policy)
        hosts = [_count_share(job, host) for host in range(_HOSTS)]
        for host, counts in enumerate(hosts):
            label = policy.value if host == 0 else ""
            rows.append([label, str(host), describe(job.cut(_HOSTS).share(host)), *counts])
        verdict = "equal" if len({counts.batches for counts in hosts}) == 1 else "UNEQUAL"
        read = sum(counts.read for counts in hosts)
        filler = sum(counts.filler for counts in hosts)
        rows.append(["", "all", "", verdict, read, job.size - read, filler])
        rows.append([""] * len(header))
    print(output.table(header, rows))
    print("Dropped are the examples of a partial last batch and, under drop, the remainder.")


def _count_share(job: Job, host: int) -> _HostCounts:
    class NoFeatures(tfds.decode.PartialDecoding):  # type: ignore[misc]
        def extract_features(self, features: Any) -> Any:
            return tfds.features.FeaturesDict({})

    # Counting rows takes every record, but none of its features.
    dataset = playback.share_dataset(
        job,
        host,
        _HOSTS,
        decoders=NoFeatures({}),
        preprocess_fn=without_autograph(lambda _: {"row": 0}),
    )
    batches = list(dataset.as_numpy_iterator())
    rows = sum(len(batch["row"]) for batch in batches)
    filler = sum(int(np.count_nonzero(~batch["mask"])) for batch in batches if "mask" in batch)
    read = rows - filler
    return _HostCounts(len(batches), read, job.cut(_HOSTS).size(host) - read, filler)


def _show_loader(job: Job, steps: int) -> bool:
    def make_loader() -> Loader:
        # The stored values tell examples apart as well as decoded ones, and far sooner.
        options = LoaderOptions(prefetch=1)
        return playback.loader_for(job, decodes=False, num_epochs=None, options=options)

    return _show_digests("The Loader", make_loader, "fingerprint", steps)


def _show_mixture(folder: str) -> bool:
    """Packs generated token files, and mixes them with weights that change halfway."""
    generator = np.random.default_rng(0)
    sources = {}
    for name, count in _MIXTURE_DOCUMENTS.items():
        path = pathlib.Path(folder, f"{name}.bin")
        _random_documents(generator, count).tofile(path)
        documents = TokenSource(path, dtype="uint16", eos_id=_EOS_ID, index_dir=folder)
        sources[name] = documents.pack(_ROW_TOKENS, overflow="split")
    halfway = _STEPS // 2
    weights = {0: {"web": 7, "code": 3}, halfway: {"web": 1, "code": 1}}
    loader = Loader(Mixture(sources, weights), global_batch_size=_BATCH_SIZE, seed=0)

    drawn = loader.plan.drawn(_STEPS)
    print(f"\nA mixture of rows of {_ROW_TOKENS} tokens: 7 : 3, and from step {halfway} on 1 : 1\n")
    rows = [
        [name, _MIXTURE_DOCUMENTS[name], len(source), f"{source.efficiency:.2%}", drawn[name]]
        for name, source in sources.items()
    ]
    print(output.table(["source", "documents", "rows", "full", f"drawn in {_STEPS} steps"], rows))
    return _show_digests("The mixture", lambda: loader, "tokens", _STEPS)


def _random_documents(generator: np.random.Generator, count: int) -> np.ndarray:
    """Returns the tokens of `count` documents laid end to end, each with an end token."""
    lengths = generator.lognormal(4, 0.9, count).astype(int) + 1
    ends = lengths.cumsum()
    tokens: np.ndarray = generator.integers(1, 50_000, ends[-1], np.uint16)
    tokens[ends - 1] = _EOS_ID
    return tokens


def _show_digests(title: str, make_loader: Callable[[], Loader], feature: str, steps: int) -> bool:
    """Returns whether a feature is the same on several host counts, and across a resume."""
    loader = make_loader()
    runs = {}
    for host_count in (1, 2, 4):
        batches, _ = _play(loader, feature, host_count, steps)
        runs[f"on {plural(host_count, 'host')}"] = batches
    resume_step = steps * 2 // 5
    before, state = _play(loader, feature, 4, resume_step)
    after, _ = _play(make_loader(), feature, 2, steps - resume_step, state)
    runs[f"{plural(resume_step, 'step')} on 4 hosts, resumed on 2"] = before + after

    digests = {
        name: hashlib.sha256(np.stack(run).tobytes()).hexdigest()[:16] for name, run in runs.items()
    }
    are_equal = len(set(digests.values())) == 1
    verdict = "are equal" if are_equal else "DIFFER"
    print(f"\n{title}: a digest of the first {steps} global batches\n")
    print(output.table(["run", "digest"], digests.items()))
    print(f"\nThe digests {verdict}. The state to resume from took {len(state)} bytes.")
    return are_equal


def _play(
    loader: Loader, feature: str, host_count: int, steps: int, state: str | None = None
) -> tuple[list[np.ndarray], str]:
    """Returns a feature of each global batch, and the state after them as JSON."""
    hosts = []
    for host in range(host_count):
        with loader.iterate(host_id=host, host_count=host_count) as iterator:
            if state is not None:
                iterator.set_state(json.loads(state))
            hosts.append([batch[feature] for batch in itertools.islice(iterator, steps)])
    global_batches = [np.concatenate(step) for step in zip(*hosts, strict=True)]
    return global_batches, json.dumps(iterator.get_state())
