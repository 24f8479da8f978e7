"""Simulated studies with known true effects, and strategies for adding seeds to them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from orchestrator.statistics.alpha_spending import (
    FIXED_SEEDS_PLAN,
    SpendingPlan,
    make_sequential_plan,
)
from orchestrator.statistics.contrasts import (
    Contrast,
    build_interactions,
    build_main_effects,
    difference,
)
from orchestrator.statistics.inference import ContrastResult, compare
from orchestrator.statistics.noise import Run
from orchestrator.statistics.resampling import draw_weights
from orchestrator.statistics.seed_allocation import select_rows_to_extend

INITIAL_SEEDS, MAX_SEEDS = 3, 20
IMAGE_COUNT, RESAMPLES = 100, 200

ResultsByContrast = dict[str, ContrastResult]


@dataclass(frozen=True)
class Scenario:
    """The true gain of each row, baseline first, and noise as standard deviations of the metric."""

    gains: Sequence[float]
    seed_noise: float | Sequence[float] = 1.0
    test_noise: float = 0.0  # of the row × image effect, and equally of the run × image effect
    margin: float | None = None
    is_grid: bool = False  # a 2×2 design, with main effects and their interaction

    def generate_studies(self, count: int) -> Iterator["SimulatedStudy"]:
        """Yield `count` simulated studies, from a fixed random seed."""
        rng, row_count = np.random.default_rng(0), len(self.gains)
        shape = (row_count, MAX_SEEDS, 1)
        for _ in range(count):
            values = np.reshape(self.seed_noise, (-1, 1, 1)) * rng.normal(size=shape)
            values += np.reshape(self.gains, (-1, 1, 1))
            resampled = values.repeat(2, axis=-1)
            if self.test_noise:
                image_effects = (
                    rng.normal(size=(row_count, 1 + MAX_SEEDS, IMAGE_COUNT))
                    * self.test_noise
                    * IMAGE_COUNT**0.5
                )
                values = values + image_effects[:, :1] + image_effects[:, 1:]
                resampled = values @ _draw_resampling_weights(IMAGE_COUNT)
            yield SimulatedStudy(self, _build_runs(values.mean(axis=-1), resampled))


@cache
def _draw_resampling_weights(image_count: int) -> np.ndarray:
    return draw_weights(image_count, RESAMPLES).T / image_count


def _build_runs(observed: np.ndarray, resampled: np.ndarray) -> dict[str, list[Run]]:
    return {
        str(row): [Run(f"{row}/{n}", value, resampled[row, n]) for n, value in enumerate(values)]
        for row, values in enumerate(observed)
    }


class SimulatedStudy:
    """Pre-generated runs for each row, of which the first `seed_counts` are analysed."""

    def __init__(
        self, scenario: Scenario, rows: dict[str, list[Run]], image_count: int = IMAGE_COUNT
    ) -> None:
        self._image_count = image_count
        self.scenario, self.rows, self.seed_counts = (
            scenario,
            rows,
            dict.fromkeys(rows, INITIAL_SEEDS),
        )
        self.differences = {row: difference(row, "0") for row in rows if row != "0"}
        self._family: dict[str, Contrast] = dict(self.differences)
        if scenario.is_grid:
            cells = {row: {"a": str(int(row) % 2), "b": str(int(row) // 2)} for row in rows}
            for effects in (build_main_effects, build_interactions):
                self._family |= {str(k): c for k, c in effects(cells, cells["0"]).items()}

    def analyze_seeds(
        self,
        seed_counts: Sequence[int] | int | None = None,
        analysis_plan: SpendingPlan = FIXED_SEEDS_PLAN,
    ) -> ResultsByContrast:
        """Return the test results, after setting the rows' `seed_counts` if given."""
        if seed_counts:
            self.seed_counts = dict(
                zip(self.rows, np.resize(seed_counts, len(self.rows)), strict=True)
            )
        rows = {row: runs[: self.seed_counts[row]] for row, runs in self.rows.items()}
        return compare(
            rows, self._family, self._image_count, margin=self.scenario.margin, looks=analysis_plan
        )


def has_verdict(results: ResultsByContrast, verdict: str) -> bool:
    """Return whether any of `results` has `verdict`."""
    return any(result.verdict == verdict for result in results.values())


def add_seeds_sequentially(
    study: SimulatedStudy, target_verdict: str = "clear"
) -> ResultsByContrast:
    """Add seeds by detsweep's sequential rule until no row needs more. Ignores `target_verdict`."""
    while True:
        results = study.analyze_seeds(analysis_plan=make_sequential_plan(INITIAL_SEEDS, MAX_SEEDS))
        contrast_results = ((contrast, results[row]) for row, contrast in study.differences.items())
        if not (rows := select_rows_to_extend(contrast_results, study.seed_counts, MAX_SEEDS)):
            return results
        study.seed_counts |= {row: study.seed_counts[row] + 1 for row in rows}


def add_suggested_seeds(study: SimulatedStudy, target_verdict: str = "clear") -> ResultsByContrast:
    """Add the smallest suggested number of seeds until `target_verdict` or the seed limit."""
    seed_count = INITIAL_SEEDS
    while True:
        results = study.analyze_seeds(seed_count)
        seed_count += min(
            (result.more_seeds for result in results.values() if result.more_seeds),
            default=MAX_SEEDS,
        )
        if has_verdict(results, target_verdict) or seed_count > MAX_SEEDS:
            return results


def add_seeds_one_by_one(study: SimulatedStudy, target_verdict: str = "clear") -> ResultsByContrast:
    """Add one seed per row at a time until `target_verdict` or the seed limit."""
    for seed_count in range(2, MAX_SEEDS):
        if has_verdict(results := study.analyze_seeds(seed_count), target_verdict):
            return results
    return study.analyze_seeds(MAX_SEEDS)


SeedStrategy = Callable[[SimulatedStudy, str], ResultsByContrast]
SEED_STRATEGIES: tuple[SeedStrategy, ...] = (
    add_seeds_sequentially,
    add_suggested_seeds,
    add_seeds_one_by_one,
)
STRATEGY_LABELS: dict[SeedStrategy, str] = {
    add_seeds_sequentially: "by the rule",
    add_suggested_seeds: "adding what is asked",
    add_seeds_one_by_one: "one at a time",
}


def simulate_cross_validation(
    count: int, image_count: int, fold_count: int, seed_count: int
) -> Iterator[ContrastResult]:
    """Yield `count` comparisons of two equally good linear models, cross-validated on few images.

    Each is fitted to its own half of the features, so it depends strongly on its training images.
    """
    rng, feature_count, fold_size = np.random.default_rng(0), 8, image_count // fold_count
    weights = _draw_resampling_weights(fold_size)
    for _ in range(count):
        x = rng.normal(size=(fold_count, fold_size, 2, feature_count))
        y = x.sum(axis=(2, 3)) / feature_count**0.5 + rng.normal(size=(fold_count, fold_size))
        rows = {}
        for row in range(2):
            errors = np.empty((seed_count, fold_count, fold_size))
            for fold in range(fold_count):
                train_features = np.delete(x[:, :, row], fold, 0).reshape(-1, feature_count)
                coefficients = np.linalg.lstsq(train_features, np.delete(y, fold, 0).ravel())[0]
                seed_coefficients = coefficients + rng.normal(0, 0.1, (seed_count, feature_count))
                errors[:, fold] = (seed_coefficients @ x[fold, :, row].T - y[fold]) ** 2
            rows[str(row)] = [
                Run.from_folds(
                    [Run(f"{row}/{n}", fold.mean(), fold @ weights) for fold in seed_errors]
                )
                for n, seed_errors in enumerate(errors)
            ]
        yield compare(rows, {0: difference("1", "0")}, image_count)[0]
