"""The rows of a study: the level of each factor in each row."""

import itertools
import json
import math
from collections import Counter
from dataclasses import dataclass

from detectors.base.errors import InputError
from orchestrator.study.factors import DATASET
from orchestrator.study.loader import NamedRows, StudySpec
from orchestrator.study.table_spec import RETRAINED_SUFFIX

BASELINE = "baseline"  # the generated name of the row with every factor's first level
MAX_DESIGN_RUNS = 100_000

Levels = dict[str, str]


@dataclass(frozen=True)
class Row:
    """One row of a study, with its level of each factor."""

    name: str
    levels: Levels
    dataset: str = ""  # its name under `datasets`

    @property
    def method(self) -> str:
        """The row's name without its dataset prefix."""
        return self.name.removeprefix(f"{self.dataset}: ") if self.dataset else self.name


def build_rows(spec: StudySpec) -> list[Row]:
    """Return the rows of `spec.design` that are not excluded, repeated for each dataset."""
    factors = {factor: list(levels) for factor, levels in spec.factors.items()}
    baseline = {factor: levels[0] for factor, levels in factors.items()}
    if isinstance(spec.design, NamedRows):
        rows = [Row(name, baseline | choice) for name, choice in spec.design.rows.items()]
    else:
        if spec.design == "grid":
            _check_run_count(math.prod(map(len, factors.values())), spec)
        choices = _DESIGN_BUILDERS[spec.design](factors, baseline)
        rows = [Row(make_row_name(levels, baseline), levels) for levels in choices]
    rows = [
        r
        for r in rows
        if not any(excluded.items() <= r.levels.items() for excluded in spec.exclude)
    ]
    if not rows:
        raise InputError("matches every row, so the study has none", "exclude")
    if spec.datasets:
        rows = [
            Row(f"{dataset}: {row.name}", row.levels | {DATASET: dataset}, dataset)
            for dataset in spec.datasets
            for row in rows
        ]
    _check_unique_names(rows, spec)
    _check_run_count(len(rows), spec)
    return rows


def _check_run_count(row_count: int, spec: StudySpec) -> None:
    if (run_count := row_count * len(spec.all_seeds)) > MAX_DESIGN_RUNS:
        raise InputError(
            f"makes {run_count:,} runs, over the limit of {MAX_DESIGN_RUNS:,}", "design"
        )


def _check_unique_names(rows: list[Row], spec: StudySpec) -> None:
    counts = Counter(row.name for row in rows)
    for name, count in counts.items():
        if count > 1:
            message = f"{count} rows would have the name '{name}'; rename a dataset or a level"
            raise InputError(message, "datasets" if spec.datasets else "factors")
        original = RETRAINED_SUFFIX.sub("", name)
        if spec.search and spec.search.retrain and original != name and original in counts:
            message = f"the row '{name}' has the name of the retrained row '{original}'; rename it"
            raise InputError(message, "search.retrain")


def make_row_name(levels: Levels, baseline: Levels) -> str:
    """Join the settings that differ from `baseline`, quoting text that reads as another setting."""

    def quote(text: str, is_ambiguous: bool) -> str:
        return json.dumps(text, ensure_ascii=False) if is_ambiguous else text

    changed = [
        quote(factor, "=" in factor and any(factor.startswith(f"{other}=") for other in baseline))
        + "="
        + quote(level, ", " in level and any(f", {other}=" in level for other in baseline))
        for factor, level in levels.items()
        if level != baseline[factor]
    ]
    return ", ".join(changed) or BASELINE


def _build_grid(factors: dict[str, list[str]], _baseline: Levels) -> list[Levels]:
    return [dict(zip(factors, cell, strict=True)) for cell in itertools.product(*factors.values())]


def _build_one_at_a_time(factors: dict[str, list[str]], baseline: Levels) -> list[Levels]:
    changes = [{factor: level} for factor, levels in factors.items() for level in levels[1:]]
    return [baseline, *(baseline | change for change in changes)]


def _build_leave_one_out(factors: dict[str, list[str]], baseline: Levels) -> list[Levels]:
    full = {factor: levels[-1] for factor, levels in factors.items()}
    return [full, *(full | {f: baseline[f]} for f in factors if full[f] != baseline[f])]


def _build_cumulative(factors: dict[str, list[str]], baseline: Levels) -> list[Levels]:
    rows = [baseline]
    for factor, levels in factors.items():
        rows += [rows[-1] | {factor: level} for level in levels[1:]]
    return rows


_DESIGN_BUILDERS = {
    "grid": _build_grid,
    "one_at_a_time": _build_one_at_a_time,
    "leave_one_out": _build_leave_one_out,
    "cumulative": _build_cumulative,
}
