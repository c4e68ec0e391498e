"""Making a Loader anew, here or in a fresh process, and looking for its first other batch."""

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
from typing import Any, NamedTuple

from dethost.devices import settings
from dethost.errors import ArgumentError
from dethost.loader.loader import Loader
from dethost.util import pickling, processes
from dethost.verify import sightings
from dethost.verify.sightings import Difference, Sightings, Stages

MakeLoader = Callable[[], Loader]

FRESH_PROCESSES = 3
_AT_ONCE = 2


class Replay(NamedTuple):
    """What a loader is made of, and where it left the expected batches if it did."""

    described: dict[str, Any]
    deviation: tuple[Difference, Stages] | None


def description_of(loader: Loader) -> dict[str, Any]:
    return {**sightings.settings_of(loader), **sightings.traits_of(loader)}


def replay(loader: Loader, expected: Mapping[int, Sightings]) -> Replay:
    for step, due in expected.items():
        if not sightings.has_step(loader, step):
            continue
        if found := sightings.difference(step, due, sightings.sightings_at(loader, step)):
            stages = sightings.stages_at(loader, step, found.row)
            return Replay(description_of(loader), (found, stages))
    return Replay(description_of(loader), None)


class _InFile(NamedTuple):
    """Unpickles by running the function's module again, where that works."""

    module: str
    path: str
    name: str
    by_value: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return _found_in_file, tuple(self)


def _found_in_file(module: str, path: str, name: str, by_value: bytes) -> Any:
    with contextlib.suppress(ImportError):
        return getattr(importlib.import_module(module), name)
    with contextlib.suppress(ImportError):  # As for a relative import.
        return runpy.run_path(path, run_name=module)[name]
    return pickle.loads(by_value)


def _anew(function: Any) -> Any:
    """pytest may load a module by its path. A copy of its globals would hide what they hang on."""
    if isinstance(function, functools.partial):
        return functools.partial(
            operator.call, _anew(function.func), *function.args, **function.keywords
        )
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    name, path = getattr(function, "__name__", ""), getattr(module, "__file__", None)
    if not module or not path or module.__name__ == "__main__":
        return function
    if getattr(module, name, None) is not function:
        return function
    return _InFile(module.__name__, path, name, pickling.dumps(function))


def pickled(make_loader: MakeLoader) -> bytes:
    try:
        return pickling.dumps(_anew(make_loader))
    except Exception as error:
        culprit = pickling.unpicklable({"make_loader": make_loader}) or repr(error)
        raise ArgumentError(
            f"Fresh processes get a pickled copy of the function, but this cannot be pickled: "
            f"{culprit}. Make it inside the function."
        ) from error


def in_fresh_processes(
    make_loader: bytes, expected: Mapping[int, Sightings]
) -> Generator[tuple[int, Replay | str], None, None]:
    """Yields each hash seed with its replay, or with what went wrong."""
    own = os.environ.get("PYTHONHASHSEED")
    seeds = [seed for seed in range(1, FRESH_PROCESSES + 2) if str(seed) != own][:FRESH_PROCESSES]
    # The last goes backwards, as a resumed job meets later steps without the earlier ones.
    orders = {seed: dict(sorted(expected.items(), reverse=seed == seeds[-1])) for seed in seeds}
    for first in range(0, len(seeds), _AT_ONCE):
        with contextlib.ExitStack() as stack:
            running = {}
            for seed in seeds[first : first + _AT_ONCE]:
                environment = {**settings.as_environment(), "PYTHONHASHSEED": str(seed)}
                pool = processes.new_pool(1, environment)
                running[seed] = pool.submit(_replayed, make_loader, orders[seed])
                stack.callback(_end, pool, running[seed])
            for seed, future in running.items():
                try:
                    yield seed, future.result()
                except BrokenExecutor as death:
                    yield seed, f"died. {processes.exit_codes(death)}"


def _end(pool: Any, task: Future[Any]) -> None:
    # A process that is killed leaves its semaphores behind, with a warning.
    pool.shutdown(kill_workers=not task.done())


def _replayed(make_loader: bytes, expected: Mapping[int, Sightings]) -> Replay | str:
    with open(os.devnull, "wb") as nowhere:  # The first loader has said it all.
        for stream in (1, 2):
            os.dup2(nowhere.fileno(), stream)
    try:
        return replay(pickle.loads(make_loader)(), expected)
    except (Exception, SystemExit) as error:
        return f"raised {error!r}"
