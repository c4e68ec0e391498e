"""Files behind fsspec URLs, read with concurrent ranged requests."""

import asyncio
import contextlib
import email.utils
import errno
import functools
import hashlib
import math
import os
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import fsspec
import fsspec.asyn
import fsspec.config
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

from dethost.errors import ArgumentError, DataError
from dethost.storage.store import (
    FileVersion,
    ForbiddenError,
    MissingError,
    OnForbidden,
    Ranges,
    changed,
    redact_url,
    unreadable,
)
from dethost.util import arguments
from dethost.util.threads import result_of

REQUESTS_AT_ONCE = 32

_KINDS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "http": "http", "https": "http"}
# GCS's etag also changes with an object's metadata, and its generation only with the content.
_VERSION_FIELDS = (
    *("generation", "ETag", "etag", "Content-MD5", "Digest"),
    *("mtime", "LastModified", "Last-Modified", "created"),
)
# The clients' classes share no base, and importing them here would make each one required.
_NETWORK_FAULTS = {
    "ClientConnectionError",
    "ClientPayloadError",
    "ConnectionError",
    "HTTPClientError",
    "IncompleteReadError",
    "ResponseParserError",
}
_PASSING_CODES = ("RequestTimeout", "ConditionalRequestConflict")


class ShortBodyError(OSError):
    pass


class Client:
    """An asynchronous file system for a URL.

    Attributes:
        can_create: Whether a file can be written on the condition that it is not there.
        stall: The seconds without progress after which an attempt is given up.
        sees_stalls: Whether the client watches its sockets for that, while it reads.
    """

    def __init__(self, url: str, deadline: float) -> None:
        self._kind = _KINDS.get(url.split(":")[0])
        self.has_folders = self._kind not in ("s3", "gcs")
        self.can_create = not self.has_folders
        self.sees_stalls = self._kind in ("s3", "http")
        # gcsfs retries on its own and cannot be told not to, so an attempt takes longer.
        self.stall = deadline / 2 if self._kind == "gcs" else max(deadline / 6, 2)
        try:
            self._blocking, _ = fsspec.core.url_to_fs(url, **self._options())
        except (ImportError, ValueError) as error:
            has_extra = self._kind in ("s3", "gcs")
            hint = f" Install dethost with its extra [{self._kind}]." if has_extra else ""
            raise ArgumentError(redact_url(f"{url} cannot be opened: {error}.{hint}")) from None
        if self._kind == "s3":
            self._blocking.retries = 1
        self.files = self._blocking
        if not self.files.async_impl:
            self.files = AsyncFileSystemWrapper(self.files, asynchronous=False)

    def _options(self) -> dict[str, Any]:
        # fsspec keeps one instance for each set of options, so these are not the user's.
        if self._kind == "s3":
            settings = {
                "max_pool_connections": REQUESTS_AT_ONCE,
                "read_timeout": self.stall,
                **fsspec.config.conf.get("s3", {}).get("config_kwargs", {}),
                "retries": {"total_max_attempts": 1},
            }
            return {"config_kwargs": settings, "use_listings_cache": False}
        if self._kind == "http":
            import aiohttp

            return {"timeout": aiohttp.ClientTimeout(sock_connect=self.stall, sock_read=self.stall)}
        return {}

    async def stamp(self, path: str) -> FileVersion:
        self._blocking.invalidate_cache(path)
        try:
            info = await self.files._info(path)
        except FileNotFoundError as error:
            # For HTTP, fsspec wraps any failure in this error.
            cause = error.__cause__
            if self._kind == "http" and cause and _status(cause) != 404:
                raise cause from None
            raise
        if info.get("type") == "directory" or _is_index_page(path, info):
            return FileVersion(0, 0, is_folder=True)
        if info["size"] is None:
            raise OSError("the server does not tell its size (Content-Length)")
        return _stamp(info)

    async def children(self, folder: str) -> dict[str, bool]:
        # Not `_find` or `_walk`, which take a folder that fails for an empty one.
        self._blocking.invalidate_cache(folder)
        entries = await self.files._ls(folder, detail=True)
        root = fsspec.core.strip_protocol(folder).strip("/")
        children: dict[str, bool] = {}
        for entry in entries:
            parent, _, name = entry["name"].strip("/").rpartition("/")
            if parent == root:
                children[name] = children.get(name) or entry["type"] == "directory"
        return children

    async def create(self, path: str, content: bytes) -> bool:
        try:
            await self.files._pipe_file(path, content, mode="create")
        except Exception as error:
            status = _status(error) or getattr(error, "code", None)
            if isinstance(error, FileExistsError) or status == 412:
                return False
            raise
        return True

    def may_pass(self, error: Exception) -> bool:
        if isinstance(error, TimeoutError | ShortBodyError):
            return True
        if self._kind == "gcs":  # It has had its retries.
            return False
        if (status := _status(error)) is not None:
            code = _s3_response(error).get("Error", {}).get("Code")
            return status >= 500 or status in (408, 429) or code in _PASSING_CODES
        if getattr(error, "errno", None) in (errno.EIO, errno.EBUSY):
            return True
        return any(kind.__name__ in _NETWORK_FAULTS for kind in type(error).__mro__)

    def is_refusal(self, error: Exception) -> bool:
        if self._kind == "gcs":  # gcsfs has no class for a 403.
            return str(error).startswith("Forbidden")
        return isinstance(error, PermissionError) or _status(error) == 403


def _is_index_page(path: str, info: Mapping[str, Any]) -> bool:
    """Web servers list a folder as a page, at an address that ends with a slash."""
    return info.get("mimetype") == "text/html" and str(info.get("url", path)).endswith("/")


def _s3_response(error: BaseException) -> Mapping[str, Any]:
    response = getattr(error.__cause__, "response", None)
    return response if isinstance(response, dict) else {}


def _status(error: BaseException) -> int | None:
    status = _s3_response(error).get("ResponseMetadata", {}).get("HTTPStatusCode")
    status = status or getattr(error, "status", None)
    return status if isinstance(status, int) else None


def _stamp(info: Mapping[str, Any]) -> FileVersion:
    field = next((field for field in _VERSION_FIELDS if info.get(field)), "")
    digest = hashlib.sha256(str(info.get(field, "")).encode()).digest()
    settled = 0 if field else math.inf
    if field == "Last-Modified":
        # It counts whole seconds, and one more allows for the two clocks.
        date = email.utils.parsedate_tz(info[field])
        settled = email.utils.mktime_tz(date) + 2 if date else math.inf
    return FileVersion(int(info["size"]), int.from_bytes(digest[:8], "little"), settled=settled)


T = TypeVar("T")

_SLOWEST_BYTES_PER_SECOND = 500_000


class RemoteStore:
    """Retries passing faults within a deadline, and fails at once on lasting ones."""

    is_remote = True

    def __init__(self, url: str) -> None:
        self._url = url
        self._deadline = arguments.from_environment("DETHOST_REMOTE_DEADLINE", 60)
        # A forked process keeps its parent's client, since closing it would end the parent's
        # connections.
        self._clients: list[Client] = []
        self._connect()
        self.can_create = self._client.can_create

    def _connect(self) -> None:
        self._client = Client(self._url, self._deadline)
        self._clients.append(self._client)
        self._slots = asyncio.Semaphore(REQUESTS_AT_ONCE)
        self._process = os.getpid()

    def stat(self, paths: Sequence[str]) -> list[FileVersion]:
        return self._run(lambda path: self._request(path, lambda: self._client.stamp(path)), paths)

    def stat_if_exists(self, paths: Sequence[str]) -> list[FileVersion | None]:
        async def stamp(path: str) -> FileVersion | None:
            with contextlib.suppress(MissingError, ForbiddenError):
                return await self._request(path, lambda: self._client.stamp(path))
            return None

        return self._run(stamp, paths)

    def read(self, ranges: Ranges) -> bytes:
        async def fetch(path: str, size: int, start: int, length: int) -> bytes:
            body = await self._client.files._cat_file(path, start=start, end=start + length)
            if len(body) == length:
                return bytes(body)
            if (await self._client.stamp(path)).size != size:
                raise changed(path)
            raise ShortBodyError(f"the server sent {len(body)} bytes for a range of {length}")

        async def read(job: tuple[str, int, int, int]) -> bytes:
            return await self._request(job[0], functools.partial(fetch, *job), under_way)

        paths = [ranges.paths[file] for file in ranges.files.tolist()]
        numbers = ranges.sizes[ranges.files], ranges.starts, ranges.lengths
        jobs = list(zip(paths, *(column.tolist() for column in numbers), strict=True))
        under_way = sum(sorted(length for *_, length in jobs)[-REQUESTS_AT_ONCE:])
        return b"".join(self._run(read, jobs))

    def read_optional(
        self, paths: Sequence[str], on_forbidden: OnForbidden = None, expected_bytes: int = 0
    ) -> list[bytes | None]:
        async def read(path: str) -> bytes | None:
            whole = functools.partial(self._client.files._cat_file, path)
            try:
                return bytes(await self._request(path, whole, expected_bytes))
            except MissingError:
                return None
            except ForbiddenError as error:
                if on_forbidden is None:
                    raise
                on_forbidden(error)
                return None

        return self._run(read, paths)

    def children(self, folder: str) -> dict[str, bool]:
        async def listing(path: str) -> dict[str, bool]:
            return await self._request(path, lambda: self._client.children(path))

        return self._run(listing, [folder])[0]

    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        content = b"".join(chunks)

        async def upload() -> None:
            if self._client.has_folders:
                await self._client.files._makedirs(path.rsplit("/", 1)[0], exist_ok=True)
            await self._client.files._pipe_file(path, content)

        async def put() -> None:
            # No client notices a server that stops taking bytes.
            await asyncio.wait_for(upload(), self._patience(len(content)))

        self._run(lambda _: self._request(path, put, len(content)), [path])

    def create(self, path: str, chunks: Iterable[bytes]) -> bool:
        content = b"".join(chunks)

        async def put() -> bool:
            creating = self._client.create(path, content)
            return await asyncio.wait_for(creating, self._patience(len(content)))

        try:
            return self._run(lambda _: self._request(path, put, len(content)), [path])[0]
        except MissingError:
            raise DataError(
                f"{redact_url(path)} cannot be written: there is no such bucket."
            ) from None
        except DataError as error:
            raise DataError(str(error).replace("cannot be read", "cannot be written")) from None

    def _patience(self, length: int) -> float:
        return self._client.stall + length / _SLOWEST_BYTES_PER_SECOND

    async def _request(self, path: str, call: Callable[[], Awaitable[T]], under_way: int = 0) -> T:
        """Makes a call until it succeeds. `under_way` counts the bytes that share the link."""
        limit = None if self._client.sees_stalls else self._patience(under_way)
        async with self._slots:
            deadline, pause = None, 0.1
            while True:
                started = time.monotonic()
                try:
                    return await asyncio.wait_for(call(), limit)
                except DataError:
                    raise
                except Exception as error:
                    # The client's error may hold a signed URL, so it is not chained.
                    if not self._client.may_pass(error):
                        raise self._lasting(path, error) from None
                    # The time in which a long transfer still made progress does not count.
                    now = time.monotonic()
                    deadline = deadline or max(started, now - self._client.stall) + self._deadline
                    if now + 2 * pause > deadline:
                        raise DataError(
                            f"{unreadable(path, error)} (still failing after {self._deadline} s, "
                            "which DETHOST_REMOTE_DEADLINE sets)"
                        ) from None
                # Jitter keeps the hosts of a pod from coming back to a throttled store together.
                await asyncio.sleep(pause * random.SystemRandom().uniform(0.5, 1.5))
                pause = min(2 * pause, self._deadline / 12)

    def _lasting(self, path: str, error: Exception) -> DataError:
        is_refusal = self._client.is_refusal(error)
        return unreadable(path, PermissionError(str(error)) if is_refusal else error)

    def _run(self, request: Callable[[Any], Awaitable[T]], items: Sequence[Any]) -> list[T]:
        """Makes a request for each item, all at once, and gives up on the rest when one fails."""

        async def gather() -> list[T]:
            tasks = [asyncio.ensure_future(request(item)) for item in items]
            try:
                return await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()

        loop = _running_loop()
        if self._process != os.getpid():
            self._connect()
        future = asyncio.run_coroutine_threadsafe(gather(), loop)
        try:
            return result_of(future)
        finally:
            future.cancel()


def _running_loop() -> asyncio.AbstractEventLoop:
    loop: asyncio.AbstractEventLoop = fsspec.asyn.get_loop()
    thread = fsspec.asyn.iothread[0]
    # Older versions of fsspec hand a forked process the parent's loop, which no thread runs.
    if thread is not None and not thread.is_alive():
        raise DataError(
            "URLs cannot be read in this process, since it was forked after fsspec had started. "
            "Spawn it instead, as multiprocessing.get_context('spawn') does, or upgrade fsspec."
        )
    return loop
