"""New locks for a forked process, where no thread is left to release those that were held."""

import os
import weakref
from typing import Protocol


class Locking(Protocol):
    def make_locks(self) -> None: ...


_owners: weakref.WeakSet[Locking] = weakref.WeakSet()


def give_locks(owner: Locking) -> None:
    """Calls `owner.make_locks` now, and in each process that is forked from this one."""
    owner.make_locks()
    _owners.add(owner)


def _renew() -> None:
    for owner in _owners:
        owner.make_locks()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew)
