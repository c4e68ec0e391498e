"""S3 and HTTP servers on loopback, behind a proxy that counts requests and injects faults."""

import contextlib
import email.utils
import functools
import http.client
import http.server
import logging
import os
import pathlib
import socket
import struct
import threading
import time
from unittest import mock

SECRET = "not-a-real-secret"
CODES = {
    403: "AccessDenied",
    404: "NoSuchKey",
    429: "TooManyRequests",
    500: "InternalError",
    502: "BadGateway",
    503: "SlowDown",
}


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def relay(self):
        proxy = self.server
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with proxy.lock:
            entry = {"method": self.command, "path": self.path, "bytes": 0}
            entry["headers"] = self.headers
            entry["by_obstore"] = "object_store" in self.headers.get("User-Agent", "")
            proxy.log.append(entry)
            fault = entry["fault"] = next(proxy.faults, None) if proxy.is_hit(self) else None
        if not proxy.may_list and "list-type" in self.path:
            fault = 403
        time.sleep(proxy.delay)
        if fault in CODES:
            body = f"<Error><Code>{CODES[fault]}</Code><Message>injected</Message></Error>".encode()
            self.answer(fault, [("Content-Length", len(body))], body * (self.command != "HEAD"))
        elif fault in ("reset", "stall"):
            if fault == "stall":
                self.rfile.read(1)  # Until the client gives up.
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
        else:
            self.forward(sent, entry, fault)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def ask_upstream(self, sent):
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        ) as upstream:
            upstream.request(self.command, self.path, sent, headers)
            response = upstream.getresponse()
            return response.status, response.getheaders(), response.read()

    def forward(self, sent, entry, fault):
        known = {} if self.server.answers is None else self.server.answers
        if (key := (self.command, self.path, self.headers.get("Range"))) not in known:
            known[key] = self.ask_upstream(sent)
        status, headers, body = known[key]
        headers = {name.title(): value for name, value in headers if name != "Connection"}
        if status == 404 and not self.server.may_list:
            status, body = 403, body.replace(b"NoSuchKey", b"AccessDenied")
            headers["Content-Length"] = len(body)
        if fault == "short" and "Range" not in self.headers:
            fault = "cut"  # Nothing could tell half a file with its own length from a whole one.
        if fault in ("cut", "short"):
            body, self.close_connection = body[: len(body) // 2], True
        if fault == "short":
            headers["Content-Length"] = len(body)
        entry["bytes"] = len(body)
        self.answer(status, headers.items(), body)

    def answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        piece = self.server.bytes_per_second // 10 or len(body) or 1
        for start in range(0, len(body), piece):
            time.sleep(0.1 if start else 0)
            self.wfile.write(body[start : start + piece])


class Proxy(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), Handler)
        self.upstream, self.lock = upstream, threading.Lock()
        self.reset()

    def reset(self):
        self.log, self.faults, self.delay = [], iter(()), 0
        self.is_hit = lambda request: request.command == "GET" and "Range" in request.headers
        self.may_list, self.bytes_per_second = True, 0
        self.answers = None  # A dict here remembers them, since moto is slow.

    def handle_error(self, request, client_address):
        pass  # Clients hang up on faults.

    def put(self, path, content):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.upstream)) as upstream:
            upstream.request(
                "PUT",
                path,
                content,
                {"Content-Type": "application/octet-stream", "x-amz-acl": "public-read-write"},
            )
            assert upstream.getresponse().status == 200

    def upload(self, directory, bucket):
        """Copies a prepared dataset into a new bucket, and returns its URL."""
        self.put(f"/{bucket}", b"")
        for path in pathlib.Path(directory).iterdir():
            if path.is_file():
                self.put(f"/{bucket}/data/1.0.0/{path.name}", path.read_bytes())
        return f"s3://{bucket}/data/1.0.0"

    def upload_tree(self, directory, bucket):
        """Copies all that lies below a folder into a new bucket, and returns its URL."""
        self.put(f"/{bucket}", b"")
        for path in filter(pathlib.Path.is_file, pathlib.Path(directory).rglob("*")):
            self.put(f"/{bucket}/{path.relative_to(directory)}", path.read_bytes())
        return f"s3://{bucket}"


class Files(http.server.SimpleHTTPRequestHandler):
    """Serves listings and ranges, without ETags."""

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        path = pathlib.Path(self.translate_path(self.path))
        if not path.is_file():
            super().do_GET() if self.command == "GET" else super().do_HEAD()
            return
        body, bounds = path.read_bytes(), self.headers.get("Range")
        if bounds:
            first, last = map(int, bounds.removeprefix("bytes=").split("-"))
            body = body[first : last + 1]
        self.send_response(206 if bounds else 200)
        self.send_header("Content-Length", len(body))
        if self.server.tells_time:
            self.send_header("Last-Modified", email.utils.formatdate(path.stat().st_mtime))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET


@contextlib.contextmanager
def serve_files(directory, *, tells_time=True):
    """Yields the proxy of a plain HTTP server, whose address is its `url`."""
    handler = functools.partial(Files, directory=directory)
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server,
        Proxy(server.server_port) as proxy,
    ):
        server.tells_time, proxy.url = tells_time, f"http://127.0.0.1:{proxy.server_port}"
        for each in (server, proxy):
            threading.Thread(target=each.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
            server.shutdown()


@contextlib.contextmanager
def serve():
    """Yields the proxy, with the environment set so that S3 clients reach nothing else."""
    import s3fs
    from moto.s3.models import s3_backends
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    if os.environ.get("AWS_SECRET_ACCESS_KEY") != SECRET:  # No other server is running.
        s3_backends.reset()  # moto would keep the buckets of earlier tests.
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    # moto's own server searches all of its services for each request.
    with (
        make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True) as server,
        Proxy(server.server_port) as proxy,
    ):
        for each in (server, proxy):
            threading.Thread(target=each.serve_forever, args=[0.02], daemon=True).start()
        environment = {
            **{
                name: value
                for name, value in os.environ.items()
                if not name.startswith(("AWS_", "FSSPEC_"))
            },
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.server_port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }
        try:
            with mock.patch.dict(os.environ, environment, clear=True):
                yield proxy
        finally:
            s3fs.S3FileSystem.clear_instance_cache()  # Its clients know this server's port.
            proxy.shutdown()
            server.shutdown()
