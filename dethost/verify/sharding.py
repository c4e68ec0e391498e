"""Checks that hosts divide the examples soundly, from their batches alone."""

import collections
import hashlib
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dethost import arguments
from dethost.errors import ArgumentError
from dethost.transform.columns import as_array
from dethost.trees import Tree
from dethost.verify.batches import PAD_CURE, MakeBatches, content, finite, leaves_of
from dethost.verify.findings import Finding, listed, named_hosts, unequal_counts

Key: TypeAlias = str | int | Callable[[Any], Any]

_SEED = "Seed every shuffle, and draw random numbers only from each example's key."


class _Seen(NamedTuple):
    form: dict[str, str]
    digest: bytes
    ids: list[Hashable]


def _ids(batch: Tree, key: Key, mask_key: str | None) -> list[Hashable]:
    try:
        ids = as_array(key(batch) if callable(key) else batch[key])
    except (KeyError, IndexError, TypeError) as error:
        raise ArgumentError(
            f"key={key!r} finds no ids in a batch with the features {list(leaves_of(batch))}. Name "
            "one of them, or pass a function from a batch to its ids."
        ) from error
    mask = None
    if isinstance(batch, Mapping):
        mask = batch.get(mask_key)
    elif mask_key is not None and type(batch) is tuple and len(batch) == 3:
        mask = batch[2] if as_array(batch[2]).dtype == bool else None
    if mask is None:
        return list(ids.reshape(-1).tolist())
    real = np.asarray(mask, bool)
    if ids.shape[: real.ndim] != real.shape:
        if callable(key) and ids.size == real.sum():  # The function left the filler out itself.
            return list(ids.reshape(-1).tolist())
        if ids.size != real.size:
            raise ArgumentError(
                f"The ids have the shape {ids.shape} and {mask_key!r} has {real.shape}, so that is "
                "no mask of rows. Pass the right mask_key, or None."
            )
        ids = ids.reshape(real.shape)
    rows = ids[real].reshape(real.sum(), ids.size // max(real.size, 1)).tolist()
    return [row[0] if len(row) == 1 else tuple(row) for row in rows]


def _play(batches: Iterable[Any], key: Key, mask_key: str | None) -> list[_Seen]:
    seen = []
    for batch in finite(batches):
        leaves = leaves_of(batch)
        form = {name: f"{leaf.dtype}{list(leaf.shape)}" for name, leaf in leaves.items()}
        digest = hashlib.sha256(b"".join(map(content, leaves.values()))).digest()
        seen.append(_Seen(form, digest, _ids(batch, key, mask_key)))
    return seen


def check_sharded(
    make_batches: MakeBatches,
    host_count: int,
    key: Key,
    expected: Iterable[Any] | None,
    mask_key: str | None,
) -> list[Finding]:
    count = arguments.integer("host_count", host_count, least=1, most=arguments.MAX_HOSTS)
    first, second = (
        [_play(make_batches(host, count), key, mask_key) for host in range(count)] for _ in range(2)
    )
    return [
        *unequal_counts(map(len, first), PAD_CURE),
        *_unequal_forms(first),
        *_coverage(first, expected),
        *_unrepeatable(first, second),
    ]


def _unequal_forms(hosts: Sequence[Sequence[_Seen]]) -> list[Finding]:
    for step, batches in enumerate(itertools.zip_longest(*hosts)):
        present = {host: seen.form for host, seen in enumerate(batches) if seen}
        for name in sorted({name for form in present.values() for name in form}):
            holders = collections.defaultdict(list)
            for host, form in present.items():
                holders[form.get(name, "absent")].append(host)
            if len(holders) > 1:
                found = listed(f"{form} on {named_hosts(own)}" for form, own in holders.items())
                message = f"At step {step}, the feature {name!r} is {found}."
                cure = "Pad partial batches and variable lengths to fixed shapes, of one dtype."
                return [Finding("differing shapes or dtypes", message, cure)]
    return []


def _hashable(value: Any) -> Hashable:
    plain = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(plain, bytes):  # TensorFlow gives strings as bytes.
        return plain.decode(errors="surrogateescape")
    result: Hashable = tuple(map(_hashable, plain)) if isinstance(plain, list | tuple) else plain
    return result


def _coverage(hosts: Sequence[Sequence[_Seen]], expected: Iterable[Any] | None) -> list[Finding]:
    places = collections.defaultdict(list)
    for host, batches in enumerate(hosts):
        for step, seen in enumerate(batches):
            for example in seen.ids:
                places[_hashable(example)].append((host, step))
    wanted = collections.Counter(map(_hashable, () if expected is None else expected))
    findings = []
    if repeated := [id_ for id_, own in places.items() if len(own) > max(wanted[id_], 1)]:
        found = listed(
            f"{id_!r} ({named_hosts(host for host, _ in places[id_])})" for id_ in repeated
        )
        cure = "Shuffle with one seed, then give each host examples of its own, and mask filler."
        findings.append(Finding("overlap", f"These ids are seen twice or more: {found}.", cure))
    if missing := [id_ for id_, times in wanted.items() if len(places.get(id_, ())) < times]:
        message = (
            f"No host yields {len(missing)} of the expected ids: {listed(map(repr, missing))}."
        )
        findings.append(Finding("missing", message, PAD_CURE))
    return findings


def _unrepeatable(
    first: Sequence[Sequence[_Seen]], second: Sequence[Sequence[_Seen]]
) -> list[Finding]:
    for host, runs in enumerate(zip(first, second, strict=True)):
        for step, (one, other) in enumerate(itertools.zip_longest(*runs)):
            if not one or not other or (one.form, one.digest) != (other.form, other.digest):
                ids = [listed(seen.ids) if seen else "no batch" for seen in (one, other)]
                what = "other values" if ids[0] == ids[1] else f"ids {ids[0]}, then {ids[1]}"
                message = f"A second run differs on host {host} at step {step}: {what}."
                return [Finding("not repeatable", message, _SEED)]
    return []
