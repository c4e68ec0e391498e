"""The flags that the commands share: declaring them, reading them, and refusing bad mixes."""

import argparse
import os
import re
from collections.abc import Iterable

from dethost.errors import ArgumentError
from dethost.formats import tfds_splits
from dethost.formats.tfds import Catalog
from dethost.planning.block_shuffle import BlockShuffle
from dethost.planning.order import LAST_BATCH_MODES
from dethost.planning.shares import POLICIES, Part, as_policy
from dethost.storage.store import is_url
from dethost.util import arguments
from dethost.verify.job import Job

_MAX_HOSTS = 2**20
# The options that say what the job is, which with `--loader` the user's function does.
_JOB_OPTIONS = (
    "dataset data_dir split size batch_size seed remainder last_batch block_shuffle block_size "
    "window lanes index_dir pipeline read"
).split()


class _Default(int):
    """A number that the user did not give."""


def number(text: str) -> int:
    """Reads `1000`, `1_000` or `1,000`."""
    plain = text.replace(",", "") if re.fullmatch(r"\s*\d{1,3}(,\d{3})+\s*", text) else text
    try:
        return int(plain)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number") from None


def word(text: str) -> str:
    """Reads one of a flag's choices, in any case."""
    return text.strip().lower()


def add_dataset(parser: argparse.ArgumentParser, *, required: bool = False, also: str = "") -> None:
    """Adds the flags that `open_dataset` reads, `--split` and `--json`. `also` leads the help."""
    parser.add_argument(
        "dataset",
        metavar="DATASET",
        nargs=None if required else "?",
        help=f"{also}a prepared TFDS directory or URL, or a TFDS name",
    )
    parser.add_argument("--data-dir", help="where TFDS names are looked up")
    parser.add_argument("--split", help="a TFDS split spec, such as 'train[:80%%]+test'")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_job(parser: argparse.ArgumentParser, hosts_help: str = "the number of hosts") -> None:
    """Adds the flags that `job_of` reads, `--hosts` and `--loader`."""
    add_dataset(parser)
    add = parser.add_argument
    add("--loader", metavar="MODULE:FUNCTION", help="the Loader that your function returns")
    add("--size", type=number, metavar="N", help="a number of examples, in place of DATASET")
    add("--hosts", default="1", help=f"{hosts_help} (default: 1)")
    add("--batch-size", type=number, help="the global batch size (default: the smallest that fits)")
    add("--seed", type=number, help="shuffle with this seed")
    add("--epochs", type=number, default=_Default(1), help="(default: 1)")
    add(
        "--remainder",
        type=word,
        choices=POLICIES,
        help="host shares under this policy, rather than the Loader",
    )
    add("--last-batch", type=word, choices=LAST_BATCH_MODES, help="for the Loader (default: carry)")
    add("--block-shuffle", action="store_true", help="for the Loader: shuffle=BlockShuffle()")
    for name in ("--block-size", "--window", "--lanes"):
        add(name, type=number, metavar="N", help="a setting of --block-shuffle")
    add("--index-dir", help="a folder with indexes")


def given_flags(options: argparse.Namespace, names: Iterable[str]) -> list[str]:
    """Returns, as the user types them, those of these options that the user has given."""
    given = []
    for name in names:
        value = getattr(options, name, None)
        if value is not None and value is not False:
            given.append("DATASET" if name == "dataset" else f"--{name.replace('_', '-')}")
    return given


def given_epochs(options: argparse.Namespace) -> int | None:
    """Returns `--epochs`, or None if the user has left it out."""
    if isinstance(options.epochs, _Default):
        return None
    return arguments.integer("--epochs", options.epochs, least=1)


def refuse_epochs(options: argparse.Namespace) -> None:
    if given_epochs(options):
        raise ArgumentError("With --loader, the function sets num_epochs. Leave --epochs out.")


def refuse_misplaced(options: argparse.Namespace, *, loader_only: Iterable[str]) -> None:
    """Refuses the flags of a job beside `--loader`, and those of `loader_only` without it."""
    if options.loader is None:
        misplaced = given_flags(options, loader_only)
        problem = "needs --loader MODULE:FUNCTION."
    else:
        misplaced = given_flags(options, _JOB_OPTIONS)
        problem = "does not go with --loader, whose function says what the job is. Leave one out."
    if misplaced:
        raise ArgumentError(f"{misplaced[0]} {problem}")


def open_dataset(options: argparse.Namespace) -> Catalog:
    """Opens DATASET, which is a folder, a URL or a TFDS name."""
    name: str = options.dataset
    is_path = is_url(name) or name.startswith(("/", ".", "~"))
    if is_path or (options.data_dir is None and os.path.exists(name)):
        return Catalog.of(name)
    root = options.data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    return Catalog.named(name, root)


def default_split(catalog: Catalog) -> str:
    names = list(catalog.info.splits)
    return "train" if "train" in names or not names else str(names[0])


def job_of(options: argparse.Namespace, batch_size: int) -> Job:
    """Returns the job that the flags describe, with this global batch size."""
    block_settings = (options.block_size, options.window, options.lanes)
    in_blocks = options.block_shuffle or any(value is not None for value in block_settings)
    if options.remainder and (options.last_batch or in_blocks):
        raise ArgumentError(
            "--remainder means host shares, while --last-batch and --block-shuffle are the "
            "Loader's. Leave one out."
        )
    if in_blocks and options.seed is None:
        raise ArgumentError("--block-shuffle needs a --seed.")
    catalog, parts = _catalog_and_parts(options)
    return Job(
        catalog,
        parts,
        arguments.integer("--batch-size", batch_size, least=1, most=arguments.MAX_BATCH_SIZE),
        seed=arguments.optional_integer("--seed", options.seed, most=2**32 - 1),
        epochs=arguments.integer("--epochs", options.epochs, least=1),
        policy=as_policy(options.remainder) if options.remainder else None,
        last_batch=options.last_batch or "carry",
        block_shuffle=BlockShuffle(*block_settings) if in_blocks else None,
        index_dir=options.index_dir,
    )


def job_and_host_count(options: argparse.Namespace) -> tuple[Job, int]:
    """For the commands that take one host count. By default, each host has one row a step."""
    count = host_count(options)
    batch_size = count if options.batch_size is None else options.batch_size
    return job_of(options, batch_size), count


def _catalog_and_parts(options: argparse.Namespace) -> tuple[Catalog | None, tuple[Part, ...]]:
    if (options.dataset is None) == (options.size is None):
        raise ArgumentError("Give either a DATASET or --size N, or else --loader MODULE:FUNCTION.")
    if options.dataset is not None:
        catalog = open_dataset(options)
        split = default_split(catalog) if options.split is None else options.split
        return catalog, tfds_splits.resolve(split, catalog.info.splits)
    size = arguments.integer("--size", options.size, most=arguments.MAX_SIZE)
    if options.split is None:
        return None, (Part("train", 0, size),)
    parts = tfds_splits.resolve(options.split, tfds_splits.AnySplit(size))
    if len({part.split for part in parts}) > 1:
        raise ArgumentError(f"--size stands for one split, but {options.split!r} names several.")
    return None, parts


def host_counts(text: str) -> dict[int, bool]:
    """Reads `--hosts`, and says of each count whether it may be skipped, as only a range named it.

    >>> host_counts("1,3-5,4")
    {1: False, 3: True, 4: False, 5: True}
    """
    items = re.sub(r"\s*-\s*", "-", text).replace(",", " ").split()
    may_skip: dict[int, bool] = {}
    for item in items or [text]:
        bounds = item.split("-")
        are_numbers = all(re.fullmatch(r"[1-9](_?[0-9]){0,17}", bound) for bound in bounds)
        if len(bounds) > 2 or not are_numbers:
            raise ArgumentError(
                f"--hosts {text!r} must be host counts from 1 up, such as 4 or 1,2,8-64."
            )
        first = arguments.integer("--hosts", int(bounds[0]), most=_MAX_HOSTS)
        last = arguments.integer("--hosts", int(bounds[-1]), most=_MAX_HOSTS)
        if first > last:
            raise ArgumentError(
                f"The range {item} of --hosts runs backwards. Write {last}-{first}."
            )
        is_range = len(bounds) == 2
        for count in range(first, last + 1):
            may_skip[count] = is_range and may_skip.get(count, True)
    return dict(sorted(may_skip.items()))


def host_count(options: argparse.Namespace) -> int:
    """Reads `--hosts` for the commands that take only one count."""
    count, *others = host_counts(options.hosts)
    if others:
        raise ArgumentError(
            f"--hosts {options.hosts} names several counts, which only verify takes."
        )
    return count
