"""Which local files stay open between reads."""

import os
import resource
from unittest import mock

import numpy as np
import pytest
from helpers import open_files

from dethost.errors import DataError
from dethost.storage.local import LocalStore
from dethost.storage.store import Ranges

COUNT = 100


@pytest.fixture
def limit():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    yield lambda soft: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, before[1]))
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.fixture
def ranges(tmp_path):
    """One byte of each file, and each is reached through a link."""
    (tmp_path / "blobs").mkdir()
    for number in range(COUNT):
        (tmp_path / "blobs" / str(number)).write_bytes(bytes([number]))
        (tmp_path / str(number)).symlink_to(f"blobs/{number}")
    paths = [str(tmp_path / str(number)) for number in range(COUNT)]
    ones = np.ones(COUNT, np.int64)
    return Ranges(
        paths, sizes=ones, files=np.arange(COUNT), starts=np.zeros_like(ones), lengths=ones
    )


def held(folder):
    return [number for number, path in open_files().items() if str(folder) in path]


@pytest.mark.parametrize(("soft", "kept"), [(256, 0), (1024, 0), (1124, 50), (2048, COUNT)])
def test_files_stay_open_only_where_descriptors_are_spare(ranges, tmp_path, limit, soft, kept):
    limit(soft)
    store = LocalStore()
    with store.kept_open():
        store.read(ranges)
        with mock.patch("os.open", wraps=os.open) as opened:
            assert store.read(ranges) == bytes(range(COUNT))
        assert opened.call_count == COUNT - kept
        assert len(held(tmp_path)) == kept
        assert all(descriptor >= 1024 for descriptor in held(tmp_path))
    assert not held(tmp_path)


@pytest.mark.parametrize("name", ["7", "blobs/7"])
def test_an_open_file_that_is_deleted_is_reported_missing(ranges, tmp_path, limit, name):
    limit(2048)
    store = LocalStore()
    with store.kept_open():
        store.read(ranges)
        folder = (tmp_path / name).parent
        before = folder.stat().st_ctime_ns
        (tmp_path / name).unlink()
        while folder.stat().st_ctime_ns == before:  # Its clock may tick only every few ms.
            folder.touch()
        with pytest.raises(DataError, match="7 is missing"):
            store.read(ranges)
    assert not held(tmp_path)
