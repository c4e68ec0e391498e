"""`examples/language_model.py`, on a little generated text."""

import functools
import importlib
import os
import pathlib
import pickle
import re
import signal
import sys
import time

import jax
import numpy as np
import pyarrow.parquet
import pytest
import writers
from helpers import alone, assert_identical, in_order
from jax.experimental.compilation_cache import compilation_cache

import dethost
from dethost.testing import run_on_cluster

FOLDER = str(pathlib.Path(__file__).parents[1] / "examples")
STEPS, SAVED, KILLED = 12, 4, 7


def example():
    if "language_model" not in sys.modules:
        sys.path.append(FOLDER)
    return vars(importlib.import_module("language_model"))


@pytest.fixture(scope="module", autouse=True)
def _compiled_once(tmp_path_factory):
    compilation_cache.reset_cache()
    compilation_cache.set_cache_dir(str(tmp_path_factory.mktemp("compiled")))
    yield
    compilation_cache.set_cache_dir(None)
    compilation_cache.reset_cache()


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("text"), np.random.default_rng(0)
    words = [" ".join(random.choice(["sun", "moon", "star"], n % 15)) for n in range(200)]
    (folder / "a.jsonl").write_bytes(writers.lines({"text": text} for text in words))
    sums = [f"{n} + {n} = {2 * n}" for n in range(150)]
    pyarrow.parquet.write_table(pyarrow.table({"text": sums}), folder / "b.parquet")
    return [f"words={folder}/a.jsonl", f"sums={folder}/b.parquet"]


def train(corpora, work, watch, steps=STEPS):
    sizes = ["--length=32", "--batch-size=8", f"--steps={steps}", "--change-at=6"]
    words = [*corpora, f"--work={work}", f"--save-every={SAVED}", *sizes]
    return example()["main"](example()["parse"](words), watch)


def recorded(corpora, work, **options):
    batches = {}
    weights = train(corpora, work, lambda n, x: batches.update({n: jax.device_get(x)}), **options)
    return batches, jax.device_get(weights)


@pytest.fixture(scope="module")
def unbroken(corpora, tmp_path_factory):
    return recorded(corpora, tmp_path_factory.mktemp("unbroken"))


def until_killed(corpora, work):
    def watch(step, batch):
        own = {k: np.concatenate([s.data for s in x.addressable_shards]) for k, x in batch.items()}
        (work / f"{step}-{jax.process_index()}.part").write_bytes(pickle.dumps(own))
        if step == KILLED:
            while (
                len(list(work.glob(f"{step}-*"))) < 2
                or not (work / f"checkpoints/{SAVED}").exists()
            ):
                time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGKILL)

    train(corpora, work, watch)


def test_two_killed_processes_go_on_as_one(corpora, unbroken, tmp_path, capsys):
    run = functools.partial(until_killed, corpora, tmp_path)
    with pytest.raises(AssertionError, match="killed by SIGKILL"):
        run_on_cluster(run, host_count=2, devices_per_host=2, timeout=240)
    for step in range(KILLED):
        halves = [pickle.loads((tmp_path / f"{step}-{n}.part").read_bytes()) for n in (0, 1)]
        joined = jax.tree.map(lambda *rows: np.concatenate(rows), *halves)
        assert_identical([joined], [unbroken[0][step]])
    batches, weights = recorded(corpora, tmp_path)
    assert_identical([batches], [{step: unbroken[0][step] for step in range(SAVED, STEPS)}])
    # Across processes, the gradients of the first steps were added up in another order.
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), weights, unbroken[1])
    output = capsys.readouterr().out
    assert f"Resuming at step {SAVED}." in output
    assert "Rows drawn: {'words': 60, 'sums': 36}" in output
    assert float(re.search(r"words: a loss of (\S+)", output)[1]) < 0.7 * np.log(257)


def test_on_the_same_devices_and_processes_the_weights_are_identical(corpora, unbroken, tmp_path):
    recorded(corpora, tmp_path, steps=5)
    assert_identical([recorded(corpora, tmp_path)[1]], [unbroken[1]])


def test_packed_and_unpacked_evaluation_give_the_same_loss(unbroken):
    texts = [
        " ".join(["sun", "moon", "star"][n % 3 :][: n % 4 + 1] * (n % 2 + 1)) for n in range(37)
    ]
    documents = [example()["tokenize"]({"text": text}) for text in texts]
    evaluate = functools.partial(example()["evaluate"], example()["Transformer"](32), unbroken[1])
    one_by_one = [
        {**x, "segment_ids": np.ones_like(x["tokens"]), "positions": np.arange(len(x["tokens"]))}
        for x in documents
    ]
    padding = dethost.Padding(shapes=dict.fromkeys(one_by_one[0], (32,)))
    unpacked = evaluate(alone(in_order(dethost.SequenceSource(one_by_one), padding=padding)))
    rows = dethost.SequenceSource(documents).pack(32)
    assert len(rows) < 24 and len(rows) % 8
    assert evaluate(alone(in_order(rows))) == (
        pytest.approx(unpacked[0], rel=1e-5),
        len("".join(texts)),
    )
