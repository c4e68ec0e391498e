"""Loose Parquet files."""

import decimal
import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import s3_server
from helpers import alone, in_order, real

import dethost
from dethost import DataError, FileSource
from dethost.formats import parquet


def source_of(folder, *tables, columns=None, **options):
    for number, table in enumerate(tables):
        pq.write_table(pa.table(table), folder / f"{number}.parquet", **options)
    return FileSource(folder, columns=columns)


def described(value):
    """Tells types apart, as `==` does not."""
    if isinstance(value, dict):
        return {key: described(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(described, value))
    return repr(value)


COLUMNS = {
    "int": (pa.array([2**62 + 1, None, 3]), [np.int64(2**62 + 1), None, np.int64(3)]),
    "float": (pa.array([0.5, None, 1], "float32"), [np.float32(0.5), None, np.float32(1)]),
    "bool": (pa.array([True, None, False]), [np.True_, None, np.False_]),
    "text": (pa.array(["é\0", None, ""]), ["é\0", None, ""]),
    "bytes": (pa.array([b"a\0", None, b""]), [b"a\0", None, b""]),
    "label": (pa.array(["a", None, "a"]).dictionary_encode(), ["a", None, "a"]),
    "tokens": (
        pa.array([[1, 2], None, []], pa.list_(pa.uint16())),
        [np.array([1, 2], np.uint16), None, np.array([], np.uint16)],
    ),
    "holes": (
        pa.array([[1], [None, 2], [3]]),
        [np.array([1]), [None, np.int64(2)], np.array([3])],
    ),
    "fixed": (
        pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int8(), 2)),
        list(np.arange(1, 7, dtype=np.int8).reshape(3, 2)),
    ),
    "nested": (pa.array([[[1], []], [], None]), [[np.array([1]), np.array([], int)], [], None]),
    "messages": (
        pa.array([[{"role": "user", "n": 1}], [], [None]]),
        [[{"role": "user", "n": np.int64(1)}], [], [None]],
    ),
    "a.b": (pa.array([decimal.Decimal("1.5")] * 3), [decimal.Decimal("1.5")] * 3),
    "time": (pa.array([1, 2, 3], pa.timestamp("ns")), [np.datetime64(n, "ns") for n in (1, 2, 3)]),
    "nothing": (pa.nulls(3), [None] * 3),
}


def test_a_value_has_its_type_whatever_is_read_with_it(tmp_path):
    source = source_of(tmp_path, {name: array for name, (array, _) in COLUMNS.items()})
    expected = [{name: values[row] for name, (_, values) in COLUMNS.items()} for row in range(3)]
    assert described(source.__getitems__([0, 1, 2])) == described(expected)
    assert described(source.__getitems__([2, 0])) == described(expected[::-2])
    for name in COLUMNS:
        one = FileSource(tmp_path, columns=[name])
        assert described([one[row] for row in range(3)]) == [
            described({name: x[name]}) for x in expected
        ]


def test_as_hugging_face_writes_it(tmp_path):
    import datasets

    features = {
        "text": datasets.Value("string"),
        "image": datasets.Image(),
        "label": datasets.ClassLabel(names=["a", "b"]),
        "grid": datasets.Array2D((2, 2), "float32"),
    }
    grid = [[1, 2], [3, 4]]
    rows = [{"text": "a", "image": {"bytes": b"png", "path": None}, "label": 1, "grid": grid}] * 4
    dataset = datasets.Dataset.from_list(rows, datasets.Features(features))
    dataset.to_parquet(tmp_path / "data" / "train-00000-of-00001.parquet", batch_size=3)
    np.testing.assert_equal(list(FileSource(tmp_path)), rows)
    batch = next(alone(in_order(FileSource(tmp_path, columns=["grid", "label"]), 4)))
    assert (batch["grid"].dtype, batch["grid"].shape) == (np.float32, (4, 2, 2))


def test_files_may_store_the_same_values_in_other_ways(tmp_path):
    one = {"a": pa.array(["x"]).dictionary_encode(), "b": [None], "c": [{"p": [], "q": 1}]}
    other = {"c": [{"q": 2, "p": ["z"]}], "b": [1.5], "a": pa.array(["y"], "large_string")}
    assert list(source_of(tmp_path, one, {"other": pa.nulls(0)}, other)) == [
        {"a": "x", "b": None, "c": {"p": [], "q": 1}},
        {"a": "y", "b": 1.5, "c": {"p": ["z"], "q": 2}},
    ]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ([0], ["x"]),
        (["x"], [b"x"]),
        ([0], [True]),
        ([0], [[0]]),
        ([0.5], [decimal.Decimal(1)]),
        ([[{"x": 0}]], [[{"x": "0"}]]),
        (pa.array([0], pa.timestamp("us")), pa.array([0], pa.timestamp("us", "UTC"))),
    ],
)
def test_values_of_another_kind_are_refused(tmp_path, one, other):
    with pytest.raises(DataError, match=r"'b(.x)?' is .* in .*1\.parquet, but .* in .*0\.parquet"):
        source_of(tmp_path, {"a": [0], "b": one}, {"a": [1], "b": other})
    assert list(FileSource(tmp_path, columns=["a"])) == [{"a": 0}, {"a": 1}]
    with pytest.raises(dethost.Error, match=r"0\.parquet has no column 'z'.* \['a', 'b'\]"):
        FileSource(tmp_path, columns=["z"])


def test_a_column_has_one_wide_type_in_any_order_of_the_files(tmp_path, warnings_logged):
    lists = pa.list_(pa.int8()), pa.large_list(pa.int32()), pa.list_(pa.uint8(), 1)
    numbers = "int16", "uint16", "float32"
    units = "ms", "us", "ms"
    tables = [
        {
            "a": pa.array([[7]], a),
            "b": pa.array([7], b),
            "c": np.array([7], "M8[s]").astype(f"M8[{c}]"),
        }
        for a, b, c in zip(lists, numbers, units, strict=True)
    ]
    row = {"a": np.array([7], np.int32), "b": np.float32(7), "c": np.datetime64(7 * 10**6, "us")}
    for order in itertools.permutations(tables):
        assert described(list(source_of(tmp_path, *order))) == described([row] * 3)
    assert not warnings_logged()


@pytest.mark.parametrize(
    ("large", "other"), [(pa.array([2**63], "uint64"), [-1]), ([2**53 + 1], [0.5])]
)
def test_no_value_changes_to_fit_the_other_files(tmp_path, large, other):
    source = source_of(tmp_path, {"a": large}, {"a": other})
    assert source[1] == {"a": other[0]}
    with pytest.raises(DataError, match=r"'a' of .*0\.parquet has a value that would change"):
        source[0]


def test_what_a_file_lacks_is_none(tmp_path, warnings_logged):
    one = {"text": ["a", "b"], "chat": [[{"role": "x"}], None]}
    other = {"system": ["s"], "chat": [[{"tool": 1, "role": "y"}]], "text": ["c"]}
    assert list(source_of(tmp_path, one, other)) == [
        {"text": "a", "chat": [{"role": "x", "tool": None}], "system": None},
        {"text": "b", "chat": None, "system": None},
        {"text": "c", "chat": [{"role": "y", "tool": 1}], "system": "s"},
    ]
    (warning,) = warnings_logged()
    assert "0.parquet lacks 'chat.tool'" in warning and "0.parquet lacks 'system'" in warning
    assert [row["system"] for row in FileSource(tmp_path, columns=["system"])] == [None, None, "s"]


def test_a_footer_that_claims_no_rows(tmp_path):
    source_of(tmp_path, {"a": range(6)})
    path = tmp_path / "0.parquet"
    # In Thrift: the file's count of 6, and then the list of its one row group.
    count = b"\x16\x0c\x19\x1c"
    content = path.read_bytes()
    assert content.count(count) == 1
    path.write_bytes(content.replace(count, b"\x16\x00\x19\x1c"))
    assert pq.read_metadata(path).num_rows == 0
    assert [row["a"] for row in FileSource(tmp_path)] == list(range(6))
    path.write_bytes(content.replace(count, b"\x16\x0e\x19\x1c"))
    with pytest.raises(DataError, match="claims 7 rows, and its row groups 6"):
        FileSource(tmp_path)


def test_the_row_groups_of_a_window_are_fetched_together(tmp_path, monkeypatch):
    source_of(tmp_path, {"id": range(1600)}, row_group_size=100)
    in_flight = []
    counts = []
    relay = s3_server.Handler.relay

    def counting(request):
        in_flight.append(request)
        counts.append(len(in_flight))
        relay(request)
        in_flight.remove(request)

    monkeypatch.setattr(s3_server.Handler, "do_GET", counting)
    with s3_server.serve_files(tmp_path) as server:
        source = FileSource(f"{server.url}/0.parquet")
        server.log.clear()
        server.delay = 0.2
        shuffle = dethost.BlockShuffle(100, 16, 1)
        loader = dethost.Loader(source, global_batch_size=50, seed=0, num_epochs=1, shuffle=shuffle)
        assert sorted(real(alone(loader))) == list(range(1600))
    assert max(counts) >= 8
    # The footer, and for each group its bytes and a look at the file's version.
    assert len(server.log) <= 1 + 2 * 16


def test_any_rows_of_groups_in_several_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_PIECE_ROWS", 7)
    table = {"id": range(500), "label": pa.array(map(str, range(500))).dictionary_encode()}
    source = source_of(
        tmp_path,
        table,
        row_group_size=111,
        dictionary_pagesize_limit=64,
        data_page_size=64,
        write_batch_size=5,
    )
    indices = np.random.default_rng(0).integers(500, size=400).tolist()
    assert list(source.select(indices)) == [{"id": n, "label": str(n)} for n in indices]


def test_only_the_chosen_columns_are_fetched_and_only_once(tmp_path):
    random = np.random.default_rng(0)
    source_of(
        tmp_path,
        {"id": range(2000), "big": [random.bytes(1000) for _ in range(2000)]},
        row_group_size=500,
    )
    with s3_server.serve_files(tmp_path) as server:
        source = FileSource(f"{server.url}/0.parquet", columns=["id"])
        loader = dethost.Loader(source, global_batch_size=50, seed=0, num_epochs=2)
        assert sorted(real(alone(loader))) == sorted([*range(2000)] * 2)
        assert sum(entry["bytes"] for entry in server.log) < 100_000


def test_limits_and_what_is_no_parquet(tmp_path, monkeypatch):
    source_of(tmp_path, {"a": range(1000)})
    with monkeypatch.context() as patch:
        patch.setattr(parquet, "MAX_GROUP_BYTES", 100)
        with pytest.raises(DataError, match=r"row group of .*0\.parquet decodes to"):
            FileSource(tmp_path)
    (tmp_path / "1.parquet").touch()
    assert len(FileSource(tmp_path)) == 1000
    (tmp_path / "1.parquet").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(DataError, match=r"1\.parquet should be Parquet, but is a Git LFS pointer"):
        FileSource(tmp_path)
    (tmp_path / "1.parquet").rename(tmp_path / "x-0-of-1.parquet").write_bytes(b"")
    with pytest.raises(DataError, match="has 0 bytes"):
        FileSource(tmp_path)


def test_the_far_dates_of_spark(tmp_path):
    times = np.array(["1500-01-01", "9999-12-31"], "M8[us]")
    source = source_of(tmp_path, {"time": times}, use_deprecated_int96_timestamps=True)
    assert [example["time"] for example in source] == list(times)


def test_labels_that_stand_for_other_classes(tmp_path):
    import datasets

    for names in "ab", "ba":
        (tmp_path / f"lang={names}").mkdir()
        features = datasets.Features(
            id=datasets.Value("int8"), label=datasets.ClassLabel(names=list(names))
        )
        datasets.Dataset.from_dict({"id": [0], "label": [0]}, features).to_parquet(
            tmp_path / f"lang={names}" / "0.parquet"
        )
    with pytest.raises(DataError, match=r"stand for \['b', 'a'\] in .*lang=ba"):
        FileSource(tmp_path)
    assert len(FileSource(tmp_path, columns=["id"])) == 2
    with pytest.raises(dethost.Error, match="partition's folder is no column"):
        FileSource(tmp_path, columns=["lang"])
