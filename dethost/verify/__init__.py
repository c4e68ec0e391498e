"""Checks of plans and pipelines. They return findings, and raise only on bad input.

The checks enumerate what the code under test yields. They never reuse the planner's formulas,
since a wrong formula would then agree with itself.

| What is checked | Module | Used by |
|---|---|---|
| A `Job`, from its metadata | `plan_checks` | `dethost plan`, `dethost verify` |
| A `Job`'s files and batches | `shard_checks`, `playback` | `dethost verify --read` |
| A user's `Loader` | `reproducibility` | `dethost verify --loader`, `assert_reproducible` |
| Any library's pipeline | `pipeline_checks` | `dethost verify --pipeline`, the other assertions |
| This run against an earlier one | `locks` | `dethost verify --lock` |
"""
