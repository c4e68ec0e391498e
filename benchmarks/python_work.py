"""Workloads whose time goes to Python code: a tokenizer, and a Hugging Face dataset."""

import collections
import functools
import itertools
import math
from typing import Any

import numpy as np

import dethost
from benchmarks import pipelines as p
from benchmarks.data import ROOT, glosses, token_rows

DOCUMENTS = 5000
_GLOSSES_A_DOCUMENT = 8
_MERGES = 2000
_LENGTH = 512


def _documents() -> list[str]:
    texts = iter(glosses())
    return [" ".join(itertools.islice(texts, _GLOSSES_A_DOCUMENT)) for _ in range(DOCUMENTS)]


class Tokenizer:
    """Merges the characters of each word, the commonest piece first, as byte-pair encoding does."""

    def __init__(self, documents: list[str]) -> None:
        words = collections.Counter(" ".join(documents[:500]).split())
        pieces: collections.Counter[str] = collections.Counter()
        for word, count in words.items():
            for start, stop in itertools.combinations(range(len(word) + 1), 2):
                pieces[word[start:stop]] += count
        self._ranks = {piece: rank for rank, (piece, _) in enumerate(pieces.most_common(_MERGES))}

    def _pieces(self, word: str) -> list[str]:
        pieces = list(word)
        while len(pieces) > 1:
            ranks = [self._ranks.get(a + b, math.inf) for a, b in itertools.pairwise(pieces)]
            if min(ranks) == math.inf:
                break
            best = ranks.index(min(ranks))
            pieces[best : best + 2] = [pieces[best] + pieces[best + 1]]
        return pieces

    def __call__(self, text: str) -> p.Example:
        ids = [self._ranks.get(piece, 0) for word in text.split() for piece in self._pieces(word)]
        tokens = np.zeros(_LENGTH, np.int32)
        tokens[: len(ids)] = ids[:_LENGTH]
        return {"tokens": tokens}


def tokenizing_loader(**options: Any) -> p.Batches:
    documents = _documents()
    tokenize = dethost.numpy_fn(Tokenizer(documents))
    return p.batches_of(dethost.SequenceSource(documents), options, preprocess_fn=tokenize)


def tokenizing_grain() -> p.Batches:
    documents = _documents()
    return p.grain_batched(p.grain_shuffled(documents).map(Tokenizer(documents)), 0, 2)


def hugging_face(kind: str) -> Any:
    """Returns a dataset on disk, of `"tokens"` or of `"text"` with a label."""
    import datasets

    folder = ROOT / "hugging-face" / kind
    if not (folder / "state.json").exists():
        texts = glosses()
        columns = {"text": texts, "label": np.arange(len(texts))}
        columns = {"tokens": token_rows()} if kind == "tokens" else columns
        datasets.Dataset.from_dict(columns).save_to_disk(folder)
    return datasets.load_from_disk(folder)


def hugging_face_loader(kind: str, **options: Any) -> p.Batches:
    return p.batches_of(dethost.SequenceSource(hugging_face(kind)), options)


def its_own_reading(kind: str) -> p.Batches:
    """Reads shuffled batches as lists of Python examples, and makes no arrays of them."""
    dataset = hugging_face(kind)
    permutation = functools.partial(np.random.default_rng(0).permutation, len(dataset))
    while True:
        for indices in np.split(
            permutation()[: len(dataset) // p.BATCH * p.BATCH], len(dataset) // p.BATCH
        ):
            yield {"examples": range(len(dataset.__getitems__(indices.tolist())))}
