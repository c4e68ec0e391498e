"""A prepared folder: the header that comes first, and the manifest that comes last."""

import dataclasses
import hashlib
import json
import os
import re
from typing import Any, NamedTuple

from dethost.errors import DataError
from dethost.formats.schema import Feature, Schema
from dethost.planning.state import check_version
from dethost.storage.files import store_for
from dethost.storage.store import is_url, redact_url

VERSION = 1
HEADER, MANIFEST = "dethost_header.json", "dethost_manifest.json"


def seal_of(value: Any) -> str:
    canonical = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()[:32]


def sealed(fields: dict[str, Any]) -> dict[str, Any]:
    fields = {"format_version": VERSION, **fields}
    return {**fields, "seal": seal_of(fields)}


def unsealed(content: str | bytes, path: str) -> dict[str, Any]:
    try:
        fields = dict(json.loads(content))
        version, seal = fields["format_version"], fields.pop("seal", None)
    except (ValueError, TypeError, KeyError, RecursionError):
        version, seal, fields = VERSION, None, {}
    check_version(f"prepared folder's file {redact_url(path)}", version, VERSION)
    if seal != seal_of(fields):
        raise DataError(f"{redact_url(path)} is damaged or was edited. Restore it.")
    del fields["format_version"]
    return fields


@dataclasses.dataclass(frozen=True)
class Header:
    """All that decides the shards.

    Attributes:
        run: How many inputs each shard is made from.
        files: A digest of the times or versions of the source's files, and one of all their bytes
            if those are few.
        samples: For some inputs, a digest of what the function makes of each.
        payload: How many bytes of the records a page holds.
    """

    version: str | None
    source: dict[str, Any]
    size: int
    files: list[str | None]
    run: int
    features: list[Any]
    samples: list[list[Any]]
    payload: int

    @property
    def seal(self) -> str:
        return seal_of(vars(self))

    @property
    def shard_count(self) -> int:
        return -(-self.size // self.run)

    def inputs(self, shard: int) -> range:
        return range(shard * self.run, min((shard + 1) * self.run, self.size))

    def schema(self) -> Schema:
        return Schema([Feature(tuple(path), kind, rank) for path, kind, rank in self.features])


class Summary(NamedTuple):
    """One shard.

    Attributes:
        size: The bytes of its records.
        least: The least value in each column of its dims.
    """

    examples: int
    size: int
    digest: str
    least: list[int]
    most: list[int]


def is_prepared(place: str) -> bool:
    path = os.path.join(place, HEADER)
    if is_url(place) and re.search(r"[*?]", place):  # A glob, or a signed address.
        return False
    (stamp,) = store_for(place).stat_if_exists([path])
    return stamp is not None and not stamp.is_folder


class Folder:
    def __init__(self, place: str) -> None:
        self.place, self.store = place.rstrip("/") or "/", store_for(place)

    def __reduce__(self) -> tuple[Any, ...]:
        return Folder, (self.place,)

    def __str__(self) -> str:
        return redact_url(self.place)

    def path(self, name: str) -> str:
        return os.path.join(self.place, name)

    def shard_path(self, header: Header, number: int) -> str:
        return self.path(f"shard-{number:05}-of-{header.shard_count:05}.safetensors")

    def _read(self, name: str) -> dict[str, Any] | None:
        (content,) = self.store.read_optional([self.path(name)])
        return None if content is None else unsealed(content, self.path(name))

    def _create(self, name: str, fields: dict[str, Any]) -> bool:
        return self.store.create(self.path(name), [json.dumps(sealed(fields)).encode() + b"\n"])

    def header(self) -> Header | None:
        return None if (fields := self._read(HEADER)) is None else Header(**fields)

    def begin(self, header: Header) -> bool:
        return self._create(HEADER, vars(header))

    def manifest(self, header: Header) -> list[Summary] | None:
        if (fields := self._read(MANIFEST)) is None:
            return None
        if fields["header"] != header.seal:
            raise DataError(
                f"The manifest and the header in {self} are of two folders. Restore it."
            )
        return [Summary(**shard) for shard in fields["shards"]]

    def finish(self, header: Header, shards: list[Summary]) -> bool:
        fields = {"header": header.seal, "shards": [shard._asdict() for shard in shards]}
        return self._create(MANIFEST, fields)
