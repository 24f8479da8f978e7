"""The status of each of a study's runs."""

from typing import Any

from orchestrator.store import Store
from orchestrator.store.manifest import EVALUATION_SEPARATOR, DataRef, Manifest, RunRef


def describe_runs(manifest: Manifest, store: Store) -> list[dict[str, Any]]:
    """Return a JSON record for each run. Trials come first, and only they have a `trial` number."""
    statuses = store.get_statuses(manifest.runs)

    def describe_run(run: RunRef, row: str, data: DataRef) -> dict[str, Any]:
        status = statuses[run]
        return {
            "id": run.id,
            "detector": f"{run.id}{EVALUATION_SEPARATOR}{run.evaluation[:8]}",
            "row": row,
            "seed": run.seed,
            "split": data.split,
            "state": status.state,
            "step": status.step,
            "steps": run.steps,
            "reason": status.reason,
            "metrics": status.metrics,
        } | ({} if run.fold is None else {"fold": run.fold + 1})

    def describe_result_file(row: str, run: RunRef) -> dict[str, str]:
        return {"file": manifest.imported[row].files[run.seed]} if row in manifest.imported else {}

    trial_runs = [
        describe_run(run, trial.row, row.data) | {"trial": trial.number, "params": trial.params}
        for row in manifest.searches
        for trial in row.trials
        for run in trial.runs
    ]
    return trial_runs + [
        describe_run(run, row.name, row.data)
        | {"levels": row.levels}
        | describe_result_file(row.name, run)
        for row in manifest.rows
        for run in row.runs
    ]


def list_incomplete_runs(manifest: Manifest, store: Store) -> list[str]:
    """Return a line for each run, trial or search that leaves the study incomplete.

    Pruned and diverged trials are normal in a search, so they are not listed.
    """
    lines = [
        "{row}, seed {seed}: {state}: {reason}".format(**run)
        for run in describe_runs(manifest, store)
        if "trial" not in run and run["state"] != "done"
    ]
    lines += [
        f"{trial.row}, trial {trial.number}: {trial.state}: {trial.reason}"
        for trial in manifest.trials
        if trial.state in ("failed", "running")
    ]
    return lines + [f"{r.row}: no trial gave a result" for r in manifest.searches if not r.best]
