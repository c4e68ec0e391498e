"""A real `jax.distributed` cluster on this machine."""

import contextlib
import functools
import inspect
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
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import cloudpickle

from dethost.errors import ArgumentTypeError, Error
from dethost.util import arguments

T = TypeVar("T")

_LOG_TAIL = 4000


class ClusterError(Error, AssertionError):
    """A process of a local cluster failed."""


class ClusterTimeoutError(ClusterError, TimeoutError):
    """A local cluster did not finish in time."""


def run_on_cluster(
    function: Callable[[], T], *, host_count: int, devices_per_host: int = 1, timeout: float = 120
) -> list[T]:
    """Calls a function in each process of a local cluster of CPU devices, and returns the results.

    Nothing is left running afterwards, whatever happens.

    Args:
        function: Takes no arguments, and asks JAX which process it is in. It may be a lambda or
            a closure. It and its results travel by cloudpickle, so return NumPy arrays rather
            than global ones.
        host_count: The number of processes.
        devices_per_host: The number of devices of each.
        timeout: The seconds that all of it may take, start-up included.

    Raises:
        AssertionError: If a process fails, with its traceback, or on a timeout, with the place
            where each one was.
    """
    count = arguments.integer("host_count", host_count, least=1, most=256)
    devices = arguments.integer("devices_per_host", devices_per_host, least=1, most=256)
    seconds = arguments.seconds("timeout", timeout)
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as running:
        folder = pathlib.Path(name)
        (folder / "function").write_bytes(_pickled(function))
        settings = [folder, _free_port(), count, devices]
        processes = [
            running.enter_context(_process(folder, host, settings)) for host in range(count)
        ]
        return _results(folder, processes, seconds)


def _pickled(function: Any) -> bytes:
    if not callable(function):
        raise ArgumentTypeError(f"run_on_cluster needs a function, not {function!r:.80}.")
    inner = function.func if isinstance(function, functools.partial) else function
    module = inspect.getmodule(inner)
    # A test runner may have imported the function's module under a name that only it can find.
    by_value = module is not None and module.__name__.split(".")[0] not in (
        "jax",
        "dethost",
        "builtins",
    )
    by_value = by_value and module.__name__ not in cloudpickle.list_registry_pickle_by_value()  # type: ignore[union-attr]
    if by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(function))
    except (pickle.PicklingError, TypeError) as error:
        raise ArgumentTypeError(
            f"The function cannot be sent to other processes: {error}. Make sources, loaders and "
            "meshes inside it."
        ) from error
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def _environment() -> dict[str, str]:
    # Behind a proxy, the processes would look for each other there.
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    flags = re.sub(
        r"--xla_force_host_platform_device_count=\d+", "", environment.get("XLA_FLAGS", "")
    )
    paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
    return {**environment, "XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu", "PYTHONPATH": paths}


@contextlib.contextmanager
def _process(folder: pathlib.Path, host: int, settings: Sequence[object]) -> Any:
    command = [
        sys.executable,
        "-u",
        "-P",
        "-m",
        "dethost.testing.host",
        *map(str, [*settings, host]),
    ]
    with (
        (folder / f"{host}.log").open("wb") as log,
        subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=_environment(),
            start_new_session=True,
        ) as process,
    ):
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


def _results(
    folder: pathlib.Path, processes: Sequence["subprocess.Popen[bytes]"], seconds: float
) -> list[Any]:
    def log(host: int) -> str:
        return (folder / f"{host}.log").read_text(errors="replace")[-_LOG_TAIL:]

    deadline = time.monotonic() + seconds
    results = [folder / f"{host}.result" for host in range(len(processes))]
    while waiting := [host for host, result in enumerate(results) if not result.exists()]:
        for host in waiting:
            # A death comes first: the errors of the others only follow from it.
            if (status := processes[host].poll()) is not None and not results[host].exists():
                how = (
                    f"was killed by {signal.Signals(-status).name}"
                    if status < 0
                    else f"exited with status {status}"
                )
                raise ClusterError(f"Process {host} {how}. Its output ends:\n{log(host)}")
        if failures := sorted(folder.glob("*.error")):
            reports = (f"Process {path.stem} failed:\n{path.read_text()}" for path in failures)
            raise ClusterError("\n".join(reports))
        if time.monotonic() > deadline:
            for host in waiting:
                processes[host].send_signal(signal.SIGUSR1)  # It then prints its stack.
            time.sleep(0.5)
            places = "\n".join(f"Process {host}:\n{log(host)}" for host in waiting)
            raise ClusterTimeoutError(
                f"Processes {waiting} timed out after {seconds:g} s.\n{places}"
            )
        time.sleep(0.05)
    return [pickle.loads(result.read_bytes()) for result in results]
