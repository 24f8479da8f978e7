"""A running trial. Its stages are the pruner's rungs, and each stage has one job per seed."""

import statistics
from pathlib import Path
from typing import Any, Protocol

from detectors.base.errors import InputError
from detectors.engine.schedules import build_phases, sample_schedule
from orchestrator.planning.preflight import Preflight
from orchestrator.planning.search_row import RowSearchPlan
from orchestrator.planning.training_spec import TrainingSpec
from orchestrator.scheduling.jobs import Job, JobOutcome, WorkItem
from orchestrator.scheduling.run_registration import register_run
from orchestrator.store import Store
from orchestrator.store.manifest import RowSearch, TrialRef
from orchestrator.store.plugin_inputs import InputLog
from orchestrator.store.records import Attempt, Latency, MetricHistory, Metrics
from orchestrator.study.table_spec import FLOPS_PER_MAC, SIZE_METRICS, SPEED_METRICS


class SearchState(Protocol):
    """The search that a trial belongs to: each row's trials and Optuna study."""

    progress: dict[RowSearchPlan, RowSearch]
    optuna: dict[RowSearchPlan, Any]

    def save_trial(self, row: RowSearchPlan, record: TrialRef, **changes: Any) -> None:
        """Store the trial `record` of `row`, and apply `changes` to the row's search record."""


class ActiveTrial(WorkItem):
    """The work item of one search trial."""

    runs: list[TrainingSpec]

    def __init__(
        self,
        record: TrialRef,
        row: RowSearchPlan,
        search: SearchState,
        preflight: Preflight,
        store: Store,
    ) -> None:
        self.record, self.trial, self.runs = (
            record,
            record.number,
            row.resolve_trial_runs(record.params),
        )
        self._row, self._search, self._store, self._study = row, search, store, preflight.study
        self._model_stats, self._total_steps = (
            preflight.check_run(self.runs[0]),
            self.runs[0].chain.steps,
        )
        schedule = sample_schedule(build_phases(self.runs[0].config.train), self._total_steps)
        self._update_record(runs=tuple(run.ref for run in self.runs), schedule=schedule)

    def plan_stages(self) -> None:
        """Set `stages` to the jobs that the store lacks scores for. It needs no lock."""
        self.stages = list(filter(None, map(self._list_jobs_for_step, self._remaining_stop_steps)))

    def update_stages(self, outcomes: list[JobOutcome]) -> None:
        """Apply `outcomes`, set the remaining stages and save the trial's record."""
        if not self.record.earlier_attempts:
            self._update_record(
                earlier_attempts=tuple(len(self._read_attempts(run)) for run in self.runs)
            )
        for timed_on in filter(None, (outcome.timed_on for outcome in outcomes)):
            self._require_same_device(timed_on)
        if unsuccessful := [outcome for outcome in outcomes if outcome.state != "done"]:
            worst = min(unsuccessful, key=lambda outcome: outcome.state != "diverged")
            jobs = self._end_trial(worst.state, worst.reason)
        else:
            jobs = self._advance_trial()
        later_stages = (
            self._list_jobs_for_step(step)
            for step in self._remaining_stop_steps
            if step > jobs[0].target_step
        )
        self.stages = [jobs, *later_stages] if jobs else []
        self._update_cost()
        self._share_inputs_with_search()
        self._search.save_trial(self._row, self.record)

    def _share_inputs_with_search(self) -> None:
        """Record the trial's plugin inputs for a probe too.

        A search's id is made from its probes' run ids. So an edit of any trial's input starts a
        new search, and no value of this one is reused.
        """
        probes = (runs[0].setup.inputs for runs in self._row.probe_runs)
        source, target = self.runs[0].setup.inputs, next(filter(None, probes), None)
        if source and target and source != target:
            directory = Path(target.planned.directory) if target.planned.directory else None
            accesses = InputLog(self._store, source).read_accesses(directory)
            InputLog(self._store, target).append(accesses, directory)

    @property
    def _remaining_stop_steps(self) -> list[int]:
        """The steps of the remaining rungs, then the final step."""
        last_scored_step = max(self.record.scores, default=0)
        return [
            *(rung for rung in self._row.rungs if last_scored_step < rung < self._total_steps),
            self._total_steps,
        ]

    @property
    def _timed_on(self) -> str | None:
        return self._search.progress[self._row].timed_on

    def _update_record(self, **changes: Any) -> None:
        self.record = self.record.model_copy(update=changes)

    def _require_same_device(self, timed_on: str) -> None:
        """Record the device `timed_on`, or raise InputError if the search has used another.

        Latencies from two devices would rank the devices, and not the trials.
        """
        if self._timed_on not in (None, timed_on):
            raise InputError(
                f"this search is timed on {self._timed_on}, but a worker here has {timed_on}. "
                "Resume on that device, or rename the study to start a new search, which reuses "
                "the trained runs",
                "search.objective",
            )
        self._search.save_trial(self._row, self.record, timed_on=timed_on)

    def _advance_trial(self) -> list[Job]:
        """Advance the trial through the stored scores. Return its next jobs, or none if it ends."""
        for status in (self._store.get_status(run.ref) for run in self.runs):
            if status.state == "diverged":
                return self._end_trial("diverged", status.reason or "diverged")
        metrics, optuna = (
            [objective.metric for objective in self._row.objectives],
            self._search.optuna[self._row],
        )
        is_trained = all(map(self._is_trained, self.runs))  # then pruning it would save nothing
        for step in self._remaining_stop_steps[:-1]:
            if (jobs := self._list_jobs_for_step(step)) and not is_trained:
                return jobs
            if (value := self._compute_objective_value(metrics[0], step)) is not None:
                self._update_record(scores=self.record.scores | {step: value})
                if optuna.should_stop(self.trial, step, value) and not is_trained:
                    return self._end_trial("pruned", f"{metrics[0]} lagged at step {step:,}")
        if jobs := self._list_jobs_for_step(self._total_steps):
            return jobs
        if self._needs_latency():
            return [
                self._build_job(
                    self.runs[0], self._total_steps, time_only=True, timed_on=self._timed_on
                )
            ]
        values = tuple(
            self._compute_objective_value(metric, self._total_steps) for metric in metrics
        )
        if None in values:
            reason = f"{metrics[values.index(None)]} is undefined on the search's split"
            return self._end_trial("failed", reason)
        self._update_record(values=values)
        return self._end_trial("done", None)

    def _build_job(self, run: TrainingSpec, target_step: int, **options: Any) -> Job:
        options["search_parameters"] = self.record.params
        return Job(self._study.spec.name, run, self._model_stats, target_step, **options)

    def _list_jobs_for_step(self, step: int) -> list[Job]:
        """Return a job for each run that has no stored score at `step`."""
        first = self.runs[0]
        branches = self._row.find_branch_steps(self.record.params, first)
        # Another search may have deleted the weights that this one needs to measure latency.
        is_timed = step == self._total_steps and self._needs_latency()
        runs_without_weights = (
            [first]
            if is_timed and not self._store.get_run_directory(first.id).has_weights()
            else []
        )
        pending_runs = (
            run
            for run in self.runs
            if self._read_metrics(run, step) is None or run in runs_without_weights
        )
        return [self._build_job(run, step, branches=branches) for run in pending_runs]

    def _is_trained(self, run: TrainingSpec) -> bool:
        is_scored = self._store.get_evaluation_directory(run.ref).result.exists()
        return is_scored or self._store.get_run_directory(run.id).weights.exists()

    def _read_metrics(self, run: TrainingSpec, step: int) -> Metrics | None:
        if step < self._total_steps:
            return self._store.get_score_file(run.chain, run.evaluation, step).read_json()
        result = self._store.get_evaluation_directory(run.ref).result.read()
        return result.metrics if result else None

    def _read_latency(self) -> Latency | None:
        """Return the stored latency of the first run, since latency does not depend on the seed."""
        return self._store.get_evaluation_directory(self.runs[0].ref).read_latency(self._timed_on)

    def _needs_latency(self) -> bool:
        is_timed = any(objective.metric in SPEED_METRICS for objective in self._row.objectives)
        return is_timed and not self._read_latency()

    def _compute_objective_value(self, metric: str, step: int) -> float | None:
        """Return the mean of `metric` over the seeds at `step`, or None if it is undefined or
        unknown.
        """
        if metric == "flops":
            return float(FLOPS_PER_MAC * self._model_stats.macs)
        if metric in SIZE_METRICS:
            return float(getattr(self._model_stats, metric))
        if metric in SPEED_METRICS:
            return latency.get_value(metric) if (latency := self._read_latency()) else None
        values: list[Any] = [(self._read_metrics(run, step) or {}).get(metric) for run in self.runs]
        return None if None in values else statistics.fmean(values)

    def _read_attempts(self, run: TrainingSpec) -> list[Attempt]:
        provenance = self._store.get_run_directory(run.id).provenance.read()
        return provenance.attempts if provenance else []

    def _update_cost(self) -> None:
        pairs = zip(self.runs, self.record.earlier_attempts, strict=True)
        new_attempts = [
            attempt
            for run, earlier_count in pairs
            for attempt in self._read_attempts(run)[earlier_count:]
        ]
        seconds = sum(attempt.seconds * attempt.workers for attempt in new_attempts)
        hours = seconds * self._study.resources.devices_per_worker / 3600
        self._update_record(
            steps_spent=sum(attempt.steps_trained for attempt in new_attempts), device_hours=hours
        )

    def _end_trial(self, state: str, reason: str | None) -> list[Job]:
        self._update_record(state=state, reason=reason)
        # If one seed diverged or failed, the other seeds are recorded as pruned.
        run_reason = reason if state == "pruned" else f"another seed of its trial {state}"
        step = max(self.record.scores, default=0)
        if state == "done":
            return []
        for run in self.runs:
            run_directory = self._store.get_run_directory(run.id)
            run_state = run_directory.read_state()
            if not self._is_trained(run) and run_state.state not in ("diverged", "failed"):
                register_run(self._build_job(run, step), self._store, self.trial)
                if run_state.step < step:
                    run_directory.metric_history.write(self._build_inherited_history(run, step))
                run_directory.write_state("pruned", max(step, run_state.step), run_reason)
        return []

    def _build_inherited_history(self, run: TrainingSpec, step: int) -> MetricHistory:
        """Return the history of `run` up to `step`, copied from the trial that trained it."""
        scores = self._store.read_interim_scores(run.chain, run.evaluation)
        history = MetricHistory(
            scores={
                run.evaluation: {
                    score_step: m for score_step, m in scores.items() if score_step <= step
                }
            }
        )
        trials = self._search.progress[self._row].trials
        matching_trials = [t for t in trials if t.scores.get(step) == self.record.scores[step]]
        for ref in (ref for trial in matching_trials for ref in trial.runs):
            is_on_chain = any(
                run.chain.contains_checkpoint(n, step) and step <= end
                for n, _, end in ref.stretches
            )
            if is_on_chain and (
                source_history := self._store.get_run_directory(ref.id).metric_history.read()
            ):
                row_count = sum(logged_step <= step for logged_step in source_history.curve["step"])
                history.curve = {
                    name: column[:row_count] for name, column in source_history.curve.items()
                }
                break
        return history
