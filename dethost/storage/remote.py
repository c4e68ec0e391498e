"""The store for URLs: concurrent requests, with retries and deadlines."""

import asyncio
import bisect
import collections
import contextlib
import functools
import os
import random
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from dethost.errors import DataError
from dethost.storage import obstore_client
from dethost.storage.fsspec_client import REQUESTS_AT_ONCE, Answer, FsspecClient, Page, Query, run
from dethost.storage.store import (
    FOLDER,
    FileVersion,
    ForbiddenError,
    Listing,
    MissingError,
    OnForbidden,
    Ranges,
    changed,
    common_prefix,
    redact_url,
    unreadable,
)
from dethost.util import arguments
from dethost.util.pickling import Settings

T = TypeVar("T")

_MIN_BYTES_PER_SECOND = 500_000
# A page of a listing is worth this many requests for single files.
_FILES_PER_PAGE = 16


class _DeadlineError(DataError):
    """A request has kept failing for as long as it may."""


class RemoteStore:
    """The `Store` for URLs. It retries transient errors until a deadline, and others not at all.

    Requests go through fsspec. At a ranged read of a bucket, obstore has the first attempt where
    `obstore_client.client_for` allows it. A worker's copy has the settings of this store.
    """

    is_remote = True

    def __init__(
        self, url: str, settings: Settings | None = None, deadline: int | None = None
    ) -> None:
        self._url = url
        self._deadline = deadline or arguments.from_environment("DETHOST_REMOTE_DEADLINE", 60)
        # A forked process keeps its parent's client, since closing it would end the parent's
        # connections.
        self._clients: list[FsspecClient] = []
        self._connect(settings or Settings())
        self.can_create = self._client.is_bucket
        self._lists_versions: bool | None = None
        self._required: dict[str, FileVersion] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteStore, (self._url, self._client.settings, self._deadline)

    def _connect(self, settings: Settings) -> None:
        self._client = FsspecClient(self._url, self._deadline, settings)
        self._clients.append(self._client)
        self._fast_client = functools.cache(
            functools.partial(obstore_client.client_for, self._client)
        )
        self._slots = asyncio.Semaphore(REQUESTS_AT_ONCE)
        self._process = os.getpid()

    def _reconnect_if_forked(self) -> None:
        if self._process != os.getpid():
            self._connect(self._client.settings)

    def stat(self, paths: Sequence[str]) -> list[FileVersion]:
        if not paths:
            return []
        listed = self._look_up(paths)
        # A file that is not listed is asked for too, which gives its error.
        unknown = [path for path in paths if not listed.get(path)]
        if self._client.service != "hf":  # Its `stat` asks anew, and its reads would list again.
            self._client.forget_listings()
        asked = iter(self._run_all(self._stat, unknown))
        return [listed.get(path) or next(asked) for path in paths]

    def stat_if_exists(self, paths: Sequence[str]) -> list[FileVersion | None]:
        async def stat(path: str) -> FileVersion | None:
            with contextlib.suppress(MissingError, ForbiddenError):
                return await self._stat(path)
            return None

        listed = self._look_up(paths)
        self._client.forget_listings()
        asked = iter(self._run_all(stat, [path for path in paths if path not in listed]))
        return [listed[path] if path in listed else next(asked) for path in paths]

    def _look_up(self, paths: Sequence[str]) -> dict[str, FileVersion | None]:
        """Returns what listings say of paths that share a folder, with None for the absent."""
        by_folder = collections.defaultdict(list)
        for path in paths if self._client.is_bucket else ():
            folder, _, name = path.rpartition("/")
            # After a question mark, s3fs takes the id of an old version.
            if name and "?" not in name and folder.count("/") >= 2:
                by_folder[folder].append(name)
        versions = {}
        for folder, names in by_folder.items():
            if len(names) < _FILES_PER_PAGE:
                continue
            try:
                for name, version in self._look_up_in(folder, sorted(names)):
                    versions[f"{folder}/{name}"] = version
            except _DeadlineError:
                raise
            except DataError:
                pass  # As without the right to list.
        return versions

    def _look_up_in(
        self, folder: str, names: list[str]
    ) -> Iterator[tuple[str, FileVersion | None]]:
        """Lists the stretch of a folder that has these sorted names, as long as that pays."""
        query = Query(folder, common_prefix(names), after=names[0][:-1])
        entries: Listing = {}
        for pages, page in enumerate(self._pages(query), 1):
            entries.update(page.entries)
            last = max(page.entries, default="")
            if page.next_token is None or last > f"{names[-1]}/":
                break
            if bisect.bisect(names, last) < pages * _FILES_PER_PAGE:
                break
        for name in names:
            if entries.get(name):
                yield name, entries[name]
            elif name not in entries and f"{name}/" in entries:
                yield name, FOLDER
            elif name not in entries and (page.next_token is None or f"{name}/" < last):
                yield name, None

    async def _stat(self, path: str) -> FileVersion:
        return await self._retry(path, lambda: self._client.stat(path))

    def require(self, path: str, version: FileVersion) -> None:
        if self._required.setdefault(path, version) != version:
            raise changed(path)

    def read(self, ranges: Ranges) -> bytes:
        return b"".join(self.read_pieces(ranges))

    def read_pieces(self, ranges: Ranges) -> list[Any]:
        paths = [ranges.paths[file] for file in ranges.files.tolist()]
        sizes = ranges.sizes[ranges.files].tolist()
        starts = ranges.starts.tolist()
        lengths = ranges.lengths.tolist()
        bytes_in_flight = sum(sorted(lengths)[-REQUESTS_AT_ONCE:])

        async def read(n: int) -> Answer:
            attempt = functools.partial(
                self._client.read, paths[n], sizes[n], starts[n], lengths[n]
            )
            return await self._retry(paths[n], attempt, bytes_in_flight)

        self._reconnect_if_forked()
        places = [path.partition("://")[2].partition("/") for path in paths]
        clients = [self._fast_client(bucket) for bucket, _, _ in places]
        keys = [key for _, _, key in places]
        tried = obstore_client.read_all(list(zip(clients, keys, starts, lengths, strict=True)))
        rest = iter(self._run_all(read, [n for n, answer in enumerate(tried) if not answer]))
        answers = [answer or next(rest) for answer in tried]
        self._check_versions(paths, answers)
        return [answer.body for answer in answers]

    def _check_versions(self, paths: list[str], answers: list[Answer]) -> None:
        """Compares with the required versions, and asks for those that no answer has told."""
        untold = set()
        for path, answer in zip(paths, answers, strict=True):
            if path in self._required and answer.version:
                self.require(path, answer.version)
            elif path in self._required:
                untold.add(path)
        asked = sorted(untold)
        for path, version in zip(asked, self.stat(asked), strict=True):
            self.require(path, version)

    def read_optional(
        self, paths: Sequence[str], on_forbidden: OnForbidden = None, expected_bytes: int = 0
    ) -> list[bytes | None]:
        async def read(path: str) -> bytes | None:
            attempt = functools.partial(self._client.read_whole, path)
            try:
                return await self._retry(path, attempt, expected_bytes)
            except MissingError:
                return None
            except ForbiddenError as error:
                if on_forbidden is None:
                    raise
                on_forbidden(error)
                return None

        self._client.forget_listings()
        return self._run_all(read, paths)

    def children(self, folder: str) -> Listing:
        entries = self._list(Query(folder.rstrip("/")))
        files = {name: version for name, version in entries.items() if not name.endswith("/")}
        children = files | {name[:-1]: FOLDER for name in entries if name.endswith("/")}
        children.pop("", None)  # The folder's own marker, or a doubled slash.
        return children

    def descendants(self, folder: str) -> Listing | None:
        if not self._client.is_bucket:
            return None
        entries = self._list(Query(folder.rstrip("/"), is_deep=True))
        return {path: version for path, version in entries.items() if "" not in path.split("/")}

    def _list(self, query: Query) -> Listing:
        self._client.forget_listings()
        entries: Listing = {}
        for page in self._pages(query):
            entries.update(page.entries)
        if self._client.is_bucket and not entries and query.folder.count("/") > 2:
            raise unreadable(query.folder, FileNotFoundError())
        return entries

    def _pages(self, query: Query) -> Iterator[Page]:
        token = None
        while True:
            attempt = functools.partial(self._client.list_page, query, token)
            page = self._run_one(query.folder, attempt)
            if self._lists_versions is None:
                self._compare_versions(query.folder, page.entries)
            token = page.next_token
            yield page if self._lists_versions else Page(dict.fromkeys(page.entries), token)
            if token is None:
                return

    def _compare_versions(self, folder: str, entries: Listing) -> None:
        """Tries one listed file, since some servers list another ETag than they give for it."""
        name = next((x for x in entries if entries[x] and x and not x.endswith("/")), None)
        if name:
            (version,) = self.stat_if_exists([f"{folder}/{name}"])
            self._lists_versions = None if version is None else version == entries[name]

    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        self._upload(path, chunks, "overwrite")

    def create(self, path: str, chunks: Iterable[bytes]) -> bool:
        try:
            return self._upload(path, chunks, "create")
        except MissingError:
            raise DataError(
                f"{redact_url(path)} cannot be written: there is no such bucket."
            ) from None
        except DataError as error:
            raise DataError(str(error).replace("cannot be read", "cannot be written")) from None

    def _upload(self, path: str, chunks: Iterable[bytes], mode: str) -> bool:
        """Collects the chunks on the disk, from where each attempt streams them."""

        async def attempt() -> bool:
            # No client notices a server that stops taking bytes.
            upload = self._client.upload(path, spool, mode)
            return await asyncio.wait_for(upload, self._timeout(size))

        try:
            with tempfile.TemporaryFile() as spool:
                size = sum(map(spool.write, chunks))
                spool.flush()
                return self._run_one(path, attempt, size)
        except OSError as error:
            raise DataError(
                f"{redact_url(path)} cannot be written in {tempfile.gettempdir()}, which TMPDIR "
                f"sets: {error}"
            ) from error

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
                        raise _DeadlineError(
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
        """Makes a request for each item, many at once, and gives up on the rest when one fails."""
        results: list[Any] = [None] * len(items)
        remaining = enumerate(items)

        async def work() -> None:
            for number, item in remaining:
                results[number] = await request(item)

        async def gather() -> list[T]:
            tasks = [asyncio.ensure_future(work()) for _ in items[:REQUESTS_AT_ONCE]]
            try:
                await asyncio.gather(*tasks)
                return results
            finally:
                for task in tasks:
                    task.cancel()

        self._reconnect_if_forked()
        return run(gather()) if items else []
