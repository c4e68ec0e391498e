"""The demo's packed mixture, on generated token files."""

import pathlib

import numpy as np

from dethost.cli import output
from dethost.loader.loader import Loader
from dethost.sources.mixture import Mixture
from dethost.sources.token_files import TokenSource

_LENGTH, _BATCH_SIZE, _END = 256, 40, 0
_DOCUMENTS = {"web": 3000, "code": 500}


def mixed_loader(folder: str, steps: int) -> Loader:
    """Prints a table of the sources. Their weights change halfway through the steps."""
    random, sources = np.random.default_rng(0), {}
    for name, count in _DOCUMENTS.items():
        ends = (random.lognormal(4, 0.9, count).astype(int) + 1).cumsum()
        tokens = random.integers(1, 50_000, ends[-1], np.uint16)
        tokens[ends - 1] = _END
        tokens.tofile(path := pathlib.Path(folder, f"{name}.bin"))
        documents = TokenSource(path, dtype="uint16", eos_id=_END, index_dir=folder)
        sources[name] = documents.pack(_LENGTH, overflow="split")
    weights = {0: {"web": 7, "code": 3}, steps // 2: {"web": 1, "code": 1}}
    loader = Loader(Mixture(sources, weights), global_batch_size=_BATCH_SIZE, seed=0)
    drawn = loader.plan.drawn(steps)
    print(f"\nA mixture of rows of {_LENGTH} tokens: 7 : 3, and from step {steps // 2} on 1 : 1\n")
    rows = [[x, _DOCUMENTS[x], len(s), f"{s.efficiency:.2%}", drawn[x]] for x, s in sources.items()]
    print(output.table(["source", "documents", "rows", "full", f"drawn in {steps} steps"], rows))
    return loader
