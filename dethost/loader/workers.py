"""Making the engine's tasks in other processes: the `WorkerPool`, and what runs in a worker."""

import contextlib
import functools
import os
import queue
import threading
import weakref
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import loky
import numpy as np
from absl import logging

from dethost.batching.layout import Layout
from dethost.devices import settings
from dethost.errors import ArgumentError, DataError, Error, WorkerError
from dethost.loader.engine import Engine, Input, Outcome, Task
from dethost.util import memfd, pickling, processes, trees
from dethost.util.processes import SentError
from dethost.util.threads import result_of

# In a worker, the files that it shares with its pool. The first holds the pipeline. Each of the
# others holds a task, and then its outcome.
_files: list[Connection] = []
_resources = contextlib.ExitStack()

# In the main process.
_pools: "weakref.WeakSet[WorkerPool]" = weakref.WeakSet()


class WorkerPool:
    """Makes an engine's tasks in other processes, for up to `callers` threads at once.

    Tasks and outcomes go through files, and loky's pipes carry only a file's number. A worker that
    was killed while it wrote a long message would leave loky waiting for the rest of it.
    """

    def __init__(self, engine: Engine, callers: int) -> None:
        if os.name != "posix":
            raise ArgumentError("Worker processes need Linux or macOS. Use num_workers=0.")
        self._engine = engine
        self._process = os.getpid()
        # Before the workers start, since each would build the indexes that this finds missing.
        self._first_row = _first_row(engine)
        self._is_compared = False
        # As connections, which loky knows how to hand to a new process.
        self._files = [Connection(memfd.new_file()) for _ in range(1 + callers)]
        # The numbers of the files that no caller is using.
        self._free: queue.SimpleQueue[int] = queue.SimpleQueue()
        for slot in range(1, len(self._files)):
            self._free.put(slot)
        self._write_pipeline()
        self._pool = processes.new_pool(
            engine.options.num_workers, settings.as_environment(), _start_worker, self._files
        )
        _pools.add(self)

    def _write_pipeline(self) -> None:
        engine = self._engine
        layouts = None
        # The workers meet such an error again, at the step where threads would.
        with contextlib.suppress(Error):
            layouts = engine.template.layouts
        try:
            memfd.write(self._files[0].fileno(), (engine, layouts))
        except DataError:
            raise
        except Exception as error:
            functions = {"preprocess_fn": engine.preprocess_fn, "batch_fn": engine.batch_fn}
            sources = {
                f"source {name!r}" if engine.order.has_names else "source": reader
                for name, reader in zip(engine.order.names, engine.readers, strict=True)
            }
            culprit = pickling.unpicklable(
                {**functions, **sources, "example": layouts and layouts[0]}
            )
            # Users know a SequenceSource, and not the attribute in which it holds their object.
            culprit = culprit and culprit.replace(" > _sequence", "")
            raise ArgumentError(
                f"Workers get a pickled copy of the source and the functions, but this cannot be "
                f"pickled: {culprit or repr(error)}. Open or make it on first use, and leave it "
                "out in __getstate__. Or use threads, with num_workers=0."
            ) from error

    def make(self, task: Task, given: Input | None = None) -> Outcome:
        """Returns what `Engine.make` would, from a worker."""
        try:
            if not self._is_compared:
                self._is_compared = True
                self._compare_first_rows()
            outcome, error = self._call(task, given)
        except loky.BrokenProcessPool as death:
            codes = processes.exit_codes(death)
            raise WorkerError(
                f"At or soon after step {task.step}, a worker process died. {codes}. SIGKILL often "
                "means that memory ran out: lower num_workers. To find a crash, use num_workers=0. "
                "No batch is lost, and the next call starts new workers."
            ) from death
        outcome = outcome or Outcome()
        outcome.error = error
        return outcome

    def _call(self, task: Task | None, given: Input | None) -> tuple[Any, BaseException | None]:
        """Returns the result and the error of `_serve`."""
        slot = self._free.get()
        try:
            file = self._files[slot]
            memfd.write(file.fileno(), (task, given))
            future = self._pool.submit(_serve, slot)
            _close_at_exit()
            result_of(future)
            result, error = memfd.read(file.fileno())
        finally:
            self._free.put(slot)
        return result, error.restored()

    def _compare_first_rows(self) -> None:
        """Notices a function that depends on something which a worker does not have."""
        theirs, error = self._call(None, None)
        if error is not None:
            raise error
        if self._first_row is None or theirs is None or self._engine.options.allow_stateful:
            return
        leaves = zip(self._engine.template.layouts[0].leaves, self._first_row, theirs, strict=True)
        names = [leaf.rule.name for leaf, here, there in leaves if _differ(here, there)]
        if names:
            logging.warning(
                "For index 0, a worker gives other values of %s than this process does, so batches "
                "cannot be repeated. A worker imports modules anew, without the changes made to "
                "them since, and has its own hash() and global random state. Hold such values in "
                "the function itself, and draw from `rng`.",
                names,
            )

    def close(self) -> None:
        """Kills the workers and frees the files' memory. In a forked process, it does nothing."""
        if os.getpid() == self._process and self._files:
            self._pool.shutdown(kill_workers=True)
            # Not closed, since a thread may still be using one. Each closes with its last user.
            for file in self._files:
                os.ftruncate(file.fileno(), 0)
            self._files.clear()


def _differ(one: np.ndarray, other: np.ndarray) -> bool:
    if one.dtype != object:
        return one.tobytes() != other.tobytes()
    return any(
        isinstance(a, str | bytes) and a != b for a, b in zip(one.flat, other.flat, strict=True)
    )


@functools.cache
def _close_at_exit() -> None:
    """loky would wait for running tasks, in a hook that comes before those of `atexit`."""
    threading._register_atexit(_close_all)  # type: ignore[attr-defined]


def _close_all() -> None:
    for pool in list(_pools):
        pool.close()


def _first_row(engine: Engine) -> list[np.ndarray] | None:
    """Returns the row of index 0, or None if that fails."""
    with contextlib.suppress(Error):
        return engine.template.first_row()
    return None


# The rest runs in a worker.


def _start_worker(files: Sequence[Connection]) -> None:
    _files.extend(files)
    with contextlib.suppress(Exception):  # The first task raises it again, and can report it.
        _worker_engine()


@functools.cache
def _worker_engine() -> Engine:
    """Loads the pool's engine, which takes over the layouts that the main process has found."""
    try:
        pipeline: tuple[Engine, list[Layout] | None] = memfd.share(_files[0].fileno())
    except Error:
        raise
    except Exception as error:
        raise WorkerError(
            f"A worker cannot load the source and functions: {error!r}. All that they use must "
            "load in a fresh Python process. Or use threads, with num_workers=0."
        ) from error
    engine, layouts = pipeline
    if layouts is not None:
        layout = layouts[0]
        paths = [path for path, _ in trees.flatten(layout.structure)]
        if paths != [leaf.path for leaf in layout.leaves]:
            raise WorkerError(
                f"The examples are like {layout.structure!r:.120}, whose class is no pytree in a "
                "worker. Define and register it in a module, and not in the script or notebook."
            )
        engine.template.layouts = layouts
    _resources.enter_context(engine.kept_open())
    return engine


def _serve(slot: int) -> None:
    """Does the task in a file, or with no task makes the first row, and leaves the result there."""
    descriptor = _files[slot].fileno()
    result: Any = None
    failure: BaseException | None = None
    try:
        task, given = memfd.read(descriptor)
        if task is None:
            result = _first_row(_worker_engine())
        else:
            result = _worker_engine().make(task, given)
            failure = result.error
            result.error = None
    except BaseException as error:
        failure = error
    try:
        memfd.write(descriptor, (result, SentError.of(failure)))
    except Exception as error:
        batches = result.batches if isinstance(result, Outcome) else []
        culprit = pickling.unpicklable({"the batch": [batch.tree for batch in batches]})
        refusal = WorkerError(
            f"A worker cannot hand over its batches: {culprit or repr(error)}. Let preprocess_fn "
            "return arrays, numbers and strings, or use threads, with num_workers=0."
        )
        memfd.write(descriptor, (None, SentError.of(refusal if task else None)))
