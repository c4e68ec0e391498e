"""`gs://` URLs, through gcsfs and an emulator of Cloud Storage on loopback."""

import os
import socket

from helpers import run_python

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
