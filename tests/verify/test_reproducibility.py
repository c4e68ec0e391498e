"""`assert_reproducible` on pipelines with one fault each, and on many kinds of valid ones."""

import functools
import itertools
import os
import random
import re
import threading
import time

import numpy as np
import pytest
import writers

import dethost
from dethost import ArraySource, Loader, LoaderOptions, Mixture, Padding, SequenceSource, numpy_fn
from dethost.testing import assert_reproducible
from dethost.verify import fresh_processes

WORDS = list({f"word{n}" for n in range(40)})
OFFSET = random.random()
VOCABULARY = {}


@pytest.fixture
def in_this_process(monkeypatch):
    monkeypatch.setattr(fresh_processes, "PROCESS_COUNT", 0)


def numbers():
    return ArraySource({"id": np.arange(50), "x": np.arange(150.0).reshape(50, 3)})


def loader(source=None, **settings):
    settings = {"global_batch_size": 8, "seed": 0, **settings}
    return Loader(numbers() if source is None else source, **settings)


def adding(value):
    """Returns a function of an example or a batch that adds `value(it)` to its `x`."""
    return numpy_fn(lambda example: {**example, "x": example["x"] + value(example)})


def counting(period=None):
    counter = itertools.cycle(range(period)) if period else itertools.count()
    return adding(lambda _: next(counter))


def verdict(make_loader, host_counts=(1, 2, 4), steps=3):
    with pytest.raises(AssertionError) as raised:
        assert_reproducible(make_loader, host_counts=host_counts, steps=steps)
    return str(raised.value)


def traced_draw():
    return loader(preprocess_fn=lambda example: {"x": example["x"] + np.random.rand()})


def seeded_globally():
    np.random.seed(0)
    return loader(preprocess_fn=adding(lambda _: np.random.rand()))


def local_generator():
    generator = np.random.default_rng(0)
    return loader(preprocess_fn=adding(lambda _: generator.random()))


def on_threads():
    return loader(preprocess_fn=adding(lambda _: threading.current_thread().name == "dethost"))


def batched(function, **settings):
    return lambda: loader(batch_fn=numpy_fn(lambda b: {**b, "x": function(b["x"])}), **settings)


FAULTS = {
    "np.random": (seeded_globally, "preprocess_fn draws from the global np.random.*`rng`"),
    "random in map": (
        lambda: loader(numbers().map(adding(lambda _: random.random()))),
        "its map, draws from the global .* or random",
    ),
    "np.random in batch_fn": (
        batched(lambda x: x + np.random.rand()),
        "batch_fn draws from the global np.random",
    ),
    "a counter": (
        lambda: loader(preprocess_fn=counting()),
        "preprocess_fn .* keeps state.*counter",
    ),
    "a counter that wraps": (lambda: loader(preprocess_fn=counting(2)), "preprocess_fn .* keeps"),
    "a counter beside an unused draw": (
        lambda: loader(preprocess_fn=adding(lambda _: 0 * np.random.rand()), batch_fn=counting()),
        "batch_fn .* keeps state",
    ),
    "a counter of batches": (lambda: loader(batch_fn=counting()), "batch_fn .* keeps state"),
    "a generator": (local_generator, "preprocess_fn .* keeps state.*generator"),
    "the clock": (lambda: loader(preprocess_fn=adding(lambda _: time.time())), "the clock"),
    "a traced draw": (traced_draw, "second loader.*preprocess_fn holds a random value.*traced"),
    "a fresh seed": (lambda: loader(seed=random.getrandbits(32)), r"seed was \d+ and is"),
    "a mean": (batched(lambda x: x - x.mean(axis=0)), "2 hosts gave other.*batch_fn mixes rows"),
    "mixup": (batched(lambda x: x + np.roll(x, 1, axis=0)), "batch_fn mixes rows"),
    "a sort": (batched(lambda x: np.sort(x, axis=0)), "batch_fn mixes rows"),
    "a sum": (batched(lambda x: x.sum(axis=0)), "batch_fn mixes rows"),
    "a transposed mean": (batched(lambda x: (x - x.mean()).T), "batch_fn mixes rows"),
    "rounding": (batched(lambda x: (x + 1) * (1 + 1e-9 * len(x))), "batch_fn .* rounds otherwise"),
    "threads": (on_threads, "An iterator gave other.*threads share"),
}


@pytest.mark.parametrize(("make_loader", "cause"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_named_with_step_feature_example_and_cause(make_loader, cause, in_this_process):
    text = verdict(make_loader)
    assert re.search(cause, text), text
    assert re.search(
        r"At step 0, the feature '(x|id)' differs, first in row \d, which is index", text
    )


def test_the_example_that_is_named_is_the_faulty_one(in_this_process):
    index = loader().plan.indices(2)[5]
    faulty = adding(lambda example: np.random.rand() * (example["id"] == index))
    place = f"At step 2, the feature 'x' differs, first in row 5, which is index {index}."
    assert place in verdict(lambda: loader(preprocess_fn=faulty))
    assert_reproducible(lambda: loader(preprocess_fn=faulty), steps=2)

    def by_width(batch):
        return (batch["id"] == index)[:, None] * len(batch["id"])

    assert place in verdict(lambda: loader(batch_fn=adding(by_width)))


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x: x @ x.T, r"float64\[8, 8\] on one host, and float64\[4, 4\] on several"),
        (lambda x: x[:, : 1 + int(x.max() > 140)], r"and float64\[4, \d\], float64\[4, \d\] on"),
    ],
)
def test_shapes_that_follow_the_host_s_rows(function, shapes, in_this_process):
    assert re.search(shapes, verdict(batched(function), [2], steps=6))


def test_a_fault_that_only_a_later_step_shows(in_this_process):
    def faulty():
        return numbers().map(adding(lambda _: np.random.rand()))

    def mixed(weights):
        return lambda: loader(Mixture({"a": numbers(), "b": faulty()}, weights))

    assert "At step 9000, " in verdict(mixed({0: {"a": 1}, 9000: {"b": 1}}))
    assert "which is source 'b', index" in verdict(mixed({"a": 9999, "b": 1}))
    assert "source 'b', index 1" in verdict(
        lambda: loader(mixed({"a": 9999, "b": 1})().source, exclude={"b": [0]})
    )
    late = verdict(lambda: loader(faulty(), shuffle=False, exclude=range(40)))
    assert "At step 5, " in late and "no examples" in verdict(lambda: loader(exclude=range(50)))
    on_filler = adding(lambda batch: np.sum(~batch["mask"]))
    assert "At step 6, " in verdict(lambda: loader(num_epochs=1, batch_fn=on_filler))


@pytest.mark.parametrize(
    "derived",
    [
        lambda source: source,
        lambda source: source.pack(6),
        lambda source: source.pack(7, method="concat").select(range(3, 2145)),
        lambda source: source.select(range(len(source) - 1, 0, -1)).map(numpy_fn(dict)),
        lambda source: Mixture({"a": source, "b": source.select([0])}),
    ],
)
def test_a_fault_in_a_small_joined_part(derived, in_this_process):
    def make_loader():
        valid = ArraySource({"x": np.ones((2500, 3))})
        faulty = valid.select(range(4)).map(adding(lambda _: np.random.rand()))
        return loader(derived(dethost.concatenate([valid, faulty, valid])))

    assert "draws from the global np.random" in verdict(make_loader)


def seeding(example):
    np.random.seed(example["id"])
    time.sleep(0)
    return np.random.rand()


def with_a_buffer():
    buffer = np.zeros(3)

    def doubled(example):
        buffer[:] = example["x"]
        time.sleep(0)
        return buffer * 2

    return adding(doubled)


@pytest.mark.parametrize("make_function", [lambda: adding(seeding), with_a_buffer])
def test_a_race_fails_unless_there_is_one_thread(make_function, in_this_process):
    assert "depends on the threads" in verdict(lambda: loader(preprocess_fn=make_function()))
    alone = LoaderOptions(num_threads=1)
    assert_reproducible(lambda: loader(preprocess_fn=make_function(), options=alone), steps=3)


def test_a_host_count_is_added_if_there_is_only_one(in_this_process):
    assert "3 hosts gave" in verdict(batched(lambda x: x - x.mean(), global_batch_size=9), [1])


def from_a_set():
    return loader(SequenceSource(WORDS))


def from_a_set_that_no_trait_shows():
    return loader(preprocess_fn=adding(lambda example: WORDS.index(f"word{example['id'] % 40}")))


def from_a_hash():
    return loader(numbers().map(adding(lambda example: hash(str(example["id"])) % 1000)))


def from_an_import():
    return loader(batch_fn=adding(lambda _: OFFSET))


def from_a_growing_vocabulary():
    return loader(preprocess_fn=adding(lambda x: VOCABULARY.setdefault(x["id"], len(VOCABULARY))))


@pytest.mark.parametrize(
    ("make_loader", "cause"),
    [
        (from_a_set, "sampled rows was.*order of a set"),
        (from_a_set_that_no_trait_shows, "preprocess_fn depends on the order of a set"),
        (from_a_hash, r"its map, depends on the order of a set or on hash\(\)"),
        (from_an_import, "batch_fn depends on.*when its module was imported"),
        (from_a_growing_vocabulary, "a vocabulary that grows"),
    ],
)
def test_what_only_a_fresh_process_shows(make_loader, cause):
    text = verdict(make_loader)
    assert re.search(f"depends on the process: A fresh process with PYTHONHASHSEED.*{cause}", text)
    assert re.search(
        r"At step \d, the feature '\w+' differs, first in row \d, which is index", text
    )


def test_a_state_that_counts_from_its_last_resume(monkeypatch, in_this_process):
    restore, state_of = dethost.LoaderIterator.set_state, dethost.LoaderIterator.get_state

    def set_state(self, state):
        restore(self, state)
        self.first = self.step

    def get_state(self):
        return {**state_of(self), "step": self.step - getattr(self, "first", 0)}

    monkeypatch.setattr(dethost.LoaderIterator, "set_state", set_state)
    monkeypatch.setattr(dethost.LoaderIterator, "get_state", get_state)
    assert "An iterator that was resumed twice gave other" in verdict(loader)


def test_errors_are_findings():
    failing = adding(lambda example: 1 // int(example["id"] != loader().plan.indices(1)[0]))
    assert re.match(
        "pipeline error: At step 1, index", verdict(lambda: loader(preprocess_fn=failing))
    )
    assert "no examples" in verdict(lambda: loader(numbers().select([]), num_epochs=1))
    process = os.getpid()
    assert "raised ZeroDivisionError" in verdict(lambda: loader(seed=1 // (os.getpid() == process)))
    assert " died." in verdict(lambda: loader() if os.getpid() == process else os._exit(3))


def test_wrong_arguments_are_refused():
    lock = threading.Lock()
    for make_loader, counts, message in [
        (loader(), [1], "a function that makes the Loader anew"),
        (lambda: iter(loader()), [1], "returned LoaderIterator. Return the Loader itself"),
        (loader, [3], "cannot be divided among 3 hosts"),
        (lambda: loader(global_batch_size={0: 8, 5: 12}), [8], "=12 cannot be divided among 8"),
        (lambda: lock and loader(), [1], "make_loader > lock"),
    ]:
        with pytest.raises(dethost.errors.ArgumentError, match=message):
            assert_reproducible(make_loader, host_counts=counts, steps=1)


def jitter(example, rng):
    return {**example, "x": example["x"] + rng.normal(size=3)}


def refilling():
    buffer = np.zeros(3)
    return numpy_fn(lambda example: {"x": np.add(example["x"], 1, out=buffer)})


def damaged(example):
    if example["id"] % 3 == 1:
        raise dethost.DataError("it is cut")
    return example


class Damaged(dethost.Source):
    def __len__(self):
        return 50

    def __getitem__(self, index):
        return damaged({"id": index})


VALID = {
    "a keyed draw": lambda: loader(preprocess_fn=numpy_fn(jitter)),
    "a traced function": lambda: loader(preprocess_fn=lambda x: {"x": x["x"] * 2}),
    "NaN": batched(lambda x: x * np.nan),
    "a transpose": batched(np.transpose),
    "a square transpose": batched(lambda x: np.tile(x, 3)[:, :8].T),
    "flattened rows": batched(np.ravel),
    "rows for two devices": batched(lambda x: x.reshape(2, -1, 3)),
    "a constant": batched(lambda x: np.arange(8)),
    "a scalar": batched(lambda x: np.float32(3)),
    "text": lambda: loader(SequenceSource(sorted(WORDS))),
    "tuples": lambda: loader(ArraySource((np.arange(9), np.ones((9, 2)))), num_epochs=1),
    "one short step": lambda: loader(numbers().select([4]), num_epochs=1),
    "a schedule": lambda: loader(global_batch_size={0: 4, 2: 16, 100: 8}),
    "blocks": lambda: loader(shuffle=dethost.BlockShuffle(4, 2, 4), last_batch="pad", num_epochs=2),
    "rounds": lambda: loader(
        Mixture({"a": numbers(), "b": numbers().select([1, 2])}, {0: {"a": 1}, 8: {"b": 1}}),
        shuffle=dethost.BlockShuffle(4, 2, 4),
    ),
    "repeated filler": lambda: loader(num_epochs=1, padding=Padding(filler="repeat")),
    "exclusions": lambda: loader(exclude=range(0, 50, 2), index_key="index"),
    "masked damage": lambda: loader(Damaged(), options=LoaderOptions(max_bad_records=50)),
    "a buffer that is returned": lambda: loader(preprocess_fn=refilling()),
    "an unused draw": lambda: loader(preprocess_fn=adding(lambda _: 0 * np.random.rand())),
    "features from a set": lambda: loader(ArraySource({w: np.arange(9) for w in set(WORDS)})),
}


@pytest.mark.parametrize("make_loader", VALID.values(), ids=VALID)
def test_valid_pipelines_pass(make_loader, in_this_process):
    assert assert_reproducible(make_loader, host_counts=[1, 2, 4], steps=4) is None


def packed(folder):
    text = dethost.FileSource(f"{folder}/web").prepare(f"{folder}/tokens")
    given = {"web": text, "code": dethost.TokenSource(f"{folder}/code")}
    sources = {name: given[name].pack(40) for name in set(given)}
    mixture = Mixture(sources, {0: {"web": 7, "code": 3}, 50: {"code": 1}})
    return loader(mixture, exclude={"web": [0]}, options=LoaderOptions(num_workers=1))


def test_a_valid_language_model_passes_in_fresh_processes(tmp_path):
    writers.write("jsonl", tmp_path / "web", writers.corpus(90))
    writers.write("megatron", tmp_path / "code", writers.corpus())
    make_loader = functools.partial(packed, tmp_path)
    assert assert_reproducible(make_loader, host_counts=[2, 8], steps=3) is None
