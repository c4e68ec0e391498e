"""Writes the benchmarks' datasets in TFDS's format, and prints their directories.

Fashion-MNIST (by Zalando Research) and WordNet (by Princeton University) come from the Debian
packages `dataset-fashion-mnist` and `wordnet-base`. The others are generated.
"""

import argparse
import gzip
import io
import pathlib
import shutil
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

from dethost.testing import write_dataset
from dethost.util.lazy import tfds

ROOT = pathlib.Path(tempfile.gettempdir()) / "dethost-benchmarks"
TEXT_LENGTH = 128


def _installed(path: str, package: str) -> pathlib.Path:
    if not pathlib.Path(path).exists():
        raise SystemExit(f"{path} is missing. Install it with `apt-get install {package}`.")
    return pathlib.Path(path)


def fashion_arrays(prefix: str = "train") -> dict[str, np.ndarray]:
    folder = _installed("/usr/share/datasets/fashion-mnist", "dataset-fashion-mnist")

    def read(name: str, header: int) -> np.ndarray:
        content = gzip.decompress((folder / f"{prefix}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    return {
        "image": read("images-idx3", 16).reshape(-1, 28, 28, 1),
        "label": read("labels-idx1", 8),
    }


def _encoded(pixels: np.ndarray, kind: str, **options: Any) -> io.BytesIO:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(pixels.squeeze()).save(file, kind, **options)
    file.seek(0)
    return file


def _fashion() -> dict[str, Any]:
    def examples(prefix: str) -> Any:
        for image, label in zip(*fashion_arrays(prefix).values(), strict=True):
            yield {"image": _encoded(image, "PNG"), "label": int(label)}

    return {
        "splits": {"train": examples("train"), "test": examples("t10k")},
        "features": {
            "image": tfds.features.Image(shape=(28, 28, 1)),
            "label": tfds.features.ClassLabel(num_classes=10),
        },
        "supervised_keys": ("image", "label"),
    }


def token_rows() -> np.ndarray:
    return np.random.default_rng(0).integers(0, 32_000, (200_000, 128), np.int32)


def _tokens() -> dict[str, Any]:
    return {
        "splits": {"train": ({"tokens": row} for row in token_rows())},
        "features": {"tokens": tfds.features.Tensor(shape=(128,), dtype=np.int32)},
    }


def glosses() -> list[str]:
    return [
        line.split("|")[1].strip()
        for path in sorted(_installed("/usr/share/wordnet", "wordnet-base").glob("data.*"))
        for line in path.read_text().splitlines()
        if "|" in line
    ]


def _wordnet() -> dict[str, Any]:
    vocabulary: dict[str, int] = {}
    numbered = [
        [vocabulary.setdefault(word, len(vocabulary) + 1) for word in gloss.split()]
        for gloss in glosses()
    ]
    return {
        "splits": {"train": ({"tokens": np.int32(gloss)} for gloss in numbered)},
        "features": {"tokens": tfds.features.Tensor(shape=(None,), dtype=np.int32)},
    }


def _jpegs() -> dict[str, Any]:
    random = np.random.default_rng(0)

    def example() -> dict[str, Any]:
        height, width = random.integers(360, 401, 2)
        patches = random.integers(20, 236, (26, 26, 3)).repeat(16, 0).repeat(16, 1)
        pixels = patches[:height, :width] + random.integers(-20, 20, (height, width, 1))
        return {"image": _encoded(pixels.astype(np.uint8), "JPEG", quality=85)}

    return {
        "splits": {"train": (example() for _ in range(4000))},
        "features": {"image": tfds.features.Image(shape=(None, None, 3), encoding_format="jpeg")},
    }


RECIPES: dict[str, Callable[[], dict[str, Any]]] = {
    "tokens": _tokens,
    "fashion_mnist": _fashion,
    "wordnet": _wordnet,
    "jpegs": _jpegs,
}


def prepared(name: str, file_format: str = "tfrecord", shards: int = 16) -> pathlib.Path:
    """Returns the directory of a dataset, which is written on first use."""
    folder = ROOT / f"{file_format}-{shards}"
    directory = folder / name / "1.0.0"
    if not (directory / "dataset_info.json").exists():
        shutil.rmtree(directory, ignore_errors=True)
        recipe = RECIPES[name]()
        write_dataset(folder, name=name, shards=shards, file_format=file_format, **recipe)
    return directory


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=list(RECIPES))
    parser.add_argument("--format", default="tfrecord")
    options = parser.parse_args()
    for name in options.names:
        print(prepared(name, options.format))
