"""Collect garbage less often in test subprocesses, where it took an eighth of import time."""

import gc

gc.set_threshold(100_000)
