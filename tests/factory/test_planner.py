import pickle
import types

import numpy as np
import pytest
import tensorflow_datasets as tfds
from helpers import examples, run_python, share
from hypothesis import given, settings
from hypothesis import strategies as st

import dethost
from dethost.factory.instruction import SplitPlan
from dethost.testing import FakeBuilder, strategies

plan = dethost.get_read_instruction_for_host


def info_of(**sizes):
    splits = {name: tfds.core.SplitInfo(name, [size], 0) for name, size in sizes.items()}
    return types.SimpleNamespace(splits=splits)


def examples_of(instruction, info):
    return [
        (part.splitname, index)
        for part in instruction.to_absolute(info.splits)
        for index in range(info.splits[part.splitname].num_examples)[part.from_ : part.to]
    ]


def shares(spec, info, host_count, policy):
    return [
        plan(spec, dataset_info=info, host_id=h, host_count=host_count, remainder_options=policy)
        for h in range(host_count)
    ]


@pytest.mark.parametrize(
    ("sizes", "spec", "policy", "expected"),
    [
        ({"test": 9}, "test", "drop", ["test[0:4]", "test[4:8]"]),
        ({"test": 10}, "test", "balance", ["test[0:3]", "test[3:6]", "test[6:8]", "test[8:10]"]),
        ({"test": 10}, "test", "first", ["test[0:4]", "test[4:6]", "test[6:8]", "test[8:10]"]),
        ({"train": 9}, "train[:50%]", "drop", ["train[0:2]", "train[2:4]"]),
        (
            {"train": 9, "test": 8},
            "train[3:8]+test[:5]",
            "balance",
            ["train[3:6]+test[0:3]", "train[6:8]+test[3:5]"],
        ),
        (
            {"train": 9, "test": 8},
            " train[3:8] + test[ :5] ",
            "PAD",
            ["train[3:8]", "test[0:5]"],
        ),
    ],
)
def test_the_cut(sizes, spec, policy, expected):
    info = info_of(**sizes)
    for actual, text in zip(shares(spec, info, len(expected), policy), expected, strict=True):
        stock = tfds.core.ReadInstruction.from_spec(text)
        assert (str(actual), repr(actual)) == (str(stock), repr(stock))
        assert actual.to_absolute(info.splits) == stock.to_absolute(info.splits)
        assert actual == stock
        assert hash(actual) == hash(stock)


@settings(max_examples=examples(150))
@given(data=st.data(), topology=strategies.topologies(), option=strategies.policies())
def test_each_policy_keeps_its_laws(data, topology, option):
    host_count = topology.host_count
    policy = option.value
    layouts = {name: data.draw(strategies.shard_layouts()) for name in ("a", "b", "c")}
    info = FakeBuilder(layouts).info
    spec = data.draw(strategies.split_specs(layouts))
    parts = [
        examples_of(part, info)
        for part in tfds.core.ReadInstruction.from_spec(spec).to_absolute(info.splits)
    ]
    sizes = list(map(len, parts))
    instructions = shares(spec, info, host_count, option)
    read = [examples_of(instruction, info) for instruction in instructions]
    lengths = [len(of_host) for of_host in read]
    seen = [example for of_host in read for example in of_host]
    remainder = sum(size % host_count for size in sizes)

    assert len(set(seen)) == len(seen)
    assert set(seen) <= {example for part in parts for example in part}
    assert sum(sizes) - len(seen) == (remainder if policy == "drop" else 0)
    if policy == "first":
        assert lengths[1:] == [lengths[0] - remainder] * (host_count - 1)
    else:
        spread = {"drop": 0, "balance": len(sizes), "pad": 1}[policy]
        assert max(lengths) - min(lengths) <= spread
    for instruction in instructions:
        remembered = [size for hosts, size in SplitPlan.of(instruction).sizes for _ in hosts]
        assert remembered == lengths


@pytest.mark.parametrize(
    "spec",
    [
        "train[-100:-3]",
        "train[10%:-25%]",
        "train[1shard:]",
        "train[-1shard]",
        "train[1_000:]",
        "test+validation",
        "all",
        tfds.Split.TEST,
        tfds.core.ReadInstruction("train", to=7, unit="%", rounding="pct1_dropremainder"),
        tfds.even_splits("train[:90]+test", 4)[1],
    ],
    ids=str,
)
def test_shares_of_every_spec_read_what_tfds_reads(small, spec):
    def uids(split):
        return [example["uid"] for example in small.as_dataset(split=split).as_numpy_iterator()]

    read = [uid for host in range(2) for uid in uids(share(small, spec, host, 2, "pad"))]
    assert sorted(read) == sorted(uids(spec))


def test_instructions_load_add_and_pickle(small):
    one = share(small, "test", 1, 2, "pad")
    both = share(small, "test+train", 1, 2, "balance")
    assert (one.split_name, one.from_, one.to) == ("test", 9, 17)
    loaded = tfds.load("small", data_dir=small.data_path.parent.parent, split=one, download=False)
    assert len(loaded) == 8
    assert len(small.as_dataset(split=one + "validation")) == 11
    assert len(small.as_dataset(split=tfds.core.ReadInstruction("validation") + both)) == 512
    assert SplitPlan.of(one + both).sizes == [(range(1), 520), (range(1, 2), 517)]
    for instruction in (one, both, one + both):
        copy = pickle.loads(pickle.dumps(instruction))
        assert (copy, SplitPlan.of(copy)) == (instruction, SplitPlan.of(instruction))


def test_older_call_forms_work_without_nagging(warnings_logged):
    host = {"host_id": np.int64(1), "host_count": 2}
    assert str(plan("test", 9, **host, drop_remainder=True)) == "ReadInstruction('test[4:8]')"
    assert str(plan("test", 9, **host, drop_remainder=False)) == "ReadInstruction('test[5:9]')"
    assert str(plan("test", 0, **host)) == "ReadInstruction('test[0:0]')"
    assert str(plan("test", 9)) == "ReadInstruction('test[0:9]')"
    assert not warnings_logged()


def test_large_bounds_are_exact():
    size = 10**12 + 5
    hosts = 16_384
    last = plan("train", size, host_id=hosts - 1, host_count=hosts, remainder_options="pad")
    assert (last.from_, last.to) == (size - size // hosts, size)


def test_an_overlap_is_named(warnings_logged):
    shares("train[:10]+train[5:15]", info_of(train=20), 2, "drop")
    assert ["overlap in train[5:10]" in message for message in warnings_logged()] == [True, True]


@pytest.mark.parametrize(
    ("split", "options", "message"),
    [
        ("all", {"num_examples": 5}, "dataset_info"),
        ("test", {}, "dataset_info"),
        ("test[:50%]", {"num_examples": 5}, "dataset_info"),
        ("tset", {"dataset_info": info_of(test=9)}, r"'tset'.*test \(9\)"),
        ("test[:10]", {"dataset_info": info_of(test=9)}, r"test \(9\)"),
        ("test[8:3]", {"dataset_info": info_of(test=9)}, "starts after it ends"),
        ("test[", {"dataset_info": info_of(test=9)}, "not a spec"),
        ("test", {"dataset_info": object()}, "no `.splits`"),
        ("test", {"num_examples": 9, "host_id": 2}, "numbered from 0 to 1"),
        ("test", {"num_examples": 9, "host_count": 0}, "at least 1"),
        ("test", {"num_examples": 9.0}, "must be an integer"),
        ("test", {"num_examples": 9, "remainder_options": "x"}, "'first' or 'pad'"),
        ("test", {"num_examples": 9, "remainder_options": "pad", "drop_remainder": True}, "contra"),
    ],
)
def test_bad_arguments_are_refused(split, options, message):
    with pytest.raises(ValueError, match=message) as caught:
        plan(split, **{"host_id": 0, "host_count": 2, **options})
    assert isinstance(caught.value, dethost.Error)


def test_importing_and_planning_load_neither_tensorflow_nor_jax():
    run_python("""
        import sys, dethost
        assert not {"tensorflow", "jax", "tensorflow_datasets"} & set(sys.modules)
        dethost.get_read_instruction_for_host("train", 9, host_id=0, host_count=2)
        assert not {"tensorflow", "jax"} & set(sys.modules)
    """)
