"""A paper's published results, and whether the measured results are comparable with them."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatch

from orchestrator.analysis.scores import RowResults
from orchestrator.store.manifest import Manifest
from orchestrator.study.table_spec import PublishedSpec

# Overrides of these keys do not change the paper's experiment.
_NEUTRAL_KEY_PATTERNS = (
    *("name", "description", "seeds*", "table*", "resources*", "keep_gb", "loggers*"),
    *("data.path", "data.images", "data.format"),
    *("train.compile", "train.log_every", "train.checkpoint*"),
    *("eval.every", "eval.errors", "eval.coco_backend"),
)
# Releases of a dataset differ in whether images without objects are counted.
_TRAINING_SET_TOLERANCE = 0.02
_COLUMN_BY_METRIC = {"latency_ms": "time_ms"}


@dataclass(frozen=True, eq=False)
class PublishedRow:
    """One row of the paper's table. Values are the printed text, with accuracies in percent."""

    labels: dict[str, str]
    metric_values: dict[str, str]  # by metric
    class_values: dict[str, str]
    derived_metrics: frozenset[str]  # whose values were computed from a printed gain


@dataclass(frozen=True)
class PublishedTable:
    """The rows of a paper's table, and the one that corresponds to each study row."""

    source: str
    note: str
    rows: list[PublishedRow]
    by_row_name: dict[str, PublishedRow]
    caveat: str | None  # why the measured values are not comparable with these


def load_published_table(manifest: Manifest, rows: Sequence[RowResults]) -> PublishedTable | None:
    """Return the table that `table.published` selects, or None if it is not set."""
    if not (spec := manifest.table.published):
        return None
    raw_rows = spec.read_records()
    published_rows = [_parse_published_row(raw_row, spec, manifest) for raw_row in raw_rows]
    by_row_name = {
        row.name: published_rows[raw_rows.index(raw_row)]
        for row in rows
        for raw_row in spec.select_records(row.name, raw_rows)
    }
    reasons = "; ".join(_list_deviations(manifest, rows, spec))
    caveat = f"Not comparable with the published figures: {reasons}." if reasons else None
    return PublishedTable(spec.source, spec.note, published_rows, by_row_name, caveat)


def _parse_published_row(
    raw_row: dict[str, str], spec: PublishedSpec, manifest: Manifest
) -> PublishedRow:
    columns = {name: _COLUMN_BY_METRIC.get(name, name.lower()) for name in manifest.table.metrics}
    # In a file with per-class values, their columns follow the mAP column.
    classes = list(raw_row)[list(raw_row).index("map") + 1 :] if "person" in raw_row else []
    return PublishedRow(
        labels={name: raw_row[name] for name in spec.labels},
        metric_values={name: raw_row[key] for name, key in columns.items() if raw_row.get(key)},
        class_values={name: raw_row[name] for name in classes if manifest.table.per_class},
        derived_metrics=frozenset(
            name for name, key in columns.items() if raw_row.get(f"{key}_derived") == "1"
        ),
    )


def _list_deviations(
    manifest: Manifest, rows: Sequence[RowResults], spec: PublishedSpec
) -> list[str]:
    """Return the ways in which the study differs from the paper's experiment."""
    deviations = [f"this is a reduced form, with {spec.reduced}"] if spec.reduced else []
    # Scoring pretrained weights requires `init`, and does not depend on the training set.
    is_trained = any(run.steps for row in manifest.rows for run in row.runs)
    neutral_patterns = _NEUTRAL_KEY_PATTERNS if is_trained else (*_NEUTRAL_KEY_PATTERNS, "init")
    if manifest.scale != 1:
        deviations.append(f"training is scaled by {manifest.scale:g}")
    keys = (*manifest.overridden, *manifest.edited_keys)
    unpublished_keys = [key for key in keys if key not in manifest.as_published]
    changed_keys = [
        key
        for key in unpublished_keys
        if not any(fnmatch(key, pattern) for pattern in neutral_patterns)
    ]
    if changed_keys:
        deviations.append(f"settings differ ({', '.join(dict.fromkeys(changed_keys))})")
    for row in rows:
        if (protocol := row.ref.data.protocol) != spec.protocol:
            deviations.append(f"the protocol is {protocol}, not {spec.protocol}")
        for result in row.finished_results.values():
            if (test_image_count := result.data.images) != spec.test_images:
                deviations.append(
                    f"tested on {test_image_count:,} images, not {spec.test_images:,}"
                )
            train_image_count = is_trained and result.train_images
            if (
                train_image_count
                and abs(train_image_count / spec.train_images - 1) > _TRAINING_SET_TOLERANCE
            ):
                deviations.append(
                    f"trained on {train_image_count:,} images, not {spec.train_images:,}"
                )
    return list(dict.fromkeys(deviations))
