"""Reading from an S3 server on loopback, with and without a delay on each request."""

import os
from functools import partial

import dethost
from benchmarks import pipelines as p
from benchmarks.data import ROOT, prepared
from benchmarks.harness import consume, figure, fresh, rate, ratios, spread, table
from dethost import cli
from tests import s3_server

_DELAY = 0.03


def _batches(url: str, environment: dict[str, str], shuffle: object, **more: int) -> p.Batches:
    os.environ.clear()
    os.environ.update(environment)
    source = dethost.TfdsSource(url, "train")
    loader = dethost.Loader(source, global_batch_size=p.BATCH, seed=0, shuffle=shuffle, **more)
    return loader.iterate(host_id=0, host_count=1)


def _rate(*settings: object) -> float:
    return rate(_batches(*settings), 9)


def _epoch(*settings: object) -> None:
    consume(_batches(*settings, num_epochs=1), 10**6)


def run(runs: int) -> None:
    directory = fresh(partial(prepared, "tokens"))
    stored = sum(path.stat().st_size for path in directory.glob("*.tfrecord-*"))
    with s3_server.serve() as proxy:
        os.environ["DETHOST_CACHE_DIR"] = str(ROOT / "cache")
        url = proxy.upload(directory, "tokens")
        cli.main(["index", url])
        rows = []
        for shuffle in (dethost.BlockShuffle(), True):
            rates: dict[float, list[float]] = {0: [], _DELAY: []}
            for _ in range(runs):
                for proxy.delay in rates:
                    rates[proxy.delay] += [fresh(partial(_rate, url, dict(os.environ), shuffle))]
            name = "`True`" if shuffle is True else "`BlockShuffle()`"
            rows.append([name, *map(spread, rates.values()), ratios(rates[_DELAY], rates[0])])
        header = ["`shuffle=`", "No delay", "30 ms a request", "Ratio"]
        table("Examples a second from S3", header, rows)
        proxy.reset()
        fresh(partial(_epoch, url, dict(os.environ), dethost.BlockShuffle()))
        fetched = sum(request["bytes"] for request in proxy.log)
    print(
        f"\nAn epoch under `BlockShuffle()` fetched {fetched / stored:.3f} times the split's "
        f"bytes, in one request for each {figure(200_000 / len(proxy.log))} records."
    )
