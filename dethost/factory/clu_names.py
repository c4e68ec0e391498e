"""clu's names for annotations and subclasses. Importing this module imports TensorFlow."""

from typing import Protocol, TypeAlias

from dethost.util.lazy import tf, tfds

AUTOTUNE: int = tf.data.AUTOTUNE

Tensor: TypeAlias = tf.Tensor | tf.SparseTensor | tf.RaggedTensor
Features: TypeAlias = dict[str, Tensor]
StrOrReadInstruction: TypeAlias = str | tfds.core.ReadInstruction


class DatasetBuilder(Protocol):
    """What `create_dataset` needs of a builder."""

    def as_dataset(
        self,
        split: StrOrReadInstruction,
        shuffle_files: bool,
        read_config: tfds.ReadConfig,
        decoders: dict[str, tfds.decode.Decoder] | None,
    ) -> tf.data.Dataset:
        """Returns the examples of `split`."""
