import copy
import os
import pickle
import shutil

import h5py
import numpy as np
import pytest
from helpers import alone, assert_identical, in_order, numbers, shard_paths

from dethost import ArraySource, Loader, SequenceSource, TfdsSource, numpy_fn
from dethost.errors import DataError

ROWS = np.arange(400_000).reshape(-1, 100)


@numpy_fn
def jitter(example, rng):
    return {"id": example["id"] + rng.random()}


class Shifter:
    def __init__(self, by):
        self.by = by

    @numpy_fn
    def shift(self, example):
        return {"id": example["id"] + self.by}


def again(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("duplicate", [again, copy.deepcopy])
@pytest.mark.parametrize("kind", ["tfrecord", "array_record", "parquet", "arrays", "sequence"])
def test_a_copy_of_a_loader_gives_the_same_batches_and_state(small_in, kind, duplicate):
    source = numbers(50) if kind == "arrays" else SequenceSource([{"id": n} for n in range(50)])
    source = TfdsSource(small_in[kind], "train[3:53]") if kind in small_in else source
    loader = Loader(
        source.select(range(1, 50)), global_batch_size=8, seed=1, num_epochs=2, preprocess_fn=jitter
    )
    expected = list(alone(loader))
    assert_identical(list(alone(duplicate(loader))), expected)
    assert alone(duplicate(loader)).get_state() == alone(loader).get_state()


def test_numpy_fn_marks_a_method():
    loader = in_order(numbers(8), preprocess_fn=Shifter(10).shift)
    assert loader.batch(0)["id"].tolist() == list(range(10, 18))
    assert_identical([again(loader).batch(0)], [loader.batch(0)])


@pytest.mark.parametrize("kind", [ArraySource, SequenceSource])
@pytest.mark.parametrize("view", [np.s_[:], np.s_[7:], np.s_[::-3, 5:50:2]])
def test_a_memory_map_is_pickled_by_path(tmp_path, kind, view):
    np.save(tmp_path / "rows.npy", ROWS)
    source = kind(np.load(tmp_path / "rows.npy", mmap_mode="r")[view])
    assert len(pickle.dumps(source)) < 5000
    assert np.array_equal(list(again(source)), ROWS[view])


def test_what_was_written_to_a_private_map_is_not_lost(tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    rows = np.load(tmp_path / "rows.npy", mmap_mode="c")
    rows[1234] = -1
    assert again(ArraySource(rows))[1234].tolist() == [-1] * 100


def test_an_hdf5_dataset_is_pickled_by_path(tmp_path):
    def write(name, rows):
        with h5py.File(tmp_path / name, "w") as file:
            file["rows"] = rows

    write("rows.h5", ROWS)
    with h5py.File(tmp_path / "rows.h5") as file:
        pickled = pickle.dumps(ArraySource(file["rows"]))
    assert len(pickled) < 5000
    assert np.array_equal(pickle.loads(pickled)[99], ROWS[99])
    write("new.h5", ROWS + 1)
    os.replace(tmp_path / "new.h5", tmp_path / "rows.h5")
    with pytest.raises(DataError, match="rows.h5 is not as it was"):
        pickle.loads(pickled)


def test_an_hdf5_file_is_found_after_chdir_and_missed_once_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with h5py.File("rows.h5", "w") as file:
        file["rows"] = ROWS
    with h5py.File("rows.h5") as file:
        source = ArraySource(file["rows"])
        monkeypatch.chdir("/")
        assert np.array_equal(again(source)[99], ROWS[99])
        os.replace(shutil.copy(tmp_path / "rows.h5", tmp_path / "new.h5"), tmp_path / "rows.h5")
        with pytest.raises(DataError, match="rows.h5 is not as it was.*replaced"):
            again(source)


def test_a_copy_expects_the_shards_as_they_were(copy_of):
    builder = copy_of()
    pickled = pickle.dumps(TfdsSource(builder, "train"))
    first, second, _ = shard_paths(builder)
    first.write_bytes(second.read_bytes())
    with pytest.raises(DataError, match="changed"):
        pickle.loads(pickled)[0]
