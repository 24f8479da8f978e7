"""Counting a study's runs before any row or run is built."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product

from detectors.base.errors import InputError
from detectors.config.data import DataConfig
from orchestrator.study.factors import DATASET
from orchestrator.study.row_documents import list_row_documents
from orchestrator.study.search_spec import SearchSpec
from orchestrator.study.settings import Setting, has_key_overlap

MAX_RUN_COUNT = 100_000
_KEYS_THAT_SET_RUN_COUNT = ("base", "results", "data.folds", "train.steps", "train.epochs")

Levels = Mapping[str, str]  # a level by factor


@dataclass(frozen=True)
class RunCounter:
    """Counts the runs of a design without building its rows."""

    design: str | Sequence[Levels]  # a design's name, or the named rows
    exclude: Sequence[Levels]
    common: list[Setting]
    levels: dict[str, dict[str, list[Setting]]]  # as in `Study`
    has_datasets: bool
    seed_count: int  # of a seed rule, its maximum
    search: SearchSpec | None

    def count_runs(self) -> int:
        """Return the number of runs. A result above MAX_RUN_COUNT may be a lower bound."""
        factors = {factor: list(names) for factor, names in self.levels.items()}
        datasets = [{DATASET: name} for name in factors.pop(DATASET)] if self.has_datasets else [{}]
        for searched_key in self.search.space if self.search else ():
            factors.pop(searched_key, None)
        cell_count = math.prod(map(len, factors.values()))
        if self.design == "grid" and cell_count > MAX_RUN_COUNT:
            return cell_count
        # Rows with the same levels of these factors have the same number of runs.
        relevant = [factor for factor in factors if self._is_relevant_factor(factor)]
        row_counts = Counter(
            tuple(row[factor] for factor in relevant)
            for row in self._generate_rows(factors)
            if not any(excluded.items() <= row.items() for excluded in self.exclude)
        )
        run_count = 0
        for (level_names, row_count), dataset in product(row_counts.items(), datasets):
            row = dict(zip(relevant, level_names, strict=True)) | dataset
            run_count += row_count * self._count_row_runs(row)
            if run_count > MAX_RUN_COUNT:
                break
        return run_count

    def _is_relevant_factor(self, factor: str) -> bool:
        keys = (setting.key for level in self.levels[factor].values() for setting in level)
        return any(map(_is_relevant_key, keys))

    def _generate_rows(self, factors: dict[str, list[str]]) -> Iterator[Levels]:
        """Yield the levels of each row of one dataset, as `build_rows` does before `exclude`."""
        row = {factor: names[0] for factor, names in factors.items()}
        if not isinstance(self.design, str):
            yield from ({**row, **choice} for choice in self.design)
        elif self.design == "grid":
            yield from (dict(zip(factors, c, strict=True)) for c in product(*factors.values()))
        elif self.design == "leave_one_out":
            yield (full := {factor: names[-1] for factor, names in factors.items()})
            yield from (full | {f: row[f]} for f in factors if full[f] != row[f])
        else:
            yield row
            for factor, names in factors.items():
                yield from (row | {factor: name} for name in names[1:])
                if self.design == "cumulative":
                    row = row | {factor: names[-1]}

    def _count_row_runs(self, row: Levels) -> int:
        if self.search:
            return _count_search_runs(self.search, self.seed_count)
        level_settings = [setting for f, level in row.items() for setting in self.levels[f][level]]
        if any(has_key_overlap(setting.key, "results") for setting in level_settings):
            return 1  # a run for each file, which `find_result_files` limits
        # Planning reports invalid settings, and says where they were written.
        with suppress(InputError, AttributeError):
            return max(
                (DataConfig.parse({"folds": (document.get("data") or {}).get("folds")}).folds or 1)
                * (1 if (document.get("train") or {}).get("steps") == 0 else self.seed_count)
                for document in list_row_documents(
                    *map(_select_relevant, (self.common, level_settings))
                )
            )
        return self.seed_count


def _is_relevant_key(key: str) -> bool:
    return any(has_key_overlap(key, relevant_key) for relevant_key in _KEYS_THAT_SET_RUN_COUNT)


def _select_relevant(settings: Iterable[Setting]) -> list[Setting]:
    """Return the settings that can affect the number of runs.

    Any key of `data` counts, since it decides which recipe's `data` a row may get.
    """
    return [s for s in settings if _is_relevant_key(s.key) or has_key_overlap(s.key, "data")]


def _count_search_runs(search: SearchSpec, seed_count: int) -> int:
    """Count one row's runs. A time-only budget counts as one trial, and a Pareto front as one."""
    trial_count = search.trial_budget or 1
    if not (retrain := search.retrain):
        return trial_count * seed_count
    retrain_seed_count = retrain.seeds if isinstance(retrain.seeds, int) else len(retrain.seeds)
    winner_count = min(retrain.top or 1, search.trial_budget or MAX_RUN_COUNT)
    return trial_count * seed_count + (winner_count + retrain.base) * retrain_seed_count
