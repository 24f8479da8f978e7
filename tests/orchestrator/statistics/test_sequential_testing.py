"""Reduced versions of `python -m benchmarks seeds`. The bounds allow for the smaller sample."""

import pytest

from benchmarks import seeds
from benchmarks.simulated import SEED_STRATEGIES, Scenario, add_seeds_one_by_one


@pytest.mark.parametrize("stopping_policy", SEED_STRATEGIES)
def test_adding_seeds_controls_false_positive_rate(stopping_policy):
    assert (
        seeds.estimate_error_rate(Scenario([0, 0], 1, 0.2), stopping_policy, "clear", 150) <= 0.08
    )


def test_gain_equal_to_margin_is_rarely_negligible():
    assert (
        seeds.estimate_error_rate(
            Scenario([0, 1], 0.1, margin=1), add_seeds_one_by_one, "negligible", 150
        )
        <= 0.08
    )


def test_two_seeds_never_give_clear_verdict_under_null():
    studies = Scenario([0] * 7, 1, 0.2).generate_studies(200)
    assert not any(
        test_result.verdict == "clear"
        for study in studies
        for test_result in study.analyze_seeds(2).values()
    )


def test_first_interim_analysis_keeps_most_power():
    sequential_power, fixed_sample_power = seeds.estimate_first_analysis_power(600)
    assert sequential_power >= 0.62 and fixed_sample_power == pytest.approx(0.8, abs=0.02)


@pytest.mark.slow
def test_seed_rule_needs_about_half_as_many_runs():
    run_count, _, power = seeds.estimate_run_counts(100)
    assert run_count < 59 and power >= 0.88


def test_intervals_keep_coverage_with_unequal_seeds_and_folds():
    assert seeds.estimate_unequal_coverage((5, 2), (1, 3), 1000) >= 0.92
    assert seeds.estimate_fold_coverage(60, 5, 100) >= 0.92
