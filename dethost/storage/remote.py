"""The store for fsspec URLs: concurrent ranged requests, with retries and deadlines."""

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

T = TypeVar("T")

REQUESTS_AT_ONCE = 32

_MIN_BYTES_PER_SECOND = 500_000
_SERVICES = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "http": "http", "https": "http"}
# The first of these that a server reports is a file's version. GCS's etag also changes with an
# object's metadata, and its generation only with the content.
_VERSION_FIELDS = (
    "generation",
    "ETag",
    "etag",
    "Content-MD5",
    "Digest",
    "mtime",
    "LastModified",
    "Last-Modified",
    "created",
)
# The clients' classes share no base, and importing them here would make each one required.
_NETWORK_ERRORS = {
    "ClientConnectionError",
    "ClientPayloadError",
    "ConnectionError",
    "HTTPClientError",
    "IncompleteReadError",
    "ResponseParserError",
}
_TRANSIENT_S3_CODES = ("RequestTimeout", "ConditionalRequestConflict")


class _ShortBodyError(OSError):
    """A server sent another number of bytes than were asked for."""


class _Client:
    """Single attempts at requests, and all that differs between S3, GCS, HTTP and the rest.

    Attributes:
        files: An asynchronous fsspec file system.
        is_bucket: Whether the service is S3 or GCS, which have conditional writes and no folders.
        stall_seconds: The time without progress after which an attempt is given up.
        sees_stalls: Whether the file system watches its sockets for a stall while it reads.
    """

    def __init__(self, url: str, deadline: float) -> None:
        self._service = _SERVICES.get(url.split(":")[0])
        self.is_bucket = self._service in ("s3", "gcs")
        self.sees_stalls = self._service in ("s3", "http")
        # gcsfs retries by itself, with no way to turn that off, so an attempt takes longer.
        self.stall_seconds = deadline / 2 if self._service == "gcs" else max(deadline / 6, 2)
        try:
            self._unwrapped, _ = fsspec.core.url_to_fs(url, **self._options())
        except (ImportError, ValueError) as error:
            hint = f" Install dethost with its extra [{self._service}]." if self.is_bucket else ""
            raise ArgumentError(redact_url(f"{url} cannot be opened: {error}.{hint}")) from None
        if self._service == "s3":
            self._unwrapped.retries = 1
        self.files = self._unwrapped
        if not self.files.async_impl:
            self.files = AsyncFileSystemWrapper(self.files, asynchronous=False)

    def _options(self) -> dict[str, Any]:
        # fsspec keeps one instance for each set of options, so the user's is left as it is.
        if self._service == "s3":
            settings = {
                "max_pool_connections": REQUESTS_AT_ONCE,
                "read_timeout": self.stall_seconds,
                **fsspec.config.conf.get("s3", {}).get("config_kwargs", {}),
                "retries": {"total_max_attempts": 1},
            }
            return {"config_kwargs": settings, "use_listings_cache": False}
        if self._service == "http":
            import aiohttp

            seconds = self.stall_seconds
            return {"timeout": aiohttp.ClientTimeout(sock_connect=seconds, sock_read=seconds)}
        return {}

    async def stat(self, path: str) -> FileVersion:
        self._unwrapped.invalidate_cache(path)
        try:
            info = await self.files._info(path)
        except FileNotFoundError as error:
            # For HTTP, fsspec wraps any failure in this error.
            cause = error.__cause__
            if self._service == "http" and cause and _status(cause) != 404:
                raise cause from None
            raise
        if info.get("type") == "directory" or _is_index_page(path, info):
            return FileVersion(0, 0, is_folder=True)
        if info["size"] is None:
            raise OSError("the server does not tell its size (Content-Length)")
        return _version_of(info)

    async def read(self, path: str, size: int, start: int, length: int) -> bytes:
        body = await self.files._cat_file(path, start=start, end=start + length)
        if len(body) == length:
            return bytes(body)
        if (await self.stat(path)).size != size:
            raise changed(path)
        raise _ShortBodyError(f"the server sent {len(body)} bytes for a range of {length}")

    async def children(self, folder: str) -> dict[str, bool]:
        # Not `_find` or `_walk`, which take a folder that fails for an empty one.
        self._unwrapped.invalidate_cache(folder)
        entries = await self.files._ls(folder, detail=True)
        root = fsspec.core.strip_protocol(folder).strip("/")
        children: dict[str, bool] = {}
        for entry in entries:
            parent, _, name = entry["name"].strip("/").rpartition("/")
            if parent == root:
                children[name] = children.get(name) or entry["type"] == "directory"
        return children

    async def write(self, path: str, content: bytes) -> None:
        if not self.is_bucket:
            await self.files._makedirs(path.rsplit("/", 1)[0], exist_ok=True)
        await self.files._pipe_file(path, content)

    async def create(self, path: str, content: bytes) -> bool:
        try:
            await self.files._pipe_file(path, content, mode="create")
        except Exception as error:
            status = _status(error) or getattr(error, "code", None)
            if isinstance(error, FileExistsError) or status == 412:
                return False
            raise
        return True

    def is_transient(self, error: Exception) -> bool:
        """Whether another attempt may succeed."""
        if isinstance(error, TimeoutError | _ShortBodyError):
            return True
        if self._service == "gcs":  # It has had its retries.
            return False
        status = _status(error)
        if status is not None:
            code = _s3_response(error).get("Error", {}).get("Code")
            return status >= 500 or status in (408, 429) or code in _TRANSIENT_S3_CODES
        if getattr(error, "errno", None) in (errno.EIO, errno.EBUSY):
            return True
        return any(kind.__name__ in _NETWORK_ERRORS for kind in type(error).__mro__)

    def is_forbidden(self, error: Exception) -> bool:
        if self._service == "gcs":  # gcsfs has no class for a 403.
            return str(error).startswith("Forbidden")
        return isinstance(error, PermissionError) or _status(error) == 403


def _is_index_page(path: str, info: Mapping[str, Any]) -> bool:
    """Web servers list a folder as a page, at an address that ends with a slash."""
    return info.get("mimetype") == "text/html" and str(info.get("url", path)).endswith("/")


def _s3_response(error: BaseException) -> Mapping[str, Any]:
    response = getattr(error.__cause__, "response", None)
    return response if isinstance(response, dict) else {}


def _status(error: BaseException) -> int | None:
    """Returns the HTTP status behind an error of s3fs or aiohttp, if there is one."""
    status = _s3_response(error).get("ResponseMetadata", {}).get("HTTPStatusCode")
    status = status or getattr(error, "status", None)
    return status if isinstance(status, int) else None


def _version_of(info: Mapping[str, Any]) -> FileVersion:
    field = next((field for field in _VERSION_FIELDS if info.get(field)), "")
    digest = hashlib.sha256(str(info.get(field, "")).encode()).digest()
    settled = 0 if field else math.inf
    if field == "Last-Modified":
        # It counts whole seconds, and one more allows for the two clocks.
        date = email.utils.parsedate_tz(info[field])
        settled = email.utils.mktime_tz(date) + 2 if date else math.inf
    tag = int.from_bytes(digest[:8], "little")
    return FileVersion(int(info["size"]), tag, settled=settled)


class RemoteStore:
    """The `Store` for URLs. It retries transient errors until a deadline, and others not at all."""

    is_remote = True

    def __init__(self, url: str) -> None:
        self._url = url
        self._deadline = arguments.from_environment("DETHOST_REMOTE_DEADLINE", 60)
        # A forked process keeps its parent's client, since closing it would end the parent's
        # connections.
        self._clients: list[_Client] = []
        self._connect()
        self.can_create = self._client.is_bucket

    def _connect(self) -> None:
        self._client = _Client(self._url, self._deadline)
        self._clients.append(self._client)
        self._slots = asyncio.Semaphore(REQUESTS_AT_ONCE)
        self._process = os.getpid()

    def stat(self, paths: Sequence[str]) -> list[FileVersion]:
        return self._run_all(self._stat, paths)

    def stat_if_exists(self, paths: Sequence[str]) -> list[FileVersion | None]:
        async def stat(path: str) -> FileVersion | None:
            with contextlib.suppress(MissingError, ForbiddenError):
                return await self._stat(path)
            return None

        return self._run_all(stat, paths)

    async def _stat(self, path: str) -> FileVersion:
        return await self._retry(path, lambda: self._client.stat(path))

    def read(self, ranges: Ranges) -> bytes:
        paths = [ranges.paths[file] for file in ranges.files.tolist()]
        sizes = ranges.sizes[ranges.files].tolist()
        starts = ranges.starts.tolist()
        lengths = ranges.lengths.tolist()
        bytes_in_flight = sum(sorted(lengths)[-REQUESTS_AT_ONCE:])

        async def read(n: int) -> bytes:
            attempt = functools.partial(
                self._client.read, paths[n], sizes[n], starts[n], lengths[n]
            )
            return await self._retry(paths[n], attempt, bytes_in_flight)

        return b"".join(self._run_all(read, range(len(paths))))

    def read_optional(
        self, paths: Sequence[str], on_forbidden: OnForbidden = None, expected_bytes: int = 0
    ) -> list[bytes | None]:
        async def read(path: str) -> bytes | None:
            attempt = functools.partial(self._client.files._cat_file, path)
            try:
                return bytes(await self._retry(path, attempt, expected_bytes))
            except MissingError:
                return None
            except ForbiddenError as error:
                if on_forbidden is None:
                    raise
                on_forbidden(error)
                return None

        return self._run_all(read, paths)

    def children(self, folder: str) -> dict[str, bool]:
        return self._run_one(folder, lambda: self._client.children(folder))

    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        self._upload(_Client.write, path, b"".join(chunks))

    def create(self, path: str, chunks: Iterable[bytes]) -> bool:
        content = b"".join(chunks)
        try:
            return self._upload(_Client.create, path, content)
        except MissingError:
            raise DataError(
                f"{redact_url(path)} cannot be written: there is no such bucket."
            ) from None
        except DataError as error:
            raise DataError(str(error).replace("cannot be read", "cannot be written")) from None

    def _upload(
        self, put: Callable[[_Client, str, bytes], Awaitable[T]], path: str, content: bytes
    ) -> T:
        async def attempt() -> T:
            # No client notices a server that stops taking bytes.
            timeout = self._timeout(len(content))
            return await asyncio.wait_for(put(self._client, path, content), timeout)

        return self._run_one(path, attempt, len(content))

    def _timeout(self, byte_count: int) -> float:
        return self._client.stall_seconds + byte_count / _MIN_BYTES_PER_SECOND

    async def _retry(
        self, path: str, attempt: Callable[[], Awaitable[T]], bytes_in_flight: int = 0
    ) -> T:
        """Repeats an attempt until it succeeds, fails for good, or the deadline has passed.

        `bytes_in_flight` counts the bytes of all the requests that share the link with this one.
        """
        timeout = None if self._client.sees_stalls else self._timeout(bytes_in_flight)
        give_up_at = None
        pause = 0.1
        async with self._slots:
            while True:
                started = time.monotonic()
                try:
                    return await asyncio.wait_for(attempt(), timeout)
                except DataError:
                    raise
                except Exception as error:
                    # The client's error may hold a signed URL, so it is not chained.
                    if not self._client.is_transient(error):
                        is_forbidden = self._client.is_forbidden(error)
                        reason = PermissionError(str(error)) if is_forbidden else error
                        raise unreadable(path, reason) from None
                    now = time.monotonic()
                    if give_up_at is None:
                        # The time in which a long transfer still made progress does not count.
                        failing_since = max(started, now - self._client.stall_seconds)
                        give_up_at = failing_since + self._deadline
                    if now + 2 * pause > give_up_at:
                        raise DataError(
                            f"{unreadable(path, error)} (still failing after {self._deadline} s, "
                            "which DETHOST_REMOTE_DEADLINE sets)"
                        ) from None
                # Jitter keeps the hosts of a pod from coming back to a throttled store together.
                await asyncio.sleep(pause * random.SystemRandom().uniform(0.5, 1.5))
                pause = min(2 * pause, self._deadline / 12)

    def _run_one(
        self, path: str, attempt: Callable[[], Awaitable[T]], bytes_in_flight: int = 0
    ) -> T:
        """Makes one request with retries, and waits for it."""
        (result,) = self._run_all(lambda path: self._retry(path, attempt, bytes_in_flight), [path])
        return result

    def _run_all(self, request: Callable[[Any], Awaitable[T]], items: Sequence[Any]) -> list[T]:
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
