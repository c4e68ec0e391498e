import pathlib

import grain
import h5py
import numpy as np
import pytest
import tensorflow_datasets as tfds
from helpers import alone, assert_identical, in_order, numbers, on_hosts, real

import dethost
from dethost import (
    ArraySource,
    BlockShuffle,
    Loader,
    LoaderOptions,
    Padding,
    SequenceSource,
    TfdsSource,
    numpy_fn,
)
from dethost.testing import write_dataset


def shuffled(source, **options):
    return on_hosts(Loader(source, global_batch_size=32, seed=5, num_epochs=2, **options), 1)


@pytest.mark.parametrize("file_format", ["tfrecord", "array_record", "parquet"])
def test_an_index_counts_the_spec_in_stored_order(small_in, file_format):
    source = TfdsSource(small_in[file_format], "test[-5:] + train[30%:70%] + validation[:0]")
    assert real(alone(in_order(source, 64)), "uid") == [*range(10_012, 10_017), *range(301, 702)]
    expected = shuffled(TfdsSource(small_in["tfrecord"], "all"))
    assert_identical(shuffled(TfdsSource(small_in[file_format].data_dir, "all")), expected)


def test_decoders_and_supervised_pairs(small):
    partial = TfdsSource(small, "test", decoders=tfds.decode.PartialDecoding({"id"}))
    assert set(in_order(partial).batch(0)) == {"id", "mask"}
    x, label, mask = in_order(TfdsSource(small, "validation", as_supervised=True), 4).batch(0)
    assert (x.shape, label.tolist(), mask.tolist()) == ((4, 3), [0, 1, 2, 0], [True] * 3 + [False])


def test_an_empty_source_has_no_steps(small):
    for source in (TfdsSource(small, "train[:0]"), SequenceSource([]), numbers(3).select([])):
        assert list(in_order(source)) == []
        assert source.find(numpy_fn(bool)).tolist() == []


def test_a_folder_without_its_version_means_the_latest(tmp_path):
    for version, size in [("1.9.0", 3), ("1.10.0", 5)]:
        folder = pathlib.Path(write_dataset(tmp_path, {"train": size}).data_dir)
        folder.rename(folder.with_name(version))
    assert len(TfdsSource(f"{tmp_path}/small/", "train")) == 5
    write_dataset(tmp_path, {"train": 1}, name="other")
    with pytest.raises(dethost.Error, match="Add one of: other/1.0.0, small/1.10.0"):
        TfdsSource(tmp_path, "train")
    with pytest.raises(dethost.DataError, match="no prepared TFDS dataset"):
        TfdsSource(tmp_path / "none", "train")


class Counted:
    """Passes reads on to an array, and notes how many rows each returns."""

    def __init__(self, array):
        self.array, self.shape, self.dtype, self.reads = array, array.shape, array.dtype, []

    def __len__(self):
        return len(self.array)

    def __getitem__(self, rows):
        result = self.array[rows]
        self.reads.append(len(result))
        return result


@pytest.mark.parametrize("shuffle", [True, BlockShuffle(16, 2, 4)])
def test_memory_maps_and_hdf5_give_the_batches_of_arrays(tmp_path, shuffle):
    x = np.arange(3000, dtype=">f4").reshape(1000, 3)
    names = np.array([f"n{n}".encode() for n in range(1000)])
    np.save(tmp_path / "x.npy", x)
    expected = shuffled(ArraySource((x, names)), shuffle=shuffle)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert_identical(shuffled(ArraySource((mapped, names)), shuffle=shuffle), expected)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        counted = Counted(file.create_dataset("x", data=x))
        text = file.create_dataset("names", data=names.tolist(), dtype=h5py.string_dtype())
        assert_identical(shuffled(ArraySource((counted, text)), shuffle=shuffle), expected)
    assert max(counted.reads) < 1000
    if shuffle is not True:
        assert sum(counted.reads) == 2000 and len(counted.reads) < 2000 / 8


def test_a_map_that_shrinks_is_an_error_and_no_signal(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((4000, 100)))
    loader = in_order(ArraySource(np.load(tmp_path / "x.npy", mmap_mode="r")[10:]))
    (tmp_path / "x.npy").write_bytes(b"")
    with pytest.raises(dethost.DataError, match="has shrunk"):
        loader.batch(400)
    assert alone(loader, start_step=400).get_state()["step"] == 400


@pytest.mark.parametrize("function", [None, lambda row: row])
def test_rows_of_variable_length_in_an_array(function):
    rows = np.array([np.int32([]), np.int32([1, 2]), np.int32([3])], object)
    batch = in_order(ArraySource(rows), 3, padding=Padding([2]), preprocess_fn=function).batch(0)
    assert_identical([batch["example"]], [np.int32([[0, 0], [1, 2], [3, 0]])])


def test_windows_stay_within_the_limit_and_the_order_does_not_depend_on_it():
    source = ArraySource(np.arange(100_000))

    def loader(shuffle, limit):
        options = LoaderOptions(max_buffer_bytes=limit)
        return Loader(source, global_batch_size=64, seed=0, shuffle=shuffle, options=options)

    with pytest.raises(dethost.Error, match="max_buffer_bytes=300000") as caught:
        alone(loader(BlockShuffle(), 300_000))
    fitting = BlockShuffle(128, 1, 64)
    assert f"use {fitting}" in str(caught.value)
    assert_identical(
        on_hosts(loader(fitting, 300_000), 1, 300), on_hosts(loader(fitting, None), 1, 300)
    )
    assert len(on_hosts(loader(BlockShuffle(), 300_000), 2, 3)) == 3


def test_a_resume_under_blocks_reads_the_current_windows_only():
    counted = Counted(np.arange(100_000))
    options = {"shuffle": BlockShuffle(50, 2, 4), "options": LoaderOptions(prefetch=0)}
    loader = Loader(ArraySource(counted), global_batch_size=8, seed=0, **options)
    batch = next(loader.iterate(start_step=10_010, host_id=1, host_count=2))
    assert batch.tolist() == loader.plan.indices(10_010)[4:].tolist()
    assert sum(counted.reads) == 2 * 100


def test_sequences_of_other_libraries():
    dataset = grain.MapDataset.range(5).map(lambda n: {"id": n, "words": ["a"] * n})
    padding = Padding({"words": [4]})
    for function in (None, lambda example: example):
        (batch,) = in_order(SequenceSource(dataset), 5, padding=padding, preprocess_fn=function)
        assert real([batch]) == list(range(5))
        assert [sum(map(bool, row)) for row in batch["words"]] == list(range(5))


def test_a_sequence_that_fails_or_changes():
    with pytest.raises(dethost.Error, match="step 1, index 3.*KeyError"):
        in_order(SequenceSource({0: 1, 1: 1, 2: 1, 4: 1}), 2).batch(1)
    examples = [1, 2]
    loader = in_order(SequenceSource(examples), 2)
    examples.append(3)
    with pytest.raises(dethost.DataError, match="now has 3"):
        loader.batch(0)


@pytest.mark.parametrize("wrap", [lambda function: function, numpy_fn])
def test_evaluation_after_a_filter_is_exact_and_wastes_no_step(small, wrap):
    for source in (
        TfdsSource(small, "train"),
        numbers(1003),
        SequenceSource([{"id": n} for n in range(1003)]),
    ):
        keep = wrap(lambda example: example["id"] % 5 == 3)
        assert source.find(keep).tolist() == list(range(3, 1003, 5))
        batches = on_hosts(in_order(source.filter(keep).select(np.arange(1, 200)), 16), 2)
        assert (len(batches), real(batches)) == (13, list(range(8, 1003, 5)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: numbers(3).select([3]), "has 3 examples"),
        (lambda: numbers(3).select([-1]), "has 3 examples"),
        (lambda: numbers(3).select([0.0]), "sequence of integers"),
        (lambda: numbers(3).select([True, False, True]), "flatnonzero"),
        (lambda: numbers(3).find(numpy_fn(lambda example: None)), "one boolean"),
        (lambda: numbers(3).find(lambda example: [True, True]), "one boolean"),
        (lambda: ArraySource({"a": np.ones(2), "b": np.ones(3)}), "'a': 2, 'b': 3"),
        (lambda: ArraySource({}), "one length"),
        (lambda: ArraySource({"a": 3}), "SequenceSource"),
        (lambda: SequenceSource(iter([1])), "len()"),
        (lambda: SequenceSource({"a": [1]}), "ArraySource"),
        (lambda: TfdsSource(3, "train"), "TFDS builder"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(dethost.Error, match=message):
        make()
