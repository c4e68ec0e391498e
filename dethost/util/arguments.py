"""Checks and limits that the public entry points share.

A check takes the argument's name and value. It returns the value in a plain form, or raises an
error that names the argument.
"""

import contextlib
import math
import numbers
import operator
import os
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from dethost.errors import ArgumentError, ArgumentTypeError, OutOfRangeError

MAX_SIZE = 2**62
MAX_BATCH_SIZE = 2**24
MAX_HOSTS = 2**24
MAX_PADDED_SIZE = 2**30
MAX_BUFFER_SIZE = 2**30


def integer(name: str, value: Any, *, least: int = 0, most: int | None = None) -> int:
    """Returns `value` as an `int`, if it is an integer of any library and within bounds."""
    try:
        if isinstance(value, bool | np.bool_):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise ArgumentTypeError(
            f"{name} must be an integer, not the {type(value).__name__} {value!r:.80}."
        ) from None
    if number < least:
        raise ArgumentError(f"{name}={number} is too small. It must be at least {least}.")
    if most is not None and number > most:
        raise ArgumentError(f"{name}={number} is too large. It must be at most {most}.")
    return number


def optional_integer(
    name: str, value: Any, *, least: int = 0, most: int | None = None
) -> int | None:
    """Like `integer`, but lets None through."""
    return None if value is None else integer(name, value, least=least, most=most)


def fraction(name: str, value: Any) -> Fraction:
    """Takes a float for the decimal that it prints as, so that 0.7 : 0.3 is 7 : 3."""
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise ArgumentTypeError(
            f"{name} must be a number, not the {type(value).__name__} {value!r:.80}."
        )
    with contextlib.suppress(ValueError):
        exact = value if isinstance(value, Fraction) else Fraction(str(value))
        if exact >= 0:
            return exact
    raise ArgumentError(f"{name} is {value!r:.80}. It must be a finite number, 0 or above.")


def choice(name: str, value: Any, choices: Sequence[str]) -> str:
    """Returns the one of `choices` that `value` spells, in any case."""
    if isinstance(value, str) and value.strip().lower() in choices:
        return value.strip().lower()
    raise ArgumentError(f"{name}={value!r} is unknown. Use {join_with_or(map(repr, choices))}.")


def function(name: str, value: Any) -> None:
    """Refuses a value that is neither callable nor None."""
    if value is not None and not callable(value):
        raise ArgumentTypeError(f"{name} must be a function or None, not {value!r:.80}.")


def batch_dims(value: Any) -> tuple[int, ...]:
    """Returns the leading dimensions of a batch. None means that there are none."""
    if value is None:
        return ()
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise ArgumentTypeError(
            f"batch_dims must be a sequence of integers, such as [8, 32], not {value!r}."
        )
    dims = tuple(integer(f"batch_dims[{axis}]", dim, least=1) for axis, dim in enumerate(value))
    integer("the product of batch_dims", math.prod(dims), most=MAX_BATCH_SIZE)
    return dims


def host(host_id: Any, host_count: Any) -> tuple[int, int]:
    """Returns the id and the count as `int`s, if there is such a host."""
    count = integer("host_count", host_count, least=1, most=MAX_HOSTS)
    number = integer("host_id", host_id)
    if number >= count:
        raise ArgumentError(
            f"host_id={number} does not exist among host_count={count} hosts. "
            f"Hosts are numbered from 0 to {count - 1}."
        )
    return number, count


def seconds(name: str, value: Any) -> float:
    """Returns a positive duration, capped at what the standard library's waits accept."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise ArgumentError(f"{name} must be a positive number of seconds, not {value!r:.80}.")
    return min(float(value), 1e9)


def check_range(name: str, value: Any, limit: int) -> int:
    """Returns an index into a plan, such as a step, if it lies in `range(limit)`."""
    number = integer(name, value, least=-(2**63))
    if not 0 <= number < limit:
        allowed = f"It must be from 0 to {limit - 1}" if limit else "This plan has none"
        raise OutOfRangeError(f"{name}={number} does not exist. {allowed}.")
    return number


def from_environment(name: str, default: int) -> int:
    """Returns the positive integer in an environment variable, or `default` if it is empty."""
    text = os.environ.get(name, "").strip()
    try:
        number = int(text or default)
    except ValueError:
        raise ArgumentError(f"{name}={text!r} must be a whole number, such as {default}.") from None
    return integer(name, number, least=1)


def join_with_or(options: Iterable[object]) -> str:
    """Lists alternatives in prose.

    >>> join_with_or([1, 2, 4])
    '1, 2 or 4'
    """
    *others, last = map(str, options)
    return f"{', '.join(others)} or {last}" if others else last


def indivisible_message(size: int, count: int, among: str) -> str:
    """Returns the message for a batch size that `count` does not divide.

    >>> indivisible_message(100, 32, "devices")
    'global_batch_size=100 cannot be divided among 32 devices. Use 96 or 128.'
    """
    below = size - size % count
    fitting = join_with_or([below, below + count] if below else [count])
    return f"global_batch_size={size} cannot be divided among {count} {among}. Use {fitting}."


def divisors_near(size: int, count: int) -> list[int]:
    """Returns up to three divisors of `size` on either side of `count`.

    >>> divisors_near(12, 5)
    [2, 3, 4, 6, 12]
    """
    small = [n for n in range(1, math.isqrt(size) + 1) if size % n == 0]
    divisors = sorted({*small, *(size // n for n in small)})
    below = [n for n in divisors if n < count]
    above = [n for n in divisors if n > count]
    return below[-3:] + above[:3]


def format_list(items: Iterable[object], limit: int = 8) -> str:
    """Lists the first few items for a message.

    >>> format_list(range(10), limit=3)
    '0, 1, 2 and 7 more'
    """
    texts = [str(item) for item in items]
    first = ", ".join(texts[:limit])
    return f"{first} and {len(texts) - limit} more" if len(texts) > limit else first
