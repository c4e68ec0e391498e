"""The program that each process of `run_on_cluster` runs."""

import faulthandler
import os
import pathlib
import pickle
import signal
import sys
import threading
import traceback

import cloudpickle

from dethost.storage.local import LocalStore
from dethost.util.lazy import jax


def _end_with_parent() -> None:
    """Kills this process group once the parent has closed its end of the standard input."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)


def main(folder: str, port: str, host_count: str, devices: str, host: str) -> None:
    faulthandler.register(signal.SIGUSR1)
    watcher = threading.Thread(target=_end_with_parent, daemon=True)
    watcher.start()
    try:
        jax.config.update("jax_num_cpu_devices", int(devices))
        jax.distributed.initialize(
            coordinator_address=f"127.0.0.1:{port}",
            coordinator_bind_address=f"127.0.0.1:{port}",
            num_processes=int(host_count),
            process_id=int(host),
            cluster_detection_method="deactivate",
        )
        jax.devices()  # All processes take part in this, also one whose function never uses JAX.
        function = pickle.loads(pathlib.Path(folder, "function").read_bytes())
        outcome = cloudpickle.dumps(function())
        suffix = "result"
    except BaseException:
        outcome = traceback.format_exc().encode()
        suffix = "error"
    LocalStore().write(f"{folder}/{host}.{suffix}", [outcome])
    # Leaving now would take the coordinator from processes that are still at work.
    watcher.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
