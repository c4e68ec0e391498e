"""A split of a prepared TFDS dataset."""

import contextlib
import functools
import os
import types
from collections.abc import Sequence
from typing import Any

from absl import logging

from dethost.batching.processors import Processor
from dethost.batching.raw import Stored
from dethost.errors import ArgumentError, ArgumentTypeError, DataError
from dethost.formats import tfds_splits
from dethost.formats.records import Records
from dethost.formats.tfds import Catalog, overrides
from dethost.graphs.decoders import TfdsSpec
from dethost.graphs.diagnosis import Diagnosis
from dethost.graphs.processors import AbsentAsNone, GraphProcessor
from dethost.graphs.tracing import ProcessOptions
from dethost.planning.shares import Part, describe
from dethost.sources.provenance import Origin, Search
from dethost.sources.source import NativeSource
from dethost.sources.traits import digest
from dethost.storage.files import refuse_chain, store_for
from dethost.storage.store import MissingError, redact_url
from dethost.util.vectors import Ints

_LONGEST_SPLIT_NAME = 200


class TfdsSource(NativeSource):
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
        own_methods = " and ".join(f"`{name}`" for name in overrides(catalog.builder))
        if own_methods and not (info.splits and hasattr(info, "full_name")):
            raise ArgumentError(_without_shards(catalog, own_methods, ""))
        self._name = str(info.full_name)
        self._parts = tfds_splits.resolve(split, info.splits)
        tfds_splits.warn_of_overlap(split, self._parts)
        folder = None if index_dir is None else os.path.expanduser(index_dir)
        refuse_chain(folder or "")
        ranges = catalog.shard_ranges(self._parts)
        try:
            self._records = Records.of_tfds(ranges, catalog.file_format, folder)
        except MissingError:
            if catalog.builder is builder_or_directory and _has_no_shard(catalog, ranges[0].path):
                raise DataError(_without_shards(catalog, own_methods, ranges[0].path)) from None
            raise
        if own_methods:
            logging.warning(
                "%s overrides %s, which TfdsSource does not call: it gives the stored examples, "
                "and these may differ from TFDS's. Repeat the override's work in preprocess_fn, "
                "or use create_dataset, which calls it.",
                type(catalog.builder).__name__,
                own_methods,
            )
        self._splits = info.splits
        # Not TFDS's own info, which would open its folder again when it is unpickled.
        needed = {name: getattr(info, name) for name in ("name", "features", "supervised_keys")}
        self._form = TfdsSpec(types.SimpleNamespace(**needed), decoders, bool(as_supervised))
        self.is_remote, self.files = self._records.is_remote, self._records.shards
        listed = [info.splits[name] for name in {part.split for part in self._parts}]
        if all(split.num_bytes for split in listed):
            total, count = sum(s.num_bytes for s in listed), sum(s.num_examples for s in listed)
        else:
            shards = self._records.shards
            total, count = sum(s.version.size for s in shards), sum(s.length for s in shards)
        self.example_bytes = int(total) / max(count, 1)

    def __len__(self) -> int:
        return self._records.shard_map.size

    def __getstate__(self) -> dict[str, Any]:
        # TFDS's splits and graphs stay behind, and the traits are all that the former are for.
        state = {**vars(self), "traits": self.traits, "_splits": None}
        return {name: x for name, x in state.items() if name not in ("decoder", "diagnosis")}

    def read(self, indices: Ints) -> Stored:
        return self._records.read(indices)

    def read_within(self, indices: Ints, most_bytes: float) -> Stored | None:
        return self._records.read_within(indices, most_bytes)

    @functools.cached_property
    def decoder(self) -> Processor:
        return AbsentAsNone(self._form)

    def fused(self, settings: ProcessOptions) -> Processor:
        return GraphProcessor(self._form, settings)

    @functools.cached_property
    def diagnosis(self) -> Diagnosis:
        return Diagnosis(self._form)

    def is_damaged(self, stored: Stored, row: int) -> bool:
        return self.diagnosis.is_damaged(stored.arrays[0][row])

    @property
    def identity(self) -> dict[str, Any]:
        return {"dataset": self._name, "split": canonical(self._parts)}

    @functools.cached_property
    def traits(self) -> dict[str, Any]:
        """Tells datasets of one identity apart, whatever their place, format and shard count."""
        names = dict.fromkeys(part.split for part in self._parts if part.size)
        sizes, orders = [], []
        for split in (self._splits[name] for name in names):
            folders = [own for own in getattr(split, "split_infos", [split]) if own.num_examples]
            sizes.append([(int(own.num_examples), int(own.num_bytes)) for own in folders])
            # Folders of equal size differ only in name, and their ranks outlast most renaming.
            paths = [os.path.abspath(own.filepaths[0]) for own in folders]
            keys = list(zip(sizes[-1], paths, strict=True))
            orders.append(sorted(range(len(keys)), key=keys.__getitem__))
        return {
            "stored sizes": digest(repr(sizes).encode()),
            "order of folders": digest(repr(orders).encode()),
        }

    def stored_bytes(self, indices: Ints) -> float:
        exact = self._records.stored_bytes(indices)
        return super().stored_bytes(indices) if exact is None else exact

    def kept_open(self) -> contextlib.AbstractContextManager[None]:
        return self._records.kept_open()

    def describe(self, index: int) -> str:
        return f"index {index} ({self._records.shard_map.describe(index)})"

    def origins(self, index: int) -> list[Origin]:
        shard, record = self._records.shard_map.place_of(index)
        return [Origin(redact_url(self._records.shard_map.paths[shard]), "record", record)]

    def _indices_for(self, search: Search) -> list[int]:
        in_files = search.in_shards(self._records.shard_map, lambda _, number: number)
        return [*super()._indices_for(search), *in_files]

    def __repr__(self) -> str:
        return f"TfdsSource({self._name!r}, {canonical(self._parts)!r})"


def _has_no_shard(catalog: Catalog, shard_path: str) -> bool:
    try:
        names = store_for(shard_path).children(os.path.dirname(shard_path))
    except MissingError:
        return True
    return not any(name.startswith(f"{catalog.info.name}-") for name in names)


def _without_shards(catalog: Catalog, own_methods: str, first: str) -> str:
    if own_methods:
        cause = f"it makes its examples in its own {own_methods}, as under tfds.testing.mock_data"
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
    return text if len(text) <= _LONGEST_SPLIT_NAME else f"{text[:100]}... {digest(text.encode())}"
