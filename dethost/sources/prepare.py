"""`prepare`: which shards of a folder are missing, and who writes them.

It takes no lock. A shard depends only on its run of inputs, and appears by a write that fails if
the file is there. So callers may repeat work, but none waits for one that has died.
"""

import bisect
import contextlib
import functools
import multiprocessing
import os
import pickle
import queue
import random
import statistics
import threading
import uuid
from collections.abc import Callable, Generator, Iterator
from concurrent import futures
from typing import Any, TypeAlias

from absl import logging

from dethost.batching.user_functions import Function
from dethost.devices import settings
from dethost.errors import ArgumentError, ArgumentTypeError, DataError, Error, WorkerError
from dethost.formats import block_cache
from dethost.formats.discovery import abbreviate, as_place
from dethost.formats.prepared import describe_skipped
from dethost.formats.prepared_folder import Folder, Header, Summary
from dethost.formats.prepared_rows import RowSummary
from dethost.formats.prepared_schema import Feature
from dethost.sources.mapping import refuse_keyed
from dethost.sources.prepare_recipe import Recipe
from dethost.sources.prepare_rows import Packing
from dethost.sources.prepare_shard import Job, Report
from dethost.sources.reader import Reader
from dethost.storage.local import PARTIAL
from dethost.storage.store import MissingError
from dethost.util import arguments, pickling, processes, trees
from dethost.util.processes import SentError
from dethost.util.progress import progress
from dethost.util.threads import ThreadPool

# A job is worth starting processes for from any of these on.
_LARGE_INPUTS = 10_000
_LARGE_BYTES = 32 << 20
_LARGE_SECONDS = 10
_MAX_WORKERS = 32
_SHARDS_IN_LISTING = 1000
# An executor does not tell how many workers it has, and each task for it carries the job.
_MIN_SUBMITTED = 32
_MAX_SUBMITTED = 4096
_MAX_SUBMITTED_BYTES = 1 << 30

# Starts to write a shard. It is not called again before that is done.
_Slot: TypeAlias = Callable[[int], futures.Future[Report]]

# In a worker, each thread loads a copy of the job, so that they share no function's state.
_loaded = threading.local()


def prepare(
    reader: Reader,
    directory: Any,
    function: Function | None,
    *,
    version: Any,
    executor: Any,
    pack: Any,
    max_bad_records: Any,
) -> Folder:
    """Writes whatever the folder lacks, and returns it finished."""
    if function is not None:
        refuse_keyed("prepare's function", function)
    if not isinstance(version, str | None):
        raise ArgumentTypeError(f"version must be a string or None, not {version!r:.80}.")
    if not isinstance(executor, futures.Executor | None):
        raise ArgumentTypeError(
            f"executor must be a concurrent.futures.Executor, not {executor!r:.80}. For Dask, "
            "pass client.get_executor()."
        )
    if not isinstance(pack, Packing | None):
        raise ArgumentTypeError(f"pack must be like dethost.Packing(2048), not {pack!r:.80}.")
    folder = Folder(as_place("directory", directory))
    max_bad_records = arguments.integer("max_bad_records", max_bad_records)
    is_shared = isinstance(executor, futures.ThreadPoolExecutor)
    recipe = Recipe(reader, function, pack, max_bad_records, is_shared)
    header, is_first = _agree_on_header(folder, recipe, version)
    job = Job(recipe, folder, header)
    missing = job.missing(range(header.shard_count))
    written = []
    if missing:
        _refuse_store(folder)
        with _slots(job, executor, missing) as slots:
            _warn_of_repeated_decoding(job, min(len(slots), len(missing)))
            written = _write_shards(job, slots, missing, is_first)
    summaries = _finish(job, written)
    if written:
        _report(job, summaries)
    if not folder.store.is_remote:
        _remove_partial(folder)
    return folder


def _agree_on_header(folder: Folder, recipe: Recipe, version: str | None) -> tuple[Header, bool]:
    """Returns the folder's header, and whether this call wrote it."""
    header = folder.header()
    others = [] if header else _foreign_names(folder)
    if others:
        # Another caller may have begun meanwhile, and does so with the header.
        header = folder.header()
        if header is None:
            raise ArgumentError(
                f"{folder} holds other files, such as {abbreviate(others)}. prepare needs a new or "
                "empty folder of its own."
            )
    if header is None:
        _refuse_store(folder)
        proposed = recipe.make_header(version)
        if folder.begin(proposed):
            return proposed, True
        header = folder.header()
    if header is None:
        raise DataError(f"{folder} was deleted while it was being prepared.")
    recipe.refuse_other(folder, header, version)
    return header, False


def _foreign_names(folder: Folder) -> list[str]:
    try:
        names = sorted(folder.store.children(folder.place))
    except MissingError:
        return []
    return [x for x in names if not (x.startswith(".") or x.endswith(PARTIAL) or x == "lost+found")]


def _refuse_store(folder: Folder) -> None:
    if not folder.store.can_create:
        raise ArgumentError(
            f"prepare cannot write to {folder}, since only a disk, S3 and Google Cloud Storage can "
            "promise not to replace a file. Prepare into one of those, and copy the folder."
        )


@contextlib.contextmanager
def _slots(
    job: Job, executor: futures.Executor | None, missing: list[int]
) -> Iterator[list[_Slot]]:
    """Yields a slot for each shard that may be in work at once."""
    name = uuid.uuid4().hex
    if isinstance(executor, futures.ThreadPoolExecutor):
        yield [lambda number: executor.submit(job.write, number)] * _MAX_SUBMITTED
        return
    if executor is not None:
        pickled = _pickle(job)
        count = min(max(_MAX_SUBMITTED_BYTES // len(pickled), _MIN_SUBMITTED), _MAX_SUBMITTED)
        write = functools.partial(_write_in_worker, name, pickled)
        yield [lambda number: executor.submit(write, number)] * count
        return
    count = _worker_count(job, missing)
    pickled = _try_to_pickle(job) if count > 1 else b""
    if not pickled:
        yield [lambda number: ThreadPool(0).submit(lambda: job.write(number))]
        return
    # A pool for each, so that one worker gets neighbouring shards, and decodes a block once.
    with contextlib.ExitStack() as stack:
        slots = []
        for _ in range(count):
            pool = processes.new_pool(1, settings.as_environment())
            stack.callback(pool.shutdown, kill_workers=True)
            slots.append(_slot_of(pool, name, pickled))
        yield slots


def _slot_of(pool: futures.Executor, name: str, pickled: bytes) -> _Slot:
    """Sends the job along with the first task only."""
    unsent = [pickled]

    def submit(number: int) -> futures.Future[Report]:
        return pool.submit(_write_in_worker, name, unsent.pop() if unsent else b"", number)

    return submit


def _worker_count(job: Job, missing: list[int]) -> int:
    inputs = sum(len(job.header.inputs(number)) for number in missing)
    is_large = (
        inputs >= _LARGE_INPUTS
        or inputs * (job.recipe.reader.facts.example_bytes or 0) >= _LARGE_BYTES
        or inputs * statistics.median_low(job.recipe.seconds or [0.0]) >= _LARGE_SECONDS
    )
    if not is_large or multiprocessing.current_process().daemon:
        return 1
    import loky

    return min(int(loky.cpu_count()), len(missing), _MAX_WORKERS)


def _pickle(job: Job) -> bytes:
    try:
        return pickling.dumps(job)
    except DataError:
        raise
    except Exception as error:
        parts = {"function": job.recipe.function, "source": job.recipe.reader}
        raise ArgumentError(
            "Workers get a pickled copy of the source and the function, but this cannot be "
            f"pickled: {pickling.unpicklable(parts) or repr(error)}. Open or make it on first "
            "use, and leave it out in __getstate__."
        ) from error


def _try_to_pickle(job: Job) -> bytes:
    try:
        return _pickle(job)
    except ArgumentError as error:
        logging.warning("%s Until then, prepare runs in this process alone.", error)
        return b""


def _write_in_worker(name: str, pickled: bytes, number: int) -> Report:
    """`pickled` may be empty where this thread has had the job of this name before."""
    try:
        if getattr(_loaded, "name", None) != name:
            _loaded.job = _unpickle(pickled)
            _loaded.name = name
        report: Report = _loaded.job.write(number)
    except BaseException as error:
        return Report(error=SentError.of(error))
    return report


def _unpickle(pickled: bytes) -> Job:
    try:
        job: Job = pickle.loads(pickled)
    except Error:
        raise
    except Exception as error:
        raise WorkerError(
            f"A worker cannot load the source and the function: {error!r}. All that they use must "
            "load in a fresh Python process there. Or pass executor=ThreadPoolExecutor()."
        ) from error
    return job


def _warn_of_repeated_decoding(job: Job, workers: int) -> None:
    reader = job.recipe.reader
    blocks = reader.facts.block_stats
    if not blocks or blocks.decoded_bytes <= block_cache.max_bytes():
        return
    block_bytes = blocks.examples_in_block * (reader.facts.example_bytes or 0)
    depths = [reader.provenance.depth(index) for index, _ in job.header.samples]
    if any(first is None and nbytes for first, nbytes in depths):
        logging.warning(
            "prepare reads compressed files or row groups in another order than the stored one, "
            "and so decodes them again and again. Prepare first, and select from the result."
        )
    elif (workers - 1) * block_bytes / 2 > blocks.decoded_bytes:
        logging.warning(
            "The source has compressed files or row groups of about %d examples, and each of "
            "prepare's workers decodes them from their start. With many workers, it is faster "
            "to decompress them first, or to split them into more files.",
            blocks.examples_in_block,
        )


def _write_shards(job: Job, slots: list[_Slot], missing: list[int], is_first: bool) -> list[int]:
    """Returns when all shards are there, with those that this call has written."""
    written = []
    differing = None
    has_given: dict[str, bool] = {}
    reports = _schedule(slots[: len(missing)], missing, is_first, job.missing)
    try:
        with (
            progress("Preparing", job.header.size, " examples") as bar,
            contextlib.closing(reports),
        ):
            bar.update(job.header.size - sum(len(job.header.inputs(each)) for each in missing))
            for number, report in reports:
                bar.update(len(job.header.inputs(number)))
                if report.has_written:
                    written.append(number)
                if differing is None:
                    differing = report.differing
                for file, has_outputs in report.files.items():
                    has_given[file] = has_given.get(file) or has_outputs
    except futures.BrokenExecutor as death:
        raise WorkerError(
            f"A worker died while preparing {job.folder}. {processes.exit_codes(death)}. SIGKILL "
            "often means that memory ran out: pass an executor with fewer workers. Finished "
            "shards stay, so call prepare again."
        ) from death
    finally:  # Also after an error, since the next call does not see these files.
        _warn_of_barren_files(has_given, len(written) == job.header.shard_count)
    if differing is not None:
        logging.warning(
            "prepare's function gave two different results for %s, so %s cannot be made again, and "
            "a later call may refuse it. A worker imports modules anew, and has its own hash() "
            "and random state.",
            job.recipe.reader.provenance.describe(differing),
            job.folder,
        )
    return written


def _warn_of_barren_files(has_given: dict[str, bool], has_read_all: bool) -> None:
    barren = sorted(file for file, has_outputs in has_given.items() if not has_outputs)
    if barren:
        logging.warning(
            "prepare got no example from %d of %d files: %s. If that is not meant, see whether "
            "they have the columns that the function uses.%s",
            len(barren),
            len(has_given),
            abbreviate(barren),
            "" if has_read_all else " This call has read only a part of the source.",
        )


def _schedule(
    slots: list[_Slot],
    missing: list[int],
    is_first: bool,
    still_missing: Callable[[list[int]], list[int]],
) -> Generator[tuple[int, Report], None, None]:
    """Has each missing shard written, and yields its report.

    Slots begin far apart and go on in order. One jumps when it meets somebody else's work.
    """
    chance = random.SystemRandom()
    waiting = list(missing)
    met = 0
    running: dict[futures.Future[Report], tuple[int, _Slot]] = {}
    done: queue.SimpleQueue[futures.Future[Report]] = queue.SimpleQueue()

    def start(slot: _Slot, number: int) -> None:
        del waiting[bisect.bisect_left(waiting, number)]
        future = slot(number)
        running[future] = number, slot
        future.add_done_callback(done.put)

    try:
        offset = 0 if is_first else chance.randrange(len(missing))
        for place, slot in enumerate(slots):
            start(slot, missing[(offset + place * len(missing) // len(slots)) % len(missing)])
        while running:
            future = done.get()
            number, slot = running.pop(future)
            report = future.result()
            error = report.error.restored()
            if error is not None:
                raise error
            yield number, report
            met += not report.has_written
            if met * _SHARDS_IN_LISTING > len(waiting):  # A listing now costs less than asking.
                met = 0
                left = still_missing(waiting)
                yield from ((other, Report()) for other in set(waiting) - set(left))
                waiting[:] = left
            place = bisect.bisect_left(waiting, number)
            if report.has_written and waiting[place : place + 1] == [number + 1]:
                start(slot, number + 1)
            elif waiting:
                start(slot, chance.choice(waiting))
    finally:
        for future in running:
            future.cancel()


def _finish(job: Job, written: list[int]) -> list[Summary]:
    """Writes the manifest, or else checks that it lists the shards as this call has made them."""
    folder = job.folder
    summaries = folder.manifest(job.header)
    if summaries is None:
        summaries = folder.read_summaries(job.header, range(job.header.shard_count))
        _refuse_damage(job, summaries)
        return summaries if folder.finish(job.header, summaries) else _finish(job, written)
    for number, summary in zip(written, folder.read_summaries(job.header, written), strict=True):
        if summary != summaries[number]:
            raise job.not_repeatable(number)
    _refuse_damage(job, summaries)
    return summaries


def _report(job: Job, summaries: list[Summary]) -> None:
    logging.info(
        "prepare made %d examples of %.1f MB from %d inputs, in %s.",
        sum(summary.examples for summary in summaries),
        sum(summary.size for summary in summaries) / 1e6,
        job.header.size,
        job.folder,
    )
    _warn_of_outliers(job, summaries)
    _warn_of_lost_tokens(job, summaries)


def _warn_of_lost_tokens(job: Job, summaries: list[Summary]) -> None:
    of_rows = [RowSummary(*summary.rows) for summary in summaries if summary.rows]
    lost = sum(summary.lost_tokens for summary in of_rows)
    if lost and job.recipe.packing:
        logging.warning(
            "Some examples are longer than length=%s, so overflow=%r leaves out %d of %d tokens.",
            job.recipe.packing.length,
            job.recipe.packing.overflow,
            lost,
            lost + sum(summary.tokens for summary in of_rows),
        )


def _warn_of_outliers(job: Job, summaries: list[Summary]) -> None:
    unusual = [x for summary in summaries for x in summary.outliers or ()]
    unusual = [Feature.from_json(x) for x in unusual if x not in job.header.features]
    if any(summary.outliers for summary in summaries):
        logging.warning(
            "Some examples in %s have other features or types than the sampled ones, as in %s. "
            "All are stored, but reading is slower, and pack scans the folder. That does not "
            "happen if the function gives each example the same features and dtypes.",
            job.folder,
            sorted({trees.name_of(feature.path) for feature in unusual}) or "their values",
        )


def _refuse_damage(job: Job, summaries: list[Summary]) -> None:
    count = sum(len(summary.skipped or ()) for summary in summaries)
    if count > job.recipe.max_bad_records:
        raise DataError(
            f"The source of {job.folder} has {describe_skipped(summaries)}. To leave them out, "
            f"raise prepare's max_bad_records from {job.recipe.max_bad_records} to {count}. "
            "Finished shards stay."
        )


def _remove_partial(folder: Folder) -> None:
    """Killed callers leave such files. One that still runs finds its file finished, and goes on."""
    with contextlib.suppress(OSError):
        for name in os.listdir(folder.place):
            if name.endswith(PARTIAL) and name.startswith(("shard-", "dethost_")):
                os.remove(folder.path(name))
