"""Files behind fsspec URLs, read with concurrent ranged requests."""

import asyncio
import contextlib
import functools
import os
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeVar

import fsspec.asyn

from dethost.errors import DataError
from dethost.storage.clients import REQUESTS_AT_ONCE, Client, ShortBodyError
from dethost.storage.stores import (
    ForbiddenError,
    MissingError,
    OnForbidden,
    Ranges,
    Stamp,
    changed,
    shown,
    unreadable,
)
from dethost.util import arguments
from dethost.util.threads import result_of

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

    def stamps(self, paths: Sequence[str]) -> list[Stamp]:
        return self._run(lambda path: self._request(path, lambda: self._client.stamp(path)), paths)

    def stamp_if_there(self, paths: Sequence[str]) -> list[Stamp | None]:
        async def stamp(path: str) -> Stamp | None:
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
            raise DataError(f"{shown(path)} cannot be written: there is no such bucket.") from None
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
