"""Examples by index. A source knows nothing of the order in which it is read."""
