"""One odd line or shard gives the same values, or the same refusal, wherever it stands."""

import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import examples
from writers import lines

import dethost

SHARDS = 5
USUAL = {"n": 3, "ids": [1, 2], "meta": {"lang": "en"}, "text": "a"}
TYPES = {"n": pa.int16(), "ids": pa.list_(pa.int8())}
ABSENT = object()
# The feature, its odd value, and the type that Parquet stores it in.
HARMLESS = {
    "wider": ("n", 2**40, pa.int64()),
    "narrower": ("n", 200, pa.uint8()),
    "float": ("n", 0.5, pa.float32()),
    "wider list": ("ids", [70_000], pa.large_list(pa.int32())),
    "empty list": ("ids", [], None),
    "null in a list": ("ids", [1, None], None),
    "null": ("text", None, None),
    "null struct": ("meta", None, None),
    "absent": ("text", ABSENT, None),
    "extra": ("system", "s", None),
    "extra field": ("meta", {"score": 1.5, "lang": "de"}, None),
    "other field": ("meta", {"url": "u"}, None),
}
OTHER_TYPES = {
    "text for a number": ("n", "3", None),
    "boolean for a number": ("n", True, None),
    "number for a list": ("ids", 1, None),
    "number in a struct": ("meta", {"lang": 1}, None),
}
ODDITIES = HARMLESS | OTHER_TYPES


def odd_row(oddity):
    name, value, _ = ODDITIES[oddity]
    return {key: x for key, x in (USUAL | {name: value}).items() if x is not ABSENT}


def places(seed, count):
    """Returns both ends, and random places between."""
    rng = random.Random(seed)
    return [0, count - 1, *(rng.randrange(count) for _ in range(examples(2)))]


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | np.ndarray):
        return list(map(plain, value))
    return value.item() if isinstance(value, np.generic) else value


def with_keys_of(row, other):
    """The model of Parquet: a row also has the other's keys, as None."""
    if not isinstance(row, dict) or not isinstance(other, dict):
        return row
    return {key: with_keys_of(row.get(key), other.get(key)) for key in row | other}


def write_parquet(folder, oddity, place):
    name, _, kind = ODDITIES[oddity]
    for shard in range(SHARDS):
        row = odd_row(oddity) if shard == place else USUAL
        types = TYPES | {name: kind} if shard == place else TYPES
        table = pa.table({key: pa.array([x], types.get(key)) for key, x in row.items()})
        pq.write_table(table, folder / f"{shard}.parquet")


@pytest.mark.parametrize("oddity", HARMLESS)
@pytest.mark.parametrize("is_chosen", [False, True])
def test_a_harmless_shard_of_parquet(tmp_path, oddity, is_chosen):
    odd = odd_row(oddity)
    columns = [ODDITIES[oddity][0]] if is_chosen else None
    expected = [with_keys_of(odd, USUAL), *[with_keys_of(USUAL, odd)] * (SHARDS - 1)]
    expected = [{key: row[key] for key in columns or row} for row in expected]
    typed = set()
    for place in places(oddity, SHARDS):
        write_parquet(tmp_path, oddity, place)
        rows = list(dethost.FileSource(tmp_path, columns=columns))
        rows.insert(0, rows.pop(place))
        assert plain(rows) == expected
        typed.add(json.dumps(rows, sort_keys=True, default=repr))
    assert len(typed) == 1


@pytest.mark.parametrize("oddity", OTHER_TYPES)
def test_a_shard_of_parquet_with_another_type(tmp_path, oddity):
    for place in places(oddity, SHARDS):
        write_parquet(tmp_path, oddity, place)
        message = rf"column '{ODDITIES[oddity][0]}.* in \S*/{place}\.parquet"
        with pytest.raises(dethost.DataError, match=message):
            dethost.FileSource(tmp_path)


def write_lines(folder, rows):
    """Writes three files, whose last lines have no newline."""
    folder.mkdir(exist_ok=True)
    size = len(rows) // 3
    for shard in range(3):
        (folder / f"{shard}.jsonl").write_bytes(lines(rows[shard * size :][:size])[:-1])
    return folder


@pytest.mark.parametrize("oddity", ODDITIES)
def test_an_odd_line(tmp_path, oddity, warnings_logged):
    name = ODDITIES[oddity][0]
    for place in places(oddity, 1500):
        rows = [odd_row(oddity) if n == place else USUAL for n in range(1500)]
        folder = write_lines(tmp_path / str(place), rows)
        assert list(dethost.FileSource(folder)) == rows
        chosen = dethost.FileSource(folder, columns=[name])
        assert list(chosen) == [{name: row.get(name)} for row in rows]
    assert not warnings_logged()


@pytest.mark.parametrize("line", [7, "text", None])
def test_a_line_that_is_no_object(tmp_path, line):
    for place in places(line, 30):
        rows = [line if n == place else USUAL for n in range(30)]
        source = dethost.FileSource(write_lines(tmp_path / str(place), rows), columns=["n"])
        assert list(source.select(np.delete(np.arange(30), place))) == [{"n": 3}] * 29
        with pytest.raises(dethost.DataError, match="must be a JSON object"):
            source[place]
