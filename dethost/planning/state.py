"""Reading and comparing an iterator's state, whatever its order.

A state is a JSON object: a step, and all that the order up to that step depends on. Each order's
`StateCodec` says which fields those are.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from dethost.errors import ArgumentError, FormatError
from dethost.planning.subsets import is_digest_of

State: TypeAlias = dict[str, Any]

VERSION = 1
OTHER_ORDER_HINT = (
    "Make the loader as it was. iterate(start_step=...) would begin another order, which repeats "
    "examples that the run has seen and skips others. To go on with just the unseen ones, follow "
    "'Change the row length or the order' in docs/language-models.md."
)
# The kinds of the two orders whose states have no field "order".
SINGLE_SOURCE = "single source"
MIXTURE = "Mixture"
_MAX_DEPTH = 32


def parse(state: Any) -> State:
    """Returns a state of this version in plain JSON values. It may be given as JSON text."""
    if isinstance(state, str | bytes):
        try:
            state = json.loads(state.lstrip("\ufeff") if isinstance(state, str) else state)
        except (ValueError, RecursionError) as error:
            raise FormatError(f"The state is not valid JSON: {error}") from error
    if not isinstance(state, Mapping) or "version" not in state:
        raise FormatError(f"The state must be what get_state returned, not {state!r:.80}.")
    plain = {field: _as_json_value(value) for field, value in state.items()}
    check_version("state", plain["version"], VERSION)
    return plain


def _as_json_value(value: Any, depth: int = 0) -> Any:
    """Undoes a checkpoint library's conversion of numbers to arrays, and of lists to tuples."""
    if isinstance(value, Mapping) and depth < _MAX_DEPTH:
        return {key: _as_json_value(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple) and depth < _MAX_DEPTH:
        return [_as_json_value(item, depth + 1) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def check_version(kind: str, version: Any, known: int) -> None:
    """Refuses any stored thing, named by `kind`, whose format version is not the known one."""
    if type(version) is not int or version != known:
        raise FormatError(
            f"The {kind} has the format version {version!r:.40}, and this dethost reads version "
            f"{known}. If a newer dethost wrote it, upgrade dethost."
        )


def kind_of(state: State) -> str:
    """Returns the `Order.kind` of the order that wrote a state."""
    if "order" in state:
        return str(state["order"])
    return MIXTURE if "mixture" in state else SINGLE_SOURCE


def require(state: State, fields: Iterable[str]) -> None:
    """Refuses a state that lacks any of these fields."""
    missing = [field for field in fields if field not in state]
    if missing:
        raise FormatError(f"The state lacks {missing}. Pass all that get_state returned.")


def refuse_difference(field: str, saved: Any, current: Any) -> None:
    """Refuses a state whose field has another value than the loader's, and names the first."""
    for name, before, now in differences(field, saved, current):
        raise ArgumentError(
            f"The state was saved with {name}={before:.200}, but this loader has "
            f"{name}={now:.200}, so its batches are others. {OTHER_ORDER_HINT}"
        )


def differences(name: str, saved: Any, current: Any) -> Iterator[tuple[str, str, str]]:
    """Yields the innermost places at which two JSON values differ, with both values as text.

    >>> list(differences("x", {"a": [1, 2]}, {"a": [1, 3], "b": 0}))
    [('x/a/1', '2', '3'), ('x/b', 'absent', '0')]
    """
    if saved == current or is_digest_of(saved, current) or is_digest_of(current, saved):
        return
    if isinstance(saved, list) and isinstance(current, list):
        saved = dict(enumerate(saved))
        current = dict(enumerate(current))
    if not (isinstance(saved, dict) and isinstance(current, dict)):
        yield name, repr(saved), repr(current)
        return
    for key in {**saved, **current}:
        if key not in saved:
            yield f"{name}/{key}", "absent", repr(current[key])
        elif key not in current:
            yield f"{name}/{key}", repr(saved[key]), "absent"
        else:
            yield from differences(f"{name}/{key}", saved[key], current[key])


def changed_fingerprint(state: State, fingerprint: Mapping[str, Any]) -> list[str]:
    """Describes where the state's fingerprint and that of the sources differ."""
    saved = state.get("traits")
    if not isinstance(saved, Mapping):
        return []
    return [
        f"{name} ({saved[name]!r:.80}, now {value!r})"
        for name, value in fingerprint.items()
        if name in saved and saved[name] != value
    ]
