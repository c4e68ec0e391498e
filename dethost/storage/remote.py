"""The store for fsspec URLs: concurrent ranged requests, with retries and deadlines."""

import asyncio
import bisect
import collections
import contextlib
import email.utils
import errno
import functools
import hashlib
import html
import math
import os
import random
import re
import time
import urllib.parse
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import fsspec
import fsspec.asyn
import fsspec.caching
import fsspec.config
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

from dethost.errors import ArgumentError, DataError
from dethost.storage.store import (
    FOLDER,
    FileVersion,
    ForbiddenError,
    Listing,
    MissingError,
    OnForbidden,
    Ranges,
    changed,
    redact_url,
    unreadable,
)
from dethost.util import arguments
from dethost.util.pickling import Settings
from dethost.util.threads import result_of

T = TypeVar("T")

REQUESTS_AT_ONCE = 32

_MIN_BYTES_PER_SECOND = 500_000
# A page of a listing is worth this many requests for single files.
_FILES_PER_PAGE = 16
# Any other protocol is a service of its own name.
_SERVICES = {"s3a": "s3", "gs": "gcs", "https": "http"}
# The first of these that a server reports is a file's version. GCS's etag also changes with an
# object's metadata, and its generation only with the content.
_VERSION_FIELDS = (
    "generation",
    "ETag",
    "etag",
    "blob_id",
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
    "ServiceRequestError",
    "ServiceResponseError",
    "TransportError",
}
_TRANSIENT_S3_CODES = ("RequestTimeout", "ConditionalRequestConflict")
_LINK = re.compile(r"""<a\s[^>]*?href=(?:"([^"]+)|'([^']+))|(https?://[^\s"'<>]+)""", re.IGNORECASE)


class _ShortBodyError(OSError):
    """A server sent another number of bytes than were asked for."""


class _DeadlineError(DataError):
    """A request has kept failing for as long as it may."""


class _Query(NamedTuple):
    """What to list. Only a bucket takes more than the folder.

    Attributes:
        folder: Its URL, up to the slash before the names.
        prefix: What the names begin with.
        after: A name up to which entries may be left out.
        is_deep: Whether to list the files of subfolders, in place of the subfolders.
    """

    folder: str
    prefix: str = ""
    after: str = ""
    is_deep: bool = False


class _Page(NamedTuple):
    """A part of a listing, and the token of the next part. A folder's name ends with a slash."""

    entries: Listing
    next_token: str | None = None


class _Client:
    """Single attempts at requests, and all that differs between S3, GCS, HTTP and the rest.

    Attributes:
        service: The protocol, under one of its names.
        files: An asynchronous fsspec file system.
        settings: What `fsspec.config.conf` had for this protocol when the first client was made.
        is_bucket: Whether the service is S3 or GCS, which have conditional writes and no folders.
        stall_seconds: The time without progress after which an attempt is given up.
        sees_stalls: Whether the file system watches its sockets for a stall while it reads.
    """

    def __init__(self, url: str, deadline: float, settings: Settings) -> None:
        protocol = url.split(":")[0]
        self.service = _SERVICES.get(protocol, protocol)
        self.is_bucket = self.service in ("s3", "gcs")
        self.sees_stalls = self.service in ("s3", "http")
        # gcsfs retries by itself, with no way to turn that off, so an attempt takes longer.
        self.stall_seconds = deadline / 2 if self.service == "gcs" else max(deadline / 6, 2)
        try:
            kind = fsspec.get_filesystem_class(protocol)
            self.settings = Settings(fsspec.config.apply_config(kind, settings))
            options = {**self.settings, **kind._get_kwargs_from_urls(url), **self._options()}
            self._unwrapped = kind(**options)
        except (ImportError, ValueError) as error:
            hint = f" Install dethost with its extra [{self.service}]." if self.is_bucket else ""
            raise ArgumentError(redact_url(f"{url} cannot be opened: {error}.{hint}")) from None
        if self.service == "s3":
            self._unwrapped.retries = 1
        self.files = self._unwrapped
        self._reads_ahead = False
        if not self.files.async_impl:
            self._reads_ahead = type(self.files).cat_file is fsspec.AbstractFileSystem.cat_file
            self.files = AsyncFileSystemWrapper(self.files, asynchronous=False)

    def _options(self) -> dict[str, Any]:
        # fsspec keeps one instance for each set of options, so the user's is left as it is.
        if self.service == "s3":
            settings = {
                "max_pool_connections": REQUESTS_AT_ONCE,
                "read_timeout": self.stall_seconds,
                **self.settings.get("config_kwargs", {}),
                "retries": {"total_max_attempts": 1},
            }
            return {"config_kwargs": settings, "use_listings_cache": False}
        if self.service == "http":
            import aiohttp

            seconds = self.stall_seconds
            return {"timeout": aiohttp.ClientTimeout(sock_connect=seconds, sock_read=seconds)}
        return {}

    def forget_listings(self) -> None:
        """Drops all of them, since a client answers for a file from its folder's listing."""
        self._unwrapped.dircache.clear()
        if self.service != "hf":  # It would also forget its repositories, and ask for each again.
            self._unwrapped.invalidate_cache()

    async def stat(self, path: str) -> FileVersion:
        options = {}
        if self.service == "hf":
            # It tells a file's version only when expanded, and for a repository lists all commits.
            place = await self.files._resolve_path(path)
            options = {"refresh": True, "expand_info": bool(getattr(place, "path_in_repo", ""))}
        try:
            info = await self.files._info(path, **options)
        except FileNotFoundError as error:
            # For HTTP, fsspec wraps any failure in this error.
            cause = error.__cause__
            if self.service == "http" and cause and _status(cause) != 404:
                raise cause from None
            raise
        if info.get("type") == "directory" or _is_index_page(path, info):
            return FOLDER
        if info["size"] is None:
            raise OSError("the server does not tell its size (Content-Length)")
        return _version_of(info)

    async def read(self, path: str, size: int, start: int, length: int) -> bytes:
        if self._reads_ahead:
            body = await asyncio.to_thread(self._read_from_file, path, start, length)
        else:
            body = await self.files._cat_file(path, start=start, end=start + length)
        if len(body) == length:
            return bytes(body)
        self.forget_listings()
        if (await self.stat(path)).size != size:
            raise changed(path)
        raise _ShortBodyError(f"the server sent {len(body)} bytes for a range of {length}")

    def _read_from_file(self, path: str, start: int, length: int) -> Any:
        """Does what fsspec's own `cat_file` does, without reading megabytes ahead."""
        with self._unwrapped.open(path, "rb") as file:
            if isinstance(file, fsspec.spec.AbstractBufferedFile):
                file.cache = fsspec.caching.BaseCache(file.blocksize, file._fetch_range, file.size)
            file.seek(start)
            return file.read(length)

    async def list_page(self, query: _Query, token: str | None) -> _Page:
        """Only a bucket is asked page by page. The other clients retry a page by themselves."""
        if self.is_bucket:
            return await self._list_bucket_page(query, token)
        if self.service == "http":
            address = f"{query.folder}/"
            page = await self.files._cat_file(address)
            return _Page(_linked_entries(address, page.decode(errors="ignore")))
        root = self._unwrapped._strip_protocol(query.folder).strip("/")
        entries: Listing = {}
        # Not `_find` or `_walk`, which take a folder that fails for an empty one.
        for info in await self.files._ls(query.folder, detail=True):
            parent, _, name = info["name"].strip("/").rpartition("/")
            if parent == root:
                entries[f"{name}/" if info["type"] == "directory" else name] = None
        return _Page(entries)

    async def _list_bucket_page(self, query: _Query, token: str | None) -> _Page:
        # Without a name after them, the clients drop the last slashes.
        bucket, key, _ = self.files.split_path(f"{query.folder}/x")
        root = key.removesuffix("x")
        prefix = root + query.prefix
        after = root + query.after if query.after else None
        delimiter = None if query.is_deep else "/"
        if self.service == "s3":
            options = {"StartAfter": after, "Delimiter": delimiter, "ContinuationToken": token}
            options = {name: value for name, value in options.items() if value}
            answer = await self.files._call_s3(
                "list_objects_v2", Bucket=bucket, Prefix=prefix, **options, **self.files.req_kw
            )
            files = {x["Key"]: {**x, "size": x["Size"]} for x in answer.get("Contents", [])}
            folders = [folder["Prefix"] for folder in answer.get("CommonPrefixes", [])]
            token = answer["NextContinuationToken"] if answer.get("IsTruncated") else None
        else:
            options = {"startOffset": after, "delimiter": delimiter, "pageToken": token}
            answer = await self.files._call(
                "GET", "b/{}/o", bucket, prefix=prefix, json_out=True, **options
            )
            files = {file["name"]: file for file in answer.get("items", [])}
            folders = answer.get("prefixes", [])
            token = answer.get("nextPageToken")
        entries: Listing = {key[len(root) :]: _version_of(info) for key, info in files.items()}
        entries.update((folder[len(root) :], None) for folder in folders)
        return _Page(entries, token)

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
        if self.service == "gcs":  # Its own retries end after half a minute.
            from gcsfs.retry import is_retriable

            return bool(is_retriable(error))
        status = _status(error)
        if status is not None:
            code = _s3_response(error).get("Error", {}).get("Code")
            return status >= 500 or status in (408, 429) or code in _TRANSIENT_S3_CODES
        if getattr(error, "errno", None) in (errno.EIO, errno.EBUSY):
            return True
        return any(kind.__name__ in _NETWORK_ERRORS for kind in type(error).__mro__)

    def is_forbidden(self, error: Exception) -> bool:
        if self.service == "gcs":  # gcsfs has no class for a 403.
            return str(error).startswith("Forbidden")
        return isinstance(error, PermissionError) or _status(error) == 403


def _is_index_page(path: str, info: Mapping[str, Any]) -> bool:
    """Web servers list a folder as a page, at an address that ends with a slash."""
    return info.get("mimetype") == "text/html" and str(info.get("url", path)).endswith("/")


def _linked_entries(address: str, page: str) -> Listing:
    """Returns what a folder's web page links to in that folder. fsspec misses some spellings."""
    folder = urllib.parse.urlsplit(address)
    entries = {}
    for groups in _LINK.findall(page):
        with contextlib.suppress(ValueError):
            link = urllib.parse.urljoin(address, html.unescape("".join(groups)))
            url = urllib.parse.urlsplit(link)
            parent, _, name = url.path.rstrip("/").rpartition("/")
            is_inside = urllib.parse.unquote(f"{parent}/") == urllib.parse.unquote(folder.path)
            key = urllib.parse.unquote(name)
            # A page may link to a file twice, as once more with "?download".
            is_new = key not in entries or not url.query
            if name and url.hostname == folder.hostname and is_inside and is_new:
                query = f"?{url.query}" if url.query else ""
                entries[key] = f"{name}/" if url.path.endswith("/") else name + query
    return dict.fromkeys(entries.values())


def _s3_response(error: BaseException) -> Mapping[str, Any]:
    response = getattr(error.__cause__, "response", None)
    return response if isinstance(response, dict) else {}


def _status(error: BaseException) -> int | None:
    """Returns the HTTP status behind a client's error, if there is one."""
    status = _s3_response(error).get("ResponseMetadata", {}).get("HTTPStatusCode")
    status = status or getattr(error, "status", None)
    status = status or getattr(getattr(error, "response", None), "status_code", None)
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
    """The `Store` for URLs. It retries transient errors until a deadline, and others not at all.

    A worker's copy has the settings that this store was made with.
    """

    is_remote = True

    def __init__(
        self, url: str, settings: Settings | None = None, deadline: int | None = None
    ) -> None:
        self._url = url
        self._deadline = deadline or arguments.from_environment("DETHOST_REMOTE_DEADLINE", 60)
        # A forked process keeps its parent's client, since closing it would end the parent's
        # connections.
        self._clients: list[_Client] = []
        self._connect(settings or Settings())
        self.can_create = self._client.is_bucket
        self._lists_versions: bool | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteStore, (self._url, self._client.settings, self._deadline)

    def _connect(self, settings: Settings) -> None:
        self._client = _Client(self._url, self._deadline, settings)
        self._clients.append(self._client)
        self._slots = asyncio.Semaphore(REQUESTS_AT_ONCE)
        self._process = os.getpid()

    def stat(self, paths: Sequence[str]) -> list[FileVersion]:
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
        query = _Query(folder, os.path.commonprefix(names), after=names[0][:-1])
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

        self._client.forget_listings()
        return self._run_all(read, paths)

    def children(self, folder: str) -> Listing:
        entries = self._list(_Query(folder.rstrip("/")))
        files = {name: version for name, version in entries.items() if not name.endswith("/")}
        children = files | {name[:-1]: FOLDER for name in entries if name.endswith("/")}
        children.pop("", None)  # The folder's own marker, or a doubled slash.
        return children

    def descendants(self, folder: str) -> Listing | None:
        if not self._client.is_bucket:
            return None
        entries = self._list(_Query(folder.rstrip("/"), is_deep=True))
        return {path: version for path, version in entries.items() if "" not in path.split("/")}

    def _list(self, query: _Query) -> Listing:
        self._client.forget_listings()
        entries: Listing = {}
        for page in self._pages(query):
            entries.update(page.entries)
        if self._client.is_bucket and not entries and query.folder.count("/") > 2:
            raise unreadable(query.folder, FileNotFoundError())
        return entries

    def _pages(self, query: _Query) -> Iterator[_Page]:
        token = None
        while True:
            attempt = functools.partial(self._client.list_page, query, token)
            page = self._run_one(query.folder, attempt)
            if self._lists_versions is None:
                self._compare_versions(query.folder, page.entries)
            token = page.next_token
            yield page if self._lists_versions else _Page(dict.fromkeys(page.entries), token)
            if token is None:
                return

    def _compare_versions(self, folder: str, entries: Listing) -> None:
        """Tries one listed file, since some servers list another ETag than they give for it."""
        name = next((x for x in entries if entries[x] and x and not x.endswith("/")), None)
        if name:
            (version,) = self.stat_if_exists([f"{folder}/{name}"])
            self._lists_versions = None if version is None else version == entries[name]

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

        loop = _running_loop()
        if self._process != os.getpid():
            self._connect(self._client.settings)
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
