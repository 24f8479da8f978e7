"""Alpha spending (Lan and DeMets), which allows an interim analysis after each added seed."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr

from orchestrator.statistics.noise import Floats

MAX_SEEDS = 100  # the last interim analysis that is allocated any alpha

_ALPHAS = np.array([1e-7, 1e-5, 3e-4, 3e-3, 0.0125, 0.025, 0.05, 0.1, 0.3, 0.8])
_GRID_STEP = 0.2  # in standard deviations of one seed
_GRID_HALF_WIDTH = 8  # standard deviations


@dataclass(frozen=True)
class SpendingFunction:
    """The cumulative fraction of alpha spent at each seed count, linearly interpolated.

    The remainder after the last point of `fractions` is spread over the analyses up to MAX_SEEDS.
    """

    fractions: tuple[tuple[int, float], ...]
    first_seed_count: int = 2  # at the first interim analysis

    def compute_nominal_levels(self, alpha: float, seed_counts: ArrayLike) -> Floats:
        """Return the two-sided p-value threshold at `seed_counts`, for an overall `alpha`."""
        position = float(np.interp(np.log(alpha), np.log(_ALPHAS), range(len(_ALPHAS))))
        lower_index = min(int(position), len(_ALPHAS) - 2)
        low, high = self._log_levels[
            lower_index : lower_index + 2, self._get_analysis_indices(seed_counts)
        ]
        return np.exp(low + (position - lower_index) * (high - low))

    def adjust_p_value(self, p_value: float, seed_count: int) -> float:
        """Return the smallest overall alpha at which `p_value` is significant at `seed_count`."""
        log_levels = self._log_levels[:, self._get_analysis_indices(seed_count)]
        if p_value <= np.exp(log_levels[0]):
            return float(p_value * _ALPHAS[0] / np.exp(log_levels[0]))
        return float(np.exp(np.interp(np.log(p_value), log_levels, np.log(_ALPHAS), right=0)))

    def _get_analysis_indices(self, seed_counts: ArrayLike) -> np.ndarray:
        return (
            np.minimum(np.maximum(seed_counts, self.first_seed_count), MAX_SEEDS)
            - self.first_seed_count
        )

    @cached_property
    def _log_levels(self) -> Floats:
        """The log nominal levels, with shape (len(_ALPHAS), number of interim analyses)."""
        seed_counts, (last_count, last_fraction) = (
            np.arange(self.first_seed_count, MAX_SEEDS + 1),
            self.fractions[-1],
        )
        tail_fractions = (1 - last_count / seed_counts).clip(0) / (1 - last_count / MAX_SEEDS)
        counts, fractions = np.array(self.fractions).T
        spent = np.interp(seed_counts, counts, fractions) + (1 - last_fraction) * tail_fractions
        return np.log([solve_nominal_levels(seed_counts, alpha * spent) for alpha in _ALPHAS])


def solve_nominal_levels(seed_counts: np.ndarray, spent_alphas: Floats) -> Floats:
    """Return the nominal level at each of `seed_counts`, given the cumulative `spent_alphas`.

    This is Armitage's recursion on the density of a sum over seeds that has crossed no boundary.
    """
    half_length = int(_GRID_HALF_WIDTH * seed_counts[-1] ** 0.5 / _GRID_STEP)
    sums = np.arange(-half_length, half_length + 1) * _GRID_STEP
    density, bounds = (sums == 0).astype(float), []
    for added_seeds, alpha_increment in zip(
        np.diff(seed_counts, prepend=0), np.diff(spent_alphas, prepend=0), strict=True
    ):
        kernel = np.exp(
            -(sums[abs(sums) < _GRID_HALF_WIDTH * added_seeds**0.5] ** 2) / (2 * added_seeds)
        )
        density = np.convolve(density, kernel / kernel.sum(), "same")
        log_tail = np.log(2 * density[:half_length:-1].cumsum() + 1e-300)
        bounds.append(
            np.interp(np.log(alpha_increment), log_tail, sums[:half_length:-1] - _GRID_STEP / 2)
        )
        density *= ((bounds[-1] - abs(sums)) / _GRID_STEP + 0.5).clip(0, 1)
    return 2 * ndtr(-np.array(bounds) / seed_counts**0.5)


@dataclass(frozen=True)
class SpendingPlan:
    """Spending for the difference and equivalence tests. See docs/methods/statistics.md."""

    difference: SpendingFunction
    equivalence: SpendingFunction
    pools_variance: bool = False


# Most studies with a fixed list of seeds have three or five, so those analyses get the most alpha.
FIXED_SEEDS_PLAN = SpendingPlan(
    SpendingFunction(((2, 0.02), (3, 0.17), (4, 0.2), (5, 0.595), (20, 0.82))),
    SpendingFunction(((2, 0.05), (3, 0.2), (5, 0.4), (10, 0.63), (20, 0.8))),
)
_SEQUENTIAL_PLAN = SpendingPlan(
    SpendingFunction(((2, 0.01), (3, 0.04), (5, 0.14), (20, 0.88))),
    SpendingFunction(((2, 0.01), (3, 0.03), (5, 0.2), (10, 0.72), (14, 0.88), (20, 0.96))),
    pools_variance=True,
)
_MIN_SEEDS_FOR_SEQUENTIAL_PLAN = 10


@cache
def make_sequential_plan(first_seed_count: int, max_seeds: int) -> SpendingPlan:
    """Return the plan of a study that adds seeds.

    A large `max_seeds` defers alpha to later analyses.
    """
    plan = _SEQUENTIAL_PLAN if max_seeds >= _MIN_SEEDS_FOR_SEQUENTIAL_PLAN else FIXED_SEEDS_PLAN
    return replace(
        plan,
        difference=replace(plan.difference, first_seed_count=first_seed_count),
        equivalence=replace(plan.equivalence, first_seed_count=first_seed_count),
    )
