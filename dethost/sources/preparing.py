"""`prepare`: which shards are missing, and who writes them."""

import collections
import contextlib
import functools
import multiprocessing
import os
import random
import statistics
import uuid
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, NamedTuple

from absl import logging

from dethost.batching.calling import Function
from dethost.devices import settings
from dethost.errors import ArgumentError, ArgumentTypeError, DataError, WorkerError
from dethost.formats import pages
from dethost.formats.discovery import as_place, some
from dethost.formats.manifest import Folder, Header
from dethost.sources import jobs
from dethost.sources.jobs import Job, Report
from dethost.sources.mapping import refuse_keyed
from dethost.sources.reader import Reader
from dethost.sources.recipe import Recipe
from dethost.storage.local import PARTIAL
from dethost.storage.stores import MissingError
from dethost.util import pickling, processes
from dethost.util.progress import progress
from dethost.util.threads import Threads

# A job is worth starting processes for from any of these on.
_LARGE_INPUTS, _LARGE_BYTES, _LARGE_SECONDS = 10_000, 32 << 20, 10
_MOST_WORKERS = 32
# An executor does not tell how many workers it has, and each task for it carries the job.
_FEWEST_SUBMITTED, _MOST_SUBMITTED, _MOST_SUBMITTED_BYTES = 32, 4096, 1 << 30


class _Crew(NamedTuple):
    submit: Callable[[int], futures.Future[Report]]
    capacity: int


def prepare(
    reader: Reader, directory: Any, function: Function | None, version: Any, executor: Any
) -> Folder:
    if function is not None:
        refuse_keyed("prepare's function", function)
    if not isinstance(version, str | None):
        raise ArgumentTypeError(f"version must be a string or None, not {version!r:.80}.")
    if not isinstance(executor, futures.Executor | None):
        raise ArgumentTypeError(
            f"executor must be a concurrent.futures.Executor, not {executor!r:.80}. For Dask, "
            "pass client.get_executor()."
        )
    folder = Folder(as_place("directory", directory))
    recipe = Recipe(reader, function, isinstance(executor, futures.ThreadPoolExecutor))
    header, is_first = _agreed_header(folder, recipe, version)
    paths = {number: folder.shard_path(header, number) for number in range(header.shard_count)}
    stamps = folder.store.stamp_if_there(list(paths.values()))
    if missing := [number for number, stamp in enumerate(stamps) if stamp is None]:
        _refuse_store(folder)
        job = Job(recipe, folder, header)
        with _crew(job, executor, missing) as crew:
            _write(job, crew, missing, is_first)
    if missing or folder.manifest(header) is None:
        _finish(folder, header, paths)
    if not folder.store.is_remote:
        _remove_partial(folder)
    return folder


def _agreed_header(folder: Folder, recipe: Recipe, version: str | None) -> tuple[Header, bool]:
    """Returns the folder's header, and whether this call wrote it."""
    # The listing comes first: another caller may begin at any time, and does with the header.
    header = folder.header()
    if header is None and (others := _names(folder)) and (header := folder.header()) is None:
        raise ArgumentError(
            f"{folder} holds other files, such as {some(others)}. prepare needs a new or empty "
            "folder of its own."
        )
    if header is None:
        _refuse_store(folder)
        if folder.begin(header := recipe.header(version)):
            return header, True
        if (header := folder.header()) is None:
            raise DataError(f"{folder} was deleted while it was being prepared.")
    recipe.refuse_other(folder, header, version)
    return header, False


def _names(folder: Folder) -> list[str]:
    with contextlib.suppress(MissingError):
        names = sorted(folder.store.children(folder.place))
        is_own = [x.startswith(".") or x.endswith(PARTIAL) or x == "lost+found" for x in names]
        return [name for name, own in zip(names, is_own, strict=True) if not own]
    return []


def _refuse_store(folder: Folder) -> None:
    if not folder.store.can_create:
        raise ArgumentError(
            f"prepare cannot write to {folder}, since only a disk, S3 and Google Cloud Storage can "
            "promise not to replace a file. Prepare into one of those, and copy the folder."
        )


@contextlib.contextmanager
def _crew(job: Job, executor: futures.Executor | None, missing: list[int]) -> Iterator[_Crew]:
    name = uuid.uuid4().hex
    if isinstance(executor, futures.ThreadPoolExecutor):
        yield _Crew(lambda number: executor.submit(job.write, number), _MOST_SUBMITTED)
    elif executor is not None:
        pickled = _pickled(job)
        capacity = max(_MOST_SUBMITTED_BYTES // len(pickled), _FEWEST_SUBMITTED)
        write = functools.partial(jobs.write_pickled, name, pickled)
        yield _Crew(lambda number: executor.submit(write, number), min(capacity, _MOST_SUBMITTED))
    elif (count := _worker_count(job, missing)) > 1 and (pickled := _pickled_or_not(job)):
        pool = processes.new_pool(count, jobs.hold, (name, pickled), settings.as_environment())
        try:
            yield _Crew(functools.partial(pool.submit, jobs.write_pickled, name, None), count + 1)
        finally:
            pool.shutdown(kill_workers=True)
    else:
        yield _Crew(lambda number: Threads(0).submit(lambda: job.write(number)), 1)


def _worker_count(job: Job, missing: list[int]) -> int:
    inputs, recipe = sum(len(job.header.inputs(number)) for number in missing), job.recipe
    is_large = (
        inputs >= _LARGE_INPUTS
        or inputs * (recipe.reader.example_bytes or 0) >= _LARGE_BYTES
        or inputs * statistics.median_low(recipe.seconds or [0.0]) >= _LARGE_SECONDS
    )
    if not is_large or multiprocessing.current_process().daemon:
        return 1
    import loky

    return min(int(loky.cpu_count()), len(missing), _MOST_WORKERS)


def _pickled(job: Job) -> bytes:
    try:
        return pickling.dumps(job)
    except DataError:
        raise
    except Exception as error:
        culprit = pickling.unpicklable(
            {"function": job.recipe.function, "source": job.recipe.reader}
        )
        raise ArgumentError(
            "Workers get a pickled copy of the source and the function, but this cannot be "
            f"pickled: {culprit or repr(error)}. Open or make it on first use, and leave it out in "
            "__getstate__."
        ) from error


def _pickled_or_not(job: Job) -> bytes:
    try:
        return _pickled(job)
    except ArgumentError as error:
        logging.warning("%s Until then, prepare runs in this process alone.", error)
        return b""


def _write(job: Job, crew: _Crew, missing: list[int], is_first: bool) -> None:
    """Goes on from a random shard, and jumps to another on meeting some other caller's work."""
    todo, running, differing = collections.deque(missing), dict[futures.Future[Report], int](), None
    sizes = {number: len(job.header.inputs(number)) for number in missing}
    jumps = not is_first
    try:
        with progress("Preparing", job.header.size, " examples") as bar:
            bar.update(job.header.size - sum(sizes.values()))
            while todo or running:
                if jumps and todo:
                    todo.rotate(random.SystemRandom().randrange(len(todo)))
                while todo and len(running) < crew.capacity:
                    running[crew.submit(todo[0])] = todo[0]
                    todo.popleft()
                done = futures.wait(running, return_when=futures.FIRST_COMPLETED).done
                future = min(done, key=running.__getitem__)
                report = future.result()
                if (error := report.error.restored()) is not None:
                    raise error
                bar.update(sizes[running.pop(future)])
                jumps = not report.has_written
                differing = report.differing if differing is None else differing
    except futures.BrokenExecutor as death:
        raise WorkerError(
            f"A worker died while preparing {job.folder}. {processes.exit_codes(death)}. SIGKILL "
            "often means that memory ran out: pass an executor with fewer workers. Finished "
            "shards stay, so call prepare again."
        ) from death
    finally:
        for future in running:
            future.cancel()
    if differing is not None:
        logging.warning(
            "prepare's function gave two different results for %s, so %s cannot be made again, and "
            "a later call may refuse it. A worker imports modules anew, and has its own hash() "
            "and random state.",
            *(job.recipe.reader.describe(differing), job.folder),
        )


def _finish(folder: Folder, header: Header, paths: dict[int, str]) -> None:
    summaries = pages.summaries(folder.store, header, paths)
    if not folder.finish(header, summaries):
        for number, listed in enumerate(folder.manifest(header) or []):
            if listed != summaries[number]:
                raise jobs.not_repeatable(paths[number], header.inputs(number))


def _remove_partial(folder: Folder) -> None:
    """Killed callers leave such files. One that still runs finds its file finished, and goes on."""
    with contextlib.suppress(OSError):
        for name in os.listdir(folder.place):
            if name.endswith(PARTIAL) and name.startswith(("shard-", "dethost_")):
                os.remove(folder.path(name))
