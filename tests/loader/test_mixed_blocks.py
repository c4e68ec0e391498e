"""A mixture under a `BlockShuffle`: its batches, its states, and what a host reads and holds."""

import ast
import json
import re
import threading
from itertools import islice

import jax
import numpy as np
import pytest
import s3_server
from helpers import alone, assert_identical, examples, numbers, on_hosts
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import dethost
from dethost import BlockShuffle, Loader, LoaderOptions, Mixture, numpy_fn
from dethost.devices import hosts
from dethost.errors import ArgumentError, FormatError
from dethost.loader import block_buffer

# At a batch size of 8, a round has 3 steps.
SHUFFLE = BlockShuffle(3, 2, 4)
WEIGHTS = {0: {"a": 3, "b": 1}, 6: {"a": 1, "b": 1, "c": 2}}


class Counted(dethost.Source):
    def __init__(self, size, example_bytes=8):
        self.size = size
        self.example_bytes = example_bytes
        self.asked = []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.asked.append(index)
        return {"id": index}


def mixed(weights=WEIGHTS, sources=None, source_key=None, **options):
    sources = sources or {"a": numbers(100), "b": numbers(5), "c": numbers(40)}
    options = {"global_batch_size": 8, "seed": 0, "shuffle": SHUFFLE, **options}
    return Loader(Mixture(sources, weights, source_key=source_key), **options)


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    """Sources that are merged, read alone, without a size, and smaller than a batch."""
    root = tmp_path_factory.mktemp("kinds")
    prepared = [numbers(size).prepare(root / str(size)) for size in (60, 3)]
    listed = dethost.SequenceSource([{"id": n} for n in range(20)])
    others = [numbers(70), numbers(1), listed, Counted(2), Counted(50)]
    return [*prepared, prepared[0].select([9, 2, 2]), dethost.concatenate(others[3:]), *others]


@numpy_fn
def changes_its_example(example, rng):
    example["id"] = example["id"] + 1000
    return {**example, "draw": rng.random()}


@settings(max_examples=examples(40))
@given(st.data())
def test_hosts_read_the_batches_of_the_plan(kinds, data):
    sources = dict(zip("abc", data.draw(st.permutations(kinds)), strict=False))
    loader = mixed(
        sources=sources,
        shuffle=data.draw(st.sampled_from([SHUFFLE, BlockShuffle(6, 4, 1), BlockShuffle(1, 1, 2)])),
        source_key=data.draw(st.sampled_from([None, "source"])),
        preprocess_fn=data.draw(st.sampled_from([None, changes_its_example])),
        exclude=data.draw(st.sampled_from([None, {"a": [0]}])),
        options=LoaderOptions(prefetch=data.draw(st.sampled_from([0, None]))),
    )
    start = data.draw(st.sampled_from([0, 4, 10**9]))
    expected = [loader.batch(step) for step in range(start, start + 10)]
    host_count = data.draw(st.sampled_from([1, 2, 8]))
    assert_identical(on_hosts(loader, host_count, 10, start_step=start), expected)


def test_a_sharding_microbatches_and_workers():
    loader = mixed(source_key="source", options=LoaderOptions(num_workers=1))
    sharding = NamedSharding(Mesh(jax.devices(), ["data"]), PartitionSpec("data"))
    for step, batch in enumerate(islice(loader.iterate(sharding=sharding, microbatches=2), 10)):
        assert batch["id"].ravel().tolist() == loader.plan.indices(step).tolist()
        assert ["abc"[n] for n in batch["source"].ravel()] == loader.plan.sources(step).tolist()


@pytest.mark.parametrize("microbatches", [None, 2, 4])
def test_the_hosts_together_read_each_row_once_and_no_excluded_one(microbatches):
    sources = {"a": Counted(100), "b": Counted(5), "c": Counted(40, example_bytes=None)}
    loader = mixed(sources=sources, exclude={"b": [2]}, options=LoaderOptions(prefetch=0))
    for source in sources.values():
        source.asked.clear()
    for host in range(2):
        list(islice(loader.iterate(host_id=host, host_count=2, microbatches=microbatches), 12))
    names = np.concatenate([loader.plan.sources(step) for step in range(12)])
    indices = np.concatenate([loader.plan.indices(step) for step in range(12)])
    is_read = (names != "b") | (indices != 2)
    for name, source in sources.items():
        asked = [index for index in source.asked if index]  # Index 0 is also read for filler.
        assert sorted(asked) == sorted(filter(None, indices[is_read & (names == name)]))


def test_a_rare_source_of_large_examples_counts_by_its_share():
    sources = {"text": Counted(10**6, 10), "video": Counted(10**6, 10**6)}

    def first_batch(weights, shuffle=BlockShuffle()):  # noqa: B008
        options = LoaderOptions(max_buffer_bytes=10**7, prefetch=0)
        return next(alone(mixed(weights, sources, shuffle=shuffle, options=options)))

    assert len(first_batch({"text": 9999, "video": 1})["id"]) == 8
    with pytest.raises(ArgumentError, match="max_buffer_bytes=10000000") as caught:
        first_batch({"text": 99, "video": 1})
    fitting = eval(re.search(r"use (BlockShuffle\(.*\))", str(caught.value))[1])
    assert len(first_batch({"text": 99, "video": 1}, fitting)["id"]) == 8


def test_remote_sources_that_cannot_be_merged_are_read_at_once():
    together = threading.Barrier(10)

    class Remote(Counted):
        is_remote = True

        def __getitems__(self, indices):
            if len(indices) == 20:
                together.wait(30)
            return [{"id": index} for index in indices]

    sources = {str(n): Remote(1000) for n in range(10)}
    options = {"shuffle": BlockShuffle(25, 1, 8), "options": LoaderOptions(prefetch=0)}
    loader = mixed(None, sources, **options)
    threads = threading.active_count()
    assert next(alone(loader))["id"].tolist() == loader.plan.indices(0).tolist()
    assert sum(len(source.asked) for source in sources.values()) < 100
    assert not together.broken and threading.active_count() <= threads


def test_damage_in_a_merged_window_comes_at_its_own_step(tmp_path):
    for name, last in [("a", 5), ("b", 2**31)]:
        np.save(tmp_path / name, np.append(np.arange(39), last).astype(np.uint32).reshape(-1, 1))
    sources = {name: dethost.TokenSource(tmp_path / f"{name}.npy") for name in "ab"}
    loader = mixed(None, sources)
    step, row = loader.plan.locate(39, source="b")
    batches = alone(loader)
    assert_identical(list(islice(batches, step)), list(map(loader.batch, range(step))))
    with pytest.raises(dethost.DataError, match=r"document 39 of \S*b.npy"):
        next(batches)
    masking = mixed(None, sources, options=LoaderOptions(max_bad_records=1))
    masks = [batch["mask"] for batch in islice(alone(masking), step + 1)]
    assert np.argwhere(~np.array(masks)).tolist() == [[step, row]]


@pytest.fixture(scope="module")
def stored_rows(tmp_path_factory):
    root = tmp_path_factory.mktemp("rows")
    np.save(root / "tokens", np.full((100, 2048 * 32), 60_000, np.uint16))
    packing = dethost.Packing(32, method="concat")
    dethost.TokenSource(root / "tokens.npy").prepare(root / "rows", pack=packing)
    return root


@pytest.mark.parametrize(("count", "rows_a_request"), [(3, 80), (100, 25)])
def test_what_a_host_fetches_and_holds(stored_rows, count, rows_a_request, monkeypatch):
    held = []
    load = block_buffer.WindowBuffer._load

    def load_and_measure(buffer, key):
        window = load(buffer, key)
        held.append([reading.raw.nbytes for reading in window._readings])
        return window

    monkeypatch.setattr(block_buffer.WindowBuffer, "_load", load_and_measure)
    with s3_server.serve_files(stored_rows) as server:
        whole = dethost.FileSource(f"{server.url}/rows/")
        size = len(whole) // count
        sources = {str(n): whole.select(range(n * size, (n + 1) * size)) for n in range(count)}
        options = {"shuffle": BlockShuffle(), "options": LoaderOptions(prefetch=0)}
        loader = mixed(None, sources, global_batch_size=256, **options)
        server.log.clear()
        rows = 0
        for batch in islice(loader.iterate(host_id=3, host_count=8), loader.plan.steps_per_round):
            rows += len(batch["tokens"])
    assert rows / len(server.log) >= rows_a_request
    used = rows * (2 * 32 + 32 // 8)
    assert held == [[used]]
    # Whole pages are fetched, which adds as much to a request of long rows as to these.
    excess = sum(request["bytes"] for request in server.log) - used
    assert 0 <= excess / (rows * 2 * 2048) <= 0.02


def state_of(loader, step):
    return json.loads(json.dumps(alone(loader, start_step=step).get_state()))


@pytest.mark.parametrize("step", [0, 4, 6, 10**12])
def test_a_state_is_small_and_restores_at_any_step_on_other_hosts(step):
    state = state_of(mixed(), step)
    assert len(json.dumps(state)) < 1000
    for host in range(4):
        batches = mixed().iterate(host_id=host, host_count=4)
        batches.set_state(state)
        assert_identical([next(batches)], [mixed().batch(step, host_id=host, host_count=4)])


@pytest.mark.parametrize(("step", "start"), [(3, 3), (4, 6), (5, 6)])
def test_other_weights_on_restoring_hold_from_the_next_round(step, start):
    before = mixed(WEIGHTS[0], {"a": numbers(100), "b": numbers(5)})
    state = state_of(before, step)
    with pytest.raises(ArgumentError, match="other weights") as caught:
        alone(mixed(WEIGHTS[6])).set_state(state)
    weights = ast.literal_eval(re.search(r"use weights=(.*)\.$", str(caught.value))[1])
    assert weights == {0: WEIGHTS[0], start: WEIGHTS[6]}
    batches = alone(mixed(weights))
    batches.set_state(state)
    rest_of_round = list(map(before.batch, range(step, start)))
    assert_identical(list(islice(batches, start - step)), rest_of_round)


def test_a_stage_that_has_begun_cannot_be_taken_back():
    alone(mixed(WEIGHTS[0])).set_state(state_of(mixed(), 6))
    with pytest.raises(ArgumentError, match="other weights.*at step 9"):
        alone(mixed(WEIGHTS[0])).set_state(state_of(mixed(), 7))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"shuffle": True}, "shuffle="),
        ({"shuffle": BlockShuffle(2, 3, 4)}, "shuffle/block_size"),
        ({"shuffle": BlockShuffle(3, 2, 8)}, "shuffle/lanes"),
        ({"global_batch_size": 4}, "under these settings it cannot change"),
        ({"seed": 1}, "seed="),
    ],
)
def test_a_state_of_another_order_is_refused(other, message):
    for saving, restoring in [(mixed(), mixed(**other)), (mixed(**other), mixed())]:
        with pytest.raises(ArgumentError, match=message):
            alone(restoring).set_state(state_of(saving, 4))


def test_a_state_of_a_newer_version_is_refused():
    with pytest.raises(FormatError, match="version 2.*upgrade dethost"):
        alone(mixed()).set_state({**state_of(mixed(), 4), "rounds": 2})


def test_a_state_goes_through_orbax(tmp_path):
    import orbax.checkpoint as ocp

    from dethost.checkpoint import IteratorRestore, IteratorSave

    batches = mixed().iterate(host_id=1, host_count=2)
    with ocp.CheckpointManager(tmp_path) as manager:
        saved = IteratorSave(alone(mixed(), start_step=7))
        manager.save(7, args=ocp.args.Composite(data=saved))
        manager.wait_until_finished()
        manager.restore(7, args=ocp.args.Composite(data=IteratorRestore(batches)))
    assert next(batches)["id"].tolist() == mixed().plan.indices(7)[4:].tolist()


def test_the_hosts_compare_the_shuffle(monkeypatch):
    compared = []
    monkeypatch.setattr(hosts, "has_peers", lambda: True)
    monkeypatch.setattr(hosts, "compare", lambda fields, *_: compared.append(fields) or {})
    mixed().iterate()
    (fields,) = compared
    assert (fields["shuffle"], fields["rounds"]) == ({"block_size": 3, "window": 2, "lanes": 4}, 1)
