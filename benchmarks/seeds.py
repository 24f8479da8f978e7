"""Simulated error rates of verdicts when seeds are added, and the number of runs needed."""

from collections.abc import Iterator
from statistics import fmean

import numpy as np
from scipy import stats

from benchmarks.cases import Case, get_benchmark_scale
from benchmarks.simulated import (
    MAX_SEEDS,
    SEED_STRATEGIES,
    STRATEGY_LABELS,
    Scenario,
    SeedStrategy,
    add_seeds_sequentially,
    has_verdict,
    simulate_cross_validation,
)
from orchestrator.statistics.inference import ALPHA, apply_holm_correction

STUDY_COUNT = 4000
NULL_SCENARIOS = {
    "2 rows": Scenario([0, 0]),
    "2 rows, one 3 times as noisy": Scenario([0, 0], [1, 3]),
    "2 rows, with test noise": Scenario([0, 0], 1, 0.2),
    "a grid of 4 rows, one twice as noisy": Scenario([0] * 4, [1, 2, 1, 1], 0.2, is_grid=True),
}
MARGIN_SCENARIOS = {f"noise of {sd} margins": Scenario([0, 1], sd, margin=1) for sd in (0.1, 0.7)}
SIX_GAINS_SCENARIO = Scenario([0, 0, 0, 1, 2, 3, 4], 0.7, margin=1)
# Each row's seed count, and each row's noise.
UNEQUAL_DESIGNS = (((5, 2), (1, 3)), ((5, 2), (1, 10)), ((2, 5), (1, 3)), ((10, 3), (1, 3)))
FOLD_DESIGNS = ((60, 5), (200, 5), (60, 3), (100, 10))  # images, folds


def estimate_error_rate(
    scenario: Scenario, strategy: SeedStrategy, verdict: str, study_count: int
) -> float:
    """Return the fraction of simulated studies in which `strategy` ends with any `verdict`."""
    return fmean(
        has_verdict(strategy(study, verdict), verdict)
        for study in scenario.generate_studies(study_count)
    )


def estimate_fixed_design_power(
    scenario: Scenario, seed_count: int, row: int, study_count: int
) -> float:
    """Return the power for `row` of Welch's tests with Holm's correction, in a single analysis."""
    noise = np.random.default_rng(1).normal(size=(study_count, len(scenario.gains), seed_count))
    values = np.reshape(scenario.gains, (-1, 1)) + noise * np.reshape(scenario.seed_noise, (-1, 1))
    p_values = stats.ttest_ind(values[:, 1:], values[:, :1], axis=-1, equal_var=False).pvalue
    return fmean(apply_holm_correction(family)[row - 1] < ALPHA for family in p_values)


def estimate_first_analysis_power(study_count: int) -> tuple[float, float]:
    """Return detsweep's power with 5 seeds, and that of a test with no interim analyses."""
    scenario = Scenario([0, 2.09])  # the peer has 80% power at this gain
    power = fmean(
        has_verdict(study.analyze_seeds(5), "clear")
        for study in scenario.generate_studies(study_count)
    )
    return power, estimate_fixed_design_power(scenario, 5, 1, 10 * study_count)


def estimate_run_counts(study_count: int) -> tuple[float, float, float]:
    """Return the mean run count, that of a fixed design of equal power, and that power.

    The power is for a gain of one margin.
    """
    outcomes = [
        (add_seeds_sequentially(study)["3"], study.seed_counts)
        for study in SIX_GAINS_SCENARIO.generate_studies(study_count)
    ]
    power = fmean(result.verdict == "clear" for result, _ in outcomes)
    counts = range(10, MAX_SEEDS + 1)
    powers = [
        estimate_fixed_design_power(SIX_GAINS_SCENARIO, seeds, 3, 5 * study_count)
        for seeds in counts
    ]
    fixed_run_count = len(SIX_GAINS_SCENARIO.gains) * float(np.interp(power, powers, counts))
    return fmean(sum(seeds.values()) for _, seeds in outcomes), fixed_run_count, power


def estimate_unequal_coverage(
    seeds: tuple[int, int], noise: tuple[int, int], study_count: int
) -> float:
    """Return the interval coverage for two rows with unequal `seeds` and `noise`."""
    results = (
        study.analyze_seeds(seeds)["1"]
        for study in Scenario([0, 0], noise).generate_studies(study_count)
    )
    return fmean(result.low <= 0 <= result.high for result in results)


def estimate_sequential_coverage(gain: float, study_count: int) -> float:
    """Return the interval coverage of `gain` when the sequential rule stops."""
    results = (
        add_seeds_sequentially(s)["1"]
        for s in Scenario([0, gain], 0.7, margin=1).generate_studies(study_count)
    )
    return fmean(result.low <= gain <= result.high for result in results)


def estimate_fold_coverage(image_count: int, fold_count: int, study_count: int) -> float:
    """Return the interval coverage under cross-validation."""
    return fmean(
        result.low <= 0 <= result.high
        for result in simulate_cross_validation(study_count, image_count, fold_count, 3)
    )


def measure_cases() -> Iterator[Case]:
    """Yield the error rate, power, run count and coverage cases."""
    study_count = max(2, round(STUDY_COUNT * get_benchmark_scale()))

    def build_coverage_case(name: str, coverage: float) -> Case:
        return Case(
            f"coverage, {name}", [100 * coverage], [92], "%", 1, "no peer: 92% is the least"
        )

    for verdict, scenarios in (("clear", NULL_SCENARIOS), ("negligible", MARGIN_SCENARIOS)):
        for name, scenario in scenarios.items():
            for strategy in SEED_STRATEGIES:
                rate = max(
                    100 * estimate_error_rate(scenario, strategy, verdict, study_count), 1e-9
                )
                title = f"false {verdict}, {name}, {STRATEGY_LABELS[strategy]}"
                yield Case(title, [rate], [5.5], "in 100", 1, "no peer: 5.5 is the most")
    sequential_power, fixed_power = estimate_first_analysis_power(study_count)
    note = "the peer may look only once"
    yield Case(
        "power of a first look with 5 seeds",
        [100 * sequential_power],
        [100 * fixed_power],
        "%",
        65 / 80,
        note,
    )
    run_count, fixed_run_count, power = estimate_run_counts(study_count)
    note = f"the peer is a fixed design with the same power, {power:.1%}"
    yield Case(
        "a baseline and six rows, until settled", [run_count], [fixed_run_count], "runs", 2, note
    )
    for seeds, noise in UNEQUAL_DESIGNS:
        yield build_coverage_case(
            f"{seeds} seeds of noise {noise}", estimate_unequal_coverage(seeds, noise, study_count)
        )
    for image_count, fold_count in FOLD_DESIGNS:
        yield build_coverage_case(
            f"{fold_count} folds of {image_count} images",
            estimate_fold_coverage(image_count, fold_count, study_count),
        )
    for gain in (0, 1, 2):
        yield build_coverage_case(
            f"once settled, a gain of {gain}", estimate_sequential_coverage(gain, study_count)
        )
