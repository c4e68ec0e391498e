"""The ways of installing dethost-lite. They use the setuptools that is here, and no index."""

import importlib.metadata
import pathlib
import re
import shutil
import subprocess
import sys

import pytest

from dethost.util.lazy import is_installed

ROOT = pathlib.Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "install", "--no-compile"]
UV = [sys.executable, "-m", "uv", "pip", "install", "--no-cache", "--python", sys.executable]

pytestmark = pytest.mark.skipif(
    not all(map(is_installed, ["build", "pip", "uv"])), reason="for `tox -e lite`"
)


def run(*words, **options):
    result = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr[-3000:]


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(folder): path.read_bytes() for path in paths}


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository with what a build needs, and no links."""
    folder = tmp_path_factory.mktemp("a clone")
    for name in ("dethost", "lite"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("README.md", "pyproject.toml", "setup.cfg", "setup.py"):
        shutil.copy(ROOT / name, folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "All"]):
        run("git", *words, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    """It is built through an sdist."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, clone / "lite")
    (path,) = folder.glob("dethost_lite-*.whl")
    return path


def install(installer, what, target):
    run(*installer, "--no-deps", "--no-index", "--no-build-isolation", "--target", target, what)
    (distribution,) = importlib.metadata.distributions(path=[str(target)])
    return distribution


@pytest.mark.parametrize("installer", [PIP, UV], ids=["pip", "uv"])
@pytest.mark.parametrize("way", ["clone", "wheel", "git"])
def test_each_way_installs_the_whole_package(installer, way, clone, wheel, tmp_path):
    url = f"git+{clone.as_uri()}#subdirectory=lite"
    lite = install(installer, {"clone": clone / "lite", "wheel": wheel, "git": url}[way], tmp_path)
    assert lite.name == "dethost-lite"
    assert files_in(tmp_path / "dethost") == files_in(ROOT / "dethost")
    assert [point.value for point in lite.entry_points] == ["dethost.cli:main"]


def test_the_distributions_differ_only_in_tensorflow(clone, wheel, tmp_path):
    lite = install(UV, wheel, tmp_path / "lite")
    full = install(UV, clone, tmp_path / "full")
    assert (full.name, full.version) == ("dethost", lite.version)

    def names(requirements):
        return sorted(re.match(r"[\w-]+", line)[0] for line in requirements)

    added = set(lite.requires) - set(full.requires)
    removed = set(full.requires) - set(lite.requires)
    moved = ["array_record", "importlib_resources", "numpy", "tensorflow", "tensorflow-datasets"]
    assert names(added) == moved and all('extra == "tensorflow"' in line for line in added)
    assert "numpy>=2.0" in lite.requires  # Only TensorFlow's upper bound has moved.
    assert names(removed) == sorted([*moved, "clu", "grain"])
