"""`dethost locate --loader`."""

import argparse
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from dethost.cli import flags, output, user_code
from dethost.errors import ArgumentError
from dethost.loader.loader import Loader, engine_of
from dethost.planning.mixture import MixturePlan
from dethost.planning.order import FILLER
from dethost.planning.plan import host_rows
from dethost.sources.mixture import SourceGroup
from dethost.sources.prepared import keeping_inputs
from dethost.sources.provenance import Holder, Origin, Search
from dethost.sources.reader import Reader
from dethost.sources.source import reader_of
from dethost.util.arguments import check_range
from dethost.verify.findings import listed

Row = dict[str, Any]

_MOST_EPOCHS = 100_000
_FIELDS = ("epoch", "step", "row", "host", "source", "index", *Origin._fields, "excluded")


def listed_epochs(count: int) -> range:
    if count > _MOST_EPOCHS:
        raise ArgumentError(
            f"--index lists a line for each epoch. Give --epochs up to {_MOST_EPOCHS}."
        )
    return range(count)


def run(options: argparse.Namespace) -> int:
    user_code.refuse_flags_of_a_job(options)
    host_count, notes = flags.host_count(options), list[str]()
    with user_code.running(), keeping_inputs():
        loader = user_code.NamedLoader(options.loader)()
        readers = _readers(loader, options.source)
        if options.step is not None:
            flags.refuse_epochs(options)
            found = list(_of_step(loader, options.step, readers))
            if not found:
                notes.append(f"Step {options.step} draws nothing from {options.source!r}.")
        else:
            held = _held(options, readers, notes)
            found = list(_in_epochs(loader, held, flags.given_epochs(options)))
    rows = [_completed(row, loader, host_count) for row in found]
    if options.json:
        output.print_json({"rows": rows, "notes": notes})
        return 0
    print(output.loader_headline(options.loader, loader), end="\n\n")
    print(*([_table(rows)] if rows else []), *notes, sep="\n")
    return 0


def _readers(loader: Loader, name: str | None) -> dict[str | None, Reader]:
    if not isinstance(loader.source, SourceGroup):
        if name is not None:
            raise ArgumentError("--source is for a mixture, and this loader has one source.")
        return {None: reader_of(loader.source)}
    sources = loader.source.sources
    if name is not None and name not in sources:
        raise ArgumentError(f"--source {name!r} is none of {listed(map(repr, sources))}.")
    return {x: reader_of(source) for x, source in sources.items() if name in (None, x)}


def _of_step(loader: Loader, step: int, readers: dict[str | None, Reader]) -> Iterator[Row]:
    plan = loader.plan
    rows = np.arange(plan.schedule.size(plan.checked_step(step, "--step")))
    if isinstance(plan, MixturePlan):
        names = plan.sources(step).tolist()
        epochs = plan.cells(step, 1, rows).epochs
    else:
        names, epochs = [None] * len(rows), plan.cells(step, 1, rows).epochs
    for row, (name, index) in enumerate(zip(names, plan.indices(step).tolist(), strict=True)):
        if index == FILLER:
            yield {"step": step, "row": row}
        elif name in readers:
            place = {"epoch": int(epochs[row]), "step": step, "row": row, "source": name}
            for origin in readers[name].origins(index):
                yield {**place, "index": index, **origin._asdict()}


def _held(
    options: argparse.Namespace, readers: dict[str | None, Reader], notes: list[str]
) -> dict[str | None, list[Holder]]:
    search = None if options.at is None else _search_for(options.at)
    if len(readers) > 1 and not (search and search.file):
        names = listed(map(repr, readers))
        raise ArgumentError(f"An index counts within one source. Add --source, one of {names}.")
    if search is None:
        ((name, reader),) = readers.items()
        index = check_range("--index", options.index, len(reader))
        return {name: [(index, origin) for origin in reader.origins(index)]}
    held = {name: reader.holders(search) for name, reader in readers.items()}
    if not search.met:
        known = [str(reader.origins(0)[0]) for reader in readers.values() if len(reader)]
        raise ArgumentError(
            f"--at {options.at} is in none of the loader's sources, whose first examples come from "
            f"{listed(known)}. Lines count from 1 and all else from 0, and a blank line is none."
        )
    if not any(held.values()):
        notes.append(f"No row holds {search.met[0]}: select, prepare or pack has left it out.")
    return held


def _search_for(text: str) -> Search:
    file, _, number = text.strip().rpartition(":")
    try:
        return Search(file or None, check_range("--at", flags.number(number), 2**62))
    except argparse.ArgumentTypeError:
        raise ArgumentError(f"--at {text!r} must be FILE:N or N, such as web.jsonl:17.") from None


def _in_epochs(
    loader: Loader, held: dict[str | None, list[Holder]], epochs: int | None
) -> Iterator[Row]:
    plan = loader.plan
    count = min(filter(None, (epochs, plan.num_epochs)), default=1)
    for epoch in listed_epochs(count):
        for name, holders in held.items():
            for index, origin in holders:
                source = {} if name is None else {"source": name}
                step, row = plan.locate(index, epoch, **source) or (None, None)
                place = {"epoch": epoch, "step": step, "row": row, **source}
                yield {**place, "index": index, **origin._asdict()}


def _completed(row: Row, loader: Loader, host_count: int) -> Row:
    row, plan = {**dict.fromkeys(_FIELDS), **row, "excluded": False}, loader.plan
    if row["step"] is None:
        return row
    row["host"] = row["row"] // len(host_rows(plan.schedule.size(row["step"]), 0, host_count))
    if (exclusion := engine_of(loader).exclusion) and row["index"] is not None:
        number = 0 if row["source"] is None else plan.names.index(row["source"])
        row["excluded"] = bool(exclusion.holds(number, np.array([row["index"]]))[0])
    return row


def _table(rows: list[Row]) -> str:
    parents = zip(*(row["file"].split("/")[:-1] for row in rows if row["file"]), strict=False)
    folder = "/".join(x[0] for x in itertools.takewhile(lambda x: len(set(x)) == 1, parents))
    lines = []
    for row in rows:
        # Numbers are printed bare, so that they can be pasted back into a command.
        line = {name: "" if value is None else str(value) for name, value in row.items()}
        line["step"], line["index"] = line["step"] or "never", line["index"] or "filler"
        line["file"] = line["file"].removeprefix(f"{folder}/" * bool(folder))
        line["record"] = f"{line.pop('unit')} {line['record']}".strip()
        line["tokens"] = f"{line.pop('start')}:{line.pop('stop')}".strip(":")
        del line["excluded"]
        lines.append({**line, "": "excluded" * row["excluded"]})
    columns = [name for name in lines[0] if any(line[name] for line in lines)]
    table = output.table(columns, ([line[name] for name in columns] for line in lines))
    return table + f"\n\nThe files lie in {folder}" * bool(folder)
