"""Which host this is."""

import atexit
import hashlib
import json
import os
import secrets
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

import numpy as np

from dethost.errors import AgreementError
from dethost.util import arguments
from dethost.util.lazy import jax


def resolve_host(host_id: Any, host_count: Any) -> tuple[int, int]:
    """Returns the host id and count, asking JAX for whichever is None."""
    return arguments.host(
        jax.process_index() if host_id is None else host_id,
        jax.process_count() if host_count is None else host_count,
    )


# Fixed, since an allgather of unequal lengths aborts the process. Later versions must keep them.
_FIELDS, _DIGEST_BYTES, _TEXT_BYTES = 24, 16, 176
TIMEOUT = 300


def has_peers() -> bool:
    return bool(jax.process_count() > 1)


def compare(fields: Mapping[str, Any], timeout: float = TIMEOUT) -> None:
    """Raises the same error on every host, unless all of them pass the same values."""
    gathered = _allgather(fields, timeout)
    problems = []
    for number, name in enumerate(fields):
        holders: dict[bytes, list[int]] = {}
        for host, own in enumerate(gathered):
            holders.setdefault(own[number].tobytes(), []).append(host)
        if len({_text(row) for row in holders}) == 1 < len(holders):
            groups = " and ".join(map(_hosts, list(holders.values())[:8]))
            problems.append(
                f"{name} differs between {groups}, past the first {_TEXT_BYTES} bytes. To see "
                "where, compare each host's loader.iterate(host_id=0, host_count=1).get_state()"
            )
        elif len(holders) > 1:
            values = [f"{_text(row)} on {_hosts(hosts)}" for row, hosts in holders.items()]
            problems.append(f"{name} is {', '.join(values[:8])}{', ...' * (len(values) > 8)}")
    if problems:
        is_of_seed = any(problem.startswith("seed ") for problem in problems)
        hint = " In particular, do not fold the host id into the seed." * is_of_seed
        raise AgreementError(
            f"The hosts disagree, so their rows would not form one batch: {'; '.join(problems)}. "
            f"Give every host the same values.{hint}"
        )


def shared_seed() -> int:
    """Returns a fresh seed, the same on every host. All hosts must call it.

    Log it, since a run can be repeated or resumed only with its seed.

    >>> 0 <= shared_seed() < 2**32
    True
    """
    seed = secrets.randbits(32)
    if not has_peers():
        return seed
    text = _text(_allgather({"seed": f"fresh seed {seed}"}, TIMEOUT)[0, 0].tobytes())
    if not text.startswith('"fresh seed '):
        raise AgreementError("Host 0 did not call shared_seed() here. All hosts must call it.")
    return int(text.strip('"').split()[-1])


def _text(row: bytes) -> str:
    return row[_DIGEST_BYTES:].rstrip(b"\0").decode(errors="replace")


def _hosts(hosts: list[int]) -> str:
    listed = ", ".join(map(str, hosts[:16])) + f" and {len(hosts) - 16} more" * (len(hosts) > 16)
    return f"process {listed}" if len(hosts) == 1 else f"processes {listed}"


def _allgather(fields: Mapping[str, Any], timeout: float) -> np.ndarray:
    """Returns, for each host and field, a digest of the value and the beginning of its text."""
    own = np.zeros((_FIELDS, _DIGEST_BYTES + _TEXT_BYTES), np.uint8)
    for row, value in zip(own, fields.values(), strict=False):
        text = json.dumps(value, sort_keys=True).encode()
        content = hashlib.sha256(text).digest()[:_DIGEST_BYTES] + text[:_TEXT_BYTES]
        row[: len(content)] = np.frombuffer(content, np.uint8)
    result: Future[np.ndarray] = Future()

    def gather() -> None:
        try:
            result.set_result(_from_each_host(own))
        except Exception as error:
            result.set_exception(error)

    # The call has no timeout and cannot be cancelled, so it gets a thread that can be left behind.
    thread = threading.Thread(target=gather, name="dethost-agreement", daemon=True)
    thread.start()
    thread.join(timeout)
    if result.done() and result.exception() is None:
        return result.result()
    atexit.register(_exit_without_peers)
    failure = result.exception() if result.done() else None
    what = f"failed ({failure})" if failure else f"timed out after {timeout:g} s"
    raise AgreementError(
        f"On process {jax.process_index()}, waiting for all {jax.process_count()} processes to "
        f"compare their settings {what}: at least one never arrived. Every process must call "
        "iterate, set_state, to_global and shared_seed in the same order. To iterate on one alone, "
        "pass host_id and host_count. To wait longer, raise LoaderOptions.agreement_timeout."
    ) from failure


def _from_each_host(own: np.ndarray) -> np.ndarray:
    # Through every device, since JAX's own gathering needs as many of them on each host.
    devices = jax.devices()
    mesh = jax.sharding.Mesh(np.array(devices), ["devices"])
    apart, everywhere = (jax.NamedSharding(mesh, spec) for spec in (jax.P("devices"), jax.P()))
    with jax.transfer_guard("allow"):
        array = jax.make_array_from_callback((len(devices), *own.shape), apart, lambda _: own[None])
        gathered = np.asarray(jax.jit(_same, out_shardings=everywhere)(array).addressable_data(0))
    _, firsts = np.unique([device.process_index for device in devices], return_index=True)
    return gathered[firsts]


def _same(array: Any) -> Any:
    return array


def _exit_without_peers() -> None:
    """Skips JAX's shutdown, which would wait minutes for the host that never arrived."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)
