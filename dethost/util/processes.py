"""What all of dethost's worker processes share: their start, their end and their errors."""

import collections
import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent import futures
from typing import Any, NamedTuple, TypeVar

from dethost.errors import WorkerError
from dethost.util import pickling
from dethost.util.threads import result_of

T = TypeVar("T")

_PARENT_POLL_SECONDS = 0.1
_MAX_WORKERS = 32
_MAX_SUBMITTED = 4096
_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "-1",
    # loky takes the pages of a memory map for a leak, and would restart the worker for them.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",
}


def worker_count(wanted: int) -> int:
    """Returns how many of so many workers to start. With 1, this process should do the work."""
    # A daemon may have no children, and the siblings of any child have the other cores.
    if wanted <= 1 or multiprocessing.parent_process() is not None:
        return 1
    import loky

    return min(int(loky.cpu_count()), wanted, _MAX_WORKERS)


def map_on_workers(
    function: Callable[[Any], T],
    tasks: Sequence[Any],
    wanted: int,
    executor: futures.Executor | None = None,
) -> Generator[T, None, None]:
    """Yields the results in order, from the executor, or else from up to `wanted` new processes.

    Closing the generator cancels what is left, and ends those processes.
    """
    count = worker_count(min(wanted, len(tasks)))
    if executor is None and count == 1:
        yield from map(function, tasks)
        return
    pool: Any = executor or new_pool(count, {})
    submitted: collections.deque[futures.Future[Any]] = collections.deque()
    try:
        for number, task in enumerate(tasks, 1):
            submitted.append(pool.submit(_call_pickled, pickling.dumps((function, task))))
            while len(submitted) > (_MAX_SUBMITTED if number < len(tasks) else 0):
                result = result_of(submitted.popleft())
                if isinstance(result, SentError):
                    raise result.restored() or AssertionError
                yield result
    except futures.BrokenExecutor as death:
        raise WorkerError(
            f"A worker died. {exit_codes(death)}. SIGKILL often means that memory ran out: set "
            "LOKY_MAX_CPU_COUNT to fewer workers, and try again."
        ) from death
    finally:
        if executor is None:
            pool.shutdown(kill_workers=True)
        for future in submitted:
            future.cancel()


def _call_pickled(pickled: bytes) -> Any:
    try:
        function, task = pickle.loads(pickled)
        return function(task)
    except Exception as error:
        return SentError.of(error)


def new_pool(
    count: int, environment: Mapping[str, str], start: Callable[..., None] | None = None, *args: Any
) -> Any:
    """Returns an executor whose workers see no GPU, and end when this process does.

    Each worker gets the variables in `environment` and this process's settings for fsspec, and
    first calls `start(*args)`.
    """
    import loky

    # For the users' own functions, which may open URLs too.
    conf = getattr(sys.modules.get("fsspec.config"), "conf", {})
    return loky.ProcessPoolExecutor(
        count,
        context=loky.backend.get_context("loky"),
        initializer=_initialize,
        initargs=(os.getpid(), pickling.Snapshot(pickling.Settings(conf)), start, args),
        env={**_ENVIRONMENT, **environment},
    )


def _initialize(
    parent: int, conf: pickling.Settings, start: Callable[..., None] | None, args: tuple[Any, ...]
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    threading.Thread(target=_exit_with_parent, args=[parent], daemon=True).start()
    if conf:
        import fsspec.config

        fsspec.config.conf.update(conf)
    if start is not None:
        start(*args)


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)


def exit_codes(death: BaseException) -> str:
    """Returns the line of loky's error that gives the dead workers' exit codes, if any."""
    return next((line for line in str(death).splitlines() if "exit codes" in line), "")


class SentError(NamedTuple):
    """An error on its way to another process. Pickle alone would drop its causes and tracebacks.

    Attributes:
        chain: The error and then its causes, each with its traceback as text.
    """

    chain: list[tuple[BaseException, str]]

    @classmethod
    def of(cls, error: BaseException | None) -> "SentError":
        """Wraps any error, or None, so that it can be pickled."""
        chain = []
        seen = []
        while error is not None and error not in seen:
            seen.append(error)
            frames = "".join(traceback.format_tb(error.__traceback__))
            chain.append((_picklable(error), frames))
            error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        return cls(chain)

    def restored(self) -> BaseException | None:
        """Returns the error after unpickling, with its causes, and its traceback in a note."""
        cause = None
        for error, frames in reversed(self.chain):
            error.add_note(f"Traceback in the worker process:\n{frames.rstrip()}")
            error.__cause__ = cause
            cause = error
        return cause


class _WithoutInit(NamedTuple):
    """Unpickles as an error whose `__init__` takes other arguments than its `args`."""

    error: BaseException

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_error, (type(self.error), self.error.args), vars(self.error)


def _new_error(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    return kind.__new__(kind, *args)


def _picklable(error: BaseException) -> Any:
    """Returns something that unpickles as the error, or at least as one with its message."""
    for form in (error, _WithoutInit(error)):
        with contextlib.suppress(Exception):
            if str(pickle.loads(pickling.dumps(form))) == str(error):
                return form
    return RuntimeError(f"{type(error).__name__}: {error}")
