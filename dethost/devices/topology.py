"""Which host this is."""

from typing import Any

from dethost.util import arguments
from dethost.util.lazy import jax


def resolve_host(host_id: Any, host_count: Any) -> tuple[int, int]:
    """Returns the host id and count, asking JAX for whichever is None."""
    return arguments.host(
        jax.process_index() if host_id is None else host_id,
        jax.process_count() if host_count is None else host_count,
    )
