"""Loads a study and its store from an archive made by `detsweep pack`."""

from collections.abc import Iterable
from pathlib import Path

from detectors.base.errors import InputError
from detectors.config.evaluation import EvalConfig
from orchestrator.store import Store
from orchestrator.store.archive import open_archive
from orchestrator.store.manifest import Manifest
from orchestrator.study.settings import annotate_error_source, apply_settings, parse_overrides
from orchestrator.study.table_spec import TableSpec, check_metrics


def check_stored_metrics(table: TableSpec, manifest: Manifest) -> None:
    """Raise InputError if `table` has a metric that the runs of `manifest` do not report."""
    has_errors = manifest.origin.has_errors if manifest.origin else True
    for protocol in {row.data.protocol for row in manifest.rows}:
        check_metrics(table.metrics, EvalConfig.parse({"protocol": protocol, "errors": has_errors}))


def load_archived_study(
    source: str, overrides: Iterable[str], scale: float
) -> tuple[Manifest, Store]:
    """Return the manifest and the store of the archive `source`.

    Its runs are fixed, so `overrides` may set only `table.*` keys and `scale` must be 1.
    """
    settings = parse_overrides(overrides, f"{source} (--set)")
    for setting in settings:
        if not setting.key.startswith("table."):
            raise InputError(
                "only keys of table can be set on an archive", setting.key, setting.source
            )
    if scale != 1:
        raise InputError("cannot be given with an archive, whose runs are fixed", "--scale")
    manifest, store = open_archive(Path(source))
    if not settings:
        return manifest, store
    with annotate_error_source(settings, source):
        raw_table = apply_settings({"table": manifest.table.model_dump(mode="json")}, settings)[
            "table"
        ]
        table = TableSpec.parse(raw_table, "table").resolve_retrained_rows(
            row.name for row in manifest.rows
        )
        check_stored_metrics(table, manifest)
    overridden = (*(setting.key for setting in settings), *manifest.overridden)
    return manifest.model_copy(update={"table": table, "overridden": overridden}), store
