"""Running the function that an option names as MODULE:FUNCTION."""

import argparse
import contextlib
import dataclasses
import functools
import importlib
import logging
import os
import runpy
import sys
from collections.abc import Callable, Iterator
from typing import Any

import absl.logging

from dethost.batching.user_functions import takes
from dethost.errors import ArgumentError
from dethost.loader.loader import Loader
from dethost.verify.reproducing import as_loader

_FLAGS_OF_A_JOB = (
    "dataset data_dir split size batch_size seed remainder last_batch block_shuffle block_size "
    "window lanes index_dir pipeline read"
).split()


def imported(flag: str, spec: str) -> Callable[..., Any]:
    module, _, name = spec.strip().rpartition(":")
    if not module or not name:
        raise ArgumentError(f"{flag} {spec!r} must be MODULE:FUNCTION, such as data:train.")
    is_file = module.endswith(".py")
    sys.path.insert(0, os.getcwd())
    if is_file:  # For the modules beside it.
        sys.path.append(os.path.dirname(os.path.abspath(module)))
    try:
        names = runpy.run_path(module) if is_file else vars(importlib.import_module(module))
    except (Exception, SystemExit) as error:
        raise ArgumentError(f"{flag} cannot import {module!r}: {error!r}") from error
    if not callable(function := names.get(name)):
        raise ArgumentError(f"{flag} finds no function {name!r} in {module!r}.")
    return function  # type: ignore[no-any-return]


@dataclasses.dataclass
class NamedLoader:
    """Makes the loader of `--loader`. A copy in another process imports the module anew."""

    spec: str
    folder: str = dataclasses.field(default_factory=os.getcwd)

    def __reduce__(self) -> tuple[Any, ...]:
        return NamedLoader, (self.spec, self.folder)

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        function = imported("--loader", self.spec)
        if not takes(function, 0):
            raise ArgumentError(
                f"--loader calls {self.spec} without arguments, but it needs some. Name a function "
                "that calls it with those of your job."
            )
        return function

    def __call__(self) -> Loader:
        os.chdir(self.folder)  # An earlier call may have left it.
        function = self._function
        try:
            made = function()
        except (Exception, SystemExit) as error:
            raise ArgumentError(f"--loader {self.spec} raised {error!r}") from error
        return as_loader(made, f"--loader {self.spec}")


def refuse_flags_of_a_job(options: argparse.Namespace) -> None:
    for name in _FLAGS_OF_A_JOB:
        if (value := getattr(options, name, None)) is not None and value is not False:
            flag = "DATASET" if name == "dataset" else f"--{name.replace('_', '-')}"
            raise ArgumentError(
                f"{flag} does not go with --loader, whose function says what the job is. Leave "
                "one out."
            )


@contextlib.contextmanager
def running() -> Iterator[None]:
    """Keeps what users' code prints out of the result, and lets each warning through once."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # The accelerators may belong to a job that is running.
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        count = len(said)
        said.add(record.getMessage())
        return len(said) > count

    with contextlib.ExitStack() as stack:
        absl.logging.get_absl_logger().addFilter(is_new)
        stack.callback(absl.logging.get_absl_logger().removeFilter, is_new)
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        # For workers, which inherit the descriptor.
        stack.callback(os.close, stdout := os.dup(1))
        stack.callback(os.dup2, stdout, 1)
        os.dup2(2, 1)
        yield
