"""Which files a `FileSource` reads, and loose records."""

import os
import sys

import numpy as np
import pytest
import s3_server
import writers
from helpers import alone, in_order
from writers import corpus, documents_of, lines

import dethost
from dethost import DataError, FileSource
from dethost.errors import ArgumentError, ExampleError
from dethost.formats import registry


def fill(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(lines([{"name": name}]))
    return folder


def names(files, **options):
    return [example["name"] for example in FileSource(files, **options)]


def test_only_the_data_of_a_folder_is_read(tmp_path, warnings_logged):
    data = ["_own.jsonl", "a.jsonl", "b[1].jsonl", "sub/c.jsonl"]
    junk = ["_SUCCESS", ".a.jsonl.crc", "._a.jsonl", "README.md", "dataset_info.json"]
    folder = fill(tmp_path / "x[1]", *data, *junk, ".git/d.jsonl", "_temporary/e.jsonl")
    assert names(folder) == names(f"{folder}/*") == names(f"{folder}/**/*.jsonl") == data
    assert names(folder / "b[1].jsonl") == ["b[1].jsonl"]
    assert not warnings_logged()
    (folder / "empty.jsonl").touch()
    fill(folder, "notes.txt", "stats.json")
    assert names(folder) == data
    assert all(any(x in w for w in warnings_logged()) for x in ("empty", "notes.txt", "stats.json"))


def test_a_list_keeps_its_order_and_all_else_is_sorted(tmp_path, monkeypatch):
    monkeypatch.chdir(fill(tmp_path, "a.jsonl", "b.jsonl", "c.json", "d/e.jsonl"))
    assert names(["c.json", tmp_path / "d", "[ab].jsonl"]) == [
        *("c.json", "d/e.jsonl", "a.jsonl", "b.jsonl")
    ]
    assert names(iter(["b.jsonl", "a.jsonl"])) == names({"b.jsonl", "a.jsonl"}) == names("*.jsonl")
    assert names(["b.jsonl", "a.jsonl", "b.jsonl"]) == ["b.jsonl", "a.jsonl", "b.jsonl"]
    source = FileSource("a.jsonl")
    monkeypatch.chdir("d")
    assert list(source) == [{"name": "a.jsonl"}]


def test_a_second_link_to_a_folder_is_warned_of(tmp_path, warnings_logged):
    (tmp_path / "mix").mkdir()
    for name in ("web", "web2"):
        (tmp_path / "mix" / name).symlink_to(fill(tmp_path / "data", "a.jsonl"))
    assert names([tmp_path / "mix/web"] * 2) == names(tmp_path / "mix/*") == ["a.jsonl"] * 2
    assert not any("links" in message for message in warnings_logged())
    assert names(tmp_path / "mix") == names(tmp_path / "mix/**/*.jsonl") == ["a.jsonl"]
    assert sum("mix/web2. To read a folder twice" in x for x in warnings_logged()) == 2


@pytest.mark.parametrize("place", ["{n}", "{n}/*.jsonl", "all/a-{n:05}-of-{count:05}*"])
def test_listing_ten_times_the_places_takes_ten_times_the_work(tmp_path, place):
    def lines_run(count):
        folder = tmp_path / str(count)
        for n in range(count):
            fill(folder, f"{n}/a.jsonl", f"all/a-{n:05}-of-{count:05}.jsonl")
        places = [f"{folder}/{place.format(n=n, count=count)}" for n in range(count)]
        total = 0

        def trace(*_):
            nonlocal total
            total += 1
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            assert len(registry.find_files(places, None).shards) == count
        finally:
            sys.settrace(before)
        return total

    assert lines_run(300) < 11 * lines_run(30)


def test_links_to_files_and_in_circles(tmp_path, warnings_logged):
    folder = fill(tmp_path / "data", "b.jsonl")
    (folder / "a.jsonl").symlink_to(fill(tmp_path, "blob") / "blob")
    (folder / "again").symlink_to(folder)
    assert names(folder) == ["blob", "b.jsonl"] and not warnings_logged()
    (tmp_path / "blob").unlink()
    with pytest.raises(DataError, match=r"a\.jsonl is missing"):
        FileSource(folder)


@pytest.mark.parametrize(
    ("present", "pattern", "missing"),
    [
        ([0, 1, 3], "", "00002"),
        ([0, 1, 3], "*", "00002"),
        ([0, 1, 2], "train-*.jsonl", "00003"),
        ([1, 2, 3], "**/*", "00000"),
        ([1, 2, 4], "", "00003"),
        ([0, 1, 3], "train-0000[0-2]*", "00002"),
        ([0, 1, 3], "train-000*", "00002"),
        ([1, 2, 3, 4], "", None),
        ([0, 1, 3], "train-0000[01]*", None),
    ],
)
def test_a_gap_in_a_series(tmp_path, present, pattern, missing):
    files = [f"train-{n:05}-of-00004-{n * 7919:x}.jsonl" for n in present]
    fill(tmp_path, *files)
    assert names([tmp_path / name for name in files]) == files
    if missing is None:
        assert names(tmp_path / pattern) == files[: 2 if pattern else 4]
    else:
        with pytest.raises(DataError, match=f"train-{missing}-of-00004.* is missing.*list"):
            FileSource(tmp_path / pattern)


def test_likely_mistakes_are_warned_of(tmp_path, warnings_logged):
    FileSource(fill(tmp_path / "test" / "train", "train-0.jsonl", "train-1.jsonl"))
    assert not warnings_logged()
    FileSource(fill(tmp_path / "splits", "train/0.jsonl", "validation/0.jsonl"))
    assert "several splits" in warnings_logged()[0]
    writers.jsonl(fill(tmp_path / "twins", "a.jsonl") / "a.jsonl.gz", [[1]])
    FileSource(tmp_path / "twins")
    assert "more than once" in warnings_logged()[1]
    FileSource(fill(tmp_path / "old", "a-0-of-1.jsonl", "a-0-of-2.jsonl", "a-1-of-2.jsonl"))
    assert "more than once" in warnings_logged()[2]
    FileSource(fill(tmp_path / "delta", "a.jsonl", "_delta_log/0.json", "_en/b.jsonl"))
    assert "table's log" in warnings_logged()[3] and "_en" in warnings_logged()[4]
    assert names(tmp_path / "delta" / "_e*" / "*") == ["_en/b.jsonl"]


@pytest.mark.parametrize(
    ("held", "files", "options", "message"),
    [
        (["a.jsonl"], "*.parquet", {}, r"\*\.parquet matches no file"),
        (["a.jsonl"], "b.jsonl", {}, r"b\.jsonl is missing"),
        (["README.md"], "", {}, "has no data, but only README.md"),
        (["a.jsonl", "b.parquet"], "", {}, "several formats"),
        (["train-0"], "", {}, "does not tell its format"),
        (["a.bin"], "", {}, "use TokenSource"),
        (["a.jsonl"], "", {"format": "csv"}, "format must be one of"),
        (["a.jsonl"], "", {"format": "parquet"}, "format is 'parquet', but the files are a.jsonl"),
        (["a.jsonl"], "", {"columns": "name"}, "columns must be a list"),
        (["a.jsonl"], "", {"columns": ["nme"]}, r"has the column 'nme'. They have \['name'\]"),
        (["a.jsonl"], "", {"features": {}}, "features= does not apply to jsonl"),
        (["a.tfrecord"], "", {"columns": ["a"]}, "columns= does not apply to tfrecord"),
        (["a.jsonl.bz2"], "", {}, "compressed with bz2"),
    ],
)
def test_refusals(tmp_path, held, files, options, message):
    with pytest.raises(dethost.Error, match=message):
        FileSource(fill(tmp_path, *held) / files, **options)


@pytest.mark.parametrize("files", [[], None, 3, "", b"a", {"train": "a"}, ["a", "s3://b/c"]])
def test_files_that_are_no_places(files):
    with pytest.raises(ArgumentError, match="files"):
        FileSource(files)


def test_format_names_what_the_names_do_not(tmp_path):
    assert names(fill(tmp_path, "part-0", "part-1", "_SUCCESS"), format="jsonl") == [
        *("part-0", "part-1")
    ]


def test_globs_and_failing_listings_on_a_bucket(tmp_path):
    fill(tmp_path, "a/1.jsonl", "a/b/2.jsonl", "ab/3.jsonl")
    with s3_server.serve() as s3:
        url = s3.upload_tree(tmp_path, "globs")
        assert names(f"{url}/a") == names(f"{url}/a/**/*.jsonl") == ["a/1.jsonl", "a/b/2.jsonl"]
        assert names(f"{url}/a*/?.jsonl") == ["a/1.jsonl", "ab/3.jsonl"]
        assert names(f"{url}/a/?.jsonl") == ["a/1.jsonl"]
        s3.is_hit = lambda request: "a%2Fb" in request.path and "list-type" in request.path
        s3.faults = iter([403] * 9)
        with pytest.raises(DataError, match="a/b cannot be read"):
            FileSource(f"{url}/a")
        s3.reset()
        s3.may_list = False
        assert names([f"{url}/ab/3.jsonl"]) == ["ab/3.jsonl"]


def test_a_large_remote_array_record_is_counted_from_its_ends(tmp_path):
    records = [os.urandom(100) for _ in range(40_000)]
    writers.array_record(tmp_path / "a.array_record", records, bytes)
    with s3_server.serve_files(tmp_path) as server:
        source = FileSource(f"{server.url}/a.array_record")
        fetched = sum(entry["bytes"] for entry in server.log)
        assert fetched < (tmp_path / "a.array_record").stat().st_size / 2
        assert (len(source), source[39_999]) == (40_000, records[-1])


def test_records_are_bytes_without_a_spec(tmp_path):
    writers.tfrecord(path := tmp_path / "a.tfrecords", corpus(5))
    expected = list(map(writers.serialized, corpus(5)))
    assert list(FileSource(path)) == expected
    loader = dethost.Loader(FileSource(path), global_batch_size=5, shuffle=False)
    assert next(alone(loader)).tolist() == expected


def test_each_kind_of_spec(tmp_path, warnings_logged):
    import tensorflow as tf

    writers.tfrecord(path := tmp_path / "a.tfrecord", [[1, 2], [3, 4, 5, 6], []])
    flat = [[1, 2], [3, 4, 5, 6], []]
    for spec in tf.io.VarLenFeature(tf.int64), tf.io.RaggedFeature(tf.int64):
        assert documents_of(FileSource(path, features={"tokens": spec})) == flat
    features = {
        "tokens": tf.io.FixedLenSequenceFeature([2], tf.int64, allow_missing=True),
        "weight": tf.io.FixedLenFeature([], tf.float32, 0.5),
    }
    np.testing.assert_equal(
        FileSource(path, features=features)[1], {"tokens": [[3, 4], [5, 6]], "weight": 0.5}
    )
    assert not warnings_logged()
    FileSource(path, features={"tokns": tf.io.VarLenFeature(tf.int64)})
    assert "['tokns'], which index 0" in warnings_logged()[0]
    fixed = FileSource(path, features={"tokens": tf.io.FixedLenFeature([2], tf.int64)})
    with pytest.raises(ExampleError, match=r"record 1 of .*does not fit features.*\['tokens'\]"):
        list(alone(in_order(fixed, preprocess_fn=lambda example: example)))
    with pytest.raises(ArgumentError, match="must be a FixedLenFeature"):
        FileSource(path, features={"a": tf.io.SparseFeature("i", "v", tf.int64, 3)})


def test_a_compressed_tfrecord_is_refused_with_the_cause(tmp_path):
    writers.tfrecord(tmp_path / "a.tfrecord", corpus(50), "GZIP")
    with pytest.raises(DataError, match=r"a\.tfrecord should be TFRecord, but is compressed with"):
        FileSource(tmp_path)


def test_the_command_takes_what_a_shell_expands(tmp_path, command):
    fill(tmp_path, "a.jsonl", "b.jsonl")
    writers.parquet(tmp_path / "c.parquet", [[1]])
    assert "Wrote 2 indexes" in command("index", tmp_path / "a.jsonl", tmp_path / "b.jsonl")[1]
    assert "these files are parquet" in command("index", tmp_path / "*.parquet")[1]
    assert "--eos-id" in command("index", tmp_path / "*.bin")[2]
