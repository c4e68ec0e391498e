"""Small datasets for tests."""

import itertools
import os
import pathlib
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dethost.errors import ArgumentError
from dethost.formats import tfds_splits
from dethost.util import arguments
from dethost.util.lazy import require, tf, tfds


def write_dataset(
    data_dir: str | os.PathLike[str],
    splits: Mapping[str, int | Iterable[Any]],
    *,
    name: str = "small",
    features: Any = None,
    shards: int | Mapping[str, Sequence[int]] = 1,
    file_format: str = "tfrecord",
    supervised_keys: Any = None,
    ordered: bool = False,
) -> Any:
    """Writes a real TFDS dataset to `data_dir/name/1.0.0`, and returns its builder.

    Examples are stored in the order given, so a test knows the index of each.

    >>> builder = write_dataset(tmp_path, {"train": 10, "test": 3}, shards=2)
    >>> builder.info.splits["train"].shard_lengths
    [5, 5]

    Args:
        data_dir: The folder that TFDS calls `data_dir`.
        splits: Each split's examples. A number `n` stands for `{"id": 0}` to `{"id": n - 1}`.
        name: The dataset's name.
        features: TFDS features, or a dict of them. By default, an int64 `"id"`.
        shards: The number of shards of every split, or each split's shard lengths.
        file_format: `"tfrecord"`, `"array_record"` or `"parquet"`.
        supervised_keys: The features that `as_supervised=True` gives.
        ordered: Whether to mark the dataset as one that TFDS reads in stored order.
    """
    require("tensorflow_datasets", "write_dataset")
    directory = pathlib.Path(data_dir) / name / "1.0.0"
    directory.mkdir(parents=True, exist_ok=True)
    features = {"id": np.int64} if features is None else features
    info = tfds.core.DatasetInfo(
        builder=tfds.core.DatasetIdentity(
            name=name,
            version=tfds.core.Version("1.0.0"),
            data_dir=str(directory),
            module_name=__name__,
        ),
        features=tfds.features.FeaturesDict(features) if isinstance(features, dict) else features,
        supervised_keys=supervised_keys,
        disable_shuffling=ordered,
    )
    info.set_file_format(file_format)
    written = []
    for split, examples in splits.items():
        split_shards = shards[split] if isinstance(shards, Mapping) else shards
        written.append(_write_split(info, split, examples, split_shards))
    info.set_splits(tfds.core.SplitDict(written))
    info.write_to_directory(directory)
    return tfds.builder_from_directory(directory)


def _write_split(
    info: Any, split: str, examples: int | Iterable[Any], shards: int | Sequence[int]
) -> Any:
    if not isinstance(examples, Iterable):
        examples = ({"id": index} for index in range(examples))
    records = list(map(info.features.serialize_example, examples))
    if not isinstance(shards, Sequence):
        count = arguments.integer("shards", shards, least=1)
        shards = [len(records[shard::count]) for shard in range(count)]
    if sum(shards) != len(records):
        raise ArgumentError(
            f"The shard lengths {list(shards)} of {split!r} must sum to its {len(records)} "
            "examples."
        )
    template = tfds.core.ShardedFileTemplate(
        data_dir=info.data_dir,
        dataset_name=info.name,
        split=split,
        filetype_suffix=info.file_format.file_suffix,
    )
    adapter = tfds.core.file_adapters.ADAPTER_FOR_FORMAT[info.file_format]
    numbered = enumerate(records)
    for path, length in zip(template.sharded_filepaths(len(shards)), shards, strict=True):
        # A list, since TFDS loses records when it writes Parquet from a generator.
        adapter.write_examples(os.fspath(path), list(itertools.islice(numbered, length)))
    return tfds.core.SplitInfo(split, list(shards), sum(map(len, records)), template)


class FakeBuilder:
    """A builder without files, whose examples are `{"id": index, "split": name}`.

    >>> builder = FakeBuilder({"train": 10, "test": 3})
    >>> [int(example["id"]) for example in builder.as_dataset("train[7:]")]
    [7, 8, 9]

    Args:
        splits: Each split's size, or its shard lengths.

    Attributes:
        info: Has the `.splits` that the planner needs, and takes no TensorFlow.
    """

    def __init__(self, splits: Mapping[str, int | Sequence[int]]) -> None:
        require("tensorflow_datasets", "FakeBuilder")
        infos = {}
        for name, layout in splits.items():
            shard_lengths = [layout] if np.ndim(layout) == 0 else layout
            infos[name] = tfds.core.SplitInfo(name, shard_lengths, 0)
        self.info = types.SimpleNamespace(splits=infos)

    def as_dataset(
        self, split: Any, shuffle_files: bool = False, read_config: Any = None, decoders: Any = None
    ) -> Any:
        """Returns the split's examples in stored order."""
        parts = tfds_splits.resolve(split, self.info.splits)
        ids = np.concatenate([np.arange(part.start, part.stop) for part in parts])
        names = tf.constant([part.split for part in parts for _ in range(part.size)], tf.string)
        return tf.data.Dataset.from_tensor_slices({"id": ids, "split": names})
