"""The files under a folder, and those that a glob matches."""

import contextlib
import fnmatch
import os
import re
from collections.abc import Callable, Iterator

from dethost.storage.store import MissingError, Store, is_url


def is_glob(path: str) -> bool:
    return re.search(r"[*?[]", path) is not None


class Lister:
    """Lists each folder once. It enters no folder whose name `is_hidden`, unless a glob begins so.

    A name with `[` or `*` in it stands for itself where there is such a file.

    Attributes:
        skipped: The hidden folders that it has met.
    """

    def __init__(self, store: Store, is_hidden: Callable[[str], bool]) -> None:
        self._store, self._is_hidden = store, is_hidden
        self.skipped: set[str] = set()
        self._listed: dict[str, dict[str, bool]] = {}

    def _children(self, folder: str) -> dict[str, bool]:
        if folder not in self._listed:
            children = {}
            with contextlib.suppress(MissingError):
                children = self._store.children(folder)
            if not is_url(folder):  # Links to files are among those that may be folders.
                children = {
                    name: may_be and os.path.isdir(os.path.join(folder, name))
                    for name, may_be in children.items()
                }
            self._listed[folder] = children
        return self._listed[folder]

    def _enters(self, folder: str, name: str) -> bool:
        if self._is_hidden(name):
            self.skipped.add(os.path.join(folder, name))
        return not self._is_hidden(name)

    def _folders(self, folder: str, seen: set[str]) -> Iterator[str]:
        """Yields a folder and all below it. Links may lead to one twice, or in a circle."""
        if (real := folder if is_url(folder) else os.path.realpath(folder)) in seen:
            return
        seen.add(real)
        yield folder
        for name, is_folder in sorted(self._children(folder).items()):
            if is_folder and self._enters(folder, name):
                yield from self._folders(os.path.join(folder, name), seen)

    def under(self, folder: str) -> list[str]:
        return sorted(
            os.path.join(each, name)
            for each in self._folders(folder, set())
            for name, is_folder in self._children(each).items()
            if not is_folder
        )

    def matching(self, pattern: str) -> list[str]:
        """Returns the files that match, and those under the folders that do."""
        parts = pattern.rstrip("/").split("/")
        first = next(number for number, part in enumerate(parts) if is_glob(part))
        return sorted(set(self._matches("/".join(parts[:first]) or "/", parts[first:])))

    def _matches(self, folder: str, parts: list[str]) -> Iterator[str]:
        if parts in ([], ["**"]):
            yield from self.under(folder)
            return
        part, *rest = parts
        if part == "**":
            for each in self._folders(folder, set()):
                yield from self._matches(each, rest)
            return
        children = self._children(folder)
        for name in [part] if part in children else fnmatch.filter(children, part):
            path = os.path.join(folder, name)
            if children[name] and (name[0] == part[0] or self._enters(folder, name)):
                yield from self._matches(path, rest)
            elif not children[name] and not rest:
                yield path
