"""What works and what is refused on dethost-lite. An error that names TensorFlow skips none."""

import pathlib
import shutil

import pytest
import writers
from helpers import alone, in_order, numbers, on_hosts, real, run_python

import dethost
from dethost.errors import MissingLibraryError
from dethost.testing import FakeBuilder, write_dataset
from dethost.util.lazy import is_installed

SAMPLES = pathlib.Path(__file__).parent / "formats"
TFDS = SAMPLES / "index-1"
RECORDS = SAMPLES / "loose-index-1/a.tfrecord"
EXTRA = 'pip install "./lite[tensorflow]"'

pytestmark = pytest.mark.skipif(is_installed("tensorflow"), reason="for dethost-lite")


def same(example):
    return example


def is_even(example):
    return bool(example["id"] % 2 == 0)


def first_batch(loader):
    return next(alone(loader))["id"].tolist()


def refusal(action):
    with pytest.raises(MissingLibraryError, match="which is not installed") as caught:
        action()
    return str(caught.value)


FORGIVING = dethost.LoaderOptions(max_bad_records=100, num_workers=1)
# A function, a call that takes it, what to look at in the result, and the right value of that.
USES = {
    "preprocess_fn": (same, lambda s, f: in_order(s, 2, preprocess_fn=f), first_batch, [0, 1]),
    "batch_fn": (same, lambda s, f: in_order(s, 2, batch_fn=f), first_batch, [0, 1]),
    "map": (same, lambda s, f: s.map(f), lambda source: source[3]["id"], 3),
    "find": (is_even, lambda s, f: s.find(f), list, [0, 2]),
    "filter": (is_even, lambda s, f: s.filter(f), len, 2),
    "group_by": (is_even, lambda s, f: s.group_by(f), sorted, [False, True]),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("kind", ["arrays", "objects", "file"])
def test_an_unmarked_function_is_refused_at_once_and_numpy_fn_is_the_way_out(use, kind, tmp_path):
    rows = [{"id": n} for n in range(4)]
    (tmp_path / "a.jsonl").write_bytes(writers.lines(rows))
    source = {
        "arrays": numbers(4),
        "objects": dethost.SequenceSource(rows),
        "file": dethost.FileSource(tmp_path / "a.jsonl"),
    }[kind]
    function, call, look, expected = USES[use]
    message = refusal(lambda: call(source, function))
    assert "dethost.numpy_fn" in message and EXTRA in message
    assert look(call(source, dethost.numpy_fn(function))) == expected


@pytest.mark.parametrize("role", ["preprocess_fn", "batch_fn"])
def test_the_error_is_not_left_to_workers_or_taken_for_damage(role):
    mixture = dethost.Mixture({"a": numbers(4), "b": numbers(4)}, {"a": 1, "b": 1})
    options = {"global_batch_size": 2, "seed": 0, "options": FORGIVING, role: same}
    assert role in refusal(lambda: dethost.Loader(mixture, **options))


@pytest.mark.parametrize(
    "action",
    [
        lambda: dethost.TfdsSource(TFDS, "train"),
        lambda: dethost.FileSource(RECORDS, features={"id": None}),
        lambda: dethost.get_read_instruction_for_host("train", 10, host_id=0, host_count=2),
        lambda: dethost.create_dataset(None, split="train", shuffle=False),
        lambda: dethost.pad_dataset(None, batch_dims=[2], pad_up_to_batches=2, cardinality=2),
        lambda: in_order(numbers(8)).as_dataset(host_id=0, host_count=1),
        lambda: dethost.AUTOTUNE,
        lambda: FakeBuilder({"train": 3}),
        lambda: write_dataset("never-made", {"train": 3}),
    ],
)
def test_what_needs_tensorflow_or_tfds_names_the_extra(action):
    assert EXTRA in refusal(action)


def test_array_record_files_name_their_library(tmp_path):
    (tmp_path / "a.array_record").write_bytes(bytes(100))
    assert "pip install array_record" in refusal(lambda: dethost.FileSource(tmp_path))


@pytest.mark.parametrize(
    "words",
    [
        ["demo", TFDS],
        ["index", TFDS],
        ["verify", TFDS, "--read"],
        ["locate", TFDS, "--hosts", 2, "--batch-size", 4, "--step", 0],
        ["plan", "--size", 100, "--split", "train[:50%]", "--hosts", 2, "--batch-size", 4],
    ],
)
def test_a_command_that_needs_tfds_says_so_in_one_line(command, words):
    status, out, err = command(*words)
    assert (status, out, err.count("\n")) == (2, "", 1) and EXTRA in err


@pytest.mark.parametrize("name", ["mistyped", "speech/*.tar", SAMPLES / "loose-index-1"])
def test_a_command_on_other_data_does_not_ask_for_tfds(command, name):
    status, _, err = command("verify", name, "--read")
    assert status == 2 and "--loader" in err and EXTRA not in err


def test_the_folder_of_tfds_data_is_not_taken_for_the_library(tmp_path):
    (tmp_path / "tensorflow_datasets").mkdir()
    code = """
        import sys, dethost
        sys.path.append(sys.argv[1])
        dethost.TfdsSource(sys.argv[2], "train")
    """
    assert EXTRA in run_python(code, tmp_path, TFDS, check=False).stderr


def test_the_demo_runs_the_parts_that_it_can(command):
    status, out, _ = command("demo")
    assert status == 0 and out.count("The digests are equal") == 2
    assert "Host shares are left out" in out


def test_tfrecord_files_give_their_records(tmp_path, command):
    shutil.copy(RECORDS, tmp_path)
    assert command("index", tmp_path)[0] == 0
    source = dethost.FileSource(tmp_path)
    records = [source[index] for index in range(len(source))]
    # A record stands between 12 bytes of length and checksum, and 4 more of checksum.
    assert sum(len(record) + 16 for record in records) == RECORDS.stat().st_size
    assert all(record in RECORDS.read_bytes() for record in records)
    size = dethost.numpy_fn(lambda record: {"id": len(record)})
    assert real(alone(in_order(source, 1, preprocess_fn=size))) == list(map(len, records))


JOB = """
import dethost

def train():
    texts = dethost.FileSource("a.parquet").prepare("rows", None, pack=dethost.Packing(32))
    tokens = dethost.TokenSource("b.bin", dtype="uint16", eos_id=9).prepare("b").pack(32)
    rows = {"a": texts, "b": tokens}
    same = dethost.numpy_fn(lambda row: {"tokens": row["tokens"].astype("int32")})
    mixture = dethost.Mixture(rows, {"a": 1, "b": 1})
    return dethost.Loader(mixture, global_batch_size=4, seed=0, preprocess_fn=same)
"""


def test_a_packed_mixture_of_prepared_files_passes_the_checks(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    writers.parquet(tmp_path / "a.parquet", writers.corpus(50))
    writers.bare(tmp_path / "b.bin", writers.corpus(50))
    (tmp_path / "lite_job.py").write_text(JOB)
    loader = ["--loader", "lite_job.py:train"]
    assert command("verify", *loader, "--hosts", "1,2")[0] == 0
    assert command("plan", *loader, "--hosts", 2)[0] == 0
    status, out, _ = command("locate", *loader, "--step", 3)
    assert status == 0 and "a.parquet" in out and "b.bin" in out


def test_workers_give_the_batches_of_threads():
    def batches(workers):
        options = dethost.LoaderOptions(num_workers=workers)
        function = dethost.numpy_fn(lambda row, rng: {"id": row["id"] + rng.integers(100)})
        loader = in_order(numbers(16), seed=0, preprocess_fn=function, options=options)
        return real(on_hosts(loader, 1))

    assert batches(1) == batches(0)
