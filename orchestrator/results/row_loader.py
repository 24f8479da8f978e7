"""Reads each row's outcomes and scores from the store."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from types import MappingProxyType

from orchestrator.analysis.comparisons import ResampleReader
from orchestrator.analysis.keys import MetricKey, RowKey
from orchestrator.analysis.scores import RowResults, RunOutcome, Score
from orchestrator.store import RunStatus, Store
from orchestrator.store.manifest import Manifest, RowRef, RunRef
from orchestrator.store.matches import read_resampled
from orchestrator.store.records import CLASS_PREFIX, Latency, Result
from orchestrator.study import table_spec


def make_resample_reader(store: Store) -> ResampleReader:
    """Return a memoized reader of the resampled scores in `store`."""
    return cache(
        lambda run, *scoring: read_resampled(store.get_evaluation_directory(run), *scoring)
    )


def load_rows(store: Store, manifest: Manifest, *, with_speed: bool) -> tuple[RowResults, ...]:
    """Load the results of each row of `manifest`.

    Latencies are read only if `with_speed` is set.
    """
    statuses = store.get_statuses([run for row in manifest.rows for run in row.runs])
    contexts, weights_ids = _make_context_names(manifest.rows), _identify_weights(statuses, store)
    rows, latency_by_network = [], dict[tuple[str, str], Latency]()
    for row in manifest.rows:
        name, suffix = contexts[row.data.digest, row.data.protocol, row.dataset]
        key, imported = RowKey(row.method, row.dataset), manifest.imported.get(row.name)
        outcomes = {
            run: RunOutcome(
                state=statuses[run].state,
                result=statuses[run].result,
                label=imported.files[run.seed] if imported else run.label,
                weights_id=weights_ids.get(run),
                submission_path=_get_submission_path(store, run, statuses[run].result),
            )
            for run in row.runs
        }
        scores = _read_scores(store, key, outcomes, name + suffix)
        for cost, value in imported.given.items() if imported else ():
            device = imported.timed_on if imported and cost in table_spec.SPEED_METRICS else ""
            metric, values = MetricKey(cost, context=device), MappingProxyType({row.runs[0]: value})
            scores[metric] = Score(key, metric, values, is_user_supplied=True)
        if with_speed:
            finished = [run for run in row.runs if statuses[run].result]
            scores |= _read_speeds(store, key, finished, latency_by_network)
        rows.append(
            RowResults(
                ref=row,
                context=name + suffix,
                context_suffix=suffix,
                outcomes=MappingProxyType(outcomes),
                scores=MappingProxyType(scores),
                imported=imported,
                user_device=imported.timed_on if imported else None,
                observed_limits=imported.cuts if imported else (),
                missed_image_counts=imported.images_missed if imported else (),
                removed_seeds=tuple(
                    seed for seed in manifest.removed_seeds if seed.row == row.name
                ),
            )
        )
    return tuple(rows)


def _get_submission_path(store: Store, run: RunRef, result: Result | None) -> str | None:
    if result and result.submission:
        return str(store.get_evaluation_directory(run).root / result.submission)
    return None


def _read_scores(
    store: Store, row: RowKey, outcomes: dict[RunRef, RunOutcome], context: str
) -> dict[MetricKey, Score]:
    values: dict[MetricKey, dict[RunRef, float]] = defaultdict(dict)
    # A mean over only some folds would cover other images than the rest of its column.
    unfinished = {run.seed for run, outcome in outcomes.items() if not outcome.result}
    for run, outcome in outcomes.items():
        for metric, value in _read_values(store, run, outcome.result, context):
            if value is not None and not (metric.is_accuracy and run.seed in unfinished):
                values[metric][run] = value
    return {key: Score(row, key, MappingProxyType(by_run)) for key, by_run in values.items()}


def _identify_weights(statuses: dict[RunRef, RunStatus], store: Store) -> dict[RunRef, str]:
    """Map each finished run to the id of the first run with the same weights.

    Two ids have the same weights if a setting is part of the id and has no effect. Checksums are
    read only for runs with equal scores.
    """
    runs_by_scores: dict[tuple, list[RunRef]] = defaultdict(list)
    for run, status in statuses.items():
        if status.result:
            runs_by_scores[run.evaluation, run.seed, *status.metrics.values()].append(run)
    weights_ids = {}
    for runs in runs_by_scores.values():
        first_by_checksum: dict[int | str, str] = {}
        for run in runs:
            provenance = (
                store.get_run_directory(run.id).provenance.read() if len(runs) > 1 else None
            )
            checksum = (provenance and provenance.weights_checksum) or run.id
            weights_ids[run] = first_by_checksum.setdefault(checksum, run.id)
    return weights_ids


def _read_values(
    store: Store, run: RunRef, result: Result | None, context: str
) -> Iterator[tuple[MetricKey, float | None]]:
    if not result:
        return
    if result.submission:
        for name, value in (
            store.get_evaluation_directory(run).manual_scores.read_json() or {}
        ).items():
            make_key = (
                MetricKey.from_class if name.startswith(CLASS_PREFIX) else MetricKey.from_name
            )
            yield make_key(name.removeprefix(CLASS_PREFIX), context), value
    yield from (
        (MetricKey.from_name(name, context), value) for name, value in result.metrics.items()
    )
    yield from (
        (MetricKey.from_class(name, context), value) for name, value in result.per_class.items()
    )
    yield from ((MetricKey(name), getattr(result, name)) for name in table_spec.SIZE_METRICS)


def _read_speeds(
    store: Store,
    row: RowKey,
    runs: list[RunRef],
    latency_by_network: dict[tuple[str, str], Latency],
) -> dict[MetricKey, Score]:
    """Return one timing per device. Rows with the same network all get the first row's timing."""
    scores: dict[MetricKey, Score] = {}
    for run in runs:
        if latency := store.get_evaluation_directory(run).get_latency_file().read():
            if latency.network:
                latency = latency_by_network.setdefault(
                    (latency.network, latency.timed_on), latency
                )
            for name in table_spec.SPEED_METRICS:
                metric = MetricKey(name, context=latency.timed_on)
                values = MappingProxyType({run: latency.get_value(name)})
                scores.setdefault(metric, Score(row, metric, values, latency.get_spread(name)))
    return scores


def _make_context_names(rows: tuple[RowRef, ...]) -> dict[tuple[str, str, str], tuple[str, str]]:
    """Map each test set, protocol and dataset to a name, and a suffix that makes it unique."""
    names = {
        (data.digest, data.protocol, dataset): ", ".join(
            filter(None, [f"{dataset or data.name} {data.split}".strip(), data.protocol])
        )
        for data, dataset in ((row.data, row.dataset) for row in reversed(rows))
    }
    name_counts = Counter(names.values())
    return {
        key: (name, "" if name_counts[name] == 1 else f", {key[0][:8]}")
        for key, name in names.items()
    }
