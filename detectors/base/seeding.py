"""Seeding of the global random generators of torch, NumPy and Python, which components may use."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np


def seed_global_generators(seed: int) -> None:
    """Seed the generators of Python and NumPy, and those of torch if it is imported."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):  # reading a dataset does not import torch
        # torch.manual_seed would record a traceback for each absent device type, at every step.
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_available():
            torch.cuda.manual_seed_all(seed)


def derive_seed(*keys: int) -> int:
    """Return a deterministic 32-bit seed for the integers `keys`."""
    return hash(keys) % 2**32


@contextmanager
def seed_temporarily(seed: int) -> Iterator[None]:
    """Seed the CPU generators for the block, and restore their states afterwards."""
    with ExitStack() as exit_stack:
        exit_stack.callback(random.setstate, random.getstate())
        exit_stack.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):
            exit_stack.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(seed)
        yield
