"""`verify` and `demo` pass every kind of valid dataset, and fail a Loader with a planted fault."""

import json

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

from dethost.errors import DataError
from dethost.formats.base import ShardSet
from dethost.loader.iterator import LoaderIterator
from dethost.loader.loader import Loader
from dethost.testing import write_dataset
from dethost.verify import playback
from dethost.verify.playback import fingerprint

F = tfds.features
RICH = {
    "id": np.int64,
    "text": F.Text(),
    "nested": {"words": F.Sequence(F.Text()), "ragged": F.Sequence(F.Sequence(np.int32))},
    "image": F.Image(shape=(2, 2, 1)),
    "steps": F.Dataset({"note": F.Text(), "reward": np.float32}),
}


def rich(folder, words, text=str):
    examples = [
        {
            "id": n,
            "text": text(n),
            "nested": {"words": words(n), "ragged": [[n] * k for k in range(n % 3)]},
            "image": np.full((2, 2, 1), n, np.uint8),
            "steps": [{"note": "a" * k, "reward": k / 2} for k in range(n % 3)],
        }
        for n in range(6)
    ]
    features = {**RICH, "text": F.Text(optional=True)}
    return write_dataset(folder, {"train": examples}, features=features).data_dir


def test_empty_and_absent_texts_are_valid(tmp_path, command, warnings_logged):
    folder = rich(tmp_path, lambda n: ["w"] * (n % 2), lambda n: "t" if n % 3 else None)
    status, out, _ = command("verify", folder, "--read", "--seed", 0, "--remainder", "pad")
    assert status == 0, out
    assert any("'text' is None in 2 of the examples" in text for text in warnings_logged())


def test_no_strings_have_one_fingerprint_which_is_not_that_of_an_empty_one():
    def of(strings):
        return fingerprint({"x": tf.constant(strings, tf.string)}).numpy().tobytes()

    seen = set()
    for n in range(20):
        of([str(n)])  # Leaves other bytes in freed memory.
        seen.add(of([]))
    assert len(seen) == 1 and of([""]) not in seen


def test_a_lock_tells_none_from_the_empty_text(tmp_path, command):
    def write(text):
        features = {"text": F.Text(optional=True)}
        return write_dataset(tmp_path, {"train": [{"text": text}]}, features=features).data_dir

    lock = tmp_path / "data.lock"
    assert command("verify", write(None), "--read", "--write-lock", lock)[0] == 0
    status, out, _ = command("verify", write(""), "--read", "--lock", lock)
    assert status == 1 and "content changed" in out


def test_the_released_digests_of_rich_features_hold(tmp_path, command):
    lock = tmp_path / "data.lock"
    folder = rich(tmp_path, lambda n: ["w"] * (n + 1))
    assert command("verify", folder, "--read", "--seed", 0, "--write-lock", lock)[0] == 0
    content = json.loads(lock.read_text())["content"]
    assert [
        digest[:8] for digest in content.values()
    ] == "f214aed6 fe24331d ea3d128e 4a380a0f bc6eae4b c52b6ad6".split()


@pytest.fixture
def records_read(monkeypatch):
    """Lists the size of each read, and makes every example count as 64 MiB."""
    sizes, read = [], ShardSet.read
    monkeypatch.setattr(
        ShardSet, "read", lambda s, at, *most: sizes.append(len(at)) or read(s, at, *most)
    )
    monkeypatch.setattr(playback, "example_bytes", lambda job: 64 << 20)
    return sizes


def test_the_demo_decodes_nothing_and_reads_few_large_episodes(tmp_path, command, records_read):
    features = {"steps": F.Dataset({"image": F.Image(), "words": F.Sequence(F.Text())})}
    examples = [{"steps": [{"image": b"no image %d" % n, "words": []}]} for n in range(25)]
    folder = write_dataset(tmp_path, {"train": examples}, features=features).data_dir
    status, out, _ = command("demo", folder)
    assert status == 0 and "global batch 4\n" in out and "The digests are equal" in out
    assert sum(records_read) <= 100


def test_verify_decodes_large_examples_one_at_a_time(tmp_path, command, monkeypatch, records_read):
    sizes, loader_for = [], playback.loader_for

    def noted(job, **settings):
        sizes.append(settings.get("global_batch_size"))
        return loader_for(job, **settings)

    monkeypatch.setattr(playback, "loader_for", noted)
    assert command("verify", write_dataset(tmp_path, {"train": 9}).data_dir, "--read")[0] == 0
    assert sizes[0] == 1


def plant(monkeypatch, hosts, fault):
    """Passes the batches of these hosts through `fault`."""
    iterate = Loader.iterate

    class Faulty(LoaderIterator):
        def __init__(self, batches):
            self.batches = iter(batches)

        def __next__(self):
            return next(self.batches)

        def close(self):
            pass

    def faulty(loader, **options):
        iterator = iterate(loader, **options)
        return Faulty(fault(list(iterator))) if options["host_id"] in hosts else iterator

    monkeypatch.setattr(Loader, "iterate", faulty)


def without_filler_batches(batches):
    return [batch for batch in batches if batch["mask"].any()]


def unmasked(batches):
    return [{**batch, "mask": np.ones_like(batch["mask"])} for batch in batches]


def failing(batches):
    raise DataError("planted")


SMALL_JOB = "--size 41 --hosts 4 --batch-size 8 --seed 0"
LARGE_JOB = "--size 1281167 --hosts 1024 --batch-size 4096 --seed 0"


@pytest.mark.parametrize("name", ["verify", "plan"])
@pytest.mark.parametrize(
    ("job", "hosts", "fault", "kind", "message"),
    [
        (SMALL_JOB, range(4), without_filler_batches, "unequal batch counts", "5 on hosts 1-3"),
        (SMALL_JOB, [2], lambda batches: batches + batches, "unequal batch counts", "7 on host 2"),
        (SMALL_JOB, range(4), lambda batches: batches[:-1], "wrong batch count", "5 on hosts 0-3"),
        (SMALL_JOB, [1], unmasked, "depends on the topology", "host 1 got other examples"),
        (SMALL_JOB, [3], failing, "pipeline error", "Host 3 fails: planted"),
        (LARGE_JOB, [1023], without_filler_batches, "unequal batch counts", "312 on host 1023"),
        (LARGE_JOB, [803], unmasked, "depends on the topology", "host 803 got"),
    ],
)
def test_a_fault_in_what_a_host_is_given_is_found(
    command, monkeypatch, name, job, hosts, fault, kind, message
):
    plant(monkeypatch, hosts, fault)
    status, out, _ = command(name, *job.split(), "--json")
    (finding,) = json.loads(out)["findings"]
    assert (status, finding["kind"]) == (1, kind) and message in finding["message"]


@pytest.mark.parametrize("mode", ["carry", "drop", "pad"])
@pytest.mark.parametrize("size", [0, 3, 8, 41, 10**15])
def test_a_valid_loader_passes(command, mode, size):
    job = ["--size", size, "--hosts", "1,2,8", "--epochs", 3, "--last-batch", mode]
    assert command("verify", *job)[0] == 0


def test_the_work_does_not_grow_with_steps_or_hosts(command, monkeypatch):
    made = []
    plant(monkeypatch, range(1024), lambda batches: made.extend(batches) or batches)
    status, out, _ = command("verify", *LARGE_JOB.split())
    assert status == 0 and "a sample of about 256 hosts" in out
    assert 256 <= len(made) <= 260
