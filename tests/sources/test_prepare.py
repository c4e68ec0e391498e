"""What `prepare` stores, and what it refuses."""

import json
import os
import shutil

import hypothesis
import hypothesis.extra.numpy as arrays
import numpy as np
import pytest
import s3_server
from helpers import Recorded, alone, examples, in_order, numbers, real
from hypothesis import strategies as st

import dethost
from dethost import DataError, FileSource, SequenceSource
from dethost.errors import ArgumentError, ExampleError, FormatError
from dethost.formats import prepared_folder
from dethost.sources import prepare_recipe
from dethost.sources.source import reader_of
from dethost.storage import files


def contents(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}


def repeats(example):
    for turn in range(example["id"] % 3):
        yield {"id": example["id"], "turn": np.full(turn, turn, np.uint16)}


def test_a_function_maps_drops_and_expands(tmp_path):
    source = numbers(100).prepare(tmp_path / "a", repeats)
    inputs = [n for n in range(100) for _ in range(n % 3)]
    assert [example["id"] for example in source] == inputs
    assert repr(source[2]) == "{'id': np.int64(2), 'turn': array([1], dtype=uint16)}"
    opened = FileSource(tmp_path / "a")
    assert [x.input_of(n) for x in (source, opened) for n in range(len(x))] == inputs * 2
    assert (opened.identity, reader_of(opened).fingerprint) == (
        source.identity,
        reader_of(source).fingerprint,
    )
    assert real(alone(in_order(FileSource(tmp_path / "a", columns=["id"])))) == inputs
    odd = source.prepare(
        tmp_path / "b", dethost.numpy_fn(lambda e: e["id"] if e["id"] % 2 else None)
    )
    assert list(odd) == [n for n in inputs if n % 2]
    assert len(numbers(100).prepare(tmp_path / "c", lambda _: None)) == 0
    assert len(numbers(0).prepare(tmp_path / "d")) == len(FileSource(tmp_path / "d")) == 0


def test_a_rare_or_late_typed_feature(tmp_path):
    rare = numbers(500).prepare(tmp_path / "a", lambda e: e if e["id"] == 77 else None)
    assert list(rare) == [{"id": 77}]
    rows = [{"a": None, "b": [], "c": 1}] * 50 + [{"a": "x", "b": [[1.5]], "c": 0.5}] * 2
    stored = SequenceSource(rows + rows[:1] * 200).prepare(tmp_path / "b")
    assert repr(stored[50]) == "{'a': 'x', 'b': array([[1.5]]), 'c': np.float64(0.5)}"
    assert (stored[0]["a"], stored[0]["b"].shape, stored[0]["c"]) == (None, (0, 0), 1)


_PLAIN = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.binary()
    | st.text(st.characters(), max_size=5),
    lambda x: st.lists(x, max_size=3) | st.dictionaries(st.text(max_size=2), x, max_size=3),
    max_leaves=6,
)
_DTYPES = st.sampled_from(["?", "u1", ">i4", "u8", "f2", "c8", "M8[ns]"])


@st.composite
def _tables(draw):
    dtype, rank = draw(_DTYPES), draw(st.integers(0, 3))
    shapes = arrays.array_shapes(min_dims=rank, max_dims=rank, min_side=0, max_side=3)
    row = {
        "inner": st.fixed_dictionaries({"array": arrays.arrays(dtype, shapes)}),
        "text": st.none() | st.text(st.characters(), max_size=5),
        "bytes": st.binary(max_size=3) | st.just(b"\0" * 9000),
        "meta": st.dictionaries(st.text(max_size=2), _PLAIN, max_size=3),
    }
    return draw(st.lists(st.fixed_dictionaries(row), min_size=1, max_size=5))


@hypothesis.settings(max_examples=examples(40))
@hypothesis.given(_tables())
def test_what_is_stored_comes_back(tmp_path_factory, rows):
    stored = SequenceSource(rows).prepare(tmp_path_factory.mktemp("stored"))
    for found, row in zip(stored.__getitems__(range(len(rows))), rows, strict=True):
        array, like = found.pop("inner")["array"], row["inner"]["array"]
        assert array.shape == like.shape and array.tobytes() == like.astype(array.dtype).tobytes()
        assert array.dtype.name == like.dtype.name
        assert found == {name: value for name, value in row.items() if name != "inner"}


def test_examples_that_are_no_flat_dicts(tmp_path):
    import ml_dtypes

    steps = [{"x": np.ones(2, "f4"), "done": np.True_, "words": np.array([b"a"], object)}]
    rows = [(np.ones(2, ml_dtypes.bfloat16), {"steps": steps, "pair": (1, "a")}, [[1], [2, 3]])]
    assert repr(list(SequenceSource(rows).prepare(tmp_path / "a"))) == repr(rows)
    assert list(SequenceSource([(1, 2)]).prepare(tmp_path / "b", lambda a, b: a + b)) == [3]
    assert list(SequenceSource([(1, 2)]).prepare(tmp_path / "c", lambda pair: pair[1])) == [2]


def test_an_episode_reaches_the_function_as_a_list_of_steps(tmp_path):
    import tensorflow_datasets as tfds

    features = {"steps": tfds.features.Dataset({"action": np.int64})}
    episodes = [{"steps": [{"action": 10 * n + k} for k in range(n)]} for n in range(4)]
    builder = dethost.testing.write_dataset(tmp_path / "in", {"train": episodes}, features=features)

    def steps(episode):
        assert isinstance(episode["steps"], list)
        yield from episode["steps"]

    stored = dethost.TfdsSource(builder, "train").prepare(tmp_path / "out", steps)
    assert sorted(step["action"] for step in stored) == [10, 20, 21, 30, 31, 32]


@pytest.mark.parametrize(
    ("late", "message"),
    [
        (lambda: 1 / 0, "prepare's function raised ZeroDivisionError"),
        (lambda: next(iter([])), "raised StopIteration"),
        (lambda: (1 / n for n in [0]), "raised ZeroDivisionError"),
        (lambda: {"x": [0.5]}, r"'x' cannot be stored: it holds \[0.5\].*uint16 of rank 1"),
        (lambda: {"x": [70_000]}, "'x' cannot be stored"),
        (lambda: {"x": 1}, "'x' cannot be stored"),
        (lambda: {"x": "1"}, "'x' cannot be stored"),
        (lambda: {"x": [1], "y": 2}, r"has \['x', 'y'\], where the first has \['x'\]"),
        (lambda: [{"x": [1]}], "list of dicts.*yield"),
    ],
)
def test_a_failure_names_its_input_and_loses_no_work(tmp_path, late, message):
    def sound(example):
        return {"x": np.array([example["id"]], np.uint16)}

    recorded = Recorded(320)
    source = SequenceSource(recorded)
    with pytest.raises(ExampleError, match=f"At index 305: .*{message}"):
        source.prepare(tmp_path, lambda e: late() if e["id"] == 305 else sound(e))
    with pytest.raises(DataError, match="not finished"):
        FileSource(tmp_path)
    recorded.asked.clear()
    assert [example["x"][0] for example in source.prepare(tmp_path, sound)] == list(range(320))
    assert len(recorded.asked) == 36 + 20


def test_what_cannot_be_stored(tmp_path):
    with pytest.raises(ExampleError, match=r"At index 0: .* it holds the set"):
        numbers(3).prepare(tmp_path, lambda _: {"x": {1}})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_finished", [True, False])
def test_another_source_version_or_function_is_refused(tmp_path, is_finished):
    numbers(100).prepare(tmp_path, repeats, version="1")
    if not is_finished:
        for path in tmp_path / prepared_folder.MANIFEST, min(tmp_path.glob("shard-*")):
            path.unlink()
    before = contents(tmp_path)
    shifted = dethost.ArraySource({"id": np.arange(100) + 3})
    for source, function, version, message in [
        (numbers(100), repeats, "2", "version='1', and now that is '2'"),
        (numbers(100), repeats, None, "version='1', and now that is None"),
        (numbers(101), repeats, "1", "size=100"),
        (shifted, repeats, "1", "source/sampled rows"),
        (numbers(100).select(range(100)), repeats, "1", "source/selection"),
        (numbers(100), None, "1", "by another function"),
        (numbers(100), lambda e: repeats(e) if e["id"] != 70 else None, "1", "index 70 now gives"),
    ]:
        with pytest.raises(ArgumentError, match=f"{message}.* left as it is"):
            source.prepare(tmp_path, function, version=version)
    assert contents(tmp_path) == before


def test_a_second_call_reads_a_few_examples_of_three_blocks(tmp_path, monkeypatch):
    import pyarrow.parquet

    from dethost.formats import parquet

    table = pyarrow.table({"id": range(5000)})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=70)
    FileSource(tmp_path).prepare(tmp_path / "out")
    groups, decode, calls, before = [], parquet._decode_group, [], contents(tmp_path / "out")
    monkeypatch.setattr(
        parquet, "_decode_group", lambda *a: groups.append(a[-1].number) or decode(*a)
    )
    again = FileSource(tmp_path / "*.parquet").prepare(
        tmp_path / "out", lambda e: calls.append(0) or e
    )
    assert (len(again), len(calls), len(groups)) == (5000, 36, 3)
    assert contents(tmp_path / "out") == before


def test_arguments_and_places(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for call, message in [
        (lambda s: s.prepare(tmp_path), "holds other files, such as notes.txt"),
        (lambda s: s.prepare(tmp_path / "notes.txt"), "cannot be written"),
        (lambda s: s.prepare(repeats), "directory must be a path"),
        (lambda s: s.prepare(tmp_path / "a", 3), "must be a function"),
        (lambda s: s.prepare(tmp_path / "a", lambda e, rng: e), "gets no key"),
        (lambda s: s.prepare(tmp_path / "a", version=1), "version must be a string"),
        (lambda s: s.prepare(tmp_path / "a", executor=4), "get_executor"),
        (lambda s: s.prepare("memory://a"), "promise not to replace"),
    ]:
        with pytest.raises(dethost.Error, match=message):
            call(numbers(3))
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_lost_shard_is_made_again_and_a_foreign_one_refused(tmp_path):
    expected = repr(list(numbers(64).prepare(tmp_path / "a")))
    first, second = sorted((tmp_path / "a").glob("shard-*"))[:2]
    shutil.copy(first, second)
    with pytest.raises(DataError, match=f"{second.name} is damaged"):
        list(FileSource(tmp_path / "a"))
    (tmp_path / "a" / prepared_folder.MANIFEST).unlink()
    with pytest.raises(DataError, match=f"{second.name} .*under another name.*delete it"):
        numbers(64).prepare(tmp_path / "a")
    second.unlink()
    assert repr(list(numbers(64).prepare(tmp_path / "a"))) == expected


def test_a_newer_format_and_an_edited_header(tmp_path):
    numbers(3).prepare(tmp_path)
    fields = json.loads((path := tmp_path / prepared_folder.HEADER).read_text())
    path.write_text(json.dumps(fields, indent=2), newline="\r\n")
    assert len(FileSource(tmp_path)) == 3
    path.write_text(json.dumps({**fields, "size": 2}))
    with pytest.raises(DataError, match="damaged or was edited"):
        FileSource(tmp_path)
    path.write_text(json.dumps({"format_version": 2}))
    with pytest.raises(FormatError, match="version 2.*upgrade"):
        FileSource(tmp_path)


def test_safetensors_opens_a_shard(tmp_path):
    from safetensors.numpy import load_file

    rows = [np.arange(n * 100, dtype=np.int32) for n in range(64)]
    SequenceSource(rows).prepare(tmp_path)
    tensors = load_file(max(tmp_path.glob("shard-*")))
    start, input, length, _ = tensors["table"][1]
    found = tensors["pages"][:, :1020].ravel()[start:].view(np.int32)[:length]
    assert input == 63 and found.tolist() == rows[63].tolist()


def test_a_row_of_fixed_shape_takes_one_request(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_MAX_TABLE_BYTES_IN_MEMORY", 0)
    tokens = np.arange(320 * 2048, dtype=np.int32).reshape(320, -1)
    dethost.ArraySource({"tokens": tokens, "mask": tokens % 2 == 0}).prepare(tmp_path / "a")
    with s3_server.serve_files(tmp_path) as server:
        source = FileSource(f"{server.url}/a")
        server.reset()
        assert source[155]["tokens"].tolist() == tokens[155].tolist()
        assert len(server.log) == 1 and server.log[0]["bytes"] <= 5 * 2048 + 2 * 1024 + 50


def test_a_function_with_state_is_refused_before_anything_is_written(tmp_path):
    seen = set()
    with pytest.raises(ExampleError, match="must keep no state"):
        numbers(100).prepare(
            tmp_path, lambda e: None if e["id"] in seen else seen.add(e["id"]) or e
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_large", [False, True])
def test_an_edit_that_no_sample_meets(tmp_path, monkeypatch, warnings_logged, is_large):
    def prepare():
        source = dethost.concatenate([numbers(0), dethost.TokenSource(path).select(range(5000))])
        return source.prepare(tmp_path / "out")

    monkeypatch.setattr(prepare_recipe, "_MAX_COMPARED_BYTES", 0 if is_large else 1 << 30)
    np.save(path := tmp_path / "a.npy", tokens := np.ones((5000, 16), np.int32))
    prepare(), prepare()
    assert not warnings_logged()
    os.utime(path, (1, 1))
    prepare()
    assert ["copied or written again" in x for x in warnings_logged()] == [True] * is_large
    if not is_large:
        tokens[1234] = 2
        np.save(path, tokens)
        with pytest.raises(ArgumentError, match="files that have been edited since"):
            prepare()


def test_a_prepared_folder_inside_its_source_is_not_read_as_data(tmp_path, warnings_logged):
    (tmp_path / "part-0").write_text('{"id": 0}')
    for _ in range(2):
        assert list(FileSource(tmp_path, format="jsonl").prepare(tmp_path / "out")) == [{"id": 0}]
    assert not warnings_logged()
    with pytest.raises(DataError, match="A prepared folder opens alone"):
        FileSource(tmp_path / "o*")
