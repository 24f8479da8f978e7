"""The importance of each searched parameter for the first objective, by Optuna's fANOVA."""

import json
import statistics
from collections.abc import Sequence
from typing import Any

from orchestrator.store.manifest import Objective, TrialRef

_MIN_TRIAL_COUNT = 5

Point = tuple[dict[str, Any], float]


def compute_importances(trials: Sequence[TrialRef], objective: Objective) -> dict[str, float]:
    """Return each parameter's importance as fractions that sum to 1. Empty with too few trials."""
    points = _collect_points(trials, objective)
    importances: dict[str, float] = {}
    names = list(dict.fromkeys(name for params, _ in points for name in params))
    # A conditional parameter is evaluated on the trials that have it, weighted by their variance.
    names_by_trials: dict[tuple[int, ...], list[str]] = {}
    for name in names:
        trial_indices = tuple(index for index, (params, _) in enumerate(points) if name in params)
        names_by_trials.setdefault(trial_indices, []).append(name)
    for trial_indices, parameter_names in sorted(
        names_by_trials.items(), key=lambda item: len(item[0])
    ):
        subset = [points[index] for index in trial_indices]
        nested_names = (
            name
            for other_indices, names in names_by_trials.items()
            if {*other_indices} < {*trial_indices}
            for name in names
        )
        sum_of_squares = len(subset) * statistics.pvariance(value for _, value in subset)
        sum_of_squares -= sum(importances.get(name, 0) for name in nested_names)
        if len(subset) >= _MIN_TRIAL_COUNT and sum_of_squares > 0:
            explained = _run_fanova(subset)
            importances |= {name: sum_of_squares * explained[name] for name in parameter_names}
    total = sum(importances.values())
    return {name: importance / total for name, importance in importances.items()} if total else {}


def _collect_points(trials: Sequence[TrialRef], objective: Objective) -> list[Point]:
    """Return the parameters and objective value of each distinct trial, with larger values better.

    Pruned and diverged trials count as the worst. Without them, a parameter that stops trials would
    appear unimportant.
    """
    sign = 1 if objective.direction == "maximize" else -1
    done = [
        (trial.params, sign * trial.values[0])
        for trial in trials
        if trial.state == "done" and trial.values
    ]
    if not done:
        return []
    worst = min(value for _, value in done)
    pruned = [
        (trial.params, min(worst, sign * trial.scores[max(trial.scores)]))
        for trial in trials
        if trial.state == "pruned" and trial.scores
    ]
    worst = min(value for _, value in done + pruned)
    diverged = [(trial.params, min(worst, 0)) for trial in trials if trial.state == "diverged"]
    all_points = [*diverged, *pruned, *done]
    return list(
        {
            json.dumps(params, sort_keys=True): (params, value) for params, value in all_points
        }.values()
    )


def _run_fanova(points: list[Point]) -> dict[str, float]:
    import optuna
    from optuna.distributions import CategoricalDistribution, IntDistribution

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    columns: dict[str, list[int]] = {}
    distributions: dict[str, Any] = {}
    for name in [name for name in points[0][0] if all(name in params for params, _ in points)]:
        values = [params[name] for params, _ in points]
        is_number = all(type(value) in (int, float) for value in values)
        # Use ranks, so that a log-scale parameter is not concentrated at one end of its range.
        distinct = sorted(set(values), key=None if is_number else repr)
        ranks = {value: rank for rank, value in enumerate(distinct)}
        columns[name] = [ranks[value] for value in values]
        distributions[name] = (
            IntDistribution(0, len(ranks) - 1)
            if is_number
            else CategoricalDistribution(range(len(ranks)))
        )
    study = optuna.create_study()
    for index, (_, value) in enumerate(points):
        params = {name: column[index] for name, column in columns.items()}
        study.add_trial(
            optuna.create_trial(value=value, params=params, distributions=distributions)
        )
    evaluator = optuna.importance.FanovaImportanceEvaluator(seed=0)
    return {name: float(importance) for name, importance in evaluator.evaluate(study).items()}
