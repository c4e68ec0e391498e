import json
import threading

import numpy as np
import pytest
from helpers import alone, assert_identical, in_order, numbers, on_hosts, real

import dethost
from dethost import ArraySource, Loader, LoaderOptions, SequenceSource, Source, TfdsSource, numpy_fn
from dethost.errors import ArgumentError, DataError, ExampleError, OutOfRangeError


class Squares(Source):
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __len__(self):
        return 50

    def __getitem__(self, index):
        assert type(index) is int
        return {"id": index, "square": index**2}


class Together(Squares):
    def __init__(self, spoil=list, **attributes):
        super().__init__(spoil=spoil, asked=[], **attributes)

    def __getitems__(self, indices):
        self.asked.append(indices)
        return self.spoil([self[index] for index in indices])


def shuffled(source, **options):
    settings = {"seed": 0, "num_epochs": 3, "last_batch": "pad", **options}
    return Loader(source, global_batch_size=12, **settings)


@pytest.mark.parametrize("shuffle", [True, dethost.BlockShuffle(4, 2, 2)], ids=["full", "blocks"])
@pytest.mark.parametrize("source", [Squares(), Together(), Together(example_bytes=16)])
def test_two_methods_give_what_arrays_do(source, shuffle):
    arrays = ArraySource({"id": np.arange(50), "square": np.arange(50) ** 2})
    expected = on_hosts(shuffled(arrays, shuffle=shuffle), 1)
    assert_identical(on_hosts(shuffled(source, shuffle=shuffle), 2), expected)


def test_it_can_be_filtered_and_traced():
    odd = Squares().filter(numpy_fn(lambda example: example["id"] % 2 == 1))
    loader = in_order(odd, 5, preprocess_fn=lambda example: {"id": example["square"] + 1})
    assert real(alone(loader)) == [n**2 + 1 for n in range(1, 50, 2)]


def test_many_indices_come_ascending_and_distinct():
    source = Together()
    assert in_order(source.select([9, 3, 9, 1]), 4).batch(0)["id"].tolist() == [9, 3, 9, 1]
    assert source.asked == [[1, 3, 9]]


@pytest.mark.parametrize("spoil", [lambda rows: rows[::-1], lambda rows: rows[1:]])
def test_getitems_must_agree_with_getitem(spoil):
    with pytest.raises(DataError, match="__getitems__ of the source 'Together'"):
        in_order(Together(spoil)).batch(0)


def test_a_subclass_that_changes_examples_is_read_through_its_own_method():
    class Negated(ArraySource):
        def __getitem__(self, index):
            return -super().__getitem__(index)

    assert in_order(Negated(np.arange(4)), 4).batch(0)["example"].tolist() == [0, -1, -2, -3]


@pytest.mark.parametrize("kind", [DataError, KeyError])
def test_only_a_data_error_can_become_filler(kind):
    class Flawed(Squares):
        def __getitem__(self, index):
            if index == 13:
                raise kind("bad bytes")
            return super().__getitem__(index)

    loader = in_order(Flawed(), 10, options=LoaderOptions(max_bad_records=1))
    if kind is DataError:
        assert real(alone(loader)) == [n for n in range(50) if n != 13]
    else:
        with pytest.raises(ExampleError, match="step 1, index 13.*KeyError"):
            list(alone(loader))


def test_a_state_knows_its_data_by_any_identity():
    def state_of(source):
        return json.loads(json.dumps(alone(shuffled(source), start_step=3).get_state()))

    state = state_of(Squares(identity={"files": ("a", "b"), "crop": {"size": np.int64(8)}}))
    same = alone(shuffled(Together(identity={"crop": {"size": 8}, "files": ["a", "b"]})))
    same.set_state(state)
    assert same.step == 3
    other = alone(shuffled(Squares(identity={"files": ["a", "b"], "crop": {"size": 9}})))
    with pytest.raises(ArgumentError, match="size.*8.*9"):
        other.set_state(state)
    with pytest.raises(ArgumentError, match="Squares.*Together"):
        alone(shuffled(Together())).set_state(state_of(Squares()))


@pytest.mark.parametrize("attributes", [{"identity": object()}, {"example_bytes": "large"}])
def test_an_attribute_that_makes_no_sense_is_named(attributes):
    with pytest.raises(dethost.Error, match=f"Squares.{next(iter(attributes))} is"):
        shuffled(Squares(**attributes))


def test_every_source_gives_single_examples(small_in):
    listed = SequenceSource([{"id": n} for n in range(17)])
    for source in [numbers(17), listed, *(TfdsSource(x, "test") for x in small_in.values())]:
        assert [example["id"] for example in source] == list(range(17))
        assert source[-1]["id"] == source[np.int32(16)]["id"] == source.select([16])[0]["id"] == 16
        with pytest.raises(OutOfRangeError, match="no index 17"):
            source[17]
        with pytest.raises(TypeError, match="select"):
            source[3:8]


def test_a_hugging_face_dataset_is_read_in_batches_unless_that_could_change_examples(monkeypatch):
    import datasets

    rows = [{"text": "x" * n, "tokens": list(range(n % 5)), "score": n / 3} for n in range(50)]
    dataset, padding = datasets.Dataset.from_list(rows), dethost.Padding(shapes={"tokens": [4]})
    calls, many = [], datasets.Dataset.__getitems__
    monkeypatch.setattr(
        datasets.Dataset, "__getitems__", lambda *args: calls.append(args) or many(*args)
    )
    own, plain = (shuffled(SequenceSource(each), padding=padding) for each in (dataset, rows))
    assert_identical(list(alone(own)), list(alone(plain)))
    assert 0 < len(calls) <= len(own)
    counted = dataset.with_transform(
        lambda batch: {"id": [len(batch["text"])] * len(batch["text"])}
    )
    assert set(real(alone(shuffled(SequenceSource(counted))))) == {1}
    assert list(SequenceSource(dataset["text"])) == [row["text"] for row in rows]


def test_a_state_notices_other_rows_of_an_array_or_a_hugging_face_dataset(warnings_logged):
    import datasets

    def table(ids):
        return datasets.Dataset.from_dict({"id": ids})

    for make in (np.array, table, lambda ids: table(ids).with_format("numpy")):
        one, other = (alone(shuffled(SequenceSource(make(range(n, n + 50))))) for n in (0, 1))
        other.set_state(one.get_state())
    assert ["sampled rows" in text for text in warnings_logged()] == [True] * 3


def test_a_remote_source_without_getitems_is_read_on_all_threads_and_only_as_needed():
    class Remote(dethost.Source):
        is_remote = True
        example_bytes = 8

        def __len__(self):
            return 100_000

        def __getitem__(self, index):
            asked.append(index)
            if index in meeting:
                together.wait(30)
            return index

    asked = []
    meeting = []
    together = threading.Barrier(2)
    options = dethost.LoaderOptions(num_threads=2, prefetch=2)
    loader = dethost.Loader(
        Remote(), global_batch_size=4, seed=0, shuffle=dethost.BlockShuffle(), options=options
    )
    meeting += [loader.plan.indices(step)[0] for step in (10, 11)]
    with loader.iterate(host_id=0, host_count=1) as batches:
        for step in range(12):
            assert next(batches).tolist() == loader.plan.indices(step).tolist()
    assert len(asked) < 4 * 16
