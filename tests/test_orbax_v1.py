"""Iterators in checkpoints, through Orbax's v1 API."""

import gc

import numpy as np
import orbax.checkpoint as ocp
import pytest
from helpers import alone, numbers
from orbax.checkpoint.experimental import v1

import dethost
from dethost.checkpoint import IteratorRestore, IteratorSave

MODEL = {"weights": np.arange(3.0)}

# Orbax 0.11 leaves its event loops open.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


@pytest.fixture(autouse=True)
def _collect_event_loops():
    yield
    gc.collect()


def iterator(seed=0, **options):
    return alone(dethost.Loader(numbers(50), global_batch_size=4, seed=seed), **options)


@pytest.fixture(params=["v0", "v1"])
def checkpoint(request, tmp_path):
    """A checkpoint of step 5 with a model, after which training went on at once."""
    batches = iterator(start_step=5)
    if request.param == "v0":
        with ocp.CheckpointManager(tmp_path) as manager:
            model = ocp.args.StandardSave(MODEL)
            manager.save(5, args=ocp.args.Composite(data=IteratorSave(batches), model=model))
            next(batches)
    else:
        items = {"data": IteratorSave(batches), "model": MODEL}
        saving = v1.save_checkpointables_async(tmp_path / "5", items)
        next(batches)
        saving.result()
    return tmp_path / "5"


def test_all_items_load_with_no_more_said(checkpoint):
    loaded = v1.load_checkpointables(checkpoint)
    assert loaded["data"] == iterator(start_step=5).get_state()
    assert loaded["model"]["weights"].tolist() == [0, 1, 2]
    assert v1.load_checkpointables(checkpoint, {"data": IteratorRestore()})["data"]["step"] == 5
    assert v1.checkpointables_metadata(checkpoint).metadata["model"]["weights"].shape == (3,)


@pytest.mark.parametrize("wrap", [IteratorRestore, lambda batches: batches])
def test_an_iterator_moves_to_the_saved_step(checkpoint, wrap):
    batches = iterator()
    loaded = v1.load_checkpointables(checkpoint, {"data": wrap(batches), "model": MODEL})
    assert loaded["data"] is batches
    assert next(batches)["id"].tolist() == next(iterator(start_step=5))["id"].tolist()
    with pytest.raises(dethost.Error, match="seed=0"):
        v1.load_checkpointables(checkpoint, {"data": wrap(iterator(seed=1))})


def test_the_older_api_reads_it_too(checkpoint):
    batches = iterator()
    with ocp.CheckpointManager(checkpoint.parent) as manager:
        manager.restore(5, args=ocp.args.Composite(data=IteratorRestore(batches)))
    assert batches.step == 5
