"""The path by which the reference names `PackedSource`."""

from dethost.sources.source import PackedSource

__all__ = ["PackedSource"]
