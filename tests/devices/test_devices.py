"""Global arrays and checkpoints, in one process with four devices."""

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorflow as tf
from helpers import alone, in_order, numbers, run_python
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import dethost
from dethost import ArraySource, Loader
from dethost.checkpoint import IteratorRestore, IteratorSave


def sharding(*spec):
    return NamedSharding(Mesh(np.reshape(jax.devices(), (2, 2)), ["data", "model"]), P(*spec))


def named(count=6):
    names = np.array([f"n{n}" for n in range(count)])
    return ArraySource({"name": names, "tokens": np.arange(count * 4).reshape(count, 4)})


def test_a_step_compiles_once_with_the_last_batch():
    traces = []

    @jax.jit
    def step(batch):
        traces.append(batch)
        return (batch["tokens"].sum(1) * batch["mask"]).sum()

    batches = list(in_order(named(), 4).iterate(sharding=sharding("data", "model")))
    assert (sum(map(step, batches)), len(traces)) == (sum(range(24)), 1)
    assert (batches[1]["tokens"].sharding.spec, batches[1]["mask"].sharding.spec) == (
        P("data", "model"),
        P("data"),
    )


def test_strings_are_left_out_logged_once_and_given_on_request(warnings_logged):
    loader = in_order(named(), 4)
    for _ in range(2):
        assert [set(batch) for batch in loader.iterate(sharding=sharding("data"))] == [
            {"tokens", "mask"}
        ] * 2
    (message,) = warnings_logged()
    assert "'name'" in message and "with_host_data=True" in message
    for where in ({"sharding": sharding("data")}, {}):
        _, (batch, data) = loader.iterate(with_host_data=True, **where)
        assert "name" not in batch
        assert (data["name"].tolist(), data["rows"].tolist()) == (
            ["n4", "n5", "", ""],
            [0, 1, 2, 3],
        )


def test_a_tree_prefix_of_shardings():
    source = ArraySource(({"a": np.ones((4, 2)), "b": np.ones(4)}, np.ones(4)))
    prefix = (sharding("data", "model"), sharding(), sharding("model"))
    ((inputs, targets, mask),) = in_order(source, 4).iterate(sharding=prefix)
    specs = [leaf.sharding.spec for leaf in (inputs["a"], inputs["b"], targets, mask)]
    assert specs == [P("data", "model"), P("data"), P(), P("model")]
    with pytest.raises(dethost.Error, match="no NamedSharding for '2'"):
        next(in_order(source, 4).iterate(sharding=prefix[:2]))


def test_an_int64_that_would_wrap_is_named():
    batches = in_order(ArraySource({"id": np.array([1, -(2**31), 2**32 + 5, 3])}), 2).iterate(
        sharding=sharding("data")
    )
    assert next(batches)["id"].tolist() == [1, -(2**31)]
    with pytest.raises(dethost.Error, match=f"'id' holds {2**32 + 5}"):
        next(batches)


@pytest.mark.parametrize(
    ("batch_size", "options", "message"),
    [
        (6, {"sharding": sharding(("data", "model"))}, "among 4 devices. Use 4 or 8"),
        (4, {"sharding": sharding("data"), "batch_dims": [2, 2]}, "Leave out"),
        (4, {"sharding": sharding("data"), "host_id": 0}, "Leave out"),
        (4, {"sharding": P("data")}, "NamedSharding"),
    ],
)
def test_what_cannot_work_is_refused_before_iterating(batch_size, options, message):
    with pytest.raises(dethost.Error, match=message):
        in_order(numbers(8), batch_size).iterate(**options)


def test_a_leaf_that_cannot_be_sharded_is_named():
    with pytest.raises(dethost.Error, match="Axis 1 of the leaf 'example' has the length 3"):
        next(in_order(ArraySource(np.ones((4, 3))), 4).iterate(sharding=sharding("data", "model")))
    flipped = in_order(
        named(), 2, batch_fn=dethost.numpy_fn(lambda batch: {"t": batch["tokens"].T})
    )
    with pytest.raises(dethost.Error, match="'t'.*rows on axis 0"):
        next(flipped.iterate(sharding=sharding("data")))


def test_a_transfer_guard_lets_batches_through():
    code = """
        import jax, numpy as np, dethost
        key, numbers = jax.random.key(0), jax.numpy.arange(4)
        jax.config.update("jax_transfer_guard", "disallow")
        rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ["data"]), jax.P("data"))
        loader = dethost.Loader(dethost.ArraySource(numbers), global_batch_size=4, seed=key)
        for array in (next(loader.iterate(sharding=rows)), dethost.to_global(np.arange(4), rows)):
            assert sorted(jax.device_get(array)) == [0, 1, 2, 3]
        import tensorflow as tf
        dethost.create_dataset(tf.data.Dataset.range(4), split=None, rng=0)
    """
    run_python(code)


def test_reduced_axes_work_and_unreduced_ones_are_refused():
    mesh = jax.make_mesh((2, 2), ("d", "m"), (jax.sharding.AxisType.Explicit,) * 2)
    reduced = NamedSharding(mesh, P("d", None, reduced={"m"}))
    loader = in_order(named(), 4)
    batch = next(loader.iterate(sharding=reduced))
    assert batch["tokens"].tolist() == loader.batch(0)["tokens"].tolist()
    assert (batch["tokens"].sharding, batch["mask"].sharding.spec.reduced) == (reduced, {"m"})
    assert dethost.to_global(np.arange(4), reduced).tolist() == [0, 1, 2, 3]
    with pytest.raises(dethost.Error, match="unreduced axes"):
        loader.iterate(sharding=NamedSharding(mesh, P("d", unreduced={"m"})))


def test_to_global_takes_tensors_and_leaves_out_strings():
    batch = dethost.to_global({"x": tf.range(4), "s": tf.constant(["a"] * 4)}, sharding("data"))
    assert (list(batch), batch["x"].tolist(), batch["x"].sharding) == (
        ["x"],
        [0, 1, 2, 3],
        sharding("data"),
    )
    with pytest.raises(dethost.Error, match="one common first axis"):
        dethost.to_global({"x": np.ones(4), "y": np.ones(2)}, sharding("data"))


def test_an_asynchronous_save_holds_the_step_of_its_call(tmp_path):
    saved, restored = (alone(Loader(numbers(50), global_batch_size=4, seed=0)) for _ in range(2))
    with ocp.CheckpointManager(tmp_path) as manager:
        next(saved)
        manager.save(1, args=ocp.args.Composite(data=IteratorSave(saved)))
        second = next(saved)
    with ocp.CheckpointManager(tmp_path) as manager:
        result = manager.restore(1, args=ocp.args.Composite(data=IteratorRestore(restored)))
        assert result["data"] is restored
        assert next(restored)["id"].tolist() == second["id"].tolist()
        other = alone(Loader(numbers(50), global_batch_size=4, seed=1))
        with pytest.raises(dethost.Error, match="seed=0"):
            manager.restore(1, args=ocp.args.Composite(data=IteratorRestore(other)))
