"""Processors: from what a source read to preprocessed examples, in NumPy."""

import functools
from typing import Protocol, TypeAlias

import numpy as np

from dethost.arrays import Words
from dethost.errors import ArgumentError
from dethost.transform.calling import Function, Preprocess, code_of, is_numpy_fn
from dethost.transform.columns import RowError, Stacked
from dethost.transform.forms import (
    ArrayForm,
    ArraySpec,
    Failure,
    Firsts,
    Form,
    ObjectForm,
    Raw,
    RecordForm,
)
from dethost.transform.layout import NOTHING_RETURNED
from dethost.transform.owning import owned, owner_of
from dethost.transform.padding import Padding
from dethost.trees import Tree
from dethost.workers import stop_if_cancelled

Processed: TypeAlias = Stacked | list[Tree]


class Processor(Protocol):
    @property
    def known(self) -> tuple[Tree, list[ArraySpec]] | None:
        """The structure and leaves of a result, if they are known without running."""

    def run(self, raw: Raw, keys: Words) -> Processed:
        """Processes at least one example. A failure in one of them is a `RowError`."""


def examples_of(processed: Processed) -> list[Tree]:
    return processed.examples() if isinstance(processed, Stacked) else processed


def processor_for(
    form: Form,
    function: Function | None,
    firsts: Firsts,
    *,
    role: str = "preprocess_fn",
    seeded: bool = False,
    padding: Padding | None = None,
    allow_stateful: bool = False,
) -> Processor:
    """Chooses how to run `function`. TensorFlow is imported only where it is needed."""
    preprocess = None if function is None else Preprocess(function, seeded=seeded)
    plain: Processor | None = _Objects() if isinstance(form, ObjectForm) else None
    if isinstance(form, ArrayForm):
        plain = _Arrays(form)
    if plain and preprocess is None:
        return plain
    if plain and preprocess and is_numpy_fn(function):
        return _Python(plain, preprocess, role)

    from dethost.transform import absent, traced

    if preprocess and is_numpy_fn(function):
        assert isinstance(form, RecordForm)
        return _Python(absent.AbsentAsNone(form, role), preprocess, role)
    settings = traced.Settings(role, preprocess, padding or Padding(), allow_stateful)
    if isinstance(form, ObjectForm):
        return traced.ObjectProcessor(_Objects().run, firsts, settings)
    return traced.GraphProcessor(form, settings)


class _Arrays:
    def __init__(self, form: ArrayForm) -> None:
        self._form = form
        self.known = form.structure, form.specs

    def run(self, raw: Raw, keys: Words) -> Processed:
        return self._form.stacked(raw)


class _Objects:
    known = None

    def run(self, raw: Raw, keys: Words | None = None) -> list[Tree]:
        for row, example in enumerate(raw[0]):
            if isinstance(example, Failure):
                raise RowError(row, f"the sequence raised {example.error!r}") from example.error
        return list(raw[0])


class _Python:
    known = None

    def __init__(self, decode: Processor, preprocess: Preprocess, role: str) -> None:
        self._decode, self._preprocess, self._role = decode, preprocess, role
        self._owner = owner_of(code_of(preprocess.function))

    def run(self, raw: Raw, keys: Words) -> Processed:
        results = []
        examples = examples_of(self._decode.run(raw, keys))
        for row, (example, key) in enumerate(zip(examples, keys.tolist(), strict=True)):
            stop_if_cancelled()
            try:
                # The function may change its argument. A sequence's example is a copy already.
                own = example if isinstance(self._decode, _Objects) else owned(example)
                make_key = functools.partial(_generator, key)
                results.append(self._owner.call(self._preprocess, own, make_key))
            except Exception as error:
                if isinstance(error, ArgumentError):
                    raise
                raise RowError(row, f"{self._role} raised {error!r}") from error
            if results[-1] is None and self._role == "preprocess_fn":
                raise RowError(row, f"the result is None. {NOTHING_RETURNED}")
        return results


def _generator(key: int) -> np.random.Generator:
    # Not `default_rng`, whose bit generator NumPy is free to change.
    return np.random.Generator(np.random.PCG64(key))
