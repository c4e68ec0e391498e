"""Making steps on several threads at once, which a short run of an iterator hardly does."""

import itertools
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from dethost.loader.loader import Loader, engine_of
from dethost.loader.prefetch import thread_count
from dethost.verify.sightings import Difference, Sightings, difference, sightings_at

_MOST_THREADS = 3
_ROWS_OF_A_THREAD = 256
# Python's own 5 ms would seldom cut into a function that keeps the GIL.
_SECONDS_OF_A_TURN = 1e-5


def racer_count(loader: Loader) -> int:
    """A worker process makes one task at a time."""
    engine = engine_of(loader)
    return 1 if engine.options.num_workers else min(thread_count(engine), _MOST_THREADS)


def first_difference(loader: Loader, expected: Mapping[int, Sightings]) -> Difference | None:
    count, steps = racer_count(loader), list(expected)
    rounds = max(2, _ROWS_OF_A_THREAD // loader.plan.schedule.size(0))
    start = threading.Barrier(count)

    def race(first: int) -> Difference | None:
        start.wait()
        own = itertools.islice(itertools.cycle(steps), first, first + rounds)
        found = (difference(step, expected[step], sightings_at(loader, step)) for step in own)
        return next(filter(None, found), None)

    before = sys.getswitchinterval()
    sys.setswitchinterval(_SECONDS_OF_A_TURN)
    try:
        with ThreadPoolExecutor(count) as threads:
            found = list(filter(None, threads.map(race, range(count))))
    finally:
        sys.setswitchinterval(before)
    return min(found, key=lambda each: each.step, default=None)
