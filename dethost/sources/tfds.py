"""A split of a prepared TFDS dataset."""

import dataclasses
import functools
import os
import types
from collections.abc import Iterator, Sequence
from typing import Any

from absl import logging

from dethost.batching.processors import Processor
from dethost.batching.raw import RawBatch, RawRecords
from dethost.errors import ArgumentError, ArgumentTypeError, DataError
from dethost.formats import registry, tfds_splits
from dethost.formats.base import ShardSet
from dethost.formats.shards import digest
from dethost.formats.tfds import Catalog, overrides
from dethost.graphs.decoders import TfdsSpec
from dethost.graphs.diagnosis import Diagnosis
from dethost.graphs.processors import GraphProcessor, TfdsDecoder
from dethost.graphs.tracing import ProcessOptions
from dethost.planning.shares import Part, describe
from dethost.sources.file_reader import ShardSetReader
from dethost.sources.source import BuiltInSource
from dethost.storage.files import refuse_chain, store_for
from dethost.storage.store import MissingError, redact_url
from dethost.util.vectors import Ints

_MAX_SPLIT_NAME = 200


class TfdsSource(BuiltInSource):
    """A split of a prepared TFDS dataset, stored as TFRecord, ArrayRecord or Parquet.

    Index `i` is the spec's `i`-th example in stored order, in every format. The shards are read
    directly: a builder's own `as_dataset` or `_as_dataset` is not called, and draws a warning.

    >>> len(TfdsSource(small_builder, "train[:80%]+test"))
    819

    Args:
        builder_or_directory: A TFDS builder, a prepared directory, or its `gs://`, `s3://` or
            other fsspec URL. Of a dataset's folder without a version, the latest is read.
        split: Any spec that TFDS takes. It is the same on every host.
        decoders: TFDS's decoders.
        as_supervised: Whether examples are TFDS's `(input, target)` pairs.
        index_dir: A folder or URL with TFRecord indexes, as `dethost index` writes them. Missing
            ones are added to a local folder.
    """

    def __init__(
        self,
        builder_or_directory: Any,
        split: Any,
        *,
        decoders: Any = None,
        as_supervised: bool = False,
        index_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(index_dir, str | os.PathLike | None):
            raise ArgumentTypeError(f"index_dir must be a path, a URL or None, not {index_dir!r}.")
        catalog = Catalog.of(builder_or_directory)
        info = catalog.info
        overridden = " and ".join(f"`{name}`" for name in overrides(catalog.builder))
        if overridden and not (info.splits and hasattr(info, "full_name")):
            raise ArgumentError(_without_shards(catalog, overridden, ""))
        parts = tfds_splits.resolve(split, info.splits)
        tfds_splits.warn_of_overlap(split, parts)
        folder = None if index_dir is None else os.path.expanduser(index_dir)
        refuse_chain(folder or "")
        ranges = catalog.shard_ranges(parts)
        try:
            dataset = registry.open_tfds(ranges, catalog.file_format, folder)
        except MissingError:
            if catalog.builder is builder_or_directory and _has_no_shard(catalog, ranges[0].path):
                raise DataError(_without_shards(catalog, overridden, ranges[0].path)) from None
            raise
        if overridden:
            logging.warning(
                "%s overrides %s, which TfdsSource does not call: it gives the stored examples, "
                "and these may differ from TFDS's. Repeat the override's work in preprocess_fn, "
                "or use create_dataset, which calls it.",
                type(catalog.builder).__name__,
                overridden,
            )
        # Not TFDS's own info, which would open its folder again when it is unpickled.
        needed = {name: getattr(info, name) for name in ("name", "features", "supervised_keys")}
        spec = TfdsSpec(types.SimpleNamespace(**needed), decoders, bool(as_supervised))
        reader = TfdsReader(dataset, spec, info, parts)
        super().__init__(reader, f"TfdsSource({str(info.full_name)!r}, {canonical(parts)!r})")


class TfdsReader(ShardSetReader):
    """Reads serialized records, and decodes them as TFDS does."""

    def __init__(
        self, dataset: ShardSet[Any], spec: TfdsSpec, info: Any, parts: Sequence[Part]
    ) -> None:
        super().__init__(dataset)
        self._spec = spec
        self._name = str(info.full_name)
        self._splits = info.splits
        self._parts = parts
        # The files may be compressed, and the metadata tells the size of the records themselves.
        splits = [info.splits[name] for name in {part.split for part in parts}]
        if all(split.num_bytes for split in splits):
            total = int(sum(split.num_bytes for split in splits))
            count = sum(split.num_examples for split in splits)
            self.facts = dataclasses.replace(self.facts, example_bytes=total / max(count, 1))

    def __getstate__(self) -> dict[str, Any]:
        # TFDS's splits stay behind, since they are only needed for the fingerprint.
        state = {**super().__getstate__(), "fingerprint": self.fingerprint, "_splits": None}
        state.pop("_diagnosis", None)
        return state

    def make_decoder(self) -> Processor[RawRecords]:
        return TfdsDecoder(self._spec)

    def fuse(self, options: ProcessOptions) -> Processor[Any]:
        return GraphProcessor(self._spec, options)

    @functools.cached_property
    def _diagnosis(self) -> Diagnosis:
        return Diagnosis(self._spec)

    def is_damaged(self, raw: RawBatch, row: int) -> bool:
        """Decodes all features, since a user's function may have decoded one itself."""
        assert isinstance(raw, RawRecords)
        return self._diagnosis.is_damaged(raw.data[row])

    def absent_features(self, indices: Ints) -> Iterator[str]:
        """Yields the names of the features that each record lacks. A foreign record is an error."""
        raw = self.dataset.read_records(indices)
        if raw.failures:
            raise DataError(raw.failures[0].problem)
        for index, record in zip(indices.tolist(), raw.data, strict=True):
            problem = self._diagnosis.foreign(record)
            if problem:
                raise DataError(f"At {self.provenance.describe(index)}: {problem}")
            yield from self._diagnosis.absent(record)

    @property
    def identity(self) -> dict[str, Any]:
        return {"dataset": self._name, "split": canonical(self._parts)}

    @functools.cached_property
    def fingerprint(self) -> dict[str, Any]:
        """Tells datasets of one identity apart, whatever their place, format and shard count."""
        sizes = []
        orders = []
        for name in dict.fromkeys(part.split for part in self._parts if part.size):
            split = self._splits[name]
            folders = [x for x in getattr(split, "split_infos", [split]) if x.num_examples]
            folder_sizes = [(int(x.num_examples), int(x.num_bytes)) for x in folders]
            # Folders of equal size differ only in name, and their ranks outlast most renaming.
            paths = [os.path.abspath(folder.filepaths[0]) for folder in folders]
            keys = list(zip(folder_sizes, paths, strict=True))
            sizes.append(folder_sizes)
            orders.append(sorted(range(len(keys)), key=keys.__getitem__))
        return {
            "stored sizes": digest(repr(sizes).encode()),
            "order of folders": digest(repr(orders).encode()),
        }

    @property
    def exact_digest(self) -> str:
        return str(self.fingerprint["stored sizes"])


def _has_no_shard(catalog: Catalog, shard_path: str) -> bool:
    try:
        names = store_for(shard_path).children(os.path.dirname(shard_path))
    except MissingError:
        return True
    return not any(name.startswith(f"{catalog.info.name}-") for name in names)


def _without_shards(catalog: Catalog, overridden: str, first: str) -> str:
    if overridden:
        cause = f"it makes its examples in its own {overridden}, as under tfds.testing.mock_data"
    else:
        cause = (
            f"{redact_url(first)} is missing like all others, as if it was mocked or never prepared"
        )
    return (
        f"TfdsSource reads shards, and the builder {type(catalog.builder).__name__} has none: "
        f"{cause}. Prepare the dataset, write a small one with dethost.testing.write_dataset, or "
        "use create_dataset or SequenceSource(list(tfds.as_numpy(builder.as_dataset(split=...))))."
    )


def canonical(parts: Sequence[Part]) -> str:
    """Names ranges alike however they were spelt, in few enough bytes for a state."""
    joined: list[Part] = []
    for part in filter(lambda part: part.size, parts):
        if joined and (joined[-1].split, joined[-1].stop) == (part.split, part.start):
            part = part._replace(start=joined.pop().start)
        joined.append(part)
    text = describe(joined)
    return text if len(text) <= _MAX_SPLIT_NAME else f"{text[:100]}... {digest(text.encode())}"
