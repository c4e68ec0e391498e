"""Tokenizing and packing in one pass, the rows that it stores, and subsets of a large source."""

import pathlib
import tempfile
import tracemalloc
from functools import partial
from typing import Any

import numpy as np

import dethost
from benchmarks import bucket, corpus, files
from benchmarks import mixtures as m
from benchmarks.data import ROOT
from benchmarks.harness import (
    figure,
    fresh,
    in_turn,
    rate,
    ratios,
    seconds_of,
    spread,
    table,
)

PACKING = dethost.Packing(m.LENGTH, overflow="split")


def _narrow(example: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {**example, "tokens": example["tokens"].astype(np.uint16)}


def _documents() -> dethost.Source:
    return dethost.TokenSource(m.token_files("0", 10 * m.DOCUMENTS))


def _whole_rows() -> pathlib.Path:
    """With a function, rows are stored like any examples: with their segment ids and positions."""

    def write(folder: pathlib.Path) -> None:
        _documents().pack(m.LENGTH, overflow="split").prepare(folder / "a", _narrow)

    return corpus.written("whole-rows", write) / "a"


def _speed(folder: pathlib.Path) -> float:
    loader = dethost.Loader(dethost.FileSource(folder), global_batch_size=m.BATCH, seed=0)
    return rate(loader.iterate(host_id=0, host_count=1), 4, m.real_tokens) / 1e6


def rows(runs: int) -> None:
    folders = {"compact": fresh(bucket.stored_rows), "whole": fresh(_whole_rows)}
    rates = in_turn({name: partial(_speed, folder) for name, folder in folders.items()}, runs)
    stored = dethost.FileSource(folders["compact"])
    tokens = stored.efficiency * len(stored) * m.LENGTH
    lines = []
    for name, folder in folders.items():
        size = sum(path.stat().st_size for path in folder.iterdir())
        fill = tokens / len(dethost.FileSource(folder)) / m.LENGTH
        speeds = spread(rates[name]), ratios(rates[name], rates["whole"])
        lines.append([name, figure(size / tokens), f"{fill:.2%}", *speeds])
    header = ["Rows", "Bytes a token", "Fill", "Million tokens a second", "/ whole"]
    table("Stored rows of 2,048 on a disk, fully shuffled", header, lines)


def _preparing(is_text: bool, packing: dethost.Packing | None) -> float:
    source = dethost.FileSource(corpus.parquet()) if is_text else _documents()
    function = partial(corpus.tokenize, corpus.tokenizer()) if is_text else None
    with tempfile.TemporaryDirectory(dir=ROOT) as folder:
        return len(source) / seconds_of(lambda: source.prepare(folder, function, pack=packing))


def _prepare_tokens(count: int) -> None:
    with tempfile.TemporaryDirectory(dir=ROOT) as folder:
        dethost.TokenSource(m.token_files("0", count)).prepare(folder, pack=PACKING)


def one_pass(runs: int) -> None:
    for make in (corpus.tokenizer, corpus.parquet, _documents):
        fresh(partial(_discard, make))
    lines = []
    for name, is_text in {"Tokenizing Parquet": True, "Token files, no function": False}.items():
        tasks = {packing: partial(_preparing, is_text, packing) for packing in (PACKING, None)}
        packed, plain = in_turn(tasks, runs).values()
        lines.append([name, spread(packed), ratios(packed, plain)])
    table("`prepare(pack=...)`", ["", "Documents a second", "/ without `pack`"], lines)
    counts = 10 * m.DOCUMENTS, 100 * m.DOCUMENTS
    fresh(partial(m.token_files, "0", counts[1]))
    tasks = {n: partial(files.megabytes_with_workers, partial(_prepare_tokens, n)) for n in counts}
    small, large = in_turn(tasks, runs).values()
    header = [*(f"{count:,} documents" for count in counts), "Ratio"]
    table(
        "MB that it takes, with its workers",
        header,
        [[*map(spread, (small, large)), ratios(large, small)]],
    )


def _discard(make: Any) -> None:
    make()


class _Trillion(dethost.Source):
    def __len__(self) -> int:
        return 10**12

    def __getitem__(self, index: int) -> int:
        return index


def _split_and_batch() -> None:
    train = _Trillion().split({"train": 999, "val": 1})["train"]
    dethost.Loader(train, global_batch_size=256, seed=0).batch(10**9, host_id=0, host_count=1)


def _splitting() -> tuple[float, float]:
    seconds = seconds_of(_split_and_batch)
    tracemalloc.start()
    _split_and_batch()
    return seconds, tracemalloc.get_traced_memory()[1] / 1e6


def splitting(runs: int) -> None:
    seconds, memory = zip(*(fresh(_splitting) for _ in range(runs)), strict=True)
    table(
        "A split of 10**12 examples, and a batch",
        ["Seconds", "MB"],
        [[spread(seconds), spread(memory)]],
    )


SECTIONS = {"stored-rows": rows, "one-pass": one_pass, "split": splitting}
