"""Runs first in every Python process that a test starts, to halve TensorFlow's import."""

import gc
import sys

# TensorFlow imports Keras if it can, and with it SciPy and Matplotlib. dethost never does.
sys.modules["keras"] = None
gc.set_threshold(50_000)
