"""fsspec's clients: how each is set up, and what its answers and errors mean."""

import email.utils
import errno
import hashlib
import math
from collections.abc import Mapping
from typing import Any

import fsspec
import fsspec.config
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

from dethost.errors import ArgumentError
from dethost.storage.stores import Stamp, shown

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
            cure = f" Install dethost with its extra [{self._kind}]." if has_extra else ""
            raise ArgumentError(shown(f"{url} cannot be opened: {error}.{cure}")) from None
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

    async def stamp(self, path: str) -> Stamp:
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
            return Stamp(0, 0, is_folder=True)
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


def _stamp(info: Mapping[str, Any]) -> Stamp:
    field = next((field for field in _VERSION_FIELDS if info.get(field)), "")
    digest = hashlib.sha256(str(info.get(field, "")).encode()).digest()
    settled = 0 if field else math.inf
    if field == "Last-Modified":
        # It counts whole seconds, and one more allows for the two clocks.
        date = email.utils.parsedate_tz(info[field])
        settled = email.utils.mktime_tz(date) + 2 if date else math.inf
    return Stamp(int(info["size"]), int.from_bytes(digest[:8], "little"), settled=settled)
