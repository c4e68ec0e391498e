"""TensorFlow's use of GPU memory. These tests need an NVIDIA GPU that nothing else uses."""

import os
import shutil

import pytest
from helpers import run_python

pytestmark = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="there is no NVIDIA GPU")

PROGRAM = """
import subprocess, sys
import dethost

def used():
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return max(map(int, subprocess.check_output(query).split()))

{before}
start = used()
source = dethost.TfdsSource(sys.argv[1], "train")
loader = dethost.Loader(source, global_batch_size=8, seed=0, preprocess_fn=lambda e: e["x"] / 3)
next(loader.iterate(host_id=0, host_count=1))
next(iter(loader.as_dataset(host_id=0, host_count=1)))
print(used() - start)

import tensorflow as tf

print("GPU" in (tf.ones([8, 8]) @ tf.ones([8, 8])).device)
"""


@pytest.mark.parametrize(
    ("before", "most_mebibytes", "computes_on_gpu"),
    [
        ("", 0, False),
        ("import tensorflow, jax; jax.numpy.ones(8).block_until_ready()", 0, False),
        ("import tensorflow", 1024, True),
    ],
)
def test_loading_takes_no_gpu_memory(small, before, most_mebibytes, computes_on_gpu):
    environment = {**os.environ, "JAX_PLATFORMS": "", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    result = run_python(PROGRAM.format(before=before), small.data_dir, env=environment)
    taken, on_gpu = result.stdout.split()
    assert int(taken) <= most_mebibytes
    assert on_gpu == str(computes_on_gpu)
