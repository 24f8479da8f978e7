"""Intervals, p-values and verdicts for differences between rows."""

import numpy as np
import pytest
from scipy import stats

from orchestrator.statistics.alpha_spending import FIXED_SEEDS_PLAN, solve_nominal_levels
from orchestrator.statistics.contrasts import build_interactions, build_main_effects, difference
from orchestrator.statistics.inference import (
    apply_holm_correction,
    compare,
    compute_max_collapse_rate,
)
from orchestrator.statistics.noise import Run
from orchestrator.statistics.resampling import draw_weights
from orchestrator.statistics.variance_moderation import estimate_variance_priors

STANDARD_NOISE = stats.zscore(np.random.default_rng(0).normal(size=500), ddof=1)


def make_runs(name, values, test_noise=0.0):
    """Return one run per score in `values`, with resampling standard deviation `test_noise`."""
    return [
        Run(f"{name}{index}", value, value + test_noise * STANDARD_NOISE)
        for index, value in enumerate(values)
    ]


def compare_pair(new, old, group_count=1000, **options):
    """Return the test result for the difference `new` - `old`."""
    return compare({"new": new, "old": old}, {0: difference("new", "old")}, group_count, **options)[
        0
    ]


def test_compare_equals_welch_test_without_test_noise():
    new, old = [0.71, 0.74, 0.72, 0.77], [0.70, 0.69, 0.72, 0.70]
    test_result, welch = (
        compare_pair(make_runs("a", new), make_runs("b", old)),
        stats.ttest_ind(new, old, equal_var=False),
    )
    assert test_result.p_value == pytest.approx(welch.pvalue)
    assert (test_result.low, test_result.high) == pytest.approx(tuple(welch.confidence_interval()))


def test_interval_is_wider_than_welch_for_two_low_variance_seeds():
    new, old = [0.71, 0.74, 0.72, 0.77, 0.69], [0.700, 0.701]
    welch = stats.ttest_ind(new, old, equal_var=False).confidence_interval()
    assert compare_pair(make_runs("a", new), make_runs("b", old)).low < welch.low - 0.01


def test_interval_is_never_narrower_than_welch():
    values, rng = [0.16, 2.43, 3.28], np.random.default_rng(0)
    noisy_runs = [Run(f"a{v}", v, rng.normal(v, 1.6, 500)) for v in values]
    welch = stats.ttest_ind(values, [0, 0.01, 0.02], equal_var=False).confidence_interval()
    assert compare_pair(noisy_runs, make_runs("b", [0, 0.01, 0.02])).low == pytest.approx(welch.low)


def test_compare_equals_paired_test_over_groups_without_seed_noise():
    values = np.random.default_rng(1).normal(size=(2, 12))
    resampled = values @ draw_weights(12, 20_000).T / 12
    new, old = ([Run(f"{r}{s}", values[r].mean(), resampled[r]) for s in "ab"] for r in (0, 1))
    test_result, paired = compare_pair(new, old, 12), stats.ttest_rel(*values).confidence_interval()
    assert test_result.high - test_result.low == pytest.approx(paired.high - paired.low, rel=0.02)


def test_shared_test_noise_cancels_in_difference():
    assert (
        compare_pair(make_runs("a", [2, 2.1, 2.2], 50), make_runs("b", [1, 1.1, 1.2], 50)).verdict
        == "clear"
    )


def test_rows_with_same_weights_are_paired():
    new, old = [1.11, 2.09, 3.1], [1, 2, 3]
    test_result = compare_pair(make_runs("a", new)[::-1], make_runs("a", old))
    assert test_result.p_value == pytest.approx(stats.ttest_rel(new, old).pvalue)


def test_single_seed_is_inconclusive():
    test_result = compare_pair(make_runs("a", [9], 0.1), make_runs("b", [1, 1.1]))
    assert (test_result.verdict, test_result.seed_noise_covered) == ("one_seed", False)
    assert 1 < test_result.low < test_result.estimate


def test_single_image_group_is_inconclusive():
    test_result = compare_pair(make_runs("a", [9, 9.1]), make_runs("b", [1, 1.1]), group_count=1)
    assert (test_result.verdict, test_result.test_noise_covered) == ("test_set_too_small", False)


def test_more_seeds_is_minimum_for_conclusive_verdict():
    def compare_with_seeds(count):
        spread = stats.zscore(np.arange(count), ddof=1)
        return compare_pair(make_runs("a", spread + 1, 0.2), make_runs("b", spread))

    required_count = 3 + compare_with_seeds(3).more_seeds
    assert [compare_with_seeds(n).verdict for n in (required_count - 1, required_count)] == [
        "more_seeds",
        "clear",
    ]


def test_verdict_identifies_differences_that_seeds_cannot_resolve():
    assert (
        compare_pair(make_runs("a", [1, 2, 3], 1), make_runs("b", [0, 1, 2])).verdict
        == "test_set_too_small"
    )
    assert (
        compare_pair(make_runs("a", [1, 2, 3]), make_runs("b", [0, 1, 2], 1)).dominant_noise
        == "test_set"
    )
    assert (
        compare_pair(make_runs("a", [1, 2, 3.01]), make_runs("b", [1, 2, 3])).verdict
        == "too_many_seeds"
    )


def test_dominant_noise_is_seeds_when_seed_variance_is_large():
    test_result = compare_pair(make_runs("a", [0.3, 6.3], 1), make_runs("b", [2, 2.5]))
    assert (test_result.verdict, test_result.dominant_noise) == ("more_seeds", "seeds")


@pytest.mark.parametrize(("ratio", "verdict"), [(0.98, "test_set_too_small"), (1.02, "clear")])
def test_smallest_difference_is_detection_threshold_without_seed_noise(ratio, verdict):
    smallest = compare_pair(make_runs("a", [0] * 5, 1), make_runs("b", [0] * 5)).smallest_difference
    assert (
        compare_pair(make_runs("a", [ratio * smallest] * 5, 1), make_runs("b", [0] * 5)).verdict
        == verdict
    )


@pytest.mark.parametrize(
    ("gain", "verdict"), [(0, "negligible"), (-0.5, "negligible"), (0.98, "clear"), (2, "clear")]
)
def test_difference_within_margin_is_negligible_even_if_significant(gain, verdict):
    values = np.array([0, 0.05, 0.1])
    assert (
        compare_pair(make_runs("a", values + gain), make_runs("b", values), margin=1).verdict
        == verdict
    )


def test_unstable_row_gets_unstable_verdict():
    assert (
        compare_pair(
            make_runs("a", [9, 9.1, 9.2]), make_runs("b", [1, 1.1, 1.2]), unstable={"new"}
        ).verdict
        == "unstable"
    )
    assert stats.binom.pmf(0, 5, compute_max_collapse_rate(5)) == pytest.approx(0.05)


def test_boundaries_match_lan_demets_values():
    """The published boundaries for five equally spaced analyses with Pocock-type spending."""
    analyses = np.arange(1, 6)
    levels = solve_nominal_levels(4 * analyses, 0.05 * np.log1p((np.e - 1) * analyses / 5))
    assert stats.norm.isf(levels / 2) == pytest.approx(
        [2.438, 2.427, 2.410, 2.397, 2.386], abs=0.003
    )


@pytest.mark.parametrize("alpha", [0.05, 0.007])
def test_error_rate_over_all_interim_analyses_equals_alpha(alpha):
    seeds, spending = np.arange(2, 101), FIXED_SEEDS_PLAN.difference
    sums = np.random.default_rng(0).standard_normal((60_000, 100), "f4").cumsum(axis=1)[:, 1:]
    levels = spending.compute_nominal_levels(alpha, seeds)
    crossed = (abs(sums) > stats.norm.isf(levels / 2) * seeds**0.5).any(axis=1)
    assert crossed.mean() == pytest.approx(alpha, rel=0.13)
    assert spending.adjust_p_value(levels[3], 5) == pytest.approx(alpha)


def test_outlier_row_disables_variance_moderation():
    rows = {name: make_runs(name, np.arange(6) * (1 + n / 10)) for n, name in enumerate("abcd")}
    assert estimate_variance_priors(rows)["a"].dof > 3
    assert estimate_variance_priors(rows | {"e": make_runs("e", [0, 30, -20, 9])})["a"].dof < 0.01


def test_identical_rows_have_zero_interval_and_p_value_one():
    test_result = compare_pair(make_runs("a", [0, 0]), make_runs("b", [0, 0]))
    assert (test_result.low, test_result.high, test_result.p_value) == (0, 0, 1)


def test_nan_resamples_are_ignored():
    runs = make_runs("a", [1, 2], 1)
    runs_with_nan = [
        Run(run.training, run.observed, np.append(run.resampled, np.nan)) for run in runs
    ]
    assert compare({"a": runs_with_nan}, {0: {"a": 1}}, 9) == compare({"a": runs}, {0: {"a": 1}}, 9)


def test_holm_correction_matches_known_values():
    assert apply_holm_correction([0.04, 0.01, 0.03, 0.005, 0.6]) == pytest.approx(
        [0.09, 0.04, 0.09, 0.025, 0.6]
    )


def test_marginal_difference_is_inconclusive_after_holm_correction():
    rows = {"base": make_runs("base", [0, 1, 2]), "new": make_runs("new", [4.5, 5.5, 6.5])}
    assert compare_pair(rows["new"], rows["base"]).verdict == "clear"
    rows |= {name: make_runs(name, [0, 1, 2]) for name in "abcde"}
    contrasts = {name: difference(name, "base") for name in rows if name != "base"}
    test_result = compare(rows, contrasts, 100)["new"]
    assert test_result.low > 0
    assert test_result.verdict == "more_seeds"
    assert compare(rows, {}, 100) == {}


def test_effects_recover_generating_model_of_grid():
    cells = {a + b + c: {"A": a, "B": b, "C": c} for a in "012" for b in "01" for c in "01"}
    baselines = dict.fromkeys("ABC", "0")

    def evaluate_contrasts(effects):
        def compute_mean(a, b, c):
            return [0, 1, 5][a] + 10 * b + 100 * c + 4 * (a == 2 and b == 1)

        return {
            key: sum(weight * compute_mean(*map(int, name)) for name, weight in contrast.items())
            for key, contrast in effects.items()
        }

    assert evaluate_contrasts(build_main_effects(cells, baselines)) == pytest.approx(
        {("A", "1"): 1, ("A", "2"): 7, ("B", "1"): 10 + 4 / 3, ("C", "1"): 100}
    )
    interaction_values = evaluate_contrasts(build_interactions(cells, baselines))
    assert interaction_values.pop((("A", "2"), ("B", "1"))) == 4
    assert list(interaction_values.values()) == pytest.approx([0] * 4, abs=1e-9)

    del cells["101"]
    assert evaluate_contrasts(build_main_effects(cells, baselines))["A", "1"] == pytest.approx(1)
    assert (
        build_interactions({name: cells[name] for name in ("000", "100", "010")}, baselines) == {}
    )


def test_bootstrap_weights_are_deterministic_and_drawn_with_replacement():
    weights = draw_weights(50)
    assert (weights.sum(axis=1) == 50).all()
    assert (weights == 0).mean() == pytest.approx((1 - 1 / 50) ** 50, abs=0.01)
    assert (draw_weights(50, 10) == weights[:10]).all()
    # Cached vectors rely on this stream: RandomState(0) draws 4, 0, 3, 3, 3 from 0..4.
    assert draw_weights(5, 1).tolist() == [[1, 0, 0, 3, 1]]
