"""`load_results`: all the I/O behind a study's tables and MLflow rows."""

from collections.abc import Mapping, Sequence
from itertools import islice
from types import MappingProxyType

from detectors.base.errors import InputError, format_suggestion
from orchestrator.analysis.comparisons import compare_rows
from orchestrator.analysis.metric_selection import list_compared_metrics, list_metrics
from orchestrator.analysis.references import select_references
from orchestrator.analysis.scores import RowResults, RunOutcome
from orchestrator.results.caveats import collect_caveats
from orchestrator.results.model import RunSummary, StudyResults
from orchestrator.results.published import load_published_table
from orchestrator.results.row_loader import load_rows, make_resample_reader
from orchestrator.store import Store
from orchestrator.store.manifest import Manifest, RunRef
from orchestrator.store.seed_history import add_removed_seeds

_MAX_SUMMARIZED_RUNS = 300


def load_results(
    store: Store,
    study: str | Manifest,
    *,
    with_comparisons: bool = True,
    with_run_summary: bool = True,
    with_trial_outcomes: bool = False,
    with_speed: bool = False,
) -> StudyResults:
    """Load a manifest's results, or those of the last version that was run under a name.

    `with_speed` reads latencies even if the table has no column for them.
    """
    manifest = _find_last_version(store, study) if isinstance(study, str) else study
    manifest = add_removed_seeds(manifest, store)
    rows = load_rows(store, manifest, with_speed=with_speed or manifest.table.shows_speed)
    if manifest.search and not any(row.ref.runs for row in rows):
        rows = ()
    metrics = list_metrics(manifest, rows)
    compared = list_compared_metrics(manifest, rows, metrics)
    published_table, read_resamples = (
        load_published_table(manifest, rows),
        make_resample_reader(store),
    )
    return StudyResults(
        manifest=manifest,
        rows=rows,
        metrics=tuple(metrics),
        compared_metrics=tuple(compared),
        references=MappingProxyType(select_references(manifest, rows)),
        comparisons=compare_rows(manifest, rows, compared, read_resamples)
        if with_comparisons
        else None,
        caveats=collect_caveats(manifest, rows, published_table),
        published_table=published_table,
        run_summary=_load_run_summary(store, rows) if with_run_summary else None,
        trial_outcomes=_load_trial_outcomes(store, manifest) if with_trial_outcomes else None,
    )


def _find_last_version(store: Store, name: str) -> Manifest:
    if versions := list(store.list_manifests(name).values()):
        return versions[-1]
    names = dict.fromkeys(manifest.name for manifest in store.list_manifests().values())
    raise InputError(f"has no study '{name}'; {format_suggestion(name, names)}", source=store.root)


def _load_run_summary(store: Store, rows: Sequence[RowResults]) -> RunSummary:
    configs_and_runs = (
        (config["train"], runs)
        for runs in (list(row.finished_results) for row in rows)
        if runs and (config := store.get_run_directory(runs[0].id).config.read_json())
    )
    sample = list(islice(configs_and_runs, _MAX_SUMMARIZED_RUNS))
    runs = [run for _, row_runs in sample for run in row_runs][:_MAX_SUMMARIZED_RUNS]
    records = filter(None, (store.get_run_directory(run.id).provenance.read() for run in runs))
    origins = {
        row.name: store.get_run_directory(row.ref.runs[0].id).imported.read()
        for row in rows
        if row.ref.runs
    }
    return RunSummary(
        runner_types={name: item.file for name, item in origins.items() if item and item.runner},
        train_configs=tuple(MappingProxyType(config) for config, _ in sample),
        attempts=tuple(attempt for record in records for attempt in record.attempts),
    )


def _load_trial_outcomes(store: Store, manifest: Manifest) -> Mapping[RunRef, RunOutcome]:
    runs = [run for trial in manifest.trials for run in trial.runs]
    statuses = store.get_statuses(runs) if runs else {}
    outcomes = {
        run: RunOutcome(status.state, status.result, run.label) for run, status in statuses.items()
    }
    return MappingProxyType(outcomes)
