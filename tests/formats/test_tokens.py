"""Files of tokens."""

import struct

import numpy as np
import pytest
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


def test_a_wrong_dtype_or_eos_id_shows(tmp_path, warnings_logged):
    writers.bare(tmp_path / "a.bin", corpus(5000) * 4)
    with pytest.raises(DataError, match=r"document 0 of .*no int32.*dtype is not int64"):
        TokenSource(tmp_path, dtype="int64")[0]
    TokenSource(tmp_path, dtype="uint16", eos_id=50256)
    assert "divides none of the files" in warnings_logged()[0]
    writers.bare(tmp_path / "a.bin", DOCUMENTS, "uint32")
    TokenSource(tmp_path, dtype="uint16")
    assert "as if it held uint32" in warnings_logged()[1]
    writers.bare(tmp_path / "a.bin", [[50256]])
    TokenSource(tmp_path, dtype="int16")
    assert "far below 0" in warnings_logged()[2]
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
