"""The `dethost` command."""

import dataclasses
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import as_numpy, on_hosts, one_epoch, real, run_python, share
from PIL import Image

import dethost
from dethost.planning import plan as planning
from dethost.planning.shares import Cut
from dethost.testing import write_dataset
from dethost.verify import job as jobs
from dethost.verify import playback


def kinds(result):
    return {finding["kind"] for finding in result["findings"]}


def test_the_demo(command, small):
    status, out, _ = command("demo")
    assert status == 0 and out.count("The digests are equal") == 2
    drawn = [line.split()[-1] for line in out.splitlines() if line.startswith(("web", "code"))]
    assert drawn == ["720", "480"]
    totals = [line.split()[1:] for line in out.splitlines() if line.split()[:1] == ["all"]]
    assert totals == [["equal", "1,000", "3", "0"]] * 3 + [["equal", "1,003", "0", "37"]]
    assert "validation[2:3]" in command("demo", small.data_dir, "--split", "validation")[1]


@pytest.mark.parametrize("policy", ["drop", "balance", "first", "pad"])
def test_plan_says_what_create_dataset_does(as_json, small, policy):
    spec = "train[330:350]+test"
    options = ["--split", spec, "--hosts", 3, "--batch-size", 12, "--epochs", 2]
    result = as_json(
        "plan",
        small.data_dir,
        *options,
        "--remainder",
        policy,
        status=policy in ("balance", "first"),
    )
    for host in result["hosts"]:
        split = share(small, spec, host["host"], 3, policy)
        batches = as_numpy(one_epoch(small, split, batch_dims=[4], num_epochs=2))
        read = len(real(batches))
        split_info = small.info.splits[split]
        assert (host["batches"], host["examples"]) == (len(batches), read)
        assert (host["filler"], host["dropped"]) == (
            4 * len(batches) - read,
            2 * split_info.num_examples - read,
        )
        assert sorted(host["files"]) == split_info.filenames
    assert result["totals"]["examples"] + result["totals"]["dropped"] == 2 * 37


@pytest.mark.parametrize("mode", ["carry", "drop", "pad"])
def test_plan_says_what_the_loader_does(as_json, mode):
    options = ["--hosts", 3, "--batch-size", 12, "--epochs", 3, "--last-batch", mode]
    source = dethost.ArraySource({"id": np.arange(41)})
    loader = dethost.Loader(source, global_batch_size=12, seed=0, num_epochs=3, last_batch=mode)
    for host in as_json("plan", "--size", 41, *options)["hosts"]:
        batches = list(loader.iterate(host_id=host["host"], host_count=3))
        read = len(real(batches))
        assert [host[n] for n in ("batches", "examples", "filler")] == [
            len(batches),
            read,
            4 * len(batches) - read,
        ]


def test_thousands_of_hosts_fit_a_screen(command):
    status, out, _ = command(
        "plan", "--size", "1,281,167", "--hosts", "4_096", "--remainder", " PAD"
    )
    assert status == 0 and len(out.splitlines()) < 16
    assert "0-3214 each" in out and "train[0:313]" in out


@pytest.mark.parametrize(
    ("options", "colour"),
    [
        (["--remainder", "drop", "--seed", 0], (0xCC, 0x33, 0x11)),
        (["--remainder", "pad"], (0xEE, 0xCC, 0x66)),
        (["--last-batch", "drop", "--epochs", 2], (0xCC, 0x33, 0x11)),
        (["--block-shuffle", "--seed", 0], (0xEE, 0xCC, 0x66)),
    ],
)
def test_the_plot_shows_filler_and_dropped(command, small, tmp_path, options, colour):
    job = [small.data_dir, "--hosts", 4, "--batch-size", 64, *options]
    assert command("plan", *job, "--plot", tmp_path / "plan.png")[0] == 0
    with Image.open(tmp_path / "plan.png") as image:
        above_legend = np.asarray(image)[:380, :, :3]
    assert (above_legend == colour).all(axis=-1).sum() > 300


def test_verify_skips_counts_of_a_range_that_do_not_divide(as_json):
    result = as_json(
        "verify", "--size", 1003, "--hosts", "1, 2,8 - 12", "--batch-size", 24, "--seed", 0
    )
    assert (result["hosts"], result["skipped"], result["ok"]) == ([1, 2, 8, 12], [9, 10, 11], True)
    assert "Enumerated all 1008 rows" in result["checked"][0]
    huge = as_json("verify", "--size", 10**15, "--hosts", 4, "--batch-size", 24, "--seed", 0)
    assert "Sampled 64 of" in huge["checked"][0]


def test_unequal_counts_are_found_and_the_hint_works(as_json, small):
    job = ["verify", small.data_dir, "--split", "validation", "--hosts", 2, "--batch-size", 2]
    (finding,) = as_json(*job, "--remainder", "balance", status=1)["findings"]
    assert "(2 on host 0, 1 on host 1)" in finding["message"]
    assert "--remainder pad" in finding["cure"]
    assert as_json(*job, "--remainder", "pad", "--read")["ok"]


def test_what_is_dropped_by_design_is_reported_and_no_failure(as_json):
    notes = as_json("verify", "--size", 23, "--hosts", 2, "--batch-size", 8, "--remainder", "drop")[
        "notes"
    ]
    assert "6 of the examples in all" in notes[0] and "train[22:23]" in notes[1]


@pytest.mark.parametrize("way", [[], ["--remainder", "drop"], ["--remainder", "pad"]])
def test_a_spec_that_overlaps_fails(as_json, small, way):
    job = [small.data_dir, "--split", "train[:10] + train[5:15]", "--hosts", 2, *way]
    (finding,) = as_json("verify", *job, status=1)["findings"]
    assert finding["kind"] == "overlap" and "train[5:10]" in finding["message"]


@pytest.mark.parametrize(("shift", "kind"), [((0, 1), "overlap"), ((1, 0), "missing")])
def test_a_planner_that_errs_is_caught(as_json, monkeypatch, shift, kind):
    bounds = Cut._bounds
    monkeypatch.setattr(Cut, "_bounds", lambda *a: tuple(np.add(bounds(*a), shift).tolist()))
    assert kind in kinds(
        as_json("verify", "--size", 20, "--hosts", 4, "--remainder", "pad", status=1)
    )


def test_a_padded_count_that_is_too_small_is_caught(as_json, monkeypatch):
    monkeypatch.setattr(jobs.counts, "padded_count", lambda *arguments: 2)
    assert kinds(as_json("verify", "--size", 9, "--hosts", 4, "--remainder", "pad", status=1)) == {
        "missing"
    }


@pytest.mark.parametrize("size", [1000, 10**12])
def test_a_shuffle_that_is_no_permutation_is_caught(as_json, monkeypatch, size):
    permute = planning.permute
    monkeypatch.setattr(planning, "permute", lambda *a, **k: permute(*a, **k) // 2 * 2)
    assert kinds(as_json("verify", "--size", size, "--batch-size", 8, "--seed", 0, status=1)) == {
        "overlap"
    }


def test_hosts_with_the_same_rows_are_caught(as_json, monkeypatch):
    monkeypatch.setattr(jobs, "host_rows", lambda size, host, count: range(size // count))
    assert kinds(as_json("verify", "--size", 99, "--hosts", 2, "--batch-size", 8, status=1)) == {
        "overlap"
    }


@pytest.mark.parametrize("way", [[], ["--remainder", "pad"]])
def test_read_catches_a_pipeline_that_departs_from_the_plan(as_json, small, monkeypatch, way):
    job = ["verify", small.data_dir, "--hosts", 2, "--batch-size", 64, "--seed", 0, "--read", *way]
    assert as_json(*job)["ok"]
    play = playback.play
    other = {"parts": (dethost.planning.shares.Part("train", 1, 1003),)}
    monkeypatch.setattr(playback, "play", lambda job, n: play(dataclasses.replace(job, **other), n))
    assert "wrong examples" in kinds(as_json(*job, status=1))


@pytest.mark.parametrize("way", [[], ["--remainder", "pad"]])
def test_a_lock_says_what_changed(as_json, tmp_path, monkeypatch, way):
    def write(changed=None):
        return write_dataset(
            tmp_path, {"train": [{"id": -1 if n == changed else n} for n in range(64)]}, shards=2
        )

    lock = tmp_path / "data.lock"
    job = ["verify", write().data_dir, "--hosts", 2, "--batch-size", 8, "--seed", 0, *way]
    as_json(*job, "--read", "--write-lock", lock)
    job += ["--lock", lock]
    write()
    assert as_json(*job, "--read")["ok"]
    assert "seed was 0 and is 1" in as_json(*job, "--seed", 1, status=1)["findings"][0]["message"]
    write(changed=9)
    assert "needs --read" in as_json(*job)["notes"][-1]
    assert "train[8:12]" in as_json(*job, "--read", status=1)["findings"][0]["message"]
    write_dataset(tmp_path, {"train": 64}, shards={"train": [30, 34]})
    monkeypatch.setattr(planning, "permute", lambda values, size, *_, **__: size - 1 - values)
    assert kinds(as_json(*job, status=1)) == {"order changed"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_lock_survives_an_editor(as_json, tmp_path, encoding):
    job = ["verify", "--size", 50, "--batch-size", 8, "--seed", 0]
    as_json(*job, "--write-lock", lock := tmp_path / "data.lock")
    lock.write_bytes(lock.read_text().replace("\n", " \r\n").encode(encoding))
    assert as_json(*job, "--lock", lock, "--hosts", 4)["ok"]


def test_a_pipeline_of_the_user(as_json, tmp_path, monkeypatch):
    (tmp_path / "my_data.py").write_text(
        "print('chatter')\n"
        "def batches(host, count): return [{'n': [n]} for n in range(host, 6, count)]"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(".")
    job = ["verify", "--key", "n", "--pipeline"]
    assert as_json(*job, "my_data:batches", "--hosts", "1-3", "--size", 6)["ok"]
    assert kinds(as_json(*job, "my_data.py:batches", "--hosts", 4, status=1)) == {
        "unequal batch counts"
    }
    assert kinds(as_json(*job, "my_data:batches", "--size", 7, status=1)) == {"missing"}


@pytest.fixture
def pipeline(tmp_path, monkeypatch):
    """Returns a function that writes a pipeline's file, and gives the arguments that verify it."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(code="def batches(host, count): return [([host], [0.5])]"):
        (tmp_path / "data.py").write_text(f"import sys\n{code}")
        return ["verify", "--pipeline", f"{tmp_path}/data.py:batches", "--key", "0"]

    return write


def test_a_pipeline_that_yields_nothing_or_exits_fails(as_json, command, pipeline):
    empty = pipeline("def batches(*host): return []")
    assert kinds(as_json(*empty, status=1)) == {"no examples"}
    assert as_json(*empty, "--size", 0)["ok"]
    assert "--epochs=0" in command(*empty, "--size", 5, "--epochs", 0)[2]
    exiting = pipeline("def batches(*host): sys.exit(0)")
    assert kinds(as_json(*exiting, status=1)) == {"pipeline error"}
    status, _, error = command(*pipeline("sys.exit(0)"))
    assert status == 2 and "cannot import" in error and "SystemExit(0)" in error


@pytest.mark.parametrize(
    ("arguments", "note"),
    [
        ("mnist --seed 0 --read", "DATASET, --seed, --read were not used"),
        ("--split test --data-dir x", "--data-dir, --split were not used"),
        ("--remainder pad --index-dir x", "--remainder, --index-dir were not used"),
        ("--block-shuffle --last-batch pad", "--last-batch, --block-shuffle were not used"),
        ("--epochs 2", "--epochs was not used"),
        ("--batch-size 8", "--batch-size was not used"),
    ],
)
def test_options_that_a_pipeline_does_not_use_are_named(as_json, pipeline, arguments, note):
    first, second, _ = as_json(*pipeline(), "--hosts", "1,2", *arguments.split())["notes"]
    assert first.startswith(note) and "host counts were not compared" in second


def test_options_that_are_used_are_not_named(as_json, pipeline):
    (note,) = as_json(*pipeline(), "--size", 2, "--hosts", 2, "--mask-key", "real")["notes"]
    assert "not used" not in note
    assert (
        "--key and --mask-key were not" in as_json("verify", "--size", 2, "--key", "n")["notes"][-1]
    )


@pytest.mark.parametrize(
    ("arguments", "lines"),
    [
        ("verify --size 9 > /dev/full", 1),
        ("plan --size 9 --hosts 999 --json > /dev/full", 1),
        ("--help > /dev/full", 1),
        ("verify --size 9 >&-", 1),
        ("verify --size 9 > /dev/full 2>&1", 0),
        ("verify --size 9 > /dev/full 2>&-", 0),
    ],
)
def test_output_that_cannot_be_written_is_no_verdict(arguments, lines):
    environment = {**os.environ, "PYTHONUNBUFFERED": ""}
    shell = ["sh", "-c", f'"$0" -m dethost {arguments}', sys.executable]
    result = subprocess.run(shell, capture_output=True, text=True, env=environment)
    assert result.returncode == 2
    assert len(result.stderr.splitlines()) == result.stderr.count("not complete") == lines


def test_locate_finds_the_record_behind_a_row(as_json, command, small):
    job = [
        small.data_dir,
        "--split",
        "test+train",
        "--hosts",
        2,
        "--batch-size",
        8,
        "--seed",
        3,
        "--epochs",
        2,
    ]
    loader = dethost.Loader(dethost.TfdsSource(small, "test+train"), global_batch_size=8, seed=3)
    (batch,) = on_hosts(loader, 2, 1, start_step=127)
    rows = as_json("locate", *job, "--step", 127)["rows"]
    assert [(row["row"], row["host"], row["epoch"]) for row in rows] == [
        (n, n // 4, n // 4) for n in range(8)
    ]
    for row, uid in zip(rows, batch["uid"], strict=True):
        import tensorflow as tf

        (record,) = tf.data.TFRecordDataset(row["file"]).skip(row["record"]).take(1)
        assert small.info.features.deserialize_example(record)["uid"] == uid
    assert rows[5] in as_json("locate", *job, "--index", rows[5]["index"])["rows"]
    last = ["locate", "--size", 3, "--batch-size", 2]
    assert "filler" in command(*last, "--step", 1)[1]
    assert "dropped" in command(*last, "--index", 2, "--last-batch", "drop")[1]


def test_datasets_as_people_name_them(as_json, small, tmp_path, monkeypatch):
    shutil.copytree(small.data_dir, tmp_path / "small" / "1.0.0")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    spellings = [[f"{tmp_path}/small/"], ["small"], ["small:1.0.0", "--data-dir", f"{tmp_path}/"]]
    for arguments in spellings:
        assert as_json("plan", *arguments, "--split", " train[:80%] + test ")["size"] == 819


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("plan", "DATASET or --size"),
        ("plan DATA --size 3", "DATASET or --size"),
        ("plan DATA --split tarin", "train (1003), test (17), validation (3)"),
        ("plan DATA --split train[", "not a spec"),
        ("plan nowhere --data-dir DATA", "no prepared TFDS dataset"),
        ("plan --size ten", "not a whole number"),
        ("plan --size 9 --hosts 1,2", "only verify"),
        ("plan --size 9 --hosts 0", "from 1 up"),
        ("plan --size 9 --hosts 3 --batch-size 8", "Use 6 or 9"),
        ("plan --size 9 --remainder fill", "invalid choice"),
        ("plan --size 9 --remainder pad --last-batch pad", "Leave one out"),
        ("plan --size 9 --block-shuffle", "needs a --seed"),
        ("plan --size 9 --plot plan.doc", "cannot be written"),
        ("verify --size 9 --hosts 9-2", "backwards"),
        ("verify --size 9 --hosts 5-7 --batch-size 4", "cannot be divided"),
        ("verify --size 9 --read", "needs a DATASET"),
        ("verify --size 9 --lock nowhere", "--write-lock"),
        ("verify --size 9 --lock DATA/features.json", "no lock file"),
        ("verify --pipeline nowhere:f", "cannot import"),
        ("verify --pipeline json:nothing", "no function"),
        ("locate --size 9 --batch-size 4 --step 3", "Raise --epochs"),
        ("locate --size 9 --batch-size 4 --index 9", "from 0 to 8"),
        ("locate --size 9 --batch-size 4 --step 0 --remainder pad", "for the Loader"),
        ("index DATA --index-dir DATA/features.json", "cannot be written"),
    ],
)
def test_wrong_usage_takes_a_line_or_two(command, small, arguments, message):
    status, out, error = command(*arguments.replace("DATA", small.data_dir).split())
    assert (status, out) == (2, "")
    assert message in error and len(error.splitlines()) <= 2


def test_metadata_alone_needs_neither_tensorflow_nor_jax(copy_of):
    code = """
        import sys, dethost.cli, dethost.testing
        job = [sys.argv[1], "--hosts", "4", "--batch-size", "8", "--seed", "0"]
        for args in (["verify"], ["verify", "--remainder=pad"], ["plan"], ["locate", "--step=1"]):
            assert dethost.cli.main(args + job) == 0
        assert dethost.cli.main(["index", sys.argv[1]]) == 0
        assert not {"tensorflow", "jax", "hypothesis"} & set(sys.modules)
    """
    assert run_python(code, copy_of().data_dir).stderr == ""
