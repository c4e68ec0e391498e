"""What `prepare` makes: a source and its function, and the header that describes them."""

import collections
import hashlib
import itertools
import json
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import google_crc32c
import numpy as np
from absl import logging

from dethost.batching.copying import copying_caller
from dethost.batching.user_functions import Function, accepts_arguments, code_of, invoke
from dethost.errors import ArgumentError, DataError, ExampleError
from dethost.formats.prepared_folder import (
    Folder,
    Header,
    payload_for,
    seal_of,
)
from dethost.formats.prepared_rows import describe_layout, record_features
from dethost.formats.prepared_schema import (
    SchemaLearner,
    pack_value,
)
from dethost.planning.permutation import derive
from dethost.planning.state import differences
from dethost.sources import scanning
from dethost.sources.pack import PackedReader
from dethost.sources.prepare_rows import Packing, RowLearner, compared_packings
from dethost.sources.provenance import Provenance
from dethost.sources.reader import Reader
from dethost.storage.files import StoreFile, store_for
from dethost.storage.store import is_url
from dethost.util.progress import progress
from dethost.util.trees import Tree

# The header keeps the results of this many inputs, and of the first of as many joined sources.
_SAMPLES = 36
_TYPED_RUNS = 3
# How much of compressed files and row groups may be decoded to reach those.
_MAX_SAMPLED_BYTES = 256 << 20
# How many inputs are run twice, to notice a function that keeps state.
_REPEATED_SAMPLES = 3
# How many outputs to look through for the type of a feature that is None or empty at first.
_MAX_UNTYPED = 1000
_SHARD_BYTES = 128 << 20
_GUESSED_EXAMPLE_BYTES = 4096
_MIN_SHARDS = 32
# A shard's documents are packed among themselves, which takes about so many rows to go well.
_MIN_PACKED_ROWS = 512
_MAX_INPUTS_IN_SHARD = 2**20
_MAX_COMPARED_BYTES = 256 << 20
_END = object()
UNSTORABLE = (TypeError, ValueError, OverflowError, RecursionError)
_KEEPS_STATE = (
    "prepare's function gave another result when it was called again. It is called more than once "
    "on some inputs, in any order and in several processes, so it must keep no state and seed "
    "whatever it draws by the example. To drop duplicates, select the examples to keep first"
)


class Recipe:
    """A source and the function that prepares it. An input gives any number of outputs.

    Attributes:
        packing: How to pack the outputs, if at all.
        seconds: How long the function took on each sample.
    """

    def __init__(
        self,
        reader: Reader,
        function: Function | None,
        packing: Packing | None,
        max_bad_records: int,
        is_shared: bool,
    ) -> None:
        """`is_shared` says that several threads call this very function."""
        self.reader = reader
        self.function = function
        self.packing = packing
        self.max_bad_records = max_bad_records
        self._call: Function = copying_caller(code_of(function)).call if is_shared else invoke
        self.seconds: list[float] = []

    def failure(self, index: int, problem: object) -> ExampleError:
        example = self.reader.provenance.describe(index)
        return ExampleError(f"At {example}: {str(problem).rstrip('.')}.")

    def unstorable(self, index: int, error: Exception) -> ExampleError:
        return self.failure(
            index,
            f"the result cannot be stored: {error}. Convert it in the function. If that changes "
            "other results too, prepare into a new folder",
        )

    def outputs(
        self, indices: range | Sequence[int], skipped: list[int] | None = None
    ) -> Iterator[tuple[int, Iterator[Tree]]]:
        """Yields each input's index, and its outputs. Each must be used before the next.

        A damaged input gives no output, and its index is added to `skipped`.
        """
        skipped = [] if skipped is None else skipped
        examples = scanning.examples(self.reader, indices, yields_damage=True)
        for index, example in zip(indices, examples, strict=True):
            yield index, self._outputs_of(index, example, skipped)

    def skip(self, index: int, damage: Exception, skipped: list[int]) -> None:
        """Adds a damaged input to `skipped`, or raises if those are too many."""
        skipped.append(index)
        if len(skipped) > self.max_bad_records:
            raise DataError(
                f"{damage} To leave such inputs out, raise prepare's max_bad_records, which is "
                f"{self.max_bad_records}. Finished shards stay."
            ) from damage.__cause__

    def _outputs_of(self, index: int, example: Tree, skipped: list[int]) -> Iterator[Tree]:
        if isinstance(example, DataError):
            self.skip(index, example, skipped)
            return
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
            failure = self.failure(index, f"prepare's function raised {error!r}")
            failure.__cause__ = error
            if not (isinstance(error, DataError) and self.max_bad_records):
                raise failure from error
            self.skip(index, failure, skipped)
            return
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
            except UNSTORABLE as error:
                raise self.unstorable(index, error) from None
            yield output

    def make_header(self, version: str | None) -> Header:
        """Runs the function on a sample, to learn the schema and to know the function again."""
        learner = self._make_learner()
        indices = _sampled_inputs(self.reader)
        # Types go by fixed inputs first, since a folder's identity and dtypes depend on those.
        typed = _typed_inputs(self.reader) if isinstance(learner, SchemaLearner) else indices
        digests = self._sample(typed, learner)
        typed_bytes = learner.total_bytes
        for index, again in self._sample(typed[:_REPEATED_SAMPLES]).items():
            if digests[index] != again:
                raise self.failure(index, _KEEPS_STATE)
        if not learner.is_complete:
            self._learn_more(learner)
        if isinstance(learner, SchemaLearner):
            learner.settle()
        bytes_before = learner.total_bytes
        digests |= self._sample([index for index in indices if index not in digests], learner)
        output_bytes = (typed_bytes + learner.total_bytes - bytes_before) / max(len(digests), 1)
        if isinstance(learner, RowLearner):
            storage = self._storage_of_rows(learner, output_bytes)
        else:
            storage = self._storage_of_examples(learner, output_bytes)
        return Header(
            version=version,
            source=self._describe_source(),
            size=len(self.reader),
            files=[self._digest_of_versions(), self._checksum_of_files()],
            samples=[[index, digests[index]] for index in indices],
            **storage,
        )

    def _make_learner(self) -> SchemaLearner | RowLearner:
        if self.packing is not None:
            return RowLearner(self.packing)
        if isinstance(self.reader, PackedReader) and self.function is None:
            return RowLearner(self.reader.layout)
        return SchemaLearner()

    def _storage_of_examples(self, learner: SchemaLearner, output_bytes: float) -> dict[str, Any]:
        """Returns the header's fields that say how the outputs are stored."""
        input_bytes = self.reader.facts.example_bytes or _GUESSED_EXAMPLE_BYTES
        longest = int(_SHARD_BYTES / max(input_bytes, output_bytes, 1))
        run = min(longest, -(-len(self.reader) // _MIN_SHARDS), _MAX_INPUTS_IN_SHARD)
        pad_values = self.reader.facts.pad_values
        unusual = {k: x for k, x in (pad_values or {}).items() if x and not _is_plain_number(x)}
        return {
            "run": max(run, 1),
            "features": [feature.as_json() for feature in learner.features()],
            "payload": payload_for(set() if pad_values is None else learner.record_sizes),
            "pad_values": pack_value(unusual).hex() if unusual else None,
        }

    def _storage_of_rows(self, learner: RowLearner, output_bytes: float) -> dict[str, Any]:
        layout = learner.checked_layout(self.reader.provenance)
        rows = describe_layout(layout)
        size = len(self.reader)
        run = size / _MIN_SHARDS
        if output_bytes:
            run = min(run, _SHARD_BYTES / output_bytes)
        if isinstance(self.reader, PackedReader) and self.packing is None:
            rows["documents"] = len(self.reader.documents)
        elif output_bytes:
            run = max(run, _MIN_PACKED_ROWS * learner.row_bytes / output_bytes)
        # Runs of one length, since a short last one would pack badly.
        count = max(round(size / max(run, 1)), -(-size // _MAX_INPUTS_IN_SHARD), 1)
        return {
            "run": max(-(-size // count), 1),
            "features": [feature.as_json() for feature in record_features(layout)],
            "payload": payload_for(set()),
            "rows": rows,
        }

    def refuse_other(self, folder: Folder, header: Header, version: str | None) -> None:
        """Raises unless this would make the same shards, as far as can be told."""
        then = {"version": header.version, "size": header.size, "source": header.source}
        now = {"version": version, "size": len(self.reader), "source": self._describe_source()}
        then["pack"], now["pack"] = compared_packings(header, self.packing)
        for key in then:
            for name, before, after in differences(key, then[key], now[key]):
                raise _refusal(folder, f"with {name}={before:.200}, and now that is {after:.200}")
        digests = self._sample([index for index, _ in header.samples])
        for index, stored in header.samples:
            if digests[index] != stored:
                example = self.reader.provenance.describe(index)
                cause = f"by another function or from other data: {example}"
                raise _refusal(folder, f"{cause} now gives another result")
        versions, checksum = header.files
        has_versions = all(file.version.settled < math.inf for file in self.reader.facts.files)
        if has_versions and versions == self._digest_of_versions():
            return
        if checksum is None:
            logging.warning(
                "The source's files may have been copied or written again since %s was begun. "
                "Their sizes and a sample are the same, so it is used. If they were edited, "
                "prepare anew.",
                folder,
            )
        elif checksum != self._checksum_of_files():
            raise _refusal(folder, "from files that have been edited since")

    def _sample(
        self, indices: list[int], learner: SchemaLearner | RowLearner | None = None
    ) -> dict[int, str]:
        """Returns a digest of each input's outputs."""
        digests = {}
        for index, outputs in self.outputs(indices):
            digest = hashlib.sha256()
            started = time.monotonic()
            for output in self.digested(index, outputs, digest):
                if learner is not None:
                    _learn(learner, index, output)
            digests[index] = short_digest(digest)
            self.seconds.append(time.monotonic() - started)
        return digests

    def _learn_more(self, learner: SchemaLearner | RowLearner) -> None:
        seen = 0
        with progress("Looking for a first example", len(self.reader), " examples") as bar:
            for index, outputs in self.outputs(range(len(self.reader))):
                for output in outputs:
                    _learn(learner, index, output)
                    seen += 1
                if learner.is_complete or seen >= _MAX_UNTYPED:
                    return
                bar.update()

    def _describe_source(self) -> dict[str, Any]:
        described = {**self.reader.identity, **self.reader.fingerprint}
        pad_values = self.reader.facts.pad_values
        if pad_values is not None:
            described["blanks"] = {k: x for k, x in pad_values.items() if _is_plain_number(x)}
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


def _learn(learner: SchemaLearner | RowLearner, index: int, output: Tree) -> None:
    if isinstance(learner, RowLearner):
        learner.add(index, output)
    else:
        learner.add(output)


def _typed_inputs(reader: Reader) -> list[int]:
    """Returns runs of inputs from a few places that are cheap to reach."""
    size = len(reader)
    places = {size * number // _TYPED_RUNS for number in range(_TYPED_RUNS if size else 0)}
    starts = set(map(reader.provenance.block_start, places))
    runs = (range(start, min(start + _SAMPLES // len(starts), size)) for start in starts)
    return sorted({index for run in runs for index in run})


def _sampled_inputs(reader: Reader) -> list[int]:
    """Returns the first input, the last, and one from each of the equal stretches between them."""
    size = len(reader)
    if size <= _SAMPLES:
        return list(range(size))
    bounds = [size * number // _SAMPLES for number in range(1, _SAMPLES)]
    # Equal steps could fall in with a period of the data.
    draws = derive(0, np.arange(_SAMPLES - 2)).tolist()
    stretches = zip(itertools.pairwise(bounds), draws, strict=True)
    between = [start + draw % (stop - start) for (start, stop), draw in stretches]
    provenance = reader.provenance
    indices = {0, *between, size - 1, *provenance.part_samples()[:_SAMPLES]}
    return sorted(_within_reach(provenance, sorted(indices)))


def _within_reach(provenance: Provenance, indices: list[int]) -> set[int]:
    """Moves indices towards the starts of their blocks, as far as the bound on decoding asks."""
    blocks = collections.defaultdict(list)
    for index in indices:
        first, nbytes = provenance.depth(index)
        blocks[index if first is None else first].append((index, nbytes))
    moved = set()
    left = float(_MAX_SAMPLED_BYTES)
    for first, members in blocks.items():
        _, deepest = members[-1]
        # The source's end gets all that the other blocks leave, which is at least half.
        is_last = members[-1][0] == indices[-1]
        reach = min(deepest, left if is_last else _MAX_SAMPLED_BYTES / (2 * len(blocks)))
        left -= reach
        scale = reach / deepest if deepest else 1
        moved |= {first + round((index - first) * scale) for index, _ in members}
    return moved


def short_digest(digest: Any) -> str:
    return str(digest.hexdigest()[:16])


def _is_plain_number(value: Any) -> bool:
    """JSON holds no bytes, and NaN would differ from itself."""
    return isinstance(value, int | float) and value == value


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
