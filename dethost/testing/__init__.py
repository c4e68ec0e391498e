"""Helpers for testing input pipelines, with pytest or absltest."""

from dethost.testing.datasets import write_dataset

__all__ = ["write_dataset"]
