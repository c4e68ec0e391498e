"""Files behind fsspec URLs, read with concurrent ranged requests."""

import asyncio
import errno
import functools
import hashlib
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeVar

import fsspec
import fsspec.asyn
import fsspec.config
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

from dethost import arguments
from dethost.errors import ArgumentError, DataError
from dethost.storage.stores import Ranges, Stamp, changed, shown, unreadable
from dethost.workers import result_of

T = TypeVar("T")

_REQUESTS_AT_ONCE = 32
_SLOWEST_BYTES_PER_SECOND = 500_000
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_VERSION_FIELDS = ("ETag", "etag", "generation", "mtime", "LastModified", "created")


class _ShortBodyError(OSError):
    pass


class RemoteStore:
    """Retries passing faults within a deadline, and fails at once on lasting ones."""

    is_remote = True

    def __init__(self, url: str) -> None:
        self._protocol = url.split(":")[0]
        self._deadline = arguments.from_environment("DETHOST_REMOTE_DEADLINE", 60)
        self._stall = max(self._deadline / 6, 2)
        # gcsfs retries on its own and cannot be told not to, so its errors are final.
        self._client_retries = _EXTRAS.get(self._protocol) == "gcs"
        if self._client_retries:
            self._stall = self._deadline / 2
        self._blocking = self._connect(url)
        self._files = self._blocking
        if not self._files.async_impl:
            self._files = AsyncFileSystemWrapper(self._files, asynchronous=False)
        self._slots = asyncio.Semaphore(_REQUESTS_AT_ONCE)

    def _connect(self, url: str) -> Any:
        extra = _EXTRAS.get(self._protocol)
        options: dict[str, Any] = {}
        if extra == "s3":
            options["config_kwargs"] = {
                "max_pool_connections": _REQUESTS_AT_ONCE,
                **fsspec.config.conf.get("s3", {}).get("config_kwargs", {}),
                "retries": {"total_max_attempts": 1},
            }
            # fsspec keeps one instance for each set of options, so this is not the user's.
            options["use_listings_cache"] = False
        try:
            files, _ = fsspec.core.url_to_fs(url, **options)
        except (ImportError, ValueError) as error:
            cure = f" Install dethost with its extra [{extra}]." if extra else ""
            raise ArgumentError(shown(f"{url} cannot be opened: {error}.{cure}")) from None
        if extra == "s3":
            files.retries = 1
        return files

    def stamps(self, paths: Sequence[str]) -> list[Stamp]:
        async def stamp(path: str) -> Stamp:
            self._blocking.invalidate_cache(path)
            info = await self._request(path, lambda: self._files._info(path))
            version = next((info[field] for field in _VERSION_FIELDS if field in info), "")
            digest = hashlib.sha256(str(version).encode()).digest()
            return Stamp(int(info["size"]), int.from_bytes(digest[:8], "little"))

        return _run(stamp, paths)

    def read(self, files: Sequence[Ranges]) -> bytes:
        async def fetch(path: str, size: int, start: int, length: int) -> bytes:
            body = await self._files._cat_file(path, start=start, end=start + length)
            if len(body) == length:
                return bytes(body)
            if (await self._files._info(path))["size"] != size:
                raise changed(path)
            raise _ShortBodyError(f"the server sent {len(body)} of {length} bytes")

        async def read(job: tuple[str, int, int, int]) -> bytes:
            return bytes(await self._request(job[0], functools.partial(fetch, *job), job[3]))

        jobs = [
            (file.path, file.size, start, length)
            for file in files
            for start, length in zip(file.starts, file.lengths, strict=True)
        ]
        return b"".join(_run(read, jobs))

    def read_optional(self, paths: Sequence[str]) -> list[bytes | None]:
        async def read(path: str) -> bytes | None:
            try:
                return bytes(await self._request(path, lambda: self._files._cat_file(path)))
            except _MissingError:
                return None

        return _run(read, paths)

    def find(self, folder: str, name: str) -> list[str]:
        async def listing(_: None) -> list[str]:
            try:
                return list(
                    await self._request(folder, lambda: self._files._find(folder, maxdepth=3))
                )
            except _MissingError:
                return []

        root = fsspec.core.strip_protocol(folder)
        paths = [path.removeprefix(root).lstrip("/") for path in _run(listing, [None])[0]]
        return [path for path in paths if path.endswith(f"/{name}")]

    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        content = b"".join(chunks)

        async def put() -> None:
            if self._protocol not in _EXTRAS:  # Object stores have no folders.
                await self._files._makedirs(path.rsplit("/", 1)[0], exist_ok=True)
            await self._files._pipe_file(path, content)

        _run(lambda _: self._request(path, put, len(content)), [path])

    async def _request(self, path: str, call: Callable[[], Awaitable[Any]], length: int = 0) -> Any:
        async with self._slots:
            transfer = length / _SLOWEST_BYTES_PER_SECOND
            deadline, pause = time.monotonic() + self._deadline + transfer, 0.1
            while True:
                try:
                    limit = min(self._stall + transfer, deadline - time.monotonic())
                    return await asyncio.wait_for(call(), limit)
                except DataError:
                    raise
                except Exception as error:
                    # The client's error may hold a signed URL, so it is not chained.
                    if isinstance(error, FileNotFoundError):
                        raise _MissingError(str(unreadable(path, error))) from None
                    if not self._may_pass(error):
                        raise unreadable(path, error) from None
                    if time.monotonic() + 2 * pause > deadline:
                        raise DataError(
                            f"{unreadable(path, error)} (still failing after {self._deadline} s, "
                            "which DETHOST_REMOTE_DEADLINE sets)"
                        ) from None
                # Jitter keeps the hosts of a pod from coming back to a throttled store together.
                await asyncio.sleep(pause * random.SystemRandom().uniform(0.5, 1.5))
                pause = min(2 * pause, self._deadline / 12)

    def _may_pass(self, error: Exception) -> bool:
        if isinstance(error, TimeoutError | _ShortBodyError):
            return True
        if self._client_retries:
            return False
        response = getattr(error.__cause__, "response", None)
        status, code = getattr(error, "status", None), None
        if isinstance(response, dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
            code = response.get("Error", {}).get("Code")
        if isinstance(status, int):
            return status >= 500 or status in (408, 429) or code == "RequestTimeout"
        return _is_network_fault(error)


class _MissingError(DataError):
    pass


def _is_network_fault(error: Exception) -> bool:
    # The clients' classes share no base, and importing them here would make each one required.
    kinds = {kind.__name__ for kind in type(error).__mro__}
    return getattr(error, "errno", None) in (errno.EIO, errno.EBUSY) or not kinds.isdisjoint(
        {
            "ClientConnectionError",
            "ClientPayloadError",
            "ConnectionError",
            "HTTPClientError",
            "IncompleteReadError",
            "ResponseParserError",
        }
    )


def _run(request: Callable[[Any], Awaitable[T]], items: Sequence[Any]) -> list[T]:
    """Makes a request for each item, all at once, and gives up on the rest when one fails."""

    async def gather() -> list[T]:
        tasks = [asyncio.ensure_future(request(item)) for item in items]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    future = asyncio.run_coroutine_threadsafe(gather(), fsspec.asyn.get_loop())
    try:
        return result_of(future)
    finally:
        future.cancel()
