"""The picture of a plan: what fills each host's steps, and in what order examples come."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dethost.cli import output
from dethost.factory.batcher import Keys
from dethost.factory.reading import interleaved
from dethost.formats.tfds_splits import ShardRange
from dethost.planning.order import FILLER
from dethost.util.lazy import tf
from dethost.verify.job import HostLoad, Job

_COLOURS = {"real": "#4477aa", "filler": "#eecc66", "dropped": "#cc3311"}
_LAST_STEPS = 12
_HOSTS_IN_ORDER = 4
_POINTS = 20_000
_MOST_PLAYED = 500_000


def draw(job: Job, loads: Sequence[HostLoad], path: str) -> None:
    with output.two_panels(output.headline(job), path) as (steps, order):
        _draw_steps(steps, job, loads)
        _draw_order(order, job, loads)


def _draw_steps(axes: Any, job: Job, loads: Sequence[HostLoad]) -> None:
    """Draws the end of the run, where hosts differ. A bar's length is its share of a batch."""
    from matplotlib.collections import PolyCollection
    from matplotlib.ticker import MaxNLocator

    width = job.batch_size // len(loads)
    # The Loader treats all epochs alike, unless it carries: then the last one is shown.
    passes = job.epochs if job.policy is None and job.last_batch != "carry" else 1
    unread = (job.size * job.epochs - sum(load.examples + load.dropped for load in loads)) // passes
    end = max(load.batches for load in loads)
    first = max(end - end // passes, min(load.batches for load in loads) - _LAST_STEPS)
    bars: dict[str, list[Any]] = {kind: [] for kind in _COLOURS}
    gap = 0.1 if len(loads) <= 32 else 0

    def bar(kind: str, row: float, start: float, length: float, height: float = 1) -> None:
        top, bottom = row - height / 2 + gap, row + height / 2 - gap
        if length > 0:
            bars[kind].append(
                [(start, top), (start + length, top), (start + length, bottom), (start, bottom)]
            )

    for host, load in enumerate(loads):
        filler = load.filler / passes / width
        bar("real", host, 0, load.batches - first - filler)
        bar("filler", host, load.batches - first - filler, filler)
        bar("dropped", host, load.batches - first, load.dropped / width)
        if job.policy is None:
            bar(
                "dropped",
                host,
                end - first,
                len(range(load.rows.start, min(load.rows.stop, unread))) / width,
            )
    height = max(1, len(loads) / 16)
    if job.policy and unread:
        bar("dropped", len(loads) - 0.5 + height / 2, end - first, min(unread / width, 2), height)
        axes.text(0.2, len(loads) - 0.5 + height / 2, f"no host reads {unread:,}", va="center")
    for kind, colour in _COLOURS.items():
        axes.add_collection(PolyCollection(bars[kind], color=colour, linewidth=0, label=kind))
    axes.autoscale()
    axes.invert_yaxis()
    axes.set_yticks(
        [t for t in MaxNLocator(8, integer=True).tick_values(0, len(loads)) if 0 <= t < len(loads)]
    )
    ticks = range(0, end - first + 1, max(1, (end - first) // (12 if end < 1000 else 4)))
    axes.set_xticks(ticks, [f"{first + tick:,}" for tick in ticks])
    axes.grid(axis="x", color="white")
    axes.set(xlabel="step", ylabel="host", title="The last steps" if first else "All steps")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=3, frameon=False)


def _draw_order(axes: Any, job: Job, loads: Sequence[HostLoad]) -> None:
    hosts = np.unique(np.linspace(0, len(loads) - 1, _HOSTS_IN_ORDER).astype(int)).tolist()
    for host in hosts:
        steps, indices = (_share_order if job.policy else _row_order)(job, loads, host)
        size = np.clip(4000 / max(len(indices) * len(hosts), 1), 1.5, 25)
        axes.scatter(steps, indices, s=size, linewidths=0, label=f"host {host}", rasterized=True)
    axes.set(xlabel="step", ylabel="index", title="The order of the first epoch")
    legend = axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=4, frameon=False)
    for handle in legend.legend_handles:
        handle.set_sizes([30])


def _row_order(job: Job, loads: Sequence[HostLoad], host: int) -> tuple[np.ndarray, np.ndarray]:
    plan, rows = job.plan, np.array(loads[host].rows)
    count = min(loads[host].batches, -(-job.size // job.batch_size))
    steps = sorted({n * count // 250 for n in range(250)}) if count else []
    rows = rows[:: max(1, len(rows) * len(steps) * _HOSTS_IN_ORDER // _POINTS)]
    indices = np.concatenate([rows[:0], *(plan.cells(step, 1, rows).indices for step in steps)])
    real = indices != FILLER
    return np.repeat(steps, len(rows))[real], indices[real]


def _share_order(job: Job, loads: Sequence[HostLoad], host: int) -> tuple[np.ndarray, np.ndarray]:
    """Sends indices through the stages that `create_dataset` sends records through."""
    output.start_tensorflow()
    from dethost.verify.playing import host_key

    ranges, starts = [], []
    for part in filter(lambda part: part.size, loads[host].share):
        own = job.catalog.shard_ranges([part]) if job.catalog else [ShardRange("", 0, 0, part.size)]
        ranges += own
        starts += np.cumsum([job.index_of(part), *(shard.take for shard in own[:-1])]).tolist()
    if not ranges:
        return np.zeros(0), np.zeros(0)
    keys = None if job.seed is None else Keys(host_key(job.seed, host), shuffle=True)
    bounds = tf.constant(
        [(n, n + shard.take) for n, shard in zip(starts, ranges, strict=True)], tf.int64
    )
    order = interleaved(
        ranges,
        lambda number: tf.data.Dataset.range(bounds[number, 0], bounds[number, 1]),
        keys.file_seed if keys else None,
        bool(job.catalog and job.catalog.info.disable_shuffling),
    )
    if keys:
        order = order.shuffle(10_000, seed=keys.buffer_seed)
    indices = next(order.batch(_MOST_PLAYED).as_numpy_iterator())
    stride = max(1, len(indices) * _HOSTS_IN_ORDER // _POINTS)
    return (np.arange(len(indices)) // (job.batch_size // len(loads)))[::stride], indices[::stride]
