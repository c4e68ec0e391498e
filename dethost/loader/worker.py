"""What runs in a worker process."""

import contextlib
import functools
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from dethost.batching.layout import Layout
from dethost.errors import Error, WorkerError
from dethost.loader.engine import Engine
from dethost.util import parcels, pickling, trees
from dethost.util.processes import SentError

# The first holds the pipeline. Each of the others holds a task, and then its outcome.
_files: list[Connection] = []
_resources = contextlib.ExitStack()


def start(files: Sequence[Connection]) -> None:
    _files.extend(files)
    with contextlib.suppress(Exception):  # The first task raises it again, where it can be told.
        _engine()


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
        engine.specimens.layout = layout
    _resources.enter_context(engine.kept_open())
    return engine


def first_row(engine: Engine | None = None) -> list[np.ndarray] | None:
    """Returns the row of index 0, or None if that fails."""
    specimens = (engine or _engine()).specimens
    with contextlib.suppress(Error):
        return specimens.first_row()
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
