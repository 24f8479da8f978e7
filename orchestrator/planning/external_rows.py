"""Planning the rows whose detections come from result files, or from a user's runner."""

from detectors.base.errors import InputError
from orchestrator.planning.plugin_runs import RunnerConfig, plan_plugin_runs
from orchestrator.planning.resolver import Resolver
from orchestrator.planning.result_files import ResultSource, read_result_rows
from orchestrator.planning.run_spec import RunSpec
from orchestrator.store.manifest import ResultsFingerprint
from orchestrator.study.designs import Row
from orchestrator.study.factors import DATASET, RUNNER_KEYS
from orchestrator.study.results_spec import ResultsSpec, compute_results_digest, find_result_files
from orchestrator.study.settings import (
    Setting,
    annotate_error_source,
    apply_settings,
    has_key_overlap,
)

_APPLICABLE_KEYS = ("data", "eval.protocol", "eval.errors", "eval.coco_backend")
_TRUST_HINT = "write `results: {files: ..., trust: true}`"


def plan_external_rows(resolver: Resolver, rows: list[Row]) -> dict[str, list[RunSpec]]:
    """Return the run specs of each of `rows` that sets `results` or `runner`, by row name."""
    study, sources = resolver.study, []
    specs: dict[str, list[RunSpec]] = {}
    for row in rows:
        settings = resolver.get_row_settings(row)
        by_key = {key: [s for s in settings if has_key_overlap(s.key, key)] for key in RUNNER_KEYS}
        if not (key := next((key for key in RUNNER_KEYS if by_key[key]), None)):
            continue
        _reject_training_settings(resolver, row, key)
        config_settings = [
            s for s in settings if not any(has_key_overlap(s.key, key) for key in RUNNER_KEYS)
        ]
        with annotate_error_source(settings, study.source):
            document = apply_settings({}, by_key[key])
            data, dataset = resolver.resolve_evaluation_data(config_settings)
            if key == "runner":
                runner = RunnerConfig.parse(document).runner
                specs[row.name] = plan_plugin_runs(row, runner, data, dataset, study.spec.all_seeds)
                continue
            options = ResultsSpec.parse(document[key], key)
        patterns = tuple(name.replace("{dataset}", row.dataset) for name in options.files)
        with annotate_error_source([], by_key[key][0].source):
            files = find_result_files(patterns, study.directory)
        results_used = ResultsFingerprint(patterns=patterns, digest=compute_results_digest(files))
        sources.append(ResultSource(row, files, options, data, dataset, results_used))
    has_other_rows = len(sources) + len(specs) < len(rows)
    for row_specs in read_result_rows(sources, _TRUST_HINT, has_other_rows=has_other_rows):
        specs[row_specs[0].row.name] = [*row_specs]
    return specs


def _reject_training_settings(resolver: Resolver, row: Row, key: str) -> None:
    """Raise InputError if a level of `row` sets a key that only the built-in trainer reads."""
    # A dataset's schedule is for the rows that are trained on it.
    dataset_settings: list[Setting] = (
        resolver.study.levels[DATASET][row.dataset] if row.dataset else []
    )
    for setting in resolver.get_level_settings(resolver.get_row_settings(row)):
        applies = any(has_key_overlap(setting.key, other) for other in (key, *_APPLICABLE_KEYS))
        if not (applies or setting in dataset_settings):
            source = "result files" if key == "results" else "runner"
            problem = f"cannot change the {source} of row '{row.name}'"
            hint = "leave that row out with `exclude`, or choose another design"
            raise InputError(f"{problem}; {hint}", setting.key, setting.source)
