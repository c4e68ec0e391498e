"""Laying pieces into rows."""

import numpy as np
from helpers import assert_identical, examples
from hypothesis import given, settings
from hypothesis import strategies as st

from dethost.batching.rows import RowLayout
from dethost.batching.slices import PackedFeatures
from dethost.batching.spec import ArraySpec
from dethost.planning.packing import PackRules, Segments


@settings(max_examples=examples(200), deadline=None, derandomize=True)
@given(st.sampled_from([1, 5, 254, 255, 256, 700, 65_535]), st.sampled_from([(), (2,)]), st.data())
def test_rows_equal_those_that_are_written_piece_by_piece(length, tail, data):
    ends = st.integers(1, length) | st.integers(max(length - 2, 1), length)
    cuts = st.sets(ends, min_size=1, max_size=4) | st.just(range(1, min(length, 300) + 1))
    rows = [np.diff([0, *sorted(x)]) for x in data.draw(st.lists(cuts, min_size=1, max_size=5))]
    owners, lengths = np.arange(len(rows)).repeat(list(map(len, rows))), np.concatenate(rows)
    flat = np.random.default_rng(0).integers(1, 999, (lengths.sum(), *tail), np.uint16)
    chosen = PackedFeatures({("x",): ArraySpec((None, *tail), np.dtype(np.int32))}, [])
    form = RowLayout.of(chosen, PackRules.of(length, "best_fit", "error", None), -1)
    plain = [np.full((len(rows), length, *tail), -1, np.int32)]
    plain += [np.zeros((len(rows), length), np.int32) for _ in range(2)]
    pieces = iter(np.split(flat, lengths.cumsum()))
    for row, own in enumerate(rows):
        for number, (stop, size) in enumerate(zip(own.cumsum(), own, strict=True), 1):
            for target, values in zip(plain, (next(pieces), number, range(size)), strict=True):
                target[row, stop - size : stop] = values
    segments = Segments(owners, owners, 0 * owners, lengths[:, None])
    assert_identical(form.rows(len(rows), segments, [flat]), plain)
