"""Sources of one kind are read together, and give what each would give alone."""

import os
from unittest import mock

import numpy as np
import pytest
import writers
from helpers import assert_identical, examples
from hypothesis import given, settings
from hypothesis import strategies as st

import dethost
from dethost import FileSource, Loader, LoaderOptions, Mixture, TokenSource
from dethost.sources import index_maps
from dethost.storage.local import LocalStore

LENGTH = 96


def written(kind, folder, documents):
    return writers.write(kind, folder, documents)[1](folder)


def counted(name):
    return mock.patch.object(LocalStore, name, autospec=True, side_effect=getattr(LocalStore, name))


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    """Returns makers of packed rows, of which several are of each kin."""
    root, makers = tmp_path_factory.mktemp("corpora"), []
    for kind in ("megatron", "prepared", "npy"):
        for number in range(2):
            source = written(kind, root / f"{kind}{number}", writers.corpus(60, 60 * number))
            for own in (source, source.select([50, 3, 3, 17, 40, 41])):
                makers.append(lambda method, own=own: own.pack(LENGTH, method=method))
    for number, make in enumerate(makers[:3]):
        rows = make("concat").prepare(root / f"rows{number}")
        makers += [lambda _, x=rows: x, lambda _, x=rows: x.select([len(x) - 1, 0])]
    return makers


def apart(*arguments, **options):
    with mock.patch.object(index_maps, "merge_key", return_value=None):
        loader = Loader(*arguments, **options)
        loader._engine.kept_open()
    return loader


@settings(max_examples=examples(60), deadline=None, derandomize=True)
@given(st.data())
def test_together_equals_apart(corpora, data):
    methods = st.sampled_from(["best_fit", "concat"])
    chosen = data.draw(st.lists(st.tuples(st.sampled_from(corpora), methods), min_size=2))
    sources = {str(n): make(method) for n, (make, method) in enumerate(chosen)}
    mixture = Mixture(sources, source_key=data.draw(st.sampled_from([None, "source"])))
    function = dethost.numpy_fn(lambda row, rng: {**row, "draw": rng.random()})
    options = {
        "global_batch_size": data.draw(st.sampled_from([1, 7, 64])),
        "seed": 0,
        "preprocess_fn": data.draw(st.sampled_from([None, function])),
        "exclude": data.draw(st.sampled_from([None, {"0": [0]}])),
    }
    step = data.draw(st.integers(0, 10**9))
    one, other = Loader(mixture, **options), apart(mixture, **options)
    assert_identical([one.batch(step)], [other.batch(step)])


@pytest.mark.parametrize("kind", ["megatron", "prepared"])
@pytest.mark.parametrize("is_packed", [True, False])
def test_many_sources_take_the_reads_of_one(kind, is_packed, tmp_path):
    given = [written(kind, tmp_path / str(n), writers.corpus(20, n)) for n in range(12)]
    sources = {str(n): x.pack(LENGTH) if is_packed else x for n, x in enumerate(given)}
    padding = None if is_packed else dethost.Padding(shapes={"tokens": [LENGTH]})
    options, batches, counts = {"global_batch_size": 96, "seed": 0, "padding": padding}, [], []
    for loader in (Loader(Mixture(sources), **options), apart(Mixture(sources), **options)):
        for step in range(4):  # Until it holds every table.
            loader.batch(step)
        with counted("read") as whole, counted("read_into") as scattered:
            batches.append(loader.batch(1))
        counts.append(whole.call_count + scattered.call_count)
    assert_identical(batches[:1], batches[1:])
    assert 1 <= counts[0] <= 2 and counts[1] >= 12


def test_features_of_other_shapes_or_names_are_not_taken_for_kin(tmp_path):
    def rows(name, **features):
        return dethost.SequenceSource([features] * 3).prepare(tmp_path / name)

    sources = {"a": rows("a", x=np.ones((2, 3))), "b": rows("b", x=np.zeros((3, 2)))}
    padding = dethost.Padding(shapes={"x": [3, 3]})
    options = {"global_batch_size": 4, "shuffle": False, "padding": padding}
    batch = Loader(Mixture(sources), **options).batch(0)
    assert sorted(batch["x"][:, :2].sum(axis=(1, 2))) == [0, 0, 6, 6]
    both = rows("c", x=np.ones(2), y=np.zeros(2))
    assert len(both) == 3
    named = {x: FileSource(tmp_path / "c", columns=[x]) for x in "xy"}
    renamed = dethost.numpy_fn(lambda example: example.get("x", example.get("y")).sum())
    loader = Loader(Mixture(named), global_batch_size=4, shuffle=False, preprocess_fn=renamed)
    assert loader.batch(0).tolist() == [2.0 * (x == "x") for x in loader.plan.sources(0)]


@pytest.mark.parametrize("is_packed", [True, False])
def test_damage_is_named_by_its_own_source(is_packed, tmp_path, warnings_logged):
    sources = {}
    for name, last in [("good", 5), ("worse", 2**31)]:
        np.save(tmp_path / f"{name}.npy", np.array([[1, 2], [3, last]], np.uint32))
        source = TokenSource(tmp_path / f"{name}.npy")
        sources[name] = source.pack(2, method="concat") if is_packed else source
    options = {"global_batch_size": 4, "shuffle": False}
    with pytest.raises(dethost.DataError, match=r"document 1 of \S*worse.npy.*no int32"):
        Loader(Mixture(sources), **options).batch(0)
    loader = Loader(Mixture(sources), options=LoaderOptions(max_bad_records=1), **options)
    is_bad = (loader.plan.sources(0) == "worse") & (loader.plan.indices(0) == 1)
    assert loader.batch(0)["mask"].tolist() == (~is_bad).tolist()
    assert "worse.npy" in warnings_logged()[-1]


def test_a_file_that_was_overwritten_before_the_first_joint_read(tmp_path):
    given = {x: written("megatron", tmp_path / x, writers.corpus(20)) for x in "ab"}
    loader = Loader(
        Mixture({x: own.pack(LENGTH) for x, own in given.items()}), global_batch_size=64, seed=0
    )
    path = next((tmp_path / "b").glob("*.bin"))
    before = path.stat()
    path.write_bytes(bytes(before.st_size))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(dethost.DataError, match=path.name):
        loader.batch(0)


@pytest.mark.parametrize("is_packed", [True, False])
def test_a_file_that_only_the_joint_reader_has_seen_is_replaced(is_packed, tmp_path):
    for name, value in {"a0": 1, "a1": 2, "b0": 3, "new": 9}.items():
        np.save(tmp_path / f"{name}.npy", np.full((6, 4), value, np.uint16))
        os.utime(tmp_path / f"{name}.npy", (1e9, 1e9))
    given = {name: TokenSource(tmp_path / f"{name}*") for name in "ab"}
    sources = {name: source.pack(4) if is_packed else source for name, source in given.items()}
    loader = Loader(Mixture(sources), global_batch_size=18, seed=0)
    assert set(loader.batch(0)["tokens"][:, 0]) == {1, 2, 3}
    os.replace(tmp_path / "new.npy", tmp_path / "a1.npy")
    with pytest.raises(dethost.DataError, match=r"a1\.npy"):
        loader.batch(0)
