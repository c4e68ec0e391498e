"""Examples to batches, in NumPy alone: columns, padding, filler, and calling users' functions."""
