"""Making a user's Loader anew in fresh processes, each with another hash seed."""

import contextlib
import functools
import importlib
import operator
import os
import pickle
import runpy
import sys
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import BrokenExecutor, Future
from typing import Any, NamedTuple, TypeAlias

from dethost.devices import settings
from dethost.errors import ArgumentError
from dethost.loader.loader import Loader
from dethost.util import pickling, processes
from dethost.verify.batch_digests import BatchDigest, Replay, replay

MakeLoader: TypeAlias = Callable[[], Loader]

PROCESS_COUNT = 3
_MAX_AT_ONCE = 2


def pickle_maker(make_loader: MakeLoader) -> bytes:
    """Pickles the function so that a fresh process imports its module anew, where that works."""
    try:
        return pickling.dumps(_by_reference(make_loader))
    except Exception as error:
        culprit = pickling.unpicklable({"make_loader": make_loader}) or repr(error)
        raise ArgumentError(
            f"Fresh processes get a pickled copy of the function, but this cannot be pickled: "
            f"{culprit}. Make it inside the function."
        ) from error


def replay_in_each(
    pickled_maker: bytes, expected: Mapping[int, BatchDigest]
) -> Generator[tuple[int, Replay | str], None, None]:
    """Yields each process's hash seed with its replay, or with a phrase that says what went wrong.

    Close the generator to end the processes that are still running.
    """
    current_seed = os.environ.get("PYTHONHASHSEED")
    seeds = [seed for seed in range(1, PROCESS_COUNT + 2) if str(seed) != current_seed]
    seeds = seeds[:PROCESS_COUNT]
    for first in range(0, len(seeds), _MAX_AT_ONCE):
        with contextlib.ExitStack() as stack:
            running = {}
            for seed in seeds[first : first + _MAX_AT_ONCE]:
                # The last goes backwards, as a resumed job meets later steps without earlier ones.
                steps = dict(sorted(expected.items(), reverse=seed == seeds[-1]))
                environment = {**settings.as_environment(), "PYTHONHASHSEED": str(seed)}
                pool = processes.new_pool(1, environment)
                running[seed] = pool.submit(_replay_in_child, pickled_maker, steps)
                stack.callback(_shut_down, pool, running[seed])
            for seed, future in running.items():
                try:
                    yield seed, future.result()
                except BrokenExecutor as death:
                    yield seed, f"died. {processes.exit_codes(death)}"


def _shut_down(pool: Any, task: Future[Any]) -> None:
    # A process that is killed leaves its semaphores behind, with a warning.
    pool.shutdown(kill_workers=not task.done())


def _replay_in_child(pickled_maker: bytes, expected: Mapping[int, BatchDigest]) -> Replay | str:
    with open(os.devnull, "wb") as devnull:  # The parent's loader has printed the same already.
        os.dup2(devnull.fileno(), 1)
        os.dup2(devnull.fileno(), 2)
    try:
        make_loader = pickle.loads(pickled_maker)
        return replay(make_loader(), expected)
    except (Exception, SystemExit) as error:
        return f"raised {error!r}"


def _by_reference(function: Any) -> Any:
    """Replaces a function at the top of a module by a reference to it.

    pytest may load a module by its path, and the function would then be pickled with copies of its
    globals. Those would hide a global that depends on the process, such as a list made from a set.
    """
    if isinstance(function, functools.partial):
        inner = _by_reference(function.func)
        return functools.partial(operator.call, inner, *function.args, **function.keywords)
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    path = getattr(module, "__file__", None)
    if not module or not path or module.__name__ == "__main__":
        return function
    name = getattr(function, "__name__", "")
    if getattr(module, name, None) is not function:
        return function
    return _FunctionReference(module.__name__, path, name, pickling.dumps(function))


class _FunctionReference(NamedTuple):
    """Unpickles as the function: by importing its module, by running its file, or from a copy."""

    module: str
    path: str
    name: str
    pickled_copy: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_function, tuple(self)


def _load_function(module: str, path: str, name: str, pickled_copy: bytes) -> Any:
    with contextlib.suppress(ImportError):
        return getattr(importlib.import_module(module), name)
    with contextlib.suppress(ImportError):  # As for a relative import.
        return runpy.run_path(path, run_name=module)[name]
    return pickle.loads(pickled_copy)
