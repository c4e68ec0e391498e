"""The client for every request to any URL, through fsspec."""

import asyncio
import contextlib
import email.utils
import errno
import hashlib
import html
import math
import os
import re
import urllib.parse
from collections.abc import Coroutine, Mapping
from typing import IO, Any, NamedTuple, TypeVar

import fsspec
import fsspec.asyn
import fsspec.caching
import fsspec.config
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

from dethost.errors import ArgumentError, DataError
from dethost.storage.store import (
    FOLDER,
    FileVersion,
    Listing,
    changed,
    redact_url,
)
from dethost.util.pickling import Settings
from dethost.util.threads import result_of

T = TypeVar("T")

REQUESTS_AT_ONCE = 32

_MAX_S3_PUT_BYTES = 5 << 30
_UPLOAD_CHUNK_BYTES = 8 << 20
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


class Query(NamedTuple):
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


class Page(NamedTuple):
    """A part of a listing, and the token of the next part. A folder's name ends with a slash."""

    entries: Listing
    next_token: str | None = None


class Answer(NamedTuple):
    """The bytes of a range, and the version of the file if the server has told it with them."""

    body: bytes
    version: FileVersion | None = None


class FsspecClient:
    """Single attempts at requests, and all that differs between S3, GCS, HTTP and the rest.

    Attributes:
        service: The protocol, under one of its names.
        files: An asynchronous fsspec file system.
        settings: What `fsspec.config.conf` had for this protocol when the first client was made.
        is_bucket: Whether the service is S3 or GCS, which have conditional writes and no folders.
        is_stock: Whether it is s3fs or gcsfs as they come, with no setting of the user's.
        stall_seconds: The time without progress after which an attempt is given up.
        sees_stalls: Whether the file system watches its sockets for a stall while it reads.
    """

    def __init__(self, url: str, deadline: float, settings: Settings) -> None:
        _refuse_dead_loop()
        protocol = url.split(":")[0]
        self.service = _SERVICES.get(protocol, protocol)
        self.is_bucket = self.service in ("s3", "gcs")
        self.sees_stalls = self.service in ("s3", "http")
        # gcsfs retries by itself, with no way to turn that off, so an attempt takes longer.
        self.stall_seconds = deadline / 2 if self.service == "gcs" else max(deadline / 6, 2)
        try:
            kind = fsspec.get_filesystem_class(protocol)
            self.settings = Settings(fsspec.config.apply_config(kind, settings))
            options = {**self.settings, **kind._get_kwargs_from_urls(url)}
            self._unwrapped = kind(**{**options, **self._options()})
        except (ImportError, ValueError) as error:
            hint = f" Install dethost with its extra [{self.service}]." if self.is_bucket else ""
            raise ArgumentError(redact_url(f"{url} cannot be opened: {error}.{hint}")) from None
        self.is_stock = not options and kind.__module__.startswith(("s3fs.", "gcsfs."))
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
        return version_of(info)

    async def read(self, path: str, size: int, start: int, length: int) -> Answer:
        version = None
        if self.service == "s3":
            body, version = await self._get_s3(path, Range=f"bytes={start}-{start + length - 1}")
        elif self._reads_ahead:
            body = await asyncio.to_thread(self._read_from_file, path, start, length)
        else:
            body = await self.files._cat_file(path, start=start, end=start + length)
        if len(body) == length:
            return Answer(body, version)
        self.forget_listings()
        if (await self.stat(path)).size != size:
            raise changed(path)
        raise _ShortBodyError(f"the server sent {len(body)} bytes for a range of {length}")

    async def read_whole(self, path: str) -> bytes:
        if self.service == "s3":
            return (await self._get_s3(path)).body
        return bytes(await self.files._cat_file(path))

    async def _get_s3(self, path: str, **options: str) -> Answer:
        """s3fs's `cat_file` drops the ETag, and asks for a whole file's size first."""
        bucket, key, version_id = self.files.split_path(path)
        if version_id:
            options["VersionId"] = version_id
        answer = await self.files._call_s3(
            "get_object", Bucket=bucket, Key=key, **options, **self.files.req_kw
        )
        with contextlib.closing(answer["Body"]) as stream:
            body = await stream.read()
        total = answer.get("ContentRange", "").partition("/")[2]
        return Answer(body, version_of({**answer, "size": total}) if total.isdigit() else None)

    def _read_from_file(self, path: str, start: int, length: int) -> Any:
        """Does what fsspec's own `cat_file` does, without reading megabytes ahead."""
        with self._unwrapped.open(path, "rb") as file:
            if isinstance(file, fsspec.spec.AbstractBufferedFile):
                file.cache = fsspec.caching.BaseCache(file.blocksize, file._fetch_range, file.size)
            file.seek(start)
            return file.read(length)

    async def list_page(self, query: Query, token: str | None) -> Page:
        """Only a bucket is asked page by page. The other clients retry a page by themselves."""
        if self.is_bucket:
            return await self._list_bucket_page(query, token)
        if self.service == "http":
            address = f"{query.folder}/"
            page = await self.files._cat_file(address)
            return Page(_linked_entries(address, page.decode(errors="ignore")))
        root = self._unwrapped._strip_protocol(query.folder).strip("/")
        entries: Listing = {}
        # Not `_find` or `_walk`, which take a folder that fails for an empty one.
        for info in await self.files._ls(query.folder, detail=True):
            parent, _, name = info["name"].strip("/").rpartition("/")
            if parent == root:
                entries[f"{name}/" if info["type"] == "directory" else name] = None
        return Page(entries)

    async def _list_bucket_page(self, query: Query, token: str | None) -> Page:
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
        entries: Listing = {key[len(root) :]: version_of(info) for key, info in files.items()}
        entries.update((folder[len(root) :], None) for folder in folders)
        return Page(entries, token)

    async def upload(self, path: str, spool: IO[bytes], mode: str) -> bool:
        """Sends a nameless file. It returns False if the mode is "create" and the path exists."""
        try:
            # With a descriptor of its own, a cancelled attempt may outlive the spool.
            with open(os.dup(spool.fileno()), "rb") as file:
                await self._send(path, file, mode)
        except Exception as error:
            # An older gcsfs raises another error while it handles the refusal.
            for cause in filter(None, (error, error.__context__)):
                status = _status(cause) or getattr(cause, "code", None)
                if mode == "create" and (isinstance(cause, FileExistsError) or status == 412):
                    return False
            raise
        return True

    async def _send(self, path: str, file: IO[bytes], mode: str) -> None:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        name = f"/dev/fd/{file.fileno()}"
        if not self.is_bucket:
            await self.files._makedirs(path.rsplit("/", 1)[0], exist_ok=True)
            await self.files._pipe_file(path, file.read())
        elif self.service == "s3" and size < _MAX_S3_PUT_BYTES:
            # Unlike an upload in parts, one request leaves nothing behind if its sender is killed.
            bucket, key, _ = self.files.split_path(path)
            condition = {"IfNoneMatch": "*"} if mode == "create" else {}
            await self.files._call_s3("put_object", Bucket=bucket, Key=key, Body=file, **condition)
        elif os.path.exists(name):
            await self.files._put_file(name, path, mode=mode, chunksize=_UPLOAD_CHUNK_BYTES)
        else:
            await self.files._pipe_file(path, file.read(), mode=mode)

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


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs on fsspec's event loop and waits, unless this thread's work is cancelled."""
    future = asyncio.run_coroutine_threadsafe(coroutine, fsspec.asyn.get_loop())
    try:
        return result_of(future)
    finally:
        future.cancel()


def _refuse_dead_loop() -> None:
    thread = fsspec.asyn.iothread[0]
    # Older versions of fsspec hand a forked process the parent's loop, which no thread runs.
    if thread is not None and not thread.is_alive():
        raise DataError(
            "URLs cannot be read in this process, since it was forked after fsspec had started. "
            "Spawn it instead, as multiprocessing.get_context('spawn') does, or upgrade fsspec."
        )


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


def version_of(info: Mapping[str, Any]) -> FileVersion:
    """Returns the version in fsspec's info on a file. Indexes and prepared folders store it."""
    field = next((field for field in _VERSION_FIELDS if info.get(field)), "")
    digest = hashlib.sha256(str(info.get(field, "")).encode()).digest()
    settled = 0 if field else math.inf
    if field == "Last-Modified":
        # It counts whole seconds, and one more allows for the two clocks.
        date = email.utils.parsedate_tz(info[field])
        settled = email.utils.mktime_tz(date) + 2 if date else math.inf
    tag = int.from_bytes(digest[:8], "little")
    return FileVersion(int(info["size"]), tag, settled=settled)
