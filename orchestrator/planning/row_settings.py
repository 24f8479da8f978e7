"""The settings of a study's rows, found without opening its dataset."""

from collections.abc import Iterable

from detectors.base.errors import InputError, format_suggestion
from detectors.config.run import RunConfig
from orchestrator.planning.resolver import Resolver
from orchestrator.study.designs import build_rows
from orchestrator.study.factors import RUNNER_KEYS
from orchestrator.study.loader import Study, check_run_count
from orchestrator.study.settings import annotate_error_source, has_key_overlap


def resolve_row_config(study: Study, name: str | None) -> RunConfig:
    """Return the config of the row `name`, or of the first row if `name` is None."""
    check_run_count(study)
    with annotate_error_source([], study.source):
        rows = {row.name: row for row in build_rows(study.spec)}
    resolver = Resolver(study, "fp32")
    row = rows[validate_row_name(name, rows) if name else next(iter(rows))]
    settings = [
        s
        for s in resolver.get_row_settings(row)
        if not any(has_key_overlap(s.key, k) for k in RUNNER_KEYS)
    ]
    with annotate_error_source(settings, study.source):
        return resolver.resolve_config(settings)


def validate_row_name(name: str, rows: Iterable[str]) -> str:
    """Return `name`. Raise InputError if it is not in `rows`."""
    if name not in (valid_names := list(rows)):
        raise InputError(f"unknown row '{name}'; {format_suggestion(name, valid_names)}")
    return name
