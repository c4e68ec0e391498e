"""The assertions on every kind of batch: each passes valid pipelines, and fails faulty ones."""

import array
import collections
import dataclasses
import datetime
import decimal
import enum
import itertools
import pathlib
import re
import sys
import threading
import types

import flax.struct
import grain
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf
from helpers import numbers
from PIL import Image

import dethost
from dethost.testing import assert_resumable, assert_sharded, assert_topology_independent

Named = collections.namedtuple("Named", "id x mask")
Colour = enum.Enum("Colour", "RED BLUE")


@dataclasses.dataclass
class Plain:
    id: object
    x: object
    mask: object


@flax.struct.dataclass
class Registered:
    id: object
    x: object
    mask: object
    split: str = flax.struct.field(pytree_node=False, default="test")


class Slotted:
    __slots__ = ("id", "mask", "x")

    def __init__(self, id, x, mask):
        self.id, self.x, self.mask = id, x, mask


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


class Box:
    """An object whose `repr` holds its address, and which refers to itself."""

    def __init__(self, content):
        self.content, self.itself = content, self


class TorchLike:
    """Converts as a PyTorch tensor of bfloat16 in a graph does."""

    def __init__(self, values, is_detached=False):
        self._values, self._is_detached = values, is_detached

    def __array__(self, dtype=None, copy=None):
        raise TypeError("unsupported ScalarType") if self._is_detached else RuntimeError("grad")

    def detach(self):
        return TorchLike(self._values, True)

    def cpu(self):
        return self

    def tolist(self):
        return self._values.tolist()


# Each makes a batch of ids, a feature and a mask. With it goes the `key` of the ids.
CONTAINERS = {
    "dict": (lambda id, x, mask: {"id": id, "x": x, "mask": mask}, "id"),
    "dict with attributes": (lambda id, x, mask: AttributeDict(id=id, x=x, mask=mask), "id"),
    "tuple": (lambda *parts: parts, 0),
    "list": (lambda *parts: list(parts), 0),
    "list, with a function": (lambda *parts: list(parts), lambda batch: batch[0]),
    "list in a dict": (lambda id, x, mask: {"id": id, "pair": [id, x], "mask": mask}, "id"),
    "namedtuple": (Named, "id"),
    "dataclass": (Plain, "id"),
    "dataclass, by position": (Plain, 0),
    "pytree": (Registered, lambda batch: batch.id),
    "slots": (Slotted, "id"),
    "namespace": (lambda id, x, mask: types.SimpleNamespace(id=id, x=x, mask=mask), "id"),
}


def objects(items):
    result = np.empty(len(items), object)
    result[:] = items
    return result


def deep(number):
    return number * (np.arange(5000) == 2500)


def ragged(ids):
    return [[7] * (n // 3) for n in ids]


# Each makes a feature whose rows differ as the ids do.
FEATURES = {
    "NaN": lambda ids: np.stack([ids, ids * np.nan], 1),
    "list of ids": lambda ids: ids.tolist(),
    "array.array": lambda ids: array.array("q", ids),
    "huge ints": lambda ids: [2**70 + n for n in ids.tolist()],
    "lists of rows": lambda ids: [[n, 1, 2] for n in ids.tolist()],
    "ragged lists": lambda ids: ragged(ids.tolist()),
    "ragged arrays": lambda ids: [np.array(row, np.int32) for row in ragged(ids)],
    "list of dicts": lambda ids: [{"n": n} for n in ids],
    "tuple of strings": lambda ids: tuple("a" * n for n in ids),
    "strings": lambda ids: np.array(["a" * n for n in ids]),
    "bytes": lambda ids: [b"\0" * n for n in ids],
    "bfloat16": lambda ids: jnp.asarray(ids, jnp.bfloat16),
    "JAX keys": lambda ids: jnp.stack(list(map(jax.random.key, ids))),
    "torch-like": TorchLike,
    "tf strings": lambda ids: tf.strings.as_string(ids),
    "tf ragged": lambda ids: tf.ragged.constant(ragged(ids), tf.int32, ragged_rank=1),
    "tf sparse": lambda ids: tf.sparse.from_dense(np.eye(200, dtype=np.int32)[ids]),
    "SciPy sparse": lambda ids: scipy.sparse.csr_array(np.eye(200)[ids]),
    "records": lambda ids: np.rec.fromarrays([ids, ids.astype(str).astype(object)]),
    "masked": lambda ids: np.ma.masked_greater(np.minimum(ids, 99), 98),
    "None and scalars": lambda ids: {"n": ids, "none": None, "epoch": 1, "of": (object(), np)},
    "keys that print alike": lambda ids: {1: ids, "1": np.zeros(len(ids))},
    "deep in an object": lambda ids: Box(np.stack(list(map(deep, ids)))),
    "deep in objects": lambda ids: objects([Box(deep(n)) for n in ids]),
    "deep in arrays": lambda ids: objects([deep(n)[: 3000 + n % 100] for n in ids]),
    "images": lambda ids: [Image.new("L", (3, 5), n) for n in ids.tolist()],
    "dates": lambda ids: [datetime.date.fromordinal(n + 1) for n in ids],
    "decimals": lambda ids: list(map(decimal.Decimal, ids.tolist())),
    "paths": lambda ids: [pathlib.Path(str(n)) for n in ids],
    "patterns": lambda ids: [re.compile(str(n)) for n in ids],
    "enums": lambda ids: [Colour.RED if n < 99 else Colour.BLUE for n in ids],
    "sets": lambda ids: [{"a", str(n)} for n in ids],
    "functions": lambda ids: [deep if n < 99 else ragged for n in ids],
}


class Steps:
    """Ten examples in three global batches of four, with a state."""

    def __init__(self, make_batch, host_id=0, host_count=1):
        self.make_batch, self.host, self.step = make_batch, (host_id, host_count), 0
        self.is_resumed = False

    def __iter__(self):
        return self

    def __next__(self):
        if self.step >= 3:
            raise StopIteration
        host_id, host_count = self.host
        rows = np.arange(4).reshape(host_count, -1)[host_id] + 4 * self.step
        self.step += 1
        return self.make_batch(self, np.where(rows < 10, rows, 0), rows < 10)

    def get_state(self):
        return {"step": self.step}

    def set_state(self, state):
        self.step, self.is_resumed = state.pop("step"), True


def pipeline(container, feature, change=lambda steps, x: x):
    def make_batch(steps, ids, mask):
        return container(ids, feature(change(steps, ids)), mask)

    return lambda *host: Steps(make_batch, *host)


CASES = {
    **{name: (*pair, np.float32) for name, pair in CONTAINERS.items()},
    **{name: (*CONTAINERS["dict"], feature) for name, feature in FEATURES.items()},
}
each_case = pytest.mark.parametrize(("container", "key", "feature"), CASES.values(), ids=CASES)
each_container = pytest.mark.parametrize(("container", "key"), CONTAINERS.values(), ids=CONTAINERS)


@each_case
def test_valid_pipelines_pass(container, key, feature, warnings_logged):
    valid = pipeline(container, feature)
    for host_count in (1, 2):
        assert_sharded(valid, host_count=host_count, key=key, expected=range(10))
    assert_topology_independent(valid)
    assert_resumable(valid, host_count=2)
    assert_resumable(valid, host_count=2, resume_host_count=4)
    assert not warnings_logged()


@each_case
def test_other_values_are_found(container, key, feature):
    def changed(when):
        return pipeline(container, feature, lambda steps, ids: ids + 100 * when(steps))

    calls = itertools.count()
    with pytest.raises(AssertionError, match="^not repeatable.*other values"):
        assert_sharded(changed(lambda _: next(calls) >= 6), host_count=2, key=key)
    with pytest.raises(AssertionError, match="^depends on the topology.*on 4 hosts"):
        assert_topology_independent(changed(lambda steps: steps.host[1] == 4))
    for after in (1, 2):
        with pytest.raises(AssertionError, match="^not resumable"):
            assert_resumable(changed(lambda steps: steps.is_resumed), resume_host_count=after)


@each_container
@pytest.mark.parametrize("fault", [lambda x: x[1:], np.float64, lambda x: x[:, None]])
def test_other_forms_on_one_host_are_found(container, key, fault):
    faulty = pipeline(container, np.copy, lambda s, x: fault(x) if s.host[0] == 1 else x)
    with pytest.raises(AssertionError, match="^differing shapes"):
        assert_sharded(faulty, host_count=2, key=key)
    with pytest.raises(AssertionError, match="^differing shapes"):
        assert_topology_independent(faulty)


@each_container
def test_filler_without_its_mask_is_found(container, key):
    with pytest.raises(AssertionError, match="^overlap"):
        assert_sharded(pipeline(container, np.copy), host_count=2, key=key, mask_key=None)


@pytest.mark.parametrize("container", [Named, Plain, lambda *parts: list(parts)])
def test_a_mask_of_tokens_is_no_mask_of_rows(container):
    batches = [container(np.arange(2), None, np.zeros((2, 5), bool))]
    assert_sharded(lambda *host: batches, host_count=1, key=0, expected=range(2))


def test_a_third_feature_that_is_not_boolean_is_no_mask():
    batches = [[np.arange(2), None, np.zeros(2)]]
    assert_sharded(lambda *host: batches, host_count=1, key=0, expected=range(2))


def test_a_batch_may_be_a_list_of_ids_or_of_examples():
    for make_batch, key in [
        (lambda _, ids, mask: (ids + 10 * ~mask * [1, 2]).tolist(), list),
        (lambda _, ids, mask: [np.full(n % 3 + 1, n) for n in ids + 10 * ~mask * [1, 2]], firsts),
    ]:
        assert_sharded(lambda *h, m=make_batch: Steps(m, *h), host_count=2, key=key)
    assert_topology_independent(lambda *host: Steps(lambda _, ids, __: ragged(ids), *host))


def firsts(rows):
    return [row[0] for row in rows]


def test_a_list_may_mix_types():
    assert_topology_independent(lambda h, n: [[0, 1, 2.5, 3.5][4 * h // n : 4 * (h + 1) // n]])


def test_ids_may_be_a_property_or_lack_the_filler():
    class Batch(Box):
        id = property(lambda self: self.content)

    assert_sharded(lambda h, n: [Batch([h])], host_count=2, key="id", expected=range(2))
    valid = pipeline(CONTAINERS["dict"][0], FEATURES["ragged arrays"])
    assert_sharded(valid, host_count=2, key=lambda b: b["id"][b["mask"]], expected=range(10))


def test_rows_that_each_host_pads_to_its_longest_are_found():
    def make(host_id, host_count):
        return [{"id": [2 * host_id, 2 * host_id + 1], "x": [[0] * (3 + host_id)] * 2}]

    with pytest.raises(AssertionError, match=r"^differing shapes.*int64\[3\] on host 0"):
        assert_sharded(make, host_count=2, key="id")


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (np.zeros(1), -np.zeros(1)),
        (["a"], [b"a"]),
        (["ab", "c"], ["a", "bc"]),
        ([1], [True]),
        (np.zeros(1), None),
        (np.ma.masked_array([999999], [0]), np.ma.masked_array([999999], [1])),
        (tf.ragged.constant([[1]], tf.int32), tf.ragged.constant([[1]], tf.int64)),
        (collections.OrderedDict, collections.Counter),
    ],
)
def test_values_that_look_alike_differ(one, other):
    values = iter([one, other])
    with pytest.raises(AssertionError, match="^not repeatable"):
        assert_sharded(lambda *host: [{"id": [0], "x": next(values)}], host_count=1, key="id")


def test_what_is_no_content_is_not_compared(warnings_logged):
    @dataclasses.dataclass
    class Timed:
        id: object
        lock: object
        loaded_at: int = dataclasses.field(compare=False)

    clock = itertools.count()
    assert_sharded(lambda *_: [Timed([0], threading.Lock(), next(clock))], host_count=1, key="id")
    assert warnings_logged() == ["The content of a lock is not compared."]


def test_a_buffer_that_is_filled_again_hides_nothing():
    def make(host_id, host_count, last=0):
        buffer = np.zeros(4 // host_count, int)
        for number in (last * host_count, 1):
            buffer[:] = number
            yield Box(buffer)

    assert_topology_independent(make)
    with pytest.raises(AssertionError, match="at step 0, 'content' differs"):
        assert_topology_independent(lambda *host: make(*host, last=1))


@pytest.mark.parametrize("host_counts", [(1, 2), (2, 1), (2, 4)])
@pytest.mark.parametrize(
    ("make_batch", "message"),
    [
        (lambda h, n: {"id": np.arange(4 * (h == 0))}, r"int64\[4\] on host 0, int64\[0\] on host"),
        (lambda h, n: [[1, 2]] * 4 * (h == 0), r"\[4\] on host 0, object\[0\] on host"),
        (lambda h, n: {"id": np.zeros(4 // n), "x": [1] if h == 1 else None}, "'x' is absent on"),
        (lambda h, n: {"id": np.zeros(4 // n), "hosts": n}, "'hosts' differs"),
        (lambda h, n: {"id": np.zeros(4 // n), "host": h}, "'host' is int64"),
        (lambda h, n: {"id": 7}, r"'id' is int64\[\d\] rather than"),
    ],
)
def test_hosts_that_do_not_form_the_same_global_batch(make_batch, message, host_counts):
    with pytest.raises(AssertionError, match=message):
        assert_topology_independent(lambda *host: [make_batch(*host)], host_counts=host_counts)


def test_a_resume_is_compared_on_hosts_whose_shapes_differ():
    def wide(steps, ids, mask):
        return np.full((2, 1 + steps.host[0]), steps.is_resumed)

    def moved(steps, ids, mask):
        return np.zeros(int(steps.host[0] == steps.is_resumed))

    for make_batch, message in [(wide, "differs in rows"), (moved, "on other hosts")]:
        with pytest.raises(AssertionError, match=message):
            assert_resumable(lambda *host, m=make_batch: Steps(m, *host), host_count=2)


class CountsFromItsResume(Steps):
    start = 0

    def get_state(self):
        return {"step": self.step - self.start}

    def set_state(self, state):
        self.step = self.start = state["step"]


class ForgetsUntilItsFirstBatch(CountsFromItsResume):
    def get_state(self):
        return {"step": 0 if self.step == self.start else self.step}


class EchoesUntilItsFirstBatch(CountsFromItsResume):
    def get_state(self):
        return {"step": self.step - self.start or self.start}


class CountsItsResumes(Steps):
    def get_state(self):
        return {"step": self.step, "is_resumed": self.is_resumed}


def ids_alone(steps, ids, mask):
    return ids


@pytest.mark.parametrize("after", [1, 2])
@pytest.mark.parametrize(
    "kind", [CountsFromItsResume, ForgetsUntilItsFirstBatch, EchoesUntilItsFirstBatch]
)
def test_an_iterator_that_resumes_only_once_fails(kind, after):
    with pytest.raises(AssertionError, match="Resumed after 1 steps, and from that run's state"):
        assert_resumable(lambda *host: kind(ids_alone, *host), resume_host_count=after)


@pytest.mark.parametrize(("kind", "iterators"), [(Steps, 1 + 4), (CountsItsResumes, 1 + 4 + 7)])
def test_only_a_state_that_is_new_costs_a_second_resume(kind, iterators):
    made = []
    assert_resumable(lambda *host: made.append(host) or kind(ids_alone, *host))
    assert len(made) == iterators


@pytest.mark.parametrize("steps", [None, 3, 100])
def test_a_resumed_run_that_goes_on_past_the_end(steps):
    class Overlong(Steps):
        def __next__(self):
            self.step += 1
            if self.step > 3 and not self.is_resumed:
                raise StopIteration
            return np.ones(1)

    if steps == 3:  # What comes after `steps` is not looked at.
        assert_resumable(lambda *host: Overlong(None), steps=steps)
    else:
        with pytest.raises(AssertionError, match="end at step 4 rather than 3"):
            assert_resumable(lambda *host: Overlong(None), steps=steps)


ASSERTIONS = [
    lambda make: assert_sharded(make, host_count=2, key="id"),
    assert_topology_independent,
    assert_resumable,
]


@pytest.mark.parametrize("assertion", ASSERTIONS)
def test_a_pipeline_without_examples_fails(assertion):
    loader = dethost.Loader(
        numbers(3), global_batch_size=4, shuffle=False, num_epochs=1, last_batch="drop"
    )
    with pytest.raises(AssertionError, match="^no examples"):
        assertion(lambda h, n: loader.iterate(host_id=h, host_count=n))
    with pytest.raises(AssertionError, match="^no examples"):
        assertion(lambda *host: Steps(lambda _, ids, mask: {"id": ids[:0]}, *host))


def test_no_examples_are_right_if_none_are_expected():
    assert_sharded(lambda *host: [], host_count=2, key="id", expected=[])
    with pytest.raises(AssertionError, match="^missing"):
        assert_sharded(lambda *host: [], host_count=2, key="id", expected=[0])


@pytest.mark.parametrize("assertion", ASSERTIONS)
def test_a_pipeline_that_exits_fails(assertion):
    for make in (lambda *host: sys.exit(0), lambda *host: Steps(lambda *_: sys.exit(0))):
        with pytest.raises(AssertionError, match=r"^pipeline error.*sys.exit\(0\)"):
            assertion(make)


@pytest.mark.timeout(60)
@pytest.mark.parametrize("assertion", ASSERTIONS)
def test_an_endless_pipeline_is_refused_at_once(assertion):
    loader = dethost.Loader(numbers(9), global_batch_size=4, seed=0)
    for make in [
        lambda h, n: loader.iterate(host_id=h, host_count=n),
        lambda *host: loader,
        lambda *host: tf.data.Dataset.range(3).repeat(),
        lambda *host: grain.MapDataset.range(3).repeat(),
        lambda *host: itertools.cycle([0]),
    ]:
        with pytest.raises(dethost.Error, match="endless pipeline. (Pass steps=|Set num_epochs)"):
            assertion(make)


def test_steps_bound_an_endless_pipeline():
    loader = dethost.Loader(numbers(9), global_batch_size=4, seed=0)
    assert_resumable(lambda h, n: loader.iterate(host_id=h, host_count=n), steps=3)
    assert_topology_independent(lambda h, n: loader.iterate(host_id=h, host_count=n), steps=3)
