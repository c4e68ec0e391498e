"""Reading a `Source` that a user has written."""

import json
from typing import Any

from dethost.batching.raw import Failure
from dethost.errors import ArgumentError, ArgumentTypeError, DataError
from dethost.sources.examples import ExampleReader
from dethost.sources.traits import sample_digest
from dethost.util.trees import Tree


class CustomReader(ExampleReader):
    def __init__(self, source: Any) -> None:
        super().__init__(source, "source", type(source).__name__)
        self.is_remote, self.example_bytes = bool(source.is_remote), source.example_bytes
        if self.example_bytes is not None and not _is_size(self.example_bytes):
            raise ArgumentError(
                f"{self._name}.example_bytes is {self.example_bytes!r:.80}. It must be an "
                "example's average size in bytes, or None."
            )
        self._identity = self._name if source.identity is None else self._as_json(source.identity)
        # An inherited `__getitems__` knows nothing of a subclass's `__getitem__`.
        classes = (vars(kind) for kind in type(source).__mro__)
        nearest = next(own for own in classes if "__getitem__" in own or "__getitems__" in own)
        self._has_many, self._has_compared = "__getitems__" in nearest, False

    def _as_json(self, identity: Any) -> Any:
        try:
            return json.loads(json.dumps(identity, allow_nan=False, default=_number))
        except (TypeError, ValueError) as error:
            raise ArgumentTypeError(
                f"{self._name}.identity is {identity!r:.80}, which a state cannot hold ({error}). "
                "Make it an attribute or property of strings, numbers, lists and dicts."
            ) from None

    @property
    def identity(self) -> dict[str, Any]:
        return {"dataset": self._identity}

    def _failure(self, index: int, error: Exception) -> Failure:
        if not isinstance(error, DataError):
            return super()._failure(index, error)
        problem = f"Index {index} of {self._name} is damaged: {str(error).rstrip('.')}."
        return Failure(problem, error, is_damage=True)

    def _reads_many(self) -> bool:
        return self._has_many

    def _many(self, indices: list[int]) -> list[Tree]:
        examples: list[Tree] = self._owner.call(super()._many, indices)
        if not self._has_compared and len(indices) > 1:
            for place in (0, -1):
                alone = self._owner.call(self._sequence.__getitem__, indices[place])
                if sample_digest(alone) != sample_digest(examples[place]):
                    raise ValueError(f"it gave another example for index {indices[place]}")
            self._has_compared = True
        return examples


def _is_size(value: Any) -> bool:
    return not isinstance(value, str) and hasattr(value, "__float__") and 0 <= value < 2**62


def _number(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"it has a {type(value).__name__}")
    return value.tolist()
