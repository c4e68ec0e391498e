"""Warnings that an order suits the data's layout badly."""

from collections.abc import Sequence

import numpy as np
from absl import logging

from dethost.formats import block_cache
from dethost.loader.views import View
from dethost.planning.block_shuffle import BlockShuffle
from dethost.planning.order import Order
from dethost.sources.reader import Reader

# How many times the examples that it uses a read may decode, without a warning.
_MOST_WASTE = 16


def warn_of_slow_order(readers: Sequence[Reader], plan: Order) -> None:
    shuffle, allows_blocks = plan.shuffle, plan.allows_blocks
    remote = [reader for reader in readers if reader.is_remote and reader.block_stats is None]
    if any(reader.is_scattered for reader in remote):
        logging.warning(
            "A packed row of remote data takes a request for each of its examples. After "
            "source.pack(...).prepare(directory), it takes one."
        )
    elif remote and shuffle is True and allows_blocks:
        logging.warning(
            "A full shuffle of remote data takes a request for each record. "
            "shuffle=BlockShuffle() is the faster choice."
        )
    block_stats = [reader.block_stats for reader in readers if reader.block_stats]
    total = sum(x.decoded_bytes for x in block_stats)
    block = max((x.examples_in_block for x in block_stats), default=0)
    run = (shuffle.block_size or 1) if isinstance(shuffle, BlockShuffle) else 1
    if shuffle and total > block_cache.most_bytes() and block > _MOST_WASTE * run:
        blocks = f"shuffle in longer runs, as with BlockShuffle(block_size={int(block)}), or "
        logging.warning(
            "This shuffle decodes a row group or compressed file of about %d examples for %s, "
            "since the data's %d MB do not fit the cache of %d MB. source.prepare(directory) "
            "stores the examples once so that any shuffle is fast. Or %sraise "
            "DETHOST_DECODED_CACHE_BYTES.",
            *(block, f"each run of {run}" if run > 1 else "nearly every example"),
            *(total / 1e6, block_cache.most_bytes() / 1e6, blocks * allows_blocks),
        )


def warn_of_shared_lanes(plan: Order, view: View) -> None:
    if not view.microbatches or not isinstance(plan.shuffle, BlockShuffle):
        return
    size, lanes = plan.schedule.sizes[0], plan.shuffle.lanes or 1
    rows = view.rows(size)
    if len(np.unique(rows // (size // lanes))) * (size // lanes) > len(rows):
        logging.warning(
            "With microbatches=%d, hosts share the %d lanes of the BlockShuffle, so each picks its "
            "examples out of the blocks, in more and shorter reads. For a new run, set lanes to a "
            "multiple of microbatches times the host count, such as %d.",
            *(view.microbatches, lanes, view.microbatches * -(-size // len(rows))),
        )
