"""Find the examples of a step, or the steps of an example."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from dethost.cli import flags, output, user_code
from dethost.errors import ArgumentError
from dethost.formats.shards import ShardMap
from dethost.loader.loader import Loader, engine_of
from dethost.planning.order import FILLER, Order
from dethost.planning.plan import host_rows
from dethost.sources.prepared_reader import keeping_inputs
from dethost.sources.provenance import Holder, Origin, Search
from dethost.sources.reader import Reader
from dethost.storage.store import common_folder, redact_url
from dethost.util.arguments import check_range, format_list

# A line of the result, as `--json` prints it. What does not apply is None.
_Entry: TypeAlias = dict[str, Any]

_MAX_EPOCHS = 100_000
_JOB_FIELDS = ("epoch", "step", "row", "index", "host", "file", "record")
_LOADER_FIELDS = ("epoch", "step", "row", "host", "source", "index", *Origin._fields, "excluded")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_job(parser)
    wanted = parser.add_mutually_exclusive_group(required=True)
    wanted.add_argument("--step", type=flags.number, help="list this step's examples")
    wanted.add_argument("--index", type=flags.number, help="list this example's steps")
    wanted.add_argument("--at", metavar="FILE:N", help="for --loader: list this line's steps")
    parser.add_argument("--source", metavar="NAME", help="for --loader: a source or bucket")


def run(options: argparse.Namespace) -> int:
    flags.refuse_misplaced(options, loader_only=["at", "source"])
    if options.loader is None:
        _locate_in_job(options)
    else:
        _locate_in_loader(options)
    return 0


def _entries_of_step(order: Order, step: int) -> Iterator[_Entry]:
    """Yields an entry for each row. That of filler has no source, index or epoch."""
    cells = order.cells_of_step(step)
    for row, index in enumerate(cells.indices.tolist()):
        entry: _Entry = {"step": step, "row": row}
        if index != FILLER:
            source = order.names[cells.sources[row]]
            entry.update(source=source, index=index, epoch=int(cells.epochs[row]))
        yield entry


def _entry_of_example(order: Order, source: str, index: int, epoch: int) -> _Entry:
    """An example that this epoch never reaches has no step or row."""
    step, row = order.locate(index, epoch, source) or (None, None)
    return {"step": step, "row": row, "source": source, "index": index, "epoch": epoch}


def _epochs(count: int) -> range:
    if count > _MAX_EPOCHS:
        raise ArgumentError(
            f"--index lists a line for each epoch. Give --epochs up to {_MAX_EPOCHS}."
        )
    return range(count)


def _host_of(entry: _Entry, order: Order, host_count: int) -> int | None:
    if entry["step"] is None:
        return None
    host_batch_size = len(host_rows(order.batch_size(entry["step"]), 0, host_count))
    return int(entry["row"] // host_batch_size)


# A job that the flags describe.


def _locate_in_job(options: argparse.Namespace) -> None:
    if options.remainder:
        raise ArgumentError(
            "Under host shares, a step's examples are known only by replaying the run. locate is "
            "for the Loader: leave out --remainder."
        )
    if options.batch_size is None:
        raise ArgumentError("Steps depend on the global batch size. Give --batch-size.")
    job, host_count = flags.job_and_host_count(options)
    host_rows(job.batch_size, 0, host_count)  # Refuses a count that does not divide the batch.
    plan = job.plan
    found = _search_plan(plan, options)
    shard_map = job.catalog and ShardMap(job.catalog.shard_ranges(job.parts))
    entries = []
    for place in found:
        entry = {field: place.get(field) for field in _JOB_FIELDS}
        entry["host"] = _host_of(entry, plan, host_count)
        if shard_map and entry["index"] is not None:
            (shard,), (record,) = shard_map.locate(np.array([entry["index"]]))
            entry.update(file=redact_url(shard_map.paths[shard]), record=int(record))
        entries.append(entry)

    if options.json:
        output.print_json({"rows": entries})
        return
    columns = ["epoch", "step", "row", "host", "index"]
    if shard_map:
        columns += ["file", "record"]
    rows = ([_job_cell(entry, column) for column in columns] for entry in entries)
    print(output.job_headline(job), end="\n\n")
    print(output.table(columns, rows))


def _search_plan(plan: Order, options: argparse.Namespace) -> list[_Entry]:
    if options.step is None:
        (source,) = plan.names
        epochs = _epochs(plan.num_epochs or 0)
        return [_entry_of_example(plan, source, options.index, epoch) for epoch in epochs]
    if options.step >= (plan.num_steps or 0):
        raise ArgumentError(
            f"--step {options.step} lies past the {plan.num_steps} steps of --epochs "
            f"{plan.num_epochs}. Raise --epochs."
        )
    return list(_entries_of_step(plan, plan.checked_step(options.step)))


def _job_cell(entry: _Entry, column: str) -> str:
    if entry[column] is None:
        return {"index": "filler", "step": "dropped"}.get(column, "")
    if column == "file":
        return str(entry[column]).rpartition("/")[2]
    # Numbers are printed bare, so that they can be pasted back into a command.
    return str(entry[column])


# A user's Loader. A row has an entry for each stored example of which it is made.


def _locate_in_loader(options: argparse.Namespace) -> None:
    host_count = flags.host_count(options)
    with user_code.running(), keeping_inputs():
        loader = user_code.LoaderMaker(options.loader)()
        readers = _chosen_readers(loader, options.source)
        if options.step is None:
            found, notes = _search_examples(loader.plan, readers, options)
        else:
            flags.refuse_epochs(options)
            found = list(_origins_of_step(loader.plan, options.step, readers))
            notes = [] if found else [f"Step {options.step} draws nothing from {options.source!r}."]
    entries = [_complete(entry, loader, host_count) for entry in found]

    if options.json:
        output.print_json({"rows": entries, "notes": notes})
        return
    print(output.loader_headline(options.loader, loader.plan), end="\n\n")
    tables = [_loader_table(entries)] if entries else []
    print(*tables, *notes, sep="\n")


def _chosen_readers(loader: Loader, name: str | None) -> dict[str, Reader]:
    """Returns the readers of all sources, or of the one that `--source` names."""
    readers = user_code.readers_by_name(loader)
    if name is None:
        return readers
    if not loader.plan.has_names:
        raise ArgumentError("--source is for a mixture, and this loader has one source.")
    if name not in readers:
        raise ArgumentError(f"--source {name!r} is none of {format_list(map(repr, readers))}.")
    return {name: readers[name]}


def _origins_of_step(order: Order, step: int, readers: Mapping[str, Reader]) -> Iterator[_Entry]:
    for entry in _entries_of_step(order, order.checked_step(step, "--step")):
        if "index" not in entry:
            yield entry
        elif entry["source"] in readers:
            for origin in readers[entry["source"]].provenance.origins(entry["index"]):
                yield {**entry, **origin._asdict()}


def _search_examples(
    order: Order, readers: Mapping[str, Reader], options: argparse.Namespace
) -> tuple[list[_Entry], list[str]]:
    """Returns the entries for `--index` or `--at` in each epoch, and notes."""
    search = None if options.at is None else _parse_search(options.at)
    if len(readers) > 1 and not (search and search.file):
        names = format_list(map(repr, readers))
        raise ArgumentError(f"An index counts within one source. Add --source, one of {names}.")
    notes = []
    if search is None:
        holders = _holders_of_index(readers, options.index)
    else:
        holders = _holders_of_record(readers, search, options.at)
        if not holders:
            notes.append(f"No row holds {search.met[0]}: select, prepare or pack has left it out.")

    at_end = order.drawn(order.num_steps) if order.num_steps is not None else {}
    entries = []
    for source, (index, origin) in holders:
        begun = -(-at_end.get(source, 0) // order.sizes[source])
        limits = [
            count for count in (flags.given_epochs(options), order.num_epochs or begun) if count
        ]
        for epoch in _epochs(min(limits, default=1)):
            entries.append({**_entry_of_example(order, source, index, epoch), **origin._asdict()})
    return sorted(entries, key=lambda entry: entry["epoch"]), notes


def _parse_search(text: str) -> Search:
    file, _, number = text.strip().rpartition(":")
    try:
        return Search(file or None, check_range("--at", flags.number(number), 2**62))
    except argparse.ArgumentTypeError:
        raise ArgumentError(f"--at {text!r} must be FILE:N or N, such as web.jsonl:17.") from None


def _holders_of_index(readers: Mapping[str, Reader], index: int) -> list[tuple[str, Holder]]:
    ((source, reader),) = readers.items()
    index = check_range("--index", index, len(reader))
    return [(source, (index, origin)) for origin in reader.provenance.origins(index)]


def _holders_of_record(
    readers: Mapping[str, Reader], search: Search, text: str
) -> list[tuple[str, Holder]]:
    holders = [
        (source, holder)
        for source, reader in readers.items()
        for holder in reader.provenance.holders(search)
    ]
    if not search.met:
        firsts = format_list(
            reader.provenance.origins(0)[0] for reader in readers.values() if len(reader)
        )
        raise ArgumentError(
            f"--at {text} is in none of the loader's sources, whose first examples come from "
            f"{firsts}. Lines count from 1 and all else from 0, and a blank line is none."
        )
    return holders


def _complete(found: _Entry, loader: Loader, host_count: int) -> _Entry:
    """Gives an entry all of its fields, among them its host and whether it is excluded."""
    order: Order = loader.plan
    exclusion = engine_of(loader).exclusion
    entry = {field: found.get(field) for field in _LOADER_FIELDS}
    entry["host"] = _host_of(entry, order, host_count)
    entry["excluded"] = False
    if exclusion and entry["step"] is not None and entry["index"] is not None:
        source = order.names.index(found["source"])
        entry["excluded"] = bool(exclusion.holds(source, np.array([entry["index"]]))[0])
    if not order.has_names:
        entry["source"] = None
    return entry


def _loader_table(entries: Sequence[_Entry]) -> str:
    folder = common_folder([entry["file"] for entry in entries if entry["file"]])
    lines = [_loader_cells(entry, folder) for entry in entries]
    columns = [column for column in lines[0] if any(line[column] for line in lines)]
    table = output.table(columns, ([line[column] for column in columns] for line in lines))
    return f"{table}\n\nThe files lie in {folder}" if folder else table


def _loader_cells(entry: _Entry, folder: str) -> dict[str, str]:
    """Returns an entry's text by column."""
    # Numbers are printed bare, so that they can be pasted back into a command.
    text = {field: "" if value is None else str(value) for field, value in entry.items()}
    return {
        "epoch": text["epoch"],
        "step": text["step"] or "never",
        "row": text["row"],
        "host": text["host"],
        "source": text["source"],
        "index": text["index"] or "filler",
        "file": text["file"].removeprefix(f"{folder}/") if folder else text["file"],
        "record": f"{text['unit']} {text['record']}".strip(),
        "document": text["document"],
        "tokens": f"{text['start']}:{text['stop']}".strip(":"),
        "": "excluded" if entry["excluded"] else "",
    }
