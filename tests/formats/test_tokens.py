"""Files of tokens."""

import contextlib
import re
import struct

import numpy as np
import pytest
import s3_server
import writers
from writers import EOS, corpus, documents_of

import dethost
from dethost import DataError, TokenSource
from dethost.formats import tokens

DOCUMENTS = corpus(20)
WHOLE = [writers.flat(DOCUMENTS, int).tolist()]


@pytest.mark.parametrize("dtype", ["uint16", "int32", "int64"])
@pytest.mark.parametrize("modes", [False, True])
def test_megatron_by_any_of_its_names(tmp_path, dtype, modes):
    documents = [[], *DOCUMENTS, [], [65535], []]
    writers.megatron(tmp_path / "text.bin", documents, dtype, modes=modes)
    for name in ("", "text", "text.idx", "text.bin", "*.idx", "*.bin", "text*"):
        source = TokenSource(tmp_path / name, dtype=dtype, eos_id=20)
        assert documents_of(source) == documents, name
    assert source[1]["tokens"].dtype == np.int32


def test_a_file_is_one_document_without_an_eos_id(tmp_path):
    writers.bare(tmp_path / "nano.bin", DOCUMENTS)
    writers.bare(tmp_path / "olmo.npy", DOCUMENTS, "uint32")
    writers.llm_c(tmp_path / "gpt2.bin", DOCUMENTS)
    writers.llm_c(tmp_path / "llama.bin", DOCUMENTS, (20240801, 7), "uint32")
    np.save(tmp_path / "big.npy", np.array(WHOLE[0], ">i8"))
    dtypes = {"nano.bin": np.uint16, "olmo.npy": "uint32"}
    for path in tmp_path.iterdir():
        assert documents_of(TokenSource(path, dtype=dtypes.get(path.name))) == WHOLE
        assert documents_of(TokenSource(path, dtype=dtypes.get(path.name), eos_id=EOS)) == DOCUMENTS


@pytest.mark.parametrize("chunk", [2, 6, 1 << 20])
def test_documents_end_with_their_eos_or_with_the_file(tmp_path, chunk, monkeypatch):
    monkeypatch.setattr(tokens, "_CHUNK_BYTES", chunk)
    documents = [[0], [1, 256, 2, 3, 4, 0], [0], [7, 8]]
    writers.bare(tmp_path / "a.bin", documents)
    writers.bare(tmp_path / "b.bin", [[5, 0]])
    assert documents_of(TokenSource(tmp_path, dtype="uint16", eos_id=0)) == [*documents, [5, 0]]
    assert documents_of(TokenSource(tmp_path, dtype="uint16", eos_id=7))[1] == [8]


@pytest.mark.parametrize("chunk", [2, 6, 1 << 20])
def test_documents_begin_with_their_bos_or_with_the_file(tmp_path, chunk, monkeypatch):
    monkeypatch.setattr(tokens, "_CHUNK_BYTES", chunk)
    documents = [[50256, 5, 6], [50256], [50256, 7], [8, 9], [50256, 1], [50256]]
    writers.llm_c(tmp_path / "a.bin", documents[:3])
    writers.llm_c(tmp_path / "b.bin", documents[3:])
    assert documents_of(TokenSource(tmp_path, bos_id=50256)) == documents


def test_a_bos_id_shares_no_index_and_no_state_with_an_eos_id(tmp_path, command):
    writers.llm_c(tmp_path / "a.bin", [[1, 9, 2], [9, 3]])
    for flag in "--eos-id", "--bos-id":
        assert "Wrote 1 indexes" in command("index", tmp_path, flag, 9)[1]
    ending = TokenSource(tmp_path, eos_id=9)
    beginning = TokenSource(tmp_path, bos_id=9)
    assert documents_of(ending) == [[1, 9], [2, 9], [3]]
    assert documents_of(beginning) == [[1], [9, 2], [9, 3]]
    state = dethost.Loader(ending, global_batch_size=1, seed=0).iterate().get_state()
    with pytest.raises(dethost.Error, match="saved with dataset.eos_id=9"):
        dethost.Loader(beginning, global_batch_size=1, seed=0).iterate().set_state(state)
    with pytest.raises(dethost.Error, match="Give one"):
        TokenSource(tmp_path, eos_id=9, bos_id=1)


def test_the_rows_of_a_matrix_are_documents(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(12).reshape(4, 3))
    assert documents_of(TokenSource(tmp_path)) == np.arange(12).reshape(4, 3).tolist()


def edit(path, place, content):
    held = path.read_bytes()
    path.write_bytes(held[:place] + content + held[place + len(content) :])


@pytest.mark.parametrize(
    ("write", "options", "message"),
    [
        (lambda p: writers.bare(p, DOCUMENTS), {}, "dtype is unknown"),
        (lambda p: p.write_bytes(b"abc"), {"dtype": "uint16"}, "3 bytes.*no whole number"),
        (lambda p: writers.bare(p, DOCUMENTS), {"dtype": float}, "dtype must be an integer's"),
        (lambda p: writers.bare(p, DOCUMENTS), {"dtype": "u2", "eos_id": 2**16}, "is no uint16"),
        (lambda p: writers.llm_c(p, DOCUMENTS), {"dtype": "uint32"}, "says that it holds uint16"),
        (lambda p: writers.llm_c(p, DOCUMENTS, (20240520, 2)), {}, "with the version 2"),
        (lambda p: writers.megatron(p, DOCUMENTS, "float32"), {}, "must be integers"),
        (lambda p: writers.megatron(p, DOCUMENTS), {"dtype": "int32"}, "holds uint16"),
        (lambda p: [writers.megatron(p, DOCUMENTS), writers.bare(p, [[1]])], {}, "lists"),
        (lambda p: [writers.megatron(p, DOCUMENTS), p.unlink()], {}, r"a\.bin is missing"),
        (
            lambda p: [writers.megatron(p, [[1]]), writers.bare(p.with_stem("b"), [[1]])],
            {},
            "no .idx",
        ),
        (
            lambda p: [
                writers.megatron(p, [[1]]),
                writers.megatron(p.with_stem("b"), [[1]], "int32"),
            ],
            {},
            "for each dtype",
        ),
        (
            lambda p: [writers.bare(p, [[1]]), p.with_suffix(".idx").write_bytes(b"TNTIDX")],
            {},
            "no Megatron",
        ),
        (lambda p: p.write_text("version https://git-lfs.\n\n"), {"dtype": "u2"}, "LFS pointer"),
        (lambda p: np.save(p.with_suffix(""), np.ones((2, 3), int).T), {}, "Fortran order"),
        (lambda p: np.save(p.with_suffix(""), np.array([{}])), {}, "must be integers"),
        (lambda p: p.with_suffix(".txt").write_text("ab"), {"dtype": "u2"}, "no .bin, .idx or"),
    ],
)
def test_nothing_is_guessed(tmp_path, write, options, message):
    write(tmp_path / "a.bin")
    with pytest.raises(dethost.Error, match=message):
        TokenSource(tmp_path, **options)


ZIPF = np.random.default_rng(0).zipf(1.1, 50_000)
IDS = ZIPF[ZIPF < 50257][:10_000]


@pytest.mark.parametrize(
    ("content", "dtype", "reason"),
    [
        (IDS.astype("u2"), "uint32", "no vocabulary has the id"),
        (IDS.astype("u2"), "int16", "no vocabulary has the id -"),
        (IDS.astype("u4"), "int64", "no vocabulary"),
        (IDS.astype(">u4"), "uint32", "no vocabulary"),
        (IDS.astype("f4"), "int32", "no vocabulary"),
        (IDS.astype("u4"), "uint16", "as if the dtype were uint32"),
        (IDS.astype("i8"), "uint16", "as if the dtype were uint64"),
        (IDS.astype("i8"), "int32", "as if the dtype were uint64"),
        (IDS.astype(">u2"), "uint16", "other byte order"),
        (IDS % 3 > 0, "uint16", "as in a mask"),
        ('{"größe": [1, 2]}\n'.encode() * 300, "uint16", "text"),
    ],
    ids=range(11),
)
@pytest.mark.parametrize("eos_id", [None, 1])
def test_bytes_that_are_no_tokens_draw_one_warning(
    tmp_path, warnings_logged, content, dtype, reason, eos_id
):
    (tmp_path / "a.bin").write_bytes(content)
    with contextlib.suppress(DataError):
        list(TokenSource(tmp_path, dtype=dtype, eos_id=eos_id))
    (warning,) = warnings_logged()
    assert re.search(rf"a\.bin may hold no {dtype} tokens: .*{reason}", warning)


@pytest.mark.parametrize(
    "ids",
    [
        IDS.astype("u2"),
        IDS.astype(">u2"),
        (IDS * 20).astype("u4"),
        np.where(IDS % 2, IDS, -100),
        (IDS % 4).astype("u2"),
        np.arange(60_000, dtype="u2"),
        np.random.default_rng(0).integers(65536, size=300, dtype="u2"),
        np.frombuffer(b"Bytes can be tokens too. " * 99, "u1"),
    ],
    ids=range(8),
)
def test_tokens_draw_no_warning(tmp_path, warnings_logged, ids):
    ids.tofile(tmp_path / "a.bin")
    ids[::-1].tofile(tmp_path / "b.bin")
    source = TokenSource(tmp_path, dtype=ids.dtype)
    assert documents_of(source) == [ids.tolist(), ids[::-1].tolist()]
    assert not warnings_logged()


@pytest.mark.parametrize("write", [writers.megatron, writers.bare])
@pytest.mark.parametrize("is_packed", [False, True])
def test_an_impossible_id_shows_when_it_is_read(tmp_path, warnings_logged, write, is_packed):
    write(tmp_path / "a.bin", corpus(9, start=5000), "int32")
    write(tmp_path / "b.bin", [*corpus(200), *[[10**9, EOS]] * 30], "int32")
    source = TokenSource(tmp_path, dtype="int32", eos_id=EOS)
    assert not warnings_logged()
    for _ in range(2):
        list(source.pack(64) if is_packed else source)
    (warning,) = warnings_logged()
    assert "b.bin may hold no int32 tokens: no vocabulary has the id 1000000000" in warning


def test_files_that_only_describe_tokens_are_named(tmp_path, warnings_logged):
    writers.bare(tmp_path / "x.ds", DOCUMENTS)
    (tmp_path / "x.ds.metadata").write_text("gpt2\n1")
    (tmp_path / "x.ds.loss").write_bytes(b"\1" * 20)
    TokenSource(tmp_path / "*", dtype="uint16")
    assert re.search(r"x\.ds\.loss.*x\.ds\.metadata.*narrower glob", warnings_logged()[0])
    assert documents_of(TokenSource(tmp_path / "*.ds", dtype="uint16")) == WHOLE
    assert len(warnings_logged()) == 1


@pytest.mark.parametrize("write", [writers.megatron, writers.llm_c])
def test_a_merged_file_beside_its_parts(tmp_path, warnings_logged, write):
    write(tmp_path / "web_0.bin", DOCUMENTS[:10])
    write(tmp_path / "web_1.bin", DOCUMENTS[10:])
    write(tmp_path / "web.bin", DOCUMENTS)
    TokenSource(tmp_path / "web_*")
    assert not warnings_logged()
    TokenSource(tmp_path)
    assert re.search(r"same tokens.*web_0\.bin.*web\.bin", warnings_logged()[0])


def test_a_multimodal_pair_is_refused(tmp_path):
    writers.megatron(tmp_path / "a.bin", DOCUMENTS, "int32", modes=True)
    edit(tmp_path / "a.idx", -2, b"\1")
    with pytest.raises(DataError, match=r"a\.idx is multimodal"):
        TokenSource(tmp_path)


def test_without_a_table_of_documents_each_sequence_is_one(tmp_path, warnings_logged):
    writers.megatron(tmp_path / "a.bin", DOCUMENTS[:12], sentence=99)
    writers.megatron(tmp_path / "b.bin", DOCUMENTS[12:])
    index = tmp_path / "a.idx"
    index.write_bytes(index.read_bytes()[: -8 * 12])
    edit(index, 26, struct.pack("<Q", 1))
    source = TokenSource(tmp_path)
    assert documents_of(source) == DOCUMENTS
    assert source[11]["tokens"].tolist() == DOCUMENTS[11]
    (warning,) = warnings_logged()
    assert "a.bin lists no documents" in warning


def test_a_signed_pair(tmp_path):
    writers.megatron(tmp_path / "web.bin", DOCUMENTS)
    with s3_server.serve_files(tmp_path) as server:
        urls = [f"{server.url}/web.idx?signature=1", f"{server.url}/web.bin?signature=2"]
        for url in urls:
            with pytest.raises(dethost.Error, match="ist both URLs") as raised:
                TokenSource(url)
            assert "signature=" not in str(raised.value)
        assert documents_of(TokenSource(urls)) == documents_of(TokenSource(urls[::-1])) == DOCUMENTS
        asked = {server.url + entry["path"] for entry in server.log}
    assert asked == set(urls)
    with pytest.raises(DataError, match="is Megatron's index"):
        TokenSource((tmp_path / "web.idx").rename(tmp_path / "table"), dtype="uint16")


def test_a_wrong_eos_id_and_what_is_no_int32_show(tmp_path, warnings_logged):
    writers.bare(tmp_path / "a.bin", corpus(5000) * 4)
    TokenSource(tmp_path, dtype="uint16", eos_id=50256)
    assert "divides none of the files" in warnings_logged()[0]
    with pytest.raises(DataError, match=r"document 0 of .*no int32.*dtype is not int64"):
        TokenSource(tmp_path, dtype="int64")[0]
    for name in "a.npy.gz", "a.npz", "a.parquet":
        (tmp_path / name).write_bytes(b"ab")
        with pytest.raises(DataError, match="holds no bare tokens"):
            TokenSource(tmp_path / name, dtype="uint16")


def test_a_damaged_table_names_the_document(tmp_path):
    writers.megatron(tmp_path / "a.bin", DOCUMENTS, sentence=99)
    edit(tmp_path / "a.idx", 34 + 4 * 3, struct.pack("<i", 1))
    source = TokenSource(tmp_path)
    assert documents_of(source.select([2, 4])) == [DOCUMENTS[2], DOCUMENTS[4]]
    with pytest.raises(DataError, match=r"Document 3 of .*a\.idx is damaged"):
        source[3]


@pytest.mark.parametrize("eos_id", [None, 1])
def test_a_document_too_long_to_read(tmp_path, monkeypatch, eos_id):
    monkeypatch.setattr(tokens, "MAX_DOCUMENT_BYTES", 100)
    writers.bare(tmp_path / "a.bin", DOCUMENTS)
    with pytest.raises(DataError, match=r"Document 0 of .* the limit is .*eos_id"):
        TokenSource(tmp_path, dtype="uint16", eos_id=eos_id)[0]
