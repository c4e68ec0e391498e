import itertools
import os
import pathlib
import subprocess
import sys
import textwrap

import numpy as np

import dethost
from dethost.sources.source import reader_of
from dethost.util import trees

SMALL = {"train": 1003, "test": 17, "validation": 3}


def read_records(source, indices):
    """Returns the serialized records at these indices, without decoding them."""
    return reader_of(source).read(np.asarray(indices)).data.tolist()


def share(builder, spec, host_id, host_count, policy):
    return dethost.get_read_instruction_for_host(
        spec,
        dataset_info=builder.info,
        host_id=host_id,
        host_count=host_count,
        remainder_options=policy,
    )


def one_epoch(builder, split, **options):
    options = {"shuffle": False, "num_epochs": 1, **options}
    return dethost.create_dataset(builder, split=split, **options)


def as_numpy(dataset):
    def convert(leaf):
        if hasattr(leaf, "to_list"):
            return np.array(repr(leaf.to_list()))
        return np.asarray(leaf.numpy(), leaf.dtype.as_numpy_dtype)

    return [trees.map_leaves(convert, element) for element in dataset]


def real(batches, feature="id"):
    """Lists a feature's values in the rows that are no filler."""
    return [
        value
        for batch in batches
        for value in batch[feature][batch.get("mask", ...)].reshape(-1).tolist()
    ]


def assert_identical(actual, expected):
    """Compares lists of trees bit for bit, with their structure, shapes and dtypes."""
    assert len(actual) == len(expected)
    for number, (one, other) in enumerate(zip(actual, expected, strict=True)):
        assert trees.structure_of(one) == trees.structure_of(other)
        others = dict(trees.flatten(other))
        for path, leaf in trees.flatten(one):
            leaf, like = np.asarray(leaf), np.asarray(others[path])
            assert (leaf.shape, leaf.dtype) == (like.shape, like.dtype), (number, path)
            if leaf.dtype == object:
                assert leaf.tolist() == like.tolist(), (number, path)
            else:
                assert leaf.tobytes() == like.tobytes(), (number, path, leaf, like)


def on_hosts(loader, host_count, steps=None, **options):
    """Returns the global batches that the hosts' batches form, laid end to end."""
    hosts = [
        list(itertools.islice(loader.iterate(host_id=h, host_count=host_count, **options), steps))
        for h in range(host_count)
    ]
    return [
        trees.unflatten(step[0], map(np.concatenate, zip(*map(trees.leaves, step), strict=True)))
        for step in zip(*hosts, strict=True)
    ]


def alone(loader, **options):
    return loader.iterate(host_id=0, host_count=1, **options)


def in_order(source, batch_size=8, **options):
    return dethost.Loader(
        source, global_batch_size=batch_size, shuffle=False, num_epochs=1, **options
    )


def numbers(size):
    return dethost.ArraySource({"id": np.arange(size)})


class Recorded:
    """A sequence of computed examples that remembers which were asked for."""

    def __init__(self, size):
        self.size, self.asked = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.asked.append(index)
        return {"id": index}


def shard_paths(builder, split="train"):
    return [pathlib.Path(path) for path in builder.info.splits[split].filepaths]


def open_files():
    """Returns what each descriptor of this process stands for."""
    links = {int(name): f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")}
    return {n: os.path.realpath(link) for n, link in links.items() if os.path.exists(link)}


def run_python(code, *arguments, check=True, timeout=120, **options):
    """Runs code in a fresh interpreter."""
    command = [sys.executable, "-P", "-c", textwrap.dedent(code), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert not check or result.returncode == 0, result.stderr[-3000:]
    return result


def examples(count):
    """The cases of a generated test. DETHOST_TEST_SCALE=50 runs 50 times as many."""
    return count * int(os.environ.get("DETHOST_TEST_SCALE", "1"))
