"""The quick ways to read a prepared shard, each beside its plain twin."""

import json
from unittest import mock

import google_crc32c
import numpy as np
import pytest
from helpers import assert_identical, examples
from hypothesis import given, settings
from hypothesis import strategies as st

import dethost
from dethost.formats import prepared, prepared_folder
from dethost.planning.permutation import derive
from dethost.util.vectors import end_to_end

quick = settings(max_examples=examples(100), deadline=None, derandomize=True)


@quick
@given(st.integers(1, 2500), st.lists(st.integers(0, 2**30), max_size=3), st.booleans())
def test_pages_checked_together_fail_as_they_do_alone(count, flips, swaps):
    words = np.random.default_rng(count).integers(2**32, size=(count, 256), dtype=np.uint32)
    salts, numbers = np.full(count, 7, np.uint64), np.arange(count) * 3
    words[:, -1] = prepared_folder.page_checks([words[:, :-1]], salts, numbers)
    for flip in flips:
        words.flat[flip // 32 % words.size] ^= np.uint32(1 << flip % 32)
    if swaps:
        words[[0, -1]] = words[[-1, 0]]
    checksums = [google_crc32c.value(page[:-1].tobytes()) for page in words]
    plain = checksums ^ derive(salts, numbers).astype(np.uint32) != words[:, -1]
    assert prepared_folder.find_bad_pages(words, salts, numbers).tolist() == plain.tolist()


@quick
@given(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 20) | st.integers(0, 999))))
def test_stretches_copied_in_blocks_equal_a_join(stretches):
    content = np.random.default_rng(0).integers(256, size=2000, dtype=np.uint8)
    starts, lengths = np.array(stretches, np.int64).reshape(-1, 2).T
    plain = b"".join(content[start : start + length].tobytes() for start, length in stretches)
    assert end_to_end(content, starts, lengths).tobytes() == plain


def packed(length):
    random = np.random.default_rng(length)
    sizes = random.integers(1, length, 90)
    documents = [
        {
            "tokens": random.integers(1, 99, n, np.uint16),
            "mask": np.ones(n, bool),
            "id": np.int8(n % 9),
        }
        for n in sizes
    ]
    return dethost.SequenceSource(documents).pack(length, max_segments=4)


@pytest.mark.parametrize(("length", "payload"), [(8, 1020), (101, 1020), (100, 1104), (999, 1020)])
@pytest.mark.parametrize("columns", [None, ["id", "tokens"]])
def test_rows_of_one_shape_come_as_other_records_do(length, payload, columns, tmp_path):
    rows = packed(length)
    rows.prepare(tmp_path, dict)  # With a function, rows are stored whole.
    assert json.loads((tmp_path / "dethost_header.json").read_text())["payload"] == payload
    with mock.patch.object(prepared.Prepared, "_array_spec", return_value=None):
        plain = dethost.FileSource(tmp_path, columns=columns)
        assert_identical(list(plain), [{x: row[x] for x in columns or row} for row in rows])
    quickly = dethost.FileSource(tmp_path, columns=columns)
    for count in (1, 5, 200):
        indices = np.random.default_rng(count).integers(len(rows), size=count)
        assert_identical(quickly.__getitems__(indices), plain.__getitems__(indices))
    batch = dethost.Loader(quickly, global_batch_size=64, seed=0).batch(0)
    assert all(
        x.flags.c_contiguous and x.flags.writeable and x.flags.aligned for x in batch.values()
    )


@pytest.mark.parametrize("place", [0, 250, 303, 1103, 1104, 1107])
def test_any_flipped_byte_fails_just_its_row(place, tmp_path):
    rows = packed(100).prepare(tmp_path, dict)
    path = sorted(tmp_path.glob("shard-*"))[0]
    content = bytearray(path.read_bytes())
    content[8 + int.from_bytes(content[:8], "little") + 1108 + place] ^= 4
    path.write_bytes(content)
    options = {"global_batch_size": len(rows), "shuffle": False}
    with pytest.raises(dethost.DataError, match=r"Record 1 of .* its checksum fails"):
        dethost.Loader(dethost.FileSource(tmp_path), **options).batch(0)
    tolerant = dethost.LoaderOptions(max_bad_records=1)
    padding = dethost.Padding(mask_key="real")
    loader = dethost.Loader(
        dethost.FileSource(tmp_path), options=tolerant, padding=padding, **options
    )
    assert np.flatnonzero(~loader.batch(0)["real"]).tolist() == [1]
