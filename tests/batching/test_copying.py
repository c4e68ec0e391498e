"""Users' code and dethost share no mutable object."""

import collections
import dataclasses
import itertools
import threading
import time
import types

import numpy as np
import pytest
from helpers import alone, in_order, on_hosts

from dethost import ArraySource, Loader, LoaderOptions, Padding, SequenceSource, Source, numpy_fn


class Exported:
    """Holds its numbers as a tensor of another library does."""

    def __init__(self):
        self.values = [0]

    def __setitem__(self, place, value):
        self.values[place] = value

    def __array__(self, dtype=None, copy=None):
        return np.array(self.values, dtype)


# How to make each kind of buffer, and what a function returns of it.
BUFFERS = {
    "an array": (lambda: np.zeros(1, int), lambda buffer: buffer),
    "a view": (lambda: np.zeros(5, int), lambda buffer: buffer[:1]),
    "a list": (lambda: [0], lambda buffer: buffer),
    "an inner list": (lambda: [0], lambda buffer: [buffer]),
    "a dict": (dict, lambda buffer: buffer),
    "a bytearray": (lambda: bytearray(1), lambda buffer: buffer),
    "a memoryview": (lambda: memoryview(bytearray(1)), lambda buffer: buffer),
    "a view of memory": (lambda: bytearray(1), memoryview),
    "a tensor": (Exported, lambda buffer: buffer),
}


def refilling(kind, count=1):
    """Returns a function that writes its results to `count` buffers in turn."""
    make, result_of = BUFFERS[kind]
    buffers = itertools.cycle([make() for _ in range(count)])

    def function(value):
        buffer = next(buffers)
        buffer[0] = int(value)
        time.sleep(0.001)  # Another thread may run now.
        return {"x": result_of(buffer)}

    return function


class Computed:
    def __init__(self, function, size):
        self.function = function
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.function(index)


def values(batches):
    rows = [batch["x"][0] if isinstance(batch["x"], dict) else batch["x"] for batch in batches]
    return np.concatenate(rows, axis=None).tolist()


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("kind", BUFFERS)
def test_a_buffer_that_is_filled_again_changes_no_row(kind, count):
    options = LoaderOptions(num_threads=6, prefetch=7)
    in_source = in_order(SequenceSource(Computed(refilling(kind, count), 24)), 2, options=options)
    function = numpy_fn(refilling(kind, count))
    in_function = in_order(SequenceSource(range(24)), 2, preprocess_fn=function, options=options)
    for loader in (in_source, in_function):
        assert values(on_hosts(loader, 2)) == values(on_hosts(loader, 1)) == list(range(24))


@pytest.mark.parametrize("count", [1, 2])
def test_a_batch_fn_that_fills_its_buffer_again_changes_no_batch(count):
    refill = refilling("an array", count)
    loader = in_order(
        SequenceSource(range(24)),
        1,
        batch_fn=numpy_fn(lambda batch: refill(batch["example"][0])),
        options=LoaderOptions(num_threads=6),
    )
    assert values(list(alone(loader))) == list(range(24))


def test_loaders_that_share_a_function_take_turns_at_its_buffer():
    record = np.zeros(1, [("a", int)])

    def refill(value):
        record["a"] = value
        time.sleep(0.001)
        return record[0]

    one, other = (
        alone(in_order(SequenceSource(range(n, n + 60)), 2, preprocess_fn=numpy_fn(refill)))
        for n in (0, 1000)
    )
    for step, (first, second) in enumerate(zip(one, other, strict=True)):
        assert first["example"]["a"][1] == 2 * step + 1
        assert second["example"]["a"][0] == 1000 + 2 * step


def test_an_array_that_reads_into_one_buffer():
    class Staged:
        shape = (2000,)
        dtype = np.dtype(int)
        buffer = np.zeros(2000, int)

        def __len__(self):
            return 2000

        def __getitem__(self, rows):
            wanted = np.arange(2000)[rows]
            self.buffer[: len(wanted)] = wanted
            return self.buffer[: len(wanted)]

    loader = Loader(ArraySource(Staged()), global_batch_size=600, seed=0)
    assert loader.batch(0).tolist() == loader.plan.indices(0).tolist()


def test_threads_call_a_function_at_once_if_it_reuses_no_buffer():
    together = threading.Barrier(2)

    @numpy_fn
    def meet(index):
        if index in (100, 101):
            together.wait(60)
        return {"x": np.array([index]), "list": [index], "view": table[index]}

    table = np.zeros((102, 2))
    options = LoaderOptions(num_threads=2, prefetch=2)
    loader = in_order(SequenceSource(range(102)), 1, preprocess_fn=meet, options=options)
    assert values(alone(loader)) == list(range(102))


@dataclasses.dataclass
class Note:
    words: list


class Plain:
    def __init__(self, words):
        self.words = words


class Slotted:
    __slots__ = ("words",)

    def __init__(self, words):
        self.words = words


def in_objects(*items):
    return np.fromiter(items, object, len(items))


# How to make each kind of example, and how to reach a list inside it.
HOLDERS = {
    "a nested list": (lambda: {"x": [[0]]}, lambda e: e["x"][0]),
    "a list of dicts": (lambda: {"x": [{"y": [0]}]}, lambda e: e["x"][0]["y"]),
    "a list in a tuple": (lambda: {"x": ([0],)}, lambda e: e["x"][0]),
    "an array of lists": (lambda: {"x": in_objects([0], [0, 0])}, lambda e: e["x"][0]),
    "a deque": (lambda: {"x": collections.deque([0])}, lambda e: e["x"]),
    "a dataclass": (lambda: Note([0]), lambda e: e.words),
    "a plain class": (lambda: Plain([0]), lambda e: e.words),
    "a class with slots": (lambda: Slotted([0]), lambda e: e.words),
    "a namespace": (lambda: types.SimpleNamespace(x=[0]), lambda e: e.x),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("source_of", [SequenceSource, lambda rows: ArraySource(in_objects(*rows))])
def test_no_function_can_change_the_source(holder, source_of):
    make, inner = HOLDERS[holder]

    @numpy_fn
    def grow(example):
        inner(example).append(1)
        return len(inner(example))

    example = make()
    source = source_of([example])
    loader = Loader(source, global_batch_size=3, seed=0, preprocess_fn=grow)
    assert loader.batch(0).tolist() == [2] * 3
    assert source.find(grow).tolist() == [0]
    assert list(inner(example)) == [0]


@pytest.mark.parametrize("source_of", [SequenceSource, lambda rows: ArraySource(in_objects(*rows))])
def test_no_consumer_can_change_the_source(source_of):
    note = Note([0])
    loader = Loader(source_of([note]), global_batch_size=1, seed=0)
    loader.batch(0)[0].words.append(1)
    assert note == Note([0])


@pytest.mark.parametrize("source_of", [ArraySource, SequenceSource])
def test_a_step_before_a_failure_is_made_from_unchanged_examples(source_of):
    @numpy_fn
    def bump(example):
        example += 1
        assert example[0] != 150
        return example

    batches = alone(in_order(source_of(np.arange(200)[:, None]), 1, preprocess_fn=bump))
    assert [next(batches)["example"].item() for _ in range(149)] == list(range(1, 150))


class Counter:
    x = 1


class Counters(Source):
    def __init__(self, examples):
        self.examples = examples

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        return self.examples[index]

    def __getitems__(self, indices):
        return [self.examples[index] for index in indices]


@pytest.mark.parametrize("source_of", [SequenceSource, Counters])
def test_an_example_with_only_class_attributes_is_copied(source_of):
    @numpy_fn
    def bump(example):
        example.x += 1
        return example.x

    loader = Loader(
        source_of([Counter(), Counter()]), global_batch_size=2, seed=0, preprocess_fn=bump
    )
    assert [loader.batch(0).tolist() for _ in range(2)] == [[2, 2], [2, 2]]


def test_a_row_of_a_large_table_is_copied_without_the_table():
    import pyarrow

    class Tensor(Exported):
        untyped_storage = None

        def clone(self):
            return np.array(self.values)

        def __deepcopy__(self, memo):
            copied_whole.append(self)

    copied_whole = []
    column = pyarrow.array(range(1000))
    address = numpy_fn(lambda e: (e["row"].buffers()[1].address, e["tensor"]))
    source = SequenceSource([{"row": column[5:7], "tensor": Tensor()}])
    addresses, tensors, _ = in_order(source, 1, preprocess_fn=address).batch(0)
    assert addresses[0] == column.buffers()[1].address
    assert tensors.tolist() == [[0]]
    assert not copied_whole


def test_handles_and_markers_reach_the_function_as_they_are():
    class Reader(Note):
        def __del__(self):
            closed.append(True)

    closed = []
    marker = Plain([])
    reader = Reader([])
    same = numpy_fn(lambda e: [e["reader"] is reader, e["note"].words[0] is marker])
    source = SequenceSource([{"reader": reader, "note": Note([marker])}])
    loader = in_order(source, 1, preprocess_fn=same, padding=Padding(mask_key=None))
    assert loader.batch(0).tolist() == [[True, True]]
    assert not closed


@pytest.mark.parametrize("kind", [Plain, Note])
def test_records_may_point_at_their_corpus(kind):
    corpus = []
    corpus += [kind(corpus) for _ in range(50)]
    loader = in_order(SequenceSource(corpus), 2, preprocess_fn=numpy_fn(lambda e: len(e.words)))
    assert loader.batch(0)["example"].tolist() == [50, 50]
    assert alone(loader).get_state()["step"] == 0


@pytest.mark.parametrize("stateful", [True, False])
@pytest.mark.parametrize("after", [lambda x: x, lambda x: x + 0 * x[::-1]])
def test_a_buffer_that_python_returns_inside_a_tensorflow_function(stateful, after):
    import tensorflow as tf

    size = 64
    # TensorFlow takes an array over without a copy, if it is aligned like this.
    memory = np.zeros(size + 8, np.int64)
    buffer = memory[-memory.ctypes.data % 64 // 8 :][:size]

    def refill(value):
        buffer[:] = value
        time.sleep(0.001)
        return buffer

    def function(value):
        filled = tf.numpy_function(refill, [value], tf.int64, stateful)
        return {"x": after(tf.ensure_shape(filled, [size]))}

    loader = in_order(ArraySource(np.arange(64)), 64, preprocess_fn=function)
    assert loader.batch(0)["x"][:, -1].tolist() == list(range(64))
    whole = in_order(ArraySource(np.arange(2)), 1, batch_fn=lambda b: function(b["example"][0]))
    assert [batch["x"][0] for batch in [whole.batch(0), whole.batch(1)]] == [0, 1]
