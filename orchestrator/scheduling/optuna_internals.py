"""All uses of Optuna's private API. tests/test_internals.py reports any that has changed."""

import copy
from typing import Any

import optuna
from optuna.trial import TrialState


class FailureAwareTPESampler(optuna.samplers.TPESampler):
    """A TPE sampler that ranks diverged trials last.

    Plain TPE ignores failed trials, so it would keep sampling settings that diverge.
    """

    def sample_relative(self, study: optuna.Study, *args: Any, **kwargs: Any) -> Any:
        """Sample as TPE does, with diverged trials ranked last."""
        return super().sample_relative(_rank_diverged_last(study), *args, **kwargs)

    def sample_independent(self, study: optuna.Study, *args: Any, **kwargs: Any) -> Any:
        """Sample as TPE does, with diverged trials ranked last."""
        return super().sample_independent(_rank_diverged_last(study), *args, **kwargs)


def _rank_diverged_last(study: optuna.Study) -> optuna.Study:
    """Return a view of `study` with diverged trials as pruned without a score, which TPE ranks
    last.
    """

    def convert_trial(trial: optuna.trial.FrozenTrial) -> optuna.trial.FrozenTrial:
        if trial.user_attrs.get("state") == "diverged":
            trial = copy.copy(trial)
            trial.state, trial.intermediate_values = TrialState.PRUNED, {}
        return trial

    def get_trials(deepcopy: bool = True, states: Any = None, use_cache: bool = False) -> list:
        trials = map(convert_trial, study._get_trials(deepcopy, use_cache=use_cache))
        return [trial for trial in trials if states is None or trial.state in states]

    view = copy.copy(study)
    view._get_trials = get_trials  # type: ignore[method-assign]
    return view
