"""All that involves JAX: topology, global arrays and agreement between hosts."""
