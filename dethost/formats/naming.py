"""Which format some files have, by their names."""

import re

from dethost.errors import ArgumentError, DataError
from dethost.formats.discovery import (
    COMPRESSED,
    File,
    abbreviate,
    chosen,
    listed,
    without_auxiliary,
)
from dethost.formats.manifest import HEADER
from dethost.storage.store import Store

_NUMBERED = r"([-_.]\d+([-_]of[-_]\d+)?)?"
_SUFFIXES = {
    "parquet": rf"\.(parquet|parq|pq){_NUMBERED}(\.gzip|\.snappy)?",
    "jsonl": rf"\.((jsonl|ndjson|ldjson|jsonlines){_NUMBERED}({COMPRESSED})?|json{COMPRESSED})",
    "tfrecord": rf"\.(tfrecords?|tfrec){_NUMBERED}({COMPRESSED})?",
    "array_record": rf"\.array[_-]?records?{_NUMBERED}",
}
FORMATS = tuple(_SUFFIXES)


def format_of(name: str) -> str | None:
    known = (kind for kind, suffix in _SUFFIXES.items() if re.search(f"{suffix}$", name.lower()))
    return next(known, None)


def data_files(places: list[str], format: str | None) -> tuple[Store, str, list[File]]:
    """Returns the files of the format, which by default is the only one among them."""
    if format is not None and format not in FORMATS:
        raise ArgumentError(f"format must be one of {FORMATS} or None, not {format!r:.80}.")
    store, everything = listed(places)
    if not (files := without_auxiliary(everything)):
        names = [file.name for file in everything]
        hint = " A prepared folder opens alone, by its own path. Join several with concatenate."
        raise DataError(
            f"{abbreviate(places)} has no data, but only {abbreviate(names)}.{hint * (HEADER in names)}"
        )
    kinds = {file.name: format_of(file.name) for file in files}
    # Beside files of a sure format, a plain .json is likelier to describe them.
    is_alone = "jsonl" not in kinds.values() if format == "jsonl" else not any(kinds.values())
    for file in files:
        if file.name.lower().endswith(".json") and (is_alone or file.found_by is None):
            kinds[file.name] = "jsonl"
    format = format or _only_format(files, kinds)
    wanted = format if format in kinds.values() else None
    if not (kept := chosen(store, files, lambda name: kinds[name] == wanted)):
        raise ArgumentError(f"format is {format!r}, but the files are {abbreviate(kinds)}.")
    return store, format, kept


def _only_format(files: list[File], kinds: dict[str, str | None]) -> str:
    examples = {kind: file.path for file in files if (kind := kinds[file.name])}
    if len(examples) > 1:
        raise ArgumentError(
            f"The files have several formats, as {abbreviate(examples.values())} do. Choose one with "
            "format= or a glob, and join several sources with dethost.concatenate."
        )
    unknown = [x for x in files if not kinds[x.name] and (x.found_by is None or not examples)]
    if unknown:
        raise ArgumentError(
            f"The name of {abbreviate([unknown[0].path])} does not tell its format. "
            f"{_advice(unknown[0].name.lower())}"
        )
    return next(iter(examples))


def _advice(name: str) -> str:
    if name.endswith((".bin", ".idx", ".npy")):
        return "For tokens, use TokenSource."
    if name.endswith(".arrow"):
        return "For Hugging Face's own folders, use SequenceSource(datasets.load_from_disk(...))."
    return f"If it is one of {FORMATS}, pass that as format=."
