"""What a file is, by its first bytes, for when it is not what its name says."""

from dethost.errors import DataError
from dethost.storage.store import redact_url

_SIGNATURES = {
    b"version https://git-lfs": "a Git LFS pointer, so fetch the data with `git lfs pull`",
    b"<!DOCTYPE html": "a web page, so its download has failed",
    b"<!doctype html": "a web page, so its download has failed",
    b"\x1f\x8b\x08": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ\x00": "compressed with xz",
    b"PK\x03\x04": "a zip archive",
    b"PAR1": "Parquet",
    b"ARROW1": "an Arrow file",
}
HEAD = max(map(len, _SIGNATURES))


def refuse_other(path: str, head: bytes, expected: str, hint: str, fewest: int = 0) -> None:
    """Raises if `head` has a known signature of at least `fewest` bytes."""
    for signature, kind in _SIGNATURES.items():
        if head.startswith(signature) and len(signature) >= fewest and kind != expected:
            hint = "" if ", so " in kind else f" {hint}"
            raise DataError(f"{redact_url(path)} should be {expected}, but is {kind}.{hint}")
