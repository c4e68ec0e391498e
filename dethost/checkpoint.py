"""Saving and restoring a Loader's iterator with Orbax, beside the model."""

import asyncio
import dataclasses
from typing import Any

try:
    import orbax.checkpoint as ocp
    from orbax.checkpoint.experimental import v1
except ImportError as error:
    raise ImportError("dethost.checkpoint needs Orbax. Install the extra [orbax].") from error

from dethost.errors import ArgumentTypeError
from dethost.loader.iterator import LoaderIterator

__all__ = ["IteratorRestore", "IteratorSave"]

_STATE_FILE = "metadata"  # Where `JsonCheckpointHandler` writes.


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


def _check_iterator(iterator: Any) -> None:
    if not isinstance(iterator, LoaderIterator):
        raise ArgumentTypeError(f"Expected what loader.iterate() returns, not {iterator!r:.80}.")


@ocp.args.register_with_handler(IteratorHandler, for_save=True)
@dataclasses.dataclass
class IteratorSave(ocp.args.CheckpointArgs):  # type: ignore[misc]
    """Saves an iterator's state as of the call to `save`, also if the save is asynchronous."""

    iterator: LoaderIterator

    def __post_init__(self) -> None:
        _check_iterator(self.iterator)


@ocp.args.register_with_handler(IteratorHandler, for_restore=True)
@dataclasses.dataclass
class IteratorRestore(ocp.args.CheckpointArgs):  # type: ignore[misc]
    """Moves an iterator to the saved step, on any number of hosts, and gives it back.

    With no iterator, it gives the state itself.
    """

    iterator: LoaderIterator | None = None

    def __post_init__(self) -> None:
        if self.iterator is not None:
            _check_iterator(self.iterator)


@v1.handlers.register_handler
class _V1Handler:
    """Reads and writes the files of `IteratorHandler` for Orbax's v1 API.

    If Orbax 0.11 knows no handler for an item, such as a model saved by its older API, it uses the
    handler that was registered last. So a directory without a state goes on to `PyTreeHandler`.
    """

    # Orbax finds a handler by the class name that is stored in the checkpoint.
    __qualname__ = IteratorHandler.__qualname__

    def __init__(self) -> None:
        self._json = v1.handlers.JsonHandler(filename=_STATE_FILE)

    def is_handleable(self, item: Any) -> bool:
        return isinstance(item, IteratorSave)

    def is_abstract_handleable(self, item: Any) -> bool:
        return isinstance(item, IteratorRestore | LoaderIterator)

    async def save(self, directory: Any, item: IteratorSave) -> Any:
        return await self._json.save(directory, item.iterator.get_state())

    async def load(self, directory: Any, item: Any = None) -> Any:
        if item is None and not (directory / _STATE_FILE).exists():
            return await v1.handlers.PyTreeHandler().load(directory)
        loading = await self._json.load(directory)
        state = await loading
        iterator = item.iterator if isinstance(item, IteratorRestore) else item
        if iterator is not None:
            # Not in the background, where the hosts' agreement could cross another collective.
            iterator.set_state(state)
        # Orbax expects an awaitable for the part that runs in the background.
        return asyncio.sleep(0, result=state if iterator is None else iterator)

    async def metadata(self, directory: Any) -> Any:
        if (directory / _STATE_FILE).exists():
            return None
        return await v1.handlers.PyTreeHandler().metadata(directory)
