"""Packed rows from an S3 server on loopback that only waits and sends, and so is no limit."""

import asyncio
import contextlib
import http
import multiprocessing
import os
import pathlib
import socket
import time
import urllib.parse
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import dethost
from benchmarks import mixtures as m
from benchmarks.data import ROOT
from benchmarks.harness import fresh, in_turn, rate, ratios, spread, table
from dethost.storage.remote import REQUESTS_AT_ONCE

_DELAY, _SECONDS = 0.03, 9
_ROW_BYTES = 12 * m.LENGTH + 4


def _answer(head: list[str]) -> bytes:
    method, target, _ = head[0].split()
    path = ROOT / urllib.parse.unquote(urllib.parse.urlsplit(target).path).lstrip("/")
    status, body, size, more = http.HTTPStatus.NOT_FOUND, b"", 0, ""
    if "list-type" in target:
        status, body = http.HTTPStatus.OK, b"<ListBucketResult></ListBucketResult>"
    elif path.is_file():
        status, size = http.HTTPStatus.OK, path.stat().st_size
        first, last = 0, size - 1
        for line in head:
            if line.lower().startswith("range:"):
                first, last = map(int, line.partition("=")[2].split("-"))
                status, more = (
                    http.HTTPStatus(206),
                    f"Content-Range: bytes {first}-{last}/{size}\r\n",
                )
        if method == "GET":
            with path.open("rb", buffering=0) as file:
                body = os.pread(file.fileno(), last + 1 - first, first)
    length = size if method == "HEAD" else len(body)
    fields = f'Content-Length: {length}\r\nETag: "1"\r\n{more}\r\n'
    return f"HTTP/1.1 {status.value} {status.phrase}\r\n{fields}".encode() + body


def _serve(listening: socket.socket, peak: Any) -> None:
    waiting = 0

    async def connected(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        nonlocal waiting
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while head := await reader.readuntil(b"\r\n\r\n"):
                waiting += 1
                peak.value = max(peak.value, waiting)
                await asyncio.sleep(_DELAY)
                waiting -= 1
                writer.write(_answer(head.decode().split("\r\n")))
        writer.close()

    async def main() -> None:
        await (await asyncio.start_server(connected, sock=listening)).serve_forever()

    asyncio.run(main())


@contextlib.contextmanager
def server() -> Iterator[tuple[str, Any]]:
    """Yields its address, and the most requests that it has held at once."""
    context = multiprocessing.get_context("spawn")
    with socket.create_server(("127.0.0.1", 0)) as listening:
        peak = context.RawValue("i")
        process = context.Process(target=_serve, args=(listening, peak), daemon=True)
        process.start()
        try:
            yield f"http://127.0.0.1:{listening.getsockname()[1]}", peak
        finally:
            process.kill()


def _use(address: str) -> None:
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=address,
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        no_proxy="127.0.0.1",
    )


def _key(path: pathlib.Path) -> str:
    return str(path.relative_to(ROOT))


def batches(address: str, start: str) -> Any:
    _use(address)
    sources = {x: dethost.FileSource(start + _key(m.rows(x))) for x in m.WEIGHTS}
    loader = dethost.Loader(dethost.Mixture(sources, m.WEIGHTS), global_batch_size=m.BATCH, seed=0)
    return loader.iterate(host_id=0, host_count=1)


def _loader(address: str, start: str) -> float:
    return rate(batches(address, start), _SECONDS)


async def _bare(read: Callable[[str, int], Awaitable[bytes]], at_once: int) -> float:
    keys = [_key(path) for x in m.WEIGHTS for path in m.rows(x).glob("shard-*")]
    random, count = np.random.default_rng(0), 0

    async def keep_reading(until: float) -> None:
        nonlocal count
        while time.perf_counter() < until:
            body = await read(keys[random.integers(len(keys))], int(random.integers(1 << 20)))
            count += len(body) // _ROW_BYTES

    for length in (_SECONDS / 3, _SECONDS):
        count, started = 0, time.perf_counter()
        await asyncio.gather(*(keep_reading(started + length) for _ in range(at_once)))
    return count / (time.perf_counter() - started)


def _s3fs(address: str) -> float:
    import fsspec.asyn

    _use(address)
    files = fsspec.filesystem("s3", config_kwargs={"max_pool_connections": REQUESTS_AT_ONCE})

    def read(key: str, start: int) -> Awaitable[bytes]:
        return files._cat_file(key, start=start, end=start + _ROW_BYTES)

    return fsspec.asyn.sync(files.loop, _bare, read, REQUESTS_AT_ONCE)


def _aiohttp(address: str, at_once: int = REQUESTS_AT_ONCE) -> float:
    import aiohttp

    async def main() -> float:
        async with aiohttp.ClientSession() as session:

            async def read(key: str, start: int) -> bytes:
                wanted = {"Range": f"bytes={start}-{start + _ROW_BYTES - 1}"}
                async with session.get(f"{address}/{key}", headers=wanted) as response:
                    return await response.read()

            return await _bare(read, at_once)

    return asyncio.run(main())


def run(runs: int) -> None:
    fresh(partial(m.write_all, ["prepared rows"]))
    with server() as (address, peak):
        tasks = {
            "s3": partial(_loader, address, "s3://"),
            "s3fs": partial(_s3fs, address),
            "http": partial(_loader, address, f"{address}/"),
            "aiohttp": partial(_aiohttp, address),
        }
        rates, most = in_turn(tasks, runs), peak.value
        roomy = fresh(partial(_aiohttp, address, 3 * REQUESTS_AT_ONCE))
    rows = [
        [
            f"`{own}://`",
            spread(rates[own]),
            peer,
            spread(rates[peer]),
            ratios(rates[own], rates[peer]),
        ]
        for own, peer in [("s3", "s3fs"), ("http", "aiohttp")]
    ]
    table("Rows a second from a bucket", ["URL", "Loader", "Client", "Bare reads", "Ratio"], rows)
    print(
        f"\nAt most {most} requests waited. With three times as many, the server gave {roomy:.0f}."
    )
