"""Progress bars."""

from typing import Any

import tqdm


class _Bar(tqdm.tqdm):  # type: ignore[misc]
    # tqdm's monitor thread would outlive the bar.
    monitor_interval = 0


def progress(description: str, total: int | None, unit: str) -> Any:
    """Returns a bar on standard error that appears only once the work has taken a while."""
    return _Bar(desc=description, total=total, unit=unit, unit_scale=True, delay=2, leave=False)
