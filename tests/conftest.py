import logging
import os

os.environ["NO_GCE_CHECK"] = "true"
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import hypothesis
import numpy as np
import pytest

from dethost.testing import write_dataset
from helpers import SMALL

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["DETHOST_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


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


@pytest.fixture
def warnings_logged(caplog):
    """Returns a function that lists the warnings logged so far."""
    caplog.set_level(logging.WARNING, logger="absl")
    return lambda: [r.getMessage() for r in caplog.records if r.name == "absl"]
