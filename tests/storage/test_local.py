"""Reading ranges of local files, with and without the shortcut that joins system calls."""

import os
import platform
import resource
from unittest import mock

import numpy as np
import pytest
from helpers import run_python

import dethost
from dethost.storage import linux_aio
from dethost.storage.files import FileSet
from dethost.storage.local import LocalStore
from dethost.storage.store import Ranges

CONTENT = np.random.default_rng(0).bytes(10_000)
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the shortcut is for x86-64")


@pytest.fixture
def scattered(tmp_path):
    """Returns ranges of some files, and what they hold."""

    def make(count, file_count=1):
        contents = [CONTENT[n:] + CONTENT[:n] for n in range(file_count)]
        paths = [tmp_path / f"file-{n}" for n in range(file_count)]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content)
        drawn = np.random.default_rng(count).integers([file_count, 9900, 100], size=(count, 3))
        drawn = drawn[drawn[:, 0].argsort()]
        ranges = Ranges(list(map(str, paths)), np.full(file_count, len(CONTENT)), *drawn.T.copy())
        return ranges, b"".join(contents[file][at : at + length] for file, at, length in drawn)

    return make


@on_x86
@pytest.mark.parametrize("file_count", [1, 3, 200])
@pytest.mark.parametrize("count", [32, 1023, 1024, 1025, 5000])
def test_many_ranges_take_no_call_each(scattered, count, file_count):
    ranges, expected = scattered(count, file_count)
    with (
        mock.patch.object(linux_aio, "_syscall", wraps=linux_aio._syscall) as joined,
        mock.patch("os.pread", wraps=os.pread) as plain,
    ):
        assert LocalStore().read(ranges) == expected
    assert plain.call_count == 0
    assert joined.call_count <= 1 + 2 * (count // 1000 + file_count // 32 + 1)


@pytest.mark.parametrize("refused", ["_SETUP", "_SUBMIT", "_GET_EVENTS"])
def test_a_system_that_refuses_gives_the_same_bytes(scattered, monkeypatch, refused):
    monkeypatch.setattr(linux_aio, "_idle_contexts", [])
    monkeypatch.setattr(linux_aio, refused, 100_000)  # No such call exists.
    ranges, expected = scattered(300, 5)
    assert LocalStore().read(ranges) == expected
    assert not linux_aio._idle_contexts


def test_more_files_than_descriptors(scattered):
    ranges, expected = scattered(3000, 500)
    before = len(os.listdir("/dev/fd"))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (before + 32, limits[1]))
    try:
        assert LocalStore().read(ranges) == expected
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("count", [20, 300])
@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (os.remove, "is missing"),
        (lambda path: os.truncate(path, 9999), "changed while"),
        (lambda path: os.truncate(path, 10_001), "changed while"),
        (lambda path: os.remove(path) or os.mkdir(path), "cannot be read"),
    ],
)
def test_a_fault_names_its_file_and_leaves_none_open(scattered, count, harm, message):
    ranges, _ = scattered(count, 3)
    harm(ranges.paths[1])
    before = len(os.listdir("/dev/fd"))
    with pytest.raises(dethost.DataError, match=f"file-1 {message}"):
        LocalStore().read(ranges)
    assert len(os.listdir("/dev/fd")) <= before


def test_a_range_past_the_end_is_an_error(scattered):
    ranges, _ = scattered(300)
    ranges.starts[270] = 9990
    ranges.lengths[270] = 11
    with pytest.raises(dethost.DataError, match="changed while it was being read"):
        LocalStore().read(ranges)


@pytest.mark.parametrize("count", [1, 300])
def test_other_threads_run_while_a_read_stalls(tmp_path, count):
    """Opening a named pipe blocks until this thread, which needs the GIL, opens its other end."""
    code = """
        import os, sys, threading, time
        from dethost import DataError
        from dethost.storage.local import LocalStore
        from dethost.storage.store import Ranges

        def read():
            try:
                LocalStore().read(Ranges.of(path, 1000, range(count), [1] * count))
            except DataError:
                done.set()

        path = sys.argv[1]
        count = int(sys.argv[2])
        done = threading.Event()
        os.mkfifo(path)
        threading.Thread(target=read).start()
        for _ in range(10**7):
            pass
        while not done.is_set():
            os.close(os.open(path, os.O_RDWR))
    """
    run_python(code, tmp_path / "pipe", count)


@pytest.mark.parametrize("lacking", ["library", "pread sysconf", "library pread sysconf"])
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
            del os.pread, os.sysconf
        import dethost
        from dethost.storage.local import LocalStore
        from dethost.storage.store import Ranges

        os.O_BINARY = 1 << 30
        os.open = open_binary
        content = pathlib.Path(sys.argv[1]).read_bytes()
        for count in (2, 40):
            ranges = Ranges.of(sys.argv[1], len(content), range(0, 2 * count, 2), [1] * count)
            assert LocalStore().read(ranges) == content[: 2 * count : 2]
        with pytest.raises(dethost.DataError, match="cannot be read"):
            LocalStore().read(Ranges.of(os.path.dirname(sys.argv[1]), 1, [0], [1]))
    """
    (tmp_path / "file").write_bytes(CONTENT)
    run_python(code, tmp_path / "file", lacking)


@pytest.mark.parametrize("count", [1, 31, 32, 3000])
def test_ranges_in_any_order_are_joined_as_asked(scattered, count):
    ranges, _ = scattered(count, 3)
    order = np.random.default_rng(0).permutation(count)
    asked = [column[order] for column in (ranges.files, ranges.starts, ranges.lengths)]
    files = FileSet(LocalStore(), ranges.paths, ranges.sizes)
    plain = b"".join(files.cut(*(x[n : n + 1] for x in asked))[0] for n in range(count))
    assert files.joined(*asked).tobytes() == plain


def test_no_read_writes_outside_its_buffer(scattered):
    ranges, expected = scattered(40)
    offsets = ranges.lengths.cumsum() - ranges.lengths
    target = np.empty(len(expected), np.uint8)
    for shift in (-1, 1):
        with pytest.raises(ValueError, match="outside its buffer"):
            linux_aio.Reads(ranges, target, offsets + shift)


@on_x86
@pytest.mark.parametrize("count", [40, 1024, 2500])
def test_ranges_that_follow_each_other_share_a_request(scattered, count):
    ranges, _ = scattered(2, 2)
    files = np.arange(count) * 2 // count
    starts = np.arange(count) * 3 + np.arange(count) // 2000  # One gap, after 2000 ranges.
    ranges = ranges._replace(files=files, starts=starts, lengths=np.full(count, 3))
    target = np.empty(3 * count, np.uint8)
    offsets = 3 * np.arange(count)[::-1]
    assert len(linux_aio.Reads(ranges, target, offsets)._requests) <= 7
    assert LocalStore().read_into(ranges, target, offsets)
    plain = [(CONTENT[n:] + CONTENT)[at : at + 3] for n, at in zip(files, starts, strict=True)]
    assert target.tobytes() == b"".join(plain[::-1])
