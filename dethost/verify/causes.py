"""From two runs that differ to a finding that names the likely cause."""

import random
from typing import Any

import numpy as np

from dethost.loader.loader import Loader, engine_of
from dethost.planning.state import differences
from dethost.verify.findings import Finding, listed
from dethost.verify.sightings import (
    Difference,
    Sightings,
    Stages,
    example_at,
    sightings_at,
    stages_at,
)

_SOURCE = "the source, or a function given to its map,"
_RANDOM_CURES = {
    _SOURCE: "Move the draw to preprocess_fn, and take it from its parameter `rng`.",
    "preprocess_fn": "Draw from its parameter `rng`.",
    "batch_fn": "Draw from `rng` in preprocess_fn, or in the jitted step.",
}
_HASHES = "Sort what comes from a set, and use hashlib in place of hash(). Fix all seeds."
_GENERATORS: dict[str, Any] = {
    "np.random": (np.random.get_state, np.random.set_state),
    "random": (random.getstate, random.setstate),
}


def global_generators() -> dict[str, Any]:
    return {name: get() for name, (get, _) in _GENERATORS.items()}


def generator_to_blame(
    loader: Loader, step: int, before: dict[str, Any], first: Sightings
) -> str | None:
    """Finds the fewest global generators that bring the first batch back when they are reset."""
    for names in (["np.random"], ["random"], list(_GENERATORS)):
        repeats = []
        for _ in range(2):  # Twice, since other state may come round by chance.
            for name in names:
                _GENERATORS[name][1](before[name])
            repeats.append(sightings_at(loader, step))
        if repeats == [first, first]:
            return " and ".join(names)
    return None


def located(loader: Loader, found: Difference) -> str:
    step, feature, row, how = found
    where = "" if row is None else f", first in row {row}, which is {example_at(loader, step, row)}"
    return f"At step {step}, the feature {feature!r} {how}{where}."


def culprit_of(loader: Loader, found: Difference, other: Stages) -> str:
    """Names the first stage at which this loader differs from another run."""
    own, engine = stages_at(loader, found.step, found.row), engine_of(loader)
    if own.read == other.read:
        if engine.batch_fn is not None and own.preprocessed == other.preprocessed:
            return "batch_fn"
        if engine.preprocess_fn is not None:
            return "preprocess_fn"
    return _SOURCE


def of_repeat(loader: Loader, found: Difference, culprit: str, drawn: str | None) -> Finding:
    cause = (
        f"{culprit} keeps state between calls, such as a counter or a generator of its own, or "
        "reads the clock."
    )
    hint = "Compute from the example and preprocess_fn's `rng` alone. index_key= numbers rows."
    if drawn:
        cause, hint = f"{culprit} draws from the global {drawn}.", _RANDOM_CURES[culprit]
    message = f"The same loader gave two results. {located(loader, found)} Most likely, {cause}"
    return Finding("not repeatable", message, hint)


def of_new_loader(loader: Loader, found: Difference, culprit: str) -> Finding:
    message = (
        f"A second loader gave other batches. {located(loader, found)} Most likely, {culprit} "
        "holds a random value, a time or a counter from when the loader was made. A TensorFlow "
        "function runs np.random only once, while it is traced."
    )
    hint = "Use a fixed seed there, or draw from preprocess_fn's parameter `rng`."
    return Finding("not repeatable", message, hint)


def of_process(loader: Loader, found: Difference, culprit: str, hash_seed: int) -> Finding:
    message = (
        f"A fresh process with PYTHONHASHSEED={hash_seed} gave other batches. "
        f"{located(loader, found)} Most likely, {culprit} depends on the order of a set or on "
        "hash(), on the clock, on a random value from when its module was imported, or on "
        "which examples it met first, as a vocabulary that grows does."
    )
    return Finding("depends on the process", message, _HASHES)


def of_race(loader: Loader, found: Difference) -> Finding:
    message = (
        f"Threads that ran at once gave other batches. {located(loader, found)} Most likely, they "
        "share a buffer, or a global generator that a function seeds."
    )
    hint = "Give each call its own, as preprocess_fn's `rng` is, or use workers or num_threads=1."
    return Finding("depends on the threads", message, hint)


def of_iterating(loader: Loader, found: Difference, resumes: int) -> Finding:
    run = ["An iterator", "A resumed iterator", "An iterator that was resumed twice"][resumes]
    message = (
        f"{run} gave other batches than loader.batch. {located(loader, found)} Most likely, a "
        "function has state that threads share, or that workers do not get."
    )
    hint = "Let each call use only its arguments, and constants that are set at import."
    return Finding("depends on the iterator", message, hint)


def of_settings(first: object, second: object, hash_seed: int | None) -> Finding | None:
    found = [
        f"{name[1:]} is first {a:.80} and then {b:.80}"
        for name, a, b in differences("", first, second)
    ]
    if not found:
        return None
    if hash_seed is None:
        message = f"A second loader has other settings or data: {listed(found)}."
        return Finding("not repeatable", message, "Use fixed seeds, and no time or counter.")
    message = (
        f"A fresh process with PYTHONHASHSEED={hash_seed} has other settings or data: "
        f"{listed(found)}. Most likely, they depend on the order of a set or on hash(), on the "
        "clock, or on a random value from when the module was imported."
    )
    return Finding("depends on the process", message, _HASHES)
