"""Resuming, looking ahead and stopping."""

import gc
import itertools
import json
import re
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from helpers import (
    Recorded,
    alone,
    assert_identical,
    in_order,
    numbers,
    on_hosts,
    open_files,
    real,
    run_python,
)

import dethost
from dethost import BlockShuffle, Loader, LoaderOptions, SequenceSource, TfdsSource, numpy_fn
from dethost.testing import assert_resumable

noisy = numpy_fn(lambda example, rng: {**example, "noise": rng.random()})


def loader(source=None, **options):
    return Loader(source or numbers(96), **{"global_batch_size": 12, "seed": 0, **options})


def state_after(steps, loader):
    with alone(loader) as iterator:
        for _ in range(steps):
            next(iterator)
    return json.loads(json.dumps(iterator.get_state()))


def resumed(loader, state):
    iterator = alone(loader)
    iterator.set_state(state)
    return iterator


@pytest.mark.parametrize("shuffle", [True, BlockShuffle(4, 2, 4)])
def test_resuming_at_every_cut_gives_the_rest_of_the_run(shuffle):
    own = loader(
        numbers(48), global_batch_size=8, num_epochs=2, preprocess_fn=noisy, shuffle=shuffle
    )
    assert_resumable(lambda h, n: own.iterate(host_id=h, host_count=n), host_count=2)


@pytest.mark.parametrize("hosts", [2, 3, 6])
def test_a_run_resumes_on_another_host_count(hosts):
    def make(host_id, host_count):
        return loader(preprocess_fn=noisy).iterate(host_id=host_id, host_count=host_count)

    assert_resumable(make, host_count=4, resume_host_count=hosts, steps=5)


def test_a_host_count_that_does_not_divide_is_refused_with_those_that_do():
    with pytest.raises(dethost.Error, match="among 5 hosts.*run on 2, 3, 4, 6 or 12 hosts"):
        loader().iterate(host_id=0, host_count=5)


def test_resuming_reads_no_earlier_step():
    sequence = Recorded(10**15)
    own = loader(SequenceSource(sequence), options=LoaderOptions(prefetch=0))
    state = alone(own, start_step=5000).get_state()
    assert len(json.dumps(state)) < 1000
    sequence.asked.clear()
    assert real([next(resumed(own, state))]) == sequence.asked == own.plan.indices(5000).tolist()


def test_one_host_of_64_reads_its_own_rows_only():
    sequence = Recorded(640)
    own = loader(SequenceSource(sequence), global_batch_size=128, num_epochs=1)
    sequence.asked.clear()
    assert sorted(real(own.iterate(host_id=9, host_count=64))) == sorted(sequence.asked)
    assert len(sequence.asked) == 10


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed=0.*seed=1"),
        ({"shuffle": False}, "shuffle=True.*shuffle=False"),
        ({"shuffle": BlockShuffle()}, "shuffle=True.*block_size"),
        ({"last_batch": "pad"}, "last_batch='carry'.*last_batch='pad'"),
        ({"source": numbers(97)}, "size=96.*size=97"),
        ({"source": numbers(96).select(range(95, -1, -1))}, "selection=None.*selection='96 of"),
        ({"source": dethost.ArraySource(np.arange(96), name="b")}, "dataset='arrays'.*dataset='b'"),
        ({"global_batch_size": {0: 12, 2: 6}}, "global_batch_size=12.*2: 6"),
    ],
)
def test_a_state_of_another_order_is_refused(change, message):
    iterator = alone(loader(**change))
    with pytest.raises(ValueError, match=message):
        iterator.set_state(state_after(3, loader()))
    assert iterator.step == 0


def test_a_state_goes_with_the_split_and_not_with_its_path_or_spelling(small, copy_of):
    state = state_after(3, loader(TfdsSource(small, "train[:500]")))
    assert small.data_dir not in json.dumps(state)
    moved = TfdsSource(copy_of("array_record").data_dir, "train[:7] + train[7:500]")
    assert resumed(loader(moved), state).step == 3
    with pytest.raises(dethost.Error, match=r"split='train\[0:500\]'.*split='train\[1:501\]'"):
        resumed(loader(TfdsSource(small, "train[1:501]")), state)


def test_the_schedule_in_the_error_goes_on_without_loss():
    state = state_after(3, loader(num_epochs=1))
    with pytest.raises(dethost.Error, match="skipped or repeated") as caught:
        resumed(loader(global_batch_size=20, num_epochs=1), state)
    schedule = dict(map(int, pair) for pair in re.findall(r"(\d+): (\d+)", str(caught.value)))
    assert schedule == {0: 12, 3: 20}
    rest = real(resumed(loader(global_batch_size=schedule, num_epochs=1), state))
    assert rest == real(alone(loader(num_epochs=1)))[36:]


@pytest.mark.parametrize("mode", ["carry", "drop", "pad"])
def test_num_epochs_may_change_exactly_when_the_past_stays(mode):
    runs = {
        n: loader(numbers(7), global_batch_size=3, num_epochs=n, last_batch=mode)
        for n in (1, 2, 3, None)
    }
    for saved, other in itertools.product(runs.values(), repeat=2):
        for step in range((saved.plan.num_steps or 9) + 1):
            state = alone(saved, start_step=step).get_state()
            past = [[real([b]) for b in on_hosts(each, 1, step)] for each in (saved, other)]
            if past[0] == past[1]:
                assert resumed(other, state).step == step
            else:
                with pytest.raises(dethost.Error, match="num_epochs="):
                    resumed(other, state)


def test_set_state_discards_the_look_ahead():
    iterator = alone(loader())
    start = iterator.get_state()
    first = list(itertools.islice(iterator, 30))
    iterator.set_state(start)
    assert_identical(list(itertools.islice(iterator, 30)), first)
    assert iterator.wait_seconds > 0


@pytest.mark.parametrize("prefetch", [0, 1, 5, 40])
def test_the_look_ahead_is_bounded(prefetch):
    sequence = Recorded(10**6)
    own = in_order(SequenceSource(sequence), 2, options=LoaderOptions(prefetch=prefetch))
    for step, _ in zip(range(1, 200), alone(own), strict=False):
        assert max(sequence.asked) < 2 * (step + prefetch)


def resources():
    gc.collect()
    threads = {
        thread.ident: "thread" for thread in threading.enumerate() if thread.name == "dethost"
    }
    return {*threads.items(), *open_files().items()}


def changes_since(before):
    """Earlier tests' idle connections may close at any time. Nothing else may come or go."""
    now = resources()
    return (now - before) | {(n, name) for n, name in before - now if "socket:[" not in name}


@pytest.mark.parametrize("file_format", ["tfrecord", "array_record", "parquet"])
@pytest.mark.parametrize("shuffle", [True, BlockShuffle(8, 2)])
def test_no_thread_or_file_outlasts_a_loop(small_in, file_format, shuffle):
    own = loader(TfdsSource(small_in[file_format], "train"), num_epochs=1, shuffle=shuffle)
    own.batch(0)
    before = resources()
    for _ in own:
        assert changes_since(before)
        break
    assert not changes_since(before)
    exhausted = alone(own, start_step=80)
    assert len(list(exhausted)) == 4
    with alone(own) as closed:
        next(closed)
    assert not changes_since(before)
    with pytest.raises(dethost.Error, match="start_step=1"):
        next(closed)


def test_arrays_with_numpy_functions_never_import_tensorflow():
    run_python("""
        import sys, numpy as np, dethost
        source = dethost.ArraySource(np.arange(9)).filter(dethost.numpy_fn(lambda n: n > 0))
        loader = dethost.Loader(
            source, global_batch_size=4, seed=0, preprocess_fn=dethost.numpy_fn(lambda n: -n),
            batch_fn=dethost.numpy_fn(abs))
        assert next(loader.iterate(host_id=0, host_count=1)).min() > 0
        assert not {"tensorflow", "jax"} & set(sys.modules)
    """)


def test_exit_with_live_iterators_is_clean(small_in):
    code = """
        import sys, dethost, tensorflow_datasets as tfds
        builder = tfds.builder_from_directory(sys.argv[1])
        loader = dethost.Loader(dethost.TfdsSource(builder, "train"), global_batch_size=4, seed=0)
        shares = dethost.create_dataset(builder, split="train", shuffle=False, prefetch_size=10**6)
        live = [iter(loader), iter(loader.as_dataset().prefetch(10**6)), iter(shares)]
        for iterator in live:
            next(iterator)
    """
    assert "Traceback" not in run_python(code, small_in["array_record"].data_dir).stderr


def test_ctrl_c_ends_a_loop_that_waits_on_a_stuck_function():
    code = """if True:
        import signal, time, dethost
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def stuck(n):
            if n:
                print(flush=True)
                time.sleep(3600)
            return n
        source = dethost.SequenceSource(range(9))
        loader = dethost.Loader(
            source, global_batch_size=2, shuffle=False, preprocess_fn=dethost.numpy_fn(stuck))
        next(loader.iterate(host_id=0, host_count=1))
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-P", "-c", code], **pipes) as process:
        try:
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in process.communicate(timeout=60)[1]
        finally:
            process.kill()
