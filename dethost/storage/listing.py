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
    """Finds files in a store, and lists each folder only once.

    It skips the folders whose name `is_hidden`, unless a glob spells out the name's first
    character. A name with `[` or `*` in it stands for itself where there is such a file.

    Attributes:
        skipped: The hidden folders that were skipped so far.
    """

    def __init__(self, store: Store, is_hidden: Callable[[str], bool]) -> None:
        self._store = store
        self._is_hidden = is_hidden
        self._listings: dict[str, dict[str, bool]] = {}
        self.skipped: set[str] = set()

    def under(self, folder: str) -> list[str]:
        """Returns the files at any depth below a folder, sorted."""
        return sorted(
            os.path.join(parent, name)
            for parent in self._walk(folder, set())
            for name, is_folder in self._children(parent).items()
            if not is_folder
        )

    def matching(self, pattern: str) -> list[str]:
        """Returns the files that match a glob, and those under the folders that do, sorted."""
        parts = pattern.rstrip("/").split("/")
        first_glob = next(number for number, part in enumerate(parts) if is_glob(part))
        root = "/".join(parts[:first_glob]) or "/"
        return sorted(set(self._match(root, parts[first_glob:])))

    def _match(self, folder: str, parts: list[str]) -> Iterator[str]:
        if parts in ([], ["**"]):
            yield from self.under(folder)
            return
        part, *rest = parts
        if part == "**":
            for parent in self._walk(folder, set()):
                yield from self._match(parent, rest)
            return
        children = self._children(folder)
        names = [part] if part in children else fnmatch.filter(children, part)
        for name in names:
            path = os.path.join(folder, name)
            is_folder = children[name]
            if is_folder and (name[0] == part[0] or self._may_enter(folder, name)):
                yield from self._match(path, rest)
            elif not is_folder and not rest:
                yield path

    def _walk(self, folder: str, seen: set[str]) -> Iterator[str]:
        """Yields a folder and all folders below it, each once even if links form a cycle."""
        real_path = folder if is_url(folder) else os.path.realpath(folder)
        if real_path in seen:
            return
        seen.add(real_path)
        yield folder
        for name, is_folder in sorted(self._children(folder).items()):
            if is_folder and self._may_enter(folder, name):
                yield from self._walk(os.path.join(folder, name), seen)

    def _may_enter(self, parent: str, name: str) -> bool:
        if self._is_hidden(name):
            self.skipped.add(os.path.join(parent, name))
            return False
        return True

    def _children(self, folder: str) -> dict[str, bool]:
        """Returns the names in a folder, and whether each is a folder."""
        if folder not in self._listings:
            children = {}
            with contextlib.suppress(MissingError):
                children = self._store.children(folder)
            if not is_url(folder):  # The store does not follow links, which may lead to files.
                children = {
                    name: may_be_folder and os.path.isdir(os.path.join(folder, name))
                    for name, may_be_folder in children.items()
                }
            self._listings[folder] = children
        return self._listings[folder]
