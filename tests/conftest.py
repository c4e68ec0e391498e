import gc
import json
import logging
import os
import re
import shutil
import sys

os.environ["NO_GCE_CHECK"] = "true"
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
# Compiling takes longer than running here, and OpenBLAS's idle threads spin in each new process.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import hypothesis
import numpy as np
import pytest
from helpers import SMALL

from dethost import cli
from dethost.testing import write_dataset
from dethost.util.lazy import is_installed

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


# A test imports what dethost-lite lacks, or dethost refuses a step that is known to need it.
# "This needs" is the error for a use that nobody foresaw, so it fails the test.
NEEDS_TENSORFLOW = re.compile(
    r"No module named '(tensorflow|array_record|clu|grain|keras)"
    r"|(?<!This) needs (TensorFlow( Datasets)?|array_record), which is not installed"
)


def needs_tensorflow(path, error):
    """Returns whether an error only says that this test cannot run on dethost-lite."""
    if is_installed("tensorflow") or path.name == "test_without_tensorflow.py":
        return False
    return bool(NEEDS_TENSORFLOW.search(str(error)))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.failed and needs_tensorflow(collector.path, report.longrepr):
        report.outcome = "skipped"
        report.longrepr = (str(collector.path), 0, "needs TensorFlow")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and call.excinfo and needs_tensorflow(item.path, call.excinfo.value):
        report.outcome = "skipped"
        report.longrepr = (str(item.path), 0, "needs TensorFlow")
    return report


def pytest_collection_finish():
    """Spares the garbage collector the million objects of TensorFlow and JAX."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["DETHOST_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _quick_start_of_processes():
    with pytest.MonkeyPatch.context() as patch:
        folder = os.path.join(os.path.dirname(__file__), "startup")
        patch.setenv("PYTHONPATH", folder, prepend=os.pathsep)
        patch.setattr(sys, "path", [folder, *sys.path])  # A cluster gets this in its place.
        yield


@pytest.fixture(scope="session")
def write_small(tmp_path_factory):
    """Writes the `small` dataset. Ids count from 0 in each split, and `uid` across them."""

    def write(file_format="tfrecord"):
        splits = {
            split: [
                {"id": i, "uid": 10_000 * n + i, "x": np.float32([i, i / 3, -i]), "label": i % 10}
                for i in range(size)
            ]
            for n, (split, size) in enumerate(SMALL.items())
        }
        import tensorflow_datasets as tfds

        features = {
            "id": np.int64,
            "uid": np.int64,
            "x": tfds.features.Tensor(shape=(3,), dtype=np.float32),
            "label": tfds.features.ClassLabel(num_classes=10),
        }
        return write_dataset(
            tmp_path_factory.mktemp(file_format),
            splits,
            features=features,
            shards=3,
            file_format=file_format,
            supervised_keys=("x", "label"),
        )

    return write


@pytest.fixture(scope="session")
def small(write_small):
    return write_small()


@pytest.fixture(scope="session")
def small_in(small, write_small):
    """The `small` dataset in each file format."""
    others = {name: write_small(name) for name in ("array_record", "parquet")}
    return {"tfrecord": small, **others}


@pytest.fixture
def copy_of(small_in, tmp_path):
    """Returns a function that makes a copy of `small` to damage."""

    def copy(file_format="tfrecord"):
        import tensorflow_datasets as tfds

        folder = shutil.copytree(small_in[file_format].data_dir, tmp_path / "small" / "1.0.0")
        return tfds.builder_from_directory(folder)

    return copy


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("DETHOST_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def command(capsys, request):
    """Runs the `dethost` command, and returns its status, output and error output."""

    def run(*words):
        try:
            status = cli.main(list(map(str, words)))
        except SystemExit as exit_:
            status = exit_.code
        out, err = capsys.readouterr()
        if needs_tensorflow(request.path, err):
            pytest.skip("needs TensorFlow")
        return status, out, err

    return run


@pytest.fixture
def as_json(command):
    def run(*words, status=0):
        result = command(*words, "--json")
        assert result[0] == status, result
        return json.loads(result[1])

    return run


@pytest.fixture
def warnings_logged(caplog):
    """Returns a function that lists the warnings logged so far."""
    caplog.set_level(logging.WARNING, logger="absl")
    return lambda: [r.getMessage() for r in caplog.records if r.name == "absl"]
