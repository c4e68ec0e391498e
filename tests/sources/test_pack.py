"""Packed rows of real sources, against rows that are laid out by hand."""

import json
import math
import os
import pickle
import tempfile

import numpy as np
import pytest
import writers
from definitions import plain
from helpers import alone, assert_identical, examples, in_order, on_hosts, run_python
from hypothesis import given, settings
from hypothesis import strategies as st

import dethost
from dethost import DataError, LoaderOptions, Padding, SequenceSource, numpy_fn
from dethost.errors import ArgumentError, ExampleError
from dethost.sources.pack_scan import ScanningSlicer
from dethost.sources.source import reader_of
from dethost.storage.local import LocalStore

METHODS = [{"method": "concat"}, {"overflow": "split"}, {"overflow": "truncate", "max_segments": 2}]


def plain_rows(lengths, length, method="best_fit", overflow="split", max_segments=None):
    if method == "concat":
        return plain.concat(lengths, length)
    return plain.best_fit(lengths, length, overflow, max_segments or math.inf)


def by_hand(documents, segments, length, fill=0):
    tokens = [token for index, start, stop in segments for token in documents[index][start:stop]]
    ids = [n for n, (_, start, stop) in enumerate(segments, 1) for _ in range(start, stop)]
    positions = [n for _, start, stop in segments for n in range(stop - start)]
    gap = length - len(tokens)
    row = tokens + [fill] * gap, ids + [0] * gap, positions + [0] * gap
    return dict(zip(["tokens", "segment_ids", "positions"], row, strict=True))


def listed(rows):
    return [{name: values.tolist() for name, values in row.items()} for row in rows]


def of_tokens(documents):
    return SequenceSource([{"tokens": tokens} for tokens in documents])


def check_rows(source, documents, length, **options):
    packed = source.pack(length, **options)
    expected = plain_rows(list(map(len, documents)), length, **options)
    assert [packed.segments(row) for row in range(len(packed))] == expected
    assert listed(packed) == [by_hand(documents, segments, length) for segments in expected]
    return packed


@pytest.mark.parametrize("kind", writers.KINDS)
def test_rows_do_not_depend_on_the_kind_of_source(kind, tmp_path):
    documents = writers.corpus(120)
    _, opener = writers.write(kind, tmp_path, documents)
    source, chosen = opener(tmp_path), np.random.default_rng(0).integers(120, size=50)
    for options in METHODS:
        packed = check_rows(source, documents, 11, **options)
        rows = [7, 3, 3, 50, 0]
        copy = pickle.loads(pickle.dumps(packed))
        assert listed(copy.__getitems__(rows)) == listed(packed[row] for row in rows)
        joined = dethost.concatenate([source.select(chosen), source.select([]), source])
        check_rows(joined, [documents[n] for n in chosen] + documents, 11, **options)


@pytest.mark.parametrize("kind", ["megatron", "prepared"])
@pytest.mark.parametrize("files", [1, 3])
def test_tables_too_large_for_memory_give_the_same_rows(kind, files, tmp_path, monkeypatch):
    monkeypatch.setattr("dethost.storage.files._MAX_TABLE_BYTES_IN_MEMORY", 0)
    _, opener = writers.write(kind, tmp_path, documents := writers.corpus(), files)
    check_rows(opener(tmp_path), documents, 40)
    check_rows(opener(tmp_path).select(range(20, 29)), documents[20:29], 40)


@settings(max_examples=examples(25))
@given(
    st.lists(st.integers(0, 9) | st.integers(0, 700), min_size=1, max_size=20).filter(any),
    st.sampled_from([1, 7, 300]),
    st.sampled_from(METHODS),
)
def test_features_stay_aligned_whether_they_are_sliced_or_scanned(lengths, length, options):
    length = max(length, sum(lengths) // 200)
    given = [
        {
            "id": index,
            "tokens": np.arange(size, dtype=np.int16) + 1000 * index,
            "name": "é" * index,
            "inner": {"pairs": np.ones((size, 2), np.float32) * np.arange(size)[:, None]},
            "is_odd": np.arange(size) % 2 == 1,
        }
        for index, size in enumerate(lengths)
    ]
    scanned = SequenceSource(given).pack(length, **options)
    with tempfile.TemporaryDirectory() as folder:
        prepared = SequenceSource(given).prepare(folder)
        halves = np.array_split(np.arange(len(given)), 2)
        for source in (prepared, dethost.concatenate(map(prepared.select, halves))):
            sliced = source.pack(length, **options)
            assert not isinstance(reader_of(sliced)._slicer, ScanningSlicer)
            assert_identical(list(sliced), list(scanned))
    for number, row in enumerate(scanned):
        indices, real = [index for index, _, _ in scanned.segments(number)], row["segment_ids"] > 0
        owners, offsets = np.divmod(row["tokens"], 1000)
        assert owners[real].tolist() == [indices[n - 1] for n in row["segment_ids"][real]]
        assert (row["inner"]["pairs"] == offsets[:, None]).all()
        assert (row["is_odd"] == offsets % 2).all()
        if "max_segments" in options:
            assert row["id"].tolist() == [*indices, 0][:2]
            assert row["name"].tolist() == ["é" * index for index in [*indices, 0][:2]]


def test_each_overflow():
    source = of_tokens([[1, 2, 3, 4]])
    with pytest.raises(ArgumentError, match="1 of 1 examples is longer.*has 4 tokens, at index 0"):
        source.pack(3)
    found = {
        overflow: sorted(row["tokens"].tolist() for row in source.pack(3, overflow=overflow))
        for overflow in ("split", "truncate", "drop")
    }
    assert found == {"split": [[1, 2, 3], [4, 0, 0]], "truncate": [[1, 2, 3]], "drop": []}
    assert source.pack(3, overflow="drop").rows_of(0) == []
    assert source.pack(3, overflow="split").efficiency == 4 / 6


def test_what_is_left_out_is_logged_once(warnings_logged):
    example = {"tokens": [1, 2, 3], "id": 5, "tags": ["a"], "chat": [{"a": 1}], "url": None}
    packed = SequenceSource([example, {"tokens": [4], "tags": []}]).pack(2, overflow="truncate")
    assert [list(row) for row in packed] == [["tokens", "segment_ids", "positions"]] * 2
    lost, left_out = warnings_logged()
    assert "leaves out 1 of 4 tokens" in lost
    assert "['id', 'tags', 'chat', 'url']" in left_out


def test_a_real_zero_is_told_from_padding_and_empty_examples_take_no_place():
    packed = of_tokens([[], [0, 0], [], [0]]).pack(4)
    assert listed(packed) == [by_hand([[0, 0], [0]], [(0, 0, 2), (1, 0, 1)], 4)]
    assert (packed[0]["tokens"].dtype, packed[0]["positions"].dtype) == (np.int64, np.int32)
    assert [packed.rows_of(index) for index in range(4)] == [[], [0], [], [0]]
    assert len(of_tokens([[], []]).pack(4)) == 0


@pytest.mark.parametrize("is_prepared", [False, True])
def test_a_dict_of_lengths(is_prepared, tmp_path):
    pairs = [([1, 2, 3], [4]), ([5], [6, 7]), ([], [8]), ([9] * 5, [9]), ([], [])]
    source = SequenceSource([{"targets": b, "inputs": a, "other": [0] * 9} for a, b in pairs])
    source = source.prepare(tmp_path) if is_prepared else source
    with pytest.raises(ArgumentError, match="5 tokens in 'inputs', at index 3.*'truncate' or"):
        source.pack({"inputs": 4, "targets": 5})
    packed = source.pack({"inputs": 4, "targets": 5}, overflow="drop", values={"targets": -1})
    assert listed(packed) == [
        {
            "inputs": [1, 2, 3, 5],
            "inputs_segment_ids": [1, 1, 1, 2],
            "inputs_positions": [0, 1, 2, 0],
            "targets": [4, 6, 7, 8, -1],
            "targets_segment_ids": [1, 2, 2, 3, 0],
            "targets_positions": [0, 0, 1, 0, 0],
        }
    ]
    assert (packed.segments(0), packed.efficiency) == ([(0, 0, 3), (1, 0, 2), (2, 0, 1)], 8 / 9)
    cut = source.pack({"targets": 1, "inputs": 2}, overflow="truncate")
    found = sorted((*row["inputs"], *row["targets"]) for row in cut)
    assert found == [(0, 0, 8), (1, 2, 4), (5, 0, 6), (9, 9, 9)]


@pytest.mark.parametrize(
    ("given", "length", "options", "message"),
    [
        ([{"a": [1]}], 0, {}, "length=0 is too small"),
        ([{"a": [1]}], 4.0, {}, "length must be an integer"),
        ([{"a": [1]}], {}, {}, "lengths by feature"),
        ([{"a": [1]}], 4, {"method": "first_fit"}, "'best_fit' or 'concat'"),
        ([{"a": [1]}], 4, {"overflow": "cut"}, "'truncate' or 'drop'"),
        ([{"a": [1]}], 4, {"method": "concat", "max_segments": 2}, "cannot keep to max_segments"),
        ([{"a": [1]}], {"a": 4}, {"method": "concat"}, "no one place at which to cut"),
        ([{"a": [1]}], {"a": 4}, {"overflow": "split"}, "no one place at which to cut"),
        ([{"a": [1]}], {"b": 4}, {}, r"named 'b' among the features \['a'\]"),
        ([{"a": [1]}], 4, {"values": {"b": 1}}, "pack's values has"),
        ([{"a": np.uint8([1])}], 4, {"values": {"a": -1}}, "uint8 cannot hold"),
        ([{"text": "a"}], 4, {}, "no array or list of numbers.*into tokens first"),
        ([], 4, {}, "is empty"),
        ([{"a": [1], "positions": [0]}], 4, {}, "already have a feature 'positions'"),
        ([{"a": [1], "b": [1]}, {"a": [1], "b": [1, 2]}], 4, {}, "index 1.*'a': 1, 'b': 2"),
        ([{"a": [1], "b": [1]}, {"a": [1], "b": None}], 4, {}, "index 1.*'b' cannot be packed"),
        ([{"a": [1], "b": None}, {"a": [1], "b": [1]}], 4, {}, "index [01].*'b'"),
        ([{"a": [[1, 2]]}, {"a": [[1]]}], 4, {}, "index 1.*'a' cannot be packed"),
        ([{"a": [1], "n": 1}, {"a": [1], "n": None}], 4, {"max_segments": 2}, "index 1.*'n'"),
        ([{"a": [1], "n": None}, {"a": [1], "n": 1}], 4, {"max_segments": 2}, "index 1.*'n'"),
    ],
)
@pytest.mark.parametrize("is_prepared", [False, True])
def test_what_cannot_be_packed_is_refused(given, length, options, message, is_prepared, tmp_path):
    source = SequenceSource(given).prepare(tmp_path) if is_prepared else SequenceSource(given)
    with pytest.raises(dethost.Error, match=message):
        source.pack(length, **options)


def test_values_are_never_rounded():
    assert of_tokens([[1], [0.5]]).pack(2)[0]["tokens"].tolist() == [1, 0.5]
    assert of_tokens([np.uint8([1]), [300]]).pack(2)[0]["tokens"].tolist() == [1, 300]
    assert of_tokens([np.array([]), np.uint8([3])]).pack(2)[0]["tokens"].dtype == np.uint8
    with pytest.raises(ExampleError, match="index 0.*cannot be packed"):
        list(of_tokens([[2**60 + 1], [0.5]]).pack(2))


def test_joined_sources_get_the_wider_dtype(tmp_path):
    narrow = of_tokens([np.uint16([1, 2])]).prepare(tmp_path / "narrow")
    np.save(tmp_path / "wide.npy", np.int32([[3, 4], [5, 70_000]]))
    parts = [narrow, dethost.TokenSource(tmp_path / "wide.npy")]
    rows = dethost.concatenate([part.pack(2, method="concat") for part in parts])
    for source in (rows, dethost.concatenate(parts).pack(2, method="concat")):
        tokens = np.concatenate([batch["tokens"] for batch in alone(in_order(source, 1))])
        assert (tokens.tolist(), tokens.dtype) == ([[1, 2], [3, 4], [5, 70_000]], np.int32)


@pytest.mark.parametrize("absent", [None, []])
def test_a_rare_mask_in_a_prepared_folder_is_not_dropped(absent, tmp_path):
    given = [{"tokens": [1, 2], "mask": [0, 1] if n == 1234 else absent} for n in range(3000)]
    prepared = SequenceSource(given).prepare(tmp_path)
    with pytest.raises(ExampleError, match="index 1234.*'mask'"):
        prepared.pack(2)
    assert prepared.select([1234]).pack(2)[0]["mask"].tolist() == [0, 1]


def test_metadata_does_not_cost_a_prepared_folder_its_free_lengths(tmp_path):
    given = [{"tokens": (1, 2), "about": {"url": "a" * n}, "tags": ["x"] * n} for n in range(9)]
    assert SequenceSource(given).pack(2)[0]["tokens"].tolist() == [1, 2]
    prepared = SequenceSource(given).prepare(tmp_path, lambda x: {**x, "tokens": [1, 2]})
    assert not isinstance(reader_of(prepared.pack(2))._slicer, ScanningSlicer)


def test_likely_mistakes_get_warnings(warnings_logged):
    labelled = SequenceSource([{"tokens": [1, 2], "labels": [3, 4]}])
    packed = labelled.pack(3, values={"labels": -100})
    longer = in_order(packed, 2, padding=Padding(shapes={"labels": [4]})).batch(0)
    assert longer["labels"].tolist() == [[3, 4, -100, -100], [-100] * 4]
    rename = numpy_fn(lambda row: {"targets": row["labels"]})
    dethost.Loader(packed, global_batch_size=2, seed=0, preprocess_fn=rename)
    in_order(packed, 2, preprocess_fn=rename, padding=Padding(values={"targets": -100}))
    assert not warnings_logged()
    in_order(packed, 2, preprocess_fn=rename)
    labelled.pack(3, values=50256)
    of_tokens([np.ones((1, 8), int)] * 3).pack(8)
    renamed, shared, batched = warnings_logged()
    assert "{'labels': -100}, but batches have no such feature" in renamed
    assert "values={'tokens': 50256}" in shared
    assert "tokenizer's batch axis" in batched


def test_bare_arrays_a_tfds_dataset_and_a_traced_function(small):
    assert SequenceSource([[1], [2, 3]]).pack(4)[0]["example"].tolist() == [2, 3, 1, 0]
    packed = dethost.TfdsSource(small, "test").pack(7, max_segments=2)
    batch = in_order(packed, 9, preprocess_fn=lambda row: (row["id"], row["x"] * 2)).batch(0)
    assert sorted(batch[0][batch[1][:, ::3][:, :2] > 0]) == list(range(1, 17))
    assert (batch[1][:, :6:3] == 2 * batch[0]).all()


@pytest.mark.parametrize("shuffle", [True, dethost.BlockShuffle(4, 2, 6)])
@pytest.mark.parametrize("options", METHODS[:2])
def test_rows_do_not_depend_on_hosts_or_workers(options, shuffle, tmp_path):
    writers.write("megatron", tmp_path, writers.corpus())
    packed = dethost.TokenSource(tmp_path).pack(32, **options)
    settings = {"global_batch_size": 12, "seed": 1, "shuffle": shuffle, "num_epochs": 2}
    loader = dethost.Loader(packed, **settings)
    batches = list(alone(loader))
    assert_identical(on_hosts(loader, 3), batches)
    with_workers = dethost.Loader(packed, options=LoaderOptions(num_workers=1), **settings)
    assert_identical(list(alone(with_workers)), batches)
    for step, batch in enumerate(batches):
        rows = [packed[index]["tokens"].tolist() for index in loader.plan.indices(step)]
        assert batch["tokens"][batch["mask"]].tolist() == rows[: batch["mask"].sum()]


@pytest.mark.parametrize(
    ("padding", "tokens"),
    [(None, [-100] * 3), (Padding(values=5), [5] * 3), (Padding(filler="repeat"), [1, 2, -100])],
)
@pytest.mark.parametrize("is_prepared", [False, True])
def test_filler_has_no_segment(padding, tokens, is_prepared, tmp_path):
    packed = of_tokens([[1, 2]]).pack(3, values=-100)
    if is_prepared:
        packed.prepare(tmp_path)
    batch = in_order(dethost.FileSource(tmp_path) if is_prepared else packed, 2, padding=padding)
    filler = {name: rows[1].tolist() for name, rows in batch.batch(0).items()}
    assert filler == {"tokens": tokens, "segment_ids": [0] * 3, "positions": [0] * 3, "mask": False}


def test_prepared_rows_are_the_packed_rows(tmp_path):
    packed = of_tokens(writers.corpus()).pack(32)
    assert_identical(list(packed.prepare(tmp_path)), list(packed))
    with pytest.raises(ArgumentError, match="overflow=.error., and now that is .drop."):
        of_tokens(writers.corpus()).pack(32, overflow="drop").prepare(tmp_path)


def test_a_state_knows_the_settings_and_the_lengths():
    def iterator(documents=((1, 2), (3,)), length=4, **options):
        return alone(in_order(of_tokens(map(list, documents)).pack(length, **options)))

    state = json.loads(json.dumps(iterator().get_state()))
    iterator().set_state(state)
    for name, other in {
        "length": iterator(length=5),
        "method": iterator(method="concat"),
        "max_segments": iterator(max_segments=3),
        "values": iterator(values=-1),
        "lengths": iterator([[1], [2, 3]]),
    }.items():
        with pytest.raises(ArgumentError, match=f"saved with dataset/{name}="):
            other.set_state(state)


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, read = [], LocalStore.read
    monkeypatch.setattr(LocalStore, "read", lambda *x: sizes.append(len(y := read(*x))) or y)
    return sizes


@pytest.mark.parametrize("kind", ["megatron", "bare", "npy", "prepared"])
def test_lengths_are_free_and_a_slice_costs_its_own_bytes(kind, tmp_path, bytes_read):
    documents = [[*(20 + np.arange(100_000) % 9973 + n).tolist(), writers.EOS] for n in range(3)]
    if kind == "megatron":
        writers.megatron(tmp_path / "a.bin", documents, sentence=10**6)
    opener = (
        dethost.TokenSource if kind == "megatron" else writers.write(kind, tmp_path, documents)[1]
    )
    source = opener(tmp_path)
    check_rows(source, documents, 30_000, method="concat")
    bytes_read.clear()
    packed = source.pack(100, overflow="split")
    rows = packed.__getitems__([5, 1500])
    assert sum(bytes_read) < 10_000
    assert listed(rows) == [by_hand(documents, packed.segments(row), 100) for row in (5, 1500)]


def test_a_file_that_is_one_document_of_many_gigabytes(tmp_path):
    with (tmp_path / "a.bin").open("wb") as file:
        file.seek(5 << 30)
        file.write(np.uint16([7, 8]).tobytes())
    packed = dethost.TokenSource(tmp_path, dtype="uint16").pack(1024, method="concat")
    assert packed.segments(-1) == [(0, 5 << 29, (5 << 29) + 2)]
    assert packed[-1]["tokens"][:3].tolist() == [7, 8, 0]


@pytest.mark.parametrize("kind", ["prepared", "bare", "jsonl"])
def test_a_damaged_example_fails_its_row_and_no_other(kind, tmp_path):
    documents = [[1000 + n, *[20] * 600, writers.EOS] for n in range(40)]
    paths, opener = writers.write(kind, tmp_path, documents, files=1)
    packed = opener(tmp_path).pack(1300)
    sound = listed(packed)
    path, stamp = paths[0], paths[0].stat()
    content = bytearray(path.read_bytes())
    content[content.index({"jsonl": b"1000"}.get(kind, b"\xe8\x03")) + 1] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    (row,) = packed.rows_of(0)
    with pytest.raises(DataError, match=f"Packed row {row} holds index 0 .* damaged"):
        list(alone(in_order(packed, 4)))
    batch = in_order(packed, 20, options=LoaderOptions(max_bad_records=1)).batch(0)
    assert np.flatnonzero(~batch["mask"]).tolist() == [row]
    assert batch["tokens"][batch["mask"]].tolist() == [
        x["tokens"] for x in sound if x != sound[row]
    ]


def test_an_example_that_changes_its_length_or_fails_is_named():
    lengths = {0: 1, 1: 1, 2: 4}
    source = SequenceSource(range(3)).map(numpy_fn(lambda n: {"tokens": [n] * lengths[n]}))
    packed = source.pack(4)
    lengths[1] = 2
    with pytest.raises(ExampleError, match=r"step 0.*\[0, 1\].*index 1: it had the length \[1\]"):
        in_order(packed).batch(0)
    del lengths[1]
    with pytest.raises(ExampleError, match="index 1: map's function raised KeyError") as raised:
        in_order(packed).batch(0)
    assert isinstance(raised.value.__cause__, KeyError)


def test_a_token_that_is_no_int32_is_damage(tmp_path):
    np.save(tmp_path / "a.npy", np.array([[1, 2], [3, 2**31], [4, 5]], np.uint32))
    packed = dethost.TokenSource(tmp_path).pack(2, method="concat")
    batch = in_order(packed, 3, options=LoaderOptions(max_bad_records=1)).batch(0)
    assert batch["tokens"].tolist() == [[1, 2], [0, 0], [4, 5]]


def test_a_language_models_input_needs_no_tensorflow(tmp_path):
    writers.write("parquet", tmp_path / "web", writers.corpus())
    writers.write("megatron", tmp_path / "code", writers.corpus())
    code = """
    import sys, dethost
    web = dethost.FileSource("web").prepare("tokens", lambda row: {"tokens": row["tokens"][:9]})
    code = dethost.TokenSource("code/*.idx")
    mixture = dethost.Mixture(
        {"web": web.pack(64, overflow="split"), "code": code.pack(64, method="concat")},
        weights={0: {"web": 7, "code": 3}, 50_000: {"web": 1, "code": 1}},
    )
    batches = dethost.Loader(mixture, global_batch_size=8, seed=0).iterate(host_id=0, host_count=2)
    print(next(batches)["tokens"].shape, {"tensorflow", "jax"} & set(sys.modules))
    """
    assert run_python(code, cwd=tmp_path).stdout == "(4, 64) set()\n"
