import os
import pathlib
import re
import subprocess
import sys

EXAMPLES = pathlib.Path(__file__).parents[1] / "examples"


def run(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *map(str, arguments)]
    environment = {**os.environ, "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
    result = subprocess.run(command, capture_output=True, text=True, timeout=280, env=environment)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def test_the_classifier_learns_and_resumes(tmp_path):
    run("classifier.py", "--steps", 20, "--checkpoints", tmp_path)
    output = run("classifier.py", "--steps", 60, "--checkpoints", tmp_path)
    assert "Resuming at step 20." in output
    assert float(re.search(r"Accuracy: (\S+) on 203 test examples", output)[1]) > 0.9


def test_the_pmap_loop_learns():
    assert "error: 0.0000 on 101 test examples" in run("pmap_host_shares.py")
