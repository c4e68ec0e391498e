"""An iterator under threads, copies, forks and JAX's thread-local settings."""

import copy
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.experimental
import numpy as np
import pytest
from helpers import alone, examples, in_order, numbers, run_python
from hypothesis import settings, stateful
from hypothesis import strategies as st

import dethost
from dethost import ArraySource, BlockShuffle, Loader, LoaderOptions, SequenceSource, numpy_fn

ROWS = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ["data"]), jax.P("data"))
enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64


class Iterators(stateful.RuleBasedStateMachine):
    """The model of an iterator is its step, and whether it is closed."""

    iterators = stateful.Bundle("iterators")
    states = stateful.Bundle("states")

    @stateful.initialize(
        target=iterators,
        prefetch=st.sampled_from([None, 0, 1, 7]),
        shuffle=st.sampled_from([True, BlockShuffle(3, 2, 2)]),
        host=st.integers(0, 1),
    )
    def start(self, prefetch, shuffle, host):
        self.broken, self.steps, self.closed, self.host = set(), {}, set(), host
        self.loader = Loader(
            numbers(45),
            global_batch_size=4,
            seed=0,
            shuffle=shuffle,
            num_epochs=2,
            preprocess_fn=numpy_fn(lambda e: e["id"] + 0 // (e["id"] not in self.broken)),
            options=LoaderOptions(prefetch=prefetch),
        )
        return self.begin(0)

    def due(self, step):
        indices = self.loader.plan.indices(step)[2 * self.host :][:2]
        return indices[indices >= 0].tolist()

    @stateful.rule(target=iterators, step=st.integers(0, 23))
    def begin(self, step):
        iterator = self.loader.iterate(start_step=step, host_id=self.host, host_count=2)
        self.steps[iterator] = step
        return iterator

    @stateful.rule(iterator=iterators, count=st.integers(1, 9))
    def take(self, iterator, count):
        for _ in range(count):
            if iterator in self.closed:
                with pytest.raises(dethost.Error, match="closed"):
                    next(iterator)
            elif self.steps[iterator] == len(self.loader):
                assert next(iterator, None) is None
            else:
                batch = next(iterator)
                assert batch["example"][batch["mask"]].tolist() == self.due(self.steps[iterator])
                self.steps[iterator] += 1

    @stateful.rule(iterator=iterators, ahead=st.integers(0, 9))
    def meet_an_error(self, iterator, ahead):
        steps = range(self.steps[iterator], min(self.steps[iterator] + ahead + 1, len(self.loader)))
        if iterator in self.closed or not steps or not self.due(steps[-1]):
            return
        for each in self.steps:  # Batches that were made ahead would not meet it, or do so later.
            each.set_state(each.get_state())
        self.broken = {self.due(steps[-1])[0]}
        first = next(step for step in steps if self.broken & set(self.due(step)))
        self.take(iterator, first - steps[0])
        with pytest.raises(dethost.Error, match=f"At step {first}, .*ZeroDivisionError"):
            next(iterator)
        self.broken = set()

    @stateful.rule(target=states, iterator=iterators)
    def save(self, iterator):
        return json.dumps(iterator.get_state()), self.steps[iterator]

    @stateful.rule(iterator=iterators, state=states)
    def restore(self, iterator, state):
        iterator.set_state(json.loads(state[0]))
        self.steps[iterator] = state[1]

    @stateful.rule(iterator=iterators, state=states)
    def restore_another_order(self, iterator, state):
        with pytest.raises(dethost.Error, match="seed=1"):
            iterator.set_state({**json.loads(state[0]), "seed": 1})

    @stateful.rule(
        target=iterators, iterator=iterators, how=st.sampled_from([copy.copy, copy.deepcopy])
    )
    def duplicate(self, iterator, how):
        twin = how(iterator)
        self.steps[twin] = self.steps[iterator]
        if iterator in self.closed:
            self.closed.add(twin)
        return twin

    @stateful.rule(iterator=iterators)
    def close(self, iterator):
        iterator.close()
        self.closed.add(iterator)

    @stateful.invariant()
    def each_stands_at_its_step(self):
        for iterator, step in self.steps.items():
            assert iterator.step == iterator.get_state()["step"] == step

    def teardown(self):
        for iterator in getattr(self, "steps", ()):
            iterator.close()


TestIterators = Iterators.TestCase
TestIterators.settings = settings(max_examples=examples(40), stateful_step_count=30)


@pytest.mark.parametrize("prefetch", [None, 0])
def test_threads_that_share_an_iterator_get_each_step_once(prefetch):
    batches = alone(in_order(numbers(3000), 1, options=LoaderOptions(prefetch=prefetch)))
    with ThreadPoolExecutor(4) as threads:
        taken = list(threads.map(lambda _: next(batches)["id"].item(), range(2000)))
    assert (sorted(taken), batches.step) == (list(range(2000)), 2000)


def test_closing_ends_a_wait_in_another_thread():
    entered, released = threading.Event(), threading.Event()

    @numpy_fn
    def stuck(index):
        if index:
            entered.set()
            released.wait()
        return index

    batches = alone(in_order(SequenceSource(range(9)), 2, preprocess_fn=stuck))
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(next, batches)
        try:
            assert entered.wait(60)
            assert batches.get_state()["step"] == 0
            batches.close()
            with pytest.raises(dethost.Error, match="closed.*start_step=0"):
                waiting.result(60)
        finally:
            released.set()


def test_after_a_fork_an_iterator_goes_on_or_says_to_spawn():
    code = """
        import os, signal, numpy as np, dethost

        def in_a_child(function):
            if not os.fork():
                signal.alarm(60)
                try:
                    print(function(), flush=True)
                except dethost.Error as error:
                    print(error, flush=True)
                os._exit(0)
            assert os.wait()[1] == 0

        def loader(**options):
            source = dethost.ArraySource(np.arange(999))
            return dethost.Loader(source, global_batch_size=1, shuffle=False, **options)

        def started(loader, **where):
            batches = loader.iterate(**(where or dict(host_id=0, host_count=1)))
            next(batches)
            return batches

        plain = started(loader())
        in_a_child(lambda: [next(plain)[0] for _ in range(500)] == list(range(1, 501)))
        print(next(plain), flush=True)
        traced, whole = loader(preprocess_fn=lambda x: -x), loader(batch_fn=lambda x: -x)
        running = started(traced)
        in_a_child(lambda: next(running))
        in_a_child(lambda: started(traced))
        in_a_child(lambda: started(whole))
        in_a_child(lambda: loader(preprocess_fn=lambda x: -x))
        import jax
        rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], ["data"]), jax.P("data"))
        placed = started(loader(), sharding=rows)
        in_a_child(lambda: next(placed))
    """
    lines = run_python(code, timeout=280).stdout.splitlines()
    assert lines[:2] == ["True", "[1]"]
    assert [line.split()[0] for line in lines[2:] if "'spawn'" in line] == ["TensorFlow"] * 4 + [
        "JAX"
    ]


@pytest.mark.parametrize("prefetch", [None, 0])
def test_a_batch_follows_the_jax_settings_of_the_thread_that_asks(prefetch):
    source = ArraySource(
        {"x": np.arange(400) / 3, "id": np.arange(400) + 2**40 * (np.arange(400) < 40)}
    )
    options = LoaderOptions(prefetch=prefetch)
    batches = in_order(source, 4, options=options).iterate(sharding=ROWS)
    with enable_x64(True):
        for step in range(10):
            batch = next(batches)
            assert (batch["x"].tolist()[1], batch["id"].tolist()[0]) == (
                (4 * step + 1) / 3,
                2**40 + 4 * step,
            )
    assert (next(batches)["x"].dtype, batches.step) == (np.float32, 11)

    draw = numpy_fn(lambda e: jax.random.bits(jax.random.key(0), [3]))
    with jax.threefry_partitionable(not jax.config.jax_threefry_partitionable):
        loader = in_order(source, 1, preprocess_fn=draw, options=options)
        assert next(alone(loader))["example"][0].tolist() == draw(None).tolist()


def state_of(source):
    return json.loads(json.dumps(alone(in_order(source), start_step=1).get_state()))


def test_a_state_on_other_data_of_its_name_and_size_gets_a_warning(tmp_path, warnings_logged):
    x = np.arange(3000.0).reshape(1000, 3)
    texts = [{"text": str(n)} for n in range(1000)]
    np.save(tmp_path / "x.npy", x)
    for saved, source, differs in [
        (ArraySource(x), ArraySource(np.load(tmp_path / "x.npy", mmap_mode="r")), None),
        (ArraySource({"a": x, "b": -x}), ArraySource({"b": -x, "a": x}), None),
        (SequenceSource(texts), SequenceSource(copy.deepcopy(tuple(texts))), None),
        (ArraySource(x), ArraySource(x[::-1]), "sampled rows"),
        (ArraySource(x).select(range(9)), ArraySource(-x).select(range(9)), "sampled rows"),
        (ArraySource({"a": x}), ArraySource({"b": x}), "features"),
        (SequenceSource(texts), SequenceSource(texts[::-1]), "sampled rows"),
    ]:
        before = len(warnings_logged())
        batches = alone(in_order(source))
        batches.set_state(state_of(saved))
        assert batches.step == 1
        found = [f"differs in its {differs}" in message for message in warnings_logged()[before:]]
        assert found == ([True] if differs else [])
