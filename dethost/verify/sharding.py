"""Checks that hosts divide the examples soundly, from their batches alone."""

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dethost.errors import ArgumentError
from dethost.util import arguments
from dethost.verify.batches import (
    NOTHING,
    PAD_CURE,
    MakeBatches,
    features_of,
    finite,
    unequal_forms,
)
from dethost.verify.contents import Copy, copy_of, digest, fields_of, outline_of, plain_array
from dethost.verify.findings import Finding, listed, named_hosts, unequal_counts

Key: TypeAlias = str | int | Callable[[Any], Any]

_SEED = "Seed every shuffle, and draw random numbers only from each example's key."


class _Seen(NamedTuple):
    outline: Copy
    digest: bytes
    rows: int
    ids: list[Hashable]


def _all_ids(batch: Any, key: Key) -> np.ndarray:
    try:
        return plain_array(key(batch) if callable(key) else _feature(batch, key))
    except (AttributeError, LookupError, TypeError) as error:
        raise ArgumentError(
            f"key={key!r} finds no ids in a batch with the features {list(fields_of(batch))}. Name "
            "one of them, or pass a function from a batch to its ids."
        ) from error


def _feature(batch: Any, key: str | int) -> Any:
    try:
        return batch[key]
    except (LookupError, TypeError):
        fields = fields_of(batch)
        if isinstance(key, int) and not isinstance(batch, Mapping):
            return list(fields.values())[key]
        return fields[str(key)] if str(key) in fields else getattr(batch, str(key))


def _mask(batch: Any, mask_key: str | None, ids: np.ndarray) -> np.ndarray | None:
    if mask_key is None:
        return None
    if isinstance(batch, Mapping):
        return None if batch.get(mask_key) is None else plain_array(batch[mask_key]).astype(bool)
    is_triple = type(batch) in (tuple, list) and len(batch) == 3
    found = batch[2] if is_triple else fields_of(batch).get(mask_key)
    mask = copy_of(found)
    if not isinstance(mask, np.ndarray) or mask.dtype == object:
        return None
    if is_triple and mask.dtype != bool:
        return None
    # In a list or an object, what has no flag for each id may well be a mask of tokens.
    fits = ids.shape[: mask.ndim] == mask.shape or ids.size == mask.size
    return mask.astype(bool) if type(batch) is tuple or (mask.ndim and fits) else None


def _real_ids(
    ids: np.ndarray, real: np.ndarray | None, key: Key, mask_key: str | None
) -> list[Hashable]:
    if real is None:
        return list(ids.reshape(-1).tolist())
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
        copy, ids = copy_of(batch), _all_ids(batch, key)
        mask = _mask(batch, mask_key, ids)
        rows = len(np.atleast_1d(ids if mask is None else mask))
        real = _real_ids(ids, mask, key, mask_key)
        seen.append(_Seen(outline_of(copy), digest(copy), rows, real))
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
    batches = [seen for own in hosts for seen in own]
    holds_rows = functools.partial(_are_ragged_rows, [seen.rows for seen in batches])
    features = list(features_of([seen.outline for seen in batches], holds_rows))
    starts = [0, *itertools.accumulate(map(len, hosts))]
    for step in range(max(map(len, hosts))):
        places = {host: starts[host] + step for host, own in enumerate(hosts) if step < len(own)}
        for name, arrays in features:
            on_hosts = {host: arrays[place] for host, place in places.items()}
            if findings := unequal_forms(step, name, on_hosts):
                return findings
    return []


def _are_ragged_rows(row_counts: Sequence[int], lists: Sequence[Copy]) -> bool:
    """Whether each batch's list has an item for each row, and the items may vary in shape."""
    pairs = [(items, n) for items, n in zip(lists, row_counts, strict=True) if items is not None]
    if not all(isinstance(items, list) and len(items) == rows for items, rows in pairs):
        return False
    # A batch `[x, y]` of two rows has that length too, but `x` then always has two rows.
    for place in range(min(rows for _, rows in pairs)):
        if all(_has_rows(items[place], rows) for items, rows in pairs):
            return False
    return any(len(set(map(digest, items))) > 1 for items, _ in pairs)


def _has_rows(outline: Copy, rows: int) -> bool:
    if isinstance(outline, dict):
        return bool(outline) and all(_has_rows(field, rows) for field in outline.values())
    return isinstance(outline, np.ndarray) and outline.shape[:1] == (rows,)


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
    if expected is None and not places:
        return [NOTHING]
    findings = []
    if repeated := [id_ for id_, own in places.items() if len(own) > max(wanted[id_], 1)]:
        found = listed(
            f"{id_!r} ({named_hosts(host for host, _ in places[id_])})" for id_ in repeated
        )
        hint = "Shuffle with one seed, then give each host examples of its own, and mask filler."
        findings.append(Finding("overlap", f"These ids are seen twice or more: {found}.", hint))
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
            if not one or not other or one.digest != other.digest:
                ids = [listed(seen.ids) if seen else "no batch" for seen in (one, other)]
                what = "other values" if ids[0] == ids[1] else f"ids {ids[0]}, then {ids[1]}"
                message = f"A second run differs on host {host} at step {step}: {what}."
                return [Finding("not repeatable", message, _SEED)]
    return []
