"""Stored formats, a seed's order among them. The values here must never change."""

import hashlib
import json
import os
import pathlib
import shutil
from itertools import islice

import numpy as np
import pytest
import writers
from helpers import alone, as_numpy, assert_identical, in_order, real, run_python

import dethost
from dethost import BlockShuffle, Plan
from dethost.formats import index
from dethost.planning.packing import PackPlan, PackRules

FORMATS = pathlib.Path(__file__).parent

ORDERS = [
    (10, True, 0, [3, 2, 9, 0, 5, 6, 8, 4, 1, 7]),
    (256, True, 10**6, [119, 88, 236, 177]),
    (257, True, 10**6, [101, 14, 48, 254]),
    (1003, True, 10**6, [818, 567, 946, 682]),
    (65_537, True, 10**6, [60582, 12860, 28834, 31138]),
    (10**15, True, 10**6, [391357651144520, 122467568010059, 361421786063231, 338563063323192]),
    (10_000, BlockShuffle(), 2000, [7166, 3347, 6265, 231, 2222, 4399, 8375, 563]),
    (1003, BlockShuffle(7, 3, 2), 250, [149, 615, 241, 924]),
]


@pytest.mark.parametrize(("size", "shuffle", "step", "expected"), ORDERS)
def test_pinned_orders(size, shuffle, step, expected):
    plan = Plan(size, global_batch_size=len(expected), seed=7, shuffle=shuffle)
    assert plan.indices(step).tolist() == expected


@pytest.mark.parametrize("hash_seed", ["1", "2"])
def test_pinned_orders_and_keys_hold_under_any_global_setting(hash_seed):
    code = """
        import itertools, json, jax, numpy as np, tensorflow as tf, dethost
        raw = dethost.numpy_fn(lambda n, rng: rng.bit_generator.random_raw(1))
        for partitionable, x64 in itertools.product([False, True], repeat=2):
            jax.config.update("jax_threefry_partitionable", partitionable)
            jax.config.update("jax_enable_x64", x64)
            tf.random.set_seed(2 * partitionable + x64)
            print(json.dumps([
                dethost.Loader(
                    dethost.ArraySource(np.arange(1003)), global_batch_size=2, seed=seed,
                    preprocess_fn=function).batch(2 * 10**6).tolist()
                for seed in (7, jax.random.key(7)) for function in (None, lambda n, rng: rng, raw)
            ]))
    """
    lines = run_python(code, env={**os.environ, "PYTHONHASHSEED": hash_seed}).stdout.splitlines()
    pinned = [
        [818, 567],
        [[1482638603, 875162481], [1303297803, 2017013060]],
        [[17084794887321985918], [11608165680451501959]],
    ]
    assert list(map(json.loads, lines)) == [pinned * 2] * 4


@pytest.mark.parametrize(
    ("count", "settings", "rows", "digest"),
    [
        (1000, (512, "best_fit", "split", None), 991, "358a48233ab40da3"),
        (1000, (512, "best_fit", "truncate", 3), 756, "d549986c6f87dc10"),
        (1000, (512, "concat", "error", None), 984, "1636eb5575b894b7"),
        (2**20 + 1000, (2048, "best_fit", "error", None), 258439, "4e732416dd8ffe05"),
        (1000, ({"a": 1024, "b": 2000}, "best_fit", "error", None), 506, "dcd57b1fe4f141b3"),
    ],
)
def test_pinned_packed_rows(count, settings, rows, digest):
    lengths, rules = np.arange(count) ** 2 * 7919 % 1009, PackRules.of(*settings)
    table = np.column_stack([lengths, lengths[::-1]][: len(rules.capacities)])
    packing = PackPlan(count, table.__getitem__, rules)
    segments = np.column_stack(packing.segments(np.arange(len(packing)))).astype("<i8")
    assert (len(packing), hashlib.sha256(segments).hexdigest()[:16]) == (rows, digest)


def test_a_mixtures_pinned_order_and_its_state_of_version_1():
    documents = dethost.SequenceSource([{"tokens": [n] * (n % 13)} for n in range(600)], name="n")
    rows = {"web": documents.pack(16), "code": documents.pack(16, method="concat", values=-1)}
    weights = {0: {"web": 0.7, "code": 0.3}, 50: {"web": 1, "code": 1}}
    mixture = dethost.Mixture(rows, weights, source_key="source")
    loader = dethost.Loader(mixture, global_batch_size=4, seed=7)
    plan, iterator = loader.plan, alone(loader)
    assert plan.sources(10**9).tolist() == ["code", "web", "code", "web"]
    assert plan.indices(10**9).tolist() == [97, 142, 166, 47]
    assert plan.drawn(10**9) == {"web": 2000000040, "code": 1999999960}
    keys = plan.draws(3, 1, {plan.batch_size(3): np.arange(2)}).keys.tolist()
    assert keys == [15865769150518993494, 3573411664456307066]
    iterator.set_state((FORMATS / "mixture-state-1.json").read_text())
    assert (iterator.step, next(iterator)["tokens"][:, 0].tolist()) == (100, [368, 282, 194, 165])


def test_a_mixtures_pinned_order_in_blocks_and_its_state_of_version_1():
    sizes = {"web": 100_003, "code": 50}
    sources = {name: dethost.ArraySource(np.arange(n), name=name) for name, n in sizes.items()}
    weights = {0: {"web": 0.7, "code": 0.3}, 128: {"web": 1, "code": 1}}
    mixture = dethost.Mixture(sources, weights)
    loader = dethost.Loader(mixture, global_batch_size=256, seed=7, shuffle=BlockShuffle())
    plan, iterator = loader.plan, alone(loader)
    assert plan.sources(10**9)[::50].tolist() == ["web", "web", "web", "web", "code", "web"]
    assert plan.indices(10**9)[::50].tolist() == [12838, 62908, 52029, 94880, 46, 78830]
    assert plan.drawn(10**9 + 9) == {"web": 128000007703, "code": 127999994601}
    iterator.set_state((FORMATS / "rounds-state-1.json").read_text())
    assert (iterator.step, next(iterator)[:4].tolist()) == (200, [41589, 92284, 47000, 5])


@pytest.mark.parametrize(
    ("name", "indices", "drawn"),
    [
        ("buckets", [61567, 52099, 66415, 92781], {"web": 35960, "code": 20}),
        ("blend", [24503, 78574, 48011, 41851], {"web": 35892, "code": 108}),
    ],
)
def test_the_pinned_orders_and_states_of_buckets_and_of_a_mixture_that_ends(name, indices, drawn):
    sizes = {"web": 100_003, "code": 50}
    sources = {name: dethost.ArraySource(np.arange(n), name=name) for name, n in sizes.items()}
    groups = {
        "buckets": dethost.Buckets(sources, batch_sizes={"code": 4}),
        "blend": dethost.Mixture(sources, epochs={"web": 0.5, "code": 3}),
    }
    loader = dethost.Loader(groups[name], global_batch_size=8, seed=7, repeats=2)
    iterator = alone(loader)
    iterator.set_state(json.loads((FORMATS / "order-states-1.json").read_text())[name])
    assert (iterator.step, loader.plan.drawn(9000)) == (9000, drawn)
    assert next(iterator)["example"].tolist() == np.repeat(indices, 2).tolist()


def numbers_loader():
    source = dethost.ArraySource(np.arange(1003), name="numbers")
    return dethost.Loader(source, global_batch_size={0: 8, 5: 16}, seed=7)


def test_a_state_of_version_1_opens():
    iterator = alone(numbers_loader())
    iterator.set_state(json.loads((FORMATS / "state-1.json").read_text()))
    assert (iterator.step, next(iterator)[:4].tolist()) == (100, [112, 616, 295, 24])
    with pytest.raises(dethost.Error, match="format version 2.*upgrade dethost"):
        iterator.set_state({**iterator.get_state(), "version": 2})


def test_an_orbax_checkpoint_of_version_1_opens(tmp_path):
    import orbax.checkpoint as ocp

    from dethost.checkpoint import IteratorRestore

    iterator = alone(numbers_loader())
    with ocp.CheckpointManager(shutil.copytree(FORMATS / "orbax-1", tmp_path / "run")) as manager:
        # With no arguments, Orbax finds the handler by the name in the checkpoint.
        assert manager.restore(100)["data"] == json.loads((FORMATS / "state-1.json").read_text())
        manager.restore(100, args=ocp.args.Composite(data=IteratorRestore(iterator)))
    assert (iterator.step, next(iterator)[:4].tolist()) == (100, [112, 616, 295, 24])


def test_an_index_of_version_1_opens(tmp_path, cache_dir, monkeypatch):
    monkeypatch.delattr(index.Index, "build")
    folder = shutil.copytree(FORMATS / "index-1", tmp_path / "data")
    assert real(alone(in_order(dethost.TfdsSource(folder, "train")))) == list(range(20))
    (path,) = folder.rglob("*.index")
    path.write_bytes(index._preamble(2) + b"anything")
    with pytest.raises(dethost.Error, match="format version 2.*upgrade dethost"):
        in_order(dethost.TfdsSource(folder, "train")).batch(0)


def test_indexes_of_loose_files_of_version_1_open(tmp_path, cache_dir, monkeypatch):
    monkeypatch.delattr(index.Index, "build")
    folder, expected = shutil.copytree(FORMATS / "loose-index-1", tmp_path / "a"), writers.corpus(5)
    for path in folder.glob("a.*"):
        os.utime(path, (1, 1))
    assert writers.documents_of(dethost.FileSource(folder / "a.jsonl.gz")) == expected
    assert writers.documents_of(writers.with_spec(folder / "a.tfrecord")) == expected
    assert writers.documents_of(writers.ended(folder / "a.bin", dtype="uint16")) == expected


def prepared_sample(n):
    if n < 5:
        meta = {"n": np.int8(n), "pair": (2**70, None), "words": np.array([b"a"], object)}
        yield {
            "tokens": np.arange(300 * n, dtype=np.uint16),
            "text": "é" * n or None,
            "inner": {"grid": np.full((2, n), n / 2, np.float32), "raw": b"\0"},
            "steps": [meta, {"x": np.arange(2)}],
        }


def test_a_prepared_folder_of_version_1_opens_and_goes_on(tmp_path):
    folder = shutil.copytree(FORMATS / "prepared-1", tmp_path / "data")
    source = dethost.FileSource(folder)
    assert repr(list(source)) == repr([x for n in (1, 0, 4) for x in prepared_sample(n)])
    assert source.identity["dataset"]["content"] == "677d9097e13b69d68a277dff653e36fb"
    (folder / "shard-00002-of-00004.safetensors").unlink()
    dethost.SequenceSource([1, 0, 4, 9]).prepare(folder, prepared_sample, version="1")
    for path in (FORMATS / "prepared-1").iterdir():
        assert (folder / path.name).read_bytes() == path.read_bytes()


def test_checkpoints_of_the_first_stages_open(monkeypatch):
    import stages

    monkeypatch.setenv("DETHOST_DATASET_STAGES", "1")
    monkeypatch.chdir(FORMATS)  # A checkpoint names its shards.
    for name, dataset in stages.datasets("index-1").items():
        whole, resumed = iter(dataset()), iter(dataset())
        next(whole)
        stages.tf.train.Checkpoint(iterator=resumed).read(str(FORMATS / "stages-1" / name))
        assert_identical(as_numpy(islice(resumed, 12)), as_numpy(islice(whole, 12)))


def test_a_lock_of_version_1_opens(command, tmp_path):
    job = ["verify", FORMATS / "index-1", "--batch-size", 8, "--seed", 7, "--read", "--lock"]
    status, out, _ = command(*job, FORMATS / "lock-1.json")
    assert status == 0 and "Compared the order and content" in out
    (tmp_path / "newer").write_text('{"version": 2}')
    status, _, error = command(*job, tmp_path / "newer")
    assert status == 2 and "format version 2" in error
