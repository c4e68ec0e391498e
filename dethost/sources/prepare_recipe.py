"""What `prepare` makes: a source and its function, the header that describes them, and a shard."""

import collections
import hashlib
import json
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import google_crc32c
from absl import logging

from dethost.batching.copying import copying_caller
from dethost.batching.user_functions import Function, accepts_arguments, code_of, invoke
from dethost.errors import ArgumentError, DataError, ExampleError
from dethost.formats.prepared_folder import Folder, Header, ShardWriter, payload_for, seal_of
from dethost.formats.prepared_schema import SchemaLearner, pack_value
from dethost.planning.state import differences
from dethost.sources import scanning
from dethost.sources.reader import Reader
from dethost.storage.files import StoreFile, store_for
from dethost.storage.store import is_url, redact_url
from dethost.util.processes import SentError
from dethost.util.progress import progress
from dethost.util.trees import Tree

# The header keeps the results of this many inputs, in runs from this many places.
_SAMPLES = 36
_SAMPLED_RUNS = 3
# How many inputs are run twice, to notice a function that keeps state.
_REPEATED_SAMPLES = 3
# How many outputs to look through for the type of a feature that is None or empty at first.
_MAX_UNTYPED = 1000
_SHARD_BYTES = 128 << 20
_GUESSED_EXAMPLE_BYTES = 4096
_MIN_SHARDS = 32
_MAX_INPUTS_IN_SHARD = 2**20
_MAX_COMPARED_BYTES = 256 << 20
_SPOOLED_IN_MEMORY = 4 << 20
_END = object()
_KEEPS_STATE = (
    "prepare's function gave another result when it was called again. It is called more than once "
    "on some inputs, in any order and in several processes, so it must keep no state and seed "
    "whatever it draws by the example. To drop duplicates, select the examples to keep first"
)


class Recipe:
    """A source and the function that prepares it. An input gives any number of outputs.

    Attributes:
        seconds: How long the function took on each sample.
    """

    def __init__(self, reader: Reader, function: Function | None, is_shared: bool = False) -> None:
        """`is_shared` says that several threads call this very function."""
        self.reader = reader
        self.function = function
        self._call: Function = copying_caller(code_of(function)).call if is_shared else invoke
        self.seconds: list[float] = []

    def failure(self, index: int, problem: object) -> ExampleError:
        example = self.reader.provenance.describe(index)
        return ExampleError(f"At {example}: {str(problem).rstrip('.')}.")

    def outputs(self, indices: range) -> Iterator[tuple[int, Iterator[Tree]]]:
        """Yields each input's index, and its outputs. Each must be used before the next."""
        for index, example in zip(indices, scanning.examples(self.reader, indices), strict=True):
            yield index, self._outputs_of(index, example)

    def _outputs_of(self, index: int, example: Tree) -> Iterator[Tree]:
        result = example
        try:
            if self.function is not None:
                is_spread = type(example) is tuple and accepts_arguments(
                    self.function, len(example)
                )
                result = self._call(self.function, *(example if is_spread else [example]))
            if isinstance(result, Iterator):
                while (output := self._call(next, result, _END)) is not _END:
                    if output is not None:
                        yield output
                return
        except Exception as error:
            raise self.failure(index, f"prepare's function raised {error!r}") from error
        if self.function and _is_list_of_dicts(result):
            raise self.failure(
                index,
                "prepare's function returned a list of dicts. For several examples, yield each",
            )
        if result is not None:
            yield result

    def digested(self, index: int, outputs: Iterable[Tree], digest: Any) -> Iterator[Tree]:
        """Passes outputs on, and adds them to a digest that does not depend on a schema."""
        for output in outputs:
            try:
                digest.update(pack_value(_with_sorted_keys(output)))
            except (TypeError, ValueError, RecursionError) as error:
                raise self.failure(index, f"the result cannot be stored: {error}") from None
            yield output

    def make_header(self, version: str | None) -> Header:
        """Runs the function on a sample, to learn the schema and to know the function again."""
        size = len(self.reader)
        learner = SchemaLearner()
        samples = self._sample(self._sampled_runs(), learner)
        repeated = self._sample([range(min(size, _REPEATED_SAMPLES))])
        for sample, again in zip(samples, repeated, strict=False):
            if sample != again:
                raise self.failure(sample[0], _KEEPS_STATE)
        if not learner.is_complete:
            self._learn_more(learner)
        example_bytes = max(self.reader.facts.example_bytes or _GUESSED_EXAMPLE_BYTES, 1)
        run = min(int(_SHARD_BYTES / example_bytes), -(-size // _MIN_SHARDS), _MAX_INPUTS_IN_SHARD)
        is_packed = self.reader.facts.pad_values is not None
        return Header(
            version=version,
            source=self._describe_source(),
            size=size,
            files=[self._digest_of_versions(), self._checksum_of_files()],
            run=max(run, 1),
            features=[[list(path), kind, rank] for path, kind, rank in learner.features()],
            samples=samples,
            payload=payload_for(learner.record_sizes if is_packed else set()),
        )

    def refuse_other(self, folder: Folder, header: Header, version: str | None) -> None:
        """Raises unless this would make the same shards, as far as can be told."""
        then = {"version": header.version, "size": header.size, "source": header.source}
        now = {"version": version, "size": len(self.reader), "source": self._describe_source()}
        for key in then:
            for name, before, after in differences(key, then[key], now[key]):
                raise _refusal(folder, f"with {name}={before:.200}, and now that is {after:.200}")
        samples = self._sample(_as_runs(index for index, _ in header.samples))
        for sample, stored in zip(samples, header.samples, strict=True):
            if sample != stored:
                example = self.reader.provenance.describe(sample[0])
                cause = f"by another function or from other data: {example}"
                raise _refusal(folder, f"{cause} now gives another result")
        versions, checksum = header.files
        if versions == self._digest_of_versions():
            return
        if checksum is None:
            logging.warning(
                "The source's files were copied or written again since %s was begun. Their sizes "
                "and a sample are the same, so it is used. If they were edited, prepare anew.",
                folder,
            )
        elif checksum != self._checksum_of_files():
            raise _refusal(folder, "from files that have been edited since")

    def _sampled_runs(self) -> list[range]:
        size = len(self.reader)
        if not size:
            return []
        block_start = self.reader.provenance.block_start
        starts = sorted({block_start(size * n // _SAMPLED_RUNS) for n in range(_SAMPLED_RUNS)})
        length = _SAMPLES // len(starts)
        limits = [*starts[1:], size]
        return [range(x, min(x + length, limit)) for x, limit in zip(starts, limits, strict=True)]

    def _sample(
        self, runs: Iterable[range], learner: SchemaLearner | None = None
    ) -> list[list[Any]]:
        """Returns each input's index with a digest of its outputs."""
        samples = []
        for run in runs:
            for index, outputs in self.outputs(run):
                digest = hashlib.sha256()
                started = time.monotonic()
                for output in self.digested(index, outputs, digest):
                    if learner is not None:
                        self._learn(learner, index, output)
                samples.append([index, _short(digest)])
                self.seconds.append(time.monotonic() - started)
        return samples

    def _learn(self, learner: SchemaLearner, index: int, output: Tree) -> None:
        try:
            learner.add(output)
        except ValueError as error:
            raise self.failure(index, error) from None

    def _learn_more(self, learner: SchemaLearner) -> None:
        seen = 0
        with progress("Looking for a first example", len(self.reader), " examples") as bar:
            for index, outputs in self.outputs(range(len(self.reader))):
                for output in outputs:
                    self._learn(learner, index, output)
                    seen += 1
                if learner.is_complete or seen >= _MAX_UNTYPED:
                    return
                bar.update()

    def _describe_source(self) -> dict[str, Any]:
        described = {**self.reader.identity, **self.reader.fingerprint}
        pad_values = self.reader.facts.pad_values
        if pad_values is not None:
            # JSON holds no bytes, and NaN would differ from itself.
            numbers = {k: x for k, x in pad_values.items() if isinstance(x, int | float) and x == x}
            described["blanks"] = numbers
        return dict(json.loads(json.dumps(described)))

    def _digest_of_versions(self) -> str:
        return seal_of([file.version.tag for file in self.reader.facts.files])

    def _checksum_of_files(self) -> str | None:
        files = self.reader.facts.files
        if sum(file.size for file in files) > _MAX_COMPARED_BYTES:
            return None
        checksum = 0
        stores = {}
        for file in files:
            scheme = file.path.split(":")[0] if is_url(file.path) else ""
            if scheme not in stores:
                stores[scheme] = store_for(file.path)
            opened = StoreFile(stores[scheme], file.path, file.size)
            while content := opened.read(opened.read_size):
                checksum = google_crc32c.extend(checksum, content)
        return f"{checksum:08x}"


class Report(NamedTuple):
    """What became of one shard.

    Attributes:
        has_written: False if another caller was there first.
        differing: An input for which this caller got another result than the header has.
    """

    has_written: bool = False
    differing: int | None = None
    error: SentError = SentError([])


class Job(NamedTuple):
    """Writes the shards of a folder, in whichever thread, process or machine."""

    recipe: Recipe
    folder: Folder
    header: Header

    def write(self, number: int) -> Report:
        folder = self.folder
        path = folder.shard_path(self.header, number)
        if folder.store.stat_if_exists([path]) != [None]:
            return Report()
        self._check_folder()
        # Beside the shard, where there must be room anyway.
        place = None if folder.store.is_remote else folder.place
        try:
            with tempfile.SpooledTemporaryFile(_SPOOLED_IN_MEMORY, dir=place, prefix=".") as spool:
                writer = ShardWriter(spool, self.header.schema().width)
                differing = self._fill(writer, number)
                summary = writer.summary()
                self._check_folder()
                if folder.store.create(path, writer.chunks(self.header, number, summary)):
                    return Report(True, differing)
        except OSError as error:
            where = "" if place else f" in {tempfile.gettempdir()}, which TMPDIR sets"
            raise DataError(f"{redact_url(path)} cannot be written{where}: {error}") from error
        if folder.read_summaries(self.header, [number]) != [summary]:
            raise self.not_repeatable(number)
        return Report()

    def not_repeatable(self, number: int) -> DataError:
        """Returns the error for a shard that two callers have made differently."""
        path = redact_url(self.folder.shard_path(self.header, number))
        inputs = self.header.inputs(number)
        return DataError(
            f"{path} came out in two ways, from the inputs {inputs[0]} to {inputs[-1]}. The "
            "function must give the same result each time, on every machine: seed whatever it "
            "draws by the example. Then delete the folder, and prepare again."
        )

    def _check_folder(self) -> None:
        if self.folder.header() != self.header:
            raise ArgumentError(
                f"A worker does not find the header that this call found in {self.folder}. Either "
                "the folder was deleted meanwhile, or the machines do not share it: then prepare "
                "into a bucket or onto a network disk."
            )

    def _fill(self, writer: ShardWriter, number: int) -> int | None:
        """Adds a shard's records. It returns a sampled input that now gives another result."""
        schema = self.header.schema()
        samples = dict(map(tuple, self.header.samples))
        differing = None
        for index, outputs in self.recipe.outputs(self.header.inputs(number)):
            if index in samples:
                digest = hashlib.sha256()
                outputs = self.recipe.digested(index, outputs, digest)
            for output in outputs:
                try:
                    dims, record = schema.encode(output)
                except ValueError as error:
                    raise self.recipe.failure(index, error) from None
                writer.add(index, dims, record)
            if index in samples and _short(digest) != samples[index]:
                differing = index
        return differing


def _short(digest: Any) -> str:
    return str(digest.hexdigest()[:16])


def _as_runs(indices: Iterable[int]) -> list[range]:
    runs = collections.defaultdict(list)
    for place, index in enumerate(indices):
        runs[index - place].append(index)
    return [range(run[0], run[-1] + 1) for run in runs.values()]


def _is_list_of_dicts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)


def _with_sorted_keys(value: Any) -> Any:
    """The order of a dict's keys may come from a set, and so differ between processes."""
    if isinstance(value, Mapping):
        return {key: _with_sorted_keys(value[key]) for key in sorted(value, key=str)}
    return list(map(_with_sorted_keys, value)) if _is_list_of_dicts(value) else value


def _refusal(folder: Folder, how: str) -> ArgumentError:
    return ArgumentError(
        f"{folder} was prepared {how}. It is left as it is. Prepare into another folder, or delete "
        "this one. To read a finished one as it is, use FileSource(directory)."
    )
