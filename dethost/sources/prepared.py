"""A prepared folder as a reader."""

import bisect
import contextlib
import contextvars
import copy
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from dethost.batching.packable import PackedFeatures, leaves_of, spec_of
from dethost.batching.processors import Processor
from dethost.batching.raw import Stored
from dethost.batching.spec import ArraySpec, ExampleSpec
from dethost.errors import ArgumentError, DataError
from dethost.formats import pages
from dethost.formats.manifest import Folder, Summary, seal_of
from dethost.formats.page_reader import PageReader
from dethost.formats.records import Records
from dethost.formats.schema import NONE, RecordsDecoder, Schema
from dethost.formats.shards import Shard
from dethost.planning.packing import PackRules
from dethost.sources import prepared_slices, scanning
from dethost.sources.provenance import Holder, Origin, Search
from dethost.sources.reader import Reader
from dethost.sources.sharded import ShardedReader
from dethost.sources.slicers import Slicer
from dethost.storage.store import redact_url
from dethost.util.vectors import Ints

_keeps_inputs = contextvars.ContextVar("keeps_inputs", default=False)


@contextlib.contextmanager
def keeping_inputs() -> Iterator[None]:
    """Lets what `prepare` returns hold its input, to tell origins. A job frees that memory."""
    token = _keeps_inputs.set(True)
    try:
        yield
    finally:
        _keeps_inputs.reset(token)


class PreparedReader(ShardedReader):
    def __init__(
        self, folder: Folder, columns: list[str] | None = None, inputs: Reader | None = None
    ) -> None:
        header = folder.header()
        summaries = folder.manifest(header) if header else None
        if header is None or summaries is None:
            raise DataError(
                f"{folder} is not finished, since it has no manifest. Call prepare again, which "
                "goes on where it was."
            )
        self._place, self._schema, self._columns = folder.place, header.schema(), columns
        names = list(dict.fromkeys(key for x in self._schema.features for key in x.path[:1]))
        if missing := [name for name in columns or () if name not in names]:
            raise ArgumentError(f"{folder} has no column {missing[0]!r}. It has {names}.")
        paths = [folder.shard_path(header, number) for number in range(len(summaries))]
        shards = []
        for path, stamp, summary in zip(paths, folder.store.stat(paths), summaries, strict=True):
            pages.check_size(path, stamp.size, summary, header.payload)
            shards.append(Shard(path, summary.examples, stamp))
        features, by_path = tuple(self._schema.features), dict(zip(paths, summaries, strict=True))
        reader = functools.partial(
            PageReader, features=features, payload=header.payload, by_path=by_path
        )
        content = seal_of([header.features, [summary.digest for summary in summaries]])
        super().__init__(
            Records(folder.store, shards, reader),
            {"format": "prepared", "content": content},
            {"columns": columns},
        )
        self.files, self.pad_values = (), header.source.get("blanks")
        self._summaries, self._input_count = summaries, header.size
        self._inputs = inputs if _keeps_inputs.get() else None
        self.example_bytes = sum(summary.size for summary in summaries) / max(len(self), 1)
        decoder = RecordsDecoder(self._schema, columns)
        self.runs_python, self._chosen = not decoder.is_flat, decoder.chosen
        self._form = _even_form(self._schema, decoder, summaries)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_inputs": None}

    @functools.cached_property
    def decoder(self) -> Processor:
        return self._form or RecordsDecoder(self._schema, self._columns)

    def read(self, indices: Ints) -> Stored:
        if self._form is None:
            return super().read(indices)
        stored = Stored([np.zeros(0, np.uint8)] * len(self._chosen), {})
        if len(indices):
            places = self._records.shard_map.locate(indices)
            stored = self._records.reader.read_even(*places, self._chosen)
        pairs = zip(stored.arrays, self._form.specs, strict=True)
        arrays = [x.view(spec.dtype).reshape(len(indices), *spec.shape or ()) for x, spec in pairs]
        return Stored(arrays, stored.failures)

    def read_within(self, indices: Ints, most_bytes: float) -> Stored | None:
        if self._form is None:
            return super().read_within(indices, most_bytes)
        return self.read(indices) if self.stored_bytes(indices) <= most_bytes else None

    @property
    def kin(self) -> Hashable | None:
        shapes = self._form and next(tuple(x.least) for x in self._summaries if x.examples)
        return self._records.kin, tuple(self._chosen), shapes

    def joined(self, readers: Sequence[Any]) -> Reader | None:
        if (records := Records.joined([reader._records for reader in readers])) is None:
            return None
        whole = copy.copy(self)
        by_path = {
            x.path: summary
            for own in readers
            for x, summary in zip(own._records.shards, own._summaries, strict=True)
        }
        whole._records, whole._summaries = records, list(by_path.values())
        return whole

    def slicer(self, rules: PackRules) -> Slicer | None:
        numbers = self._chosen
        specs = prepared_slices.specs_of(self._schema, numbers, self._summaries, rules)
        hidden = (n for n in numbers if self._schema.features[n].kind == "value")
        if rules.names is None and any(map(self._holds_numbers, hidden)):
            return None
        if specs is None or (chosen := PackedFeatures.among(specs, rules)).lacking(rules):
            return None
        return prepared_slices.PreparedSlicer(self._records, self._schema, chosen, rules)

    def _holds_numbers(self, number: int) -> bool:
        """Looks at the largest value of a feature, which the first examples may have lacked."""
        dim = self._schema.bounds[number]
        if not len(self):
            return False
        shard = int(np.argmax([x.most[dim] if x.examples else NONE - 1 for x in self._summaries]))
        records = np.arange(self._summaries[shard].examples)
        sizes = self._records.reader.places(np.full_like(records, shard), records)[1][:, dim]
        index = sum(x.examples for x in self._summaries[:shard]) + sizes.argmax()
        (example,) = scanning.examples_at(self, np.array([index]))
        path = self._schema.features[number].path
        values = (x for own, x in leaves_of(example) if own[: len(path)] == path)
        return any((spec := spec_of(x)) and spec.shape and np.size(x) for x in values)

    def input_at(self, index: int) -> int:
        shards, records = self._records.shard_map.locate(np.array([index]))
        rows, is_valid = self._records.reader.rows(shards, records)
        if not is_valid[0]:
            raise pages.unfit(self._records.shards[shards[0]].path, "its table is damaged")
        return int(rows[0, 1])

    def origins(self, index: int) -> list[Origin]:
        if self._inputs is None:
            return [Origin(redact_url(self._place), "input", self.input_at(index))]
        return self._inputs.origins(self.input_at(index))

    def holders(self, search: Search) -> list[Holder]:
        inputs = []
        if self._inputs is not None:
            inputs = self._inputs.holders(search)
        elif search.number < self._input_count and (not search.file or search.names(self._place)):
            inputs = [(search.number, Origin(redact_url(self._place), "input", search.number))]
            search.met.append(inputs[0][1])
        first_of = functools.partial(bisect.bisect_left, range(len(self)), key=self.input_at)
        return [
            (index, origin)
            for number, origin in inputs
            for index in range(first_of(number), first_of(number + 1))
        ]

    def __repr__(self) -> str:
        return f"FileSource({redact_url(self._place)!r})"


def _even_form(
    schema: Schema, decoder: RecordsDecoder, summaries: list[Summary]
) -> ExampleSpec | None:
    """Describes records that are arrays of one shape each, as packed rows are."""
    bounds = {tuple(x) for each in summaries if each.examples for x in (each.least, each.most)}
    if len(bounds) != 1 or min(dims := bounds.pop()) <= 0:
        return None
    specs = []
    for number in decoder.chosen:
        if not (feature := schema.features[number]).is_array:
            return None
        specs.append(
            ArraySpec(dims[schema.bounds[number] :][: feature.rank], schema.dtypes[number])
        )
    return ExampleSpec(decoder.structure, specs)
