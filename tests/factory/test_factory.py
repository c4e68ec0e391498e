"""`create_dataset`: counts, builders, seeds and refusals."""

import math
from unittest import mock

import jax
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from helpers import SMALL, as_numpy, assert_identical, examples, one_epoch, real, run_python, share
from hypothesis import given, settings
from hypothesis import strategies as st

import dethost
from dethost.factory.batcher import Keys
from dethost.testing import strategies


def hosts(builder, spec, host_count, policy, **options):
    return [
        one_epoch(builder, share(builder, spec, host, host_count, policy), **options)
        for host in range(host_count)
    ]


def ids(count):
    return tf.data.Dataset.range(count).map(lambda i: {"id": i})


def plan(size, host_id, host_count, policy="pad"):
    return dethost.get_read_instruction_for_host(
        "test", size, host_id=host_id, host_count=host_count, remainder_options=policy
    )


@settings(max_examples=examples(12))
@given(
    size=strategies.split_sizes(around=4, max_size=17),
    host_count=st.integers(1, 5),
    policy=st.sampled_from(["pad", "drop", "balance", "first"]),
    batch_dims=strategies.batch_dims(max_dim=3),
    epochs=st.integers(1, 2),
)
def test_padded_hosts_yield_the_same_smallest_count(
    small, size, host_count, policy, batch_dims, epochs
):
    datasets = hosts(
        small,
        f"test[:{size}]",
        host_count,
        policy,
        batch_dims=batch_dims,
        num_epochs=epochs,
        pad_up_to_batches=None if policy == "pad" else "auto",
    )
    read = list(map(as_numpy, datasets))
    kept = size - size % host_count if policy == "drop" else size
    assert sorted(i for batches in read for i in real(batches)) == sorted([*range(kept)] * epochs)
    count = math.ceil(max(len(real(batches)) for batches in read) / math.prod(batch_dims))
    for dataset, batches in zip(datasets, read, strict=True):
        assert len(batches) == len(dataset) == count
        assert dataset.element_spec == datasets[0].element_spec
        mask = [flag for batch in batches for flag in batch["mask"].reshape(-1)]
        assert mask == sorted(mask, reverse=True)


def test_a_host_without_examples_yields_masked_batches(small):
    first, *_, last = map(as_numpy, hosts(small, "validation", 4, "pad", batch_dims=[2]))
    assert_identical(last, [{name: np.zeros_like(value) for name, value in first[0].items()}])


def test_empty_shares_are_empty_and_cannot_be_endless(small):
    assert [as_numpy(ds) for ds in hosts(small, "validation", 4, "drop")] == [[]] * 4
    for policy, empty in [("drop", "hosts 0-3"), ("balance", "host 3")]:
        for host in range(4):
            with pytest.raises(dethost.Error, match=f"share of {empty} is empty"):
                one_epoch(small, share(small, "validation", host, 4, policy), num_epochs=None)


@pytest.mark.parametrize("spec", ["train[:0]", "train[:0%]", "validation[:10%]"])
def test_an_empty_spec_is_empty(small, spec):
    for dataset in [one_epoch(small, spec), *hosts(small, spec, 2, "balance")]:
        assert (len(dataset), as_numpy(dataset)) == (0, [])


def test_pad_cuts_the_whole_sum(small):
    read = [real(as_numpy(ds), "uid") for ds in hosts(small, "all", 2, "pad", batch_dims=[64])]
    assert list(map(len, read)) == [512, 511]
    assert len({*read[0], *read[1]}) == sum(SMALL.values())


def test_fifty_thousand_examples_on_four_hosts():
    read = [as_numpy(one_epoch(ids(50_000), plan(50_000, h, 4), batch_dims=[32])) for h in range(4)]
    assert list(map(len, read)) == [391] * 4
    assert [i for batches in read for i in real(batches)] == list(range(50_000))


def test_the_count_holds_after_a_filter(small):
    datasets = hosts(small, "train", 2, "pad", batch_dims=[8], filter_fn=lambda e: e["id"] < 600)
    read = list(map(as_numpy, datasets))
    assert list(map(len, datasets)) == list(map(len, read)) == [63, 63]
    assert sorted(real(read[0]) + real(read[1])) == list(range(600))


def test_cardinality_is_an_upper_bound(small):
    options = {"batch_dims": [6], "pad_up_to_batches": "auto", "filter_fn": lambda e: e["id"] < 9}
    batches = as_numpy(one_epoch(small, "test", cardinality=17, **options))
    assert (len(batches), sorted(real(batches))) == (3, list(range(9)))
    assert len(one_epoch(small, share(small, "test", 0, 1, "pad"), cardinality=9, **options)) == 2
    assert len(one_epoch(small, share(small, "train", 0, 2, "pad"), cardinality=9, **options)) == 84
    with pytest.raises(ValueError, match=r"^Cannot determine dataset cardinality\."):
        one_epoch(small, "test", **options)


@pytest.mark.parametrize("cardinality", [0, 6])
def test_too_many_examples_fail_even_a_loop_that_counts_its_steps(small, cardinality):
    options = {"batch_dims": [6], "pad_up_to_batches": "auto", "filter_fn": lambda e: e["id"] < 9}
    dataset = one_epoch(small, "test", cardinality=cardinality, **options)
    with pytest.raises(tf.errors.OpError, match="more examples than"):
        next(iter(dataset))


def test_too_few_batches_are_refused_on_every_host(small):
    for host in range(2):
        split = share(small, "test", host, 2, "balance")
        with pytest.raises(dethost.Error, match="fits is pad_up_to_batches=3"):
            one_epoch(small, split, batch_dims=[4], pad_up_to_batches=2)
        assert len(as_numpy(one_epoch(small, split, batch_dims=[4], pad_up_to_batches=3))) == 3


def test_unequal_counts_ahead_are_announced_on_every_host(small, warnings_logged):
    hosts(small, "validation", 2, "balance", batch_dims=[1], pad_up_to_batches="auto")
    hosts(small, "validation", 2, "balance", batch_dims=[1], num_epochs=None)
    hosts(small, "test", 2, "balance", batch_dims=[4])
    assert not warnings_logged()
    hosts(small, "validation", 2, "balance", batch_dims=[1])
    first, second = warnings_logged()
    assert first == second
    assert "(2 on host 0, 1 on host 1)" in first
    assert "remainder_options='pad'" in first


@pytest.mark.parametrize(("size", "shape"), [(11, (1, 3)), (12, (1, 4)), (17, (1, 1))])
def test_a_last_batch_that_stacks_is_kept(small, size, shape):
    dataset = one_epoch(small, f"test[:{size}]", batch_dims=[2, 4], drop_remainder=False)
    batches = as_numpy(dataset)
    assert (len(dataset), batches[-1]["id"].shape) == (len(batches), shape)
    assert sorted(real(batches)) == list(range(size))


def test_a_last_batch_that_does_not_stack_is_refused(small):
    options = {"batch_dims": [2, 4], "drop_remainder": False}
    for split in ("test[:13]", share(small, "train[:25]", 1, 2, "balance")):
        with pytest.raises(dethost.Error, match=r"batch of 5.*remainder_options='pad'"):
            one_epoch(small, split, **options)
    with pytest.raises(tf.errors.OpError, match="cannot be stacked"):
        as_numpy(one_epoch(small, "test", filter_fn=lambda e: e["id"] < 13, **options))


def test_an_endless_padded_dataset_has_a_mask_and_no_filler(small):
    split = share(small, "validation", 1, 2, "balance")
    dataset = one_epoch(small, split, batch_dims=[2], num_epochs=None, pad_up_to_batches="auto")
    assert dataset.cardinality() == tf.data.INFINITE_CARDINALITY
    assert real(as_numpy(dataset.take(3))) == [2] * 6


def test_an_endless_dataset_never_ends_in_silence(small):
    dataset = one_epoch(small, "test", num_epochs=None, filter_fn=lambda e: e["id"] < 0)
    with pytest.raises(tf.errors.OpError):
        as_numpy(dataset)


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": None, "shuffle_buffer_size": 0},
        {"shuffle": 0, "shuffle_buffer_size": 0},
        {"prefetch_size": tf.data.AUTOTUNE},
        {"prefetch_size": 0},
        {"batch_dims": np.array([1]), "num_epochs": np.int32(1)},
        {"rng": 0, "preprocess_fn": lambda e: (e.pop("rng"), e)[1]},
    ],
)
def test_odd_arguments_work(small, options):
    dataset = one_epoch(small, "validation", **{"batch_dims": [1], **options})
    assert real(as_numpy(dataset.repeat(2).with_options(tf.data.Options()))) == [0, 1, 2] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shuffle": True}, "needs a seed"),
        ({"batch_dims": 8}, "sequence of integers"),
        ({"batch_dims": [2, 0]}, r"batch_dims\[1\]=0"),
        ({"batch_dims": [2.0]}, "must be an integer"),
        ({"num_epochs": True}, "must be an integer"),
        ({"num_epochs": 2**62}, "num_epochs=None"),
        ({"num_epochs": 2**70, "pad_up_to_batches": "auto"}, "num_epochs=None"),
        ({"pad_up_to_batches": 2**70}, "Lower pad_up_to_batches"),
        ({"pad_up_to_batches": "auto", "cardinality": 2**70}, "or cardinality"),
        ({"shuffle": True, "rng": 0, "shuffle_buffer_size": 2**40}, "at most 1073741824"),
        ({"prefetch_size": 2**70}, "at most"),
        ({"pad_up_to_batches": "all"}, "'auto'"),
        ({"rng": np.zeros((3, 2), np.uint32)}, "one key"),
        ({"rng": 2**32}, "at most"),
        ({"rng": 0.5}, "must be an integer"),
        ({"padding": {"x": 3}}, "dethost.Padding"),
        ({"batch_fn": 3}, "must be a function"),
        ({"preprocess_fn": lambda example, rng: example}, "no seed"),
    ],
)
def test_bad_arguments_are_refused(small, options, message):
    with pytest.raises(dethost.Error, match=message):
        one_epoch(small, "test", **options)


@pytest.mark.parametrize("num_epochs", [None, 20])
@pytest.mark.parametrize("cache", [False, True])
def test_a_buffer_far_larger_than_the_data_is_not_allocated(small, monkeypatch, num_epochs, cache):
    def two_passes(size):
        options = {"shuffle": True, "rng": 0, "num_epochs": num_epochs, "cache": cache}
        dataset = one_epoch(small, "test", batch_dims=[4], shuffle_buffer_size=size, **options)
        return [real(as_numpy(dataset.take(85))) for _ in range(2 if num_epochs else 1)]

    actual = two_passes(2**30)  # 24 GiB of slots.
    monkeypatch.setattr("dethost.factory.dataset._usable_slots", lambda size, _: size)
    assert actual == two_passes(10_000)


def test_a_padded_share_plus_anything_else_is_refused(small):
    with pytest.raises(dethost.Error, match="whole sum"):
        one_epoch(small, share(small, "test", 0, 2, "pad") + "validation")
    both = share(small, "test", 1, 2, "pad") + share(small, "validation", 1, 2, "pad")
    assert len(as_numpy(one_epoch(small, both))) == 11


@pytest.mark.parametrize("split", ["(ignored)", plan(0, 0, 2, "drop"), plan(9, 1, 2, "balance")])
@pytest.mark.parametrize("epochs", [1, None])
def test_a_mock_builder_gets_the_split_untouched(split, epochs):
    builder = mock.Mock()
    builder.as_dataset.return_value = ids(6)
    dataset = one_epoch(builder, split, batch_dims=[2], num_epochs=epochs)
    assert real(as_numpy(dataset.take(3))) == list(range(6))
    builder.as_dataset.assert_called_once()
    assert set(builder.as_dataset.call_args.kwargs) == {
        "split",
        "shuffle_files",
        "read_config",
        "decoders",
    }
    assert builder.as_dataset.call_args.kwargs["split"] is split


def test_a_builder_that_overrides_reading_is_obeyed(small):
    class Doubled(type(small), skip_registration=True):
        def _as_dataset(self, *args, **kwargs):
            return super()._as_dataset(*args, **kwargs).map(lambda e: {"id": 2 * e["id"]})

    read = hosts(Doubled(small.data_dir), "validation", 4, "pad", batch_dims=[1])
    assert [real(as_numpy(dataset)) for dataset in read] == [[0], [2], [4], []]


def test_a_plain_dataset_gives_the_range_of_the_split():
    dataset = tf.data.Dataset.from_generator(
        lambda: ({"id": i} for i in range(7)), output_signature={"id": tf.TensorSpec([], tf.int64)}
    )
    second = one_epoch(dataset, plan(7, 1, 2, "balance"), batch_dims=[1])
    assert (len(second), real(as_numpy(second))) == (3, [4, 5, 6])
    for spec, expected in [("a", range(7)), ("a[2:4]", [2, 3]), ("a[5:]", [5, 6])]:
        assert real(as_numpy(one_epoch(dataset, spec))) == list(expected)
    assert real(as_numpy(one_epoch(ids(4), "a[50%:]"))) == [2, 3]
    with pytest.raises(dethost.Error, match="depends on the size"):
        one_epoch(dataset, "a[50%:]")
    with pytest.raises(tf.errors.OpError, match="expected to contain"):
        as_numpy(one_epoch(dataset, plan(9, 1, 2)))


def test_seeds_of_every_form(small):
    def read(rng):
        options = {"shuffle": True, "preprocess_fn": lambda example, rng: (example["id"], rng)}
        return as_numpy(one_epoch(small, "test", batch_dims=[17], rng=rng, **options))

    expected = read(jax.random.PRNGKey(7))
    for rng in (7, np.int64(7), jax.random.key(7), jax.random.key(7, impl="rbg")):
        assert_identical(read(rng), expected)
    assert read(8)[0][0].tolist() != expected[0][0].tolist()


def test_keys_are_the_fold_in_of_the_position_and_do_not_repeat():
    fold_in = tf.random.experimental.stateless_fold_in
    base = tf.cast(tf.random.experimental.stateless_split([1, 2], 3)[0], tf.int64)
    keys = Keys(tf.constant([1, 2]), shuffle=True)
    near = keys.at(tf.constant(0, tf.int64), 3).numpy().tolist()
    assert near == [fold_in(base, position).numpy().tolist() for position in range(3)]
    across = keys.at(tf.constant(2**32 - 1, tf.int64), 3).numpy().tolist()
    far = fold_in(base, tf.constant(1, tf.int64))
    expected = [fold_in(base, -1), fold_in(far, 0), fold_in(far, 1)]
    assert across == [key.numpy().tolist() for key in expected]
    assert across[1:] != near[:2]


def test_a_feature_named_rng_survives_through_the_keyword():
    dataset = tf.data.Dataset.range(2).map(lambda i: {"rng": i})
    with pytest.raises(dethost.Error, match="parameter named `rng`"):
        one_epoch(dataset, "a", rng=0, preprocess_fn=lambda example: example)
    kept = one_epoch(dataset, "a", rng=0, preprocess_fn=lambda example, rng: example)
    assert real(as_numpy(kept), "rng") == [0, 1]


def test_a_stateful_random_op_is_announced(small, warnings_logged):
    one_epoch(
        small, "test", rng=0, preprocess_fn=lambda e: tf.random.stateless_uniform([], e["rng"])
    )
    assert not warnings_logged()
    one_epoch(small, "test", preprocess_fn=lambda e: tf.random.uniform([]) if e["id"] > 1 else 0.0)
    (message,) = warnings_logged()
    assert "RandomUniform" in message
    assert "tf.random.stateless_uniform" in message


def test_supervised_pairs_reach_every_function_unpacked(small):
    dataset = one_epoch(
        small,
        share(small, "test[:4]", 0, 1, "pad"),
        batch_dims=[1, 4],
        as_supervised=True,
        rng=0,
        filter_fn=lambda x, label: label > 0,
        preprocess_fn=lambda x, label, rng: (x[0], label + 1),
        batch_fn=lambda x, label, mask: (x * 2, label, tf.cast(mask, tf.float32)),
    )
    ((x, label, weights),) = as_numpy(dataset)
    assert [x.tolist(), label.tolist()] == [[[2, 4, 6, 0]], [[2, 3, 4, 0]]]
    assert weights.tolist() == [[1, 1, 1, 0]]


@pytest.mark.parametrize("filter_fn", [None, lambda example: example["id"] > 2])
def test_an_iterator_is_saved_and_restored(small, tmp_path, filter_fn):
    def crop(example, rng):
        return {**example, "x": tf.image.stateless_random_crop(example["x"], [2], rng)}

    def iterator():
        split = share(small, "train", 0, 2, "pad")
        options = {"shuffle": True, "rng": 1, "preprocess_fn": crop, "filter_fn": filter_fn}
        return iter(one_epoch(small, split, batch_dims=[16], **options))

    before = iterator()
    after = iterator()
    next(before)
    tf.train.Checkpoint(iterator=after).read(
        tf.train.Checkpoint(iterator=before).write(str(tmp_path / "state"))
    )
    rest = as_numpy(before)
    assert len(rest) == 31
    assert_identical(as_numpy(after), rest)


@pytest.mark.parametrize("file_format", ["array_record", "parquet"])
def test_other_formats_give_the_batches_of_tfrecord(small_in, file_format):
    def read(builder):
        split = share(builder, "train[5:]+test", 1, 2, "pad")
        options = {"shuffle": True, "rng": 3, "num_epochs": 2, "shuffle_buffer_size": 50}
        return as_numpy(one_epoch(builder, split, batch_dims=[2, 16], **options))

    assert_identical(read(small_in[file_format]), read(small_in["tfrecord"]))


def test_tfds_mock_data_is_obeyed(small):
    with tfds.testing.mock_data(num_examples=5):
        (batch,) = as_numpy(one_epoch(small, "train", batch_dims=[5]))
    assert batch["x"].shape == (5, 3)


def test_replicas_lose_no_example():
    # Logical devices can be made only before TensorFlow starts.
    run_python("""
        import dethost, tensorflow as tf
        (cpu,) = tf.config.list_physical_devices("CPU")
        two = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, two)
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
        steps = list(dethost.create_distributed_dataset(
            tf.data.Dataset.range(5), split="test", global_batch_size=4, strategy=strategy,
            rng=3, num_epochs=1, pad_up_to_batches="auto"))
        batches = [batch for step in steps for batch in strategy.experimental_local_results(step)]
        assert [batch["mask"].shape for batch in batches] == [[2]] * 4
        assert sorted(int(i) for b in batches for i in b["example"][b["mask"]]) == [0, 1, 2, 3, 4]
    """)
