"""Decomposition of a contrast's variance into seed and test-set components.

`dof` means degrees of freedom.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from orchestrator.statistics.contrasts import Contrast

Floats = NDArray[np.float64]
_EPSILON = 1e-300


@dataclass(frozen=True, eq=False)
class Run:
    """One seed of one row, on one metric."""

    training: str  # the id of the trained weights; shared by rows that differ only in scoring
    observed: float
    resampled: Floats  # (B,) under `draw_weights`; NaN where the metric was undefined
    test_set: str = ""
    folds: Sequence[float] = ()  # each fold's score, where `observed` is their mean

    @cached_property
    def values(self) -> Floats:
        """The (1 + B,) observed score followed by the resampled scores."""
        return np.append(self.observed, self.resampled)

    @classmethod
    def from_folds(cls, folds: Sequence[Self], test_set: str = "") -> Self:
        """Return one seed's mean over its `folds`."""
        scores = tuple(fold.observed for fold in folds)
        # All folds use the same bootstrap weights, so each is rotated to make them independent.
        resampled = np.mean(
            [np.roll(fold.resampled, index) for index, fold in enumerate(folds)], axis=0
        )
        fold_scores = scores if len(scores) > 1 else ()
        return cls(folds[0].training, float(np.mean(scores)), resampled, test_set, fold_scores)


Rows = Mapping[str, Sequence[Run]]


class VariancePrior(NamedTuple):
    """The prior of one row's variance over seeds, estimated from the other rows."""

    variance: float
    dof: float


@dataclass(frozen=True, eq=False)
class VarianceComponents:
    """The variance components of a contrast.

    Arrays have one entry per independently trained term.
    """

    group_count: int
    test_set_variance: float  # of the contrast over test sets, without the run × image interaction
    seed_counts: NDArray[np.int64]
    seed_variances: Floats  # of the observed scores over seeds
    training_variances: Floats  # of one run's expected score
    interaction_variances: Floats  # the run × image variance of one run
    squared_weights: Floats
    prior_dofs: Floats
    fold_count: int = 0
    fold_variance: float = 0.0  # between folds, beyond what the other components explain

    @property
    def irreducible_variance(self) -> float:
        """The variance that no number of seeds removes."""
        return self.test_set_variance + self.fold_variance

    @property
    def irreducible_dof(self) -> float:
        """The degrees of freedom of `irreducible_variance`."""
        return float(self._combine_dof(np.zeros(()), np.zeros(()), self.test_set_variance))

    def compute_seed_variance(self, seed_counts: np.ndarray) -> Floats:
        """Return the variance that decreases with the (..., terms) `seed_counts`."""
        return ((self.training_variances + self.interaction_variances) / seed_counts).sum(axis=-1)

    def compute_standard_error(self, seed_counts: np.ndarray) -> Floats:
        """Return the standard error of the contrast with the (..., terms) `seed_counts`."""
        return (self.compute_seed_variance(seed_counts) + self.irreducible_variance) ** 0.5

    def compute_interval_dof(self, seed_counts: np.ndarray) -> Floats:
        """Return Satterthwaite's degrees of freedom, for a 95% interval.

        The run × image variance is estimated over images, so it counts with the test-set component.
        """
        image_variance = self.test_set_variance + (self.interaction_variances / seed_counts).sum(
            axis=-1
        )
        return self._combine_dof(
            *self._sum_over_terms(self.training_variances, seed_counts), image_variance
        )

    def compute_welch_parameters(self) -> tuple[float, float]:
        """Return the standard error and degrees of freedom of Welch's test on the scores."""
        variance, inverse_dof = self._sum_over_terms(self.seed_variances, self.seed_counts)
        return float(variance) ** 0.5, 1 / max(float(inverse_dof), 1e-9)

    def compute_tail_dof(self, seed_counts: np.ndarray) -> Floats:
        """Return the degrees of freedom for the far tails, where verdicts are decided.

        Two or three seeds often agree by chance. The test set's many degrees of freedom would then
        dominate, so the seed component is inflated by a factor that was chosen by simulation.
        """
        variance, inverse_dof = self._sum_over_terms(
            self.training_variances + self.interaction_variances, seed_counts
        )
        return self._combine_dof(
            variance * (1 + (6 * inverse_dof) ** 4), inverse_dof, self.test_set_variance
        )

    def _sum_over_terms(self, variances: Floats, seed_counts: np.ndarray) -> tuple[Floats, Floats]:
        dofs, mean_variances = (
            np.maximum(seed_counts - 1, 1) + self.prior_dofs,
            variances / seed_counts,
        )
        # A row with few seeds may have a low variance by chance, so also assume equal variances.
        equal_variance_inverse_dof = _compute_inverse_dof(
            self.squared_weights * (seed_counts > 1) / seed_counts, dofs
        )
        return mean_variances.sum(axis=-1), np.maximum(
            _compute_inverse_dof(mean_variances, dofs), equal_variance_inverse_dof
        )

    def _combine_dof(
        self, seed_variance: Floats, inverse_dof: Floats, test_set_variance: Floats | float
    ) -> Floats:
        total_variance = seed_variance + test_set_variance + self.fold_variance + _EPSILON
        inverse_dof = (seed_variance / total_variance) ** 2 * inverse_dof
        inverse_dof += (test_set_variance / total_variance) ** 2 / max(1, self.group_count - 1)
        inverse_dof += (self.fold_variance / total_variance) ** 2 / max(1, self.fold_count - 1)
        return 1 / np.maximum(inverse_dof, 1e-9)


def _compute_inverse_dof(variances: Floats, dofs: Floats) -> Floats:
    """Return the reciprocal of Satterthwaite's degrees of freedom for the sum of `variances`."""
    fractions = variances / (variances.sum(axis=-1, keepdims=True) + _EPSILON)
    return (fractions**2 / dofs).sum(axis=-1)


def decompose_variance(
    rows: Rows, contrast: Contrast, group_count: int, priors: Mapping[str, VariancePrior]
) -> tuple[float, VarianceComponents]:
    """Return the estimate of `contrast` and its variance components."""
    term_rows, terms = _build_independent_terms(rows, contrast)
    means = [term.sum(axis=0) / len(term) for term in terms]
    total = np.sum(means, axis=0)
    if not np.isfinite(total[0]):
        raise ValueError("an observed value is not finite; exclude that run from rows")
    finite_columns = 1 + np.flatnonzero(np.isfinite(total[1:]))
    if len(finite_columns) < 2:
        raise ValueError("the metric is defined in fewer than two resamples")
    # Resampling G groups understates a variance by the factor (G - 1) / G.
    bias_correction = group_count / max(1, group_count - 1)

    seed_counts = np.array([len(term) for term in terms])
    squared_weights = np.array(
        [sum(contrast[name] ** 2 for name in row_names) for row_names in term_rows]
    )
    seed_variances, interaction_variances, prior_dofs = np.zeros((3, len(terms)))
    for index, term in enumerate(terms):
        if dof := len(term) - 1:
            deviations = term - means[index]
            interaction_variances[index] = (
                deviations[:, finite_columns].var(axis=1, ddof=1).sum() / dof * bias_correction
            )
            prior_variance, prior_dofs[index] = (
                priors.get(term_rows[index][0], (0, 0)) if len(term_rows[index]) == 1 else (0, 0)
            )
            sum_of_squares = (
                deviations[:, 0] @ deviations[:, 0]
                + prior_dofs[index] * squared_weights[index] * prior_variance
            )
            seed_variances[index] = sum_of_squares / (dof + prior_dofs[index])
    # The test-set and seed variances both include the run × image variance. Count it once.
    test_set_variance = max(
        0.0,
        float(
            total[finite_columns].var(ddof=1) * bias_correction
            - (interaction_variances / seed_counts).sum()
        ),
    )
    training_variances, fold_variance = (seed_variances - interaction_variances).clip(0), 0.0
    if fold_count := max(len(rows[name][0].folds) for name in contrast):
        explained = test_set_variance + float(
            ((training_variances + interaction_variances) / seed_counts).sum()
        )
        fold_variance = max(0.0, _compute_fold_variance(rows, contrast, fold_count) - explained)
        # Nadeau and Bengio's correction, for the training images that folds share.
        correction = 1 + fold_count / (fold_count - 1)
        test_set_variance, fold_variance = (
            test_set_variance * correction,
            fold_variance * correction,
        )
    return float(total[0]), VarianceComponents(
        group_count,
        test_set_variance,
        seed_counts,
        seed_variances,
        training_variances,
        interaction_variances,
        squared_weights,
        prior_dofs,
        fold_count,
        fold_variance,
    )


def _build_independent_terms(
    rows: Rows, contrast: Contrast
) -> tuple[list[list[str]], list[Floats]]:
    """Return the row names and the weighted (seeds, 1 + B) scores of each term.

    Rows with the same runs form one term, and run ids only pair the runs of such rows. Terms and
    their seeds are ordered by value, so that floating-point sums do not depend on ids, or on the
    order of rows and files.
    """
    names, terms = defaultdict(list), defaultdict(list)
    for name, weight in sorted(contrast.items()):
        runs = sorted(rows[name], key=lambda run: run.training)
        if not runs:
            raise ValueError(f"row '{name}' has no run")
        training_ids = tuple(run.training for run in runs)
        names[training_ids].append(name)
        terms[training_ids].append(weight * np.array([run.values for run in runs]))
    summed = {
        training_ids: np.array(sorted(sum(other_terms, first), key=np.ndarray.tobytes))
        for training_ids, (first, *other_terms) in terms.items()
    }
    order = sorted(summed, key=lambda training_ids: summed[training_ids].tobytes())
    return [names[training_ids] for training_ids in order], [
        summed[training_ids] for training_ids in order
    ]


def _compute_fold_variance(rows: Rows, contrast: Contrast, fold_count: int) -> float:
    """Return the variance of `contrast`, assuming that its folds are independent."""
    weighted_fold_means = [
        weight
        * np.sort([np.resize(run.folds or run.observed, fold_count) for run in rows[name]], 0).mean(
            0
        )
        for name, weight in sorted(contrast.items())
    ]
    return float(np.sum(weighted_fold_means, axis=0).var(ddof=1)) / fold_count
