"""Validating each key and value of a study that can be checked without its dataset."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from detectors import plugins
from detectors.base.errors import InputError
from detectors.config.components import COMPONENT_KINDS, Component
from detectors.config.evaluation import EvalConfig
from detectors.config.run import RunConfig
from detectors.evaluation.protocols import METRICS
from orchestrator.study.designs import Row, build_rows
from orchestrator.study.loader import Study
from orchestrator.study.results_spec import ResultsSpec
from orchestrator.study.row_documents import list_row_documents
from orchestrator.study.search_space import SearchSpace, get_component_type, get_nested_value
from orchestrator.study.settings import (
    Setting,
    annotate_error_source,
    apply_settings,
    has_key_overlap,
)
from orchestrator.study.table_spec import TUNED_SUFFIX, check_metrics

# Beyond this many rows, a row is validated only if it is the first to use one of its levels.
_MAX_ROWS_VALIDATED_IN_FULL = 1000


def validate_study(study: Study) -> None:
    """Raise InputError for the first invalid key or value. Built-in components import torch."""
    spec = study.spec
    space = SearchSpace(study) if spec.search else None
    searched = spec.search.space.keys() if spec.search else set()
    factors = {factor: levels for factor, levels in spec.factors.items() if factor not in searched}
    with annotate_error_source(study.study_overrides, study.source):
        for key, factor in _list_referenced_factors(study):
            if factor in searched:
                raise InputError(f"'{factor}' is searched; limit it with 'when' in the space", key)
        rows = build_rows(spec.model_copy(update={"factors": factors}))
    names = [row.method for row in rows] + list(spec.datasets)
    for row in _select_rows_to_validate(rows):
        level_settings = [
            s for factor, level in row.levels.items() for s in study.levels[factor][level]
        ]
        with annotate_error_source(
            [*study.study_overrides, *study.common_settings, *level_settings], study.source
        ):
            if results := [
                setting for setting in level_settings if has_key_overlap(setting.key, "results")
            ]:
                ResultsSpec.parse(apply_settings({}, results)["results"], "results")
            document = list_row_documents(study.common_settings, level_settings)[0]
        points = space.list_probe_points(row.levels) if space else []
        for extra in [space.build_settings(point, document) for point in points] if space else [[]]:
            config = _validate_settings(study, [*level_settings, *extra])
            names.append(Path(config.data.path or "").name)
    with annotate_error_source(study.study_overrides, study.source):
        if not spec.search:
            spec.table.check_references(row.method for row in rows)
            spec.table.check_names(names, spec.factors)
        elif not (spec.search.retrain and spec.search.retrain.top):  # else named by trial number
            spec.table.check_references(
                row.name + suffix for row in rows for suffix in ("", TUNED_SUFFIX)
            )


def _list_referenced_factors(study: Study) -> Iterator[tuple[str, str]]:
    """Yield (study key, factor) for each factor that `exclude` or `design.rows` refers to."""
    design = study.spec.design
    explicit_rows = () if isinstance(design, str) else design.rows.values()
    for key, choices in (("exclude", study.spec.exclude), ("design.rows", explicit_rows)):
        yield from ((key, factor) for choice in choices for factor in choice)


def _select_rows_to_validate(rows: list[Row]) -> Iterator[Row]:
    validated_levels: set[tuple[str, str]] = set()
    for index, row in enumerate(rows):
        if index < _MAX_ROWS_VALIDATED_IN_FULL or not validated_levels.issuperset(
            row.levels.items()
        ):
            validated_levels.update(row.levels.items())
            yield row


def _validate_settings(study: Study, level_settings: list[Setting]) -> RunConfig:
    with annotate_error_source(
        [*study.study_overrides, *study.common_settings, *level_settings], study.source
    ):
        config = _parse_any(list_row_documents(study.common_settings, level_settings))
        search = study.spec.search
        if search and config.data.folds:
            raise InputError("cannot be used in a search", "data.folds")
        # With one image an epoch is as short as it can be, so no valid length exceeds a limit.
        config.resolve_defaults(1, "fp32", "coco", study.scale)
        _validate_metrics(study.spec.table.metrics, config.eval, "table.metrics")
        _validate_metrics(
            tuple(search.objective) if search else (), config.eval, "search.objective"
        )
    return config


def _parse_any(documents: list[dict[str, Any]]) -> RunConfig:
    """Return the first of `documents` that is valid, or raise the error of the last."""
    for document in documents[:-1]:
        with suppress(InputError):
            return RunConfig.parse(_stub_missing_plugins(document))
    return RunConfig.parse(_stub_missing_plugins(documents[-1]))


def _validate_metrics(metrics: tuple[str, ...], config: EvalConfig, key: str) -> None:
    """Without `eval.protocol` the dataset decides, so accept any protocol with all `metrics`."""
    errors = []
    for protocol in [config.protocol] if config.protocol else METRICS:
        try:
            return check_metrics(metrics, config.model_copy(update={"protocol": protocol}))
        except InputError as error:
            errors.append(error)
    raise InputError(errors[0].message, key)


def _stub_missing_plugins(document: dict[str, Any]) -> dict[str, Any]:
    """Replace, in `document`, each plugin that is not installed with an unvalidated component."""
    for kind in COMPONENT_KINDS.values():
        section_key, _, name = kind.key.rpartition(".")
        section = get_nested_value(document, section_key) if section_key else document
        if not isinstance(section, dict):
            continue
        for slot in list(section) if name == "*" else [name]:
            type_name = get_component_type(section.get(slot))
            if isinstance(type_name, str) and _is_missing_plugin(type_name):
                section[slot] = Component(type=type_name)
    return document


def _is_missing_plugin(type_name: str) -> bool:
    """Return True if the plugin's module, or a module that it imports, is not installed."""
    if ":" not in type_name:
        return False
    try:
        plugins.load_plugin(type_name)
    except InputError as error:
        return isinstance(error.__cause__, ModuleNotFoundError)
    return False
