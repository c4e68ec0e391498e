"""WebDataset shards of JPEGs with captions, which are not decoded, from a disk and from S3."""

import io
import itertools
import pathlib
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

import dethost
from benchmarks import bucket
from benchmarks.corpus import written
from benchmarks.data import ROOT
from benchmarks.harness import fresh, in_turn, rate, ratios, spread, table
from dethost import cli

_SHARDS = 16
_EXAMPLES_PER_SHARD = 2000
_BATCH = 256
_BUFFER = 1000
_SECONDS = 4
# On one host, two of the default windows would take more than `max_buffer_bytes`.
_BLOCKS = dethost.BlockShuffle(window=1)
_DOWNLOADS_AT_ONCE = (8, 32)
_PIECE = 4 << 20


def _write(folder: pathlib.Path) -> None:
    import webdataset
    from PIL import Image

    random = np.random.default_rng(0)
    jpegs = []
    for side in random.integers(190, 250, 500):  # Noise of this size takes 30 KB on average.
        file = io.BytesIO()
        Image.fromarray(random.integers(256, size=(side, side, 3), dtype="u1")).save(file, "JPEG")
        jpegs.append(file.getvalue())
    for shard in range(_SHARDS):
        with webdataset.TarWriter(str(folder / f"{shard:05}.tar")) as writer:
            for number in range(_EXAMPLES_PER_SHARD):
                jpeg = jpegs[random.integers(len(jpegs))]
                key = f"{shard:05}{number:04}"
                writer.write({"__key__": key, "jpg": jpeg, "txt": f"A picture of noise, {key}."})
    cli.main(["index", str(folder)])
    # A catalog holds for the disk or for the bucket, and would draw a warning on the other.
    next(folder.glob("dethost_index/_catalog-*")).unlink()


def shards() -> list[pathlib.Path]:
    return sorted(written("tars", _write).glob("*.tar"))


def batches(files: Any, shuffle: Any) -> Any:
    source = dethost.FileSource(files)
    loader = dethost.Loader(source, global_batch_size=_BATCH, seed=0, shuffle=shuffle)
    return loader.iterate(host_id=0, host_count=1)


def _from_disk() -> float:
    return rate(batches(shards(), True), _SECONDS)


def _webdataset() -> float:
    import webdataset

    dataset = webdataset.WebDataset(list(map(str, shards())), shardshuffle=_SHARDS)
    stream = dataset.shuffle(_BUFFER).to_tuple("__key__", "jpg", "txt").batched(_BATCH).repeat()
    return rate(iter(stream), _SECONDS, lambda batch: len(batch[0]))


def _from_bucket(address: str) -> float:
    bucket.use(address)
    url = f"s3://{shards()[0].parent.relative_to(ROOT)}"
    return rate(batches(url, _BLOCKS), _SECONDS)


def _download(address: str, at_once: int) -> float:
    """Returns the examples a second in shards that obstore only fetches, in pieces of 4 MiB."""
    from obstore.store import S3Store

    bucket.use(address)
    name, folder = shards()[0].parent.relative_to(ROOT).parts
    store = S3Store(name, client_options={"allow_http": True})
    sizes = {f"{folder}/{path.name}": path.stat().st_size for path in shards()}
    pieces = itertools.cycle([(key, x) for key in sizes for x in range(0, sizes[key], _PIECE)])

    def keep_downloading(until: float) -> int:
        count = 0
        while time.perf_counter() < until:
            key, start = next(pieces)
            count += len(store.get_range(key, start=start, end=min(start + _PIECE, sizes[key])))
        return count

    with ThreadPoolExecutor(at_once) as pool:
        for length in (_SECONDS / 3, _SECONDS):
            started = time.perf_counter()
            fetched = sum(pool.map(keep_downloading, [started + length] * at_once))
            seconds = time.perf_counter() - started
    return fetched / sum(sizes.values()) * _SHARDS * _EXAMPLES_PER_SHARD / seconds


def run(runs: int) -> None:
    fresh(shards)
    with bucket.server() as (address, _):
        downloads = {
            f"downloading with obstore, {count} requests at once": partial(
                _download, address, count
            )
            for count in _DOWNLOADS_AT_ONCE
        }
        tasks = {
            "A disk, fully shuffled": _from_disk,
            f"`webdataset` with a buffer of {_BUFFER:,}": _webdataset,
            "S3 with 30 ms of delay, `BlockShuffle(window=1)`": partial(_from_bucket, address),
        }
        rates = in_turn({**tasks, **downloads}, runs)
    disk, package, remote = tasks
    best = max(downloads, key=lambda name: np.median(rates[name]))
    rows = [
        [own, spread(rates[own]), peer, spread(rates[peer]), ratios(rates[own], rates[peer])]
        for own, peer in [(disk, package), (remote, best)]
    ]
    header = ["From", "Loader", "Peer", "Its rate", "Ratio"]
    table("Examples a second from tars of 30 KB JPEGs with captions", header, rows)
