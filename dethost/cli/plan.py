"""Show what each host of a job would read, drop and pad."""

import argparse
import contextlib
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dethost.cli import flags, output, plot, user_code
from dethost.errors import Error
from dethost.formats.shards import ShardMap
from dethost.loader.loader import Loader, engine_of
from dethost.loader.views import HostView, rows_by_size
from dethost.planning.order import Order
from dethost.planning.permutation import permute
from dethost.planning.shares import Part, describe
from dethost.sources import scanning
from dethost.sources.provenance import RowProvenance
from dethost.sources.reader import Reader
from dethost.util import arguments
from dethost.verify.findings import format_ranges
from dethost.verify.job import HostLoad, Job
from dethost.verify.plan_checks import check_metadata

# The shards that a host may read, or None if the job has no dataset.
_Files: TypeAlias = list[str] | None

# The fields of `HostLoad` that are listed and summed.
_COUNTS = ("examples", "batches", "dropped", "filler")
# Beyond this many hosts, neighbours with equal counts share a line.
_MAX_UNGROUPED_HOSTS = 8
_SAMPLED_ROWS = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_job(parser)
    parser.add_argument(
        "--step", "--steps", type=flags.number, metavar="N", help="for --loader: count up to here"
    )
    parser.add_argument("--plot", metavar="FILE", help="draw the plan into a .png, .svg or .pdf")


def run(options: argparse.Namespace) -> int:
    flags.refuse_misplaced(options, loader_only=["step"])
    return _plan_job(options) if options.loader is None else _plan_loader(options)


# A job that the flags describe, with a line for each host.


def _plan_job(options: argparse.Namespace) -> int:
    job, host_count = flags.job_and_host_count(options)
    loads = job.loads(host_count)
    files = _files_by_host(job, loads)
    report = check_metadata(job, [host_count])
    totals = {name: sum(getattr(load, name) for load in loads) for name in _COUNTS}
    totals["dropped"] = job.size * job.epochs - totals["examples"]
    if options.plot:
        plot.draw_job(job, loads, options.plot)
    if options.json:
        hosts = [_host_as_json(host, load, files[host]) for host, load in enumerate(loads)]
        output.print_json(
            {"size": job.size, "hosts": hosts, "totals": totals, **output.report_as_json(report)}
        )
    else:
        header = ["host", "ranges" if job.policy else "rows", "files", *_COUNTS]
        lines = [*_host_lines(loads, files), ["total", "", "", *totals.values()]]
        print(output.job_headline(job), end="\n\n")
        print(output.table(header, lines), end="\n\n")
        output.print_report(report)
    return 1 if report.findings else 0


def _files_by_host(job: Job, loads: Sequence[HostLoad]) -> Sequence[_Files]:
    if job.catalog is None:
        return [None] * len(loads)
    if job.policy is None:
        return [ShardMap(job.catalog.shard_ranges(job.parts)).paths] * len(loads)
    shard_maps = {}
    for split in {part.split for part in job.parts}:
        whole = Part(split, 0, job.catalog.info.splits[split].num_examples)
        shard_maps[split] = ShardMap(job.catalog.shard_ranges([whole]))
    return [_files_of_share(load.share, shard_maps) for load in loads]


def _files_of_share(share: Sequence[Part], shard_maps: Mapping[str, ShardMap]) -> list[str]:
    paths = []
    for part in share:
        if part.size:
            shard_map = shard_maps[part.split]
            (first, last), _ = shard_map.locate(np.array([part.start, part.stop - 1]))
            paths += shard_map.paths[first : last + 1]
    return list(dict.fromkeys(paths))


def _counts_of(load: HostLoad) -> dict[str, int]:
    return {name: getattr(load, name) for name in _COUNTS}


def _host_as_json(host: int, load: HostLoad, files: _Files) -> dict[str, Any]:
    result: dict[str, Any] = {"host": host}
    if load.rows:
        result["rows"] = [load.rows.start, load.rows.stop]
        result["file_count"] = files and len(files)
    else:
        result["ranges"] = [str(part) for part in load.share]
        result["files"] = files and [os.path.basename(path) for path in files]
    return {**result, **_counts_of(load)}


def _host_lines(loads: Sequence[HostLoad], files: Sequence[_Files]) -> Iterator[list[Any]]:
    for hosts in _group_hosts(loads):
        first = loads[hosts[0]]
        label = format_ranges(hosts)
        where = _rows_or_ranges(first)
        if len(hosts) > 1:
            label += " each"
            where += f" ... {_rows_or_ranges(loads[hosts[-1]])}"
        file_counts = _file_count_range([files[host] for host in hosts])
        yield [label, where, file_counts, *_counts_of(first).values()]


def _group_hosts(loads: Sequence[HostLoad]) -> list[list[int]]:
    hosts = range(len(loads))
    if len(hosts) <= _MAX_UNGROUPED_HOSTS:
        return [[host] for host in hosts]
    groups = itertools.groupby(hosts, lambda host: _counts_of(loads[host]))
    return [list(group) for _, group in groups]


def _rows_or_ranges(load: HostLoad) -> str:
    return f"{load.rows.start}:{load.rows.stop}" if load.rows else describe(load.share)


def _file_count_range(files: Sequence[_Files]) -> str:
    counts = sorted({len(paths) for paths in files if paths is not None})
    if not counts:
        return ""
    return str(counts[0]) if len(counts) == 1 else f"{counts[0]}-{counts[-1]}"


# A user's Loader, with a line for each source.


class _SourceLine(NamedTuple):
    """What a source has given before some step. The fields are the keys of `--json`.

    Attributes:
        rows: Its length.
        share: Its fraction of all rows drawn.
        tokens: The real tokens in the rows drawn, if its examples have tokens.
        fill: The fraction of a packed row that is real tokens.
        is_sampled: Whether `tokens` and `fill` are estimates.
    """

    source: str
    rows: int
    share: float
    drawn: int
    tokens: int | None
    epochs: float
    fill: float | None
    is_sampled: bool


class _TokenStats(NamedTuple):
    """The real tokens in an average row, and their fraction of a packed one."""

    per_row: float | None = None
    fill: float | None = None
    is_sampled: bool = False


def _plan_loader(options: argparse.Namespace) -> int:
    flags.refuse_epochs(options)
    host_count = flags.host_count(options)
    with user_code.running():
        loader = user_code.LoaderMaker(options.loader)()
        order: Order = loader.plan
        rows = rows_by_size(HostView((0, host_count)), order, 0)
        host_sizes = [len(rows[size]) for size in order.batch_sizes()]
        step = _default_step(order) if options.step is None else options.step
        step = order.checked_step(step, "--step", may_be_end=True)
        sources = list(_source_lines(loader, step))
        buckets = list(_bucket_lines(loader, step)) if order.has_buckets else None
    title = output.loader_headline(options.loader, order)
    if options.plot:
        end = arguments.integer("With --plot, --step", step, least=1)
        plot.draw_sources(order, [line.source for line in sources], end, title, options.plot)
    if options.json:
        result = {"step": step, "sources": _as_json(sources), "rows_of_a_host": host_sizes}
        output.print_json(result if buckets is None else {**result, "buckets": _as_json(buckets)})
        return 0
    print(title, end="\n\n")
    print(f"Before step {step:,}:", end="\n\n")
    if buckets is None:
        header = ["source", "rows", "share", "drawn", "tokens", "epochs", "fill"]
        print(output.table(header, map(_source_cells, sources)))
    else:
        header = ["bucket", "examples", "batch", "steps", "drawn", "filler", "padding"]
        print(output.table(header, map(_bucket_cells, buckets)))
    if any(line.is_sampled for line in buckets or sources):
        print(f"\n~ is from a sample of {_SAMPLED_ROWS} rows.")
    if host_count > 1:
        sizes = ", then ".join(map(str, host_sizes))
        if buckets is not None:
            sizes = arguments.join_with_or(sorted(set(host_sizes)))
        print(f"\nEach of {host_count} hosts reads {sizes} rows a step.")
    return 0


def _as_json(lines: Sequence[Any]) -> list[dict[str, Any]]:
    return [line._asdict() for line in lines]


def _default_step(order: Order) -> int:
    """Returns the end, or else one pass's worth of rows, and some way into the last stage."""
    if order.num_steps is not None:
        return order.num_steps
    within_last_stage = order.stage_steps[-1] * 5 // 4
    return max(order.steps_in_one_pass(), within_last_stage + 1)


def _source_lines(loader: Loader, step: int) -> Iterator[_SourceLine]:
    order: Order = loader.plan
    drawn = order.drawn(step)
    total = sum(drawn.values())
    for name, reader in user_code.readers_by_name(loader).items():
        stats = _token_stats(reader)
        yield _SourceLine(
            source=name if order.has_names else "all",
            rows=len(reader),
            share=drawn[name] / max(total, 1),
            drawn=drawn[name],
            tokens=None if stats.per_row is None else round(stats.per_row * drawn[name]),
            epochs=drawn[name] / max(len(reader), 1),
            fill=stats.fill,
            is_sampled=stats.is_sampled,
        )


def _token_stats(reader: Reader) -> _TokenStats:
    if not len(reader):
        return _TokenStats()
    rows = reader.provenance
    if isinstance(rows, RowProvenance):
        return _TokenStats(rows.tokens / len(reader), rows.efficiency)
    with contextlib.suppress(Error):  # It is for `verify` to report damage.
        return _sample_token_stats(reader)
    return _TokenStats()


def _sample_of(size: int) -> list[int]:
    count = min(size, _SAMPLED_ROWS)
    return list(permute(np.arange(count), size, np.ones(1, np.uint64)).tolist())


def _sample_token_stats(reader: Reader) -> _TokenStats:
    sample = _sample_of(len(reader))
    count = len(sample)
    tokens = 0
    capacity = 0
    # One at a time, since a file without an end token is one document.
    for index in sample:
        (example,) = scanning.examples_at(reader, np.array([index]))
        example_tokens, example_capacity = _tokens_and_capacity(example)
        tokens += example_tokens
        capacity += example_capacity
        if tokens == capacity == 0:  # The first example shows that the source has no tokens.
            return _TokenStats()
    fill = tokens / capacity if capacity else None
    return _TokenStats(tokens / count, fill, is_sampled=count < len(reader))


def _tokens_and_capacity(example: Any) -> tuple[int, int]:
    """Returns an example's real tokens, and how many it has room for if it is a packed row."""
    if not isinstance(example, Mapping):
        return 0, 0
    segment_ids = [
        np.asarray(feature)
        for name, feature in example.items()
        if str(name).endswith("segment_ids")
    ]
    if not segment_ids:
        return int(np.size(example.get("tokens", []))), 0
    tokens = sum(int(np.count_nonzero(ids)) for ids in segment_ids)
    return tokens, sum(ids.size for ids in segment_ids)


def _source_cells(line: _SourceLine) -> list[Any]:
    about = "~" if line.is_sampled else ""
    return [
        line.source,
        line.rows,
        output.Number(f"{line.share:.2%}"),
        line.drawn,
        output.Number("" if line.tokens is None else f"{about}{line.tokens:,}"),
        output.Number(f"{line.epochs:,.2f}"),
        output.Number("" if line.fill is None else f"{about}{line.fill:.2%}"),
    ]


# A user's Loader on buckets, with a line for each.


class _BucketLine(NamedTuple):
    """What a bucket has given before some step. The fields are the keys of `--json`.

    Attributes:
        batch_size: None if it never has a step.
        filler: The rows of its steps that hold no example.
        padding: The fraction of its examples' padded features that is padding.
        is_sampled: Whether `padding` is an estimate.
    """

    bucket: str
    examples: int
    batch_size: int | None = None
    steps: int = 0
    drawn: int = 0
    filler: int = 0
    padding: float | None = None
    is_sampled: bool = False


def _bucket_lines(loader: Loader, step: int) -> Iterator[_BucketLine]:
    order: Order = loader.plan
    steps = order.steps_before(step)
    drawn = order.drawn(step)
    shapes = {order.names[shape.bucket]: shape for shape in order.shapes()}
    for name, size in order.sizes.items():
        if name not in shapes:
            yield _BucketLine(name, size)
            continue
        bucket, batch_size = shapes[name]
        sample = _sample_of(size)
        yield _BucketLine(
            bucket=name,
            examples=size,
            batch_size=batch_size,
            steps=steps[bucket],
            drawn=drawn[name],
            filler=steps[bucket] * batch_size - drawn[name] * order.repeats,
            padding=engine_of(loader).template.padding_share(bucket, sample),
            is_sampled=len(sample) < size,
        )


def _bucket_cells(line: _BucketLine) -> list[Any]:
    about = "~" if line.is_sampled else ""
    return [
        line.bucket,
        line.examples,
        output.Number("") if line.batch_size is None else line.batch_size,
        line.steps,
        line.drawn,
        line.filler,
        output.Number("" if line.padding is None else f"{about}{line.padding:.1%}"),
    ]
