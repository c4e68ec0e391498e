"""`get_read_instruction_for_host`, which divides a TFDS split among hosts."""

import re
import types
from collections.abc import Mapping
from typing import Any

from absl import logging

from dethost.devices.hosts import resolve_host
from dethost.errors import ArgumentError, ArgumentTypeError
from dethost.formats import tfds_splits
from dethost.planning.shares import Cut, RemainderOptions, as_policy
from dethost.util import arguments


def get_read_instruction_for_host(
    split: Any,
    num_examples: int | None = None,
    *,
    dataset_info: Any = None,
    host_id: int | None = None,
    host_count: int | None = None,
    drop_remainder: bool | None = None,
    remainder_options: RemainderOptions | str = RemainderOptions.DROP,
) -> Any:
    """Returns the TFDS read instruction for one host's share of a split.

    The instruction also remembers the size of every other share, so `create_dataset` can work
    out the batch count that all hosts need without any communication.

    >>> for host_id in range(3):
    ...     get_read_instruction_for_host(
    ...         "test", 8, host_id=host_id, host_count=3, remainder_options="pad")
    ReadInstruction('test[0:3]')
    ReadInstruction('test[3:6]')
    ReadInstruction('test[6:8]')

    Args:
        split: Any spec that TFDS takes, as a string or an instruction.
        num_examples: The size of the split, where `split` is a bare name and there is no
            `dataset_info`.
        dataset_info: `builder.info`, or anything else with `.splits`.
        host_id: This host. By default, `jax.process_index()`.
        host_count: The number of hosts. By default, `jax.process_count()`.
        drop_remainder: The older way to choose a policy: True is drop, False is balance.
        remainder_options: What becomes of the examples left over.
    """
    from dethost.factory.instruction import host_share  # It imports TFDS.

    policy = _choose_policy(drop_remainder, remainder_options)
    split_infos = _split_infos(split, num_examples, dataset_info)
    parts = tfds_splits.resolve(split, split_infos)
    host_id, host_count = resolve_host(host_id, host_count)
    tfds_splits.warn_of_overlap(split, parts)
    dropped = sum(part.size % host_count for part in parts)
    if policy is RemainderOptions.DROP and dropped:
        logging.info("Dropping %d examples of %r on %d hosts.", dropped, split, host_count)
    return host_share(Cut(parts, host_count, policy), host_id)


def _choose_policy(drop_remainder: bool | None, remainder_options: Any) -> RemainderOptions:
    policy = as_policy(remainder_options)
    if drop_remainder is None:
        return policy
    if policy is not RemainderOptions.PAD:
        return RemainderOptions.DROP if drop_remainder else RemainderOptions.BALANCE_ON_PROCESSES
    if drop_remainder:
        raise ArgumentError(
            "drop_remainder=True contradicts remainder_options='pad'. Leave drop_remainder out."
        )
    return policy


def _split_infos(split: Any, num_examples: int | None, dataset_info: Any) -> Mapping[str, Any]:
    """Returns, by the names of splits, objects that have their `num_examples`."""
    size = arguments.optional_integer("num_examples", num_examples, most=arguments.MAX_SIZE)
    if dataset_info is not None:
        splits: Mapping[str, Any] | None = getattr(dataset_info, "splits", None)
        if splits is None:
            raise ArgumentTypeError(
                f"dataset_info is a {type(dataset_info).__name__}, which has no `.splits`. "
                "Pass `builder.info`."
            )
        return splits
    name = split.strip() if isinstance(split, str) else ""
    is_bare_name = name != "all" and re.fullmatch(r"[\w-]+", name)
    if size is None or not is_bare_name:
        raise ArgumentError(
            f"Planning the split {split!r} needs the sizes of the dataset's splits. Pass "
            "`dataset_info=builder.info`. (`num_examples` serves only for one split's bare name.)"
        )
    return {name: types.SimpleNamespace(num_examples=size)}
