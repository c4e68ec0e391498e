"""What any layer may use: arguments, trees, threads, lazy imports and progress."""
