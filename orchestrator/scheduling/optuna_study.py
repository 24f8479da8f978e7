"""Optuna's ask-and-tell interface, which suggests settings and decides when to prune a trial."""

import warnings
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.trial import TrialState
from sqlalchemy import URL

from detectors.base.files import compute_json_digest
from orchestrator.planning.search_row import RowSearchPlan
from orchestrator.scheduling.optuna_internals import FailureAwareTPESampler
from orchestrator.store import Store
from orchestrator.store.databases import rename_corrupt_database
from orchestrator.store.manifest import TrialRef
from orchestrator.study.search_space import Axis, Params
from orchestrator.study.search_spec import Label, SearchSpec

# Optuna has no state for divergence, so each trial also has detsweep's in the attribute `state`.
_OPTUNA_STATES = {
    "running": TrialState.RUNNING,
    "done": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "diverged": TrialState.FAIL,
    "failed": TrialState.FAIL,
}


def get_storage_url(store: Store) -> str:
    """Return the URL of the Optuna database of `store`."""
    return URL.create("sqlite", database=str(store.optuna_database)).render_as_string()


def open_storage(store: Store) -> optuna.storages.BaseStorage:
    """Open the Optuna database of `store`, replacing it if it is corrupt.

    The caller must hold the lock `search-storage`, since concurrent table creation fails.
    """
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
    rename_corrupt_database(store.optuna_database)
    options = {"connect_args": {"timeout": 120}}
    return optuna.storages.RDBStorage(get_storage_url(store), engine_kwargs=options)


class OptunaStudy:
    """One row's Optuna study. The caller must hold the search's lock while using it."""

    def __init__(
        self, row: RowSearchPlan, search: SearchSpec, storage: Any, trials: Sequence[TrialRef]
    ) -> None:
        self._row, self._search, self._storage = row, search, storage
        self._study = self._open_study()
        optuna_trials = self._study.get_trials(deepcopy=False)
        optuna_records = [(t.state, t.params, t.intermediate_values) for t in optuna_trials]
        if optuna_records == [(_OPTUNA_STATES[t.state], t.params, t.scores) for t in trials]:
            running = [trial.number for trial in trials if trial.state == "running"]
            self._running_trials = {number: self._resume_trial(number) for number in running}
        else:  # a command was killed between the two writes, or the database is new
            self._rebuild_study(trials)

    def _open_study(self) -> optuna.Study:
        objectives = self._row.objectives
        study = optuna.create_study(
            storage=self._storage,
            study_name=self._row.initial_state.optuna_study,
            directions=[objective.direction for objective in objectives],
            pruner=self._build_pruner(),
            load_if_exists=True,
        )
        study.set_metric_names([objective.metric for objective in objectives])
        return study

    def _resume_trial(self, number: int) -> optuna.Trial:
        study_id = self._storage.get_study_id_from_name(self._study.study_name)
        trial_id = self._storage.get_trial_id_from_study_id_trial_number(study_id, number)
        return optuna.Trial(self._study, trial_id)

    def _rebuild_study(self, trials: Sequence[TrialRef]) -> None:
        optuna.delete_study(study_name=self._study.study_name, storage=self._storage)
        self._study, self._running_trials = self._open_study(), {}
        for trial in trials:
            self.suggest_params(trial.number, trial.params)
            for step, value in sorted(trial.scores.items()):
                self.should_stop(trial.number, step, value)
            if trial.state != "running":
                self.report_trial(trial)

    def suggest_params(self, number: int, fixed_params: Params | None = None) -> Params:
        """Start trial `number` and return its parameters, which are `fixed_params` if given."""
        if fixed_params is not None:
            self._study.enqueue_trial(fixed_params)
        self._study.sampler = self._build_sampler(number)
        trial = self._running_trials[number] = self._study.ask()
        if self._search.sampler.type == "qmc":
            _ = trial.relative_params  # consume a point even if fixed, or a rebuild would repeat it

        def suggest_value(axis: Axis) -> Label:
            if axis.options:
                return trial.suggest_categorical(axis.key, list(axis.options))
            low, high, step = axis.bounds
            suggest_number: Any = trial.suggest_int if axis.is_integer else trial.suggest_float
            return suggest_number(axis.key, low, high, step=step, log=axis.spec.log)

        return self._row.space.build_point(self._row.row.levels, suggest_value)

    def should_stop(self, number: int, step: int, value: float) -> bool:
        """Report `value` at `step` for trial `number`, and return whether to prune it."""
        self._running_trials[number].report(value, step)
        return self._running_trials[number].should_prune()

    def report_trial(self, trial: TrialRef) -> None:
        """Report the final state and objective values of `trial` to Optuna."""
        optuna_trial = self._running_trials.pop(trial.number)
        run_ids = [run.id for run in trial.runs]
        attributes = {"state": trial.state, "reason": trial.reason, "runs": run_ids}
        for name, value in (attributes | {"steps_spent": trial.steps_spent}).items():
            optuna_trial.set_user_attr(name, value)
        self._study.tell(optuna_trial, trial.values, _OPTUNA_STATES[trial.state])

    def _build_sampler(self, number: int) -> optuna.samplers.BaseSampler:
        """Return a sampler seeded for trial `number`, so a resumed search equals an uninterrupted
        one.
        """
        sampler_spec, seed = (
            self._search.sampler,
            int(compute_json_digest([self._search.seed, number])[:8], 16),
        )
        if sampler_spec.type == "tpe":
            return FailureAwareTPESampler(seed=seed, n_startup_trials=sampler_spec.startup)
        random_sampler = optuna.samplers.RandomSampler(seed)
        if sampler_spec.type == "random":
            return random_sampler
        return optuna.samplers.QMCSampler(
            scramble=True,
            seed=self._search.seed,
            independent_sampler=random_sampler,
            warn_independent_sampling=False,
        )

    def _build_pruner(self) -> optuna.pruners.BasePruner:
        pruner, rungs = self._search.pruner, self._row.rungs
        if not rungs:
            return optuna.pruners.NopPruner()
        if pruner.type == "asha":
            return optuna.pruners.SuccessiveHalvingPruner(rungs[0], pruner.reduction)
        return optuna.pruners.MedianPruner(n_startup_trials=pruner.startup)
