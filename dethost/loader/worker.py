"""What runs in a worker process."""

import contextlib
import functools
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from dethost.batching.layout import Layout
from dethost.errors import Error, WorkerError
from dethost.loader.engine import Engine
from dethost.util import parcels, pickling, trees

_SECONDS_BETWEEN_LOOKS = 0.1

# The first holds the pipeline. Each of the others holds a task, and then its outcome.
_files: list[Connection] = []
_resources = contextlib.ExitStack()


class SentError(NamedTuple):
    """An error and its causes, with their tracebacks as text. Pickle would drop both."""

    links: list[tuple[BaseException, str]]

    @classmethod
    def of(cls, error: BaseException | None) -> "SentError":
        links, seen = [], []
        while error is not None and error not in seen:
            seen.append(error)
            links.append((_picklable(error), "".join(traceback.format_tb(error.__traceback__))))
            error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        return cls(links)

    def restored(self) -> BaseException | None:
        cause = None
        for error, frames in reversed(self.links):
            error.add_note(f"Traceback in the worker process:\n{frames.rstrip()}")
            error.__cause__, cause = cause, error
        return cause


class _WithoutInit(NamedTuple):
    """Unpickles as an error whose `__init__` takes other arguments than its `args`."""

    error: BaseException

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_error, (type(self.error), self.error.args), vars(self.error)


def _new_error(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    return kind.__new__(kind, *args)


def _picklable(error: BaseException) -> Any:
    for form in (error, _WithoutInit(error)):
        with contextlib.suppress(Exception):
            if str(pickle.loads(pickling.dumps(form))) == str(error):
                return form
    return RuntimeError(f"{type(error).__name__}: {error}")


def start(parent: int, files: Sequence[Connection]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    _files.extend(files)
    with contextlib.suppress(Exception):  # The first task raises it again, where it can be told.
        _engine()


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    os._exit(1)


@functools.cache
def _engine() -> Engine:
    try:
        pipeline: tuple[Engine, Layout | None] = parcels.share(_files[0].fileno())
    except Error:
        raise
    except Exception as error:
        raise WorkerError(
            f"A worker cannot load the source and functions: {error!r}. All that they use must "
            "load in a fresh Python process. Or use threads, with num_workers=0."
        ) from error
    engine, layout = pipeline
    if layout is not None:
        if [path for path, _ in trees.flatten(layout.structure)] != [x.path for x in layout.leaves]:
            raise WorkerError(
                f"The examples are like {layout.structure!r:.120}, whose class is no pytree in a "
                "worker. Define and register it in a module, and not in the script or notebook."
            )
        engine.row_maker.layout = layout
    _resources.enter_context(engine.kept_open())
    return engine


def first_row(engine: Engine | None = None) -> list[np.ndarray] | None:
    """Returns the row of index 0, or None if that fails."""
    row_maker = (engine or _engine()).row_maker
    with contextlib.suppress(Error):
        return row_maker.first_row()
    return None


def serve(slot: int) -> None:
    """Does the task in a file, or with no task makes the first row, and leaves the result there."""
    descriptor = _files[slot].fileno()
    result: Any = None
    failure: BaseException | None = None
    try:
        task, given = parcels.read(descriptor)
        if task is None:
            result = first_row()
        else:
            result = _engine().make(task, given)
            failure, result.error = result.error, None
    except BaseException as error:
        failure = error
    try:
        parcels.write(descriptor, (result, SentError.of(failure)))
    except Exception as error:
        culprit = pickling.unpicklable(
            {"the batch": [b.tree for b in getattr(result, "batches", ())]}
        )
        refusal = WorkerError(
            f"A worker cannot hand over its batches: {culprit or repr(error)}. Let preprocess_fn "
            "return arrays, numbers and strings, or use threads, with num_workers=0."
        )
        parcels.write(descriptor, (None, SentError.of(refusal if task else None)))
