"""The examples in docstrings, the README and the docs, and what the docs must keep up with."""

import configparser
import doctest
import importlib
import io
import json
import pathlib
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import wave

import numpy as np
import pytest
import s3_server

import dethost
from dethost.testing import write_dataset

ROOT = pathlib.Path(__file__).parents[1]
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
PUBLIC = ["dethost", "dethost.checkpoint", "dethost.testing", "dethost.testing.strategies"]


def failures(tests):
    runner, report = doctest.DocTestRunner(optionflags=FLAGS), []
    for test in tests:
        runner.run(test, out=report.append)
    assert runner.tries
    return "".join(report)


def test_docstrings(small, tmp_path):
    names = [module.name for module in pkgutil.walk_packages(dethost.__path__, "dethost.")]
    given = {"small_builder": small, "tmp_path": tmp_path}
    find = doctest.DocTestFinder().find
    tests = [t for name in names for t in find(importlib.import_module(name), extraglobs=given)]
    assert not (report := failures(tests)), report


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if ">>>" in page.read_text()], ids=lambda page: page.name
)
def test_pages(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = re.sub(r"(?m)^```.*$", "", page.read_text())
    test = doctest.DocTestParser().get_doctest(text, {"__name__": "__main__"}, page.name, page, 0)
    assert not (report := failures([test])), report


def jpegs():
    import tensorflow_datasets as tfds

    random = np.random.default_rng(0)
    rows = [
        {"image": random.integers(256, size=(40 + n, 50, 3), dtype=np.uint8), "label": n}
        for n in range(10)
    ]
    features = {
        "image": tfds.features.Image(encoding_format="jpeg"),
        "label": tfds.features.ClassLabel(num_classes=1000),
    }
    write_dataset("tensorflow_datasets", {"train": rows}, name="imagenet2012", features=features)


def parquet():
    import pyarrow.parquet

    pathlib.Path("web").mkdir()
    texts = [None, "", *(f"word {n} " * n for n in range(0, 400, 9))]
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), "web/train.parquet")


def speech():
    random = np.random.default_rng(0)
    pathlib.Path("speech").mkdir()
    for shard in range(2):
        with tarfile.open(f"speech/{shard}.tar", "w") as tar:
            for seconds in range(1 + shard, 36, 3):
                sound = io.BytesIO()
                with wave.open(sound, "wb") as wav:
                    wav.setparams((1, 2, 16_000, 0, "NONE", ""))
                    wav.writeframes(random.integers(-9000, 9000, 16_000 * seconds, np.int16))
                for suffix, content in (("wav", sound.getvalue()), ("txt", b"a word " * seconds)):
                    header = tarfile.TarInfo(f"{seconds:04}.{suffix}")
                    header.size = len(content)
                    tar.addfile(header, io.BytesIO(content))


def scripts_of(page):
    return re.findall(r"(?s)```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text())


def assert_resumes(job, capsys):
    """Runs a job for 2 steps and then up to 5, and compares that with 5 steps at once."""

    def run(steps):
        exec(re.sub(r"\d+, \d+_000\n", f"4, {steps}\n", job, count=1), {"__name__": "job"})
        return capsys.readouterr().out.splitlines()

    early = run(2)
    resumed = run(5)
    shutil.rmtree("checkpoints")
    assert "Resuming at step 2" in resumed
    assert resumed[-1] == run(5)[-1]
    assert early[-1].split()[1] != resumed[-1].split()[1]


@pytest.mark.parametrize(
    ("page", "write"), [("index", jpegs), ("language-models", parquet), ("speech", speech)]
)
def test_a_complete_job_goes_on_as_if_it_had_not_stopped(
    page, write, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    write()
    assert_resumes(scripts_of(page)[0], capsys)


def test_the_job_in_object_storage(command, tmp_path, monkeypatch, capsys):
    import pyarrow.parquet

    for number in range(20):
        (folder := tmp_path / "web" / str(number % 3)).mkdir(parents=True, exist_ok=True)
        texts = [None, *(f"word {number} " * n for n in range(49))]
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), folder / f"{number}.parquet")
    page = (ROOT / "docs/object-storage.md").read_text()
    prepare, train = scripts_of("object-storage")
    monkeypatch.chdir(tmp_path)
    with s3_server.serve() as s3:
        s3.upload_tree(tmp_path, "corpus")
        assert command(*shlex.split(re.search(r"```sh\ndethost (.*)", page)[1]))[0] == 0
        exec(prepare, {"__name__": "__main__"})
        assert len(dethost.FileSource("s3://corpus/rows/web-val")) <= 1
        assert_resumes(train, capsys)


def test_the_commands_on_the_documented_job(tmp_path):
    (tmp_path / "web").mkdir()
    for name, first in (("a", 0), ("b", 200)):
        lines = (json.dumps({"text": "word " * (1 + n % 23)}) for n in range(first, first + 200))
        (tmp_path / f"web/{name}.jsonl").write_text("\n".join(lines))
    (np.arange(20_000, dtype=np.uint16) % 97).tofile(tmp_path / "code.bin")
    text = "".join((ROOT / f"docs/{name}.md").read_text() for name in ("verify-in-ci", "commands"))
    job = re.search(r"(?s)```python\n(.*?)```", text)[1]
    (tmp_path / "job.py").write_text(job)

    def run(words):
        line = [sys.executable, "-P", "-m", *words.split()]
        return subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)

    shown = re.findall(r"(?s)\$ (dethost \w+ --loader [^\n]*)\n(.*?)```", text)
    assert len(shown) == 4
    for words, output in shown:
        assert run(words).stdout.replace(str(tmp_path), "/data") == output
    (in_ci,) = re.findall(r"run: (dethost .*)", text)
    assert run(in_ci).returncode == 0
    shutil.rmtree(tmp_path / "tokens")
    (tmp_path / "job.py").write_text(job.replace(".encode()", ".upper().encode()"))
    upgraded = run(in_ci)
    assert upgraded.returncode == 1 and "The feature 'tokens' has other values" in upgraded.stdout


def test_the_reference_has_every_public_name():
    public = {f"{m}.{name}" for m in PUBLIC for name in importlib.import_module(m).__all__}
    # These are returned, and never made by a user.
    public |= {"dethost.planning.mixing.MixturePlan", "dethost.sources.base.PackedSource"}
    assert set(re.findall(r"(?m)^::: (\S+)", (ROOT / "docs/reference.md").read_text())) == public


def test_the_command_reference_has_every_option(command):
    page = (ROOT / "docs/commands.md").read_text()
    for name in ("demo", "plan", "verify", "locate", "index"):
        options = set(re.findall(r"--[a-z-]*[a-z]", command(name, "--help")[1]))
        assert options <= set(re.findall(r"--[a-z-]+", page))


def test_ci_runs_the_command_of_the_readme():
    assert (ROOT / ".ci/run").read_text().splitlines()[-1] in (ROOT / "README.md").read_text()


def test_the_oldest_environment_pins_every_floor():
    tox = configparser.ConfigParser()
    tox.read(ROOT / "tox.ini")

    def versions(text, sign):
        found = re.findall(rf"(?m)^\s*([\w-]+){sign}([\d.]+)", text)
        return {name: re.sub(r"(\.0)+$", "", version) for name, version in found}

    floors = versions((ROOT / "setup.cfg").read_text(), ">=")
    assert versions(tox["testenv:oldest"]["deps"], "==") == floors
