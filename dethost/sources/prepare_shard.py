"""Making one shard of a prepared folder from its run of inputs, wherever that happens."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from dethost.errors import ArgumentError, DataError
from dethost.formats.prepared_folder import Folder, Header, ShardWriter, Summary
from dethost.formats.prepared_rows import layout_of
from dethost.formats.prepared_schema import OUTLIER, SchemaLearner, unpack_value
from dethost.sources.pack import PackedReader
from dethost.sources.prepare_recipe import UNSTORABLE, Recipe, short_digest
from dethost.sources.prepare_rows import DocumentPacker, store_packed
from dethost.storage.local import PARTIAL
from dethost.storage.store import base_name, redact_url
from dethost.util.processes import SentError
from dethost.util.trees import Tree
from dethost.util.vectors import as_ints


class Report(NamedTuple):
    """What became of one shard.

    Attributes:
        has_written: False if another caller was there first.
        differing: An input for which this caller got another result than the header has.
        files: For each file that its inputs lie in, whether any of them gave an output.
    """

    has_written: bool = False
    differing: int | None = None
    files: Mapping[str, bool] = {}
    error: SentError = SentError([])


class _Run:
    """Goes through the outputs of a shard's inputs, and notes what became of each input.

    Attributes:
        skipped: The damaged inputs that were left out.
    """

    def __init__(self, recipe: Recipe, header: Header, number: int) -> None:
        self._recipe = recipe
        self._samples = dict(map(tuple, header.samples))
        self.inputs = header.inputs(number)
        self.skipped: list[int] = []
        self._differing: int | None = None
        self._has_outputs = np.zeros(len(self.inputs), bool)

    def __iter__(self) -> Iterator[tuple[int, Tree]]:
        """Yields each output, after the index of its input."""
        for index, outputs in self._recipe.outputs(self.inputs, self.skipped):
            if index in self._samples:
                digest = hashlib.sha256()
                outputs = self._recipe.digested(index, outputs, digest)
            for output in outputs:
                self._has_outputs[index - self.inputs.start] = True
                yield index, output
            if index in self._samples and short_digest(digest) != self._samples[index]:
                self._differing = index

    def named_skipped(self) -> list[Any] | None:
        """Names the inputs without their folders, which may differ between machines."""
        named = []
        for index in self.skipped:
            origins = self._recipe.reader.provenance.origins(index)
            names = [str(x._replace(file=x.file and base_name(x.file))) for x in origins]
            named.append([index, ", ".join(names)])
        return named or None

    def report(self) -> Report:
        files: dict[str, bool] = {}
        for records in self._recipe.reader.provenance.records(as_ints(self.inputs)):
            has_outputs = bool(self._has_outputs[records.rows].any())
            files[records.path] = files.get(records.path) or has_outputs
        return Report(True, self._differing, files)


class Job(NamedTuple):
    """Writes the shards of a folder, in whichever thread, process or machine."""

    recipe: Recipe
    folder: Folder
    header: Header

    def missing(self, numbers: Sequence[int]) -> list[int]:
        """Returns those of these shards that nobody has written yet."""
        paths = [self.folder.shard_path(self.header, number) for number in numbers]
        versions = self.folder.store.stat_if_exists(paths)
        return [number for number, found in zip(numbers, versions, strict=True) if found is None]

    def write(self, number: int) -> Report:
        folder = self.folder
        path = folder.shard_path(self.header, number)
        if not self.missing([number]):
            return Report()
        self._check_folder()
        run = _Run(self.recipe, self.header, number)
        try:
            with _spool(folder) as spool:
                writer = ShardWriter(spool, self.header.schema().width)
                summary = self._fill(writer, run)
                self._check_folder()
                if folder.store.create(path, writer.chunks(self.header, number, summary)):
                    return run.report()
        except OSError as error:
            is_remote = folder.store.is_remote
            where = f" in {tempfile.gettempdir()}, which TMPDIR sets" if is_remote else ""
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
                "into object storage or onto a network disk."
            )

    def _fill(self, writer: ShardWriter, run: _Run) -> Summary:
        if self.header.rows is None:
            fields = {"outliers": self._add_examples(writer, run)}
        else:
            with _spool(self.folder) as spool:
                fields = {"rows": self._add_rows(writer, run, spool)}
        return writer.summary()._replace(skipped=run.named_skipped(), **fields)

    def _add_examples(self, writer: ShardWriter, run: _Run) -> Any:
        """Adds a record for each output. It returns the outliers' features, if there are any."""
        schema = self.header.schema()
        outliers = None
        for index, output in run:
            try:
                dims, record = schema.encode(output)
            except UNSTORABLE as error:
                raise self.recipe.unstorable(index, error) from None
            if dims[0] <= OUTLIER:
                outliers = outliers or SchemaLearner()
                outliers.add(unpack_value(record))
            writer.add(index, dims, record)
        return outliers and [feature.as_json() for feature in outliers.features(marks_untyped=True)]

    def _add_rows(self, writer: ShardWriter, run: _Run, spool: IO[bytes]) -> Any:
        """Adds a record for each packed row, and returns their summary."""
        assert self.header.rows is not None
        reader = self.recipe.reader
        if self.recipe.packing is None:
            assert isinstance(reader, PackedReader)

            def skip(index: int, damage: Exception) -> None:
                self.recipe.skip(index, damage, run.skipped)

            return list(store_packed(writer, reader, run.inputs, spool, skip))
        packer = DocumentPacker(layout_of(self.header.rows), spool, reader.provenance)
        for index, output in run:
            packer.add(index, output)
        return list(packer.write(writer))


@contextlib.contextmanager
def _spool(folder: Folder) -> Iterator[IO[bytes]]:
    """Yields a temporary file. For a folder on a disk it lies there, where there must be room."""
    if folder.store.is_remote:
        with tempfile.TemporaryFile() as file:
            yield file
        return
    # It keeps its name while it is open, since a mounted bucket has no nameless files.
    descriptor, path = tempfile.mkstemp(PARTIAL, "shard-", folder.place)
    try:
        with open(descriptor, "w+b") as file:
            yield file
    finally:
        with contextlib.suppress(OSError):
            os.remove(path)
