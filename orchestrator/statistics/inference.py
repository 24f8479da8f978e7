"""Intervals, p-values and verdicts for a family of contrasts."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtr, stdtrit

from orchestrator.statistics.alpha_spending import FIXED_SEEDS_PLAN, MAX_SEEDS, SpendingPlan
from orchestrator.statistics.contrasts import Contrast
from orchestrator.statistics.noise import Floats, Rows, Run, VarianceComponents, decompose_variance
from orchestrator.statistics.variance_moderation import estimate_variance_priors

ALPHA = 0.05
_MIN_STANDARD_ERROR = 1e-300  # prevents division by 0

Verdict = Literal[
    "clear",  # significant after correction for multiple comparisons and interim analyses
    "negligible",  # within the margin after correction for interim analyses
    "unstable",  # some seeds diverged, so the others are a biased sample
    "identical",  # the contrast compares runs with themselves, so it tests nothing
    "more_seeds",
    "too_many_seeds",  # needs more than MAX_SEEDS per row
    "test_set_too_small",
    "one_seed",  # the interval excludes seed noise, so there is no conclusion
]
INCONCLUSIVE_VERDICTS: tuple[Verdict, ...] = ("more_seeds", "too_many_seeds", "test_set_too_small")


@dataclass(frozen=True)
class ContrastResult:
    """The test result of one contrast. The field names are keys of `table --json`."""

    estimate: float
    low: float  # a 95% interval, not adjusted for other contrasts or interim analyses
    high: float
    p_value: float  # also not adjusted
    p_adjusted: float  # for interim analyses, and by Holm's method over the family
    seed_noise_covered: bool  # False if a row has one seed
    test_noise_covered: bool  # False if the test set is one image or one sequence
    verdict: Verdict
    more_seeds: int | None = None  # to add to the row with the fewest; only with that verdict
    # The last two fields are set only with an inconclusive verdict.
    dominant_noise: Literal["seeds", "test_set"] | None = None
    smallest_difference: float | None = None  # that would be significant without seed noise


def compare[Key](
    rows: Rows,
    contrasts: Mapping[Key, Contrast],
    groups: int | Mapping[str, int],
    *,
    margin: float | None = None,
    looks: SpendingPlan = FIXED_SEEDS_PLAN,
    unstable: Collection[str] = (),
    identical: Collection[Key] = (),
) -> dict[Key, ContrastResult]:
    """Test one family of `contrasts` between `rows`, and return a result for each key.

    `groups` is the number of images or sequences, overall or by test set. `margin` is the
    equivalence margin in the units of the scores, and `looks` is the alpha spending plan. Contrasts
    that involve a row in `unstable`, or whose key is in `identical`, get that verdict instead of a
    test.
    """
    stable_rows = {name: runs for name, runs in rows.items() if name not in unstable}
    priors = estimate_variance_priors(stable_rows) if looks.pools_variance else {}
    tests: dict[frozenset, _ContrastTest] = {}  # duplicate contrasts count once
    for key, contrast in contrasts.items():
        test_sets = {rows[name][0].test_set for name in contrast if rows[name]}
        group_count = groups if isinstance(groups, int) else min(groups[name] for name in test_sets)
        estimate, noise = decompose_variance(rows, contrast, group_count, priors)
        test = tests[frozenset(contrast.items())] = _ContrastTest(estimate, noise, margin, looks)
        if key in identical:
            test.untestable_verdict = "identical"
        elif not contrast.keys() <= stable_rows.keys():
            test.untestable_verdict = "unstable"
    # An untestable contrast gets p = 1, so it still counts towards the family size in Holm's
    # correction.
    adjusted = apply_holm_correction(
        [1 if test.untestable_verdict else test.sequential_p_value for test in tests.values()]
    )
    next_alpha = ALPHA / max(1, int((adjusted >= ALPHA).sum()))
    pairs = zip(tests.items(), adjusted.tolist(), strict=True)
    results = {
        terms: test.build_result(p_adjusted, next_alpha) for (terms, test), p_adjusted in pairs
    }
    return {key: results[frozenset(contrast.items())] for key, contrast in contrasts.items()}


class _ContrastTest:
    """The test of one contrast.

    Arrays index the current interim analysis (0) and each later one.
    """

    def __init__(
        self, estimate: float, noise: VarianceComponents, margin: float | None, plan: SpendingPlan
    ) -> None:
        self._estimate, self._noise, self._margin, self._plan = estimate, noise, margin, plan
        min_seeds = int(noise.seed_counts.min())
        self._seed_counts = np.maximum(
            noise.seed_counts, np.r_[min_seeds, min_seeds + 1 : MAX_SEEDS + 1][:, None]
        )
        # Unequal seed counts carry the same information as their harmonic mean.
        self._effective_seed_counts = (
            len(noise.seed_counts) / (1 / self._seed_counts).sum(axis=1) + 1e-9
        ).astype(int)
        self._standard_errors, self._dof = (
            noise.compute_standard_error(self._seed_counts),
            noise.compute_tail_dof(self._seed_counts),
        )
        self._p_values = self._compute_p_values(abs(estimate))
        self.sequential_p_value = plan.difference.adjust_p_value(
            self._p_values[0], self._effective_seed_counts[0]
        )
        self.untestable_verdict: Verdict | None = None  # set if the contrast cannot be tested
        if min_seeds == 1:
            self.untestable_verdict = "one_seed"
        elif noise.group_count == 1:
            self.untestable_verdict = "test_set_too_small"

    def _compute_p_values(self, distance: float) -> Floats:
        """Return the two-sided p-value of `distance` at each interim analysis."""
        return 2 * stdtr(
            self._dof, -distance / np.maximum(self._standard_errors, _MIN_STANDARD_ERROR)
        )

    def build_result(self, p_adjusted: float, alpha: float) -> ContrastResult:
        """Return the test result. `alpha` is the threshold of the next step of Holm's method."""
        # The interval is never narrower than Welch's, which a reader can compute from the table.
        methods = (
            (self._standard_errors[0], self._noise.compute_interval_dof(self._noise.seed_counts)),
            self._noise.compute_welch_parameters(),
        )
        standard_errors, dofs = np.array(methods).T
        half_width = float((standard_errors * stdtrit(dofs, 1 - ALPHA / 2)).max())
        is_within_margin = np.zeros(len(self._effective_seed_counts), bool)
        if self._margin:  # two one-sided tests, of which only that of the nearer bound can fail
            levels = self._plan.equivalence.compute_nominal_levels(
                2 * ALPHA, self._effective_seed_counts
            )
            is_within_margin = self._compute_p_values(self._margin - abs(self._estimate)) < levels
            is_within_margin[0] &= abs(self._estimate) + half_width < self._margin
        verdict = self.untestable_verdict
        if verdict is None and is_within_margin[0]:
            verdict = "negligible"
        elif verdict is None and p_adjusted < ALPHA:
            verdict = "clear"
        return ContrastResult(
            estimate=self._estimate,
            low=self._estimate - half_width,
            high=self._estimate + half_width,
            p_value=2
            * float(
                stdtr(dofs, -abs(self._estimate) / standard_errors.clip(_MIN_STANDARD_ERROR)).max()
            ),
            p_adjusted=p_adjusted,
            seed_noise_covered=bool(self._noise.seed_counts.min() > 1),
            test_noise_covered=self._noise.group_count > 1,
            **({"verdict": verdict} if verdict else self._analyze_power(alpha, is_within_margin)),
        )

    def _analyze_power(self, alpha: float, is_within_margin: np.ndarray) -> dict:
        """Return the fields of an inconclusive result, for the current estimate and variances."""
        noise, levels = (
            self._noise,
            self._plan.difference.compute_nominal_levels(alpha, self._effective_seed_counts),
        )
        smallest_difference = noise.irreducible_variance**0.5 * float(
            stdtrit(noise.irreducible_dof, 1 - levels.max() / 2)
        )
        seeds_dominate = noise.compute_seed_variance(self._seed_counts) > noise.irreducible_variance
        is_sufficient = ((self._p_values < levels) | is_within_margin)[1:]
        verdict: Verdict = "more_seeds" if is_sufficient.any() else "too_many_seeds"
        if not is_sufficient.any() and abs(self._estimate) < smallest_difference:
            # While seed noise dominates, the estimate may still move above the detectable minimum.
            is_sufficient = ~seeds_dominate[1:]
            if not seeds_dominate[0]:
                verdict = "test_set_too_small"
            elif is_sufficient.any():
                verdict = "more_seeds"
        return {
            "verdict": verdict,
            "more_seeds": int(is_sufficient.argmax()) + 1 if verdict == "more_seeds" else None,
            "dominant_noise": "seeds" if seeds_dominate[0] else "test_set",
            "smallest_difference": smallest_difference,
        }


def compute_score_interval(
    observed: float, resampled: Floats, group_count: int
) -> tuple[float, float] | None:
    """Return the 95% interval of one run's score over test sets, or None if undefined."""
    if group_count < 2 or np.isfinite(resampled).sum() < 2:
        return None
    (result,) = compare({"": [Run("", observed, resampled)]}, {0: {"": 1.0}}, group_count).values()
    return max(result.low, 0.0), min(result.high, 1.0)


def compute_max_collapse_rate(seed_count: int) -> float:
    """Return the 95% upper bound on the collapse rate, if none of `seed_count` collapsed."""
    return 1 - ALPHA ** (1 / seed_count)


def apply_holm_correction(p_values: ArrayLike) -> Floats:
    """Return the adjusted `p_values`, which control the family-wise error rate."""
    unadjusted = np.asarray(p_values, float)
    order = unadjusted.argsort()
    adjusted = np.empty_like(unadjusted)
    adjusted[order] = np.maximum.accumulate(unadjusted[order] * np.arange(len(unadjusted), 0, -1))
    return adjusted.clip(max=1)
