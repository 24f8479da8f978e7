"""A Tune trial's actor: it runs the trial's stages and reports their metrics from the store."""

import pickle
import statistics
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

from ray import tune

from orchestrator.cluster.dispatcher import Dispatcher, StageStatus, get_dispatcher

STAGE_ENDED = "stage_ended"  # a key of each result; False in the reports made during a stage
_REPORT_INTERVAL_SECONDS = 30


class MetricSource(NamedTuple):
    """Where the store has a job's metrics."""

    run_id: str
    evaluation: str
    step: int | None  # None if the job only measures latency
    interim_score_path: str | None  # relative to the store's root


class Trial(tune.Trainable):
    """The dispatcher holds its jobs and their outcomes, so its actor can be reused or lost."""

    def step(self) -> dict[str, Any]:
        """Return when the current stage ends, or after an interval if there is a loss to report."""
        dispatcher = get_dispatcher().with_task_name(self.trial_name)
        while True:
            status = dispatcher.call(Dispatcher.run_stage, self.trial_id, _REPORT_INTERVAL_SECONDS)
            try:
                metrics = _read_stage_metrics(status)
            except Exception:  # a reporting error must not fail the trial
                traceback.print_exc()
                metrics = {}
            if metrics or status.has_ended:
                return metrics | {STAGE_ENDED: status.has_ended}

    def reset_config(self, new_config: dict) -> bool:
        """Return True, so that Tune reuses this actor for another trial."""
        return True


def _read_stage_metrics(status: StageStatus) -> dict[str, float]:
    store_uri, outputs = pickle.loads(status.pickled_outputs)
    scored_outputs = (output for output in outputs if output.step is not None)
    metrics = _average_metrics(
        [_read_metrics(o, store_uri, status.has_ended) for o in scored_outputs]
    )
    if "step" in metrics:
        # Tune's loggers use `timesteps_total` as their x axis.
        metrics["step"] = metrics["timesteps_total"] = round(metrics["step"])
    return metrics


def _read_metrics(output: MetricSource, store_uri: str, has_ended: bool) -> dict[str, float | None]:
    """Return the run's latest losses up to `output.step`, and its scores if the stage has ended."""
    from orchestrator.store import Store

    store = Store(store_uri)
    run_directory = store.get_run_directory(output.run_id)
    run_directory.metric_history.file.invalidate_lookup_cache()
    history = run_directory.metric_history.read()
    curve = history.curve if history else {"step": []}
    row_count = sum(step <= (output.step or 0) for step in curve["step"])
    metrics: dict[str, float | None] = {
        name: column[row_count - 1] for name, column in curve.items() if row_count
    }
    if not has_ended:
        return metrics
    scores = None
    if output.interim_score_path:
        interim_file = store.root / output.interim_score_path
        interim_file.invalidate_lookup_cache()
        scores = interim_file.read_json()
    result_file = run_directory.get_evaluation_directory(output.evaluation).result
    result_file.file.invalidate_lookup_cache()
    if scores is None and (result := result_file.read()):
        scores = result.metrics
    return {**metrics, **scores, "step": output.step} if scores else metrics


def _average_metrics(per_run: Sequence[dict[str, float | None]]) -> dict[str, float]:
    """Return each metric's mean over the runs that define it: a search's trial has one per seed."""
    values: dict[str, list[float]] = {}
    for metrics in per_run:
        for name, value in metrics.items():
            if value is not None:
                values.setdefault(name, []).append(value)
    return {name: statistics.fmean(run_values) for name, run_values in values.items()}
