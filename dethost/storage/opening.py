"""Choosing the store for a path."""

import re

from dethost.errors import ArgumentError
from dethost.storage.local import LocalStore
from dethost.storage.stores import Store, is_url, shown


def refuse_chain(path: str) -> None:
    if is_url(path) and (inner := re.search(r".*::([A-Za-z][\w+.-]+://.*)", path)):
        raise ArgumentError(
            f"{shown(path)} chains file systems with '::', which dethost does not support. Give "
            f"a plain URL such as {shown(inner[1])}, or copy the files to a local folder."
        )


def store_for(path: str) -> Store:
    if not is_url(path):
        return LocalStore()
    refuse_chain(path)
    from dethost.storage.remote import RemoteStore

    return RemoteStore(path)
