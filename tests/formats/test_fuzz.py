"""Seeded fuzzing of the parsers, in a process whose memory is capped.

For a longer run: `python tests/formats/test_fuzz.py DATASET_DIR ROUNDS`.
"""

import contextlib
import json
import os
import pathlib
import random
import resource
import shutil
import subprocess
import sys
import tempfile

import numpy as np

import dethost
from dethost.formats import tfrecord
from dethost.sources.source import reader_of
from dethost.verify import locks

FORMATS = pathlib.Path(__file__).parent
HUGE = (2**60).to_bytes(8, "little") + tfrecord.length_checksum(2**60).to_bytes(4, "little")
VALUES = [
    None,
    True,
    -1,
    0,
    2**200,
    1.5,
    float("nan"),
    "",
    "²",
    "9" * 5000,
    [],
    [[1]],
    {},
    {"0": None},
    {"a": 1},
]


def mutated(content, chance):
    content = bytearray(content)
    for _ in range(chance.randint(1, 3)):
        start = chance.choice([0, chance.randrange(len(content) + 1)])
        new = chance.choice(
            [chance.randbytes(1), chance.randbytes(9), b"\xff" * 8, HUGE, b"", b"[" * 9999]
        )
        content[start : start + chance.choice([len(new), len(new), 0, 7, len(content)])] = new
    return bytes(content)


def mutated_json(content, chance):
    if chance.random() < 0.3:
        return mutated(content, chance)
    whole = node = json.loads(content)
    while isinstance(node[key := chance.choice(list(node))], dict) and chance.random() < 0.7:
        node = node[key]
    node[key] = chance.choice([*VALUES, {"9" * 5000: 1}])
    if chance.random() < 0.2:
        del node[key]
    return json.dumps(whole).encode()


def fuzz_files(dataset, rounds, chance):
    """Whatever happens to a shard or an index, a record is right, marked damaged, or refused."""

    def read():
        return reader_of(dethost.TfdsSource(catalog, "test")).read(np.arange(17))

    catalog = dethost.formats.tfds.Catalog.of(dataset)
    dethost.cli.main(["index", dataset])
    expected, refused = read().data, 0
    paths = sorted(pathlib.Path(dataset).rglob("*test.tfrecord*"))
    for _ in range(rounds):
        original = (path := chance.choice(paths)).read_bytes()
        path.write_bytes(mutated(original, chance))
        try:
            raw = read()
            failed = {failure.row for failure in raw.failures}
            assert all(row in failed or raw.data[row] == expected[row] for row in range(17))
        except dethost.Error:
            assert path.suffix != ".index"
            refused += 1
        path.write_bytes(original)
    assert 0 < refused < rounds


def fuzz_json(rounds, chance):
    state, locked = ((FORMATS / name).read_bytes() for name in ("state-1.json", "lock-1.json"))
    source = dethost.ArraySource(np.arange(1003), name="numbers")
    loader = dethost.Loader(source, global_batch_size={0: 8, 5: 16}, seed=7)
    for _ in range(rounds):
        with contextlib.suppress(dethost.Error):
            loader.iterate(host_id=0, host_count=1).set_state(mutated_json(state, chance))
        with contextlib.suppress(dethost.Error):
            locks.compare_job(
                locks.parse(mutated_json(locked, chance), "fuzz"), locks.parse(locked, "fuzz")
            )


def test_only_our_own_errors_come_out(small):
    result = subprocess.run(
        [sys.executable, "-P", __file__, small.data_dir, "600"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]


def test_a_length_of_2_to_the_60_is_refused(copy_of, command):
    builder = copy_of()
    with open(builder.info.splits["test"].filepaths[0], "r+b") as file:
        file.write(HUGE)
    assert f"claims {2**60} bytes" in command("index", builder.data_dir)[2]


if __name__ == "__main__":
    import tensorflow_datasets  # noqa: F401

    import dethost.cli

    in_use = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + (512 << 20),) * 2)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["DETHOST_CACHE_DIR"] = f"{scratch}/cache"
        fuzz_files(
            shutil.copytree(sys.argv[1], f"{scratch}/data"), int(sys.argv[2]), random.Random(0)
        )
    fuzz_json(5 * int(sys.argv[2]), random.Random(0))
