"""WordNet's glosses as a corpus for a language model, in the layouts that such corpora have."""

import functools
import json
import pathlib
import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import dethost
from benchmarks.data import ROOT, glosses

DOCUMENTS = 100_000
LENGTH = 1024
MEGATRON_DOCUMENTS = 10_000_000


def written(name: str, write: Callable[[pathlib.Path], Any]) -> pathlib.Path:
    """Returns a folder, which `write` fills on first use."""
    folder = ROOT / "corpus" / name
    if not (folder / "_SUCCESS").exists():
        folder.mkdir(parents=True, exist_ok=True)
        write(folder)
        (folder / "_SUCCESS").touch()
    return folder


def texts(count: int) -> Iterator[str]:
    """Yields documents of about 2 KB, with lengths spread as those of web pages are."""
    sentences, random = glosses(), np.random.default_rng(0)
    for _ in range(count):
        length = int(random.lognormal(2.8, 1)) + 1
        yield " ".join(sentences[n] for n in random.integers(len(sentences), size=length))


def parquet(count: int = DOCUMENTS, *, is_short: bool = False) -> pathlib.Path:
    """Has row groups of up to 100 MB, as Hugging Face writes them."""

    def write(folder: pathlib.Path) -> None:
        import pyarrow.parquet

        table = pyarrow.table({"text": glosses() * 17 if is_short else list(texts(count))})
        rows = int(100e6 * len(table) / table.nbytes)
        options = {"row_group_size": rows, "write_page_checksum": True}
        pyarrow.parquet.write_table(table, folder / "train.parquet", **options)

    return written("parquet-short" if is_short else f"parquet-{count}", write)


def jsonl(count: int = DOCUMENTS) -> pathlib.Path:
    def write(folder: pathlib.Path) -> None:
        with (folder / "train.jsonl").open("w") as file:
            file.writelines(json.dumps({"text": text}) + "\n" for text in texts(count))

    return written(f"jsonl-{count}", write)


@functools.cache
def tokenizer() -> Any:
    import tokenizers

    return tokenizers.Tokenizer.from_pretrained("openai-community/gpt2").compile()


def tokenize(tokenizer: Any, example: dict[str, str]) -> dict[str, np.ndarray]:
    return {"tokens": np.array(tokenizer.encode(example["text"]).ids[:LENGTH], np.int32)}


def prepared() -> pathlib.Path:
    function = functools.partial(tokenize, tokenizer())
    return (
        written("prepared", lambda x: dethost.FileSource(parquet()).prepare(x / "a", function))
        / "a"
    )


def write_array_record(folder: pathlib.Path, source: dethost.Source) -> None:
    """Writes documents as bare int32, which is the least that Grain could decode."""
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(str(folder / "train.array_record"), "group_size:1,uncompressed")
    for example in source:
        writer.write(example["tokens"].tobytes())
    writer.close()


def array_record() -> pathlib.Path:
    folder = written(
        "array-record", lambda x: write_array_record(x, dethost.FileSource(prepared()))
    )
    return folder / "train.array_record"


def write_megatron(folder: pathlib.Path, lengths: np.ndarray, tokens: np.ndarray | None) -> None:
    """Without tokens, the `.bin` is one hole."""
    ends, count = 2 * lengths.cumsum(dtype=np.int64), len(lengths)
    with (folder / "text.idx").open("wb") as file:
        file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, count, count + 1))
        file.writelines(x.tobytes() for x in (lengths, ends - 2 * lengths, np.arange(count + 1)))
    with (folder / "text.bin").open("wb") as file:
        file.write(b"" if tokens is None else tokens.data)
        file.truncate(ends[-1])


def log_normal_lengths(count: int, random: np.random.Generator) -> np.ndarray:
    return random.lognormal(6, 0.9, count).astype(np.int32) + 1


def megatron(count: int = MEGATRON_DOCUMENTS) -> pathlib.Path:
    """Has documents of up to 64 tokens. Longer ones would make a pass slower, but not opening."""

    def write(folder: pathlib.Path) -> None:
        random = np.random.default_rng(0)
        lengths = random.integers(1, 65, count, np.int32)
        write_megatron(folder, lengths, random.integers(1, 32_000, lengths.sum(), np.uint16))

    return written(f"megatron-{count}", write)
