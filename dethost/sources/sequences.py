"""Anything with `len()` and `[i]`."""

import functools
import operator
from collections.abc import Mapping
from typing import Any

from dethost import arguments
from dethost.arrays import Ints, objects
from dethost.errors import ArgumentTypeError, DataError
from dethost.sources.base import Source, as_name
from dethost.sources.traits import sample_digest, sampled_indices
from dethost.transform.forms import Failure, ObjectForm, Raw
from dethost.transform.owning import owner_of
from dethost.workers import stop_if_cancelled


class SequenceSource(Source):
    """Examples from a list, a Hugging Face or PyTorch dataset, a Grain source, or the like.

    >>> len(SequenceSource([{"text": "a"}, {"text": "b"}], name="letters"))
    2

    Args:
        sequence: Anything with `len()` and `[i]`. It must give the same example for `i` every
            time, also when several threads ask at once.
        name: What a state calls this dataset, so that it is not restored onto another.
    """

    form = ObjectForm()

    def __init__(self, sequence: Any, *, name: str | None = None) -> None:
        is_columns = isinstance(sequence, Mapping) and sequence and 0 not in sequence
        is_sequence = hasattr(sequence, "__len__") and hasattr(sequence, "__getitem__")
        if is_columns or not is_sequence or isinstance(sequence, str | bytes):
            raise ArgumentTypeError(
                f"SequenceSource needs examples with len() and [i], not {sequence!r:.80}. Make a "
                "list of a generator, and use ArraySource for a dict of arrays."
            )
        self._sequence = sequence
        self._size = arguments.integer("len(sequence)", len(sequence), most=arguments.MAX_SIZE)
        self._name = as_name(name, "sequence")
        self._owner = owner_of(sequence)

    def __len__(self) -> int:
        return self._size

    def read(self, indices: Ints) -> Raw:
        if len(self._sequence) != self._size:
            raise DataError(
                f"The sequence {self._name!r} had {self._size} examples, and now has "
                f"{len(self._sequence)}. Leave it unchanged while it is being read."
            )
        return [objects(list(map(self._example, indices.tolist())))]

    def _example(self, index: int) -> Any:
        stop_if_cancelled()
        try:
            return self._owner.call(operator.getitem, self._sequence, index)
        except Exception as error:
            return Failure(error)

    @property
    def identity(self) -> dict[str, Any]:
        return {"dataset": self._name, "split": None, "selection": None}

    @functools.cached_property
    def traits(self) -> dict[str, Any]:
        # Any other sequence may be slow to ask, or count what it is asked for.
        if type(self._sequence) not in (list, tuple, range):
            return {}
        sample = [self._sequence[index] for index in sampled_indices(len(self._sequence))]
        return {"sampled rows": sample_digest(sample)}
