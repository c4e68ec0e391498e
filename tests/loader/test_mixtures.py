"""A Loader on a Mixture: its batches, its states, and what it refuses."""

import ast
import json
import pickle
import resource
from itertools import islice

import cloudpickle
import jax
import numpy as np
import pytest
import s3_server
import writers
from helpers import Recorded, alone, assert_identical, examples, on_hosts
from hypothesis import given, settings
from hypothesis import strategies as st

import dethost
from dethost import ArraySource, Loader, LoaderOptions, Mixture, SequenceSource, numpy_fn
from dethost.errors import ArgumentError, ExampleError, FormatError
from dethost.testing import assert_resumable, assert_topology_independent, run_on_cluster

BASES = {"web": 1000, "code": 2000, "math": 3000, "art": 4000}
SIZES = {"web": 300, "code": 17, "math": 5, "art": 1}
WEIGHTS = {0: {"web": 7, "code": 3}, 4: {"web": 1, "code": 1, "math": 2}}


def sources(names=("web", "code", "math")):
    return {name: ArraySource({"id": BASES[name] + np.arange(SIZES[name])}) for name in names}


def mixed(weights=WEIGHTS, names=("web", "code", "math"), source_key=None, **options):
    mixture = Mixture(sources(names), weights, source_key=source_key)
    return Loader(mixture, **{"global_batch_size": 12, "seed": 3, **options})


def ids(iterator, steps):
    return [n for batch in islice(iterator, steps) for n in batch["id"].tolist()]


def state_of(loader, step):
    return json.loads(json.dumps(alone(loader, start_step=step).get_state()))


def resumed(loader, state):
    iterator = alone(loader)
    iterator.set_state(state)
    return iterator


@pytest.mark.parametrize("workers", [0, 2])
def test_hosts_end_to_end_are_the_plan(workers):
    noisy = numpy_fn(lambda example, rng: {**example, "noise": rng.random()})
    settings = {"global_batch_size": {0: 6, 3: 12, 9: 18}, "preprocess_fn": noisy}
    loader = mixed(**settings)
    batches = [loader.batch(step, host_id=0, host_count=1) for step in range(30)]
    for step, batch in enumerate(batches):
        bases = [BASES[name] for name in loader.plan.sources(step)]
        assert batch["id"].tolist() == (bases + loader.plan.indices(step)).tolist()
    assert len({x for batch in batches for x in batch["noise"]}) == 6 * 3 + 12 * 6 + 18 * 21
    other = mixed(**settings, options=LoaderOptions(num_workers=workers))
    other = pickle.loads(cloudpickle.dumps(other))
    assert_identical(on_hosts(other, 2, 30), batches)
    assert_identical(on_hosts(loader, 3, 30), batches)


def test_the_checkers_and_tf_data_take_a_mixture():
    def batches(host_id, host_count):
        return mixed().iterate(host_id=host_id, host_count=host_count)

    assert_topology_independent(batches, host_counts=[1, 2, 4], steps=6)
    assert_resumable(batches, steps=6)
    with pytest.raises(ArgumentError, match="endless"):
        assert_resumable(batches)
    dataset = mixed().as_dataset(start_step=3, host_id=0, host_count=1)
    assert ids(dataset.as_numpy_iterator(), 3) == ids(alone(mixed(), start_step=3), 3)


def test_a_host_reads_only_its_rows_and_no_source_without_weight():
    recorded = {name: Recorded(10**6) for name in "abc"}
    mixture = Mixture({k: SequenceSource(x) for k, x in recorded.items()}, {"a": 1, "b": 3})
    loader = Loader(mixture, global_batch_size=64, seed=0)
    for each in recorded.values():
        each.asked.clear()
    loader.batch(10**9, host_id=1, host_count=8)
    names, indices = loader.plan.sources(10**9)[8:16], loader.plan.indices(10**9)[8:16]
    for name, each in recorded.items():
        assert each.asked == indices[names == name].tolist()


def test_weights_follow_the_sizes_by_default():
    loader = Loader(
        Mixture({**sources(), "none": ArraySource(np.zeros(0))}), global_batch_size=322, seed=0
    )
    assert loader.plan.drawn(10) == {"web": 3000, "code": 170, "math": 50, "none": 0}


@pytest.mark.parametrize("kind", ["none", "numpy", "traced"])
def test_source_key_numbers_the_sources_as_given(kind, small):
    def shifted(example):
        return {**example, "id": example["id"] + 0, "twice": 2 * example["from"]}

    given = {
        "tfds": dethost.TfdsSource(small, "test").map(lambda e: {"id": e["id"]}),
        "unused": SequenceSource([None]),
        "list": SequenceSource([{"id": 5}]),
        "array": sources()["math"],
    }
    mixture = Mixture(given, {"tfds": 1, "list": 1, "array": 1}, source_key="from")
    function = {"none": None, "numpy": numpy_fn(shifted), "traced": shifted}[kind]
    loader = Loader(mixture, global_batch_size=9, seed=0, preprocess_fn=function)
    batch, places = loader.batch(2), [list(given).index(x) for x in loader.plan.sources(2)]
    assert (batch["from"].tolist(), batch["from"].dtype) == (places, np.int32)
    assert kind == "none" or batch["twice"].tolist() == [2 * place for place in places]
    assert loader.element_spec["from"].shape == (9,)
    with pytest.raises(ArgumentError, match="already have a feature 'id'.*another source_key"):
        mixed(source_key="id", preprocess_fn=function)


def test_source_key_beside_records_pairs_and_bare_values(small):
    pairs = {
        split: dethost.TfdsSource(small, split, as_supervised=True) for split in ("test", "train")
    }
    mixture = Mixture(pairs, {"test": 1, "train": 1}, source_key="from")
    for function in (None, lambda x, label, source: (x, label, source)):
        loader = Loader(mixture, global_batch_size=4, seed=0, preprocess_fn=function)
        assert loader.batch(0)[2].tolist() == [0, 1, 0, 1]
    bare = Mixture({"a": SequenceSource([7])}, source_key="from")
    assert list(Loader(bare, global_batch_size=1, seed=0).batch(0)) == ["example", "from"]


def test_sources_need_one_shape_only_after_preprocess_fn(tmp_path):
    writers.write("megatron", tmp_path, writers.corpus(9))
    given = {
        "short": SequenceSource([{"tokens": np.uint8([1, 2])}]),
        "files": dethost.TokenSource(tmp_path),
        "wide": SequenceSource([{"tokens": [2**40]}]),
    }
    mixture = Mixture(given, dict.fromkeys(given, 1))
    with pytest.raises(ArgumentError, match=r"int32\[2\] in the source 'files'.*\[1\] in 'wide'"):
        Loader(mixture, global_batch_size=3, seed=0)
    loader = Loader(mixture, global_batch_size=6, shuffle=False, padding=writers.PADDING)
    # A host that holds only narrow rows has the dtype of all others.
    (batch,) = on_hosts(loader, 1, 1)
    assert {loader.batch(0, host_id=n, host_count=6)["tokens"].dtype for n in range(6)} == {
        np.dtype("int64")
    }
    assert sorted(batch["tokens"][:, 0].tolist()) == [1, 1, 1000, 1001, 2**40, 2**40]
    first = numpy_fn(lambda example: example["tokens"][0])
    assert Loader(mixture, global_batch_size=3, seed=0, preprocess_fn=first).batch(0).shape == (3,)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"ids": np.arange(3)}, r"'a' has the features \['id'\], but 'b' has \['ids'\]"),
        ({"id": np.zeros((3, 2), int)}, r"int64\[\] in the source 'a', but int64\[2\] in 'b'"),
        ({"id": np.zeros(3)}, r"int64\[\] in the source 'a', but float64\[\] in 'b'"),
        ({"id": np.zeros(3, np.uint64)}, r"uint64\[\] in 'b'"),
        ({"id": np.array(["x"])}, r"text\[\] in 'b'"),
    ],
)
def test_sources_that_differ_are_refused_by_name_also_for_a_later_stage(other, message):
    given = {"a": ArraySource({"id": np.arange(3)}), "b": ArraySource(other)}
    with pytest.raises(ArgumentError, match=message):
        Loader(Mixture(given, {0: {"a": 1}, 10**6: {"b": 1}}), global_batch_size=2, seed=0)


def test_features_in_another_order_keep_their_names():
    given = {
        "a": ArraySource({"x": np.array([1]), "y": np.array([2])}),
        "b": ArraySource({"y": np.array([4]), "x": np.array([3])}),
    }
    batch = Loader(Mixture(given), global_batch_size=2, seed=0).batch(0)
    assert (batch["x"].tolist(), batch["y"].tolist()) == ([1, 3], [2, 4])


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"web": -1, "code": 2}, "weight of 'web' is -1"),
        ({"web": float("nan")}, "weight of 'web' is nan"),
        ({0: {"web": 1}, 5: {"code": float("inf")}}, "weight of 'code' at step 5 is inf"),
        ({"web": 0, "code": 0.0}, "{'web': 0, 'code': 0.0}, so nothing can be drawn"),
        ({}, "nothing can be drawn"),
        ({"wbe": 1}, "'wbe', which is not among the sources.*such as 'web'"),
        ({"web": 1, "none": 1}, "'none' has weight, but is empty"),
        ({"web": "1e-3"}, "must be a number, not the str"),
        ({"web": True}, "must be a number, not the bool"),
        ([7, 3], "must be a dict"),
        ({"web": 1, 5: {"web": 1}}, "must be a dict"),
        ({5: {"web": 1}}, "must begin at step 0"),
        ({0: {"web": 1}, "0": {"code": 1}}, "step 0 twice"),
        ({0: {"web": 1}, 1e5: {"code": 1}}, "must be an integer"),
    ],
)
def test_bad_weights_are_refused_by_name(weights, message):
    with pytest.raises(dethost.Error, match=message):
        Mixture({**sources(), "none": SequenceSource([])}, weights)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mixed(num_epochs=1), "num_epochs=1 does not apply.*concatenate"),
        (lambda: mixed(last_batch="pad"), "last_batch='pad' does not apply"),
        (lambda: mixed(seed=None), "needs a seed"),
        (lambda: len(mixed()), "has no length. Count steps"),
        (lambda: Mixture(list(sources().values())), "needs sources by name"),
        (lambda: Mixture({1: SequenceSource([1])}), "name must be a string"),
        (lambda: Mixture({"a": [1]}), "'a' must be a source"),
        (lambda: Mixture({"a": Mixture(sources())}), "do not nest"),
        (lambda: Mixture({"a": SequenceSource([])}), "All sources are empty"),
    ],
)
def test_what_a_mixture_cannot_do_is_refused_with_the_way_out(make, message):
    with pytest.raises(dethost.Error, match=message):
        make()


def test_an_error_names_the_step_the_source_and_the_index():
    failing = numpy_fn(lambda example: {"id": 1 // int(example["id"] - 3002)})
    loader = mixed(preprocess_fn=failing)
    step, _ = loader.plan.locate(2, source="math")
    iterator = alone(loader)
    with pytest.raises(ExampleError, match=f"At step {step}, source 'math', index 2: .*ZeroDiv"):
        list(islice(iterator, 50))
    assert iterator.step == step


STAGE = st.dictionaries(st.sampled_from(list(BASES)), st.integers(1, 9), min_size=1)


@settings(max_examples=examples(40))
@given(
    st.lists(st.tuples(STAGE, st.integers(0, 6), st.sampled_from([4, 6])), min_size=2, max_size=4)
)
def test_a_run_that_follows_the_printed_schedules_repeats_and_skips_nothing(legs):
    seen, state, names = [], None, []
    for weights, steps, batch_size in legs:
        names += [name for name in weights if name not in names]
        given = {"weights": weights, "global_batch_size": batch_size}
        while True:
            iterator = alone(mixed(names=names, source_key="from", **given))
            try:
                state and iterator.set_state(state)
                break
            except ArgumentError as error:
                name, _, value = str(error).rpartition("use ")[2].rstrip(".").partition("=")
                assert given[name] != ast.literal_eval(value)
                given[name] = ast.literal_eval(value)
        seen += ids(iterator, steps)
        state = json.loads(json.dumps(iterator.get_state()))
    assert seen == ids(alone(mixed(names=names, **given)), state["step"])
    for name in names:
        own = [n for n in seen if n // 1000 * 1000 == BASES[name]]
        assert own == ids(alone(mixed({name: 1}, [name], global_batch_size=144)), 1)[: len(own)]


def test_a_change_to_the_past_is_refused_with_the_schedule_that_goes_on():
    state = state_of(mixed({"web": 0.7, "code": 0.3}), 100)
    wanted = r"weights={0: {'code': 3, 'web': 7}, 100: {'web': 1}, 200: {'math': 1}}\.$"
    with pytest.raises(ArgumentError, match=f"saved at step 100.*use {wanted}"):
        resumed(mixed({0: {"web": 1}, 200: {"math": 1}}), state)
    with pytest.raises(ArgumentError, match=r"keep \['code'\] among the sources"):
        resumed(mixed({"web": 1}, ["web"]), state)
    with pytest.raises(ArgumentError, match="other weights before"):
        resumed(mixed({0: {"web": 7, "code": 3}, 99: {"web": 1}}), state)
    assert resumed(mixed({"code": 30, "web": 70}, ["code", "art", "web"]), state).step == 100


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: mixed(seed=4), "seed=3, but this loader has seed=4"),
        (lambda: mixed(shuffle=False), "shuffle=True"),
        (lambda: mixed(global_batch_size=6), "use global_batch_size={0: 12, 9: 6}"),
        (lambda: mixed(names=["code", "web", "math"], source_key="s"), "gave 0 for 'web'.*last"),
        (lambda: Loader(sources()["web"], global_batch_size=12, seed=3), "state is of a Mixture"),
        (
            lambda: Loader(
                Mixture({**sources(), "math": sources(["art"])["art"]}, WEIGHTS),
                global_batch_size=12,
                seed=3,
            ),
            "sources/math/size=5, but this loader has sources/math/size=1",
        ),
    ],
)
def test_a_state_of_another_order_is_refused(other, message):
    with pytest.raises(ArgumentError, match=message):
        resumed(other(), state_of(mixed(source_key="s"), 9))


def test_other_states_are_refused_and_other_content_warns(warnings_logged):
    state = state_of(mixed(), 9)
    with pytest.raises(ArgumentError, match="state is of a single source"):
        resumed(mixed(), state_of(Loader(sources()["web"], global_batch_size=12, seed=3), 9))
    with pytest.raises(FormatError, match="mixture's order has the format version 2"):
        resumed(mixed(), {**state, "mixture": 2})
    for field in ("weights", "sources", "source_order"):
        for value in (5, {"0": {"web": "x"}}):
            with pytest.raises(FormatError, match="damaged"):
                resumed(mixed(), {**state, field: value})
    swapped = Mixture({**sources(), "math": ArraySource({"id": np.arange(5)})}, WEIGHTS)
    resumed(Loader(swapped, global_batch_size=12, seed=3), state)
    assert "sampled rows of 'math'" in warnings_logged()[0]


def test_weights_change_through_orbax(tmp_path):
    import orbax.checkpoint as ocp

    from dethost.checkpoint import IteratorRestore, IteratorSave

    before = ids(first := alone(mixed(WEIGHTS[0], ["web", "code"])), 4)
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(4, args=ocp.args.Composite(data=IteratorSave(first)))
        manager.wait_until_finished()
        with pytest.raises(ArgumentError, match="use weights={0: .*, 4: "):
            manager.restore(
                4, args=ocp.args.Composite(data=IteratorRestore(alone(mixed(WEIGHTS[4]))))
            )
        manager.restore(4, args=ocp.args.Composite(data=IteratorRestore(second := alone(mixed()))))
    assert before + ids(second, 5) == ids(alone(mixed()), 9)


def test_a_thousand_packed_files_under_a_low_limit_and_their_state(tmp_path):
    for number in range(1000):
        writers.bare(tmp_path / f"{number}.bin", [[number + 10] * 5])
    files = {
        str(n): dethost.TokenSource(tmp_path / f"{n}.bin", dtype="uint16") for n in range(1000)
    }
    mixture = Mixture({name: source.pack(8, overflow="split") for name, source in files.items()})
    loader, limits = (
        Loader(mixture, global_batch_size=500, seed=0),
        resource.getrlimit(resource.RLIMIT_NOFILE),
    )
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1100, limits[0]), limits[1]))
    try:
        firsts = [n for batch in islice(alone(loader), 2) for n in batch["tokens"][:, 0]]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert firsts == [int(name) + 10 for step in (0, 1) for name in loader.plan.sources(step)]
    assert len(json.dumps(state_of(loader, 10**9))) < 1000 * 400


def test_packed_rows_in_a_bucket(tmp_path, warnings_logged):
    writers.write("megatron", tmp_path / "code", writers.corpus())
    writers.write("prepared", tmp_path / "web", writers.corpus(90))

    def loader_of(place, step=lambda rows, name: rows):
        given = {
            "code": dethost.TokenSource(f"{place}/code"),
            "web": dethost.FileSource(f"{place}/web"),
        }
        rows = {name: step(source.pack(40), name) for name, source in given.items()}
        return Loader(Mixture(rows), global_batch_size=8, seed=0)

    expected = on_hosts(loader_of(tmp_path), 1, 3)
    with s3_server.serve() as server:
        url = server.upload_tree(tmp_path, "mixed")
        assert_identical(on_hosts(loader_of(url), 2, 3), expected)
        (advice,) = warnings_logged()
        assert "pack=Packing(...)" in advice
        loader_of(tmp_path, lambda rows, name: rows.prepare(f"s3://mixed/same/{name}"))
        same = Mixture({x: dethost.FileSource(f"s3://mixed/same/{x}") for x in ("web", "code")})
        assert_identical(on_hosts(Loader(same, global_batch_size=8, seed=0), 2, 3), expected)
        assert "shuffle=BlockShuffle() is the faster" in warnings_logged()[1]
        given = {
            "code": dethost.TokenSource(tmp_path / "code"),
            "web": dethost.FileSource(tmp_path / "web"),
        }
        stored = Mixture(
            {x: given[x].prepare(f"s3://mixed/rows/{x}", pack=dethost.Packing(40)) for x in given}
        )
        loader = Loader(stored, global_batch_size=8, seed=0, shuffle=dethost.BlockShuffle())
        assert_identical(on_hosts(loader, 2, 3), list(map(loader.batch, range(3))))
        assert len(warnings_logged()) == 3


def test_filler_has_no_source():
    class Damaged(dethost.Source):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            if index:
                raise dethost.DataError("it is cut")
            return {"id": 7}

    mixture = Mixture({"a": Damaged(), "b": SequenceSource([{"id": 8}] * 2)}, source_key="from")
    options = LoaderOptions(max_bad_records=1)
    batch = Loader(mixture, global_batch_size=4, shuffle=False, options=options).batch(0)
    assert (batch["from"].tolist(), batch["mask"].tolist()) == ([0, 1, -1, 1], [1, 1, 0, 1])


def on_a_mesh():
    mesh = jax.sharding.Mesh(np.array(jax.devices())[[0, 2, 1, 3]], ["data"])
    sharding, everywhere = (jax.NamedSharding(mesh, spec) for spec in (jax.P("data"), jax.P()))
    gathered = jax.jit(lambda rows: rows, out_shardings=everywhere)
    host, refusals = jax.process_index(), []
    # Neither the spelling of the weights nor the order of the names is a disagreement.
    weights = {**WEIGHTS, 0: {"code": 0.3, "web": 0.7}} if host else WEIGHTS
    names = ["web", "code", "math"][:: 1 - 2 * host]
    batches = mixed(weights, names, global_batch_size={0: 4, 2: 12}).iterate(sharding=sharding)
    seen = [n for x in islice(batches, 6) for n in np.asarray(gathered(x["id"])).tolist()]
    later = {**WEIGHTS, 10**6: {"web": 1, "code": 1 + host}}
    sizes = {**sources(), "web": ArraySource({"id": np.arange(9 + host)}, name="w" * 200)}
    other = Loader(Mixture(sizes, WEIGHTS), global_batch_size=12, seed=3)
    for loader in (mixed(later), mixed(names=names, source_key="from"), other):
        with pytest.raises(dethost.Error, match="The hosts disagree") as raised:
            loader.iterate(sharding=sharding)
        refusals.append(str(raised.value).partition("batch: ")[2].split()[:2])
    return seen, refusals


def test_real_hosts_on_a_mesh_and_their_agreement():
    expected = ids(alone(mixed(global_batch_size={0: 4, 2: 12})), 6)
    refusals = [["weights", "is"], ["source_order", "is"], ["sources", "differs"]]
    results = run_on_cluster(on_a_mesh, host_count=2, devices_per_host=2)
    assert results == [(expected, refusals)] * 2


@pytest.mark.parametrize("join", [Mixture, lambda given: dethost.concatenate(given.values())])
def test_sources_that_pad_with_different_values(join, warnings_logged):
    documents = SequenceSource([{"labels": [1, 2]}])
    join({name: documents.pack(3, values=-100) for name in "ab"})
    assert not warnings_logged()
    join({"a": documents.pack(3, values=-100), "b": documents.pack(3)})
    assert "different values, {'labels': [-100, 0]}" in warnings_logged()[0]
