"""A language model's input as each tool runs it best: mixed corpora, packed into rows."""

import itertools
import pathlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import dethost
from benchmarks.corpus import log_normal_lengths, write_array_record, write_megatron, written
from benchmarks.pipelines import Batches, grain_shuffled

LENGTH, BATCH, DOCUMENTS = 2048, 32, 20_000
WEIGHTS = {"0": 70, "1": 20, "2": 10}
FEATURES = ("tokens", "segment_ids", "positions")


def token_files(name: str, count: int = DOCUMENTS) -> pathlib.Path:
    """Each token tells its corpus by its remainder, and none is 0."""

    def write(folder: pathlib.Path) -> None:
        random = np.random.default_rng(int(name))
        lengths = log_normal_lengths(count, random)
        tokens = random.integers(1, 300, lengths.sum(), np.uint16) * 100 + int(name)
        write_megatron(folder, lengths, tokens)

    return written(f"mixed-{count}/tokens-{name}", write)


def documents(name: str, count: int = DOCUMENTS) -> pathlib.Path:
    def write(folder: pathlib.Path) -> None:
        source = dethost.TokenSource(token_files(name, count))
        source.prepare(folder / "a", lambda x: {"tokens": x["tokens"].astype(np.uint16)})

    return written(f"mixed-{count}/documents-{name}", write) / "a"


def packed(source: dethost.Source) -> dethost.Source:
    return source.pack(LENGTH, overflow="split")


def rows(name: str, count: int = DOCUMENTS) -> pathlib.Path:
    def write(folder: pathlib.Path) -> None:
        packed(dethost.TokenSource(token_files(name, count))).prepare(folder / "a")

    return written(f"mixed-{count}/rows-{name}", write) / "a"


FORMS = {
    "token files": lambda *corpus: packed(dethost.TokenSource(token_files(*corpus))),
    "prepared documents": lambda *corpus: packed(dethost.FileSource(documents(*corpus))),
    "prepared rows": lambda *corpus: dethost.FileSource(rows(*corpus)),
}


def loader(
    form: str,
    weights: dict[str, int] = WEIGHTS,
    count: int = DOCUMENTS,
    batch: int = BATCH,
    **options: Any,
) -> dethost.Loader:
    mixture = dethost.Mixture({name: FORMS[form](name, count) for name in weights}, weights)
    settings = dethost.LoaderOptions(**options)
    return dethost.Loader(mixture, global_batch_size=batch, seed=0, options=settings)


def batches(*settings: Any, **options: Any) -> Batches:
    return loader(*settings, **options).iterate(host_id=0, host_count=1)


def real_tokens(batch: dict[str, np.ndarray]) -> int:
    return int(np.count_nonzero(batch["tokens"]))


def memory_maps() -> Batches:
    """Gathers the same rows by an order that is already drawn, and checks nothing."""

    def write(folder: pathlib.Path) -> None:
        stored = [row for name in WEIGHTS for row in dethost.FileSource(rows(name))]
        for feature in FEATURES:
            np.save(folder / f"{feature}.npy", np.stack([row[feature] for row in stored]))

    folder = written(f"mixed-{DOCUMENTS}/arrays", write)
    arrays = {x: np.asarray(np.load(folder / f"{x}.npy", mmap_mode="r")) for x in FEATURES}
    # Once glibc has seen a large block freed, it reuses memory, which makes this 4 times as fast.
    np.empty(16 << 20, np.uint8)
    plan = loader("prepared rows").plan
    firsts = dict(zip(WEIGHTS, np.cumsum([0, *plan.sizes.values()]), strict=False))
    order = [plan.indices(n) + [firsts[x] for x in plan.sources(n)] for n in range(1000)]
    return ({x: array[at] for x, array in arrays.items()} for at in itertools.cycle(order))


def _decoded(record: bytes) -> dict[str, np.ndarray]:
    return {"tokens": np.frombuffer(record, np.int32)}


def grain_batches(workers: int) -> Any:
    import grain

    sources = []
    for name in WEIGHTS:
        write = partial(write_array_record, source=dethost.TokenSource(token_files(name)))
        path = written(f"mixed-{DOCUMENTS}/array-record-{name}", write) / "train.array_record"
        sources.append(grain_shuffled(grain.sources.ArrayRecordDataSource(str(path))))
    mixed = grain.MapDataset.mix(sources, list(WEIGHTS.values())).map(_decoded)
    stream = mixed.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    joined = grain.experimental.ConcatThenSplitIterDataset(stream, length_struct={"tokens": LENGTH})
    batched = joined.batch(BATCH)
    if workers:
        batched = batched.mp_prefetch(grain.MultiprocessingOptions(workers, 1))
    return iter(batched)


def _write_parquet(name: str, folder: pathlib.Path) -> None:
    import pyarrow.parquet

    column = [example["tokens"] for example in dethost.TokenSource(token_files(name))]
    table = pyarrow.table({"tokens": pyarrow.array(column, pyarrow.list_(pyarrow.int32()))})
    options = {"compression": "none", "use_dictionary": False}
    pyarrow.parquet.write_table(table, folder / "train.parquet", **options)


def zephon_pipeline(runner: str = "inline", chunk_size: int = 16_384) -> Any:
    import zephon

    datasets = [
        zephon.Dataset.from_path(
            x, str(written(f"mixed-{DOCUMENTS}/parquet-{x}", partial(_write_parquet, x)))
        )
        for x in WEIGHTS
    ]
    work = zephon.StaticMixtureWorkSource(
        datasets,
        {name: weight / 100 for name, weight in WEIGHTS.items()},
        chunk_size=chunk_size,
        shuffle_within_shard=True,
        exhausted_policy="repeat",
    )
    pipeline = zephon.Pipeline(work).fetch(1, 4096).pack_flat(LENGTH, algorithm="wrap")
    return pipeline.batch(BATCH).options(runner=runner)


def zephon_arrays(pipeline: Any) -> Iterator[dict[str, np.ndarray]]:
    """It has no segment ids, and is not made to compute them."""
    for batch in pipeline:
        arrays = batch.to_training(dtype=np.int32)
        yield {"tokens": arrays["input_ids"], "positions": arrays["positions"]}


def zephon_batches(*settings: Any) -> Batches:
    return zephon_arrays(zephon_pipeline(*settings))


def write_all(forms: list[str], weights: dict[str, int] = WEIGHTS, count: int = DOCUMENTS) -> None:
    for form in forms:
        loader(form, weights, count)
