"""Seeds that another version of a study has a result for, and that its current rows omit."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from statistics import fmean

from detectors.evaluation.protocols import METRICS
from orchestrator.store import Store
from orchestrator.store.manifest import Manifest, RemovedSeed, RowRef, RunRef


def add_removed_seeds(manifest: Manifest, store: Store) -> Manifest:
    """Return `manifest` with the seeds that the stored versions of its study have and it lacks."""
    versions = list(store.list_manifests(manifest.name).values())
    run_ids = {row.name: _collect_run_ids(row, manifest, versions) for row in manifest.rows}
    rows_by_run: dict[str, list[RowRef]] = defaultdict(list)
    for row in manifest.rows:
        for run_id in run_ids[row.name]:
            rows_by_run[run_id].append(row)
    rows_by_name = {row.name: row for row in manifest.rows}
    removed = {(seed.row, seed.run_id): seed for seed in manifest.removed_seeds}
    for version in versions:
        for stored_row in version.rows:
            rows = {r.name: r for run in stored_row.runs for r in rows_by_run.get(run.id, ())}
            if not rows and _has_only_different_seeds(stored_row, rows_by_name, store):
                rows = {stored_row.name: rows_by_name[stored_row.name]}
            for row in rows.values():
                for seed in _list_missing_seeds(row, run_ids[row.name], stored_row, version, store):
                    earlier = removed.get((seed.row, seed.run_id))
                    if not earlier or (earlier.former_scores and not seed.former_scores):
                        removed[seed.row, seed.run_id] = seed
    return manifest.model_copy(update={"removed_seeds": tuple(removed.values())})


def _collect_run_ids(row: RowRef, manifest: Manifest, versions: list[Manifest]) -> set[str]:
    """Return the run ids of `row`, and those that its result files last had on other labels."""
    run_ids = {run.id for run in row.runs}
    if not (current := manifest.imported.get(row.name)):
        return run_ids
    ids_by_labels = {
        stored.data.digest: [
            run.id for run in stored.runs if label.files[run.seed] in current.files
        ]
        for version in versions
        if (label := version.imported.get(row.name))
        for stored in version.rows
        if stored.name == row.name and stored.data.digest != row.data.digest
    }
    return run_ids.union(*ids_by_labels.values())


def _has_only_different_seeds(
    stored_row: RowRef, rows_by_name: dict[str, RowRef], store: Store
) -> bool:
    """Return whether the row of the same name has the settings of `stored_row`, but other seeds."""
    row = rows_by_name.get(stored_row.name)
    if not (row and row.runs and stored_row.runs):
        return False
    first, stored_first = row.runs[0], stored_row.runs[0]
    if first.seed == stored_first.seed:
        return False
    settings = _read_training_settings(first, store)
    return settings is not None and settings == _read_training_settings(stored_first, store)


def _read_training_settings(run: RunRef, store: Store) -> list | None:
    """Return all that the id of `run` covers except its seed, or None if it has not started."""
    run_directory = store.get_run_directory(run.id)
    provenance, config = run_directory.provenance.read(), run_directory.config.read_json()
    if not (provenance and config):
        return None
    schedule = [config["train"][key] for key in ("steps", "lr", "schedule", "warmup", "warmup_lr")]
    return [provenance.setup or config | {"seed": None}, provenance.files, schedule]


def _list_missing_seeds(
    row: RowRef, run_ids: set[str], stored_row: RowRef, version: Manifest, store: Store
) -> Iterator[RemovedSeed]:
    """Yield the seeds of `stored_row` that finished or diverged, and whose runs `row` lacks."""
    missing = {run.seed: run for run in reversed(stored_row.runs) if run.id not in run_ids}
    if not missing:
        return
    scores = dict(_read_seed_scores(stored_row, store))
    has_same_evaluation = stored_row.runs[0].evaluation in {run.evaluation for run in row.runs}
    former_scores = (
        () if has_same_evaluation else tuple(s for s in scores.values() if s is not None)
    )
    imported = version.imported.get(stored_row.name)
    for seed in (seed for seed in scores if seed in missing):
        yield RemovedSeed(
            row=row.name,
            run_id=missing[seed].id,
            label=imported.files[seed].rpartition("/")[2] if imported else f"seed {seed}",
            score=scores[seed],
            former_scores=former_scores,
        )


def _read_seed_scores(row: RowRef, store: Store) -> Iterator[tuple[int, float | None]]:
    """Yield each finished seed with its headline score, and each diverged one with None."""
    for seed, runs in groupby(row.runs, lambda run: run.seed):
        statuses = [store.get_status(run) for run in runs]
        scores = [status.metrics.get(METRICS[row.data.protocol][0]) for status in statuses]
        defined = [score for score in scores if score is not None]
        if any(status.state == "diverged" for status in statuses):
            yield seed, None
        elif len(defined) == len(statuses):
            yield seed, fmean(defined)
