"""`prepare(pack=...)`, and the compact rows that it and `pack(...).prepare(...)` store."""

import json
import os
import pathlib
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import hypothesis
import numpy as np
import pytest
import s3_server
from helpers import Recorded, alone, assert_identical, examples, in_order, numbers
from hypothesis import strategies as st

import dethost
from dethost import DataError, FileSource, Packing, SequenceSource
from dethost.errors import ArgumentError, ExampleError
from dethost.formats import prepared_folder
from dethost.sources import prepare_recipe, prepare_rows

SAMPLES = pathlib.Path(__file__).parents[1] / "formats"


@pytest.fixture
def short_runs(monkeypatch):
    monkeypatch.setattr(prepare_recipe, "_MIN_PACKED_ROWS", 4)
    monkeypatch.setattr(prepare_rows, "_BYTES_AT_ONCE", 200)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def runs_of(folder):
    header = prepared_folder.Folder(str(folder)).header()
    return [header.inputs(number) for number in range(header.shard_count)]


def document(example):
    return {"tokens": np.arange(example["id"] % 13, dtype=np.int32) + example["id"] + 1}


def log_normal(example):
    random = np.random.default_rng(int(example["id"]))
    return {"tokens": random.integers(1, 50_000, int(random.lognormal(6, 0.9)), np.uint16)}


_SETTINGS = st.sampled_from(
    [
        dict(length=16, overflow="split"),
        dict(length=7, method="concat", values={"b": -100}),
        dict(length=5, overflow="drop", values=3),
        dict(length=12, overflow="truncate", max_segments=3, values={"score": np.nan, "name": "-"}),
        dict(length={"a": 20, "b": 20}),
        dict(length={"a": 9, "b": 4}, overflow="truncate", max_segments=5),
        dict(length={"b": 20}),
    ]
)


@st.composite
def _corpora(draw):
    """Returns the settings, and for each input its documents."""
    settings = draw(_SETTINGS)
    random = np.random.default_rng(draw(st.integers(0, 2**32)))

    def make():
        size, other = random.integers(0, 20, 2)
        top = random.choice([100, 60_000, 2**40], p=[0.9, 0.08, 0.02])
        return {
            "a": random.random((size, 2)).astype("f4"),
            "b": random.integers(0, top, other if isinstance(settings["length"], dict) else size),
            "score": random.random(),
            "name": "é\0" * random.integers(3),
        }

    first = {**make(), "a": np.ones((2, 2), "f4"), "b": np.arange(2)}
    counts = random.integers(0, 3, draw(st.integers(0, 80)))
    return settings, [[first], *([make() for _ in range(count)] for count in counts)]


@hypothesis.settings(max_examples=examples(30))
@hypothesis.given(_corpora())
def test_each_shard_has_the_rows_that_pack_makes_of_its_documents(
    tmp_path_factory, short_runs, corpus
):
    settings, inputs = corpus
    folder = tmp_path_factory.mktemp("rows")
    source = SequenceSource(range(len(inputs)))
    source.prepare(folder, lambda n: iter(inputs[n]), pack=Packing(**settings))
    rows, segments, rows_of, tokens = [], [], [[] for _ in inputs], 0
    for run in runs_of(folder):
        owners = [n for n in run for _ in inputs[n]]
        # An empty document gives `pack` the features, and takes no room.
        empty = {**inputs[0][0], "a": np.ones((0, 2), "f4"), "b": np.arange(0)}
        packed = SequenceSource([*(x for n in run for x in inputs[n]), empty]).pack(**settings)
        for number, owner in enumerate(owners):
            rows_of[owner] += [len(rows) + row for row in packed.rows_of(number)]
        for row in range(len(packed)):
            segments.append([(owners[n], *bounds) for n, *bounds in packed.segments(row)])
        rows += list(packed)
        tokens += packed.efficiency * len(packed)
    stored = FileSource(folder)
    hypothesis.assume(all(row.keys() == rows[0].keys() for row in rows))
    assert_identical(list(stored), rows)
    assert [stored.segments(row) for row in range(len(stored))] == segments
    assert [stored.rows_of(index) for index in range(len(inputs))] == rows_of
    assert stored.efficiency == pytest.approx(tokens / len(rows))


@hypothesis.settings(max_examples=examples(20))
@hypothesis.given(_corpora())
def test_the_rows_of_pack_are_stored_as_they_are(tmp_path_factory, short_runs, corpus):
    settings, inputs = corpus
    documents = [x for documents in inputs for x in documents]
    packed = SequenceSource(documents).pack(**settings)
    packed.prepare(folder := tmp_path_factory.mktemp("rows"))
    stored = FileSource(folder)
    assert_identical([in_order(stored, 256).batch(0)], [in_order(packed, 256).batch(0)])
    assert stored.efficiency == packed.efficiency
    for row in range(len(packed)):
        assert (stored.segments(row), stored.input_of(row)) == (packed.segments(row), row)
    assert all(stored.rows_of(n) == packed.rows_of(n) for n in range(len(documents)))


def test_tokens_take_little_more_than_two_bytes(tmp_path):
    packing = Packing(2048, overflow="split")
    with ThreadPoolExecutor(1) as thread:
        rows = numbers(8000).prepare(tmp_path / "a", log_normal, pack=packing, executor=thread)
    assert len(runs_of(tmp_path / "a")) > 1 and rows.efficiency > 0.995
    tokens = np.concatenate([row["tokens"][row["segment_ids"] > 0] for row in rows])
    tokens.tofile(tmp_path / "tokens.bin")
    joined = dethost.TokenSource(tmp_path / "tokens.bin", dtype="uint16", eos_id=7)
    assert joined.prepare(tmp_path / "b", pack=packing)[0]["tokens"].dtype == np.int32
    joined.pack(2048, method="concat").prepare(tmp_path / "c")
    for name in "abc":
        assert sum(map(len, contents(tmp_path / name).values())) < 2.25 * len(tokens)


def test_the_input_is_read_once_and_in_order(tmp_path, short_runs):
    source = SequenceSource(recorded := Recorded(500))
    source.prepare(tmp_path, document, pack=Packing(16))
    assert recorded.asked[-500:] == list(range(500)) and len(recorded.asked) < 500 + 60


def test_no_shard_passes_through_memory(tmp_path):
    tracemalloc.start()
    try:
        rows = numbers(1).prepare(
            tmp_path, lambda _: iter([np.full(100_000, 0.5, "f4")] * 160), pack=Packing(200_000)
        )
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(rows) == 80 and peak < 32e6


@pytest.mark.parametrize("inputs", [200, 600])
def test_shards_are_sized_by_the_rows(tmp_path, monkeypatch, short_runs, inputs):
    monkeypatch.setattr(prepare_recipe, "_SHARD_BYTES", 40_000)
    source = SequenceSource([{"tokens": np.full(4000, 300)}] * inputs)
    source.prepare(tmp_path / "a", pack=Packing(4000))
    source.pack(4000).prepare(tmp_path / "b")
    assert {len(run) for name in "ab" for run in runs_of(tmp_path / name)} == {5}


def test_a_row_takes_one_request(tmp_path, short_runs):
    numbers(400).prepare(tmp_path / "a", log_normal, pack=Packing(2048, overflow="split"))
    with s3_server.serve_files(tmp_path) as server:
        rows = FileSource(f"{server.url}/a")
        server.reset()
        assert_identical([rows[50]], [FileSource(tmp_path / "a")[50]])
        assert len(server.log) == 1 and server.log[0]["bytes"] <= 2.125 * 2048 + 2 * 1024


def test_an_interrupted_job_and_threads_give_the_same_bytes(tmp_path, short_runs):
    source, packing = numbers(300), Packing(16)
    source.prepare(tmp_path / "a", document, pack=packing)
    with pytest.raises(ExampleError, match="At index 298"):
        source.prepare(tmp_path / "b", lambda e: document(e["id"] != 298 and e), pack=packing)
    with ThreadPoolExecutor(3) as threads:
        source.prepare(tmp_path / "b", document, pack=packing, executor=threads)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_another_packing_is_refused(tmp_path):
    numbers(50).prepare(tmp_path / "a", document, pack=Packing(16, values=1))
    numbers(50).prepare(tmp_path / "b", document)
    for folder, packing, message in [
        ("a", Packing(32, values=1), "pack/length=16, and now that is 32"),
        ("a", Packing({"tokens": 16}, values=1), "pack/length"),
        ("a", Packing(16, method="concat", values=1), "pack/method"),
        ("a", Packing(16, overflow="drop", values=1), "pack/overflow"),
        ("a", Packing(16, max_segments=2, values=1), "pack/max_segments"),
        ("a", Packing(16), "pack/values"),
        ("a", None, "now that is None"),
        ("b", Packing(16), "pack=None"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            numbers(50).prepare(tmp_path / folder, document, pack=packing)
    assert numbers(50).prepare(tmp_path / "a", document, pack=Packing(16, values={"tokens": 1}))
    for call, message in [
        (lambda: Packing(0), "length"),
        (lambda: Packing(8, method="first_fit"), "method"),
        (lambda: numbers(3).prepare(tmp_path / "c", pack=8), "dethost.Packing"),
        (lambda: numbers(3).prepare(tmp_path / "c", pack=Packing(8)), "no array or list"),
        (lambda: numbers(0).prepare(tmp_path / "c", pack=Packing(8)), "no example"),
        (lambda: numbers(13).prepare(tmp_path / "c", document, pack=Packing(8)), "index 12 has 12"),
    ]:
        with pytest.raises(dethost.Error, match=message):
            call()
    assert not (tmp_path / "c").exists()
    assert not hasattr(FileSource(tmp_path / "b"), "segments")


def test_an_example_that_no_row_holds(tmp_path, short_runs, warnings_logged):
    def grow(example):
        return [1] * (20 if example["id"] == 298 else 2)

    with pytest.raises(ArgumentError, match="index 298 has 20 tokens.*'drop'.*new folder"):
        numbers(300).prepare(tmp_path / "a", grow, pack=Packing(8))
    rows = numbers(300).prepare(tmp_path / "b", grow, pack=Packing(8, overflow="drop"))
    assert rows.rows_of(298) == [] and "leaves out 20 of 618 tokens" in warnings_logged()[0]


@pytest.mark.parametrize("place", [0, 150, 298])
@pytest.mark.parametrize(("odd", "dtype"), [(0.5, "f8"), (2**63 + 1, "u8"), (-(2**40), "i8")])
def test_one_odd_number_gives_the_same_rows_wherever_it_stands(
    tmp_path, short_runs, place, odd, dtype
):
    values = [odd if n == place else n for n in range(300)]
    rows = SequenceSource([[x] * 3 for x in values]).prepare(tmp_path, pack=Packing(6))
    batch = in_order(rows, len(rows)).batch(0)
    assert batch["example"].dtype == dtype
    assert sorted(batch["example"][batch["segment_ids"] > 0].tolist()) == sorted(values * 3)


@pytest.mark.parametrize("places", [(150, 298), (298, 150), (297, 298), (0, 298)])
@pytest.mark.parametrize("pair", [(0.5, 2**53 + 1), (-1, 2**63 + 1)])
def test_numbers_that_no_dtype_holds_together_are_refused(tmp_path, short_runs, places, pair):
    odd = dict(zip(places, pair, strict=True))
    with pytest.raises(dethost.Error, match="one (dt|t)ype"):
        list(
            SequenceSource([[odd.get(n, 1)] for n in range(300)]).prepare(tmp_path, pack=Packing(2))
        )


def test_a_function_that_uses_its_array_again(tmp_path):
    buffer = np.zeros(4, np.int32)
    rows = numbers(50).prepare(tmp_path, lambda e: buffer.fill(e["id"]) or buffer, pack=Packing(4))
    assert sorted(row["example"][0] for row in rows) == list(range(50))


def test_damage_is_never_a_row(tmp_path):
    expected = list(numbers(300).prepare(tmp_path, document, pack=Packing(16)))
    (shard,) = tmp_path.glob("shard-*")
    intact = shard.read_bytes()
    head = 8 + int.from_bytes(intact[:8], "little")
    seen = set()
    for at in range(head, len(intact) - 40 * len(expected), 500):
        shard.write_bytes(intact[:at] + bytes([intact[at] ^ 1]) + intact[at + 1 :])
        options = dethost.LoaderOptions(max_bad_records=1000)
        batch = in_order(rows := FileSource(tmp_path), len(expected), options=options).batch(0)
        for row in np.flatnonzero(batch["mask"]):
            assert all((batch[name][row] == x).all() for name, x in expected[row].items())
        if batch["mask"].all():
            with pytest.raises(DataError, match="list of segments is damaged"):
                rows.segments(0)
        seen.add(bool(batch["mask"].all()))
    assert seen == {True, False}


@pytest.mark.parametrize("is_one_pass", [True, False])
def test_damaged_inputs_are_left_out(tmp_path, is_one_pass):
    np.uint16([1, 9, 2, 9, 3, 9] * 20).tofile(path := tmp_path / "a.bin")
    source = dethost.TokenSource(path, dtype="uint16", eos_id=9)
    packed = source.pack(2)
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(100)
        file.write(b"\7")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    stored = source if is_one_pass else packed
    packing = Packing(2) if is_one_pass else None
    rows = stored.prepare(tmp_path / "out", pack=packing, max_bad_records=1)
    assert len(rows) == 59 and rows.rows_of(25) == []
    for row in range(59):
        ((index, _, _),) = rows.segments(row)
        assert rows[row]["tokens"].tolist() == [index % 3 + 1, 9]


@pytest.mark.parametrize("opens", ["prepare", "FileSource"])
def test_locate_leads_to_the_line_and_back(tmp_path, as_json, short_runs, opens):
    for language in ("en", "de"):
        (tmp_path / "in" / language).mkdir(parents=True)
        lines = [json.dumps({"tokens": [n + 1] * (n % 9)}) for n in range(40)]
        (tmp_path / "in" / language / "a.jsonl").write_text("\n\n".join(lines))
    prepare = (
        f"dethost.FileSource('{tmp_path}/in').select(range(1, 80))"
        f".prepare('{tmp_path}/out', pack=dethost.Packing(6, overflow='split'))"
    )
    rows = eval(prepare)
    source = prepare if opens == "prepare" else f"dethost.FileSource('{tmp_path}/out')"
    (tmp_path / "job.py").write_text(
        f"import dethost\ndef make(): return dethost.Loader({source}, global_batch_size=4, seed=0)"
    )
    job = "locate", "--loader", f"{tmp_path}/job.py:make"
    for entry in as_json(*job, "--step", 3)["rows"]:
        index = entry["document"] + 1
        assert entry["file"].endswith(("de/a.jsonl", "en/a.jsonl")[index // 40])
        assert (entry["unit"], entry["record"]) == ("line", 2 * (index % 40) + 1)
    for file in ("en/a.jsonl", f"{tmp_path}/in/en/a.jsonl"):
        found = as_json(*job, "--at", f"{file}:17")["rows"]
        assert [entry["index"] for entry in found] == rows.rows_of(47) and len(found) == 2


def test_stored_rows_mix_and_choose_columns(tmp_path, short_runs):
    sources = {
        name: numbers(size).prepare(tmp_path / name, document, pack=Packing(16))
        for name, size in {"narrow": 50, "wide": 400, "also": 500}.items()
    }
    lists = {name: SequenceSource(list(source)) for name, source in sources.items()}
    one, other = (
        alone(dethost.Loader(dethost.Mixture(x, dict.fromkeys(x, 1)), global_batch_size=9, seed=0))
        for x in (sources, lists)
    )
    assert_identical([next(one) for _ in range(20)], [next(other) for _ in range(20)])
    chosen = FileSource(tmp_path / "wide", columns=["positions", "tokens"])[3]
    assert_identical([chosen], [{x: sources["wide"][3][x] for x in ("positions", "tokens")}])
    with pytest.raises(ArgumentError, match="no column 'arrays'"):
        FileSource(tmp_path / "wide", columns=["arrays"])


def sample_rows(folder):
    documents = [{"tokens": np.arange(1, n, dtype=np.int32), "id": str(n)} for n in (70, 9, 300)]
    packing = Packing(100, overflow="split", max_segments=2)
    return SequenceSource(documents).prepare(folder, pack=packing)


def test_rows_of_version_2_open_and_are_written_alike(tmp_path):
    stored = FileSource(SAMPLES / "prepared-rows-2")
    assert_identical(list(stored), list(sample_rows(tmp_path)))
    assert contents(tmp_path) == contents(SAMPLES / "prepared-rows-2")
    assert stored.identity["dataset"]["content"] == "70830e926cb4bc073b0d2d98a8377388"


def test_rows_of_version_1_open_and_a_half_done_folder_is_finished(tmp_path):
    rows = SequenceSource([{"tokens": np.arange(1, n, dtype=np.int32)} for n in (70, 9)]).pack(100)
    assert_identical(list(FileSource(SAMPLES / "prepared-rows-1")), list(rows))
    shutil.copy(SAMPLES / "prepared-rows-1" / prepared_folder.HEADER, tmp_path)
    rows.prepare(tmp_path)
    assert contents(tmp_path) == contents(SAMPLES / "prepared-rows-1")
