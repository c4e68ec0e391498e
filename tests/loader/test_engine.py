import numpy as np
import pytest
from helpers import numbers

from dethost import LoaderOptions, Padding, SequenceSource, numpy_fn
from dethost.errors import ExampleError
from dethost.loader.engine import Engine, Task
from dethost.planning.order import Cells, Order
from dethost.sources.mixture import Member
from dethost.sources.source import reader_of


class TakingTurns(Order):
    """An order that is no `Plan`: two sources alternate, each in stored order."""

    counts_before = place_of = None

    def cells(self, step, count, slots):
        places = self.positions(step, count, slots)
        return Cells(places // 2, np.zeros_like(places), places % 2)

    def keys(self, cells):
        return (2 * cells.indices + cells.sources).astype(np.uint64)


def engine_of(second):
    drawn = numpy_fn(lambda example, rng: {"id": example["id"], "x": rng.random()})
    sources = [numbers(50), SequenceSource(second)]
    return Engine(
        [Member(reader_of(x)) for x in sources],
        TakingTurns({"first": 50, "second": 50}, global_batch_size=4, seed=0),
        drawn,
        None,
        Padding(),
        LoaderOptions(),
    )


def test_another_order_can_draw_from_several_sources():
    engine = engine_of([{"id": 100 + n} for n in range(50)])
    _, batch = engine.make(Task(2, 2, {4: np.arange(1, 4)})).batches
    assert batch.tree["id"].tolist() == [106, 7, 107]
    expected = [np.random.Generator(np.random.PCG64(key)).random() for key in (13, 14, 15)]
    assert batch.tree["x"].tolist() == expected


def test_steps_before_a_failure_in_either_source_are_finished():
    outcome = engine_of([{"id": 0}] * 5 + [{}] * 45).make(Task(0, 9, {4: np.arange(4)}))
    assert [batch.step for batch in outcome.batches] == [0, 1]
    with pytest.raises(ExampleError, match="At step 2, index 5.*KeyError"):
        raise outcome.error
