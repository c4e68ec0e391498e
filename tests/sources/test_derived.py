"""`map` and `concatenate`."""

import numpy as np
import pytest
import writers
from helpers import alone, assert_identical, in_order, numbers, on_hosts, real

import dethost
from dethost import BlockShuffle, Loader, LoaderOptions, SequenceSource, concatenate, numpy_fn
from dethost.errors import ArgumentError, DataError, ExampleError

DOUBLE = numpy_fn(lambda example: {"id": example["id"] * 2})


@pytest.mark.parametrize("wrap", [numpy_fn, lambda function: function])
def test_map_comes_before_preprocess_fn_and_gets_no_key(wrap, small):
    def halve(example):
        assert "rng" not in example
        return {"id": example["id"] // 2}

    for source in numbers(17), dethost.TfdsSource(small, "test"), SequenceSource(list(numbers(17))):
        halves = [int(example["id"]) // 2 for example in source]
        mapped = source.map(wrap(halve))
        assert [example["id"] for example in mapped] == halves
        for after in DOUBLE, DOUBLE.function:
            loader = in_order(mapped.select(range(17)), seed=0, preprocess_fn=after)
            assert real(alone(loader)) == [2 * half for half in halves]


def test_map_refuses_keys_and_names_what_fails():
    with pytest.raises(ArgumentError, match="gets no key"):
        numbers(3).map(lambda example, rng: example)
    with pytest.raises(ArgumentError, match="cannot trace map's function(.|\n)*numpy_fn"):
        numbers(3).map(lambda example: example["id"].item())
    with pytest.raises(ExampleError, match=r"index 2: .*use filter or prepare"):
        list(numbers(3).map(numpy_fn(lambda example: example if example["id"] < 2 else None)))
    with pytest.raises(ExampleError, match=r"step 1, index 9: map's function raised KeyError"):
        list(alone(in_order(numbers(10).map(numpy_fn(lambda e: e["x"] if e["id"] == 9 else e)))))


def test_a_traced_map_keeps_its_values_in_workers():
    factor = [2]
    mapped = numbers(8).map(lambda example: {"id": example["id"] * factor[0]})
    factor[0] = 3
    for workers in (0, 1):
        loader = in_order(mapped, options=LoaderOptions(num_workers=workers))
        assert real(alone(loader)) == list(range(0, 16, 2))


@pytest.mark.parametrize("shuffle", [True, BlockShuffle(4, 2, 2)])
def test_a_concatenation_is_as_one_source(shuffle, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(writers.lines({"id": n} for n in range(10, 25)))
    inner = concatenate([dethost.FileSource(tmp_path), numbers(30).select(range(25, 30))])
    joined = concatenate(iter([numbers(0), numbers(10), numbers(0), inner, numbers(0)]))
    noisy = numpy_fn(lambda example, rng: {**example, "noise": rng.random()})
    options = {"global_batch_size": 4, "seed": 1, "num_epochs": 2, "preprocess_fn": noisy}
    batches = [on_hosts(Loader(x, shuffle=shuffle, **options), 2) for x in (joined, numbers(30))]
    assert_identical(*batches)
    assert [example["id"] for example in joined] == list(range(30))


def test_parts_need_the_same_features_only_after_preprocess_fn(small):
    joined = concatenate([numbers(3), dethost.TfdsSource(small, "validation")])
    with pytest.raises(ArgumentError, match=r"sources differ, as at index 3 \(in source 1"):
        in_order(joined)
    for function in DOUBLE, DOUBLE.function:
        assert sorted(real(alone(in_order(joined, preprocess_fn=function)))) == [0, 0, 2, 2, 4, 4]


def test_damage_in_a_part(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"id": 2}\n{"id\n{"id": 4}\n')
    joined = concatenate([numbers(2), dethost.FileSource(tmp_path).map(numpy_fn(dict))])
    with pytest.raises(DataError, match=r"index 3 \(in source 1, index 1 \(line 2 of"):
        list(alone(in_order(joined)))
    assert real(alone(in_order(joined, options=LoaderOptions(max_bad_records=1)))) == [0, 1, 2, 4]


@pytest.mark.parametrize("repeats", [1, 20])
def test_a_state_knows_the_parts_and_their_order(repeats):
    a, b = numbers(3), numbers(5)
    state = alone(in_order(concatenate([a, b] * repeats))).get_state()
    alone(in_order(concatenate([a, b] * repeats))).set_state(state)
    for other in [b, a], [a.map(DOUBLE), b], [a.select([2, 1, 0]), b]:
        with pytest.raises(ArgumentError, match="saved with dataset/joined"):
            alone(in_order(concatenate(other * repeats))).set_state(state)


@pytest.mark.parametrize("sources", [[], numbers(2), [np.arange(2)], {"a": numbers(2)}, "ab"])
def test_what_is_no_list_of_sources(sources):
    with pytest.raises(ArgumentError, match="concatenate needs"):
        concatenate(sources)


def test_python_that_traces_to_nonsense_is_noticed(warnings_logged):
    texts = SequenceSource([{"text": "why"}, {"text": "who"}])
    for function in lambda e: {"text": f"{e['text']}?"}, lambda e: {"text": str([e["text"]])}:
        with pytest.raises(ArgumentError, match=r"has formatted a tensor.*numpy_fn"):
            texts.map(function)
        with pytest.raises(ArgumentError, match="preprocess_fn has formatted a tensor"):
            list(alone(in_order(texts, preprocess_fn=function)))
    assert len(texts.filter(lambda _: True)) == 2 and not warnings_logged()
    texts.filter(lambda example: isinstance(example["text"], str))
    assert "same result for every example" in warnings_logged()[0]
    with pytest.raises(ExampleError, match=r"yields.*use prepare"):
        texts.map(numpy_fn(lambda example: (x for x in example)))[0]
