"""The laws that every order keeps, and a model of a new order that shuffles and ends."""

import collections

import numpy as np
import pytest
from helpers import alone

from dethost import ArraySource, BlockShuffle, Buckets, Loader, Mixture
from dethost.errors import ArgumentError
from dethost.planning.order import FILLER, Cells, Order
from dethost.planning.permutation import permute
from dethost.planning.seeds import Purpose, epoch_keys
from dethost.sources.mixture import SourceGroup


class ChainPlan(Order):
    """One pass over each source in turn, with filler in the last batch."""

    kind = "Chain"
    allows_end = True
    allows_filler = True

    def __init__(self, sizes, **settings):
        super().__init__(sizes, **settings)
        if self.num_epochs not in (None, 1) or self.last_batch == "drop":
            raise ArgumentError("A Chain makes one pass, and pads its last batch.")
        self._starts = np.cumsum([0, *sizes.values()])
        self.num_steps = -(-int(self._starts[-1]) // self.batch_size(0))

    def _shuffle(self, source, offsets, inverse=False):
        if not self.shuffle or not len(offsets):
            return offsets
        key = epoch_keys(self.source_seeds[source], Purpose.ORDER, 0)
        return permute(offsets, self.sizes[self.names[source]], key, inverse=inverse)

    def cells(self, step, count, slots):
        positions = self.positions(step, count, slots)
        indices = np.full_like(positions, FILLER)
        sources = np.zeros_like(positions)
        for source in range(len(self.names)):
            start, stop = self._starts[source : source + 2]
            is_inside = (start <= positions) & (positions < stop)
            sources[is_inside] = source
            indices[is_inside] = self._shuffle(source, positions[is_inside] - start)
        return Cells(indices, np.zeros_like(positions), sources)

    def counts_before(self, step):
        ahead = self.schedule.position(step) - self._starts[:-1]
        return np.clip(ahead, 0, np.diff(self._starts)).tolist()

    def place_of(self, source, index, epoch):
        if epoch:
            return None
        (offset,) = self._shuffle(source, np.array([index]), inverse=True)
        return self.schedule.place(int(self._starts[source] + offset))


class Chain(SourceGroup):
    plan_class = ChainPlan

    def make_order(self, settings):
        return self.plan_class(self.sizes, **settings)


SOURCES = {name: ArraySource({"id": np.arange(size)}) for name, size in {"a": 23, "b": 14}.items()}
# What the Loader gets, beside a batch size of 4 and a seed. A new order gets a line here.
ORDERS = {
    "plain": (SOURCES["a"], {}),
    "padded": (SOURCES["a"], {"num_epochs": 2, "last_batch": "pad"}),
    "blocks": (SOURCES["a"], {"shuffle": BlockShuffle(2, 2, 2)}),
    "mixture": (Mixture(SOURCES), {}),
    "rounds": (Mixture(SOURCES), {"shuffle": BlockShuffle(2, 4, 2)}),
    "blend": (Mixture(SOURCES, epochs={"a": 2, "b": 3}), {}),
    "blend in rounds": (Mixture(SOURCES, epochs=2), {"shuffle": BlockShuffle(2, 4, 2)}),
    "buckets": (Buckets(SOURCES), {"num_epochs": 3}),
    "weighted buckets": (Buckets(SOURCES, {"a": 1, "b": 2}), {}),
    "chain": (Chain(SOURCES), {}),
}


def check_laws(source, settings):
    order = Loader(source, global_batch_size=4, seed=0, **settings).plan
    steps = order.num_steps or 30
    rows = np.arange(4)
    singly = [order.cells(step, 1, rows) for step in range(steps)]
    together = order.cells(0, steps, rows[1:3])
    expected = [np.stack(column)[:, 1:3].ravel().tolist() for column in zip(*singly, strict=True)]
    assert [column.tolist() for column in together] == expected, "a row depends on the others"

    drawn = dict.fromkeys(order.sizes, 0)
    epochs = collections.defaultdict(list)
    for step, cells in enumerate(singly):
        assert order.drawn(step) == drawn, "counts_before is wrong"
        for row, (index, epoch, number) in enumerate(np.column_stack(cells).tolist()):
            if index != FILLER:
                assert order.place_of(number, index, epoch) == (step, row), "place_of is wrong"
                drawn[order.names[number]] += 1
                epochs[order.names[number], epoch].append(index)
    for (name, epoch), indices in epochs.items():
        if order.num_steps or (name, epoch + 2) in epochs:
            assert sorted(indices) == list(range(order.sizes[name])), "an epoch lacks examples"

    other = Loader(source, global_batch_size=4, seed=1, **settings).plan
    assert (other.cells(0, steps, rows[1:3]).indices != together.indices).any(), "no shuffle"


@pytest.mark.parametrize("name", ORDERS)
def test_the_laws_of_an_order(name):
    check_laws(*ORDERS[name])


def chain_with(**members):
    chain = Chain(SOURCES)
    chain.plan_class = type("Faulty", (ChainPlan,), members)
    return chain


def first_step_again(self, step, count, rows):
    return Cells(*(np.tile(column, count) for column in ChainPlan.cells(self, step, 1, rows)))


@pytest.mark.parametrize(
    ("members", "law"),
    [
        ({"cells": first_step_again}, "depends on the others"),
        ({"counts_before": lambda self, step: [0, 0]}, "counts_before"),
        ({"place_of": lambda self, *example: (0, 0)}, "place_of"),
        ({"num_steps": property(lambda self: 9, lambda self, steps: None)}, "lacks examples"),
        ({"_shuffle": lambda self, source, offsets, inverse=False: offsets}, "no shuffle"),
    ],
)
def test_the_laws_find_a_faulty_order(members, law):
    with pytest.raises(AssertionError, match=law):
        check_laws(chain_with(**members), {})


@pytest.mark.parametrize(
    "members",
    [
        {"allows_filler": False},
        {"_shuffle": lambda self, source, offsets: offsets - 2},
        {"_shuffle": lambda self, source, offsets: offsets + 1},
    ],
    ids=["filler without a mask", "below 0", "beyond the end"],
)
def test_a_draw_that_is_no_example_never_reaches_a_batch(members):
    with pytest.raises(AssertionError, match="does not have"):
        list(alone(Loader(chain_with(**members), global_batch_size=4, seed=0)))


def test_settings_are_checked_also_if_the_first_source_is_empty():
    sources = {"none": SOURCES["a"].select([]), **SOURCES}
    with pytest.raises(ArgumentError, match="index_key"):
        Loader(Chain(sources), global_batch_size=4, seed=0, index_key="id")
