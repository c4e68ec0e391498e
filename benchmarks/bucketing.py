"""Length buckets beside tf.data's, what many buckets and repeats cost, and what a model gains."""

import pathlib
import threading
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import dethost
from benchmarks import bucket
from benchmarks import mixtures as m
from benchmarks.corpus import log_normal_lengths, written
from benchmarks.data import ROOT
from benchmarks.harness import (
    consume,
    figure,
    fresh,
    in_turn,
    peak_megabytes,
    rate,
    ratios,
    seconds_of,
    spread,
    table,
)
from benchmarks.pipelines import Batches

_DOCUMENTS = 100_000
_LENGTHS = [128, 256, 384, 512, 768, 1024, 2048, 4096]
_TOKENS_A_STEP = 2**16
_BATCH_SIZES = [_TOKENS_A_STEP // length for length in _LENGTHS]


def _documents() -> pathlib.Path:
    def write(folder: pathlib.Path) -> None:
        source = dethost.TokenSource(m.token_files("0", _DOCUMENTS))
        source.prepare(folder / "a", lambda x: {"tokens": np.uint16(x["tokens"][: _LENGTHS[-1]])})

    return written("bucketed-documents", write) / "a"


def _records() -> pathlib.Path:
    """The same documents for tf.data, as raw bytes, which it decodes faster than it parses."""

    def write(folder: pathlib.Path) -> None:
        import tensorflow as tf

        with tf.io.TFRecordWriter(str(folder / "a.tfrecord")) as writer:
            for example in dethost.FileSource(_documents()):
                writer.write(example["tokens"].tobytes())

    return written("bucketed-records", write) / "a.tfrecord"


def _alone(source: Any, **settings: Any) -> Batches:
    return dethost.Loader(source, seed=0, **settings).iterate(host_id=0, host_count=1)


def _own() -> Batches:
    source = dethost.FileSource(_documents())
    buckets = dethost.Buckets.by_length(source, _LENGTHS, batch_sizes=_BATCH_SIZES)
    return _alone(buckets, last_batch="drop")  # An endless tf.data has no partial batch either.


def _tf_data() -> Batches:
    import tensorflow as tf

    dataset = tf.data.TFRecordDataset(str(_records())).repeat().shuffle(10_000, seed=0)
    dataset = dataset.map(lambda record: {"tokens": tf.io.decode_raw(record, tf.uint16)})
    dataset = dataset.bucket_by_sequence_length(
        lambda example: tf.shape(example["tokens"])[0],
        [length + 1 for length in _LENGTHS],
        [*_BATCH_SIZES, 1],
        pad_to_bucket_boundary=True,
    )
    return dataset.prefetch(tf.data.AUTOTUNE).as_numpy_iterator()


def _speed_and_fill(make: Any) -> tuple[float, float]:
    batches = make()
    speed = rate(batches, count=m.real_tokens) / 1e6
    sample = [next(batches)["tokens"] for _ in range(2000)]
    return speed, sum(map(np.count_nonzero, sample)) / sum(tokens.size for tokens in sample)


def lengths(runs: int) -> None:
    fresh(_records)
    tools = {"Buckets.by_length": _own, "bucket_by_sequence_length": _tf_data}
    results = in_turn({name: partial(_speed_and_fill, make) for name, make in tools.items()}, runs)
    speeds = {name: [speed for speed, _ in found] for name, found in results.items()}
    peer = speeds["bucket_by_sequence_length"]
    rows = [
        [name, spread(speeds[name]), ratios(speeds[name], peer), f"{results[name][0][1]:.1%}"]
        for name in tools
    ]
    header = ["", "Million real tokens a second", "/ tf.data", "Real tokens"]
    table(f"Log-normal documents in {len(_LENGTHS)} length buckets", header, rows)


def _in_buckets(count: int) -> tuple[float, float, int]:
    """Each bucket is a sample of the same documents, so that the work is equal."""
    source = dethost.FileSource(_documents())
    short = dethost.Buckets.by_length(source, [512], overflow="drop").sources["512"]
    sources = {n: short.select(range(n, len(short), count)) for n in range(count)}
    buckets = dethost.Buckets(sources, shapes={n: {"tokens": [512 + n]} for n in sources})
    before = threading.active_count()
    batches = _alone(buckets, global_batch_size=64)
    speeds = []
    megabytes = peak_megabytes(lambda: speeds.append(rate(batches)))
    return speeds[0], megabytes, threading.active_count() - before


def many(runs: int) -> None:
    fresh(_documents)
    results = in_turn({count: partial(_in_buckets, count) for count in (1, 24)}, runs)
    columns = {count: list(zip(*found, strict=True)) for count, found in results.items()}
    rows = [
        [count, spread(speeds), ratios(speeds, columns[1][0]), spread(megabytes), max(threads)]
        for count, (speeds, megabytes, threads) in columns.items()
    ]
    table("Many buckets", ["Buckets", "Examples a second", "/ one", "MB", "Threads"], rows)


def _ten_million() -> pathlib.Path:
    """Their lengths are a 32nd of the usual ones, which changes only the size on disk."""

    def write(folder: pathlib.Path) -> None:
        sizes = 1 + log_normal_lengths(10**7, np.random.default_rng(0)) // 32
        source = dethost.ArraySource(sizes)
        source.prepare(folder / "a", lambda size: {"tokens": np.ones(size, np.uint8)})

    return written("ten-million-documents", write) / "a"


def _sorting_seconds() -> float:
    source = dethost.FileSource(_ten_million())
    limits = [length // 32 for length in _LENGTHS]
    return seconds_of(lambda: dethost.Buckets.by_length(source, limits, overflow="drop"))


def sorting(runs: int) -> None:
    _ten_million()
    seconds = [fresh(_sorting_seconds) for _ in range(runs)]
    table("`by_length` on 10 million prepared documents", ["Seconds"], [[spread(seconds)]])


def _fetched_for_a_row(repeats: int) -> list[float]:
    key = _documents().relative_to(ROOT)
    with bucket.server() as (address, counts):
        bucket.use(address)
        batches = _alone(
            dethost.FileSource(f"s3://{key}"),
            global_batch_size=256,
            repeats=repeats,
            padding=dethost.Padding({"tokens": _LENGTHS[-1:]}),
            options=dethost.LoaderOptions(prefetch=0),
        )
        consume(batches, 4)  # Each shard's table is fetched once.
        counts.reset()
        consume(batches, 16)
        return [counts.requests / (16 * 256), counts.bytes / (16 * 256)]


def repeating(runs: int) -> None:
    fresh(_documents)
    rows = [[n, *map(figure, fresh(partial(_fetched_for_a_row, n)))] for n in (1, 4)]
    table("Repeats from S3", ["repeats", "Requests a row", "Bytes a row"], rows)


def _training_speed(limits: list[int]) -> float:
    """Returns the documents a second on which a jitted step trains one layer of attention."""
    import jax
    import jax.numpy as jnp

    def loss(weights: Any, tokens: Any) -> Any:
        embeddings, projections = weights
        inputs = embeddings[tokens % len(embeddings)]
        heads = [(inputs @ matrix)[:, :, None] for matrix in projections]
        hidden = inputs + jax.nn.dot_product_attention(*heads, is_causal=True)[:, :, 0]
        scores = jax.nn.log_softmax(hidden[:, :-1] @ embeddings.T)
        chosen = jnp.take_along_axis(scores, tokens[:, 1:, None] % len(embeddings), 2)[..., 0]
        return -(chosen * (tokens[:, 1:] > 0)).sum() / tokens.size

    @jax.jit
    def step(weights: Any, batch: Any) -> Any:
        gradients = jax.grad(loss)(weights, batch["tokens"])
        return jax.tree.map(lambda x, gradient: x - 0.1 * gradient, weights, gradients)

    source = dethost.FileSource(_documents()).select(range(1000))
    sizes = [4096 // length for length in limits]
    buckets = dethost.Buckets.by_length(source, limits, batch_sizes=sizes, overflow="drop")
    loader = dethost.Loader(buckets, seed=0, num_epochs=1)
    random = np.random.default_rng(0)
    weights = [jnp.array(random.normal(0, 0.1, shape)) for shape in [(256, 64), (3, 64, 64)]]
    for spec in loader.element_specs.values():
        step.lower(weights, spec).compile()
    batches: Iterator[Any] = loader.iterate(host_id=0, host_count=1)
    started = time.perf_counter()
    for batch in batches:
        weights = step(weights, batch)
    jax.block_until_ready(weights)
    return sum(buckets.sizes.values()) / (time.perf_counter() - started)


def training(runs: int) -> None:
    fresh(_documents)
    tasks = {n: partial(_training_speed, x) for n, x in {1: [1024], 6: _LENGTHS[:6]}.items()}
    speeds = in_turn(tasks, runs)
    rows = [[count, spread(found), ratios(found, speeds[1])] for count, found in speeds.items()]
    title = "Training on documents of up to 1,024 tokens, with 4,096 a step"
    table(title, ["Buckets", "Documents a second", "/ one"], rows)


SECTIONS = {
    "length-buckets": lengths,
    "many-buckets": many,
    "by-length": sorting,
    "repeats": repeating,
    "bucket-training": training,
}
