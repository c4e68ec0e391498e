"""Noticing a busy Python thread.

A call that releases the GIL gets it back from such a thread only after the switch interval,
which is 5 ms. With a system call for each record, that would leave 200 records a second.
"""

import sys
import time

_PROBES = 4
_SECONDS_BETWEEN_PROBES = 0.25
_SECONDS_REMEMBERED = 5


class Contention:
    """Notices when another thread takes the GIL for long each time that it is released."""

    def __init__(self) -> None:
        self._next_probe = self._high_until = 0.0

    def is_high(self) -> bool:
        started = time.perf_counter()
        if started >= self._next_probe:
            self._next_probe = started + _SECONDS_BETWEEN_PROBES
            if sum(map(_waits_for_gil, range(_PROBES))) >= _PROBES - 1:
                self._high_until = started + _SECONDS_REMEMBERED
        return started < self._high_until


def _waits_for_gil(_: int) -> bool:
    started = time.perf_counter()
    time.sleep(0)
    return time.perf_counter() - started >= sys.getswitchinterval()


contention = Contention()
