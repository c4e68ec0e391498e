"""Builds dethost-lite: the package of the folder above, without TensorFlow among its dependencies.

Each hook has setuptools build a temporary copy of the project with a changed setup.cfg. So the
checkout needs no links, and the sdist is an ordinary project that does without this file.
"""

import configparser
import contextlib
import os
import pathlib
import shutil
import tempfile
from collections.abc import Callable

from setuptools import build_meta

ROOT = pathlib.Path(__file__).resolve().parents[1]
# Dependencies that begin like these move to the extra `tensorflow`.
TENSORFLOW = ("array_record", "importlib_resources", "numpy<", "tensorflow")
# These leave the extra `dev`: clu needs TensorFlow, and Grain would bring array_record.
PEERS = ("clu==", "grain")


def _partition(requirements: str, starts: tuple[str, ...]) -> tuple[str, str]:
    """Returns the lines that begin with one of `starts`, and the other lines."""
    named = ""
    others = ""
    for line in requirements.strip().splitlines():
        if line.startswith(starts):
            named += f"\n{line}"
        else:
            others += f"\n{line}"
    return named, others


def _config() -> configparser.ConfigParser:
    config = configparser.ConfigParser(interpolation=None)
    config.read_string((ROOT / "setup.cfg").read_text(encoding="utf-8"))
    config["metadata"]["name"] = "dethost-lite"
    config["metadata"]["description"] += ", without TensorFlow"
    options = config["options"]
    extras = config["options.extras_require"]
    tensorflow, others = _partition(options["install_requires"], TENSORFLOW)
    options["install_requires"] = others
    extras["tensorflow"] = tensorflow
    _, extras["dev"] = _partition(extras["dev"], PEERS)
    return config


def _build(hook: Callable[..., str], output: str, settings: dict | None, editable: bool) -> str:
    output = os.path.abspath(output)
    config = _config()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name in ("README.md", "pyproject.toml", "setup.py"):
            shutil.copyfile(ROOT / name, name)
        if editable:
            config["options"]["package_dir"] = f"\ndethost = {ROOT / 'dethost'}"
            config["options"]["packages"] = "dethost"
        else:
            ignored = shutil.ignore_patterns("__pycache__")
            shutil.copytree(ROOT / "dethost", "dethost", ignore=ignored)
        with open("setup.cfg", "w", encoding="utf-8") as file:
            config.write(file)
        return hook(output, settings)


def build_sdist(sdist_directory, config_settings=None):
    return _build(build_meta.build_sdist, sdist_directory, config_settings, editable=False)


def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    return _build(build_meta.build_wheel, wheel_directory, config_settings, editable=False)


def build_editable(wheel_directory, config_settings=None, metadata_directory=None):
    return _build(build_meta.build_editable, wheel_directory, config_settings, editable=True)
