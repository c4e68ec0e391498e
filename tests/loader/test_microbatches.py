"""`microbatches`, in one process and on real ones."""

from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import alone, assert_identical, examples, in_order, numbers
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import dethost
from dethost import BlockShuffle, Loader, LoaderOptions, Mixture, numpy_fn
from dethost.errors import ArgumentError
from dethost.testing import run_on_cluster


class Counted(dethost.Source):
    example_bytes = 8

    def __init__(self, size):
        self.size, self.asked = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.asked.append(index)
        return {"x": np.float32([index, 1, index % 3, 2]) / 16, "name": str(index)}


def reshaped(batch, count):
    return {name: x.reshape(count, -1, *x.shape[1:]) for name, x in batch.items()}


@settings(max_examples=examples(60))
@given(
    st.integers(1, 100),
    st.sampled_from([1, 2, 3]),
    st.sampled_from([1, 2, 4]),
    st.sampled_from([True, *(BlockShuffle(3, 2, lanes) for lanes in (1, 2, 3, 4, 8, 24))]),
    st.sampled_from(["carry", "drop", "pad"]),
)
def test_hosts_join_on_axis_one_and_read_only_their_own(size, count, hosts, shuffle, last_batch):
    source = Counted(size)
    options = {"seed": 0, "shuffle": shuffle, "last_batch": last_batch, "index_key": "index"}
    loader = Loader(source, global_batch_size=24, num_epochs=2, **options)
    expected, played = [reshaped(batch, count) for batch in alone(loader)], []
    for host in range(hosts):
        source.asked.clear()
        played.append(list(loader.iterate(host_id=host, host_count=hosts, microbatches=count)))
        held = [n for batch in played[-1] for n in batch["index"].ravel().tolist() if n >= 0]
        assert sorted(source.asked) == sorted(held)
    joined = [
        {name: np.concatenate([own[name] for own in step], axis=1) for name in step[0]}
        for step in zip(*played, strict=True)
    ]
    assert_identical(joined, expected)


def test_with_a_mixture_a_schedule_workers_and_a_batch_fn():
    @numpy_fn
    def doubled(batch):
        assert batch["id"].ndim == 1
        return {**batch, "id": 2 * batch["id"]}

    options = {"global_batch_size": {0: 4, 3: 12}, "seed": 0, "batch_fn": doubled}
    mixture = Mixture({"a": numbers(5), "b": numbers(90)})
    loader = Loader(mixture, exclude={"a": [1]}, options=LoaderOptions(num_workers=1), **options)
    batches = list(islice(alone(loader, microbatches=2), 8))
    assert_identical(batches, [reshaped(loader.batch(step), 2) for step in range(8)])


def test_batch_dims_and_host_data_describe_one_microbatch():
    batches = in_order(Counted(16), 16).iterate(
        host_id=1, host_count=2, batch_dims=[2, 2], microbatches=2, with_host_data=True
    )
    batch, host_data = next(batches)
    assert batch["x"].shape == (2, 2, 2, 4)
    assert host_data["rows"].tolist() == [[[4, 5], [6, 7]], [[12, 13], [14, 15]]]
    assert host_data["name"].astype(int).tolist() == host_data["rows"].tolist()


def test_shared_lanes_get_advice_that_works(warnings_logged):
    for lanes in (8, 2):
        assert not warnings_logged()
        loader = Loader(
            numbers(99), global_batch_size=16, seed=0, shuffle=BlockShuffle(lanes=lanes)
        )
        loader.iterate(host_id=0, host_count=2, microbatches=4)
    assert "such as 8" in warnings_logged()[0]


def rows_sharding():
    return NamedSharding(Mesh(jax.devices(), ["data"]), P("data"))


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        (8, {"microbatches": 3}, "=8 cannot be divided into microbatches=3. Use .*=1, 2, 4 or 8"),
        ({0: 8, 1000: 10}, {"microbatches": 4}, "=10 cannot.*every batch size a multiple of 4"),
        (8, {"microbatches": 4, "host_count": 4}, "on 4 hosts. Use microbatches=1 or 2"),
        (8, {"microbatches": 2, "host_count": 3}, "=8 cannot be divided among 3 hosts"),
        (8, {"microbatches": 2, "batch_dims": [8]}, "gets 4 of .* in each microbatch"),
        (8, {"microbatches": 0}, "at least 1"),
        (
            8,
            {"microbatches": 4, "sharding": rows_sharding},
            "on 4 devices. Use microbatches=1 or 2",
        ),
    ],
)
def test_what_does_not_divide_is_refused_at_the_start(sizes, options, message):
    where = {"sharding": rows_sharding()} if "sharding" in options else {"host_id": 0}
    options = (
        {**options, **where} if "sharding" in options else {"host_count": 1, **where, **options}
    )
    with pytest.raises(ArgumentError, match=message):
        Loader(numbers(9), global_batch_size=sizes, seed=0).iterate(**options)


def test_a_leaf_without_rows_is_refused():
    loader = in_order(numbers(8), batch_fn=numpy_fn(lambda batch: {"all": batch["id"].sum()}))
    with pytest.raises(ArgumentError, match="'all' has the shape.*rows on axis 0"):
        next(alone(loader, microbatches=2))


# The order of the four devices in a 2 x 2 mesh, and a microbatch's spec.
MESHES = {
    "rows by host": ([0, 1, 2, 3], P("data")),
    "model axis across hosts": ([0, 2, 1, 3], P("data")),
    "tuple axes": ([0, 1, 2, 3], P(("model", "data"))),
    "permuted": ([3, 0, 1, 2], P(("data", "model"))),
    "sequence axis": ([0, 1, 2, 3], P("data", "model")),
    "replicated": ([0, 1, 2, 3], P()),
}


def summed_loss(weights, batch):
    return jnp.where(batch["mask"], (batch["x"] @ weights - 1) ** 2, 0).sum()


def accumulated(weights, batch):
    def add(total, microbatch):
        return total + jax.grad(summed_loss)(weights, microbatch), None

    return jax.lax.scan(add, jnp.zeros_like(weights), batch)[0] / batch["mask"].sum()


def on_meshes():
    weights, read = np.float32([0.5, -1, 2, 0.25]), {}
    for name, (order, spec) in MESHES.items():
        mesh = Mesh(np.array(jax.devices())[order].reshape(2, 2), ["data", "model"])
        source = Counted(21)
        loader = Loader(source, global_batch_size=24, seed=0, num_epochs=1, index_key="index")
        whole = loader.batch(0, host_id=0, host_count=1)
        source.asked.clear()
        options = {"sharding": NamedSharding(mesh, spec), "with_host_data": True}
        ((batch, host_data),) = loader.iterate(microbatches=3, **options)
        assert batch["x"].sharding.spec == P(None, *spec) and batch["x"].shape == (3, 8, 4)
        for key, array in batch.items():
            for shard in array.addressable_shards:
                assert np.array_equal(shard.data, reshaped(whole, 3)[key][shard.index]), name
        held = {n for x in batch["index"].addressable_shards for n in np.ravel(x.data).tolist()}
        assert sorted(source.asked) == sorted(held - {-1}), name
        assert host_data["name"].tolist() == whole.pop("name")[host_data["rows"]].tolist()
        expected = jax.grad(summed_loss)(weights, whole) / 21
        everywhere = jax.jit(accumulated, out_shardings=NamedSharding(mesh, P()))
        found = everywhere(weights, batch).addressable_data(0)
        np.testing.assert_allclose(found, expected, rtol=1e-5)
        read[name] = len(source.asked)
    return read, disagreements(NamedSharding(mesh, P("data")))


def disagreements(sharding):
    found, host = [], jax.process_index()
    for options, count in [
        ({"exclude": [host]}, 1),
        ({"index_key": "ij"[host]}, 1),
        ({}, 1 + host),
    ]:
        loader = Loader(dethost.ArraySource(np.arange(9)), global_batch_size=8, seed=0, **options)
        with pytest.raises(dethost.Error, match="The hosts disagree") as raised:
            loader.iterate(sharding=sharding, microbatches=count)
        found.append(
            [x for x in ("exclude", "index_key", "microbatches") if x in str(raised.value)]
        )
    return found


def test_on_real_hosts_each_device_holds_its_rows_and_the_gradient_is_the_whole_batchs():
    (first, refused), (second, _) = run_on_cluster(on_meshes, host_count=2, devices_per_host=2)
    twice = {"model axis across hosts", "replicated"}
    assert {x: first[x] + second[x] for x in MESHES} == {x: 21 * (1 + (x in twice)) for x in MESHES}
    assert refused == [["exclude"], ["index_key"], ["microbatches"]]


@pytest.mark.parametrize(("lanes", "count"), [(None, 1), (256, 0)])
def test_a_pod_that_shares_lanes_of_remote_data_gets_advice(warnings_logged, lanes, count):
    (source := numbers(99)).is_remote = True
    loader = dethost.Loader(
        source, global_batch_size=2048, seed=0, shuffle=BlockShuffle(lanes=lanes)
    )
    loader.iterate(host_id=3, host_count=256)
    assert ["such as 256" in each for each in warnings_logged()] == [True] * count
