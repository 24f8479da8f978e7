"""The fixed bootstrap resamples of the test set, on which every run is rescored."""

import numpy as np
from numpy.typing import NDArray

RESAMPLE_COUNT = 1000


def draw_weights(groups: int, resamples: int = RESAMPLE_COUNT) -> NDArray[np.int32]:
    """Return the (resamples, groups) count of each image or sequence in each resample.

    The result depends only on the arguments, so scores that are cached per run stay paired.
    """
    # Unlike Generator's, this stream is frozen across NumPy versions.
    rng = np.random.RandomState(0)
    weights = np.empty((resamples, groups), np.int32)
    for row in weights:
        row[:] = np.bincount(rng.randint(groups, size=groups, dtype=np.int64), minlength=groups)
    return weights
