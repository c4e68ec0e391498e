"""What it costs to open 100,000 files in a bucket, and to read one host's first batch from them.

The files are hard links to one small file. So that one is indexed, and its entry stands for all.
"""

import contextlib
import dataclasses
import importlib
import io
import json
import logging
import multiprocessing
import os
import pathlib
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import dethost
from benchmarks import bucket
from benchmarks.data import ROOT
from benchmarks.harness import figure, fresh, megabytes, seconds_of, table
from dethost import cli
from dethost.formats import registry
from dethost.formats.base import Description
from dethost.formats.catalog import Catalogs, Entry
from dethost.formats.prepared_folder import Folder
from dethost.storage.files import store_for
from dethost.storage.remote import RemoteStore
from dethost.testing import write_dataset

FILES = 100_000

_HOSTS, _ROWS, _STEP = 256, 8, 123_456
_SUBFOLDERS = 1000
# ext4 allows 65,000.
_MAX_LINKS = 50_000
_EOS = 1
_DOCUMENTS = np.random.default_rng(0).integers(2, 50_000, (64, 128), np.uint16)
_DOCUMENTS[:, -1] = _EOS


def _parquet(path: pathlib.Path) -> None:
    import pyarrow
    import pyarrow.parquet

    columns = {"tokens": list(_DOCUMENTS), "id": np.arange(len(_DOCUMENTS))}
    pyarrow.parquet.write_table(pyarrow.table(columns), path)


def _jsonl(path: pathlib.Path) -> None:
    path.write_text("".join(json.dumps({"tokens": x}) + "\n" for x in _DOCUMENTS.tolist()))


def _tfrecord(path: pathlib.Path) -> None:
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(path)) as writer:
        for document in _DOCUMENTS:
            writer.write(document.tobytes())


def _array_record(path: pathlib.Path) -> None:
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(str(path), "group_size:1")
    for document in _DOCUMENTS:
        writer.write(document.tobytes())
    writer.close()


def _megatron(path: pathlib.Path) -> None:
    count, length = _DOCUMENTS.shape
    header = b"MMIDIDX\0\0" + np.array((1, 8, count, count + 1), "<u8,u1,<u8,<u8").tobytes()
    parts = np.full(count, length, "<i4"), 2 * length * np.arange(count), np.arange(count + 1)
    path.with_suffix(".idx").write_bytes(header + b"".join(part.tobytes() for part in parts))
    _DOCUMENTS.tofile(path)


class _Kind(NamedTuple):
    suffix: str
    write: Callable[[pathlib.Path], Any]
    # Those of TokenSource, or None for FileSource.
    options: dict[str, Any] | None = None
    is_nested: bool = False


KINDS = {
    "Parquet": _Kind(".parquet", _parquet),
    "Parquet, in 1,000 subfolders": _Kind(".parquet", _parquet, is_nested=True),
    "JSON Lines": _Kind(".jsonl", _jsonl),
    "JSON Lines, in 1,000 subfolders": _Kind(".jsonl", _jsonl, is_nested=True),
    "TFRecord": _Kind(".tfrecord", _tfrecord),
    "ArrayRecord": _Kind(".arrayrecord", _array_record),
    "Megatron": _Kind(".bin", _megatron, {}),
    "Tokens with `eos_id`": _Kind(".bin", _DOCUMENTS.tofile, {"dtype": "uint16", "eos_id": _EOS}),
    "`.npy`": _Kind(".npy", partial(np.save, arr=_DOCUMENTS), {}),
}
NAMES = [*KINDS, "TFDS", "A prepared folder"]


def _folder(name: str, count: int) -> pathlib.Path:
    return ROOT / "opening" / f"{NAMES.index(name)}-{count}"


def _url(name: str, count: int) -> str:
    url = f"s3://{_folder(name, count).relative_to(ROOT)}"
    kind = KINDS.get(name)
    return f"{url}/**/*{kind.suffix}" if kind and kind.is_nested else url


def _link(original: pathlib.Path, paths: list[pathlib.Path]) -> None:
    for folder in {path.parent for path in paths}:
        folder.mkdir(parents=True, exist_ok=True)
    for number, path in enumerate(paths):
        if number % _MAX_LINKS:
            os.link(original, path)
        else:
            original = shutil.copy(original, path)


def _index(*words: Any) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        assert cli.main(["index", *map(str, words)]) == 0


def _find(kind: _Kind, place: str) -> registry.Listing:
    if kind.options is None:
        return registry.find_files([place], None)
    dtype = np.dtype("uint16") if "dtype" in kind.options else None
    return registry.find_token_files([place], dtype, kind.options.get("eos_id"))


def _write_loose(name: str, count: int, model: pathlib.Path) -> None:
    kind = KINDS[name]
    kind.write(model / f"model{kind.suffix}")
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in (kind.options or {}).items()]
    _index(model, *flags)
    (entry,) = Catalogs(*_find(kind, str(model)), None).current.values()
    folders = [_folder(name, count) / f"{n:03}" for n in range(_SUBFOLDERS)]
    folders = folders if kind.is_nested else [_folder(name, count)]
    for file in model.glob("**/model*"):
        rest = str(file.relative_to(model))
        names = [rest.replace("model", f"part-{n:06}") for n in range(count)]
        _link(file, [folders[n % len(folders)] / names[n] for n in range(count)])
    listing = _find(kind, _url(name, count))
    entries = {}
    for shard in listing.shards:
        stamp, sidecar, *_ = Entry.of(shard, Description([]))
        index_name = entry.index_name.replace("model", pathlib.Path(shard.path).stem)
        entries[shard.path] = entry._replace(stamp=stamp, sidecar=sidecar, index_name=index_name)
    Catalogs(*listing, None).write(entries)


def _write_tfds(folder: pathlib.Path, count: int, model: pathlib.Path) -> None:
    import tensorflow_datasets as tfds

    examples = [{"tokens": tokens.astype(np.int32)} for tokens in _DOCUMENTS]
    features = {"tokens": tfds.features.Tensor(shape=(128,), dtype=np.int32)}
    builder = write_dataset(model, {"train": examples}, features=features, shards=1)
    model = pathlib.Path(builder.data_dir)
    _index(model)
    digits = max(len(str(count)), 5)
    for file in model.glob("**/*-00000-of-00001*"):
        rest = str(file.relative_to(model))
        numbers = (f"{n:0{digits}}-of-{count:0{digits}}" for n in range(count))
        _link(file, [folder / rest.replace("00000-of-00001", number) for number in numbers])
    info = json.loads((model / "dataset_info.json").read_text())
    (split,) = info["splits"]
    split["shardLengths"] *= count
    split["numBytes"] = str(int(split["numBytes"]) * count)
    (folder / "dataset_info.json").write_text(json.dumps(info))
    shutil.copy(model / "features.json", folder)


def _write_prepared(folder: pathlib.Path, count: int, model: pathlib.Path) -> None:
    documents = dethost.SequenceSource([{"tokens": _DOCUMENTS.ravel()}])
    documents.prepare(model, pack=dethost.Packing(128, overflow="split"))
    original, copy = Folder(str(model)), Folder(str(folder))
    header = original.header()
    (summary,) = original.manifest(header)
    first = pathlib.Path(original.shard_path(header, 0))
    header = dataclasses.replace(header, size=count * header.run)
    _link(first, [pathlib.Path(copy.shard_path(header, n)) for n in range(count)])
    copy.begin(header)
    copy.finish(header, [summary] * count)


def write(address: str, name: str, count: int) -> None:
    bucket.use(address)
    folder = _folder(name, count)
    done = folder.with_suffix(".done")
    if done.exists():
        return
    shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory() as model:
        if name in KINDS:
            _write_loose(name, count, pathlib.Path(model))
        else:
            (_write_tfds if name == "TFDS" else _write_prepared)(folder, count, pathlib.Path(model))
    done.touch()


def source_of(name: str, count: int) -> Any:
    url = _url(name, count)
    if name == "TFDS":
        return dethost.TfdsSource(url, "train")
    options = KINDS[name].options if name in KINDS else None
    return dethost.FileSource(url) if options is None else dethost.TokenSource(url, **options)


@contextlib.contextmanager
def _new_host(address: str) -> Iterator[None]:
    bucket.use(address)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["DETHOST_CACHE_DIR"] = cache
        # The client's imports and its first connection are no part of opening.
        store_for("s3://opening").stat_if_exists(["s3://opening/none"])
        yield


@contextlib.contextmanager
def _timing_listings(seconds: list[float]) -> Iterator[None]:
    """Adds the CPU time of fetching and parsing each page of a listing."""
    pages_of = RemoteStore._pages

    def timed(*arguments: Any) -> Iterator[Any]:
        started = time.process_time()
        for page in pages_of(*arguments):
            seconds.append(time.process_time() - started)
            yield page
            started = time.process_time()

    with mock.patch.object(RemoteStore, "_pages", timed):
        yield


def _open(address: str, name: str, count: int, requests: Callable[[], int]) -> list[float]:
    listings: list[float] = []
    with _new_host(address), _timing_listings(listings):
        before, started, memory = requests(), time.process_time(), megabytes("VmHWM")
        loader = dethost.Loader(source_of(name, count), global_batch_size=_HOSTS * _ROWS, seed=0)
        seconds, grown = time.process_time() - started, megabytes("VmHWM") - memory
        opened, listing = requests(), sum(listings)
        loader.batch(_STEP, host_id=_HOSTS - 1, host_count=_HOSTS)
        return [opened - before, seconds - listing, listing, grown, (requests() - opened) / _ROWS]


def _pack(address: str, name: str, count: int, requests: Callable[[], int]) -> float:
    with _new_host(address):
        before = requests()
        dethost.Loader(source_of(name, count).pack(2048), global_batch_size=_HOSTS * _ROWS, seed=0)
        return (requests() - before) / count


def _indexing_seconds(cores: int, folder: pathlib.Path) -> float:
    os.environ["LOKY_MAX_CPU_COUNT"] = str(cores)
    with tempfile.TemporaryDirectory() as target:
        return seconds_of(partial(_index, folder, "--index-dir", target))


def _indexing() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        model, folder = pathlib.Path(temporary, "model"), pathlib.Path(temporary, "data")
        model.write_text((json.dumps({"text": "word " * 100}) + "\n") * 64_000)
        _link(model, [folder / f"{n}.jsonl" for n in range(64)])
        size = 64 * model.stat().st_size / 1e6
        counts = sorted({1, len(os.sched_getaffinity(0))})
        rows = [[n, figure(size / fresh(partial(_indexing_seconds, n, folder)))] for n in counts]
    table("`dethost index` of 2 GB of JSON Lines on a disk", ["Cores", "MB a second"], rows)


def _in_child(task: Callable[..., Any], counts: bucket.Counts) -> Any:
    """Runs a task in a new process that can read the server's count."""
    context = multiprocessing.get_context("spawn")
    results = context.SimpleQueue()
    process = context.Process(target=_report, args=(task, counts, results))
    process.start()
    process.join()
    assert process.exitcode == 0
    return results.get()


def _report(task: Callable[..., Any], counts: bucket.Counts, results: Any) -> None:
    if "TFDS" in task.args:  # Its import is no part of opening.
        importlib.import_module("tensorflow")
        importlib.import_module("tensorflow_datasets.public_api")
    logging.disable(logging.WARNING)  # The files are all alike, and the shuffle is a full one.
    results.put(task(lambda: counts.requests))


def run(runs: int, count: int = FILES, names: list[str] = NAMES) -> None:
    with bucket.server() as (address, counts):
        rows = []
        for name in names:
            fresh(partial(write, address, name, count))
            results = [_in_child(partial(_open, address, name, count), counts) for _ in range(runs)]
            requests, *figures = np.median(results, axis=0)
            rows.append([name, int(requests), *map(figure, figures)])
        header = ["Files", "Requests", "CPU s", "The listing's CPU s", "MB", "Then requests a row"]
        table(f"Opening {count:,} files, up to a Loader", header, rows)
        rows = []
        for name in {"Megatron", "Tokens with `eos_id`"}.intersection(names):
            fresh(partial(write, address, name, 1000))
            rows.append([name, figure(_in_child(partial(_pack, address, name, 1000), counts))])
        table("Opening and packing 1,000 files", ["Files", "Requests for each"], sorted(rows))


SECTIONS = {"many-files": run, "indexing": lambda runs: _indexing()}
