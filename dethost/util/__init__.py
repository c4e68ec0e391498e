"""What any layer may use: argument checks, trees, arrays, threads, processes and pickling."""
