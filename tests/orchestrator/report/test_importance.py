"""Parameter importance, on simulated searches whose dominant parameter is known."""

import math

import numpy as np
import pytest

from orchestrator.report.importance import compute_importances
from orchestrator.store.manifest import Objective, TrialRef

OBJECTIVE = Objective(metric="mAP", direction="maximize")


def simulate_trials(seed, objective_function, pruning_threshold=0.0):
    """Yield 24 trials scored by `objective_function`, pruning those below `pruning_threshold`."""
    rng = np.random.default_rng(seed)
    for number in range(24):
        params = {"lr": 10 ** rng.uniform(-5, -1), "schedule": str(rng.choice(["step", "cosine"]))}
        if params["schedule"] == "step":
            params["at"] = int(rng.integers(100, 200))
        value = objective_function(params) + rng.normal(0, 0.01)
        pruned_outcome = {"state": "pruned", "scores": {10: value / 2}}
        outcome = (
            pruned_outcome if value < pruning_threshold else {"state": "done", "values": (value,)}
        )
        yield TrialRef(number=number, row="baseline", params=params, **outcome)


@pytest.mark.parametrize("pruning_threshold", [0, 0.7])
@pytest.mark.parametrize("seed", range(4))
def test_dominant_learning_rate_outranks_irrelevant_milestone(seed, pruning_threshold):
    trials = simulate_trials(
        seed, lambda params: min(0.8, 0.3 * (math.log10(params["lr"]) + 5)), pruning_threshold
    )
    fractions = compute_importances(list(trials), OBJECTIVE)
    assert fractions["lr"] > 0.8 and sum(fractions.values()) == pytest.approx(1)


def test_dominant_conditional_milestone_has_highest_importance():
    fractions = compute_importances(
        list(simulate_trials(0, lambda params: params.get("at", 150) / 200)), OBJECTIVE
    )
    assert fractions["at"] > 0.6
