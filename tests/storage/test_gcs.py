"""`gs://` URLs, with an emulator of Cloud Storage and a stand-in for what it lacks, on loopback."""

import datetime
import hashlib
import http.server
import json
import os
import socket
import threading
import urllib.parse

import google.auth.credentials
import pytest
import s3_server
from helpers import run_python

from dethost import DataError, TokenSource
from dethost.storage import fsspec_client, obstore_client
from dethost.storage.files import store_for

PROGRAM = """
import os, pathlib, sys
import fsspec, numpy as np
from gcp_storage_emulator.server import create_server
import dethost, dethost.cli
from dethost.sources.source import reader_of

directory, port = sys.argv[1:]
url = "gs://bucket/small/1.0.0"

def ids(place):
    source = dethost.TfdsSource(place, "train")
    blocks = dethost.BlockShuffle(32, 2, 4)
    loader = dethost.Loader(source, global_batch_size=64, seed=0, shuffle=blocks, num_epochs=1)
    return [batch["id"] for batch in loader.iterate(host_id=0, host_count=1)]

with create_server("127.0.0.1", int(port), in_memory=True, default_bucket="bucket") as server:
    files = fsspec.filesystem("gs")
    for path in pathlib.Path(directory).iterdir():
        # Not pipe_file: the emulator drops a final carriage return from that kind of upload.
        with files.open(f"{url}/{path.name}", "wb") as file:
            file.write(path.read_bytes())
    assert dethost.cli.main(["index", url]) == 0
    np.testing.assert_array_equal(ids("gs://bucket/small"), ids(directory))

    source = dethost.TfdsSource(url, "train")
    # Building an index compares the shard's version with the first one.
    files.rm_file(f"{url}/dethost_index/small-train.tfrecord-00000-of-00003.index")
    os.environ["DETHOST_CACHE_DIR"] += "-empty"
    shard = f"{url}/small-train.tfrecord-00000-of-00003"
    # Cloud Storage gives an edited object a new etag, which the emulator does not do by itself.
    edit = {"metadata": {"owner": "me"}}
    files.call("PATCH", "b/{}/o/{}", "bucket", shard[12:], json=edit)
    server._storage.get_file_obj("bucket", shard[12:])["etag"] = "edited"
    files.invalidate_cache()
    assert files.info(shard)["etag"] == "edited"
    print("Edited metadata.", file=sys.stderr)
    rows = np.arange(3)
    local = dethost.TfdsSource(directory, "train")
    assert list(reader_of(source).read(rows).data) == list(reader_of(local).read(rows).data)

    files.rm_file(f"{url}/small-train.tfrecord-00001-of-00003")
    try:
        ids(url)
    except dethost.DataError as error:
        print(error)
"""


def test_a_gcs_bucket_gives_the_batches_of_the_local_files(small, cache_dir):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # With these, gcsfs looks for no credentials and opens no gRPC channel.
    environment = {
        **os.environ,
        "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}",
        "FSSPEC_GS_TOKEN": "anon",
        "FSSPEC_GCS_TOKEN": "anon",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "no_proxy": "127.0.0.1",
    }
    result = run_python(PROGRAM, small.data_dir, port, env=environment)
    assert "Wrote 9 indexes to gs://bucket" in result.stdout
    assert "gs://bucket/small/1.0.0/small-train.tfrecord-00001-of-00003 is missing" in result.stdout
    assert "no indexes" not in result.stderr.split("Edited metadata.")[0]


class StandIn(http.server.BaseHTTPRequestHandler):
    """Reads by the XML API, listings, and resumable uploads with their condition."""

    def log_message(self, *arguments):
        pass

    def answer(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {**headers, "Content_Length": len(body)}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def describe(self, name):
        generation, content = self.server.objects[name]
        numbers = {"size": str(len(content)), "generation": str(generation)}
        return {"kind": "storage#object", "name": name, **numbers}

    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        path = urllib.parse.unquote(url.path)
        name = path.removeprefix("/bucket/").rpartition("/b/bucket/o/")[2]
        if path.endswith("/b/bucket/o"):
            prefix = dict(urllib.parse.parse_qsl(url.query)).get("prefix", "")
            items = [self.describe(x) for x in sorted(self.server.objects) if x.startswith(prefix)]
            self.answer(200, {"kind": "storage#objects", "items": items})
        elif name not in self.server.objects:
            self.answer(404)
        elif path.startswith("/storage/"):
            self.answer(200, self.describe(name))
        else:
            generation, content = self.server.objects[name]
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            self.answer(
                206,
                content[first : last + 1],
                Content_Range=f"bytes {first}-{last}/{len(content)}",
                Last_Modified="Mon, 01 Jan 2024 00:00:00 GMT",
                ETag='"same"',
                x_goog_generation=generation,
            )

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if "resumable" in self.path:
            self.server.upload = json.loads(body)["name"], "ifGenerationMatch=0" in self.path, []
            self.answer(200, Location=f"{os.environ['STORAGE_EMULATOR_HOST']}/session")
            return
        name, is_conditional, parts = self.server.upload
        parts.append(body)
        size = sum(map(len, parts))
        if not self.headers["Content-Range"].endswith(f"/{size}"):
            self.answer(308, Range=f"bytes=0-{size - 1}")
        elif is_conditional and name in self.server.objects:
            self.answer(412, {"error": {"code": 412, "message": "Precondition Failed"}})
        else:
            self.server.objects[name] = 1, b"".join(parts)
            self.answer(200, self.describe(name))

    def do_DELETE(self):
        self.answer(499)


class Credentials(google.auth.credentials.Credentials):
    """Each token is about to expire."""

    count = 0

    def refresh(self, request):
        self.count += 1
        self.token = f"token-{self.count}"
        self.expiry = datetime.datetime.now(datetime.UTC).replace(tzinfo=None)


@pytest.fixture
def gcs(monkeypatch):
    """Only STORAGE_EMULATOR_HOST names the server, and google-auth finds dummy credentials."""
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    from gcsfs.core import GCSFileSystem

    # Whatever was imported before, this class opens no gRPC channel.
    monkeypatch.setattr("fsspec.get_filesystem_class", lambda _: GCSFileSystem)
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server,
        s3_server.Proxy(server.server_port) as proxy,
    ):
        address = f"127.0.0.1:{proxy.server_port}"
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://{address}")
        monkeypatch.setenv("GCE_METADATA_HOST", address)
        monkeypatch.setenv("NO_GCE_CHECK", "true")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("google.auth.default", lambda **_: (Credentials(), "project"))
        proxy.objects = server.objects = {f"data/{n:02}.bin": (7, bytes([n, 0])) for n in range(20)}
        for each in (server, proxy):
            threading.Thread(target=each.serve_forever, args=[0.02], daemon=True).start()
        yield proxy
        GCSFileSystem.clear_instance_cache()
        proxy.shutdown()
        server.shutdown()


def test_obstore_reads_with_the_tokens_of_google_auth_and_sees_generations(
    gcs, monkeypatch, tmp_path
):
    # A kind of credentials that obstore cannot parse.
    (tmp_path / "credentials").write_text('{"type": "external_account"}')
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "credentials"))
    monkeypatch.setattr(obstore_client, "_RENEWAL_SECONDS", 0)
    source = TokenSource("gs://bucket/data/03.bin", dtype="uint16")
    gcs.reset()
    assert source[0]["tokens"].tolist() == source[0]["tokens"].tolist() == [3]
    assert [entry["by_obstore"] for entry in gcs.log] == [True, True]
    first, second = (entry["headers"]["Authorization"] for entry in gcs.log)
    assert first != second and first.startswith("Bearer token-")
    gcs.objects["data/03.bin"] = 8, b"ab"
    for faults in ([], [503]):
        gcs.faults = iter(faults)
        with pytest.raises(DataError, match="03.bin changed while"):
            source[0]


def test_a_listing_tells_generations(gcs):
    tag = int.from_bytes(hashlib.sha256(b"7").digest()[:8], "little")
    versions = store_for("gs://bucket").stat([f"gs://bucket/{name}" for name in gcs.objects])
    assert versions == [(2, tag, 0, 0, False)] * 20
    assert len(gcs.log) < 10  # gcsfs makes a varying few to look one file up.


@pytest.mark.filterwarnings("ignore:Sending a large body")  # aiohttp says so to gcsfs.
def test_a_large_upload_goes_in_parts_and_replaces_nothing(gcs, monkeypatch):
    monkeypatch.setattr(fsspec_client, "_UPLOAD_CHUNK_BYTES", 2 << 20)
    store = store_for("gs://bucket")
    assert store.create("gs://bucket/large", [b"a" * 2**20] * 6)
    assert sum(entry["path"].startswith("/session") for entry in gcs.log) == 3
    assert not store.create("gs://bucket/large", [b"b" * 2**20] * 6)
    assert gcs.objects["large"] == (1, b"a" * 6 * 2**20)
