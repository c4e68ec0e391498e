"""The hosts of a job: which one this is, and whether all of them mean the same batches."""

import atexit
import hashlib
import json
import os
import secrets
import sys
import threading
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from typing import Any

import numpy as np

from dethost.errors import AgreementError
from dethost.util import arguments
from dethost.util.lazy import jax

TIMEOUT = 300

# Each host sends a table with one entry for each field: a digest, and then the start of the text.
# An allgather of unequal sizes aborts the process, so later versions must keep these.
_MAX_FIELDS = 32
_DIGEST_BYTES = 16
_TEXT_BYTES = 176

_MAX_LISTED_VALUES = 8
_MAX_LISTED_HOSTS = 16


def resolve_host(host_id: Any, host_count: Any) -> tuple[int, int]:
    """Returns the host id and count, asking JAX for whichever is None."""
    return arguments.host(
        jax.process_index() if host_id is None else host_id,
        jax.process_count() if host_count is None else host_count,
    )


def has_peers() -> bool:
    """Whether the job has other hosts."""
    return bool(jax.process_count() > 1)


def compare(
    fields: Mapping[str, Any], timeout: float = TIMEOUT, tolerated: Collection[str] = ()
) -> dict[str, str]:
    """Raises the same `AgreementError` on every host, unless all of them pass the same values.

    All hosts must call it, with the same names in the same order, and values that JSON can hold.
    If only fields in `tolerated` differ, it returns a description of each.
    """
    tables = _allgather(fields, timeout)
    problems = {}
    for number, name in enumerate(fields):
        hosts_by_entry: dict[bytes, list[int]] = {}
        for host, table in enumerate(tables):
            hosts_by_entry.setdefault(table[number].tobytes(), []).append(host)
        if len(hosts_by_entry) > 1:
            problems[name] = _describe_difference(name, hosts_by_entry)
    refused = [text for name, text in problems.items() if name not in tolerated]
    if not refused:
        return problems
    hint = " In particular, do not fold the host id into the seed." if "seed" in problems else ""
    raise AgreementError(
        "The hosts disagree, so their rows would not form one batch: "
        f"{'; '.join(refused)}. Give every host the same values.{hint}"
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
    tables = _allgather({"seed": f"fresh seed {seed}"}, TIMEOUT)
    text = _text_of(tables[0, 0].tobytes())
    if not text.startswith('"fresh seed '):
        raise AgreementError("Host 0 did not call shared_seed() here. All hosts must call it.")
    return int(text.strip('"').split()[-1])


def _describe_difference(name: str, hosts_by_entry: dict[bytes, list[int]]) -> str:
    listed = list(hosts_by_entry.items())[:_MAX_LISTED_VALUES]
    if len({_text_of(entry) for entry in hosts_by_entry}) == 1:
        groups = " and ".join(_describe_hosts(hosts) for _, hosts in listed)
        return (
            f"{name} differs between {groups}, past the first {_TEXT_BYTES} bytes. To see "
            "where, compare each host's loader.iterate(host_id=0, host_count=1).get_state()"
        )
    values = [f"{_text_of(entry)} on {_describe_hosts(hosts)}" for entry, hosts in listed]
    if len(hosts_by_entry) > len(listed):
        values.append("...")
    return f"{name} is {', '.join(values)}"


def _describe_hosts(hosts: list[int]) -> str:
    listed = arguments.format_list(hosts, _MAX_LISTED_HOSTS)
    return f"process {listed}" if len(hosts) == 1 else f"processes {listed}"


def _encode(fields: Mapping[str, Any]) -> np.ndarray:
    assert len(fields) <= _MAX_FIELDS
    table = np.zeros((_MAX_FIELDS, _DIGEST_BYTES + _TEXT_BYTES), np.uint8)
    for row, value in zip(table, fields.values(), strict=False):
        text = json.dumps(value, sort_keys=True).encode()
        entry = hashlib.sha256(text).digest()[:_DIGEST_BYTES] + text[:_TEXT_BYTES]
        row[: len(entry)] = np.frombuffer(entry, np.uint8)
    return table


def _text_of(entry: bytes) -> str:
    return entry[_DIGEST_BYTES:].rstrip(b"\0").decode(errors="replace")


def _allgather(fields: Mapping[str, Any], timeout: float) -> np.ndarray:
    """Returns every host's table, in the order of the hosts."""
    table = _encode(fields)
    result: Future[np.ndarray] = Future()

    def gather() -> None:
        try:
            result.set_result(_gather_through_devices(table))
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
    outcome = f"failed ({failure})" if failure else f"timed out after {timeout:g} s"
    raise AgreementError(
        f"On process {jax.process_index()}, waiting for all {jax.process_count()} processes to "
        f"compare their settings {outcome}: at least one never arrived. Every process must call "
        "iterate, set_state, to_global and shared_seed in the same order. To iterate on one alone, "
        "pass host_id and host_count. To wait longer, raise LoaderOptions.agreement_timeout."
    ) from failure


def _gather_through_devices(table: np.ndarray) -> np.ndarray:
    """Every device sends its host's table, since JAX's allgather needs equal device counts."""
    devices = jax.devices()
    mesh = jax.sharding.Mesh(np.array(devices), ["devices"])
    sharded = jax.NamedSharding(mesh, jax.P("devices"))
    replicated = jax.NamedSharding(mesh, jax.P())
    shape = (len(devices), *table.shape)
    with jax.transfer_guard("allow"):
        array = jax.make_array_from_callback(shape, sharded, lambda _: table[None])
        array = jax.jit(_identity, out_shardings=replicated)(array)
        tables = np.asarray(array.addressable_data(0))
    _, first_devices = np.unique([device.process_index for device in devices], return_index=True)
    return tables[first_devices]


def _identity(array: Any) -> Any:
    return array


def _exit_without_peers() -> None:
    """Skips JAX's shutdown, which would wait minutes for the host that never arrived."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)
