"""A source and the function that prepares it: what they give, and the header that says so."""

import collections
import hashlib
import json
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import google_crc32c
from absl import logging

from dethost.batching.copying import copying_caller
from dethost.batching.user_functions import Function, code_of, invoke, takes
from dethost.errors import ArgumentError, ExampleError
from dethost.formats import pages, values
from dethost.formats.manifest import Folder, Header, seal_of
from dethost.formats.schema import Inference
from dethost.planning.state import differences
from dethost.sources import scanning
from dethost.sources.reader import Reader
from dethost.storage.files import StoreFile, store_for
from dethost.storage.store import is_url
from dethost.util.progress import progress
from dethost.util.trees import Tree

_SAMPLES = 36
# How many outputs to look through for the type of a feature that is None or empty at first.
_MOST_UNTYPED = 1000
_SHARD_BYTES, _GUESSED_BYTES = 128 << 20, 4096
_FEWEST_SHARDS, _LONGEST_RUN = 32, 2**20
_MOST_COMPARED_BYTES = 256 << 20
_END = object()
_KEEPS_STATE = (
    "prepare's function gave another result when it was called again. It is called more than once "
    "on some inputs, in any order and in several processes, so it must keep no state and seed "
    "whatever it draws by the example. To drop duplicates, select the examples to keep first"
)


class Recipe:
    """`is_shared` says that several threads call this very function.

    Attributes:
        seconds: How long the function took on each sample.
    """

    def __init__(self, reader: Reader, function: Function | None, is_shared: bool = False) -> None:
        self.reader, self.function = reader, function
        self._call: Function = copying_caller(code_of(function)).call if is_shared else invoke
        self.seconds: list[float] = []

    def failure(self, index: int, problem: str) -> ExampleError:
        return ExampleError(f"At {self.reader.describe(index)}: {problem.rstrip('.')}.")

    def outputs(self, indices: range) -> Iterator[tuple[int, Iterator[Tree]]]:
        """Yields each input's index, and its outputs. Each must be used before the next."""
        for index, example in zip(indices, scanning.examples(self.reader, indices), strict=True):
            yield index, self._outputs(index, example)

    def _outputs(self, index: int, example: Tree) -> Iterator[Tree]:
        function, call, result = self.function, self._call, example
        try:
            if function is not None:
                is_spread = type(example) is tuple and takes(function, len(example))
                result = call(function, *(example if is_spread else [example]))
            if isinstance(result, Iterator):
                while (output := call(next, result, _END)) is not _END:
                    if output is not None:
                        yield output
                return
        except Exception as error:
            raise self.failure(index, f"prepare's function raised {error!r}") from error
        if function and isinstance(result, list) and result and isinstance(result[0], Mapping):
            problem = (
                "prepare's function returned a list of dicts. For several examples, yield each"
            )
            raise self.failure(index, problem)
        if result is not None:
            yield result

    def digested(self, index: int, outputs: Iterable[Tree], digest: Any) -> Iterator[Tree]:
        """Passes outputs on, and adds them to a digest that does not depend on a schema."""
        for output in outputs:
            try:
                digest.update(values.packed(_sorted(output)))
            except (TypeError, ValueError, RecursionError) as error:
                raise self.failure(index, f"the result cannot be stored: {error}") from None
            yield output

    def _samples(self, runs: Iterable[range], inference: Inference | None) -> list[list[Any]]:
        samples = []
        for index, outputs in (pair for run in runs for pair in self.outputs(run)):
            digest, started = hashlib.sha256(), time.monotonic()
            for output in self.digested(index, outputs, digest):
                if inference is not None:
                    self._learn(inference, index, output)
            samples.append([index, sample_of(digest)])
            self.seconds.append(time.monotonic() - started)
        return samples

    def _learn(self, inference: Inference, index: int, output: Tree) -> None:
        try:
            inference.add(output)
        except ValueError as error:
            raise self.failure(index, str(error)) from None

    def _learn_more(self, inference: Inference) -> None:
        seen = 0
        with progress("Looking for a first example", len(self.reader), " examples") as bar:
            for index, outputs in self.outputs(range(len(self.reader))):
                for output in outputs:
                    self._learn(inference, index, output)
                    seen += 1
                if inference.is_sure or seen >= _MOST_UNTYPED:
                    return
                bar.update()

    def _source(self) -> dict[str, Any]:
        described = {**self.reader.identity, **self.reader.traits}
        if self.reader.pad_values is not None:
            # JSON holds no bytes, and NaN would differ from itself.
            pad_values = self.reader.pad_values.items()
            described["blanks"] = {
                k: x for k, x in pad_values if isinstance(x, int | float) and x == x
            }
        return dict(json.loads(json.dumps(described)))

    def _stamps(self) -> str:
        return seal_of([file.version.tag for file in self.reader.files])

    def _checksum(self) -> str | None:
        if sum(file.version.size for file in self.reader.files) > _MOST_COMPARED_BYTES:
            return None
        checksum, stores = 0, {}
        for file in self.reader.files:
            if (kind := is_url(file.path) and file.path.split(":")[0]) not in stores:
                stores[kind] = store_for(file.path)
            opened = StoreFile(stores[kind], file.path, file.version.size)
            while content := opened.read(opened.best_read):
                checksum = google_crc32c.extend(checksum, content)
        return f"{checksum:08x}"

    def header(self, version: str | None) -> Header:
        reader, inference, size = self.reader, Inference(), len(self.reader)
        starts = sorted({reader.block_start(size * n // 3) for n in range(3)}) if size else []
        runs = [
            range(start, min(start + _SAMPLES // len(starts), stop))
            for start, stop in zip(starts, [*starts[1:], size], strict=False)
        ]
        samples = self._samples(runs, inference)
        for own, again in zip(samples, self._samples([range(min(size, 3))], None), strict=False):
            if own != again:
                raise self.failure(own[0], _KEEPS_STATE)
        if not inference.is_sure:
            self._learn_more(inference)
        worth = int(_SHARD_BYTES / max(reader.example_bytes or _GUESSED_BYTES, 1))
        run = max(min(worth, -(-size // _FEWEST_SHARDS), _LONGEST_RUN), 1)
        features = [[list(path), kind, rank] for path, kind, rank in inference.features()]
        files, features = [self._stamps(), self._checksum()], features or [[[], "value", 0]]
        payload = pages.payload_for(inference.sizes if reader.pad_values is not None else set())
        return Header(version, self._source(), size, files, run, features, samples, payload)

    def refuse_other(self, folder: Folder, header: Header, version: str | None) -> None:
        """Raises unless this would make the same shards, as far as can be told."""
        then = {"version": header.version, "size": header.size, "source": header.source}
        now = {"version": version, "size": len(self.reader), "source": self._source()}
        for key in then:
            for name, before, after in differences(key, then[key], now[key]):
                raise _refusal(folder, f"with {name}={before:.200}, and now that is {after:.200}")
        runs = collections.defaultdict(list)
        for place, (index, _) in enumerate(header.samples):
            runs[index - place].append(index)
        samples = self._samples((range(run[0], run[-1] + 1) for run in runs.values()), None)
        for own, stored in zip(samples, header.samples, strict=True):
            if own != stored:
                cause = f"by another function or from other data: {self.reader.describe(own[0])}"
                raise _refusal(folder, f"{cause} now gives another result")
        stamps, checksum = header.files
        if stamps == self._stamps():
            return
        if checksum is None:
            logging.warning(
                "The source's files were copied or written again since %s was begun. Their sizes "
                "and a sample are the same, so it is used. If they were edited, prepare anew.",
                folder,
            )
        elif checksum != self._checksum():
            raise _refusal(folder, "from files that have been edited since")


def sample_of(digest: Any) -> str:
    return str(digest.hexdigest()[:16])


def _sorted(value: Any) -> Any:
    """The order of a dict's keys may come from a set, and so differ between processes."""
    if isinstance(value, Mapping):
        return {key: _sorted(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, list) and value and isinstance(value[0], Mapping):
        return list(map(_sorted, value))
    return value


def _refusal(folder: Folder, how: str) -> ArgumentError:
    return ArgumentError(
        f"{folder} was prepared {how}. It is left as it is. Prepare into another folder, or delete "
        "this one. To read a finished one as it is, use FileSource(directory)."
    )
