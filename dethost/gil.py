"""Noticing a busy Python thread.

A call that releases the GIL gets it back from such a thread only after the switch interval,
which is 5 ms. With a system call for each record, that would leave 200 records a second.
"""

import sys
import time

_PROBES = 4
_SECONDS_BETWEEN_PROBES = 0.25
_SECONDS_REMEMBERED = 5
_LASTING_STREAK = 3


class Contention:
    """Notices when another thread takes the GIL for long each time that it is released."""

    def __init__(self) -> None:
        self._next_probe = self._high_until = self._lasting_until = 0.0
        self._streak = 0

    def is_high(self) -> bool:
        started = time.perf_counter()
        if started >= self._next_probe:
            self._next_probe = started + _SECONDS_BETWEEN_PROBES
            is_busy = sum(map(_waits_for_gil, range(_PROBES))) >= _PROBES - 1
            self._streak = self._streak + 1 if is_busy else 0
            if is_busy:
                self._high_until = started + _SECONDS_REMEMBERED
            if self._streak >= _LASTING_STREAK:
                self._lasting_until = self._high_until
        return started < self._high_until

    def is_lasting(self) -> bool:
        """Tells a busy thread from a short burst, such as the loading of a window."""
        return time.perf_counter() < self._lasting_until


def _waits_for_gil(_: int) -> bool:
    started = time.perf_counter()
    time.sleep(0)
    return time.perf_counter() - started >= sys.getswitchinterval()


contention = Contention()
