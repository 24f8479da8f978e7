"""The job source of a search: Optuna suggests trials, and then the best are retrained."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from detectors.base.errors import InputError
from orchestrator.planning.plan import Plan
from orchestrator.planning.preflight import Preflight
from orchestrator.planning.search_plan import SearchPlan
from orchestrator.planning.search_row import RowSearchPlan
from orchestrator.scheduling.active_trial import ActiveTrial
from orchestrator.scheduling.designs import DesignJobSource
from orchestrator.scheduling.jobs import JobSource, WorkItem
from orchestrator.store import Store
from orchestrator.store.databases import is_database_intact
from orchestrator.store.manifest import RowSearch, TrialRef
from orchestrator.store.trials import count_remaining_trials, rank_trials, update_search_status

if TYPE_CHECKING:
    from orchestrator.scheduling.optuna_study import OptunaStudy


class SearchJobSource(JobSource):
    """The trials of a search.

    One command at a time runs them; others wait, then do what remains.
    """

    def __init__(self, plan: SearchPlan, preflight: Preflight, store: Store) -> None:
        preflight.check_runs(plan.sample_runs)
        self._plan, self._preflight, self._store = plan, preflight, store
        self._lock_names = sorted(f"search-{row.id}" for row in plan.row_plans)
        self.optuna: dict[RowSearchPlan, OptunaStudy] = {}
        self.pending_work = []
        self._read_progress()

    @property
    def remaining_job_count(self) -> int:
        rows = self.progress.values()
        running_count = sum(trial.state == "running" for row in rows for trial in row.trials)
        unstarted_count = sum(count_remaining_trials(row.trials, self._plan.ref) for row in rows)
        return (running_count + unstarted_count) * len(self._plan.study.spec.all_seeds)

    def iterate_candidates(self, running_count: int) -> Iterator[WorkItem]:
        """Yield the active trials, then new ones, each in the row that has the fewest trials."""
        if not (self.optuna or self._try_acquire_search()):
            return
        yield from list(self.pending_work)
        # Sampling far ahead of the results would leave the sampler nothing to learn from.
        while len(self.pending_work) <= 2 * running_count + 1:
            rows = self.progress.items()
            trial_counts = {
                r: len(p.trials)
                for r, p in rows
                if count_remaining_trials(p.trials, self._plan.ref)
            }
            if not trial_counts:
                return
            row, number = min(trial_counts.items(), key=lambda item: item[1])
            params = self.optuna[row].suggest_params(number, None if number else row.first_params)
            if trial := self._start_trial(
                row, TrialRef(number=number, row=row.row.name, params=params)
            ):
                yield trial

    def list_evictable_runs(self) -> list[str]:
        """Return the runs that this search trained and that are not among its best, worst first."""
        order = []
        for row in self.progress.values():
            for rank, trial in enumerate(rank_trials(row.trials, self._plan.ref.objectives)):
                if trial.number not in row.best and trial.steps_spent:
                    order += [(-rank, run.id) for run in trial.runs]
        return [run_id for _, run_id in sorted(order)]

    def create_next_source(self) -> JobSource:
        """Release the search's locks, and return the source that retrains the best settings."""
        if self.optuna:
            for name in self._lock_names:
                self._store.locks.release(name)
        plan, progress = self._plan, list(self.progress.values())
        rows = [
            runs for retrained_rows in plan.plan_retraining(progress) for runs in retrained_rows
        ]
        # The best trials have results, so they get jobs only if their weights are missing.
        runs = {
            run.ref: run for run in Plan(plan.resolver, rows).runs + plan.list_best_runs(progress)
        }
        return DesignJobSource([*runs.values()], [r[0] for r in rows], self._preflight, self._store)

    def restore_derived_data(self) -> None:
        """Rebuild the Optuna database from the stored trials if it is missing or corrupt."""
        if not is_database_intact(self._store.optuna_database):
            self._try_acquire_search()
            self._store.locks.close()

    def save_trial(self, row: RowSearchPlan, record: TrialRef, **changes: Any) -> None:
        """Store the trial `record` of `row`, and apply `changes` to the row's search record."""
        if record.state != "running":
            self.optuna[row].report_trial(record)
        previous, index = self.progress[row], record.number
        changes["trials"] = (*previous.trials[:index], record, *previous.trials[index + 1 :])
        self.progress[row] = update_search_status(
            previous.model_copy(update=changes), self._plan.ref
        )
        if self.progress[row] != previous:
            self._store.get_search_file(row.id).write(self.progress[row])
            self._write_manifest()

    def _write_manifest(self) -> None:
        manifest = self._plan.build_progress_manifest(list(self.progress.values()))
        self._store.write_manifest(manifest, self._plan.key)

    def _read_progress(self) -> None:
        rows = map(self._reopen_failed_trials, self._plan.load_progress(self._store))
        self.progress = dict(zip(self._plan.row_plans, rows, strict=True))

    def _reopen_failed_trials(self, row: RowSearch) -> RowSearch:
        """Return `row` with its failed trials running, since a new command retries failed runs."""
        failed_numbers = {
            trial.number for trial in row.trials if trial.state == "failed" and trial.runs
        }
        reset_fields = {"state": "running", "reason": None, "values": None}
        trials = (
            t.model_copy(update=reset_fields) if t.number in failed_numbers else t
            for t in row.trials
        )
        return update_search_status(row.model_copy(update={"trials": (*trials,)}), self._plan.ref)

    def _try_acquire_search(self) -> bool:
        """Lock the search, open its Optuna studies and resume its trials.

        Return False if it is locked.
        """
        from orchestrator.scheduling.optuna_study import OptunaStudy, open_storage  # slow to import

        if not self._store.locks.try_acquire_all([*self._lock_names, "search-storage"]):
            return False
        storage = open_storage(self._store)
        self._store.locks.release("search-storage")
        self._read_progress()
        for row, search in list(self.progress.items()):
            self.optuna[row] = OptunaStudy(row, self._plan.search, storage, search.trials)
            for record in (record for record in search.trials if record.state == "running"):
                self._start_trial(row, record)
        self._write_manifest()
        return True

    def _start_trial(self, row: RowSearchPlan, record: TrialRef) -> ActiveTrial | None:
        """Return the work item of `record`, or None if its combination of settings is invalid."""
        try:
            trial = ActiveTrial(record, row, self, self._preflight, self._store)
        except InputError as error:
            failure_fields = {"state": "failed", "reason": str(error), "runs": ()}
            self.save_trial(row, record.model_copy(update=failure_fields))
            return None
        self.pending_work.append(trial)
        self.save_trial(row, trial.record)
        trial.plan_stages()
        return trial
