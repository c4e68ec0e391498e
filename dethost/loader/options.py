"""Settings that change how batches are made, and never which ones."""

import dataclasses
import os
from collections.abc import Callable

from dethost.util import arguments

_MAX_DEFAULT_THREADS = 16
_DEFAULT_BUFFER_BYTES = 2 << 30
_DEFAULT_PREFETCH_BYTES = 384 << 20


@dataclasses.dataclass(frozen=True)
class LoaderOptions:
    """How a `Loader` does its work. None of this changes the order.

    Attributes:
        num_threads: The threads that make batches, if there are no workers. By default, one more
            than there are cores, up to 16. Only reading a Hugging Face dataset of text and
            numbers takes one, which is faster.
        prefetch: The most batches to make ahead. With 0, each is made on demand. By default, one
            more than there are threads, where small batches count as one up to 16 MiB, or more in a
            mixture.
        allow_stateful: Accepts TensorFlow functions with state, whose results cannot be repeated.
        max_bad_records: How many damaged records each host turns into logged filler rows, before it
            stops with a `DataError`. They fail their checksum, cannot be decoded, or make a source,
            `map` or `preprocess_fn` raise that error. Above 0, batches have a mask, unless
            `Padding.mask_key` is None.
        check_agreement: Whether the hosts of a job compare their settings before iterating.
        agreement_timeout: The seconds to wait for the other hosts at that comparison.
        max_buffer_bytes: The most that an iterator holds of a `BlockShuffle`'s windows. By
            default, 2 GiB.
        num_workers: The processes that make an iterator's batches, so that Python code uses
            several cores. With 0, threads of this process make them.
        max_prefetch_bytes: The most memory for the batches that an iterator makes ahead, and for
            what is read to make them. One batch is made ahead even if it is larger. By default,
            384 MiB.
    """

    num_threads: int | None = None
    prefetch: int | None = None
    allow_stateful: bool = False
    max_bad_records: int = 0
    check_agreement: bool = True
    agreement_timeout: float = 300
    max_buffer_bytes: int | None = None
    num_workers: int = 0
    max_prefetch_bytes: int | None = None

    def __post_init__(self) -> None:
        self._normalize("num_threads", arguments.optional_integer, least=1, most=1024)
        self._normalize("prefetch", arguments.optional_integer, most=2**16)
        self._normalize("max_bad_records", arguments.integer)
        self._normalize("max_buffer_bytes", arguments.optional_integer, least=1)
        self._normalize("num_workers", arguments.integer, most=1024)
        self._normalize("max_prefetch_bytes", arguments.optional_integer, least=1)
        self._normalize("agreement_timeout", arguments.seconds)

    def _normalize(self, name: str, check: Callable[..., object], **bounds: int) -> None:
        """Replaces a field by the plain number that `check` makes of it."""
        object.__setattr__(self, name, check(name, getattr(self, name), **bounds))

    @property
    def threads(self) -> int:
        """`num_threads`, or its default."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return self.num_threads or min((cores or 1) + 1, _MAX_DEFAULT_THREADS)

    @property
    def buffer_bytes(self) -> int:
        """`max_buffer_bytes`, or its default."""
        return self.max_buffer_bytes or _DEFAULT_BUFFER_BYTES

    @property
    def prefetch_bytes(self) -> int:
        """`max_prefetch_bytes`, or its default."""
        return self.max_prefetch_bytes or _DEFAULT_PREFETCH_BYTES
