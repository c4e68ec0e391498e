"""The shortcut that joins many reads into few system calls."""

import os
import platform
from unittest import mock

import numpy as np
import pytest
from helpers import contention, run_python

import dethost
from dethost import gil
from dethost.storage import batched
from dethost.storage.stores import LocalStore, Ranges

CONTENT = np.random.default_rng(0).bytes(10_000)


@pytest.fixture
def scattered(tmp_path, monkeypatch):
    """Returns ranges of a file, and what they hold."""
    monkeypatch.setattr(gil, "contention", contention(high=False, lasting=False))
    (tmp_path / "file").write_bytes(CONTENT)

    def make(count):
        starts, lengths = np.random.default_rng(count).integers([9900, 100], size=(count, 2)).T
        ranges = Ranges(str(tmp_path / "file"), len(CONTENT), starts.tolist(), lengths.tolist())
        return ranges, b"".join(CONTENT[a : a + n] for a, n in zip(starts, lengths, strict=True))

    return make


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the shortcut is for x86-64")
@pytest.mark.parametrize("count", [32, 255, 256, 257, 1000])
def test_many_ranges_take_no_call_each(scattered, count):
    ranges, expected = scattered(count)
    with mock.patch("os.pread", wraps=os.pread) as plain:
        assert LocalStore().read([ranges]) == expected
    assert plain.call_count == 0


@pytest.mark.parametrize("refused", ["_SETUP", "_SUBMIT", "_GET_EVENTS"])
def test_a_system_that_refuses_gives_the_same_bytes(scattered, monkeypatch, refused):
    monkeypatch.setattr(batched, "_idle_contexts", [])
    monkeypatch.setattr(batched, refused, 100_000)  # No such call exists.
    ranges, expected = scattered(300)
    assert LocalStore().read([ranges]) == expected
    assert not batched._idle_contexts


def test_a_range_past_the_end_is_an_error(scattered):
    ranges, _ = scattered(300)
    ranges.starts[270], ranges.lengths[270] = 9990, 11
    with pytest.raises(dethost.DataError, match="changed while it was being read"):
        LocalStore().read([ranges])


@pytest.mark.parametrize("lacking", ["library", "pread", "library pread"])
def test_reading_without_a_c_library_or_pread_as_on_windows(tmp_path, lacking):
    code = """
        import ctypes, os, pathlib, sys
        import numpy, pytest

        def load(self, name, *arguments, load=ctypes.CDLL.__init__, **options):
            if name is None:
                raise TypeError("argument of type 'NoneType' is not iterable")
            load(self, name, *arguments, **options)

        def open_binary(path, flags, open=os.open):
            assert flags & os.O_BINARY, "Windows would turn CR LF into LF."
            return open(path, flags & ~os.O_BINARY)

        if "library" in sys.argv[2]:
            ctypes.CDLL.__init__ = load
        if "pread" in sys.argv[2]:
            del os.pread
        import dethost
        from dethost.storage.stores import LocalStore, Ranges

        os.O_BINARY, os.open = 1 << 30, open_binary
        content = pathlib.Path(sys.argv[1]).read_bytes()
        for dethost.gil.contention.is_high in (lambda: False, lambda: True):
            for count in (2, 40):
                ranges = Ranges(sys.argv[1], len(content), range(0, 2 * count, 2), [1] * count)
                assert LocalStore().read([ranges]) == content[: 2 * count : 2]
            with pytest.raises(dethost.DataError, match="cannot be read"):
                LocalStore().read([Ranges(os.path.dirname(sys.argv[1]), 1, [0], [1])])
    """
    (tmp_path / "file").write_bytes(CONTENT)
    run_python(code, tmp_path / "file", lacking)
