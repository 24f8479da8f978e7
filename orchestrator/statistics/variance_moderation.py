"""Moderated variances (Smyth): rows with similar variances pool degrees of freedom."""

from collections import defaultdict

import numpy as np
from scipy.special import chdtrc

from orchestrator.statistics.noise import Rows, VariancePrior

_MAX_PRIOR_DOF = 16
_PRIOR_DOF_FRACTION = 1 / 2  # of the other rows' degrees of freedom
_HOMOGENEITY_P_VALUE = 0.4  # Bartlett's p-value, below which the prior's weight decreases linearly
_MIN_ROW_COUNT = 3


def estimate_variance_priors(rows: Rows) -> dict[str, VariancePrior]:
    """Return each row's prior from the other rows on its test set.

    Rows with the same runs count once.
    """
    pools: dict[str, dict[frozenset[str], str]] = defaultdict(dict)
    for name, runs in sorted(rows.items()):
        if len({run.observed for run in runs}) > 1:
            pools[runs[0].test_set].setdefault(frozenset(run.training for run in runs), name)
    priors: dict[str, VariancePrior] = {}
    for names in (list(pool.values()) for pool in pools.values() if len(pool) >= _MIN_ROW_COUNT):
        dofs = np.array([len(rows[name]) - 1 for name in names])
        variances = np.array(
            [np.var(sorted(run.observed for run in rows[name]), ddof=1) for name in names]
        )
        sums_of_squares, other_dofs = dofs * variances, dofs.sum() - dofs
        prior_weight = min(1.0, _compute_bartlett_p_value(variances, dofs) / _HOMOGENEITY_P_VALUE)
        prior_dofs = np.minimum(_MAX_PRIOR_DOF, _PRIOR_DOF_FRACTION * other_dofs) * prior_weight
        priors |= dict(
            zip(
                names,
                map(
                    VariancePrior,
                    (sums_of_squares.sum() - sums_of_squares) / other_dofs,
                    prior_dofs,
                ),
                strict=True,
            )
        )
    return priors


def _compute_bartlett_p_value(variances: np.ndarray, dofs: np.ndarray) -> float:
    """Return the p-value of Bartlett's test.

    Importing scipy.stats takes longer than printing a table.
    """
    total_dof, between_dof = dofs.sum(), len(dofs) - 1
    statistic = dofs @ np.log(dofs @ variances / total_dof / variances)
    correction = 1 + ((1 / dofs).sum() - 1 / total_dof) / (3 * between_dof)
    return float(chdtrc(between_dof, max(0, statistic / correction)))
