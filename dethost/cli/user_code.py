"""Running the function that a flag names as MODULE:FUNCTION."""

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

from dethost.batching.user_functions import accepts_arguments
from dethost.cli import output
from dethost.errors import ArgumentError
from dethost.loader.loader import Loader
from dethost.sources.mixture import sources_by_name
from dethost.sources.reader import Reader
from dethost.sources.source import reader_of
from dethost.verify.reproducibility import as_loader


def import_function(flag: str, spec: str) -> Callable[..., Any]:
    """Returns the function of `module:function` or `file.py:function`. `flag` is for messages."""
    module, _, name = spec.strip().rpartition(":")
    if not module or not name:
        raise ArgumentError(f"{flag} {spec!r} must be MODULE:FUNCTION, such as data:train.")
    is_file = module.endswith(".py")
    sys.path.insert(0, os.getcwd())
    if is_file:  # For the modules beside it.
        sys.path.append(os.path.dirname(os.path.abspath(module)))
    try:
        namespace = runpy.run_path(module) if is_file else vars(importlib.import_module(module))
    except (Exception, SystemExit) as error:
        raise ArgumentError(f"{flag} cannot import {module!r}: {error!r}") from error
    function: Callable[..., Any] | None = namespace.get(name)
    if not callable(function):
        raise ArgumentError(f"{flag} finds no function {name!r} in {module!r}.")
    return function


@dataclasses.dataclass
class LoaderMaker:
    """Makes a new Loader with the function of `--loader` each time that it is called.

    A pickled copy imports the module anew, as a fresh process must.
    """

    spec: str
    working_directory: str = dataclasses.field(default_factory=os.getcwd)

    def __reduce__(self) -> tuple[Any, ...]:
        return LoaderMaker, (self.spec, self.working_directory)

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        function = import_function("--loader", self.spec)
        if not accepts_arguments(function, 0):
            raise ArgumentError(
                f"--loader calls {self.spec} without arguments, but it needs some. Name a function "
                "that calls it with those of your job."
            )
        return function

    def __call__(self) -> Loader:
        os.chdir(self.working_directory)  # An earlier call may have left it.
        function = self._function
        try:
            result = function()
        except (Exception, SystemExit) as error:
            raise ArgumentError(f"--loader {self.spec} raised {error!r}") from error
        return as_loader(result, f"--loader {self.spec}")


def readers_by_name(loader: Loader) -> dict[str, Reader]:
    """Returns a reader for each name in the order's `sizes`, also those never drawn from."""
    return {name: reader_of(source) for name, source in sources_by_name(loader.source).items()}


@contextlib.contextmanager
def running() -> Iterator[None]:
    """Runs a user's code on the CPU, with its prints on stderr and no warning repeated."""
    output.silence_tensorflow()
    output.keep_jax_on_cpu()
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        if message in seen:
            return False
        seen.add(message)
        return True

    logger = absl.logging.get_absl_logger()
    logger.addFilter(is_new)
    try:
        with contextlib.redirect_stdout(sys.stderr), output.redirected(1, to=2):
            yield
    finally:
        logger.removeFilter(is_new)
