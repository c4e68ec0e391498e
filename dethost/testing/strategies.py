"""Hypothesis strategies that favour the edges of sharding, and a check of remainder policies."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

try:
    import hypothesis
    from hypothesis import strategies as st
except ImportError as error:
    raise ImportError(f"{__name__} needs Hypothesis. Install the extra [testing].") from error

from dethost.planning.block_shuffle import BlockShuffle
from dethost.planning.order import LAST_BATCH_MODES
from dethost.planning.plan import Plan
from dethost.planning.shares import Part, RemainderOptions
from dethost.testing.assertions import fail_on
from dethost.util.arguments import format_list
from dethost.verify.findings import Finding
from dethost.verify.plan_checks import check_coverage

__all__ = [
    "Topology",
    "assert_policy_laws",
    "batch_dims",
    "plans",
    "policies",
    "shard_layouts",
    "split_sizes",
    "split_specs",
    "topologies",
]

# Functions of `(size, host_count)`: to each host's indices, and to a number of examples.
Policy: TypeAlias = Callable[[int, int], Iterable[Iterable[int]]]
Bound: TypeAlias = int | Callable[[int, int], int]


class Topology(NamedTuple):
    """A job's hosts and devices."""

    host_count: int
    devices_per_host: int


def split_sizes(
    *, around: int = 8, min_size: int = 0, max_size: int = 1000
) -> st.SearchStrategy[int]:
    """Numbers of examples: often none, fewer than `around`, or within one of a multiple of it."""
    near_multiple = st.builds(
        lambda times, offset: times * around + offset,
        st.integers(0, max_size // around),
        st.sampled_from([0, 1, -1]),
    )
    edges = st.one_of(st.integers(0, around), near_multiple)
    edges = edges.map(lambda size: min(max(size, min_size), max_size))
    return st.one_of(st.integers(min_size, max_size), edges, edges)


@st.composite
def shard_layouts(draw: st.DrawFn, size: int | None = None, *, max_shards: int = 20) -> list[int]:
    """Shard lengths that sum to `size`, uneven and empty ones included."""
    total = draw(split_sizes()) if size is None else size
    cuts = sorted(draw(st.lists(st.integers(0, total), max_size=max_shards - 1)))
    return [stop - start for start, stop in zip([0, *cuts], [*cuts, total], strict=True)]


@st.composite
def split_specs(
    draw: st.DrawFn, splits: Mapping[str, int | Sequence[int]], *, max_parts: int = 3
) -> str:
    """Specs that TFDS takes, with no split named twice, for splits of these sizes or layouts."""
    if draw(st.integers(0, 9)) == 9:
        return "all"
    names = st.lists(st.sampled_from(list(splits)), min_size=1, max_size=max_parts, unique=True)
    return "+".join(name + draw(_slices(splits[name])) for name in draw(names))


@st.composite
def _slices(draw: st.DrawFn, layout: int | Sequence[int]) -> str:
    # The length of the split in each unit that a slice may use.
    if isinstance(layout, Sequence):
        units = {"": sum(layout), "%": 100, "shard": len(layout)}
    else:
        units = {"": layout, "%": 100}
    unit = draw(st.sampled_from([None, *units]))
    if unit is None:
        return ""
    whole = units[unit]
    bounds = st.integers(0, whole) | st.sampled_from([0, whole])
    start, stop = sorted([draw(bounds), draw(bounds)])
    if not unit and 0 < stop < whole and draw(st.booleans()):
        stop -= whole
    if unit == "shard" and stop == 0:  # TFDS reads `0shard` at the end of a slice as the end.
        stop = whole
    return f"[{start}{unit}:{stop}{unit}]" if start else f"[:{stop}{unit}]"


def topologies(*, max_hosts: int = 16, max_devices: int = 8) -> st.SearchStrategy[Topology]:
    """Host and device counts, which shrink towards one of each."""
    return st.builds(Topology, st.integers(1, max_hosts), st.integers(1, max_devices))


def batch_dims(*, max_rank: int = 3, max_dim: int = 4) -> st.SearchStrategy[list[int]]:
    """Leading axes of a host's batch, none at all included."""
    return st.lists(st.integers(1, max_dim), max_size=max_rank)


def policies() -> st.SearchStrategy[RemainderOptions]:
    """dethost's remainder policies."""
    return st.sampled_from(RemainderOptions)


@st.composite
def plans(draw: st.DrawFn, *, max_size: int = 300, max_batch_size: int = 24) -> Plan:
    """Finite plans with every kind of shuffle and last batch, and some with a schedule."""
    batch_size = draw(st.integers(1, max_batch_size))
    lanes = st.sampled_from([n for n in range(1, batch_size + 1) if batch_size % n == 0])
    blocks = st.builds(BlockShuffle, st.integers(1, 9), st.integers(1, 4), lanes)
    shuffle = draw(st.booleans() | blocks)
    last_batch = draw(st.sampled_from(LAST_BATCH_MODES))
    schedule = {0: batch_size}
    if last_batch == "carry" and isinstance(shuffle, bool):
        changes = st.dictionaries(st.integers(1, 9), st.integers(1, max_batch_size), max_size=2)
        schedule |= draw(changes)
    return Plan(
        draw(split_sizes(around=batch_size, max_size=max_size)),
        global_batch_size=schedule,
        seed=draw(st.integers(0, 2**32 - 1)),
        shuffle=shuffle,
        num_epochs=draw(st.integers(1, 3)),
        last_batch=last_batch,
    )


def assert_policy_laws(
    policy: Policy,
    *,
    max_dropped: Bound = 0,
    max_spread: Bound = 1,
    max_examples: int = 300,
) -> None:
    """Searches for the smallest split on which a remainder policy breaks its laws.

    The laws: one share for each host, no example twice, none from outside the split, the same
    answer twice, and the two bounds. The search is seeded.

    >>> assert_policy_laws(lambda size, hosts: [range(host, size, hosts) for host in range(hosts)])

    Args:
        policy: A function of `(size, host_count)` that returns each host's indices.
        max_dropped: How many examples no host may read: a number, or a function of the same two.
        max_spread: By how much shares may differ in size, in the same form.
        max_examples: How many cases to try.
    """

    @hypothesis.settings(
        max_examples=max_examples,
        derandomize=True,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
    )
    @hypothesis.given(_cases())
    def keeps_its_laws(case: tuple[int, int]) -> None:
        size, host_count = case
        findings = _check_laws(policy, size, host_count, max_dropped, max_spread)
        prefix = f"With size={size} and host_count={host_count}: "
        fail_on([finding.with_prefix(prefix) for finding in findings])

    keeps_its_laws()


@st.composite
def _cases(draw: st.DrawFn) -> tuple[int, int]:
    host_count = draw(st.integers(1, 64))
    return draw(split_sizes(around=host_count)), host_count


def _check_laws(
    policy: Policy, size: int, host_count: int, max_dropped: Bound, max_spread: Bound
) -> list[Finding]:
    dropped = max_dropped(size, host_count) if callable(max_dropped) else max_dropped
    spread = max_spread(size, host_count) if callable(max_spread) else max_spread
    shares = [list(share) for share in policy(size, host_count)]
    again = [list(share) for share in policy(size, host_count)]
    if len(shares) != host_count:
        message = f"There are {len(shares)}."
        return [Finding("wrong number of shares", message, "Return one a host.")]
    parts = [[Part("split", index, index + 1) for index in share] for share in shares]
    findings, _ = check_coverage([Part("split", 0, size)], parts, dropped, "Assign them to hosts.")
    sizes = [len(share) for share in shares]
    if max(sizes) - min(sizes) > spread:
        message = f"The shares' sizes are {format_list(sizes)}, more than {spread} apart."
        findings.append(Finding("unequal shares", message, "Spread the remainder more evenly."))
    if shares != again:
        message = "A second call gives other shares, and so might another host."
        findings.append(Finding("not repeatable", message, "Use only the two arguments."))
    return findings
