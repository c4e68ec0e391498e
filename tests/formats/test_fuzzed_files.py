"""A mangled loose file gives a dethost error or the right examples, and nothing else.

Where a checksum covers the data, the right examples are those that were written. Elsewhere they are
what a plain reader gets from the same mangled bytes.
"""

import functools
import itertools
import json
import os
import random
import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import writers
import xxhash
from helpers import examples

import dethost

DOCUMENTS = writers.corpus(40)
WRITTEN = [{"tokens": tokens} for tokens in DOCUMENTS]
MAX_ATTEMPTS = 5000


def mangle(content, rng):
    """Flips a bit, overwrites or inserts some bytes, or cuts. The two ends are hit most often."""
    at = rng.choice([rng.randrange(len(content)), rng.randrange(min(len(content), 64))])
    at = rng.choice([at, at, len(content) - 1 - at])
    junk = rng.choice([rng.randbytes(rng.randint(1, 8)), b"\xff" * 8, bytes(8)])
    flipped = content[:at] + bytes([content[at] ^ 1 << rng.randrange(8)]) + content[at + 1 :]
    overwritten = (content[:at] + junk + content[at + len(junk) :])[: len(content)]
    inserted = content[:at] + junk + content[at:]
    return rng.choice([flipped, overwritten, inserted, content[: at + 1]])


def write_zstd_with_checksum(path):
    """pyarrow writes no checksum, so this sets the frame's flag for one and appends it."""
    content = writers.lines(WRITTEN)
    frame = bytearray(writers.zstd(content))
    frame[4] |= 4
    path.write_bytes(frame + struct.pack("<I", xxhash.xxh64_intdigest(content) % 2**32))


def write_parquet(path, *, checksums):
    """Without compression and dictionaries, most changes of a value still decode."""
    table = pyarrow.Table.from_pylist(WRITTEN)
    pyarrow.parquet.write_table(
        table,
        path,
        row_group_size=25,
        compression="none",
        use_dictionary=False,
        write_page_checksum=checksums,
    )


def as_written(path):
    return WRITTEN


def record_ends():
    return np.cumsum([16 + len(writers.serialized(tokens)) for tokens in DOCUMENTS]).tolist()


def cut_between_records(content):
    return content[: record_ends()[20]]


def written_up_to_the_cut(path):
    """A TFRecord file that is cut between two records is a shorter file."""
    return WRITTEN[: record_ends().index(path.stat().st_size) + 1]


def read_json_lines(path):
    with pyarrow.input_stream(path, compression="detect") as file:
        return [json.loads(line) for line in file.read().split(b"\n") if line.strip()]


def read_parquet(path):
    with pyarrow.parquet.ParquetFile(path) as file:
        return file.read(use_threads=False).to_pylist()


def written_under_the_footers_name(path):
    """Parquet's checksums cover the values, but not the footer, which names the column."""
    (name,) = pyarrow.parquet.read_schema(path).names
    return [{name: tokens} for tokens in DOCUMENTS]


def split_after_eos(tokens):
    documents = np.split(tokens, np.flatnonzero(tokens == writers.EOS) + 1)
    return [{"tokens": document.tolist()} for document in documents if len(document)]


def read_bare(path):
    return split_after_eos(np.frombuffer(path.read_bytes(), "<u2"))


def read_llm_c(path):
    magic, version, count = struct.unpack_from("<3i", path.read_bytes())
    assert (magic, version) == (20240520, 1)
    return split_after_eos(np.frombuffer(path.read_bytes(), "<u2", count, offset=1024))


def read_npy(path):
    return split_after_eos(np.load(path))


def join(lists):
    return list(itertools.chain.from_iterable(lists))


def read_megatron(path):
    index = path.with_suffix(".idx").read_bytes()
    content = path.read_bytes()
    code, sequence_count, bound_count = struct.unpack_from("<BQQ", index, 17)
    dtype = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}[code]
    lengths = np.frombuffer(index, "<i4", sequence_count, 34)
    offsets = np.frombuffer(index, "<i8", sequence_count, 34 + 4 * sequence_count)
    bounds = np.frombuffer(index, "<i8", bound_count, 34 + 12 * sequence_count)
    sequences = [
        np.frombuffer(content, dtype, length, offset).tolist()
        for length, offset in zip(lengths, offsets, strict=True)
    ]
    documents = [join(sequences[start:stop]) for start, stop in itertools.pairwise(bounds)]
    assert join(documents) == np.frombuffer(content, dtype).tolist(), "The table loses tokens."
    return [{"tokens": tokens} for tokens in documents]


class Case(NamedTuple):
    """A kind of file.

    Attributes:
        kind: The layout in `writers`.
        oracle: Returns the right examples, given the path of the data after mangling.
        rewrite: Writes the data in another way than `writers` does.
        first_change: A change that reads without an error, where random ones hardly ever do.
    """

    kind: str
    oracle: Callable
    rewrite: Callable | None = None
    first_change: Callable | None = None


WITH_CHECKSUMS = {
    "gzip": Case("gzip", as_written),
    "zstd with a checksum": Case("zstd", as_written, write_zstd_with_checksum),
    "parquet with checksums": Case(
        "parquet", written_under_the_footers_name, functools.partial(write_parquet, checksums=True)
    ),
    "compressed parquet with checksums": Case("parquet", written_under_the_footers_name),
    "tfrecord": Case("tfrecord", written_up_to_the_cut, first_change=cut_between_records),
    "array_record": Case("array_record", as_written),
    "prepared": Case("prepared", as_written),
}
WITHOUT_CHECKSUMS = {
    "jsonl": Case("jsonl", read_json_lines),
    "zstd": Case("zstd", read_json_lines),
    "parquet": Case("parquet", read_parquet, functools.partial(write_parquet, checksums=False)),
    "megatron": Case("megatron", read_megatron),
    "bare": Case("bare", read_bare),
    "llm.c": Case("llm.c", read_llm_c),
    "npy": Case("npy", read_npy),
}
CASES = {**WITH_CHECKSUMS, **WITHOUT_CHECKSUMS}


def as_lists(example):
    return {
        name: value.tolist() if isinstance(value, np.ndarray) else value
        for name, value in example.items()
    }


def write(name, folder):
    """Returns the path of the data, and a function that reads all examples through dethost."""
    case = CASES[name]
    (path, *_), opener = writers.write(case.kind, folder, DOCUMENTS, files=1)
    if case.rewrite:
        case.rewrite(path)

    def read():
        return [as_lists(example) for example in opener(folder)]

    assert read() == case.oracle(path) == WRITTEN
    return path, read


def fuzz(name, data_path, read):
    """Mangles one file at a time, and checks whatever is read against the oracle.

    Yields the examples of each attempt, or None if dethost refused the files.
    """
    case = CASES[name]
    rng = random.Random(name)
    paths = sorted(data_path.parent.iterdir())
    for attempt in itertools.count():
        path = rng.choice(paths)
        original = path.read_bytes()
        if attempt == 0 and case.first_change:
            content = case.first_change(original)
        else:
            content = mangle(original, rng)
        if content == original:
            continue
        path.write_bytes(content)
        os.utime(path, (attempt, attempt))  # So that no attempt finds the index of another.
        try:
            found = read()
        except dethost.Error:
            found = None
        else:
            assert found == case.oracle(data_path), f"wrong examples in attempt {attempt}"
        path.write_bytes(original)
        yield found


@pytest.mark.parametrize("name", CASES)
def test_a_mangled_file_gives_an_error_or_the_right_examples(name, tmp_path):
    attempts = fuzz(name, *write(name, tmp_path))
    is_slow = CASES[name].kind in ("tfrecord", "array_record")
    outcomes = list(itertools.islice(attempts, examples(20 if is_slow else 60)))
    assert None in outcomes

    # The oracle must have had something to check: without checksums, examples that differ.
    unchecked = [None] if name in WITH_CHECKSUMS else [None, WRITTEN]
    outcomes = itertools.chain(outcomes, itertools.islice(attempts, MAX_ATTEMPTS))
    assert any(found not in unchecked for found in outcomes)


@pytest.mark.parametrize("name", CASES)
def test_the_check_notices_one_wrong_token(name, tmp_path):
    path, read = write(name, tmp_path)

    def read_wrongly():
        found = read()
        for tokens in found[-1].values():
            tokens[-1] += 1
        return found

    with pytest.raises(AssertionError, match="wrong examples"):
        list(itertools.islice(fuzz(name, path, read_wrongly), MAX_ATTEMPTS))
