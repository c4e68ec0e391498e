"""Checks over plans and pipelines. They return findings, and raise only on bad input."""
