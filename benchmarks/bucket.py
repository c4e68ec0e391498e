"""Packed rows from an S3 server on loopback that only waits, counts and sends."""

import asyncio
import bisect
import contextlib
import ctypes
import http
import multiprocessing
import os
import pathlib
import socket
import stat
import time
import urllib.parse
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any
from xml.sax.saxutils import escape

import numpy as np

import dethost
from benchmarks import mixtures as m
from benchmarks.corpus import written
from benchmarks.data import ROOT
from benchmarks.harness import consume, fresh, in_turn, rate, ratios, spread, table
from dethost.storage.fsspec_client import REQUESTS_AT_ONCE

_DELAY, _SECONDS = 0.03, 9
_ROW_BYTES = 4400
# With fewer, the rows of a task would often be neighbours, and share a request.
_DOCUMENTS = 200_000
_PAGE = 1000


class Counts(ctypes.Structure):
    """What the server has seen. `listings` and `heads` are among the `requests`.

    `bytes` are those of files that it has sent, and `peak` the most requests that have waited.
    """

    _fields_ = [(x, ctypes.c_int64) for x in ("requests", "listings", "heads", "bytes", "peak")]

    def reset(self) -> None:
        self.requests = self.listings = self.heads = self.bytes = self.peak = 0


def _response(status: int, body: bytes = b"", fields: str = "", length: int = 0) -> bytes:
    line = f"HTTP/1.1 {status} {http.HTTPStatus(status).phrase}"
    return f"{line}\r\nContent-Length: {length or len(body)}\r\n{fields}\r\n".encode() + body


def _etag(status: os.stat_result) -> str:
    return f'"{status.st_ino:x}-{status.st_mtime_ns:x}"'


class _Buckets:
    """Answers S3's requests from a folder, whose subfolders are the buckets."""

    def __init__(self, root: str, counts: Counts) -> None:
        self.root = root
        self.counts = counts
        self.waiting = 0
        self._keys: dict[tuple[str, bool], list[str]] = {}

    def answer(self, method: str, target: str, fields: dict[str, str], body: bytes) -> bytes:
        self.counts.requests += 1
        key, _, query = target.partition("?")
        path = self.root + urllib.parse.unquote(key)
        if "list-type" in query:
            self.counts.listings += 1
            return _response(200, self._list(path, dict(urllib.parse.parse_qsl(query))))
        if method == "PUT":
            return self._put(path, fields, body)
        self.counts.heads += method == "HEAD"
        try:
            status = os.stat(path)
        except OSError:
            return _response(404)
        if stat.S_ISDIR(status.st_mode):
            return _response(404 if "/" in key.strip("/") else 200)
        version = f"ETag: {_etag(status)}\r\nLast-Modified: Mon, 01 Jan 2024 00:00:00 GMT\r\n"
        if fields.get("if-match", _etag(status)) != _etag(status):
            return _response(412)
        if method == "HEAD":
            return _response(200, b"", version, status.st_size)
        first, last = 0, status.st_size - 1
        if "range" in fields:
            first, wanted = map(int, fields["range"].partition("=")[2].split("-"))
            last = min(last, wanted)
            if first > last:
                return _response(416)
            version += f"Content-Range: bytes {first}-{last}/{status.st_size}\r\n"
        descriptor = os.open(path, os.O_RDONLY)
        content = os.pread(descriptor, last + 1 - first, first)
        os.close(descriptor)
        self.counts.bytes += len(content)
        return _response(206 if "range" in fields else 200, content, version)

    def _put(self, path: str, fields: dict[str, str], body: bytes) -> bytes:
        if "if-none-match" in fields and os.path.exists(path):
            return _response(412)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        pathlib.Path(path).unlink(missing_ok=True)  # It may be a hard link.
        pathlib.Path(path).write_bytes(body)
        return _response(200, b"", f"ETag: {_etag(os.stat(path))}\r\n")

    def _list(self, bucket: str, query: dict[str, str]) -> bytes:
        prefix = query.get("prefix", "")
        folder = prefix[: prefix.rfind("/") + 1]
        listing = f"{bucket}/{folder}", "delimiter" not in query
        if "continuation-token" not in query:
            self._keys[listing] = sorted(folder + name for name in _names(*listing))
        keys = self._keys[listing]
        after = query.get("continuation-token") or query.get("start-after", "")
        first = max(bisect.bisect_right(keys, after), bisect.bisect_left(keys, prefix))
        count = min(int(query.get("max-keys", _PAGE)), _PAGE)
        page = [key for key in keys[first : first + count + 1] if key.startswith(prefix)]
        parts = [f"<IsTruncated>{str(len(page) > count).lower()}</IsTruncated>"]
        if len(page) > count:
            page.pop()
            parts.append(f"<NextContinuationToken>{escape(page[-1])}</NextContinuationToken>")
        for key in page:
            if key.endswith("/"):
                parts.append(f"<CommonPrefixes><Prefix>{escape(key)}</Prefix></CommonPrefixes>")
                continue
            status = os.stat(f"{bucket}/{key}")
            parts.append(
                f"<Contents><Key>{escape(key)}</Key><Size>{status.st_size}</Size>"
                f"<LastModified>2024-01-01T00:00:00.000Z</LastModified>"
                f"<ETag>{_etag(status)}</ETag></Contents>"
            )
        return f"<ListBucketResult>{''.join(parts)}</ListBucketResult>".encode()


def _names(folder: str, is_deep: bool) -> Iterator[str]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir() and is_deep:
                yield from (f"{entry.name}/{name}" for name in _names(entry.path, is_deep))
            else:
                yield f"{entry.name}/" if entry.is_dir() else entry.name


class _Connection(asyncio.Protocol):
    def __init__(self, buckets: _Buckets, delay: float) -> None:
        self._buckets = buckets
        self._delay = delay
        self._received = bytearray()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._received += data
        end = self._received.find(b"\r\n\r\n")
        if end < 0:
            return
        request, *lines = self._received[:end].decode().split("\r\n")
        fields = {name.lower(): value for name, _, value in (x.partition(": ") for x in lines)}
        if len(self._received) < end + 4 + int(fields.get("content-length", 0)):
            if "expect" in fields and len(self._received) == end + 4:
                self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            return
        body = bytes(self._received[end + 4 :])
        self._received.clear()
        self._buckets.waiting += 1
        self._buckets.counts.peak = max(self._buckets.counts.peak, self._buckets.waiting)
        method, target, _ = request.split()
        asyncio.get_running_loop().call_later(self._delay, self._send, method, target, fields, body)

    def _send(self, *request: Any) -> None:
        self._buckets.waiting -= 1
        self._transport.write(self._buckets.answer(*request))


def _serve(listening: socket.socket, root: str, delay: float, counts: Counts) -> None:
    async def main() -> None:
        connection = partial(_Connection, _Buckets(root, counts), delay)
        loop = asyncio.get_running_loop()
        await (await loop.create_server(connection, sock=listening, backlog=1024)).serve_forever()

    asyncio.run(main())


@contextlib.contextmanager
def server(root: pathlib.Path = ROOT, delay: float = _DELAY) -> Iterator[tuple[str, Counts]]:
    """Serves `root / "b" / "key"` as `s3://b/key`. Yields the address for `use`, and the counts.

    A file's ETag comes from its inode and time, so hard links make many equal files cheaply.
    """
    context = multiprocessing.get_context("spawn")
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listening:
        counts = context.RawValue(Counts)
        arguments = listening, str(root), delay, counts
        process = context.Process(target=_serve, args=arguments, daemon=True)
        process.start()
        try:
            yield f"http://127.0.0.1:{listening.getsockname()[1]}", counts
        finally:
            process.kill()


def use(address: str) -> None:
    """Sets the environment so that this process's S3 clients reach that server and nothing else."""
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


def stored_rows() -> pathlib.Path:
    def write(folder: pathlib.Path) -> None:
        source = dethost.TokenSource(m.token_files("0", _DOCUMENTS))
        packing = dethost.Packing(m.LENGTH, overflow="split")
        source.prepare(folder / "a", lambda x: {"tokens": x["tokens"].astype("u2")}, pack=packing)

    return written("bucket-rows", write) / "a"


def batches(address: str, start: str) -> Any:
    use(address)
    source = dethost.FileSource(start + _key(stored_rows()))
    loader = dethost.Loader(source, global_batch_size=m.BATCH, seed=0)
    return loader.iterate(host_id=0, host_count=1)


def _loader(address: str, start: str) -> float:
    return rate(batches(address, start), _SECONDS)


async def _bare(read: Callable[[str, int], Awaitable[bytes]], at_once: int) -> float:
    keys = [_key(path) for path in stored_rows().glob("shard-*")]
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


def _s3fs(address: str, at_once: int) -> float:
    import fsspec.asyn

    use(address)
    files = fsspec.filesystem("s3", config_kwargs={"max_pool_connections": at_once})

    def read(key: str, start: int) -> Awaitable[bytes]:
        return files._cat_file(key, start=start, end=start + _ROW_BYTES)

    return fsspec.asyn.sync(files.loop, _bare, read, at_once)


def _aiohttp(address: str) -> float:
    import aiohttp

    async def main() -> float:
        async with aiohttp.ClientSession() as session:

            async def read(key: str, start: int) -> bytes:
                wanted = {"Range": f"bytes={start}-{start + _ROW_BYTES - 1}"}
                async with session.get(f"{address}/{key}", headers=wanted) as response:
                    return await response.read()

            return await _bare(read, REQUESTS_AT_ONCE)

    return asyncio.run(main())


def _epoch(address: str) -> None:
    use(address)
    source = dethost.FileSource("s3://" + _key(stored_rows()))
    loader = dethost.Loader(source, global_batch_size=m.BATCH, seed=0, num_epochs=1)
    consume(loader.iterate(host_id=0, host_count=1), len(source))


def run(runs: int) -> None:
    row_count = len(dethost.FileSource(fresh(stored_rows)))
    with server() as (address, counts):
        bare = {f"s3fs, {n} at once": partial(_s3fs, address, n) for n in (32, 64, 128, 256)}
        tasks = {
            "s3": partial(_loader, address, "s3://"),
            **bare,
            "http": partial(_loader, address, f"{address}/"),
            "aiohttp": partial(_aiohttp, address),
        }
        rates = in_turn(tasks, runs)
        counts.reset()
        fresh(partial(_epoch, address))
    best = max(bare, key=lambda name: np.median(rates[name]))
    rows = [
        [
            f"`{own}://`",
            spread(rates[own]),
            peer,
            spread(rates[peer]),
            ratios(rates[own], rates[peer]),
        ]
        for own, peer in [("s3", best), ("http", "aiohttp")]
    ]
    table("Rows a second from a bucket", ["URL", "Loader", "Client", "Bare reads", "Ratio"], rows)
    print(
        f"\nAn epoch from S3 took {counts.requests / row_count:.3f} requests a row, of which at "
        f"most {counts.peak} waited at once."
    )
