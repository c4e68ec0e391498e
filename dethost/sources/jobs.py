"""Writing one shard of a prepared folder, in whichever thread, process or machine."""

import hashlib
import pickle
import tempfile
import threading
from typing import NamedTuple

from dethost.errors import ArgumentError, DataError, Error, WorkerError
from dethost.formats import pages
from dethost.formats.manifest import Folder, Header
from dethost.sources.recipe import Recipe, sample_of
from dethost.storage.store import redact_url
from dethost.util.processes import SentError

_SPOOLED_IN_MEMORY = 4 << 20

# Each thread loads a copy of its own, so that they share no function's state.
_loaded = threading.local()


class Report(NamedTuple):
    """`differing` is an input for which this caller got another result than the header has."""

    has_written: bool = False
    differing: int | None = None
    error: SentError = SentError([])


class Job(NamedTuple):
    recipe: Recipe
    folder: Folder
    header: Header

    def write(self, number: int) -> Report:
        folder, path = self.folder, self.folder.shard_path(self.header, number)
        if folder.store.stat_if_exists([path]) != [None]:
            return Report()
        self._check_folder()
        # Beside the shard, where there must be room anyway.
        place = None if folder.store.is_remote else folder.place
        try:
            with tempfile.SpooledTemporaryFile(_SPOOLED_IN_MEMORY, dir=place, prefix=".") as spool:
                writer = pages.ShardWriter(spool, self.header.schema().width)
                differing = self._fill(writer, number)
                summary = writer.summary()
                self._check_folder()
                if folder.store.create(path, writer.chunks(self.header, number, summary)):
                    return Report(True, differing)
        except OSError as error:
            where = f" in {tempfile.gettempdir()}, which TMPDIR sets" * (place is None)
            raise DataError(f"{redact_url(path)} cannot be written{where}: {error}") from error
        if pages.summaries(folder.store, self.header, {number: path}) != [summary]:
            raise not_repeatable(path, self.header.inputs(number))
        return Report()

    def _check_folder(self) -> None:
        if self.folder.header() != self.header:
            raise ArgumentError(
                f"A worker does not find the header that this call found in {self.folder}. Either "
                "the folder was deleted meanwhile, or the machines do not share it: then prepare "
                "into a bucket or onto a network disk."
            )

    def _fill(self, writer: pages.ShardWriter, number: int) -> int | None:
        recipe, schema, differing = self.recipe, self.header.schema(), None
        samples = dict(map(tuple, self.header.samples))
        for index, outputs in recipe.outputs(self.header.inputs(number)):
            if index in samples:
                outputs = recipe.digested(index, outputs, digest := hashlib.sha256())
            for output in outputs:
                try:
                    dims, record = schema.encoded(output)
                except ValueError as error:
                    raise recipe.failure(index, str(error)) from None
                writer.add(index, dims, record)
            if index in samples and sample_of(digest) != samples[index]:
                differing = index
        return differing


def not_repeatable(path: str, inputs: range) -> DataError:
    return DataError(
        f"{redact_url(path)} came out in two ways, from the inputs {inputs[0]} to {inputs[-1]}. The "
        "function must give the same result each time, on every machine: seed whatever it draws by "
        "the example. Then delete the folder, and prepare again."
    )


def write_pickled(name: str, pickled: bytes, number: int) -> Report:
    """`pickled` may be empty where this thread has had the job before."""
    try:
        if getattr(_loaded, "name", None) != name:
            _loaded.job, _loaded.name = _unpickled(pickled), name
        report: Report = _loaded.job.write(number)
    except BaseException as error:
        return Report(error=SentError.of(error))
    return report


def _unpickled(pickled: bytes) -> Job:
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
