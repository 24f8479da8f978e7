"""Test results are bit-identical for any run ids and any order of seeds and rows."""

from dataclasses import replace

import numpy as np
import pytest

from orchestrator.statistics.alpha_spending import FIXED_SEEDS_PLAN, make_sequential_plan
from orchestrator.statistics.inference import compare
from orchestrator.statistics.noise import Run


def draw_run(generator, fold_count):
    """Return a run of `fold_count` folds with random scores and ids."""
    folds = [
        Run(str(generator.random()), score, generator.normal(score, 0.01, 50))
        for score in generator.normal(0.5, 0.02, fold_count)
    ]
    return Run.from_folds(folds)


@pytest.mark.parametrize("fold_count", [1, 3])
@pytest.mark.parametrize("analysis_plan", [FIXED_SEEDS_PLAN, make_sequential_plan(3, 20)])
def test_results_do_not_depend_on_run_ids_or_order(fold_count, analysis_plan):
    generator = np.random.default_rng(0)
    contrasts = {"pair": {"a": 1, "b": -1}, "effect": {"a": 0.5, "b": 0.5, "c": -0.5, "d": -0.5}}
    for _ in range(10):
        rows = {name: [draw_run(generator, fold_count) for _ in range(5)] for name in "abcd"}
        shuffled = {
            name: [replace(run, training=str(generator.random())) for run in reversed(runs)]
            for name, runs in reversed(rows.items())
        }
        reordered = {key: dict(reversed(terms.items())) for key, terms in contrasts.items()}
        expected = compare(rows, contrasts, 30, looks=analysis_plan)
        assert compare(shuffled, reordered, 30, looks=analysis_plan) == expected
