"""A real `jax.distributed` cluster on this machine.

The parent and its processes share a temporary folder. The parent writes `function`, and process N
writes `N.log`, and at its end `N.result` or `N.error`. The processes run `cluster_process.py`.
"""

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
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import cloudpickle

from dethost.errors import ArgumentTypeError, Error
from dethost.util import arguments

T = TypeVar("T")
_Process: TypeAlias = "subprocess.Popen[bytes]"

_LOG_TAIL_CHARS = 4000
# Every process can import these, so their functions are pickled by name.
_IMPORTABLE_PACKAGES = ("jax", "dethost", "builtins")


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
        (folder / "function").write_bytes(_pickle_function(function))
        port = _free_port()
        processes = [
            running.enter_context(_start_process(folder, port, count, devices, host))
            for host in range(count)
        ]
        return _wait_for_results(folder, processes, seconds)


def _pickle_function(function: Any) -> bytes:
    if not callable(function):
        raise ArgumentTypeError(f"run_on_cluster needs a function, not {function!r:.80}.")
    inner = function.func if isinstance(function, functools.partial) else function
    module = inspect.getmodule(inner)
    with contextlib.ExitStack() as stack:
        # A test runner may have imported the function's module under a name that only it can find.
        if module is not None and _needs_registering(module.__name__):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return bytes(cloudpickle.dumps(function))
        except (pickle.PicklingError, TypeError) as error:
            raise ArgumentTypeError(
                f"The function cannot be sent to other processes: {error}. Make sources, loaders "
                "and meshes inside it."
            ) from error


def _needs_registering(module_name: str) -> bool:
    """Whether this is a user's module that cloudpickle does not yet pickle by value."""
    if module_name.split(".")[0] in _IMPORTABLE_PACKAGES:
        return False
    return module_name not in cloudpickle.list_registry_pickle_by_value()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def _environment() -> dict[str, str]:
    # Behind a proxy, the processes would look for each other there.
    environment = {
        name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")
    }
    xla_flags = environment.get("XLA_FLAGS", "")
    environment["XLA_FLAGS"] = re.sub(r"--xla_force_host_platform_device_count=\d+", "", xla_flags)
    environment["JAX_PLATFORMS"] = "cpu"
    environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(path) for path in sys.path)
    return environment


@contextlib.contextmanager
def _start_process(
    folder: pathlib.Path, port: int, host_count: int, devices: int, host: int
) -> Iterator[_Process]:
    """Starts one host, and on exit kills it with all that it has started."""
    command = [sys.executable, "-u", "-P", "-m", "dethost.testing.cluster_process"]
    command += map(str, [folder, port, host_count, devices, host])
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


def _wait_for_results(
    folder: pathlib.Path, processes: Sequence[_Process], seconds: float
) -> list[Any]:
    deadline = time.monotonic() + seconds
    results = [folder / f"{host}.result" for host in range(len(processes))]
    while waiting := [host for host, result in enumerate(results) if not result.exists()]:
        # A death comes first: the errors of the others only follow from it.
        for host in waiting:
            status = processes[host].poll()
            if status is not None and not results[host].exists():
                raise ClusterError(
                    f"Process {host} {_describe_exit(status)}. Its output ends:\n"
                    f"{_log_tail(folder, host)}"
                )
        failures = sorted(folder.glob("*.error"))
        if failures:
            reports = (f"Process {path.stem} failed:\n{path.read_text()}" for path in failures)
            raise ClusterError("\n".join(reports))
        if time.monotonic() > deadline:
            for host in waiting:
                processes[host].send_signal(signal.SIGUSR1)  # It then prints its stack.
            time.sleep(0.5)
            stacks = "\n".join(f"Process {host}:\n{_log_tail(folder, host)}" for host in waiting)
            raise ClusterTimeoutError(
                f"Processes {waiting} timed out after {seconds:g} s.\n{stacks}"
            )
        time.sleep(0.05)
    return [pickle.loads(result.read_bytes()) for result in results]


def _describe_exit(status: int) -> str:
    if status < 0:
        return f"was killed by {signal.Signals(-status).name}"
    return f"exited with status {status}"


def _log_tail(folder: pathlib.Path, host: int) -> str:
    return (folder / f"{host}.log").read_text(errors="replace")[-_LOG_TAIL_CHARS:]
