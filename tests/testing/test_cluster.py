"""Real `jax.distributed` clusters on loopback."""

import collections
import functools
import itertools
import logging.handlers
import os
import pathlib
import pickle
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time

import jax
import jax.experimental
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import dethost
from dethost.testing import run_on_cluster

# The order of the four devices in a 2 x 2 mesh, and the batch's spec.
SHARDINGS = {
    "rows by host": ([0, 1, 2, 3], P("data")),
    "model axis across hosts": ([0, 2, 1, 3], P("data")),
    "tuple axes": ([0, 1, 2, 3], P(("model", "data"))),
    "permuted": ([3, 0, 1, 2], P(("data", "model"))),
    "sequence axis": ([0, 1, 2, 3], P("data", "model")),
    "sequence axis across hosts": ([0, 1, 2, 3], P("model", "data")),
    "replicated": ([0, 1, 2, 3], P()),
}
ROWS_OF_HOST_0 = {
    "rows by host": [0, 1, 2, 3],
    "tuple axes": [0, 1, 4, 5],
    "permuted": [2, 3, 4, 5],
    "sequence axis": [0, 1, 2, 3],
}


def sharding_named(name):
    order, spec = SHARDINGS[name]
    return NamedSharding(
        Mesh(np.array(jax.devices())[order].reshape(2, 2), ["data", "model"]), spec
    )


class Tokens:
    def __init__(self):
        self.asked = []

    def __len__(self):
        return 13

    def __getitem__(self, index):
        self.asked.append(index)
        return {"tokens": np.arange(4) + 10 * index, "name": str(index)}


def feed_every_sharding():
    found = {}
    for name in SHARDINGS:
        tokens = Tokens()
        loader = dethost.Loader(
            dethost.SequenceSource(tokens), global_batch_size=8, seed=0, num_epochs=1
        )
        tokens.asked.clear()
        steps = list(loader.iterate(sharding=sharding_named(name), with_host_data=True))
        asked = sorted(tokens.asked)
        for step, (batch, _) in enumerate(steps):
            whole = loader.batch(step, host_id=0, host_count=1)
            for feature, array in batch.items():
                assert array.shape == whole[feature].shape
                for shard in array.addressable_shards:
                    assert np.array_equal(shard.data, whole[feature][shard.index]), (name, feature)
        found[name] = asked, [data for _, data in steps]
    return found


def feed_host_shares():
    local = {"id": np.arange(4) + 4 * jax.process_index()}
    found = {}
    for name in SHARDINGS:
        try:
            array = dethost.to_global(local, sharding_named(name))["id"]
            everywhere = NamedSharding(array.sharding.mesh, P())
            found[name] = sorted(jax.jit(lambda x: x, out_shardings=everywhere)(array).tolist())
        except dethost.Error as error:
            found[name] = str(error)
    return found


def disagree():
    host = jax.process_index()

    def loader(size=20, **options):
        return dethost.Loader(
            dethost.ArraySource(np.arange(size)), **{"global_batch_size": 4, "seed": 0, **options}
        )

    def restore(state):
        loader().iterate().set_state(state)

    def state(step, **options):
        return loader(**options).iterate(start_step=step, host_id=0, host_count=1).get_state()

    attempts = {
        "seed": lambda: loader(seed=jax.random.fold_in(jax.random.key(0), host)).iterate(),
        "size": lambda: iter(loader(20 + host)),
        "batch": lambda: loader(global_batch_size=4 + host).iterate(),
        "step": lambda: loader().iterate(start_step=host, sharding=sharding_named("replicated")),
        "state": lambda: restore(state(host)),
        "bad state": lambda: restore(state(3, seed=host)),
        "alone": lambda: host or (loader().batch(0), loader().iterate(host_id=0, host_count=2)),
        "unchecked": lambda: loader(
            seed=host, options=dethost.LoaderOptions(check_agreement=False)
        ).iterate(),
    }
    found = {}
    for name, attempt in attempts.items():
        try:
            attempt()
        except dethost.Error as error:
            found[name] = str(error)
    return found, [dethost.shared_seed() for _ in range(2)]


def differ_in_shape():
    host, rows = jax.process_index(), sharding_named("rows by host")
    logged = logging.handlers.BufferingHandler(100)
    logged.setLevel(logging.WARNING)
    logging.getLogger("absl").addHandler(logged)

    def play(lengths, batch_fn, width=8):
        tokens = np.int32(np.arange(width) < np.array(lengths)[:, None])
        loader = dethost.Loader(
            dethost.ArraySource(tokens),
            global_batch_size=4,
            shuffle=False,
            num_epochs=1,
            last_batch="drop",
            batch_fn=batch_fn and dethost.numpy_fn(batch_fn),
        )
        return [batch.shape for batch in loader.iterate(sharding=rows)]

    def trim(tokens):
        return tokens[:, : tokens.sum(1).max()]

    def rarely(tokens):
        return tokens[:, :4] if 3 in tokens.sum(1) else tokens

    def shares(*widths):
        return [dethost.to_global({str(widths): np.ones((2, n[host]))}, rows) and 0 for n in widths]

    def in_other_precision():
        with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(bool(host)):
            return play([2] * 4, lambda tokens: tokens / 3)

    attempts = {
        "other precision": in_other_precision,
        "trimmed": lambda: play([2, 2, 8, 8], trim),
        "trimmed later": lambda: play([2, 2, 2, 2, 2, 2, 8, 8], trim),
        "trimmed alike": lambda: play([2, 1, 1, 2, 8, 8, 8, 8], trim),
        "only real": lambda: play(
            [2, 1, 8, 7], lambda x: trim(x) if x[0].sum() > x[1].sum() else 1 / 0
        ),
        "rarely": lambda: play([8, 8, 3, 8], rarely),
        "fixed": lambda: play([2, 2, 8, 8], lambda tokens: tokens[:, 1:]),
        "other arrays": lambda: play([2] * 4, None, width=2 + host),
        "other functions": lambda: play([2] * 4, lambda tokens: tokens[:, host:]),
        "shares": lambda: shares((2, 8)),
        "shares later": lambda: shares((2, 2), (3, 4), (5, 6)),
    }
    found = {}
    for name, attempt in attempts.items():
        logged.flush()
        try:
            found[name] = attempt(), [record.getMessage() for record in logged.buffer]
        except dethost.Error as error:
            found[name] = str(error)
    return found


class Unreadable(dict):
    def items(self):
        raise OSError("It is gone.")


def differ_in_data():
    host = jax.process_index()
    turn = 1 - 2 * host

    def shards(folder, order):
        paths = [f"{folder}/{language}/shard0.npy" for language in ("en", "de")]
        for number, path in enumerate(paths):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            np.save(path, np.arange(40, dtype=np.uint16).reshape(10, 4) + 40 * number)
        return dethost.TokenSource(paths[::order])

    def lines(folder):
        pathlib.Path(folder, "a.jsonl").write_text('{"x": 1}\n{"x": 2}\n')
        os.utime(f"{folder}/a.jsonl", (1e9 + host, 1e9 + host))
        return dethost.FileSource(f"{folder}/a.jsonl")

    makers = {
        "files": lambda folder: shards(folder, turn),
        "nested files": lambda folder: dethost.Mixture(
            {"web": dethost.concatenate([shards(folder, turn)] * 20).pack(8)}
        ),
        "integers": lambda _: dethost.ArraySource(np.arange(20)[::turn]),
        "copies": lambda folder: shards(folder, 1),
        "indexed copies": lines,
        "paths": lambda folder: dethost.SequenceSource([(f"{folder}/{n}", n) for n in range(9)]),
        "rounding": lambda _: dethost.ArraySource(np.arange(20) + 1e-12 * host),
        "unsampled": lambda _: dethost.SequenceSource([list, collections.deque][host](range(9))),
        "unreadable": lambda _: dethost.SequenceSource([{"x": 1}, [dict, Unreadable][host](x=1)]),
    }
    found = {}
    for name, make in makers.items():
        handler = logging.handlers.BufferingHandler(100)
        logging.getLogger("absl").addHandler(handler)
        with tempfile.TemporaryDirectory() as folder:
            try:
                dethost.Loader(make(folder), global_batch_size=2, seed=0).iterate()
                found[name] = " ".join(record.getMessage() for record in handler.buffer)
            except dethost.errors.AgreementError as error:
                found[name] = str(error)
        logging.getLogger("absl").removeHandler(handler)
    return found


@pytest.fixture(scope="module")
def two_hosts():
    def work():
        parts = feed_every_sharding, feed_host_shares, disagree, differ_in_shape, differ_in_data
        return {part.__name__: part() for part in parts}

    results = run_on_cluster(work, host_count=2, devices_per_host=2)
    return {name: [result[name] for result in results] for name in results[0]}


@pytest.mark.parametrize("name", SHARDINGS)
def test_each_host_reads_just_the_rows_that_its_devices_hold(two_hosts, name):
    plan = dethost.Plan(13, global_batch_size=8, seed=0, num_epochs=1)
    first = ROWS_OF_HOST_0.get(name, list(range(8)))
    second = [row for row in range(8) if row not in first] or first
    for found, rows in zip(two_hosts["feed_every_sharding"], (first, second), strict=True):
        asked, steps = found[name]
        indices = [plan.indices(step)[rows].tolist() for step in range(2)]
        assert asked == sorted(index for of_step in indices for index in of_step if index >= 0)
        for data, of_step in zip(steps, indices, strict=True):
            assert data["rows"].tolist() == rows
            assert data["name"].tolist() == [str(index) if index >= 0 else "" for index in of_step]


@pytest.mark.parametrize("name", SHARDINGS)
def test_host_shares_feed_only_meshes_that_give_each_host_its_own_rows(two_hosts, name):
    for found in two_hosts["feed_host_shares"]:
        if name in ROWS_OF_HOST_0:
            assert found[name] == list(range(8))
        else:
            assert "Host shares cannot feed" in found[name]


def test_hosts_that_disagree_all_say_on_what(two_hosts):
    (first, seeds), (second, other_seeds) = two_hosts["disagree"]
    assert first == second
    assert set(first) == {"seed", "size", "batch", "step", "state", "bad state"}
    assert "seed is " in first["seed"] and "size is" not in first["seed"]
    assert "size is 20 on process 0, 21 on process 1" in first["size"]
    assert "global_batch_size is 4 on process 0, 5 on process 1" in first["batch"]
    for name in ("step", "state"):
        assert "start_step is 0 on process 0, 1 on process 1" in first[name]
    assert "saved with seed=1" in first["bad state"]
    assert seeds == other_seeds and seeds[0] != seeds[1]


def test_hosts_refuse_other_data_and_warn_where_they_cannot_be_sure(two_hosts):
    for found in two_hosts["differ_in_data"]:
        for name in ("files", "nested files", "integers"):
            assert found[name].startswith("The hosts disagree: they read other data")
        for name in ("paths", "rounding", "unsampled", "unreadable"):
            assert found[name].startswith("The hosts may read other data")
        assert found["copies"] == found["indexed copies"] == ""


def test_hosts_cannot_differ_in_shape_without_an_error(two_hosts):
    for found in two_hosts["differ_in_shape"]:
        for name, step in [("trimmed", 0), ("trimmed later", 1), ("only real", 0)]:
            assert re.search(rf"step {step}.*int32\[2\].*host 0.*int32\[8\].*host 1", found[name])
        shapes, (warning,) = found["trimmed alike"]
        assert shapes == [(4, 2), (4, 8)] and "makes every host's rows" in warning
        assert found["fixed"] == ([(4, 7)], [])
        for name in ("other arrays", "other functions", "shares"):
            assert re.search("The hosts disagree.*shape.*process 0.*process 1", found[name])
        assert "jax_enable_x64 is false on process 0" in found["other precision"]
        (warning,) = found["shares later"][1]
        assert "Unless every host's batch changed alike" in warning
    assert "int32[4]" in two_hosts["differ_in_shape"][1]["rarely"]


def test_hosts_with_unequal_numbers_of_devices():
    code = """if True:
        import sys, jax, numpy as np, dethost
        address, host = sys.argv[1], int(sys.argv[2])
        jax.config.update("jax_num_cpu_devices", 1 + 2 * host)
        jax.config.update("jax_transfer_guard", "disallow")
        jax.distributed.initialize(
            address, 2, host, coordinator_bind_address=address,
            cluster_detection_method="deactivate")
        rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ["data"]), jax.P("data"))
        loader = dethost.Loader(
            dethost.ArraySource(np.arange(9)), global_batch_size=4, seed=dethost.shared_seed(),
            shuffle=False, batch_fn=dethost.numpy_fn(lambda batch: batch + 1))
        shards = next(loader.iterate(sharding=rows)).addressable_shards
        print("rows", [jax.device_get(shard.data).item() for shard in shards])
    """
    command = [sys.executable, "-P", "-c", code, free_address()]
    options = {"env": {**os.environ, "no_proxy": "127.0.0.1", "XLA_FLAGS": ""}, "text": True}
    with subprocess.Popen([*command, "1"], stdout=subprocess.PIPE, **options) as second:
        try:
            first = subprocess.run([*command, "0"], capture_output=True, timeout=200, **options)
            assert "rows [1]" in first.stdout, first.stderr
            assert "rows [2, 3, 4]" in second.communicate(timeout=60)[0]
        finally:
            second.kill()


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def test_a_host_that_never_arrives_gives_a_timeout_and_a_prompt_exit():
    code = """if True:
        import sys, time, jax, dethost
        address, host = sys.argv[1], int(sys.argv[2])
        jax.distributed.initialize(
            address, 2, host, coordinator_bind_address=address,
            cluster_detection_method="deactivate")
        jax.devices()
        time.sleep(3600 * host)
        options = dethost.LoaderOptions(agreement_timeout=1)
        source = dethost.SequenceSource(range(9))
        dethost.Loader(source, global_batch_size=2, seed=0, options=options).iterate()
    """
    command = [sys.executable, "-P", "-c", code, free_address()]
    environment = {**os.environ, "no_proxy": "127.0.0.1"}
    with subprocess.Popen([*command, "1"], env=environment, stderr=subprocess.DEVNULL) as late:
        try:
            # JAX's own shutdown would wait for 300 s.
            result = subprocess.run(
                [*command, "0"], env=environment, capture_output=True, timeout=100
            )
        finally:
            late.kill()
    assert result.returncode == 1
    assert b"timed out after 1 s: at least one never arrived" in result.stderr


def train(folder, data_dir, die_at=None):
    """Trains to step 12 from the latest checkpoint, and evaluates."""
    import jax.numpy as jnp
    import orbax.checkpoint as ocp

    from dethost.checkpoint import IteratorRestore, IteratorSave

    mesh = Mesh(jax.devices(), ["data"])
    rows, everywhere = NamedSharding(mesh, P("data")), NamedSharding(mesh, P())
    noisy = dethost.numpy_fn(
        lambda e, rng: {"x": e["x"] / 1000 + rng.normal(0, 0.1, 3), "y": e["label"]}
    )
    source = dethost.TfdsSource(data_dir, "train[:100]")
    loader = dethost.Loader(source, global_batch_size=16, seed=0, preprocess_fn=noisy)

    @functools.partial(jax.jit, out_shardings=everywhere)
    def step(state, batch):
        def loss_of(w):
            return jnp.mean((jnp.tanh(batch["x"] @ w).sum(1) - batch["y"]) ** 2)

        loss, gradient = jax.value_and_grad(loss_of)(state["w"])
        return {"w": state["w"] - 0.05 * gradient}, loss

    state = jax.jit(
        lambda: {"w": jax.random.normal(jax.random.key(0), (3, 8))}, out_shardings=everywhere
    )()
    losses = {}
    with ocp.CheckpointManager(folder) as manager, loader.iterate(sharding=rows) as batches:
        if manager.latest_step() is not None:
            wanted = {"state": ocp.args.StandardRestore(state), "data": IteratorRestore(batches)}
            state = manager.restore(manager.latest_step(), args=ocp.args.Composite(**wanted))[
                "state"
            ]
        for batch in itertools.islice(batches, 12 - batches.step):
            state, loss = step(state, batch)
            losses[batches.step] = np.asarray(loss).tobytes()
            if die_at and batches.step == 5:
                items = {"state": ocp.args.StandardSave(state), "data": IteratorSave(batches)}
                manager.save(5, args=ocp.args.Composite(**items))
            if batches.step == die_at:
                manager.wait_until_finished()
                os.kill(os.getpid(), signal.SIGKILL)
    test = dethost.Loader(
        dethost.TfdsSource(data_dir, "test"), global_batch_size=8, shuffle=False, num_epochs=1
    )
    count = jax.jit(
        lambda b: jnp.zeros(17, int).at[b["id"]].add(b["mask"]), out_shardings=everywhere
    )
    seen = sum(np.asarray(count(batch)) for batch in test.iterate(sharding=rows))
    return losses, np.asarray(state["w"]).tobytes(), seen.tolist()


@pytest.mark.timeout(900)
def test_a_killed_job_resumes_bit_for_bit_on_other_topologies(small, tmp_path):
    data_dir = small.data_dir
    go_on = functools.partial(train, tmp_path / "killed", data_dir)

    def run(job, hosts):
        return run_on_cluster(job, host_count=hosts, devices_per_host=4 // hosts, timeout=400)

    def whole_and_then_killed():
        whole = train(tmp_path / "whole", data_dir)
        (tmp_path / f"whole-{jax.process_index()}").write_bytes(pickle.dumps(whole))
        go_on(die_at=8)

    with pytest.raises(AssertionError, match="killed by SIGKILL"):
        run(whole_and_then_killed, 2)
    losses, weights, seen = pickle.loads((tmp_path / "whole-0").read_bytes())
    assert (len(set(losses.values())), seen) == (12, [1] * 17)
    rest = {step: loss for step, loss in losses.items() if step > 5}
    for hosts in (1, 4):
        assert run(go_on, hosts) == [(rest, weights, seen)] * hosts


def is_running(pid):
    return os.path.exists(f"/proc/{pid}")


def test_a_failure_is_reported_with_its_traceback_and_nothing_is_left(tmp_path):
    def fail_on_one():
        (tmp_path / str(os.getpid())).touch()
        if jax.process_index() == 1:
            raise KeyError("only here")
        time.sleep(3600)

    with pytest.raises(AssertionError, match=r"(?s)Process 1 failed.*in fail_on_one.*only here"):
        run_on_cluster(fail_on_one, host_count=2)
    assert {is_running(path.name) for path in tmp_path.iterdir()} == {False}


def test_a_timeout_shows_where_each_process_was():
    with pytest.raises(
        TimeoutError, match=r"(?s)Processes \[0\] timed out.*most recent call first"
    ):
        run_on_cluster(lambda: time.sleep(3600), host_count=1, timeout=8)
