"""The pictures of `dethost plan --plot`. Only drawing one imports matplotlib."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dethost.cli import output
from dethost.errors import ArgumentError
from dethost.factory.batcher import Keys
from dethost.factory.reading import interleaved
from dethost.formats.shards import ShardRange
from dethost.planning.order import FILLER, Order
from dethost.util.lazy import tf
from dethost.verify.job import HostLoad, Job
from dethost.verify.playback import host_key

_COLOURS = {"real": "#4477aa", "filler": "#eecc66", "dropped": "#cc3311"}
_LEGEND_BELOW = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.15), "frameon": False}
_LAST_STEPS = 12
# Bounds on the scatter plot of the order.
_SCATTERED_HOSTS = 4
_SCATTERED_STEPS = 250
_SCATTERED_POINTS = 20_000
_MAX_SHARE_EXAMPLES = 500_000
# The default of `create_dataset`.
_SHUFFLE_BUFFER_SIZE = 10_000
# Bounds on the picture of a Loader's sources.
_MAX_SPANS = 200
_MIN_SPAN_ROWS = 1000
_MAX_SOURCES = 10


def draw_job(job: Job, loads: Sequence[HostLoad], path: str) -> None:
    """Draws what fills each host's steps, and in what order the examples come."""
    with _two_panels(output.job_headline(job), path) as (left, right):
        _draw_steps(left, job, loads)
        _draw_order(right, job, loads)


def draw_sources(order: Order, labels: Sequence[str], end: int, title: str, path: str) -> None:
    """Draws the sources' shares and epochs up to the step `end`. `labels` follow `order.sizes`."""
    with _two_panels(title, path) as (left, right):
        _draw_sources(left, right, order, labels, end)


@contextlib.contextmanager
def _two_panels(title: str, path: str) -> Iterator[Any]:
    """Yields two axes side by side, and saves the figure afterwards."""
    try:
        import matplotlib.figure
    except ImportError:
        raise ArgumentError(
            "--plot needs matplotlib. Install dethost with its extra [plot]."
        ) from None
    figure = matplotlib.figure.Figure(figsize=(11, 4.4), layout="constrained")
    figure.suptitle(title, fontsize=10, parse_math=False)
    yield figure.subplots(1, 2)
    try:
        figure.savefig(path, dpi=110)
    except (OSError, ValueError) as error:
        raise ArgumentError(f"--plot {path} cannot be written: {error}") from error


# What fills each host's steps.


class _Bar(NamedTuple):
    """A rectangle. `start` and `length` are in steps, and `middle` and `height` in hosts."""

    kind: str
    middle: float
    start: float
    length: float
    height: float = 1

    def corners(self, gap: float) -> list[tuple[float, float]]:
        top = self.middle - self.height / 2 + gap
        bottom = self.middle + self.height / 2 - gap
        stop = self.start + self.length
        return [(self.start, top), (stop, top), (stop, bottom), (self.start, bottom)]


def _draw_steps(axes: Any, job: Job, loads: Sequence[HostLoad]) -> None:
    """Draws the end of the run, where hosts differ."""
    host_batch_size = job.batch_size // len(loads)
    # The Loader treats all epochs alike unless it carries, so one of them is shown: the last.
    passes = job.epochs if job.policy is None and job.last_batch != "carry" else 1
    assigned = sum(load.examples + load.dropped for load in loads)
    unread = (job.size * job.epochs - assigned) // passes
    end = max(load.batches for load in loads)
    first = max(end - end // passes, min(load.batches for load in loads) - _LAST_STEPS)
    shown = end - first

    bars = []
    for host, load in enumerate(loads):
        host_end = load.batches - first
        filler = load.filler / passes / host_batch_size
        bars.append(_Bar("real", host, 0, host_end - filler))
        bars.append(_Bar("filler", host, host_end - filler, filler))
        bars.append(_Bar("dropped", host, host_end, load.dropped / host_batch_size))
        if job.policy is None:
            in_dropped_batch = len(range(load.rows.start, min(load.rows.stop, unread)))
            bars.append(_Bar("dropped", host, shown, in_dropped_batch / host_batch_size))
    if job.policy and unread:
        height = max(1, len(loads) / 16)
        below_hosts = len(loads) - 0.5 + height / 2
        bars.append(_Bar("dropped", below_hosts, shown, min(unread / host_batch_size, 2), height))
        axes.text(0.2, below_hosts, f"no host reads {unread:,}", va="center")
    _draw_bars(axes, bars, len(loads))

    tick_count = 12 if end < 1000 else 4
    ticks = range(0, shown + 1, max(1, shown // tick_count))
    axes.set_xticks(ticks, [f"{first + tick:,}" for tick in ticks])
    axes.grid(axis="x", color="white")
    axes.set(xlabel="step", ylabel="host", title="The last steps" if first else "All steps")
    axes.legend(ncols=len(_COLOURS), **_LEGEND_BELOW)


def _draw_bars(axes: Any, bars: Sequence[_Bar], host_count: int) -> None:
    from matplotlib.collections import PolyCollection
    from matplotlib.ticker import MaxNLocator

    gap = 0.1 if host_count <= 32 else 0
    for kind, colour in _COLOURS.items():
        shapes = [bar.corners(gap) for bar in bars if bar.kind == kind and bar.length > 0]
        axes.add_collection(PolyCollection(shapes, color=colour, linewidth=0, label=kind))
    axes.autoscale()
    axes.invert_yaxis()
    ticks = MaxNLocator(8, integer=True).tick_values(0, host_count)
    axes.set_yticks([tick for tick in ticks if 0 <= tick < host_count])


# The order of the first epoch, as a point for each of some examples.


def _draw_order(axes: Any, job: Job, loads: Sequence[HostLoad]) -> None:
    hosts = np.unique(np.linspace(0, len(loads) - 1, _SCATTERED_HOSTS).astype(int)).tolist()
    points_of = _share_points if job.policy else _loader_points
    for host in hosts:
        steps, indices = points_of(job, loads, host)
        size = np.clip(4000 / max(len(indices) * len(hosts), 1), 1.5, 25)
        axes.scatter(steps, indices, s=size, linewidths=0, label=f"host {host}", rasterized=True)
    axes.set(xlabel="step", ylabel="index", title="The order of the first epoch")
    legend = axes.legend(ncols=_SCATTERED_HOSTS, **_LEGEND_BELOW)
    for handle in legend.legend_handles:
        handle.set_sizes([30])


def _stride_for(point_count: int) -> int:
    """Returns how many of a host's points to step over for each that is drawn."""
    return max(1, point_count * _SCATTERED_HOSTS // _SCATTERED_POINTS)


def _loader_points(job: Job, loads: Sequence[HostLoad], host: int) -> tuple[np.ndarray, np.ndarray]:
    epoch_steps = min(loads[host].batches, -(-job.size // job.batch_size))
    if not epoch_steps:
        return np.zeros(0), np.zeros(0)
    steps = sorted({n * epoch_steps // _SCATTERED_STEPS for n in range(_SCATTERED_STEPS)})
    rows = np.array(loads[host].rows)
    rows = rows[:: _stride_for(len(rows) * len(steps))]
    plan = job.plan
    indices = np.concatenate([plan.cells(step, 1, rows).indices for step in steps])
    is_real = indices != FILLER
    return np.repeat(steps, len(rows))[is_real], indices[is_real]


def _share_points(job: Job, loads: Sequence[HostLoad], host: int) -> tuple[np.ndarray, np.ndarray]:
    """Sends indices through the stages that `create_dataset` sends records through."""
    output.start_tensorflow()
    shards, index_ranges = _shards_of_share(job, loads[host])
    if not shards:
        return np.zeros(0), np.zeros(0)
    keys = None if job.seed is None else Keys(host_key(job.seed, host), shuffle=True)
    bounds = tf.constant(index_ranges, tf.int64)
    dataset = interleaved(
        shards,
        lambda number: tf.data.Dataset.range(bounds[number, 0], bounds[number, 1]),
        keys.file_seed if keys else None,
        bool(job.catalog and job.catalog.info.disable_shuffling),
    )
    if keys:
        dataset = dataset.shuffle(_SHUFFLE_BUFFER_SIZE, seed=keys.buffer_seed)
    indices = next(dataset.batch(_MAX_SHARE_EXAMPLES).as_numpy_iterator())
    steps = np.arange(len(indices)) // (job.batch_size // len(loads))
    stride = _stride_for(len(indices))
    return steps[::stride], indices[::stride]


def _shards_of_share(job: Job, load: HostLoad) -> tuple[list[ShardRange], list[tuple[int, int]]]:
    """Returns the ranges of shards that a host reads, and the job's indices of each."""
    shards = []
    index_ranges = []
    for part in load.share:
        if not part.size:
            continue
        start = job.index_of(part)
        as_one_shard = [ShardRange("", 0, 0, part.size)]
        for shard in job.catalog.shard_ranges([part]) if job.catalog else as_one_shard:
            shards.append(shard)
            index_ranges.append((start, start + shard.take))
            start += shard.take
    return shards, index_ranges


# A Loader's sources.


def _draw_sources(left: Any, right: Any, order: Order, names: Sequence[str], end: int) -> None:
    steps = _span_edges(order, end)
    edges = np.array(steps, float)
    # Both have a column for each source. `drawn` has a row for each edge, and `shares` each span.
    drawn = np.array([list(order.drawn(step).values()) for step in steps], float)
    shares = np.diff(drawn, axis=0)
    shares /= np.maximum(shares.sum(axis=1, keepdims=True), 1)
    sizes = list(order.sizes.values())
    most_drawn = sorted(np.argsort(-drawn[-1], kind="stable")[:_MAX_SOURCES].tolist())

    bands = []
    labels = []
    low = np.zeros(len(shares))
    for number, source in enumerate(most_drawn):
        colour = f"C{number}"
        high = low + 100 * shares[:, source]
        bands.append(left.stairs(high, edges, baseline=low, fill=True, color=colour))
        labels.append(names[source])
        right.plot(edges, drawn[:, source] / max(sizes[source], 1), color=colour)
        low = high
    if len(names) > _MAX_SOURCES:
        top = np.full_like(low, 100)
        bands.append(left.stairs(top, edges, baseline=low, fill=True, color="0.85"))
        labels.append(f"{len(names) - _MAX_SOURCES} others")

    left.set(xlabel="step", ylabel="% of the rows", title="Shares", xlim=(0, end), ylim=(0, 100))
    right.set(xlabel="step", ylabel="epochs", title="Epochs of each source", xlim=(0, end))
    legend = right.legend(bands, ["x"] * len(bands), loc="upper left", bbox_to_anchor=(1, 1))
    # Set afterwards, since matplotlib hides a label that begins with an underscore.
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)


def _span_edges(order: Order, end: int) -> list[int]:
    """Returns evenly spread steps from 0 to `end`, and those at which a stage begins."""
    # Spans of few rows would show the rounding, and not the shares.
    spans = max(1, min(_MAX_SPANS, end, order.schedule.position(end) // _MIN_SPAN_ROWS))
    even = {end * span // spans for span in range(spans + 1)}
    return sorted(even | {step for step in order.stage_steps if step < end})
