"""Saving and restoring a Loader's iterator with Orbax, beside the model."""

import dataclasses
from typing import Any

try:
    import orbax.checkpoint as ocp
except ImportError as error:
    raise ImportError("dethost.checkpoint needs Orbax. Install the extra [orbax].") from error

from dethost.errors import ArgumentTypeError
from dethost.loader.iterator import LoaderIterator

__all__ = ["IteratorRestore", "IteratorSave"]


class IteratorHandler(ocp.handlers.JsonCheckpointHandler):  # type: ignore[misc]
    """Stores the state as JSON. Checkpoints name this class, so it must not be moved."""

    async def async_save(self, directory: Any, item: Any = None, args: Any = None) -> Any:
        # The state is taken before this returns. By the time it is written, training has moved on.
        state = ocp.args.JsonSave(args.iterator.get_state())
        return await super().async_save(directory, args=state)

    def restore(self, directory: Any, item: Any = None, args: Any = None) -> Any:
        state = super().restore(directory)
        if args is None or args.iterator is None:
            return state
        args.iterator.set_state(state)
        return args.iterator


def _check(iterator: Any) -> None:
    if not isinstance(iterator, LoaderIterator):
        raise ArgumentTypeError(f"Expected what loader.iterate() returns, not {iterator!r:.80}.")


@ocp.args.register_with_handler(IteratorHandler, for_save=True)
@dataclasses.dataclass
class IteratorSave(ocp.args.CheckpointArgs):  # type: ignore[misc]
    """Saves an iterator's state as of the call to `save`, also if the save is asynchronous."""

    iterator: LoaderIterator

    def __post_init__(self) -> None:
        _check(self.iterator)


@ocp.args.register_with_handler(IteratorHandler, for_restore=True)
@dataclasses.dataclass
class IteratorRestore(ocp.args.CheckpointArgs):  # type: ignore[misc]
    """Moves an iterator to the saved step, on any number of hosts, and gives it back.

    With no iterator, it gives the state itself.
    """

    iterator: LoaderIterator | None = None

    def __post_init__(self) -> None:
        if self.iterator is not None:
            _check(self.iterator)
