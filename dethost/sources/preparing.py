"""`prepare`: which shards are missing, and who writes them."""

import bisect
import contextlib
import functools
import multiprocessing
import os
import random
import statistics
import uuid
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any

from absl import logging

from dethost.batching.user_functions import Function
from dethost.devices import settings
from dethost.errors import ArgumentError, ArgumentTypeError, DataError, WorkerError
from dethost.formats import pages
from dethost.formats.discovery import abbreviate, as_place
from dethost.formats.manifest import Folder, Header
from dethost.sources import jobs
from dethost.sources.jobs import Job, Report
from dethost.sources.mapping import refuse_keyed
from dethost.sources.reader import Reader
from dethost.sources.recipe import Recipe
from dethost.storage.local import PARTIAL
from dethost.storage.store import MissingError
from dethost.util import pickling, processes
from dethost.util.progress import progress
from dethost.util.threads import Threads

# A job is worth starting processes for from any of these on.
_LARGE_INPUTS, _LARGE_BYTES, _LARGE_SECONDS = 10_000, 32 << 20, 10
_MOST_WORKERS = 32
# An executor does not tell how many workers it has, and each task for it carries the job.
_FEWEST_SUBMITTED, _MOST_SUBMITTED, _MOST_SUBMITTED_BYTES = 32, 4096, 1 << 30


# Writes one shard at a time.
_Lane = Callable[[int], futures.Future[Report]]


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
    stamps = folder.store.stat_if_exists(list(paths.values()))
    if missing := [number for number, stamp in enumerate(stamps) if stamp is None]:
        _refuse_store(folder)
        job = Job(recipe, folder, header)
        with _lanes(job, executor, missing) as lanes:
            _write(job, lanes, missing, is_first)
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
            f"{folder} holds other files, such as {abbreviate(others)}. prepare needs a new or empty "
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
def _lanes(
    job: Job, executor: futures.Executor | None, missing: list[int]
) -> Iterator[list[_Lane]]:
    name = uuid.uuid4().hex
    if isinstance(executor, futures.ThreadPoolExecutor):
        yield [lambda number: executor.submit(job.write, number)] * _MOST_SUBMITTED
    elif executor is not None:
        write = functools.partial(jobs.write_pickled, name, pickled := _pickled(job))
        count = min(max(_MOST_SUBMITTED_BYTES // len(pickled), _FEWEST_SUBMITTED), _MOST_SUBMITTED)
        yield [lambda number: executor.submit(write, number)] * count
    elif (count := _worker_count(job, missing)) > 1 and (pickled := _pickled_or_not(job)):
        # A pool for each, so that one worker gets neighbouring shards, and decodes a block once.
        with contextlib.ExitStack() as stack:
            lanes: list[_Lane] = []
            for _ in range(count):
                pool = processes.new_pool(1, settings.as_environment())
                stack.callback(pool.shutdown, kill_workers=True)
                lanes.append(_lane_of(pool, name, pickled))
            yield lanes
    else:
        yield [lambda number: Threads(0).submit(lambda: job.write(number))]


def _lane_of(pool: futures.Executor, name: str, pickled: bytes) -> _Lane:
    """Sends the job along with the first task only."""
    unsent = [pickled]
    return lambda number: pool.submit(
        jobs.write_pickled, name, unsent.pop() if unsent else b"", number
    )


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


def _write(job: Job, lanes: list[_Lane], missing: list[int], is_first: bool) -> None:
    """Lanes begin far apart and go on in order. One jumps when it meets somebody else's work."""
    lanes, chance, differing = lanes[: len(missing)], random.SystemRandom(), None
    todo, running = list(missing), dict[futures.Future[Report], tuple[int, _Lane]]()

    def start(lane: _Lane, number: int) -> None:
        del todo[bisect.bisect_left(todo, number)]
        running[lane(number)] = number, lane

    try:
        with progress("Preparing", job.header.size, " examples") as bar:
            bar.update(job.header.size - sum(len(job.header.inputs(each)) for each in missing))
            turn = 0 if is_first else chance.randrange(len(missing))
            for place, lane in enumerate(lanes):
                start(lane, missing[(turn + place * len(missing) // len(lanes)) % len(missing)])
            while running:
                done = futures.wait(running, return_when=futures.FIRST_COMPLETED).done
                future = min(done, key=lambda each: running[each][0])
                (number, lane), report = running.pop(future), future.result()
                if (error := report.error.restored()) is not None:
                    raise error
                bar.update(len(job.header.inputs(number)))
                differing = report.differing if differing is None else differing
                place = bisect.bisect_left(todo, number)
                if report.has_written and todo[place : place + 1] == [number + 1]:
                    start(lane, number + 1)
                elif todo:
                    start(lane, chance.choice(todo))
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
