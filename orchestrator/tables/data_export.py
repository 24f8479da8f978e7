"""Export of a table's values: DataFrames and CSV in percent, JSON in fractions."""

import re
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from orchestrator.analysis.comparisons import Comparison
from orchestrator.analysis.scores import RowResults
from orchestrator.results.published import PublishedRow
from orchestrator.study.table_spec import ALL_METRICS
from orchestrator.tables.escaping import escape_spreadsheet_value
from orchestrator.tables.table import Table
from orchestrator.tables.trials import build_trial_records

if TYPE_CHECKING:
    from pandas import DataFrame

Record = dict[str, Any]
_COMPARISON_COLUMNS = (
    "delta",
    "delta_low",
    "delta_high",
    "p_adjusted",
    "verdict",
    "more_seeds",
    "dominant_noise",
    "smallest_difference",
)
_FIXED_COLUMNS = {
    *("row", "note", "reference", "compared", "source", "scored_on", "seeds", "states", "run_ids"),
    *("given", "files", "submissions"),
    *_COMPARISON_COLUMNS,
    *(f"overall_{name}" for name in _COMPARISON_COLUMNS),
}
_METRIC_COLUMN = re.compile(
    rf"(AP_class_.*|({'|'.join(map(re.escape, ALL_METRICS))})( \(.*\))?)"
    r"_(mean|std|n|p10|p90|published|published_is_derived)",
    re.DOTALL,
)


def build_data_frame(table: Table) -> "DataFrame":
    """Return a record for each row, then one for each unmatched published row.

    The latter have only `*_published` values. A search that has retrained nothing has a record for
    each finished trial instead.
    """
    if table.manifest.search and not table.rows:
        trials = build_trial_records(table.manifest.search, percent=True)
        return _make_frame(table, trials).reindex(columns=None if trials else ["row", "trial"])
    records = [
        _build_row_record(dataset_table, row)
        for dataset_table in table.by_dataset.values()
        for row in dataset_table.rows
    ]
    if published_table := table.published_table:
        records += [
            {"row": " ".join(filter(None, published_row.labels.values())), "source": "quoted"}
            | _build_published_record(published_row)
            for published_row in published_table.rows
            if published_row not in published_table.by_row_name.values()
        ]
    return _make_frame(table, records)


def build_effects_frame(table: Table) -> "DataFrame":
    """Return a record for each main effect and interaction of `table`."""
    runs = {row.name: row.finished_results for row in table.rows}
    records = [
        {"effect": item.name, "kind": item.kind, "metric": item.metric.name}
        | {"scored_on": item.metric.context}
        | _build_comparison_record(item)
        | {"run_ids": " ".join(run.id for name in item.contrast for run in runs[name])}
        for item in table.effects
    ]
    return _make_frame(table, records)


def render_csv(frame: "DataFrame") -> str:
    """Return `frame` as CSV, with text escaped so that a spreadsheet does not evaluate it."""
    escaped = frame.rename(columns=escape_spreadsheet_value)
    for name in escaped.select_dtypes(exclude="number"):
        escaped[name] = escaped[name].map(escape_spreadsheet_value)
    return escaped.to_csv(index=False, float_format="%.12g", lineterminator="\n").removesuffix("\n")


def _make_frame(table: Table, records: list[Record]) -> "DataFrame":
    import pandas as pd  # slow to import, and not needed by the other formats

    frame = pd.DataFrame(records)
    if notes := [*table.warnings, *table.limit_notes]:
        frame["note"] = " ".join(notes)
    return frame


def _build_row_record(table: Table, row: RowResults) -> Record:
    values: Record = {}
    for metric in table.metrics:
        name = table.append_context(
            f"AP_class_{metric.name}" if metric.is_class else metric.name, metric
        )
        score, scale = row.scores.get(metric), 100 if metric.is_accuracy else 1
        std = score.std if score else None
        values[f"{name}_mean"] = score.mean * scale if score else float("nan")
        values[f"{name}_std"] = float("nan") if std is None else std * scale
        values[f"{name}_n"] = score.n if score else 0
        if score and score.percentile_range:
            values[f"{name}_p10"], values[f"{name}_p90"] = score.percentile_range
    if table.published_table and (published_row := table.published_table.by_row_name.get(row.name)):
        values |= _build_published_record(published_row)
    if table.manifest.table.differences and table.references:
        item = table.differences.get(row.name)
        values["reference"] = table.references.get(row.name)
        values["compared"] = item.metric.name if item else None
        values |= _build_comparison_record(item)
    if table.overall_differences:
        overall = _build_comparison_record(table.overall_differences.get(row.ref.method))
        values |= {f"overall_{name}": value for name, value in overall.items()}
    secondary = _build_secondary_columns(table, row)
    values |= secondary
    values |= {
        "source": "entered by the user" if row.has_manual_scores else "measured",
        "scored_on": row.context,
        "seeds": " ".join(str(run.seed) for run in row.outcomes),
        "states": " ".join(status.state for status in row.outcomes.values()),
        "run_ids": " ".join(run.id for run in row.outcomes),
    }
    if row.imported:
        values |= {"source": "trained elsewhere", "given": " ".join(row.imported.given)}
        values["files"] = " ".join(row.imported.files)
    if files := _get_submission_paths(row):
        values["submissions"] = " ".join(files.values())
    levels = {
        _make_factor_column(factor, secondary): level for factor, level in row.ref.levels.items()
    }
    return {"row": row.name} | levels | values


def _build_secondary_columns(table: Table, row: RowResults) -> Record:
    """Return the comparison columns of each compared metric after the first, as `AP75_delta`."""
    items = {}
    for name in table.secondary_names:
        if table.manifest.table.differences and table.references:
            items[name] = table.get_difference(row, name)
        if table.overall_differences:
            items[f"{name}_overall"] = table.get_overall_difference(row, name)
    return {
        f"{prefix}_{column}": value
        for prefix, item in items.items()
        for column, value in _build_comparison_record(item).items()
    }


def _make_factor_column(factor: str, secondary_columns: Record) -> str:
    """Prefix a name that another column has in any table, so that all rows use one column."""
    is_reserved = factor in {*_FIXED_COLUMNS, *secondary_columns} or _METRIC_COLUMN.fullmatch(
        factor
    )
    return f"factor.{factor}" if is_reserved or factor.startswith("factor.") else factor


def _get_submission_paths(row: RowResults) -> dict[str, str]:
    return {run.id: path for run, item in row.outcomes.items() if (path := item.submission_path)}


def _build_published_record(published_row: PublishedRow) -> Record:
    values = published_row.metric_values | {
        f"AP_class_{name}": ap for name, ap in published_row.class_values.items() if ap
    }
    record: Record = {f"{name}_published": float(text) for name, text in values.items()}
    return record | {f"{name}_published_is_derived": True for name in published_row.derived_metrics}


def _build_comparison_record(item: Comparison | None) -> Record:
    record: Record = dict.fromkeys(_COMPARISON_COLUMNS, float("nan")) | {
        "verdict": None,
        "dominant_noise": None,
    }
    if item:
        record["delta"] = 100 * item.estimate
    if item and (test_result := item.test_result):
        record |= {"delta_low": 100 * test_result.low, "delta_high": 100 * test_result.high}
        record |= {"p_adjusted": test_result.p_adjusted, "verdict": test_result.verdict}
        record["more_seeds"] = test_result.more_seeds or float("nan")
        record["dominant_noise"] = test_result.dominant_noise
        if test_result.smallest_difference is not None:
            record["smallest_difference"] = 100 * test_result.smallest_difference
    return record


def build_table_json(table: Table) -> Record:
    """Return the content of `table --json`."""
    published_table, search = table.published_table, table.manifest.search
    return {
        "study": table.manifest.name,
        "scale": table.manifest.scale,
        "rehearsal": bool(table.manifest.reductions),
        "warnings": [*table.warnings, *table.limit_notes],
        "caveats": [caveat.model_dump(mode="json") for caveat in table.results.caveats],
        "rows": [_build_row_json(table, row) for row in table.rows],
        "effects": [
            _build_comparison_json(item) | {"scored_on": item.metric.context}
            for item in table.effects
        ],
        "overall": [_build_comparison_json(item) for item in table.list_comparisons("overall")],
        "trials": build_trial_records(search, percent=False) if search else [],
        "quoted": published_table
        and {
            "source": published_table.source,
            "lines": [
                published_row.labels
                | {
                    "rows": [
                        name
                        for name, matched_row in published_table.by_row_name.items()
                        if matched_row is published_row
                    ]
                }
                | {
                    "as_printed": published_row.metric_values | published_row.class_values,
                    "derived": sorted(published_row.derived_metrics),
                }
                for published_row in published_table.rows
            ],
        },
    }


def _build_row_json(table: Table, row: RowResults) -> Record:
    metrics_by_is_class: dict[bool, Record] = {False: {}, True: {}}
    for metric in table.metrics:
        if score := row.scores.get(metric):
            name = metric.name if metric.is_accuracy else table.append_context(metric.name, metric)
            metrics_by_is_class[metric.is_class][name] = {
                "mean": score.mean,
                "std": score.std,
                "n": score.n,
                "measured_on": metric.context or None,
                "runs": [run.id for run in score.values],
            } | (
                dict(zip(("p10", "p90"), score.percentile_range, strict=True))
                if score.percentile_range
                else {}
            )
    item, files = table.differences.get(row.name), _get_submission_paths(row)
    items = (table.get_difference(row, name) for name in table.manifest.table.compared_names)
    differences = [_build_comparison_json(difference) for difference in items if difference]
    return {
        "name": row.name,
        "levels": row.ref.levels,
        "unstable": bool(row.unstable_seed_count),
        "metrics": metrics_by_is_class[False],
        "per_class": metrics_by_is_class[True],
        "entered_by_user": row.has_manual_scores,
        "trained_elsewhere": row.imported and row.imported.model_dump(mode="json"),
        "difference": _build_comparison_json(item) if item else None,
        **({"differences": differences} if table.secondary_names else {}),
        "runs": [
            {"id": run.id, "seed": run.seed, "state": status.state, "submission": files.get(run.id)}
            | ({} if run.fold is None else {"fold": run.fold + 1})
            for run, status in row.outcomes.items()
        ],
    }


def _build_comparison_json(item: Comparison) -> Record:
    metadata = {"kind": item.kind, "name": item.name, "against": item.reference_name or None}
    result_fields = asdict(item.test_result) if item.test_result else {}
    return metadata | {"metric": item.metric.name, "estimate": item.estimate} | result_fields
