"""Many shards, many records and many hosts."""

import json
import os
import pathlib
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial

import dethost
from benchmarks import pipelines as p
from benchmarks.data import ROOT
from benchmarks.harness import (
    consume,
    fresh,
    in_turn,
    megabytes,
    rate,
    ratios,
    seconds_of,
    spread,
    table,
)
from dethost import cli
from dethost.testing import write_dataset


def _repeated(shards: int, length: int) -> pathlib.Path:
    """Returns a dataset whose shards are all one file, which is quick to write at any size."""
    directory = ROOT / "scale" / f"{shards}x{length}" / "small" / "1.0.0"
    metadata = directory / "dataset_info.json"
    if metadata.exists():
        return directory
    with tempfile.TemporaryDirectory() as scratch:
        one = pathlib.Path(write_dataset(scratch, {"train": length}).data_dir)
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(one / "features.json", directory)
        content = next(one.glob("*.tfrecord-*")).read_bytes()
        for shard in range(shards):
            (directory / f"small-train.tfrecord-{shard:05}-of-{shards:05}").write_bytes(content)
        info = json.loads((one / metadata.name).read_text())
    info["splits"][0].update(shardLengths=[length] * shards, numBytes=len(content) * shards)
    metadata.write_text(json.dumps(info))
    return directory


def _batches(directory: pathlib.Path, **source: str) -> p.Batches:
    examples = dethost.TfdsSource(directory, "train", **source)
    loader = dethost.Loader(examples, global_batch_size=p.BATCH, seed=0)
    return loader.iterate(host_id=0, host_count=1)


def _with_few_files(shards: int) -> tuple[float, float]:
    directory = _repeated(shards, 200_000 // shards)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    return seconds_of(lambda: next(_batches(directory))), rate(_batches(directory))


def shards(runs: int) -> None:
    tasks = {count: partial(_with_few_files, count) for count in (4, 5000)}
    in_turn(tasks, 1)  # Builds the indexes.
    rows = [
        [f"{count:,}", *map(spread, zip(*each, strict=True))]
        for count, each in in_turn(tasks, runs).items()
    ]
    header = ["Shards", "Seconds to the first batch", "Examples a second"]
    table("200,000 small records under `ulimit -n 256`", header, rows)


def _indexing(directory: pathlib.Path) -> float:
    command = ["index", str(directory), "-o", str(directory.parent / "indexes")]
    with open(os.devnull, "w") as sys.stdout:
        return seconds_of(lambda: cli.main(command))


def _start(directory: pathlib.Path) -> tuple[float, float]:
    started = time.perf_counter()
    batches = _batches(directory, index_dir=str(directory.parent / "indexes"))
    next(batches)
    seconds = time.perf_counter() - started
    consume(batches, 1000)
    return seconds, megabytes("RssAnon")


def records(runs: int) -> None:
    sizes = [fresh(partial(_repeated, 10, length)) for length in (100_000, 1_000_000)]
    indexing = in_turn({each: partial(_indexing, each) for each in sizes}, runs).values()
    starts = in_turn({each: partial(_start, each) for each in sizes}, runs).values()
    seconds, memory = zip(*(zip(*each, strict=True) for each in starts), strict=True)
    figures = {
        "Seconds to index": indexing,
        "Seconds to the first batch": seconds,
        "MB of the process's own memory": memory,
    }
    rows = [[name, spread(a), spread(b), ratios(b, a)] for name, (a, b) in figures.items()]
    table("Small records in 10 shards", ["", "1 million", "10 million", "Ratio"], rows)


def _planning() -> list[float]:
    size, hosts = 10**12, 16_384

    def share(host: int) -> None:
        dethost.get_read_instruction_for_host(
            "train", size, host_id=host, host_count=hosts, remainder_options="pad"
        )

    def step(shuffle: object) -> None:
        dethost.Plan(size, global_batch_size=hosts * 4, seed=0, shuffle=shuffle).indices(10**9)

    share(0)  # Imports TFDS.
    calls = [partial(share, hosts - 1), partial(step, True), partial(step, dethost.BlockShuffle())]
    return [1000 * seconds_of(call) for call in calls]


def _verifying() -> float:
    words = "verify --size 1281167 --hosts 1024 --batch-size 4096 --seed 0".split()
    command = [sys.executable, "-m", "dethost", *words]
    return 1000 * seconds_of(lambda: subprocess.run(command, check=True, capture_output=True))


def planning(runs: int) -> None:
    names = [
        "One host's share of 10**12 examples on 16,384 hosts",
        "One step of 65,536 rows of them",
        "The same under `BlockShuffle()`",
        "`dethost verify` of 1,281,167 examples on 1,024 hosts, start-up included",
    ]
    times = zip(*([*fresh(_planning), _verifying()] for _ in range(runs)), strict=True)
    table("Planning", ["", "Milliseconds"], zip(names, map(spread, times), strict=True))


SECTIONS = {section.__name__: section for section in (shards, records, planning)}
