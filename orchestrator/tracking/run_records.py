"""Pure functions that build the params, tags and metrics that MLflow should have for a run."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

from detectors.base.files import compute_json_digest
from orchestrator.store.manifest import DataRef
from orchestrator.store.records import (
    ImportRecord,
    MetricHistory,
    Metrics,
    Provenance,
    Result,
    RunState,
)
from orchestrator.study.table_spec import SIZE_METRICS

MAX_NAME_LENGTH = 200
NAME_TAG, PARENT_TAG, NOTE_TAG = "mlflow.runName", "mlflow.parentRunId", "mlflow.note.content"
CURRENT_TAG = "detsweep.current"
PERCENT_TAG_SUFFIX = " in percent"  # ends the key of a tag that has a score as the table prints it
REDUCED_RUN_SUFFIX = " [rehearsal]"
EXTERNAL_RUN_TAGS = {
    "detsweep.trained_elsewhere": "scored here; metrics under given/ were typed in"
}
_THROUGHPUT_FIELDS = {"images_per_second", "input_wait_share"}
_MLFLOW_STATUSES = {
    "running": "RUNNING",
    "done": "FINISHED",
    "diverged": "FAILED",
    "failed": "FAILED",
}


@dataclass(frozen=True)
class RunRecord:
    """The desired content of one MLflow run. With no `status`, it only adds to a training run's."""

    key: str = ""  # empty for a training run, which is identified by its run id
    name: str = ""
    status: str | None = None
    data: DataRef | None = None
    params: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    curves: dict[str, dict[int, float]] = field(default_factory=dict)  # by name and step
    started: float | None = None  # None: now
    ended: float | None = None

    @property
    def digest(self) -> str:
        """A digest of the record's key, name, status, params, metrics and tags."""
        field_names = ("key", "name", "status", "params", "metrics", "tags")
        return compute_json_digest(
            {name: getattr(self, name) for name in field_names} | {"data": None}
        )

    def with_tags(self, tags: dict[str, str]) -> Self:
        """Return a copy that also has `tags`."""
        return replace(self, tags=self.tags | tags)


def build_training_record(
    config: dict[str, Any],
    provenance: Provenance,
    state: RunState,
    history: MetricHistory | None,
    results: dict[str, Result],
) -> RunRecord:
    """Return the record of a run that detsweep trained. `results` are by evaluation key."""
    tags = provenance.model_dump(
        include={"study", "row", "data_digest", "training_version", "evaluation"}
    )
    tags |= {"state": state.state, "reason": state.reason or ""}
    if provenance.attempts:
        attempt = provenance.attempts[-1]
        tags |= attempt.model_dump(include={"device", "host", "workers", "threads"})
        tags |= {f"version.{name}": version for name, version in attempt.versions.items()}
    curves = _build_curves(
        history or MetricHistory(), results, config["train"]["steps"], provenance.evaluation
    )
    # Only once there is a result: these values change until then, and a step is logged only once.
    if results:
        for attempt in provenance.attempts:
            for name, value in attempt.model_dump(
                include=_THROUGHPUT_FIELDS, exclude_none=True
            ).items():
                curves[name][config["train"]["steps"]] = value
    return RunRecord(
        name=format_run_name(provenance.row, f"seed {config['seed']}"),
        status=_MLFLOW_STATUSES.get(state.state, "KILLED"),
        params=dict(_flatten_params(config, "")) | build_factor_params(provenance.levels),
        tags=_build_run_tags(tags, results),
        curves=curves,
        started=provenance.started,
        # So that its duration in MLflow is its training time, even if it is resumed or rescored.
        ended=provenance.started + sum(attempt.seconds for attempt in provenance.attempts),
    )


def build_imported_record(
    record: ImportRecord, state: RunState, results: dict[str, Result]
) -> RunRecord:
    """Return the record of a result file or a run of a runner plugin."""
    tags = record.model_dump(include={"study", "row", "evaluation"})
    tags |= {"state": state.state, "reason": state.reason or ""}
    return RunRecord(
        name=format_run_name(record.row, f"seed {record.seed}"),
        status=_MLFLOW_STATUSES.get(state.state, "KILLED"),
        params=dict(_flatten_params(record.settings, "")) | build_factor_params(record.levels),
        tags=_build_run_tags(tags, results) | ({} if record.runner else EXTERNAL_RUN_TAGS),
        curves=_build_curves(MetricHistory(), results, 0, record.evaluation),
        started=record.started,
        ended=max(record.started, state.time or 0),
    )


def format_run_name(row: str, label: str) -> str:
    """Return an MLflow run name. The seed's `label` is first, since the UI truncates long names."""
    return f"{label}: {row[:MAX_NAME_LENGTH]}"


def _build_run_tags(tags: dict[str, Any], results: dict[str, Result]) -> dict[str, str]:
    scored_on = {
        f"evaluation.{key}": "{name} {split}, {protocol}".format(**vars(result.data))
        for key, result in results.items()
    }
    return {f"detsweep.{key}": str(value) for key, value in (tags | scored_on).items()}


def escape_key(text: str) -> str:
    """Escape the characters that MLflow rejects in a key. Distinct texts get distinct keys."""
    key = re.sub(r"[^\w\- ]", lambda match: f"_{ord(match[0]):x}_", text)
    escapes = (chr(int(digits, 16)) for digits in re.findall(r"_([0-9a-f]{1,5})(?=_)", text))
    is_ambiguous = any(c.isprintable() and not re.fullmatch(r"[\w\- ]", c) for c in escapes)
    if is_ambiguous or len(key) > MAX_NAME_LENGTH:
        return f"{key[: MAX_NAME_LENGTH - 17]}-{compute_json_digest(text)}"
    return key


def build_factor_params(levels: dict[str, str]) -> dict[str, str]:
    """Return `levels` as params, keyed by factor name.

    Only a factor named `seed` needs a prefix, since every other setting has a dot in its key.
    """
    return {"factor.seed" if name == "seed" else escape_key(name): v for name, v in levels.items()}


def _flatten_params(mapping: dict[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for name, value in mapping.items():
        if isinstance(value, dict):
            yield from _flatten_params(value, f"{prefix}{escape_key(name)}.")
        else:
            yield prefix + escape_key(name), value if isinstance(value, str) else json.dumps(value)


def _build_curves(
    history: MetricHistory, results: dict[str, Result], final_step: int, primary_evaluation: str
) -> dict[str, dict[int, float]]:
    """Return each metric's values by step. Evaluations other than the primary one are prefixed.

    MLflow shows a metric's last value as the run's, so interim scores are logged only under
    `interim/` until the final score exists.
    """
    curves: dict[str, dict[int, float]] = defaultdict(dict)

    def add_metrics(evaluation: str, step: int, metrics: Metrics, prefix: str = "") -> None:
        prefix += "" if evaluation == primary_evaluation else f"{evaluation}/"
        for name, value in metrics.items():
            if value is not None:
                curves[prefix + name][step] = value

    curve = history.curve
    for name in curve.keys() - {"step"}:
        curves[escape_key(name)] = dict(zip(map(int, curve["step"]), curve[name], strict=True))
    for evaluation, scores in history.scores.items():
        for step, metrics in scores.items():
            add_metrics(evaluation, step, metrics, "interim/")
            if evaluation in results:
                add_metrics(evaluation, step, metrics)
    for evaluation, result in results.items():
        classes = {f"class/{escape_key(name)}": value for name, value in result.per_class.items()}
        add_metrics(
            evaluation,
            final_step,
            result.metrics | classes | result.model_dump(include={*SIZE_METRICS}),
        )
    return curves
