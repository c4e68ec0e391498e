"""What `prepare` stores, and what it refuses."""

import datetime
import decimal
import gzip
import json
import logging
import os
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor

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
from dethost.formats import jsonl, prepared_folder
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
        (lambda: {"x": {1}}, "cannot be stored: it holds the set.*Convert it"),
        (lambda: {"x": np.ma.masked_equal([1], 1)}, "a mask would be lost"),
        (lambda: {"x": [1], "y": {"z": np.ma.masked_equal([1], 1)}}, "a mask would be lost"),
        (lambda: exec("raise dethost.DataError('cut')"), "function raised DataError"),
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
        (numbers(100), lambda e: repeats(e) if e["id"] < 85 else None, "1", "index .. now gives"),
    ]:
        with pytest.raises(ArgumentError, match=f"{message}.* left as it is"):
            source.prepare(tmp_path, function, version=version)
    assert contents(tmp_path) == before


def test_a_second_call_reads_a_few_examples(tmp_path, monkeypatch):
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
    assert (len(again), len(calls), len(groups)) == (5000, 36, len(set(groups)))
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
    path.write_text(json.dumps({"format_version": 3}))
    with pytest.raises(FormatError, match="version 3.*upgrade"):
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
    np.save(path := tmp_path / "a.npy", tokens := np.full((5000, 16), 7, np.int32))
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


def write_lines(path, rows):
    text = "".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows).encode()
    path.write_bytes(gzip.compress(text, 1) if path.suffix == ".gz" else text)
    return path


_SOURCES = {
    "one compressed file": lambda lines: lines,
    "a selection of it": lambda lines: lines.select(range(0, 1000, 2)),
    "a shuffled selection": lambda lines: lines.select(np.random.default_rng(0).permutation(1000)),
    "joined": lambda lines: dethost.concatenate([numbers(700), lines.select(range(700, 1000))]),
}


@pytest.mark.parametrize("kind", _SOURCES)
@pytest.mark.parametrize(
    "part", [slice(40, None), slice(-1, None), slice(300, 360), slice(1, None, 2)]
)
def test_the_sample_covers_the_whole_source(tmp_path, kind, part):
    lines = FileSource(write_lines(tmp_path / "a.jsonl.gz", [{"id": n} for n in range(1000)]))
    source = _SOURCES[kind](lines)
    changed = {int(example["id"]) for example in list(source)[part]}
    source.prepare(tmp_path / "out")
    with pytest.raises(ArgumentError, match="by another function"):
        source.prepare(tmp_path / "out", lambda e: {"id": -1} if e["id"] in changed else e)


def test_the_sample_meets_each_joined_source(tmp_path):
    source = dethost.concatenate([numbers(900), SequenceSource([{"id": -1}]), numbers(900)])
    source.prepare(tmp_path)
    with pytest.raises(ArgumentError, match="index 900 .*another result"):
        source.prepare(tmp_path, lambda e: {"id": max(e["id"], np.int64(0))})


@pytest.mark.parametrize(("files", "stride"), [(1, 1), (1, 50), (8, 1)])
def test_the_sample_decodes_a_bounded_part_of_large_files(tmp_path, monkeypatch, files, stride):
    for file in range(files):
        write_lines(tmp_path / f"{file}.jsonl.gz", [{"id": file, "x": "x" * 1000}] * 4000)
    monkeypatch.setattr(prepare_recipe, "_MAX_SAMPLED_BYTES", 400_000)
    monkeypatch.setattr(jsonl, "_PIECE_BYTES", 10_000)

    def prepare(function):
        source = FileSource(tmp_path / "*.gz").select(range(0, 4000 * files, stride))
        return source.prepare(tmp_path / "out", function, executor=ThreadPoolExecutor(1))

    prepare(lambda e: e["id"])
    decoded, pieces, seen = [], jsonl._pieces, set()
    monkeypatch.setattr(
        jsonl, "_pieces", lambda *a: (decoded.append(x.size) or x for x in pieces(*a))
    )
    prepare(lambda e: seen.add(e["id"]) or e["id"])
    assert seen == set(range(files))
    assert 200_000 < sum(decoded) <= 400_000 + 10_000 * files + 1000 * stride


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


_USUAL = {"n": 7, "ids": [1, 2], "text": "a", "inner": {"x": np.ones(2, "f4")}, "rare": None}
_ODD_VALUES = st.one_of(
    st.sampled_from([None, 0.5, np.float32(0.1), -1, 2**63 + 5, 2**70, "7", b"7"]),
    st.sampled_from([[], [0.5], [[1]], ["a"], [1, None], (1, 2), np.arange(2, dtype="u1")]),
    st.sampled_from([{"k": 1}, {"x": np.ones(1), "y": 1}, {"x": np.full(2, 0.1)}]),
)
_ODD_ROWS = st.builds(
    lambda absent, odd: {k: x for k, x in _USUAL.items() if k not in absent} | odd,
    st.sets(st.sampled_from(list(_USUAL))),
    st.dictionaries(st.sampled_from([*_USUAL, "tools"]), _ODD_VALUES, max_size=2),
)


@hypothesis.settings(max_examples=examples(25))
@hypothesis.given(st.lists(_ODD_ROWS, min_size=1, max_size=2), st.integers(1, 120))
def test_odd_examples_are_stored_alike_wherever_they_stand(tmp_path_factory, odd, place):
    keys = {key for row in [_USUAL, *odd] for key in row}
    for at in (0, place):
        rows = [_USUAL] * at + odd + [_USUAL] * (120 - at)
        SequenceSource(rows).prepare(folder := tmp_path_factory.mktemp("odd"))
        assert plain(list(FileSource(folder))) == [plain(dict.fromkeys(keys) | x) for x in rows]
        chosen = FileSource(folder, columns=[max(keys)])
        assert plain(chosen[at]) == plain({max(keys): odd[0].get(max(keys))})


@pytest.mark.parametrize("place", [0, 305])
@pytest.mark.parametrize(("odd", "dtype"), [(0.5, "f8"), (2**63 + 1, "u8")])
def test_one_odd_number_gives_all_the_same_dtype(tmp_path, warnings_logged, place, odd, dtype):
    def function(example):
        return {"x": odd if example["id"] == place else 1, "tokens": [example["id"]]}

    stored = numbers(320).prepare(tmp_path, function)
    assert ["as in ['x']" in x for x in warnings_logged()] == [True] * bool(place)
    batch = in_order(stored, 320).batch(0)
    assert batch["x"].dtype == dtype and batch["x"].tolist().index(odd) == place
    assert stored.pack(320, method="concat")[0]["tokens"].tolist() == list(range(320))
    before = contents(tmp_path)
    (tmp_path / prepared_folder.MANIFEST).unlink()
    assert numbers(320).prepare(tmp_path, function).identity == stored.identity
    assert [x for x, _ in map(contents(tmp_path).get, before)] == [x for x, _ in before.values()]


def test_hashes_decimals_and_times_keep_their_values(tmp_path):
    zoned = datetime.datetime(2020, 1, 2, 3, 4, 5, 6, datetime.timezone.max)
    others = [decimal.Decimal("1.10"), zoned, zoned.date(), zoned.time(), uuid.UUID(int=5)]
    rows = [{"hash": n * 0x9E3779B97F4A7C15 % 2**64, "x": others[n % 5]} for n in range(50)]
    stored = list(SequenceSource(rows).prepare(tmp_path))
    assert repr(plain(stored)) == repr(rows)
    assert {row["hash"].dtype.name for row in stored} == {"uint64"}


@pytest.mark.parametrize("bad", [[0], [33], [69], list(range(1, 70, 2))])
def test_damaged_inputs_are_left_out_and_named(tmp_path, warnings_logged, bad):
    rows = ['{"id": ' if n in bad else {"id": n} for n in range(70)]
    source, out = FileSource(write_lines(tmp_path / "a.jsonl", rows)), tmp_path / "out"
    for limit in (0, len(bad) - 1):
        with pytest.raises(DataError, match=r"line \d+ of .*a.jsonl.*max_bad_records"):
            source.prepare(out, max_bad_records=limit)
        assert not (out / prepared_folder.MANIFEST).exists()
    stored = source.prepare(out, max_bad_records=len(bad))
    assert [x["id"] for x in stored] == [n for n in range(70) if n not in bad]
    assert len(FileSource(out)) == 70 - len(bad)
    named = f"without {len(bad)} damaged input", f"index {bad[0]} (line {bad[0] + 1} of a.jsonl)"
    assert [all(part in x for part in named) for x in warnings_logged()] == [True, True]
    with pytest.raises(DataError, match="max_bad_records"):
        source.prepare(out)


def test_the_function_may_call_an_input_damaged(tmp_path, warnings_logged):
    def decode(example):
        if example["id"] % 3:
            raise DataError("The image is cut.")
        return example

    stored = numbers(6400).prepare(tmp_path, decode, max_bad_records=5000)
    assert real(alone(in_order(stored, 512))) == list(range(0, 6400, 3))
    assert "without 4266 damaged inputs" in warnings_logged()[0]
    with pytest.raises(ExampleError, match="ZeroDivisionError"):
        numbers(9).prepare(tmp_path / "a", lambda e: 1 // 0, max_bad_records=9)


def test_it_says_what_went_in_and_came_out(tmp_path, caplog):
    caplog.set_level(logging.INFO, logger="absl")
    write_lines(tmp_path / "a.jsonl", [{"text": "x" * (n % 2)} for n in range(50)])
    write_lines(tmp_path / "b.jsonl", [{"content": "x"}] * 50)
    files = FileSource(tmp_path / "*.jsonl", columns=["text"])
    source = dethost.concatenate([numbers(3), files.select(range(1, 100))])
    source.prepare(tmp_path / "out", lambda e: e.get("text") or None)
    assert f"no example from 1 of 2 files: {tmp_path}/b.jsonl" in caplog.text
    assert "made 25 examples of 0.0 MB from 102 inputs" in caplog.text


@pytest.mark.parametrize("value", [np.nan, -np.inf, "none", b"none"])
def test_filler_of_stored_rows_holds_any_pad_value(tmp_path, value):
    reward = 0.5 if isinstance(value, float) else value[:1]
    rows = SequenceSource([{"tokens": [1], "reward": reward}])
    packed = rows.pack(4, max_segments=2, values={"reward": value})
    packed.prepare(tmp_path)
    stored, expected = (in_order(x, 2).batch(0) for x in (FileSource(tmp_path), packed))
    assert repr(stored) == repr(expected) and repr(plain(stored["reward"][1, 0])) == repr(value)


@pytest.mark.parametrize("inputs", [64, 640])
def test_shards_are_bounded_by_what_comes_out(tmp_path, monkeypatch, inputs):
    monkeypatch.setattr(prepare_recipe, "_SHARD_BYTES", 100_000)
    paths = SequenceSource([str(n) for n in range(inputs)])
    paths.prepare(tmp_path, lambda _: iter([np.zeros(5000, "u2")] * 4))
    assert {x.stat().st_size // 10_000 for x in tmp_path.glob("shard-*")} == {8}


def test_repeated_decoding_draws_a_warning(tmp_path, monkeypatch, warnings_logged):
    monkeypatch.setenv("DETHOST_DECODED_CACHE_BYTES", "1000")
    for file in range(16):
        write_lines(tmp_path / f"{file}.jsonl.gz", [{"id": n} for n in range(100)])
    one, many = FileSource(tmp_path / "0.jsonl.gz"), FileSource(tmp_path / "*.gz")
    one.prepare(tmp_path / "a")
    with ThreadPoolExecutor(4) as threads:
        many.select(range(0, 1600, 3)).prepare(tmp_path / "b", executor=threads)
        assert not warnings_logged()
        one.prepare(tmp_path / "c", executor=threads)
    many.select(range(1599, 0, -7)).prepare(tmp_path / "d")
    from_start, shuffled = warnings_logged()
    assert "decompress them first" in from_start and "select from the result" in shuffled


@pytest.mark.parametrize("place", [0, 41, 61, 119])
def test_an_empty_array_decides_no_dtype(tmp_path, place):
    texts = SequenceSource([[] if n == place else [n, 1] for n in range(120)])
    for folder, packing in {"a": None, "b": dethost.Packing(2)}.items():
        stored = texts.prepare(tmp_path / folder, lambda x: {"t": np.array(x)}, pack=packing)
        assert {example["t"].dtype.name for example in stored} == {"int64"}


def test_the_dtypes_and_the_identity_do_not_follow_the_sample_of_results(tmp_path):
    rows = [{"t": np.array([n], "i4" if n == 119 else "u2")} for n in range(120)]
    stored = SequenceSource(rows).prepare(tmp_path)
    assert stored[119]["t"].dtype == np.uint16
    assert stored.identity["dataset"]["content"] == "f4d7c85961f574e1e00501d2ca9451ac"


def test_a_job_that_fails_later_still_names_a_file_that_gave_nothing(tmp_path, warnings_logged):
    write_lines(tmp_path / "a.jsonl", [{"content": 1}] * 160)
    write_lines(tmp_path / "b.jsonl", [{"id": n} for n in range(160)])
    with pytest.raises(ExampleError):
        FileSource(tmp_path).prepare(
            tmp_path / "out", lambda e: e.get("id") and 1 / (e["id"] - 158)
        )
    assert "a.jsonl" in warnings_logged()[0]
