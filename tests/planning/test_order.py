"""A new order needs only a subclass of `Order` and one of `SourceGroup`."""

import json
import pickle

import numpy as np
import pytest

import dethost
from dethost import ArraySource, BlockShuffle, Loader, Mixture
from dethost.devices import hosts
from dethost.planning.order import Cells, Order
from dethost.sources.mixture import SourceGroup


class TurnsPlan(Order):
    """The sources take turns of `run` rows, each in stored order."""

    def __init__(self, sizes, run, **settings):
        super().__init__(sizes, **settings)
        self.run = run

    def parameters(self):
        return {"run": self.run}

    def cells(self, step, count, rows):
        turns, within = np.divmod(self.positions(step, count, rows), self.run)
        rounds, sources = np.divmod(turns, len(self.names))
        sizes = np.array(list(self.sizes.values()))
        epochs, indices = np.divmod(rounds * self.run + within, sizes[sources])
        return Cells(indices, epochs, sources)

    def counts_before(self, step):
        rounds, rest = divmod(self.schedule.position(step), self.run * len(self.names))
        in_last_round = np.clip(rest - self.run * np.arange(len(self.names)), 0, self.run)
        return (rounds * self.run + in_last_round).tolist()

    def place_of(self, source, index, epoch):
        rounds, within = divmod(epoch * self.sizes[self.names[source]] + index, self.run)
        return self.schedule.place((rounds * len(self.names) + source) * self.run + within)


class Turns(SourceGroup):
    def __init__(self, sources, run=1, source_key=None):
        super().__init__(sources, source_key=source_key)
        self.run = run

    def make_order(self, settings):
        return TurnsPlan(self.sizes, self.run, **settings)


SOURCES = {"low": ArraySource({"id": np.arange(5)}), "high": ArraySource({"id": np.arange(90, 93)})}
HOST = {"host_id": 0, "host_count": 1}


def loader_of(source=None, **settings):
    source = Turns(SOURCES) if source is None else source
    return Loader(source, **{"global_batch_size": 4, "seed": 0, **settings})


def test_hosts_end_to_end_give_a_new_order():
    loader = loader_of(Turns(SOURCES, source_key="source"))
    halves = [loader.batch(1, host_id=host, host_count=2) for host in (0, 1)]
    assert [half["id"].tolist() for half in halves] == [[2, 92], [3, 90]]
    assert halves[0]["source"].tolist() == [0, 1]
    assert pickle.loads(pickle.dumps(loader.plan)).indices(1).tolist() == [2, 2, 3, 0]


def test_a_new_order_takes_exclude():
    batch = loader_of(exclude={"high": [1]}).batch(0, **HOST)
    assert batch["mask"].tolist() == [True, True, True, False]


def test_a_new_order_restores_its_state():
    state = json.dumps(loader_of().iterate(start_step=7, **HOST).get_state())
    with loader_of().iterate(**HOST) as batches:
        batches.set_state(state)
        assert next(batches)["id"].tolist() == loader_of().batch(7, **HOST)["id"].tolist()


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        ({"source": Turns(SOURCES, 2)}, "parameters/run=1"),
        ({"source": Turns(dict(reversed(SOURCES.items())))}, "sources/0/name='low'"),
        ({"seed": 1}, "seed=0"),
        ({"global_batch_size": 8}, "Use global_batch_size=4"),
        ({"source": Mixture(SOURCES)}, "of a TurnsPlan, and this loader has a Mixture"),
        ({"source": SOURCES["low"]}, "of a TurnsPlan, and this loader has a single source"),
    ],
)
def test_a_new_orders_state_is_refused_by_any_other(other, difference):
    state = loader_of().iterate(start_step=7, **HOST).get_state()
    with pytest.raises(dethost.Error, match=difference):
        loader_of(**other).iterate(**HOST).set_state(state)


def test_the_hosts_compare_a_new_orders_parameters(monkeypatch):
    compared = []
    monkeypatch.setattr(hosts, "has_peers", lambda: True)
    monkeypatch.setattr(hosts, "compare", lambda fields, *_: compared.append(fields) or {})
    loader_of(Turns(SOURCES, 2)).iterate()
    assert [fields["parameters"] for fields in compared] == [{"run": 2}]


@pytest.mark.parametrize(
    "setting",
    [
        {"num_epochs": 1},
        {"last_batch": "pad"},
        {"shuffle": BlockShuffle()},
        {"global_batch_size": {0: 4, 5: 8}},
    ],
)
def test_a_new_order_refuses_the_settings_that_it_has_not_allowed(setting):
    with pytest.raises(dethost.Error, match="TurnsPlan"):
        loader_of(**setting)
