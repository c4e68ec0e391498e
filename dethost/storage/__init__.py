"""Bytes by range, from this machine or a URL, and the cache."""
