"""The path by which the reference names `MixturePlan`."""

from dethost.planning.mixture import MixturePlan

__all__ = ["MixturePlan"]
