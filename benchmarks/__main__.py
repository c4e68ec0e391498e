"""Measures dethost beside its peers, and prints Markdown tables. It writes its own data first."""

import argparse
import importlib.metadata
import os
import pathlib
import platform
import re
from functools import partial

from benchmarks import (
    behaviour,
    bucket,
    bucketing,
    data,
    endurance,
    files,
    language,
    lookahead,
    mixing,
    opening,
    packing,
    remote,
    rounds,
    scale,
    stored_rows,
    tars,
    throughput,
)

SECTIONS = {
    **language.SECTIONS,
    "language-bucket": bucket.run,
    "language-endurance": endurance.run_mixtures,
    **{name: partial(throughput.run, name) for name in throughput.WORKLOADS},
    **behaviour.SECTIONS,
    **bucketing.SECTIONS,
    **files.SECTIONS,
    **stored_rows.SECTIONS,
    **lookahead.SECTIONS,
    **opening.SECTIONS,
    **scale.SECTIONS,
    "endurance": endurance.run,
    "remote": remote.run,
    "rounds": rounds.run,
    "mixing": mixing.run,
    "packing": packing.run,
    "webdataset": tars.run,
}


def machine() -> str:
    named = re.search(r"model name\s*: (.*)", pathlib.Path("/proc/cpuinfo").read_text())
    libraries = ("tensorflow", "tensorflow-datasets", "jax", "numpy", "clu", "grain", "zephon")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in libraries)
    return (
        f"{len(os.sched_getaffinity(0))} cores of {named[1] if named else platform.machine()}, "
        f"Python {platform.python_version()}, {versions}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--runs", type=int, default=5, help="(default: 5)")
    options = parser.parse_args()
    if unknown := [name for name in options.sections if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}. Choose from {', '.join(SECTIONS)}.")
    os.environ.update(
        DETHOST_CACHE_DIR=str(data.ROOT / "cache"), JAX_PLATFORMS="cpu", TF_CPP_MIN_LOG_LEVEL="3"
    )
    print(machine())
    for name in options.sections or SECTIONS:
        SECTIONS[name](options.runs)
