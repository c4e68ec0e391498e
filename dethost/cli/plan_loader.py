"""`dethost plan --loader`."""

import argparse
import contextlib
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from dethost.cli import flags, output, user_code
from dethost.errors import Error
from dethost.loader.loader import Loader
from dethost.planning.mixture import MixturePlan
from dethost.planning.permutation import permute
from dethost.planning.plan import Plan, host_rows
from dethost.sources import scanning
from dethost.sources.mixture import SourceGroup
from dethost.sources.pack import PackedReader
from dethost.sources.reader import Reader
from dethost.sources.source import reader_of
from dethost.util import arguments

_ONLY = "all"
_SAMPLED_ROWS = 256
_POINTS = 200
_MOST_DRAWN = 10


class _Fill(NamedTuple):
    """The real tokens in an average row, and their share of a packed one."""

    tokens: float | None = None
    fill: float | None = None
    is_sampled: bool = False


def run(options: argparse.Namespace) -> int:
    user_code.refuse_flags_of_a_job(options)
    flags.refuse_epochs(options)
    host_count = flags.host_count(options)
    with user_code.running():
        loader = user_code.NamedLoader(options.loader)()
        plan = loader.plan
        rows = [len(host_rows(size, 0, host_count)) for size in plan.schedule.sizes]
        step = _default_step(plan) if options.step is None else options.step
        step = plan.checked_step(step, "--step", may_be_end=True)
        sources = _sources(loader, step)
    title = output.loader_headline(options.loader, loader)
    if options.plot:
        sizes = {source["source"]: source["rows"] for source in sources}
        with output.two_panels(title, options.plot) as panels:
            _draw(panels, plan, sizes, arguments.integer("With --plot, --step", step, least=1))
    if options.json:
        output.print_json({"step": step, "sources": sources, "rows_of_a_host": rows})
        return 0
    header = ["source", "rows", "share", "drawn", "tokens", "epochs", "fill"]
    print(title, f"Before step {step:,}:", output.table(header, map(_line, sources)), sep="\n\n")
    if any(source["is_sampled"] for source in sources):
        print(f"\n~ is from a sample of {_SAMPLED_ROWS} rows.")
    if host_count > 1:
        print(f"\nEach of {host_count} hosts reads {', then '.join(map(str, rows))} rows a step.")
    return 0


def _default_step(plan: Plan | MixturePlan) -> int:
    """The end, or else one pass's worth of rows, and some way into the last stage."""
    if plan.num_steps is not None:
        return plan.num_steps
    if isinstance(plan, Plan):
        return plan.schedule.place(plan.size - 1)[0] + 1
    one_pass = plan.schedule.place(sum(plan.sizes[name] for name in plan.names) - 1)[0] + 1
    return max(one_pass, plan.stages.steps[-1] * 5 // 4 + 1)


def _drawn(plan: Plan | MixturePlan, step: int) -> dict[str, int]:
    return {_ONLY: plan.examples_before(step)} if isinstance(plan, Plan) else plan.drawn(step)


def _sources(loader: Loader, step: int) -> list[dict[str, Any]]:
    named = (
        loader.source.sources if isinstance(loader.source, SourceGroup) else {_ONLY: loader.source}
    )
    drawn, sources = _drawn(loader.plan, step), []
    for name, source in named.items():
        tokens, fill, is_sampled = _fill_of(reader := reader_of(source))
        sources.append(
            {
                "source": name,
                "rows": len(reader),
                "share": drawn[name] / max(sum(drawn.values()), 1),
                "drawn": drawn[name],
                "tokens": None if tokens is None else round(tokens * drawn[name]),
                "epochs": drawn[name] / max(len(reader), 1),
                "fill": fill,
                "is_sampled": is_sampled,
            }
        )
    return sources


def _fill_of(reader: Reader) -> _Fill:
    if not len(reader):
        return _Fill()
    if isinstance(reader, PackedReader):
        tokens, room = reader.tokens_and_room
        return _Fill(tokens / len(reader), tokens / room)
    count = min(len(reader), _SAMPLED_ROWS)
    indices = permute(np.arange(count), len(reader), np.ones(1, np.uint64))
    with contextlib.suppress(Error):  # `verify` is for damage.
        if _tokens_and_room(scanning.examples_at(reader, indices[:1])[0]) != (0, 0):
            # One at a time, since a file without an end token is one document.
            examples = (scanning.examples_at(reader, index)[0] for index in indices[:, None])
            tokens, room = np.sum(list(map(_tokens_and_room, examples)), axis=0).tolist()
            return _Fill(tokens / count, tokens / room if room else None, count < len(reader))
    return _Fill()


def _tokens_and_room(example: Any) -> tuple[int, int]:
    if not isinstance(example, Mapping):
        return 0, 0
    ids = [np.asarray(x) for name, x in example.items() if str(name).endswith("segment_ids")]
    if ids:
        return sum(map(np.count_nonzero, ids)), sum(x.size for x in ids)
    return int(np.size(example.get("tokens", []))), 0


def _line(source: dict[str, Any]) -> list[Any]:
    about = "~" * source["is_sampled"]
    return [
        source["source"],
        source["rows"],
        output.Figure(f"{source['share']:.2%}"),
        source["drawn"],
        output.Figure("" if source["tokens"] is None else f"{about}{source['tokens']:,}"),
        output.Figure(f"{source['epochs']:,.2f}"),
        output.Figure("" if source["fill"] is None else f"{about}{source['fill']:.2%}"),
    ]


def _draw(panels: Any, plan: Plan | MixturePlan, sizes: dict[str, int], end: int) -> None:
    changes = plan.stages.steps if isinstance(plan, MixturePlan) else []
    # Spans of few rows would show the rounding, and not the shares.
    points = max(1, min(_POINTS, end, plan.schedule.position(end) // 1000))
    steps = sorted(
        {*(end * n // points for n in range(points + 1)), *(x for x in changes if x < end)}
    )
    drawn = np.array([list(_drawn(plan, step).values()) for step in steps], float)
    shares = np.diff(drawn, axis=0)
    shares /= np.maximum(shares.sum(axis=1, keepdims=True), 1)
    largest = sorted(np.argsort(-drawn[-1], kind="stable")[:_MOST_DRAWN].tolist())
    names, lengths, low = list(sizes), list(sizes.values()), np.zeros(len(shares))
    left, right = panels
    edges, bands = np.array(steps, float), []
    for number, colour in zip(largest, (f"C{n}" for n in itertools.count()), strict=False):
        high = low + 100 * shares[:, number]
        bands.append(left.stairs(high, edges, baseline=low, fill=True, color=colour))
        right.plot(edges, drawn[:, number] / max(lengths[number], 1), color=colour)
        low = high
    labels = [names[number] for number in largest]
    if len(names) > _MOST_DRAWN:
        bands.append(left.stairs(0 * low + 100, edges, baseline=low, fill=True, color="0.85"))
        labels.append(f"{len(names) - _MOST_DRAWN} others")
    left.set(xlabel="step", ylabel="% of the rows", title="Shares", xlim=(0, end), ylim=(0, 100))
    right.set(xlabel="step", ylabel="epochs", title="Epochs of each source", xlim=(0, end))
    legend = right.legend(bands, ["x"] * len(bands), loc="upper left", bbox_to_anchor=(1, 1))
    # Set afterwards, since matplotlib hides a label that begins with an underscore.
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)
