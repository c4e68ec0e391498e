"""JSON Lines as people save it."""

import codecs
import gzip
import json
import os
import re

import pytest
from helpers import alone, in_order, real
from writers import lines, zstd

import dethost
from dethost import BlockShuffle, DataError, FileSource, Loader, LoaderOptions
from dethost.formats import block_cache, index, jsonl

ROWS = [{"id": n, "text": f"é\u2028\x85\x0c {n}\n"} for n in range(6)]
CLEAN = lines(ROWS)
SAVED = {
    "CRLF": CLEAN.replace(b"\n", b"\r\n"),
    "byte-order mark": codecs.BOM_UTF8 + CLEAN,
    "joined with cat": codecs.BOM_UTF8 + lines(ROWS[:2]) + codecs.BOM_UTF8 + lines(ROWS[2:]),
    "blank lines": b"\n \r\n" + CLEAN.replace(b"\n", b"\n\n\t\n") + b" ",
    "no last newline": CLEAN[:-1],
    "indented": b" " + CLEAN.replace(b"\n", b" \n "),
    "other order": lines(dict(reversed(row.items())) if row["id"] % 2 else row for row in ROWS),
}


def source_of(tmp_path, content, name="a.jsonl", **options):
    (tmp_path / name).write_bytes(content)
    return FileSource(tmp_path / name, **options)


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("piece", [7, 1 << 20])
def test_as_editors_save_it(tmp_path, way, piece, monkeypatch):
    monkeypatch.setattr(jsonl, "_PIECE_BYTES", piece)
    for name, compress in {
        "a.jsonl": bytes,
        "a.jsonl.gz": gzip.compress,
        "a.json.zst": zstd,
    }.items():
        halves = compress(SAVED[way][:50]) + compress(SAVED[way][50:])
        source = source_of(tmp_path, halves, name)
        assert list(source) == ROWS
        assert real(alone(in_order(source, 4)), "text") == [row["text"] for row in ROWS]


def test_as_hugging_face_writes_it(tmp_path):
    import datasets

    datasets.Dataset.from_list(ROWS).to_json(tmp_path / "a.json")
    datasets.Dataset.from_list(ROWS).to_json(tmp_path / "a.json.gz", compression="gzip")
    assert list(FileSource(tmp_path / "a.json")) == list(FileSource(tmp_path / "a.json.gz")) == ROWS


def test_values_are_exact_and_an_absent_column_is_none(tmp_path):
    rows = [{"hash": 2**64 + 1, "x": 0.1, "half": "\ud83d"}, {"hash": 1}]
    content = "\n".join(map(json.dumps, rows)).encode()
    assert list(source_of(tmp_path, content)) == rows
    assert list(source_of(tmp_path, content, columns=["x"])) == [{"x": 0.1}, {"x": None}]


def test_a_column_is_refused_only_if_no_line_has_it(tmp_path, monkeypatch, warnings_logged):
    (tmp_path / "a.jsonl").write_bytes(lines([{"id": 1}] * 3000))
    (tmp_path / "b.jsonl").write_bytes(lines([{"id": 1, "system": "s"}, *[{"id": 1}] * 999]))
    (tmp_path / "c.jsonl").write_bytes(lines([*[{"id": 1}] * 999, {"tools": "t"}]))
    assert FileSource(tmp_path, columns=["tools"])[4999] == {"tools": "t"}
    with pytest.raises(dethost.Error, match=r"None of the 5000 lines .* 'tool'.*'tools'"):
        FileSource(tmp_path, columns=["id", "tool"])
    monkeypatch.setattr(jsonl, "_PROBED_LINES", 1500)
    assert FileSource(tmp_path, columns=["system"])[3000] == {"system": "s"}
    assert not warnings_logged()
    assert FileSource(tmp_path, columns=["tools"])[4999] == {"tools": "t"}
    assert re.search("None of 2000 sampled lines .* 'tools'", warnings_logged()[0])


def test_a_long_zstd_window_is_no_damage(tmp_path):
    # A frame with a window of 2 GiB and one raw block, as `zstd --long=31` writes to a pipe.
    frame = b"\x28\xb5\x2f\xfd\x00\xa8" + (len(CLEAN) << 3 | 1).to_bytes(3, "little") + CLEAN
    with pytest.raises(DataError, match="zstd -d --long=31") as raised:
        source_of(tmp_path, frame, "a.jsonl.zst")
    assert "damaged" not in str(raised.value)
    assert list(source_of(tmp_path, frame.replace(b"\xa8", b"\x88", 1), "a.jsonl.zst")) == ROWS


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (CLEAN[:-4], "a.jsonl", "cut in line 6, its last: it is not valid JSON"),
        (json.dumps(ROWS).encode(), "a.jsonl", "line 1 begins a JSON array"),
        (json.dumps(ROWS, indent=1).encode(), "a.jsonl", "line 1 begins a JSON array"),
        (b"\n" + json.dumps(ROWS[0], indent=1).encode(), "a.json", "line 2 .*several lines"),
        (CLEAN.decode().encode("utf-16"), "a.jsonl", "line 1 is UTF-16"),
        (CLEAN.decode().encode("utf-16-be"), "a.jsonl", "line 1 is UTF-16"),
        (CLEAN.replace(b"\n", b"\r"), "a.jsonl", "line 1 ends in a bare carriage return"),
        (b'{"id":{"0":1,"1":2}}', "a.json", "whole columns.*lines=True"),
        (gzip.compress(CLEAN), "a.jsonl", "but is compressed with gzip"),
        (CLEAN, "a.jsonl.gz", "but is plain text"),
        (gzip.compress(CLEAN)[:-3], "a.jsonl.gz", "cut or damaged"),
        (zstd(CLEAN)[:-3], "a.jsonl.zst", "cut or damaged"),
        (b"version https://git-lfs.github.com/spec/v1\n", "a.jsonl.gz", "git lfs pull"),
    ],
    ids=range(13),
)
def test_what_is_no_json_lines_is_refused_at_once(tmp_path, content, name, message):
    with pytest.raises(DataError, match=f"{re.escape(name)}.*{message}"):
        source_of(tmp_path, content, name)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"id": 1, "te', "not valid JSON"),
        (b'{"id": 1} {"id": 2}', "Extra data at character 11"),
        (b"7", "must be a JSON object"),
        ('{"id": "é"}'.encode("cp1252"), "not UTF-8"),
        (b'{"id":' + b"[" * 100 + b"]" * 100 + b"}", "nested more than 100 deep"),
        (b'{"id":' + b"[" * 10**6, "nested more than 100 deep"),
    ],
    ids=range(6),
)
def test_a_bad_line_is_named_as_an_editor_counts(tmp_path, line, message):
    source = source_of(tmp_path, b'\n{"id": 0}\n\n' + line + b'\n{"id": 2}\n')
    with pytest.raises(DataError, match=rf"line 4 of .*a\.jsonl.*{message}"):
        list(alone(in_order(source)))
    tolerant = in_order(source, options=LoaderOptions(max_bad_records=1))
    assert real(alone(tolerant)) == [0, 2]
    examples = iter(source)
    assert next(examples) == {"id": 0}
    with pytest.raises(DataError, match="line 4 of"):
        next(examples)


def test_limits(tmp_path, monkeypatch):
    deepest = b'{"id":' + b"[" * 99 + b"]" * 99 + b"}"
    assert source_of(tmp_path, deepest)[0] == json.loads(deepest)
    monkeypatch.setattr(jsonl, "MAX_LINE_BYTES", 1 << 20)
    with pytest.raises(DataError, match=r"Line 7 of .* longer than 1 MiB"):
        source_of(tmp_path, CLEAN + lines([{"text": "a" * 3_000_000}]) + CLEAN)
    monkeypatch.setattr(jsonl, "MAX_DECODED_BYTES", 1 << 20)
    with pytest.raises(DataError, match="more than 500 times its size"):
        source_of(tmp_path, zstd(b"{}\n" * 10**6), "b.jsonl.zst")


def test_a_shared_index_of_an_older_content_is_never_believed(
    tmp_path, command, cache_dir, monkeypatch
):
    rows = [{"id": f"{n:05}"} for n in range(5000)]
    source_of(tmp_path, lines(rows), index_dir=tmp_path / "indexes")
    rows[0] = {"id": "first"}
    assert list(source_of(tmp_path, lines(rows), index_dir=tmp_path / "indexes")) == rows
    for text, limit in {"newer": 1 << 30, "other": 0}.items():
        monkeypatch.setattr(index, "_MAX_DOUBTED_BYTES", limit)
        for path in (tmp_path / "indexes").iterdir():
            os.utime(path, (0, 0))
        rows[2500] = {"id": text}
        if limit:
            assert list(source_of(tmp_path, lines(rows), index_dir=tmp_path / "indexes")) == rows
    with pytest.raises(DataError, match=r"Line 2501 .* since its index was built \(.*indexes"):
        list(source_of(tmp_path, lines(rows), index_dir=tmp_path / "indexes"))
    command("index", tmp_path / "a.jsonl", "-o", tmp_path / "indexes")
    assert list(FileSource(tmp_path / "a.jsonl", index_dir=tmp_path / "indexes")) == rows


@pytest.fixture
def large(tmp_path, monkeypatch):
    """Returns 8 MB in one compressed file, and a list of the pieces that get decoded."""
    rows = [{"id": n, "text": "a" * 1000} for n in range(8000)]
    source = source_of(tmp_path, gzip.compress(lines(rows), 1), "a.jsonl.gz")
    made = []
    monkeypatch.setattr(jsonl, "Piece", lambda *args: made.append(0) or block_cache.Piece(*args))
    monkeypatch.setattr(block_cache, "_lru", block_cache._Lru())
    return source, made


def test_a_file_larger_than_the_cache_is_decoded_once_in_order(large, monkeypatch):
    source, made = large
    monkeypatch.setenv("DETHOST_DECODED_CACHE_BYTES", str(5 << 20))
    assert [example["id"] for example in source] == list(range(8000))
    assert len(made) == 8 and block_cache._lru._held_bytes <= 5 << 20


def test_the_cache_grows_when_a_shuffle_needs_it(large, monkeypatch, warnings_logged):
    source, made = large
    monkeypatch.setattr(block_cache, "_INITIAL_LIMIT", 4 << 20)
    loader = Loader(source, global_batch_size=10, seed=0, num_epochs=1)
    assert sorted(real(alone(loader))) == list(range(8000))
    assert len(made) < 40 and not warnings_logged()


def test_a_shuffle_that_would_decode_without_end_is_warned_of(large, monkeypatch, warnings_logged):
    source = dethost.concatenate([large[0].select(range(8000))])
    monkeypatch.setenv("DETHOST_DECODED_CACHE_BYTES", str(5 << 20))
    for shuffle in (False, BlockShuffle(4000, 1, 1)):
        Loader(source, global_batch_size=10, seed=0, shuffle=shuffle)
    assert not warnings_logged()
    Loader(source, global_batch_size=10, seed=0)
    assert re.search("nearly every example.*prepare.*BlockShuffle", warnings_logged()[0])


@pytest.mark.parametrize("texts", [["a", None], [None, "a"]])
def test_a_null_is_called_so(tmp_path, texts):
    for more in {}, {"id": 1}:
        source = source_of(tmp_path, lines({"text": text, **more} for text in texts))
        with pytest.raises(dethost.Error, match=r"None \(null\) in \['text'\].*numpy_fn"):
            list(alone(in_order(source)))


def test_two_files_never_share_an_index_and_a_long_name_has_one(tmp_path, command):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        rows = [{"id": folder if n == 2500 else "c"} for n in range(5000)]
        (tmp_path / folder / f"{'x' * 240}.jsonl").write_bytes(lines(rows))
    assert "would share an index" in command("index", tmp_path, "-o", tmp_path / ".indexes")[2]
    assert "Wrote 2 indexes" in command("index", tmp_path)[1]
