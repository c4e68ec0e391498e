"""A Loader on Buckets: its batches, its states, and what it refuses."""

import json
import threading
from itertools import islice

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorflow as tf
from helpers import alone, assert_identical, examples, numbers, on_hosts, real
from hypothesis import given, settings
from hypothesis import strategies as st

import dethost
from dethost import (
    ArraySource,
    BlockShuffle,
    Buckets,
    Loader,
    LoaderOptions,
    Mixture,
    Padding,
    SequenceSource,
    numpy_fn,
)
from dethost.errors import ArgumentError, ExampleError
from dethost.formats.prepared import PageReader
from dethost.loader.engine import Task
from dethost.loader.loader import engine_of
from dethost.testing import (
    assert_resumable,
    assert_sharded,
    assert_topology_independent,
    run_on_cluster,
)
from dethost.util.vectors import objects

LENGTHS = [3, 8, 20]
SIZES = [16, 8, 4]
DOCUMENTS = [{"id": n, "tokens": np.full(1 + n * n % 19, n + 1, np.int32)} for n in range(90)]


def by_length(source=None, lengths=LENGTHS, batch_sizes=SIZES, **options):
    source = SequenceSource(DOCUMENTS) if source is None else source
    return Buckets.by_length(source, lengths, batch_sizes=batch_sizes, **options)


def bucketed(**options):
    return Loader(by_length(), **{"seed": 3, "num_epochs": 2, **options})


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    return SequenceSource(DOCUMENTS).prepare(tmp_path_factory.mktemp("documents") / "a")


def modelled(loader, step, exclude=(), side="right"):
    """Pads what the plan names, one row at a time."""
    name = loader.plan.sources(step)[0]
    held = [x for x in DOCUMENTS if str(next(n for n in LENGTHS if len(x["tokens"]) <= n)) == name]
    rows = []
    for index in loader.plan.indices(step):
        is_real = index >= 0 and index not in dict(exclude).get(name, ())
        example = held[index] if is_real else {"id": 0, "tokens": np.zeros(0, np.int32)}
        sides = (0, int(name) - len(example["tokens"]))[:: 1 if side == "right" else -1]
        rows.append((example["id"], np.pad(example["tokens"], sides), is_real))
    return dict(zip(["id", "tokens", "mask"], map(np.array, zip(*rows, strict=True)), strict=True))


@settings(max_examples=examples(25))
@given(
    is_prepared=st.booleans(),
    host_count=st.sampled_from([1, 2, 4]),
    repeats=st.sampled_from([1, 2, 4]),
    side=st.sampled_from(["left", "right"]),
    exclude=st.dictionaries(st.sampled_from(["3", "8", "20"]), st.sets(st.integers(0, 4))),
    threads=st.sampled_from([{}, {"prefetch": 0}, {"max_prefetch_bytes": 2000}]),
    function=st.sampled_from([None, numpy_fn(lambda example: example)]),
)
def test_hosts_laid_end_to_end_are_the_model(
    prepared, is_prepared, host_count, repeats, side, exclude, threads, function
):
    loader = Loader(
        by_length(prepared if is_prepared else None),
        seed=3,
        num_epochs=2,
        repeats=repeats,
        exclude=exclude,
        preprocess_fn=function,
        padding=Padding(side=side),
        options=LoaderOptions(**threads),
    )
    expected = [modelled(loader, step, exclude, side) for step in range(len(loader))]
    assert_identical(on_hosts(loader, host_count), expected)


@pytest.mark.parametrize("source", [by_length(), Mixture({"a": numbers(90)}, epochs=1)])
def test_the_public_assertions_hold(source):
    epochs = 1 if isinstance(source, Buckets) else None
    loader = Loader(source, global_batch_size=16, seed=0, num_epochs=epochs)

    def make_batches(host_id, host_count):
        return loader.iterate(host_id=host_id, host_count=host_count)

    assert_sharded(make_batches, host_count=4, key="id", expected=range(90))
    assert_topology_independent(make_batches)
    assert_resumable(make_batches, host_count=1, resume_host_count=2)


def test_workers_give_the_same_batches(prepared):
    noisy = numpy_fn(lambda example, rng: {**example, "noise": rng.random(), "note": [example]})
    settings = {"seed": 3, "num_epochs": 3, "preprocess_fn": noisy, "host_keys": ["note"]}
    settings.update(repeats=2, exclude={"8": [0, 5]})
    threads, workers = (
        list(alone(Loader(by_length(prepared), **settings, options=LoaderOptions(num_workers=n))))
        for n in (0, 1)
    )
    for batch in threads + workers:
        batch["note"] = np.array([-1 if x is None else x[0]["id"] for x in batch["note"]])
    assert_identical(workers, threads)


def test_meshes_and_microbatches():
    loader = Loader(by_length(batch_sizes=[16, 24, 8]), seed=3, num_epochs=1)
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ["data"]), jax.P("data"))
    expected = [modelled(loader, step)["tokens"] for step in range(len(loader))]
    assert_identical([x["tokens"] for x in loader.iterate(sharding=sharding)], expected)
    halves = [tokens.reshape(2, len(tokens) // 2, -1) for tokens in expected]
    placed = loader.iterate(sharding=sharding, microbatches=2)
    assert_identical([batch["tokens"] for batch in placed], halves)
    hosts = [loader.iterate(host_id=n, host_count=2, microbatches=2) for n in range(2)]
    joined = [np.hstack([x["tokens"], y["tokens"]]) for x, y in zip(*hosts, strict=True)]
    assert_identical(joined, halves)


def on_a_mesh():
    mesh = jax.sharding.Mesh(np.array(jax.devices())[[0, 2, 1, 3]], ["data"])
    sharding, everywhere = (jax.NamedSharding(mesh, spec) for spec in (jax.P("data"), jax.P()))
    gathered = jax.jit(lambda rows: rows, out_shardings=everywhere)
    batches = bucketed(repeats=2).iterate(sharding=sharding)
    seen = [np.asarray(gathered(batch["tokens"])).tolist() for batch in batches]
    host = jax.process_index()
    sources = by_length().sources
    shapes = {name: {"tokens": [20 + host]} for name in sources}
    blend = Mixture({"a": numbers(9)}, epochs=1 + host)
    differing = {
        "sources": Loader(by_length(batch_sizes=[16, 8, 4 + 4 * host]), seed=3),
        "shapes": Loader(Buckets(sources, shapes=shapes), global_batch_size=4, seed=3),
        "num_epochs": bucketed(num_epochs=1 + host),
        "last_batch": bucketed(last_batch=["pad", "drop"][host], padding=Padding(mask_key=None)),
        "repeats": bucketed(repeats=1 + host),
        "padding": bucketed(padding=Padding(side=["left", "right"][host])),
        "host_keys": bucketed(host_keys=["id"][host:]),
        "length": Loader(blend, global_batch_size=4, seed=3),
    }
    for name, loader in differing.items():
        with pytest.raises(dethost.Error, match=f"The hosts disagree.*{name} (is|differs)"):
            loader.iterate()
    with pytest.raises(dethost.Error, match="In the bucket '20'.*3 cannot be divided among 2"):
        Loader(by_length(batch_sizes=[16, 8, 3]), seed=3).iterate()
    return seen


def test_real_hosts_on_a_mesh_and_their_agreement():
    expected = [batch["tokens"].tolist() for batch in alone(bucketed(repeats=2))]
    assert run_on_cluster(on_a_mesh, host_count=2, devices_per_host=2) == [expected] * 2


# Evaluating and compiling.


def test_an_evaluation_gives_the_loss_of_one_without_buckets_and_compiles_once_for_each():
    shapes = []

    @jax.jit
    def loss(batch):
        shapes.append(batch["tokens"].shape)
        return ((batch["tokens"] % 7) ** 2 * batch["mask"][:, None]).sum()

    loader = Loader(by_length(), shuffle=False, num_epochs=1)
    compiled = {
        spec["tokens"].shape: loss.lower(spec).compile() for spec in loader.element_specs.values()
    }
    total = sum(compiled[batch["tokens"].shape](batch) for batch in alone(loader))
    assert total == sum(map(loss, alone(loader)))
    assert shapes == [(16, 3), (8, 8), (4, 20)]
    settings = {"shuffle": False, "num_epochs": 1, "padding": Padding({"tokens": [20]})}
    one_shape = Loader(SequenceSource(DOCUMENTS), global_batch_size=8, **settings)
    assert total == sum(map(loss, alone(one_shape))) > 0


def test_the_spec_of_all_buckets_leaves_open_what_differs():
    loader = bucketed(batch_fn=lambda batch: {"twice": 2 * batch["tokens"]})
    assert loader.element_specs["8"]["twice"].shape == (8, 8)
    assert loader.element_spec["twice"].shape == (None, None)
    dataset = loader.as_dataset(host_id=0, host_count=1)
    assert_identical(list(dataset.as_numpy_iterator()), list(alone(loader)))
    plain = Loader(numbers(8), global_batch_size=4, seed=0)
    assert list(plain.element_specs.values()) == [plain.element_spec]


# States.


def state_of(loader, step):
    return json.loads(json.dumps(alone(loader, start_step=step).get_state()))


def restored(loader, state):
    iterator = alone(loader)
    iterator.set_state(state)
    return iterator


def weighted(weights, names="ab", size=4, **options):
    sources = {name: numbers({"a": 30, "b": 7, "c": 9}[name]) for name in names}
    return Loader(Buckets(sources, weights, **options), global_batch_size=size, seed=3)


def test_a_state_is_small_and_restores_through_orbax_on_other_hosts(tmp_path):
    loader = bucketed(num_epochs=None)
    saved = loader.iterate(start_step=10**12, host_id=1, host_count=4)
    assert len(json.dumps(saved.get_state())) < 1500
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(0, args=dethost.checkpoint.IteratorSave(saved))
        manager.wait_until_finished()
        iterator = alone(bucketed(num_epochs=None))
        manager.restore(0, args=dethost.checkpoint.IteratorRestore(iterator))
    assert_identical([next(iterator)], [modelled(loader, 10**12)])


@pytest.mark.parametrize(
    ("loader", "named"),
    [
        (lambda: bucketed(seed=4), "seed"),
        (lambda: bucketed(shuffle=False), "shuffle"),
        (lambda: bucketed(last_batch="drop"), "last_batch"),
        (lambda: bucketed(repeats=2), "repeats"),
        (lambda: bucketed(num_epochs=1), "step"),
        (lambda: Loader(by_length(batch_sizes=[16, 8, 8]), seed=3), "sources/20"),
        (lambda: Loader(by_length(lengths=[3, 9, 20]), seed=3), "sources/8"),
        (lambda: Loader(by_length(SequenceSource(DOCUMENTS[::-1])), seed=3), "selection"),
        (lambda: weighted({"a": 1}), "has_weights"),
        (lambda: Loader(Mixture({"a": numbers(5)}), global_batch_size=4, seed=3), "Buckets"),
    ],
)
def test_a_state_is_refused_where_the_order_would_differ(loader, named):
    with pytest.raises(ArgumentError, match=named):
        restored(loader(), state_of(bucketed(), len(bucketed()) - 1))


def test_a_state_restores_where_the_order_is_the_same():
    state = state_of(bucketed(), 9)
    for loader in (bucketed(num_epochs=5), bucketed(last_batch="pad", global_batch_size=64)):
        assert_identical([next(restored(loader, state))], [modelled(bucketed(), 9)])


def test_later_weights_and_buckets_may_change():
    state = state_of(weighted({"a": 1, "b": 1}), 10)
    with pytest.raises(ArgumentError, match=r"weights=\{0: \{'a': 1, 'b': 1\}, 10: \{'c': 1\}\}"):
        restored(weighted({"c": 1}, "abc"), state)
    onward = weighted({0: {"a": 1, "b": 1}, 10: {"c": 1}}, "abc", source_key="from")
    assert next(restored(onward, state))["from"].tolist() == [2] * 4
    with pytest.raises(ArgumentError, match="sources/a/batch_size"):
        restored(weighted({"a": 1, "b": 1}, size=5), state)


# Shapes.


def images(**options):
    sizes = [(4, 6), (6, 4), (4, 6), (5, 5), (6, 4)] * 3
    source = ArraySource({"image": objects([np.ones((*size, 3), np.float32) for size in sizes])})
    return Buckets(source.group_by(lambda example: tf.shape(example["image"])[:2]), **options)


def shapes_of(loader, feature):
    return {batch[feature].shape for batch in alone(loader)}


def test_groups_of_one_shape_need_no_shapes():
    loader = Loader(images(batch_sizes={(5, 5): 3}), global_batch_size=2, seed=0, num_epochs=1)
    assert shapes_of(loader, "image") == {(2, 4, 6, 3), (2, 6, 4, 3), (3, 5, 5, 3)}
    excluding = Loader(images(), global_batch_size=2, seed=0, num_epochs=1, exclude={(5, 5): [0]})
    assert sum(batch["mask"].sum() for batch in alone(excluding)) == 14
    assert list(loader.element_specs) == ["(4, 6)", "(5, 5)", "(6, 4)"]


@pytest.mark.parametrize("is_traced", [True, False])
def test_preprocess_fn_resizes_for_its_bucket(is_traced):
    def resize(example):
        size = tf.gather([[2, 3], [4, 4], [3, 2]], example["bucket"])
        image = tf.image.resize(example["image"], size)
        return {**example, "image": image if is_traced else image.numpy()}

    function = resize if is_traced else numpy_fn(resize)
    buckets = images(source_key="bucket")
    loader = Loader(buckets, global_batch_size=4, seed=0, num_epochs=1, preprocess_fn=function)
    found = {(batch["image"].shape[1:3], *batch["bucket"][::3]) for batch in alone(loader)}
    assert {((4, 4), 1, -1), ((2, 3), 0, 0), ((3, 2), 2, 2)} <= found and len(found) == 5


def test_a_buckets_shapes_override_the_loaders_and_all_share_the_widest_dtype():
    sources = {
        "a": SequenceSource([{"x": np.int8([1]), "y": [1]}] * 2),
        "b": SequenceSource([{"y": [1, 2], "x": np.int16([300] * 5)}] * 2),
    }
    padding = Padding({"x": [2], "y": [3]}, values=-1)
    buckets = Buckets(sources, shapes={"b": {"x": [6]}})
    loader = Loader(buckets, global_batch_size=2, shuffle=False, padding=padding, num_epochs=1)
    first, second = sorted(alone(loader), key=lambda batch: batch["x"].size)
    assert first["x"].dtype == np.int16 and list(first) == list(second)
    assert [first["x"][0].tolist(), first["y"][0].tolist()] == [[1, -1], [1, -1, -1]]
    assert [second["x"][0].tolist(), second["y"][0].tolist()] == [[300] * 5 + [-1], [1, 2, -1]]


@pytest.mark.parametrize("filler", ["zeros", "repeat"])
def test_filler_has_its_buckets_shape_even_if_all_of_that_is_excluded(filler):
    exclude = {"3": range(by_length().sizes["3"])}
    loader = bucketed(exclude=exclude, padding=Padding(filler=filler), num_epochs=1)
    assert shapes_of(loader, "tokens") == {(16, 3), (8, 8), (4, 20)}
    assert sorted(real(alone(loader))) == [x["id"] for x in DOCUMENTS if len(x["tokens"]) > 3]


def test_a_failure_comes_at_its_own_step_after_all_earlier_ones():
    loader = bucketed(preprocess_fn=numpy_fn(lambda x: x if x["id"] != 77 else 1 / 0))
    step = next(n for n in range(99) if 77 in modelled(loader, n)["id"])
    outcome = engine_of(loader).make(Task(0, len(loader), {n: np.arange(n) for n in SIZES}))
    assert_identical([x.tree for x in outcome.batches], [modelled(loader, n) for n in range(step)])
    assert str(outcome.error).startswith(f"At step {step}, source ")


def test_a_task_stays_within_its_memory_when_it_meets_larger_buckets(prepared):
    loader = Loader(by_length(prepared, [3, 10**5], [4, 4]), seed=0)
    outcome = engine_of(loader).make(Task(0, 1000, {4: np.arange(4)}, max_bytes=5e6))
    assert 3 <= len(outcome.batches) < 10 and outcome.nbytes < 6e6


def test_many_buckets_have_the_threads_of_one():
    def threads(count):
        sources = {str(n): ArraySource(np.zeros((50, n + 1))) for n in range(count)}
        before = set(threading.enumerate())
        options = LoaderOptions(num_threads=2)
        with alone(Loader(Buckets(sources), global_batch_size=4, seed=0, options=options)) as run:
            list(islice(run, 300))
            return len(set(threading.enumerate()) - before)

    assert 1 <= threads(24) <= 2 and threads(1) <= 2


# by_length.


@settings(max_examples=examples(30))
@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 5)), min_size=1, max_size=20),
    st.sampled_from([[(9, 5)], [(2, 2), (2, 5), (6, 2), (6, 4)], [(3, 1), (7, 3)]]),
    st.sampled_from(["drop", "truncate"]),
)
def test_each_example_is_in_the_first_bucket_that_holds_it(pairs, limits, overflow):
    pairs = [(1, 1), *pairs]
    source = SequenceSource(
        [{"id": n, "audio": np.ones((a, 2)), "text": [7] * t} for n, (a, t) in enumerate(pairs)]
    )
    lengths = [{"audio": audio, "text": text} for audio, text in limits]
    buckets = Buckets.by_length(source, lengths, overflow=overflow)
    expected = {}
    for number, pair in enumerate(pairs):
        fitting = [limit for limit in limits if pair[0] <= limit[0] and pair[1] <= limit[1]]
        if fitting or overflow == "truncate":
            limit = fitting[0] if fitting else limits[-1]
            expected[number] = [limit, tuple(map(min, pair, limit))]
    found = []
    for batch in alone(Loader(buckets, global_batch_size=3, seed=0, num_epochs=1)):
        for row in np.flatnonzero(batch["mask"]):
            audio, text = batch["audio"][row], batch["text"][row]
            kept = int(audio.sum()) // 2, int(text.sum()) // 7
            found.append((batch["id"][row], [(len(audio), len(text)), kept]))
    assert sorted(found) == sorted(expected.items())


def test_by_length_reads_no_document_of_a_prepared_folder_or_of_token_files(
    prepared, tmp_path, monkeypatch
):
    np.concatenate([[*x["tokens"][1:], 0] for x in DOCUMENTS]).astype("u2").tofile(
        tmp_path / "a.bin"
    )
    tokens = dethost.TokenSource(tmp_path / "a.bin", dtype="uint16", eos_id=0)
    expected = by_length().sizes
    monkeypatch.setattr(PageReader, "stretches", None)
    monkeypatch.setattr(dethost.sources.buckets, "ScanningSlicer", None)
    assert by_length(prepared).sizes == by_length(tokens).sizes == expected
    batches = alone(Loader(by_length(tokens), seed=0, num_epochs=1))
    assert sum(batch["tokens"].sum() for batch in batches) == sum(x["tokens"].sum() for x in tokens)


@pytest.mark.parametrize("mark", [numpy_fn, lambda function: function])
def test_sequences_that_preprocess_fn_adds_are_padded_too(prepared, mark):
    def shift(example):
        tokens = example["tokens"]
        return {"inputs": tokens[:-1], "targets": tokens[1:], "pair": tokens[:1] * [1, 2]}

    for buckets in (by_length(prepared), by_length(prepared, [20], [4])):
        specs = Loader(buckets, seed=0, preprocess_fn=mark(shift)).element_specs["20"]
        assert [specs[name].shape[1:] for name in specs] == [(20,), (20,), (2,), ()]


@pytest.mark.parametrize("lengths", [[3, 3], [3] * 8 + [4], [1, 4, 2]])
@pytest.mark.parametrize("limits", [[4], [{"tokens": 4, "other": 9}]])
def test_a_mask_is_padded_like_the_feature_whose_length_it_follows(lengths, limits):
    examples = [{"tokens": [7] * n, "other": [1] * (n if limits == [4] else 9)} for n in lengths]
    masked = numpy_fn(lambda example: {**example, "ones": [1] * len(example["tokens"])})
    settings = {"shuffle": False, "num_epochs": 1, "padding": Padding(side="left")}
    buckets = by_length(SequenceSource(examples), limits, [2])
    for batch in alone(Loader(buckets, preprocess_fn=masked, **settings)):
        assert (7 * batch["ones"]).tolist() == batch["tokens"].tolist()


def test_frames_are_not_padded_to_a_length_in_samples():
    source = SequenceSource([{"audio": np.ones(n)} for n in (400, 800, 1200, 1600)])
    framed = numpy_fn(lambda example: {"frames": example["audio"].reshape(-1, 100)})
    buckets = by_length(source, [800, 1600], [2, 2])
    with pytest.raises(ExampleError, match=r"Buckets\(shapes="):
        Loader(buckets, seed=0, preprocess_fn=framed).batch(0)
    shapes = {name: {"frames": [int(name) // 100, 100]} for name in buckets.sources}
    settings = {"global_batch_size": 2, "seed": 0, "num_epochs": 1, "preprocess_fn": framed}
    loader = Loader(Buckets(buckets.sources, shapes=shapes), **settings)
    assert shapes_of(loader, "frames") == {(2, 8, 100), (2, 16, 100)}


def test_an_example_that_fits_nowhere(warnings_logged):
    with pytest.raises(ArgumentError, match="of 90 examples.* 10. The longest has 18, at index 6"):
        by_length(lengths=[3, 8, 10])
    kept = sum(len(x["tokens"]) <= 10 for x in DOCUMENTS)
    assert sum(by_length(lengths=[3, 8, 10], overflow="drop").sizes.values()) == kept
    assert sum(by_length(lengths=[3, 8, 10], overflow="truncate").sizes.values()) == 90
    assert [x.split()[0] for x in warnings_logged()] == [str(90 - kept)] * 2


def test_an_empty_bucket_has_no_steps():
    buckets = by_length(lengths=[8, 20, 99], batch_sizes=[4, 4, 3])
    loader = Loader(buckets, seed=0, num_epochs=1)
    assert buckets.sizes["99"] == loader.plan.drawn(len(loader))["99"] == 0
    assert set(loader.element_specs) == {"8", "20"}
    assert sorted(real(on_hosts(loader, 4))) == list(range(90))


def test_an_example_of_another_shape_than_its_bucket_is_an_error():
    source = SequenceSource([{"x": [1]}, {"x": [1, 2]}])
    with pytest.raises(ExampleError, match=r"source 'a', index 1.*shape \[2\]"):
        next(alone(Loader(Buckets({"a": source}), global_batch_size=2, shuffle=False)))


TWO = {"a": numbers(5), "b": numbers(9)}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Buckets([numbers(3)]), "needs sources by name"),
        (lambda: Buckets({1: numbers(3), "1": numbers(3)}), "Two keys"),
        (lambda: Buckets({"a": Buckets(TWO)}), "do not nest"),
        (lambda: Buckets(TWO, {"c": 1}), "weights names 'c'"),
        (lambda: Buckets({**TWO, "c": numbers(0)}, {"c": 1}), "has weight, but is empty"),
        (lambda: Buckets(TWO, batch_sizes=[4, 8]), "must be a dict"),
        (lambda: Buckets(TWO, batch_sizes={"c": 4}), "batch_sizes names 'c'"),
        (lambda: Buckets(TWO, batch_sizes={"a": 0}), r"batch_sizes\['a'\]"),
        (lambda: Buckets(TWO, shapes={"id": [4]}), "shapes names 'id'"),
        (lambda: by_length(lengths=[8, 3, 20]), "has 3 after 8.*Sort"),
        (lambda: by_length(lengths=[3, {"tokens": 8}, 20]), "only integers, or dicts"),
        (lambda: by_length(lengths=20), "must be a list"),
        (lambda: by_length(batch_sizes=[4]), "each of the 3 lengths"),
        (lambda: by_length(overflow="split"), "'truncate' or 'drop'"),
        (lambda: by_length(numbers(4)), "by_length measures.*no array"),
        (lambda: Loader(Buckets(TWO, batch_sizes={"a": 4}), seed=0), "'b' have no batch size"),
        (lambda: Loader(numbers(4), seed=0), "Pass global_batch_size"),
        (lambda: bucketed(shuffle=BlockShuffle()), "cannot use BlockShuffle.*shuffle=True"),
        (lambda: bucketed(global_batch_size={0: 4, 9: 8}), "cannot use the schedule.*batch_sizes="),
        (lambda: bucketed(repeats=8), r"batch_sizes\['20'\]=4.*multiple of repeats=8"),
        (lambda: bucketed(exclude=[3]), "must be a dict"),
        (lambda: bucketed().iterate(host_id=0, host_count=8), "bucket '20'.*among 8 hosts"),
        (lambda: bucketed().batch(0, host_id=7, host_count=8), "bucket '20'.*among 8 hosts"),
        (lambda: alone(bucketed(), batch_dims=[2, 4]), "In the bucket.*batch_dims"),
        (lambda: len(weighted({"a": 1})), "no length. Count steps"),
        (
            lambda: Loader(Buckets(TWO, {"a": 1}), global_batch_size=4, seed=0, num_epochs=1),
            "leave the weights out",
        ),
        (
            lambda: Loader(
                Buckets({**TWO, "c": ArraySource({"x": [1]})}), global_batch_size=4, seed=0
            ),
            "has the features",
        ),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(make, message):
    with pytest.raises(ArgumentError, match=message):
        make()


# group_by.


@settings(max_examples=examples(20))
@given(st.lists(st.sampled_from([0, 1, "a", b"a", None, (1, "b"), 0.5]), max_size=600))
def test_groups_hold_the_examples_of_their_key_in_order(keys):
    source = SequenceSource([{"id": n, "key": key} for n, key in enumerate(keys)])
    groups = source.group_by(numpy_fn(lambda example: example["key"]))
    assert {key: [x["id"] for x in group] for key, group in groups.items()} == {
        key: [n for n, other in enumerate(keys) if other == key] for key in keys
    }


def test_keys_are_sorted_python_values():
    source = ArraySource({"id": np.arange(700)[::-1]})
    assert list(source.group_by(lambda x: x["id"] % 3)) == [0, 1, 2]
    groups = source.group_by(lambda x: (tf.where(x["id"] < 9, "few", "many"), x["id"] > 99))
    assert list(groups) == [("few", False), ("many", False), ("many", True)]
    assert list(map(len, groups.values())) == [9, 91, 600]


@pytest.mark.parametrize("key", [float("nan"), {"a": 1}])
def test_what_is_no_key_is_refused(key):
    with pytest.raises(ExampleError, match="At index 2.*must return a string"):
        numbers(4).group_by(numpy_fn(lambda example: key if example["id"] == 2 else 0))
