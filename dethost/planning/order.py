"""The `Order`: all that the Loader, `verify` and the commands know about which example goes where.

A new order is a subclass of `Order` in this folder, and a `SourceGroup` that builds it.
"""

import abc
import dataclasses
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypedDict

import numpy as np

from dethost.errors import ArgumentError, ArgumentTypeError
from dethost.planning import state
from dethost.planning.block_shuffle import BlockShuffle
from dethost.planning.schedule import Schedule
from dethost.planning.seeds import Seed, as_seed, copy_keys, example_keys, source_seed
from dethost.planning.state import State
from dethost.util import arguments
from dethost.util.arguments import check_range
from dethost.util.vectors import Ints, UInt64s, objects

# The index of a row that holds no example.
FILLER = -1
# The name of a source that the Loader was given alone.
ONLY = ""
LAST_BATCH_MODES = ("carry", "drop", "pad")
# An endless order has this many rows. Up to here, rounding a mixture's shares to 64 bits costs no
# source a quarter of a draw.
MAX_POSITIONS = 2**60
_MAX_NAMES_SHOWN = 5

# Names a window. A later window has a greater key.
WindowKey: TypeAlias = tuple[int, ...]


class OrderSettings(TypedDict, total=False):
    """The Loader's arguments that concern the order, as the user gave them."""

    global_batch_size: int | Mapping[int, int] | None
    seed: Seed
    shuffle: bool | BlockShuffle
    num_epochs: int | None
    last_batch: str
    repeats: int


class Shape(NamedTuple):
    """All that tells one shape of batch from another: its bucket's number, and its rows."""

    bucket: int
    batch_size: int


class Cells(NamedTuple):
    """Which examples stand in some rows of some steps, with the steps laid end to end.

    Attributes:
        indices: For each row, the example's index in its source, or `FILLER`.
        epochs: How many whole passes over that source came before.
        sources: The number of that source, which is its place in `Order.names`. Filler too needs
            a number that exists.
    """

    indices: Ints
    epochs: Ints
    sources: Ints


class Draws(NamedTuple):
    """What the engine needs to make some rows of some steps, laid end to end.

    Attributes:
        sources: For each row, the number of its source.
        indices: The example's index in that source, or `FILLER`.
        keys: The example's key in this epoch.
        copies: Which of its example's rows each one is, if examples have several.
    """

    sources: Ints
    indices: Ints
    keys: UInt64s
    copies: Ints | None = None

    def keys_of(self, rows: Ints) -> UInt64s:
        """Returns the keys from which `preprocess_fn` draws in these rows."""
        keys = self.keys[rows]
        return keys if self.copies is None else copy_keys(keys, self.copies[rows])


class EpochStart(NamedTuple):
    """About the step at which a source, by its name, begins an epoch."""

    step: int
    source: str
    epoch: int


class Windows(Protocol):
    """One host's examples, in groups that are worth reading whole before their rows are due."""

    @property
    def size(self) -> float:
        """About how many examples the largest window holds."""

    def mean_bytes(self, example_bytes: Sequence[float]) -> float:
        """Returns the average example's size in a window, given that of each source by number."""

    def group(self, step: int, count: int, places: Ints) -> Iterator[tuple[WindowKey, Ints]]:
        """Yields, by ascending key, each window with those of `places` that draw from it.

        The places ascend, and count the host's rows of `count` steps laid end to end. None of
        them is filler.
        """

    def contents(self, key: WindowKey) -> Cells:
        """Returns a window's examples, in any order. One may be there for several epochs."""

    def after(self, key: WindowKey) -> WindowKey | None:
        """Returns the next window, or None after the last."""

    def fitting_shuffle(self, max_size: float) -> BlockShuffle | None:
        """Suggests a shuffle whose windows hold at most so many examples, if there is one."""


class Described(Protocol):
    """What a state records of a source. Every reader has it."""

    @property
    def identity(self) -> dict[str, Any]:
        """JSON values that say which data this is. A state of other data is refused."""

    @property
    def traits(self) -> dict[str, Any]:
        """Its fingerprint: JSON values that change with the content, and draw a warning then."""


class Order(abc.ABC):
    """Says which example of which source stands in each row of each step.

    An order is pure arithmetic: it reads nothing, is the same on every host, can be pickled, and
    answers for any step in the same time. A subclass writes `cells`, which applies `shuffle`, and
    `counts_before` and `place_of`. It writes `parameters` too if it has arguments that shape the
    order. The other members have defaults for an endless order with one batch size and no filler.

    A subclass has one *slot* for each example of a step, and `schedule` counts those. This class
    turns each slot into `repeats` neighbouring rows.

    Attributes:
        kind: What messages and states call this order. By default, the name of the class.
        sizes: The number of examples of every source, by name.
        names: The sources that are ever drawn from. A source's number is its place here.
        schedule: The `global_batch_size` that was given.
        num_steps: The number of steps, or None if there is no end.
        has_names: Whether the user named the sources. If not, `names` is `[ONLY]`.
        has_buckets: Whether each step draws from one source, whose batches have their own shape.
            That source is then the step's *bucket*. Otherwise all steps have the bucket 0.
        allows_end: Whether `num_epochs` and `last_batch` apply. If not, they are refused. If so,
            the subclass must honour or refuse each of their values.
        allows_blocks: Whether `shuffle` may be a `BlockShuffle`.
        allows_schedule: Whether the batch size may change, in a run or on restoring a state.
        allows_filler: Whether some row may be `FILLER`, so that batches need a mask.
    """

    kind: str
    num_steps: int | None = None
    has_names = True
    has_buckets = False
    allows_end = False
    allows_blocks = False
    allows_schedule = False
    allows_filler = False

    def __init_subclass__(cls) -> None:
        if not hasattr(cls, "kind"):
            cls.kind = cls.__name__

    def __init__(
        self,
        sizes: Mapping[str, int],
        *,
        global_batch_size: int | Mapping[int, int] | None = None,
        seed: Seed = None,
        shuffle: bool | BlockShuffle = True,
        num_epochs: int | None = None,
        last_batch: str = "carry",
        repeats: int = 1,
    ) -> None:
        self.sizes = dict(sizes)
        self.names = list(sizes)
        if global_batch_size is None:
            raise ArgumentTypeError("Pass global_batch_size, the rows of a step over all hosts.")
        self.repeats = arguments.integer("repeats", repeats, least=1)
        self.schedule = Schedule(global_batch_size, self.repeats)
        self.seed = as_seed(seed)
        self.last_batch = arguments.choice("last_batch", last_batch, LAST_BATCH_MODES)
        self._refuse_unsupported(shuffle, num_epochs)
        self.shuffle = _as_shuffle(shuffle, self.schedule.rows(0), self.repeats)
        self.num_epochs = arguments.optional_integer(
            "num_epochs", num_epochs, least=1, most=arguments.MAX_SIZE
        )
        if self.shuffle and self.seed is None:
            raise ArgumentError(
                "Shuffling needs a seed, the same on every host. Pass seed=0, or shuffle=False."
            )

    def _refuse_unsupported(self, shuffle: Any, num_epochs: Any) -> None:
        if not self.allows_end and (num_epochs is not None or self.last_batch != "carry"):
            given = f"last_batch={self.last_batch!r}" if num_epochs is None else f"{num_epochs=}"
            raise ArgumentError(
                f"{given} does not apply to a {self.kind} with weights, which has no end: each "
                "source passes through epochs of its own. To train, stop after a number of steps. "
                "To see every example once, use Mixture(sources, epochs=1), or "
                "dethost.concatenate(sources)."
            )
        is_in_blocks = isinstance(shuffle, BlockShuffle)
        if not self.allows_blocks and is_in_blocks:
            raise ArgumentError(
                f"A {self.kind} cannot use BlockShuffle, whose lanes are fixed rows. Use "
                "shuffle=True."
            )
        if not self.allows_schedule and len(self.schedule.sizes) > 1:
            why = " under BlockShuffle, whose lanes are fixed rows" if is_in_blocks else ""
            raise ArgumentError(
                f"A {self.kind} cannot use the schedule global_batch_size={self.schedule.value}"
                f"{why}. Use one batch size."
            )

    # What a subclass writes. The arguments have been checked.

    @abc.abstractmethod
    def cells(self, step: int, count: int, slots: Ints) -> Cells:
        """Returns these slots of `count` steps from `step` on, which have one batch size.

        The slots never descend. What stands in one must not depend on which others are asked for.
        """

    @abc.abstractmethod
    def counts_before(self, step: int) -> Sequence[int]:
        """Returns how many examples each source has given before this step, by its number."""

    @abc.abstractmethod
    def place_of(self, source: int, index: int, epoch: int) -> tuple[int, int] | None:
        """Inverts `cells`: returns an example's step and slot, or None if it never comes."""

    def parameters(self) -> dict[str, Any]:
        """Returns, as JSON values, whatever shapes the order besides the sources and the settings.

        The hosts must agree on these, and a state that has others is refused.
        """
        return {}

    # The steps.

    def checked_step(self, step: Any, name: str = "step", *, may_be_end: bool = False) -> int:
        """Returns a user's `step` as an `int`, or refuses it. The end is `num_steps` itself."""
        if self.num_steps is None:
            return check_range(name, step, self.schedule.place(MAX_POSITIONS)[0])
        return check_range(name, step, self.num_steps + 1 if may_be_end else self.num_steps)

    def batch_size(self, step: int) -> int:
        """Returns the rows of a step over all hosts."""
        return self.step_sizes(step, 1)[0]

    def step_sizes(self, step: int, count: int) -> list[int]:
        """Returns the batch size of each of `count` steps, which end by `next_size_change`."""
        return [self.schedule.rows(step)] * count

    def mean_batch_size(self, step: int) -> float:
        """Returns the rows that steps near this one have on average."""
        return self.batch_size(step)

    def shapes(self, start_step: int = 0) -> list[Shape]:
        """Returns the shapes that batches may have from a step on."""
        first = self.schedule.number_at(start_step)
        return [Shape(0, size) for size in self.schedule.values[first:]]

    def batch_sizes(self, start_step: int = 0) -> list[int]:
        """Returns the batch sizes that may occur from a step on."""
        return [shape.batch_size for shape in self.shapes(start_step)]

    def next_size_change(self, step: int) -> int | None:
        """Returns the first later step at which the schedule has another size, if there is one."""
        return self.schedule.next_change(step)

    @property
    def stage_steps(self) -> list[int]:
        """Step 0, and each step at which the sources' shares change."""
        return [0]

    def positions(self, step: int, count: int, slots: Ints) -> Ints:
        """Numbers these slots of `count` steps, counting all slots of all steps from 0."""
        steps_ahead = np.arange(count, dtype=np.int64)[:, np.newaxis]
        within = steps_ahead * self.schedule.size(step) + slots
        return within.ravel() + self.schedule.position(step)

    # Making batches.

    def cells_by_size(self, step: int, count: int, slots: Mapping[int, Ints]) -> Cells:
        """Returns what `cells` does, given the slots that are wanted at each batch size."""
        return self.cells(step, count, slots[self.batch_size(step)])

    def draws(self, step: int, count: int, rows: Mapping[int, Ints]) -> Draws:
        """Returns some rows of `count` steps. `rows` has those that are wanted, by batch size."""
        slots = rows
        copies = None
        if self.repeats > 1:
            slots = {size: wanted // self.repeats for size, wanted in rows.items()}
            wanted = np.concatenate([rows[size] for size in self.step_sizes(step, count)])
            copies = wanted % self.repeats
        cells = self.cells_by_size(step, count, slots)
        # A reader would take a negative index from the end, and filler without a mask is data.
        lowest = FILLER if self.allows_filler else 0
        is_valid = (cells.indices >= lowest) & (
            cells.indices < self._sizes_by_number[cells.sources]
        )
        assert is_valid.all(), f"The {self.kind} draws an index that its source does not have."
        return Draws(cells.sources, cells.indices, self.keys(cells), copies)

    @functools.cached_property
    def _sizes_by_number(self) -> Ints:
        return np.array([self.sizes[name] for name in self.names], np.int64)

    def keys(self, cells: Cells) -> UInt64s:
        """Returns each example's key, from the seed, its source's name, its epoch and its index."""
        return example_keys(self.source_seeds[cells.sources], cells.epochs, cells.indices)

    def first_key(self, index: int, source: int = 0) -> UInt64s:
        """Returns the key that an example has when it first comes."""
        return self.keys(Cells(np.array([index]), np.array([0]), np.array([source])))

    @functools.cached_property
    def source_seeds(self) -> UInt64s:
        """A seed for each source, by its number. It depends only on `seed` and on the name."""
        return np.concatenate([source_seed(self.seed or 0, name) for name in self.names])

    def windows(self, slots: Ints, microbatches: int | None) -> Windows | None:
        """Returns the windows of a host whose rows have these slots, or None to read row by row."""
        return None

    def epoch_starts(self, step: int) -> Iterator[EpochStart]:
        """Yields those from a step on that are worth logging, in the order of their steps."""
        return iter(())

    def state_codec(self, sources: Sequence[Described]) -> "StateCodec":
        """Returns what writes and checks this order's states. `sources` are by number."""
        return StateCodec(self, sources)

    # What users and the commands ask.

    def describe_sources(self) -> str:
        """Returns a few words on the data, for a command's headline."""
        count = len(self.sizes)
        return f"a {self.kind.lower()} of {count} {'source' if count == 1 else 'sources'}"

    def describe_batch_size(self) -> str:
        """Returns the batch sizes in a few words, for a command's headline."""
        repeated = f" in groups of {self.repeats}" if self.repeats > 1 else ""
        return f"{self.schedule.value}{repeated}"

    def steps_in_one_pass(self) -> int:
        """Returns how many steps hold as many examples as the sources have."""
        last_step, _ = self.schedule.place(sum(self.sizes[name] for name in self.names) - 1)
        return last_step + 1

    def steps_before(self, step: int) -> Sequence[int]:
        """Returns how many of the steps before this one each bucket has."""
        return [step]

    def sources(self, step: int) -> np.ndarray:
        """Returns an array with the name of each row's source."""
        names: np.ndarray = objects(self.names)[self.cells_of_step(step).sources]
        return names

    def indices(self, step: int) -> Ints:
        """Returns each row's index within its source, with -1 for filler."""
        return self.cells_of_step(step).indices

    def cells_of_step(self, step: int) -> Cells:
        """Returns what stands in each row of a step."""
        step = self.checked_step(step)
        return self.cells(step, 1, np.arange(self.batch_size(step)) // self.repeats)

    def drawn(self, step: int) -> dict[str, int]:
        """Returns how many examples each source has given before this step."""
        step = self.checked_step(step, may_be_end=True)
        counts = dict(zip(self.names, self.counts_before(step), strict=True))
        return {name: int(counts.get(name, 0)) for name in self.sizes}

    def locate(
        self, index: int, epoch: int = 0, source: str | None = None
    ) -> tuple[int, int] | None:
        """Returns the step and row of an example in one of its source's epochs.

        It is None if that epoch drops the example, or if the source never gets that far. `source`
        is a name, and is needed only where there are several. Under `repeats`, it is the first row.
        """
        name = self._checked_name(source)
        index = check_range("index", index, self.sizes[name])
        epoch = check_range("epoch", epoch, self.num_epochs or arguments.MAX_SIZE)
        place = self.place_of(self.names.index(name), index, epoch) if name in self.names else None
        if place is None:
            return None
        step, slot = place
        return step, slot * self.repeats

    def _checked_name(self, source: Any) -> str:
        if source is None and len(self.sizes) == 1:
            (source,) = self.sizes
        if isinstance(source, str) and source in self.sizes:
            return source
        some = arguments.join_with_or(map(repr, list(self.sizes)[:_MAX_NAMES_SHOWN]))
        raise ArgumentError(f"source={source!r:.80} is none of the sources. Pass one, as {some}.")


def _as_shuffle(shuffle: Any, batch_size: int, repeats: int) -> bool | BlockShuffle:
    if isinstance(shuffle, BlockShuffle):
        return shuffle.resolved(batch_size, repeats)
    if shuffle is None or (isinstance(shuffle, int | np.integer | np.bool_) and shuffle in (0, 1)):
        return bool(shuffle)
    raise ArgumentTypeError(f"shuffle must be True, False or a BlockShuffle(), not {shuffle!r}.")


class StateCodec:
    """Writes the states of one order on its sources, and refuses those of any other.

    This class suits any order: it records all that the order depends on, and lets none of it
    change but the batch sizes still to come. A subclass may allow more, by overriding `check`.
    """

    def __init__(self, order: Order, sources: Sequence[Described]) -> None:
        self.order = order
        self.sources = dict(zip(order.names, sources, strict=True))

    def settings(self) -> State:
        """Returns all that the order depends on, as JSON values, for the hosts to agree on."""
        order = self.order
        identities = {name: source.identity for name, source in self.sources.items()}
        settings = {
            "order": order.kind,
            "parameters": order.parameters(),
            # A list, since the sources' places count.
            "sources": [
                {"name": name, "size": size, "identity": identities.get(name)}
                for name, size in order.sizes.items()
            ],
            **loader_settings(order),
        }
        # As a stored state has them, with lists for tuples and strings for keys.
        return dict(json.loads(json.dumps(settings)))

    def fingerprint(self) -> dict[str, Any]:
        """Returns the sources' fingerprints. A change in them draws only a warning."""
        return self.fingerprint_of(self.order.names)

    def fingerprint_of(self, names: Sequence[str]) -> dict[str, Any]:
        """Returns what `fingerprint` does, for these sources alone."""
        return {
            f"{key} of {name!r}": value
            for name in names
            for key, value in self.sources[name].traits.items()
        }

    def state_at(self, step: int) -> State:
        """Returns the state of an iterator whose next batch is that of `step`."""
        return {
            "version": state.VERSION,
            "step": step,
            **self.settings(),
            "traits": self.fingerprint(),
        }

    def restored_step(self, given: Any) -> int:
        """Returns a state's step, if the order goes on from there with nothing lost or repeated."""
        saved = state.parse(given)
        if state.kind_of(saved) != self.order.kind:
            raise ArgumentError(
                f"The state is of a {state.kind_of(saved):.80}, and this loader has a "
                f"{self.order.kind}, which is another order. {state.OTHER_ORDER_HINT}"
            )
        state.require(saved, ["step"])
        step = arguments.integer("The state's step", saved["step"])
        state.refuse_difference("repeats", saved.get("repeats", 1), self.order.repeats)
        self.check(saved, step)
        return self.order.checked_step(step, "The state's step", may_be_end=True)

    def check(self, saved: State, step: int) -> None:
        """Raises unless the steps before `step` were, in the state's run, what they are here."""
        current = self.settings()
        state.require(saved, current)
        for field, value in current.items():
            if field != "global_batch_size":
                state.refuse_difference(field, saved[field], value)
        self.check_schedule(saved, step)

    def check_schedule(self, saved: State, step: int) -> None:
        """Raises unless the batch sizes before `step` were the same in the state's run."""
        schedule = self.order.schedule
        saved_schedule = Schedule(saved["global_batch_size"])
        past = saved_schedule.changes(before=step)
        if past == schedule.changes(before=step):
            return
        if self.order.allows_schedule:
            future = {at: size for at, size in schedule.changes().items() if at > step}
            onward = Schedule({**past, step: schedule.rows(step), **future})
            hint = (
                "To go on with no example skipped or repeated, use "
                f"global_batch_size={onward.value}."
            )
        else:
            hint = (
                f"Use global_batch_size={saved_schedule.value}: under these settings it cannot "
                "change."
            )
        raise ArgumentError(
            f"The state was saved at step {step} with global_batch_size={saved_schedule.value}, "
            f"but this loader has global_batch_size={schedule.value}. {hint}"
        )


def loader_settings(order: Order) -> State:
    """Returns the `OrderSettings` of an order, as a state records them."""
    shuffle = order.shuffle
    return {
        "seed": order.seed,
        "shuffle": dataclasses.asdict(shuffle) if isinstance(shuffle, BlockShuffle) else shuffle,
        "last_batch": order.last_batch,
        "global_batch_size": order.schedule.as_json(),
        "num_epochs": order.num_epochs,
        **repeats_setting(order),
    }


def repeats_setting(order: Order) -> State:
    """States and locks name `repeats` only where it changes the order."""
    return {"repeats": order.repeats} if order.repeats > 1 else {}
