"""Ranking a row's stored trials. Optuna's database is derived from these records."""

from collections.abc import Iterable, Sequence

from orchestrator.store.manifest import Objective, RowSearch, SearchRef, TrialRef
from orchestrator.study.search_spec import MAX_TRIALS

# Trials that train nothing would never exhaust a budget in device hours.
_MAX_IDLE_TRIALS = 50


def update_search_status(row: RowSearch, search: SearchRef) -> RowSearch:
    """Return a copy of `row` with `best` and `finished` recomputed for the budget of `search`."""
    has_running_trial = any(trial.state == "running" for trial in row.trials)
    best = tuple(trial.number for trial in find_pareto_front(row.trials, search.objectives))
    finished = not has_running_trial and not count_remaining_trials(row.trials, search)
    return row.model_copy(update={"best": best, "finished": finished})


def count_remaining_trials(trials: Sequence[TrialRef], search: SearchRef) -> int:
    """Return an upper bound on the number of trials that `search` may add to `trials`."""
    if search.device_hours and sum(t.device_hours for t in trials) >= search.device_hours:
        return 0
    if search.trials_wanted is None and len(trials) > _MAX_IDLE_TRIALS:
        earlier_runs = {trial.runs for trial in trials[:-_MAX_IDLE_TRIALS]}
        if all(t.runs in earlier_runs or t.state == "failed" for t in trials[-_MAX_IDLE_TRIALS:]):
            return 0
    return max(0, (search.trials_wanted or MAX_TRIALS) - len(trials))


def _get_costs(trial: TrialRef, objectives: Sequence[Objective]) -> list[float]:
    """Return the objective values of `trial`, with signs such that lower is better."""
    pairs = zip(trial.values or (), objectives, strict=True)
    return [-value if objective.direction == "maximize" else value for value, objective in pairs]


def rank_trials(trials: Iterable[TrialRef], objectives: Sequence[Objective]) -> list[TrialRef]:
    """Return the `done` trials, best first, without duplicates. The earlier trial wins a tie."""
    distinct = {trial.runs: trial for trial in reversed(list(trials)) if trial.state == "done"}
    return sorted(
        distinct.values(), key=lambda trial: (_get_costs(trial, objectives), trial.number)
    )


def find_pareto_front(
    trials: Iterable[TrialRef], objectives: Sequence[Objective]
) -> list[TrialRef]:
    """Return the Pareto front for two `objectives`, or only the best trial for one."""
    front: list[TrialRef] = []
    for trial in rank_trials(trials, objectives):
        if not front or _get_costs(trial, objectives)[-1] < _get_costs(front[-1], objectives)[-1]:
            front.append(trial)
    return front
