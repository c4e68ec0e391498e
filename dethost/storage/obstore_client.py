"""The fast path for ranged reads of S3 and GCS, through obstore."""

import collections
import contextlib
import datetime
import importlib.util
import os
import re
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any

from absl import logging

from dethost.storage.fsspec_client import Answer, FsspecClient, run, version_of
from dethost.util import threads

# These bound a whole process, which leaves three quarters of its descriptors to others.
_DESCRIPTORS = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 0
_REQUESTS_AT_ONCE = _DESCRIPTORS // 4 if 4 <= _DESCRIPTORS < 1024 else 256
_LARGE_REQUESTS_AT_ONCE = 32
_LARGE_BYTES = 1 << 20

_FIRST_REST_SECONDS = 0.1
_MAX_REST_SECONDS = 600
_RENEWAL_SECONDS = 10
# obstore would strip or refuse such a key, or fsspec may take a part of it for a version.
_ODD_KEY = re.compile(r"(^|/)\.{0,2}(/|$)|[?#\x00-\x1f\x7f]")

# obstore's asynchronous calls would start as many threads, and save no CPU.
_pool = threads.ThreadPool(0, name="obstore")
_large_slots = threading.Semaphore(_LARGE_REQUESTS_AT_ONCE)
# The number of ranges of each call that is under way. A list counts without a lock.
_demands: list[int] = []
_clients: weakref.WeakValueDictionary[tuple[int, str], "ObstoreClient"]
_clients = weakref.WeakValueDictionary()
_clients_lock = threading.Lock()


def client_for(plain: FsspecClient, bucket: str) -> "ObstoreClient | None":
    """Returns the client that the stores of a bucket share, or None if it is for fsspec alone."""
    # obstore's threads do not survive a fork.
    if not plain.is_stock or threads.is_forked() or not importlib.util.find_spec("obstore"):
        return None
    with _clients_lock:
        client = _clients.setdefault((id(plain.files), bucket), ObstoreClient(plain, bucket))
        # Each bucket has a pool of connections. Powers of two keep its share from changing often.
        share = max(_REQUESTS_AT_ONCE >> (len(_clients) - 1).bit_length(), 1)
        for each in _clients.values():
            each.keep_at_most(share)
    return client


def read_all(
    ranges: Sequence[tuple["ObstoreClient | None", str, int, int]],
) -> list[Answer | None]:
    """Tries each client with its key, start and length. What fails is None, and left to fsspec."""
    answers: list[Answer | None] = [None] * len(ranges)
    waiting = collections.deque(n for n, (client, *_) in enumerate(ranges) if client)
    count = min(len(waiting), _REQUESTS_AT_ONCE)
    if not count:
        return answers

    def work() -> None:
        with contextlib.suppress(IndexError):
            while True:
                number = waiting.popleft()
                client, key, start, length = ranges[number]
                with _large_slots if length > _LARGE_BYTES else contextlib.nullcontext():
                    answers[number] = client.read(key, start, length) if client else None

    _demands.append(count)
    try:
        with contextlib.suppress(RuntimeError):  # A container may allow fewer threads.
            _pool.grow(min(sum(_demands), _REQUESTS_AT_ONCE))
        # From the last, so that this thread is seldom woken.
        for future in reversed([_pool.submit(work) for _ in range(count)]):
            threads.result_of(future)
    finally:
        waiting.clear()
        _demands.remove(count)
    return answers


class ObstoreClient:
    """Single attempts at reading a bucket.

    The address and the credentials are those that `plain` has found. obstore looks for none.
    """

    def __init__(self, plain: FsspecClient, bucket: str) -> None:
        self._plain = plain
        self._bucket = bucket
        self._store: Any = None
        self._address: dict[str, str] = {}
        self._settings: dict[str, Any] = {}
        self._max_idle = _REQUESTS_AT_ONCE
        self._lock = threading.Lock()
        self._renew_at = 0.0
        self._rest_until = 0.0
        self._rest = _FIRST_REST_SECONDS

    def keep_at_most(self, connections: int) -> None:
        """Bounds the idle connections. A new bound closes them, by dropping the store."""
        if connections != self._max_idle:
            with self._lock:
                self._max_idle = connections
                self._store = None
                self._settings = {}
                self._renew_at = 0.0

    def read(self, key: str, start: int, length: int) -> Answer | None:
        if time.monotonic() >= self._renew_at:
            self._renew()
        store = self._store
        if not store or time.monotonic() < self._rest_until or _ODD_KEY.search(key):
            return None
        try:
            result = store.get(key, options={"range": (start, start + length)})
            meta = result.meta
            body = result.bytes()
        except Exception as error:
            self._take_rest(error)
            return None
        self._rest_until = 0.0
        self._rest = _FIRST_REST_SECONDS
        tag = {"ETag": meta["e_tag"]} if self._address else {"generation": meta["version"]}
        version = version_of({"size": meta["size"], **tag}) if all(tag.values()) else None
        return Answer(body, version) if len(body) == length else None

    def _take_rest(self, error: Exception) -> None:
        """Rests ever longer while nothing succeeds, as behind a proxy that only fsspec gets by."""
        if time.monotonic() >= self._rest_until:
            # The error's text may hold what the server has said of the credentials.
            kind = type(error).__name__
            logging.info("obstore has failed on %s with %s, so fsspec reads.", self._bucket, kind)
            self._rest_until = time.monotonic() + self._rest
            self._rest = min(2 * self._rest, _MAX_REST_SECONDS)

    def _renew(self) -> None:
        with self._lock:
            if time.monotonic() >= max(self._renew_at, self._rest_until):
                try:
                    self._open()
                    self._renew_at = time.monotonic() + _RENEWAL_SECONDS
                except Exception as error:
                    self._take_rest(error)

    def _open(self) -> None:
        """Makes a new store if the credentials have changed."""
        from obstore.store import GCSStore, S3Store

        stall = datetime.timedelta(seconds=self._plain.stall_seconds)
        options: dict[str, Any] = {
            "allow_http": True,
            "connect_timeout": stall,
            "read_timeout": stall,
            "timeout": "1 day",
            "pool_max_idle_per_host": str(self._max_idle),
        }
        kind: Any = S3Store
        if self._plain.service == "s3":
            config = run(self._s3_config())
        else:
            kind = GCSStore
            options["default_headers"] = {}
            self._plain.files.credentials.apply(options["default_headers"])
            base_url = self._plain.files.base.removesuffix("/storage/v1/")
            # Without a token, it would parse the file of credentials, and refuse most kinds.
            config = {"base_url": base_url, "skip_signature": True, "bearer_token": "unused"}
        settings = {"config": config, "client_options": options}
        if settings != self._settings:
            self._store = kind(self._bucket, retry_config={"max_retries": 0}, **settings)
            self._settings = settings

    async def _s3_config(self) -> dict[str, Any]:
        await self._plain.files.set_session()
        session = self._plain.files.session
        self._address = self._address or await self._find_bucket(session)
        credentials = await (await session.get_credentials()).get_frozen_credentials()
        token = {"session_token": credentials.token} if credentials.token else {}
        return {
            **self._address,
            "virtual_hosted_style_request": True,  # That is, the endpoint includes the bucket.
            "access_key_id": credentials.access_key,
            "secret_access_key": credentials.secret_key,
            **token,
        }

    async def _find_bucket(self, session: Any) -> dict[str, str]:
        """Sees where botocore sends a request in the end, and for which region it signs it."""
        from aiobotocore.config import AioConfig
        from botocore.exceptions import ClientError

        sent = []
        config = AioConfig(
            connect_timeout=self._plain.stall_seconds, **self._plain.files.config_kwargs
        )
        async with session.create_client("s3", config=config) as client:
            client.meta.events.register("before-send", lambda request, **_: sent.append(request))
            try:
                await client.head_bucket(Bucket=self._bucket)
            except ClientError as error:
                # Without the right to list, a bucket still redirects to its region.
                if error.response["Error"]["Code"] != "403":
                    raise
        scope = re.findall(r"/([^/]+)/s3/aws4_request", str(sent[-1].headers["Authorization"]))
        url = sent[-1].url.rstrip("/")
        # AWS_ENDPOINT_URL_S3 would override the first, and lead to another bucket.
        return {"endpoint": url, "aws_endpoint_url_s3": url, "region": scope[0]}
