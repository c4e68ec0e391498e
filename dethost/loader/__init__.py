"""The global stream: the same batches on any number of hosts."""
