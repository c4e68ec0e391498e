"""`Buckets`: sources of which each batch has one, and sorting examples into them by length."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from absl import logging

from dethost.batching.slices import Slicer
from dethost.batching.user_functions import numpy_fn
from dethost.errors import ArgumentError, ArgumentTypeError, ExampleError
from dethost.planning.buckets import BucketPlan, bucket_name
from dethost.planning.mixture import Stages, refuse_unknown_names
from dethost.planning.order import Order, OrderSettings
from dethost.planning.packing import PackRules
from dethost.sources.mixture import Member, SourceGroup
from dethost.sources.pack_scan import ScanningSlicer
from dethost.sources.reader import Reader, slicer_for
from dethost.sources.source import Source, reader_of
from dethost.util import arguments, trees
from dethost.util.trees import Path, Tree
from dethost.util.vectors import Ints

_OVERFLOWS = ("error", "truncate", "drop")
# Few enough for the processor's cache.
_MEASURED_AT_ONCE = 2**15


class Buckets(SourceGroup):
    """Sources that a `Loader` draws whole batches from, each with its own shapes and batch size.

    The step alone decides the bucket, so all hosts have the same shapes without talking. No batch
    holds an example twice: a bucket's last batch of an epoch gets filler, or under
    `last_batch="drop"` is left out.

    >>> import dethost
    >>> sizes = {"small": (6, 8, 8), "large": (2, 32, 32)}
    >>> images = {name: dethost.ArraySource({"image": np.zeros(sizes[name])}) for name in sizes}
    >>> buckets = Buckets(images, batch_sizes={"small": 3, "large": 2})
    >>> sorted(batch["image"].shape for batch in dethost.Loader(buckets, seed=0, num_epochs=1))
    [(2, 32, 32), (3, 8, 8), (3, 8, 8)]

    Args:
        sources: Sources by name. After `preprocess_fn` they need the same features. A key that is
            no string, as from `group_by`, is named by its `str`.
        weights: Shares of the steps, or a schedule of them, as for a `Mixture`. The run then has
            no end. By default, an epoch has each example once, and `num_epochs` applies.
        batch_sizes: The rows of a step by name, where they are not `global_batch_size`.
        shapes: By name, what overrides `Padding.shapes` for a bucket.
        source_key: Adds a feature of this name, with the bucket's place in `sources` as int32,
            and -1 in filler. `preprocess_fn` sees it.
    """

    def __init__(
        self,
        sources: Mapping[Any, Source],
        weights: Mapping[Any, float] | Mapping[int, Mapping[Any, float]] | None = None,
        *,
        batch_sizes: Mapping[Any, int] | None = None,
        shapes: Mapping[Any, Any] | None = None,
        source_key: str | None = None,
    ) -> None:
        super().__init__(_named(sources), source_key=source_key)
        self._stages = None if weights is None else Stages(_named_weights(weights), self.sizes)
        filled = [name for name, size in self.sizes.items() if size]
        self._check_drawn(self._stages.names() if self._stages else filled)
        self._batch_sizes = {
            name: arguments.integer(
                f"batch_sizes[{name!r}]", size, least=1, most=arguments.MAX_BATCH_SIZE
            )
            for name, size in self._by_name("batch_sizes", batch_sizes).items()
        }
        # By name, the fields of a `Member` that give it its shapes.
        self._shaping = {
            name: {"shapes": given} for name, given in self._by_name("shapes", shapes).items()
        }

    def _by_name(self, argument: str, given: Any) -> dict[str, Any]:
        if not isinstance(given, Mapping | None):
            raise ArgumentTypeError(
                f"{argument} must be a dict by the buckets' names, such as "
                f"{{{next(iter(self.sizes))!r}: ...}}, not {given!r:.80}."
            )
        named: dict[str, Any] = _named(given or {})
        refuse_unknown_names(argument, named, self.sizes)
        return named

    @classmethod
    def by_length(
        cls,
        source: Source,
        lengths: Sequence[int] | Sequence[Mapping[str, int]],
        *,
        batch_sizes: Sequence[int] | None = None,
        overflow: str = "error",
    ) -> "Buckets":
        """Puts each example in the first bucket that holds it, and pads it to that length.

        Token files and prepared folders know their lengths, and any other source is scanned once.
        A bucket is named by its length, as in `"128"` or `"audio=800,text=64"`.

        >>> import dethost
        >>> documents = dethost.SequenceSource([{"tokens": [n] * n} for n in (1, 3, 2)])
        >>> buckets = Buckets.by_length(documents, [2, 4], batch_sizes=[2, 1])
        >>> loader = dethost.Loader(buckets, shuffle=False, num_epochs=1)
        >>> [batch["tokens"].tolist() for batch in loader]
        [[[1, 0], [2, 2]], [[3, 3, 3, 0]]]

        Args:
            source: The examples. A feature's length is that of its first axis.
            lengths: Ascending integers, if all arrays of an example are equally long. Otherwise
                dicts, each with a length for the same features.
            batch_sizes: The rows of a step for each length. By default, `global_batch_size`.
            overflow: What becomes of an example that no bucket holds: `"error"`, `"drop"`, or
                `"truncate"`, which keeps as much of its start as the last one holds.
        """
        if not isinstance(source, Source):
            raise ArgumentTypeError(f"by_length needs a source, not {source!r:.80}.")
        overflow = arguments.choice("overflow", overflow, _OVERFLOWS)
        limits = _checked_lengths(lengths)
        names = list(map(_name_of_length, limits))
        sizes = None if batch_sizes is None else _one_for_each(batch_sizes, names)
        reader = reader_of(source)
        slicer, numbers = _measure(reader, limits)
        is_overlong = numbers == len(limits)
        if is_overlong.any():
            _report_overflow(reader, slicer, np.flatnonzero(is_overlong), limits[-1], overflow)
        is_cut = overflow == "truncate" and is_overlong.any()
        if is_cut:
            numbers[is_overlong] -= 1
        sources = {
            name: source.select(np.flatnonzero(numbers == n)) for n, name in enumerate(names)
        }
        by_path = [_lengths_by_path(slicer, limit) for limit in limits]
        if is_cut:
            sources[names[-1]] = sources[names[-1]].map(numpy_fn(_Truncate(by_path[-1])))
        buckets = cls(sources, batch_sizes=sizes)
        buckets._shaping = {name: {"lengths": x} for name, x in zip(names, by_path, strict=True)}
        return buckets

    def member(self, name: str) -> Member:
        return dataclasses.replace(super().member(name), **self._shaping.get(name, {}))

    def make_order(self, settings: OrderSettings) -> Order:
        is_labelled = self.source_key is not None
        return BucketPlan(
            self.sizes, self._batch_sizes, self._stages, is_labelled=is_labelled, **settings
        )

    def __repr__(self) -> str:
        return f"Buckets({self.sizes!r:.300})"


def _named(by_key: Any) -> Any:
    """Returns a dict with names for its keys. Whatever is no dict is refused later."""
    if not isinstance(by_key, Mapping):
        return by_key
    named = {}
    for key, value in by_key.items():
        name = bucket_name(key)
        if name in named:
            raise ArgumentError(f"Two keys give the bucket's name {name!r}. Rename one.")
        named[name] = value
    return named


def _named_weights(weights: Any) -> Any:
    is_schedule = isinstance(weights, Mapping) and any(
        isinstance(stage, Mapping) for stage in weights.values()
    )
    return {step: _named(x) for step, x in weights.items()} if is_schedule else _named(weights)


# `by_length`. A bucket's length is held as the `PackRules` of a row of that length.


def _checked_lengths(lengths: Any) -> list[PackRules]:
    if not isinstance(lengths, Sequence | np.ndarray) or not len(lengths):
        raise ArgumentTypeError(
            f"lengths must be a list such as [128, 256, 512], or of dicts by feature, not "
            f"{lengths!r:.80}."
        )
    limits = [PackRules.of(length, "best_fit", "error", None) for length in lengths]
    for earlier, later in itertools.combinations(limits, 2):
        if earlier.names != later.names:
            raise ArgumentError(
                f"lengths has {earlier.length} and {later.length}. Give only integers, or dicts "
                "that all name the same features."
            )
        if np.less_equal(later.capacities, earlier.capacities).all():
            raise ArgumentError(
                f"lengths has {later.length} after {earlier.length}, which takes all its examples "
                "first. Sort the lengths, and give each once."
            )
    return limits


def _name_of_length(limit: PackRules) -> str:
    if isinstance(limit.length, int):
        return str(limit.length)
    return ",".join(f"{feature}={length}" for feature, length in limit.length.items())


def _one_for_each(batch_sizes: Any, names: list[str]) -> dict[str, int]:
    if not isinstance(batch_sizes, Sequence | np.ndarray) or len(batch_sizes) != len(names):
        raise ArgumentError(
            f"batch_sizes must be a list with a size for each of the {len(names)} lengths, not "
            f"{batch_sizes!r:.80}."
        )
    return dict(zip(names, batch_sizes, strict=True))


def _measure(reader: Reader, limits: list[PackRules]) -> tuple[Slicer, np.ndarray]:
    """Returns each example's bucket by number, or the number of buckets if none holds it."""
    numbers = np.empty(len(reader), np.min_scalar_type(len(limits)))
    try:
        slicer = slicer_for(reader, limits[0]) or ScanningSlicer(reader, limits[0])
        with reader.kept_open():
            for start in range(0, len(reader), _MEASURED_AT_ONCE):
                indices = np.arange(start, min(start + _MEASURED_AT_ONCE, len(reader)))
                numbers[start : start + len(indices)] = _first_fit(slicer.lengths(indices), limits)
    except (ArgumentError, ExampleError) as error:
        problem = f"by_length measures as pack does, and takes a list of what pack takes. {error}"
        raise type(error)(problem) from error.__cause__
    return slicer, numbers


def _first_fit(lengths: Ints, limits: list[PackRules]) -> Ints:
    numbers = np.zeros(len(lengths), np.min_scalar_type(len(limits)))
    is_unplaced = np.ones(len(lengths), bool)
    for limit in limits:
        is_unplaced &= functools.reduce(np.logical_or, map(np.greater, lengths.T, limit.capacities))
        numbers += is_unplaced
    return numbers


def _report_overflow(
    reader: Reader, slicer: Slicer, overlong: Ints, last: PackRules, overflow: str
) -> None:
    found = f"{len(overlong)} of {len(reader)} examples exceed the last length, {last.length}"
    if overflow != "error":
        verb = "cuts them" if overflow == "truncate" else "leaves them out"
        logging.warning("%s, so overflow=%r %s.", found, overflow, verb)
        return
    lengths = slicer.lengths(overlong)
    worst = int((lengths - last.capacities).max(axis=1).argmax())
    longest = dataclasses.replace(last, capacities=tuple(lengths[worst].tolist()))
    raise ArgumentError(
        f"{found}. The longest has {longest.length}, at "
        f"{reader.provenance.describe(int(overlong[worst]))}. Add a greater length, or pass "
        "overflow='truncate' or 'drop'."
    )


def _lengths_by_path(slicer: Slicer, limit: PackRules) -> dict[Path, int]:
    columns = zip(slicer.features.specs, slicer.features.length_columns(limit), strict=True)
    return {path: limit.capacities[column] for path, column in columns if column is not None}


@dataclasses.dataclass(frozen=True)
class _Truncate:
    """Cuts some features of an example. A tuple comes as several arguments."""

    lengths: Mapping[Path, int]

    def __call__(self, *example: Tree) -> Tree:
        return self._cut(example if len(example) > 1 else example[0], ())

    def _cut(self, tree: Tree, path: Path) -> Tree:
        if path in self.lengths:
            return tree[: self.lengths[path]]
        branches = trees.children(tree)
        if branches is None:
            return tree
        return trees.rebuild(tree, [self._cut(child, (*path, key)) for key, child in branches])
