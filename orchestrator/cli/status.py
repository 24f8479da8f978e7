"""`detsweep status`: the state of a study's runs."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from orchestrator.api import StudyFile, load_manifest_and_store
from orchestrator.cli import options


def show_status(
    study: options.StudyOrArchive,
    overrides: options.Overrides = None,
    scale: options.Scale = 1.0,
    store_location: options.StoreLocation = options.DEFAULT_STORE,
    as_json: options.AsJson = False,
) -> None:
    """Show each run's state, step and score, or the reason why it failed."""
    from orchestrator.store.records import format_headline_metric
    from orchestrator.store.status import describe_runs

    study_file = StudyFile(study, tuple(overrides or ()), scale)
    manifest, store = load_manifest_and_store(study_file, store_location)
    runs = describe_runs(manifest, store)
    search = manifest.search
    if as_json:
        trials = {"search": search.model_dump(mode="json")} if search else {}
        options.print_json({"study": manifest.name, "runs": runs} | trials)
        return
    evaluation_counts = Counter(
        run_id for run_id, _ in {(run["id"], run["detector"]) for run in runs}
    )
    lines = [
        [
            run["id" if evaluation_counts[run["id"]] == 1 else "detector"],
            format_run_label(run),
            run["seed"],
            run["state"],
            "elsewhere" if "file" in run else "{step}/{steps}".format(**run),
            format_headline_metric(run["metrics"]) or run["reason"] or "",
        ]
        for run in runs
    ]
    if lines:
        print_rows(lines, ["run", "row", "seed", "state", "step", ""])
        print("Runs: " + _format_state_counts(run["state"] for run in runs))
    for row in manifest.searches:
        budget_note = f" of {search.trials_wanted:,}" if search and search.trials_wanted else ""
        states = _format_state_counts(
            trial.state.replace("running", "open") for trial in row.trials
        )
        print(f"{row.row}: {len(row.trials):,}{budget_note} trials{states and f' ({states})'}")
        for trial in (row.trials[number] for number in row.best):
            params = ", ".join(f"{key}={value}" for key, value in trial.params.items())
            print(f"  best on '{row.data.split}': trial {trial.number}, {params}")


def print_rows(rows: list[list[Any]], headers: list[str]) -> None:
    """Print `rows` as an aligned text table, followed by a blank line."""
    from tabulate import tabulate

    print(tabulate(rows, headers, disable_numparse=True), end="\n\n")


def format_run_label(run: dict[str, Any]) -> str:
    """Return the row name of a `run` record, with its trial and fold if it has them."""
    return run["row"] + "".join(f", {key} {run[key]}" for key in ("trial", "fold") if key in run)


def _format_state_counts(states: Iterable[str]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in Counter(states).items())
