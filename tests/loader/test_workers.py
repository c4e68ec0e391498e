import dataclasses
import gc
import itertools
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
import time
import traceback

import numpy as np
import psutil
import pytest
from helpers import (
    alone,
    assert_identical,
    in_order,
    numbers,
    open_files,
    real,
    run_python,
    shard_paths,
)

import dethost
from dethost import ArraySource, Loader, LoaderOptions, SequenceSource, TfdsSource, numpy_fn
from dethost.errors import ArgumentError, DataError, ExampleError, WorkerError

TWO = LoaderOptions(num_workers=2)
ONE = LoaderOptions(num_workers=1)


def until_it_fails(batches):
    made = []
    with pytest.raises(dethost.Error) as caught:
        made.extend(batches)
    return made, caught.value


def workers_of(process):
    """Leaves out loky's tracker of semaphores, which lives as long as the parent."""
    children = [child for child in process.children(recursive=True) if is_running(child)]
    return [child for child in children if "resource_tracker" not in " ".join(child.cmdline())]


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition):
    for _ in range(600):
        if condition():
            return True
        time.sleep(0.05)
    return False


@pytest.mark.parametrize("shuffle", [True, dethost.BlockShuffle(8, 2, 2)], ids=["full", "blocks"])
def test_batches_and_states_are_the_same_for_every_worker_count(shuffle):
    scale = 3
    words = np.array([f"word {n}" for n in range(203)], object)

    def run(count):
        loader = Loader(
            ArraySource({"id": np.arange(203), "word": words}).select(range(2, 203)),
            global_batch_size=12,
            seed=5,
            shuffle=shuffle,
            num_epochs=3,
            last_batch="pad",
            preprocess_fn=numpy_fn(lambda e, rng: {**e, "x": scale * rng.random(e["id"] % 4)}),
            batch_fn=numpy_fn(lambda batch: {**batch, "twice": 2 * batch["id"]}),
            padding=dethost.Padding(shapes={"x": [3]}),
            options=LoaderOptions(num_workers=count),
        )
        batches = loader.iterate(host_id=1, host_count=2, batch_dims=[2, 3], start_step=1)
        return list(zip(*((batch, batches.get_state()) for batch in batches), strict=True))

    expected, states = run(0)
    for count in (1, 3):
        batches, own_states = run(count)
        assert_identical(batches, expected)
        assert own_states == states


def test_tensorflow_functions_and_damaged_records_are_as_on_threads(copy_of, warnings_logged):
    import tensorflow as tf

    builder = copy_of()
    with shard_paths(builder)[1].open("r+b") as file:
        file.seek(30)
        file.write(b"\xff\xff")

    def run(count):
        loader = Loader(
            TfdsSource(builder, "train"),
            global_batch_size=64,
            seed=0,
            num_epochs=1,
            last_batch="pad",
            preprocess_fn=lambda e, rng: {**e, "noise": tf.random.stateless_uniform([], rng)},
            options=LoaderOptions(num_workers=count, max_bad_records=1),
        )
        return list(alone(loader))

    assert_identical(run(1), run(0))
    first, second = [text for text in warnings_logged() if "damaged" in text]
    assert first == second


def test_batches_go_to_the_devices():
    import jax

    mesh = jax.sharding.Mesh(jax.devices(), ["data"])
    rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
    batches = list(in_order(numbers(40), options=ONE).iterate(sharding=rows))
    assert np.concatenate([batch["id"] for batch in batches]).tolist() == list(range(40))
    assert batches[0]["id"].sharding == rows


def test_an_error_keeps_its_step_index_and_traceback():
    class NeedsTwoError(Exception):
        def __init__(self, one, other):
            super().__init__(f"{one} and {other}")

    def picky(example):
        if example["id"] == 77:
            raise NeedsTwoError("this", "that")
        return example

    def run(options):
        batches = alone(in_order(numbers(200), preprocess_fn=numpy_fn(picky), options=options))
        made, error = until_it_fails(batches)
        assert batches.step == len(made) == 9
        return error

    on_threads, in_workers = run(None), run(TWO)
    assert type(in_workers) is type(on_threads) is ExampleError
    assert str(in_workers) == str(on_threads)
    assert "At step 9, index 77" in str(in_workers)
    assert type(in_workers.__cause__) is NeedsTwoError
    assert 'raise NeedsTwoError("this", "that")' in "".join(traceback.format_exception(in_workers))


def test_what_cannot_be_pickled_is_named():
    @dataclasses.dataclass
    class Tokenizer:
        guard: object

    tokenizer = Tokenizer(threading.Lock())
    function = numpy_fn(lambda example: example if tokenizer else None)
    with pytest.raises(ArgumentError, match="preprocess_fn.*tokenizer > guard.*num_workers=0"):
        next(alone(in_order(numbers(8), preprocess_fn=function, options=ONE)))
    assert len(list(alone(in_order(numbers(8), preprocess_fn=function)))) == 1


def test_a_function_that_differs_in_a_worker_draws_a_warning(warnings_logged):
    function = numpy_fn(lambda example: {"process": os.getpid()})
    next(alone(in_order(numbers(8), preprocess_fn=function, options=ONE)))
    assert any("a worker gives other values of ['process']" in x for x in warnings_logged())


def test_a_script_needs_no_guard_and_its_workers_no_framework(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        textwrap.dedent("""
        import os, sys
        import jax, numpy as np
        import dethost

        print("started")
        OFFSET = 100

        @dethost.numpy_fn
        def look(number):
            loaded = [name for name in ("jax", "tensorflow") if name in sys.modules]
            return number + OFFSET, f"{loaded} {os.environ.get('CUDA_VISIBLE_DEVICES')!r}"

        loader = dethost.Loader(
            dethost.ArraySource(np.arange(4)), global_batch_size=2, shuffle=False, num_epochs=1,
            preprocess_fn=look, options=dethost.LoaderOptions(num_workers=2),
        )
        for number, seen, _ in loader:
            print(number, *set(seen))
        """)
    )
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert result.stdout.splitlines() == ["started", "[100 101] [] ''", "[102 103] [] ''"]


def test_workers_share_one_copy_of_a_large_array():
    source = ArraySource(np.ones((50_000, 4096), np.uint8))
    with alone(Loader(source, global_batch_size=8, seed=0, options=TWO)) as batches:
        assert sum(batch.sum() for batch in itertools.islice(batches, 50)) == 50 * 8 * 4096
        own = [worker.memory_info() for worker in workers_of(psutil.Process())]
    assert len(own) == 2
    assert all(memory.rss - memory.shared < 100e6 for memory in own)


def test_a_map_that_is_rewritten_before_workers_open_it_is_no_wrong_batch(tmp_path):
    path = tmp_path / "rows.npy"
    np.save(path, np.arange(10**6))
    loader = in_order(ArraySource(np.load(path, mmap_mode="r")), options=ONE)
    np.save(tmp_path / "new.npy", np.where(np.arange(10**6) == 12_345, -1, np.arange(10**6)))
    os.replace(tmp_path / "new.npy", path)
    with pytest.raises(DataError, match="rows.npy is not as it was"):
        next(alone(loader))


def test_a_hugging_face_dataset_that_was_saved_anew_is_no_wrong_batch(tmp_path):
    import datasets

    datasets.Dataset.from_dict({"id": range(16)}).save_to_disk(tmp_path / "data")
    loader = in_order(SequenceSource(datasets.load_from_disk(tmp_path / "data")), options=ONE)
    assert real(alone(loader)) == list(range(16))
    shutil.rmtree(tmp_path / "data")
    datasets.Dataset.from_dict({"id": [0] * 16}).save_to_disk(tmp_path / "data")
    with pytest.raises(DataError, match=r"\.arrow is not as it was"):
        next(alone(loader))


def test_an_open_text_file_is_refused_and_not_taken_for_a_string(tmp_path):
    (tmp_path / "lines").write_text("é\n")
    with open(tmp_path / "lines") as lines:
        function = numpy_fn(lambda example: {"line": lines.seek(0) or lines.readline()})
        with pytest.raises(ArgumentError, match="lines .TextIOWrapper: it is an open file"):
            next(alone(in_order(numbers(8), preprocess_fn=function, options=ONE)))


def test_a_view_stays_tied_to_its_buffer():
    buffer = np.zeros(4, np.int64)
    head = buffer[1:2]
    function = numpy_fn(lambda example: buffer.fill(example["id"]) or {"id": head})
    assert real(alone(in_order(numbers(8), preprocess_fn=function, options=ONE))) == list(range(8))


def test_workers_trace_with_the_values_that_the_loader_did():
    step = 10
    loader = in_order(numbers(8), preprocess_fn=lambda e: {"id": e["id"] * step}, options=ONE)
    step = 50
    assert real(alone(loader)) == list(range(0, 80, 10))


def test_a_killed_worker_is_an_error_and_no_batch_is_lost():
    batches = alone(in_order(numbers(80_000), options=LoaderOptions(num_workers=2, prefetch=4)))
    made = [next(batches)]
    workers_of(psutil.Process())[0].kill()
    more, error = until_it_fails(batches)
    assert isinstance(error, WorkerError)
    assert "SIGKILL" in str(error)
    made += [*more, *itertools.islice(batches, 10)]
    assert np.concatenate([batch["id"] for batch in made]).tolist() == list(range(8 * len(made)))
    del batches, error
    gc.collect()
    assert not workers_of(psutil.Process())


def test_close_ends_workers_that_are_stuck_and_frees_their_files():
    def parcels():
        own = [number for number, path in open_files().items() if "memfd:dethost" in path]
        return sum(map(os.path.getsize, own))

    stuck = numpy_fn(lambda example: time.sleep(600 * (example["id"] >= 8)) or example)
    batches = alone(in_order(numbers(800), preprocess_fn=stuck, options=TWO))
    next(batches)
    workers = workers_of(psutil.Process())
    assert len(workers) == 2
    assert parcels()
    batches.close()
    assert not any(map(is_running, workers))
    assert not parcels()


STUCK = """
import signal, sys, time
import numpy as np
import dethost

# A shell's background job inherits an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)
stuck = dethost.numpy_fn(lambda number: time.sleep(600 * (number >= 2)) or number)
loader = dethost.Loader(
    dethost.ArraySource(np.arange(100)), global_batch_size=2, shuffle=False,
    preprocess_fn=stuck, options=dethost.LoaderOptions(num_workers=2),
)
for batch in loader.iterate(host_id=0, host_count=1):
    print("ready", flush=True)
    if input() == "exit":
        sys.exit()
"""


@pytest.mark.parametrize("ending", ["exit", "Ctrl-C", "SIGKILL"])
def test_nothing_outlives_the_parent(ending):
    shared_before = set(os.listdir("/dev/shm"))
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-P", "-c", STUCK]
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as parent:
        assert parent.stdout.readline() == "ready\n"
        children = psutil.Process(parent.pid).children(recursive=True)
        assert len(children) >= 2
        print(ending, file=parent.stdin, flush=True)
        if ending == "Ctrl-C":
            os.killpg(parent.pid, signal.SIGINT)
        elif ending == "SIGKILL":
            parent.kill()
        _, complaints = parent.communicate(timeout=60)
    assert eventually(lambda: not any(map(is_running, children)))
    assert complaints.count("Traceback") == (ending == "Ctrl-C")
    left = set(os.listdir("/dev/shm")) - shared_before
    assert not [name for name in left if str(parent.pid) in name]


def test_examples_that_are_objects_of_a_script_reach_the_workers():
    code = """
    import dataclasses
    import dethost

    @dataclasses.dataclass
    class Row:
        text: str

    loader = dethost.Loader(
        dethost.SequenceSource([Row("a"), Row("bb")]), global_batch_size=2, shuffle=False,
        preprocess_fn=dethost.numpy_fn(lambda row: len(row.text) * isinstance(row, Row)),
        options=dethost.LoaderOptions(num_workers=1),
    )
    print(next(loader.iterate(host_id=0, host_count=1)))
    """
    assert run_python(code).stdout == "[1 2]\n"


def test_a_worker_that_cannot_load_the_pipeline_says_why():
    class Unloadable(list):
        def __reduce__(self):
            return int, ("no number",)

    with pytest.raises(WorkerError, match="cannot load.*no number.*num_workers=0"):
        next(alone(in_order(SequenceSource(Unloadable(range(8))), options=ONE)))


def test_damage_is_masked_though_the_sources_error_cannot_be_pickled():
    class Unreadable(dethost.DataError):
        def __init__(self, path, lock):
            super().__init__(f"{path} is cut")
            self.lock = lock

    class Images(dethost.Source):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            if index == 2:
                raise Unreadable("c.png", threading.Lock())
            return {"id": index}

    options = LoaderOptions(max_bad_records=1, num_workers=1)
    with alone(Loader(Images(), global_batch_size=4, shuffle=False, options=options)) as batches:
        assert next(batches)["mask"].tolist() == [True, True, False, True]
