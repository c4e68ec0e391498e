"""The one loop that finds bad rows, and raw rows that keep their failures."""

import pickle

import numpy as np
from helpers import examples
from hypothesis import given, settings
from hypothesis import strategies as st

from dethost.batching.failures import RowError, isolate_failures
from dethost.batching.raw import RawArrays, RawParts, RawRecords
from dethost.util.vectors import objects


def failing_on(bad, blame):
    def attempt(rows):
        places = [place for place, row in enumerate(rows) if row in bad]
        if places:
            raise RowError({"first": places[0], "last": places[-1], "none": None}[blame], "bad")
        return 10 * rows

    return attempt


@settings(max_examples=examples(200))
@given(st.integers(0, 40), st.sets(st.integers(0, 40)), st.sampled_from(["first", "last", "none"]))
def test_each_row_comes_once_and_in_order_whichever_one_is_blamed(count, bad, blame):
    found = []
    for outcome in isolate_failures(failing_on(bad, blame), count):
        if isinstance(outcome, RowError):
            found.append((outcome.row, "failed"))
        else:
            found += zip(*outcome, strict=True)
    assert found == [(row, "failed" if row in bad else 10 * row) for row in range(count)]


def test_a_failure_that_no_row_repeats_is_not_passed_over():
    def attempt(rows):
        if len(rows) > 1:
            raise RowError(None, "too many")

    (failure,) = isolate_failures(attempt, 5)
    assert (failure.row, str(failure)) == (None, "too many")


def test_many_bad_rows_cost_no_pass_over_all_rows_each():
    attempt = failing_on(set(range(0, 4096, 4)), "first")
    handled = []
    list(isolate_failures(lambda rows: handled.append(len(rows)) or attempt(rows), 4096))
    assert sum(handled) <= 4096 * 13


def parts_of(values):
    """Even values are records and odd ones arrays. Multiples of 3 have failed."""
    values = np.array(values, np.int64)
    batches = {
        0: RawRecords(objects([b"%d" % x for x in values[values % 2 == 0]])),
        1: RawArrays([values[values % 2 == 1]], np.zeros(((values % 2).sum(), 1), bool)),
    }
    failures = [RowError(row, str(x)) for row, x in enumerate(values) if x % 3 == 0]
    return RawParts(values % 2, {n: x for n, x in batches.items() if len(x)}, failures=failures)


def values_of(raw):
    columns = {n: iter(x.values[0] if n else x.data) for n, x in raw.batches.items()}
    values = [int(next(columns[part])) for part in raw.parts.tolist()]
    return values, [(failure.row, str(failure)) for failure in raw.failures]


@settings(max_examples=examples(100))
@given(st.lists(st.lists(st.integers(0, 99), min_size=1), min_size=1, max_size=4), st.data())
def test_raw_rows_are_joined_taken_and_pickled_like_lists(lists, data):
    first, *others = map(parts_of, lists)
    values = [value for each in lists for value in each]
    rows = data.draw(st.lists(st.integers(0, len(values) - 1), min_size=1))
    taken = pickle.loads(pickle.dumps(first.followed_by(others).take(np.array(rows))))
    assert values_of(taken) == values_of(parts_of([values[row] for row in rows]))
