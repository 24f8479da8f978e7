"""The differences between a copy of a paper's study and the built-in study for that table."""

from collections.abc import Iterator
from typing import Any

import experiments
from orchestrator.store.settings import diff_settings
from orchestrator.study.designs import build_rows
from orchestrator.study.loader import Study, build_study
from orchestrator.study.recipes import read_yaml_mapping
from orchestrator.study.row_documents import list_row_documents


def find_edited_keys(study: Study) -> tuple[str, ...]:
    """Return the keys in which the published rows of `study` differ from the closest built-in.

    Settings from the command line are omitted, since the manifest lists them already.
    """
    published = study.spec.table.published
    if not published or study.directory == experiments.STUDIES:
        return ()
    rows = _collect_published_rows(study)
    edits: list[tuple[str, ...]] = []
    for original in map(_collect_published_rows, _list_built_in_studies(published.file)):
        pairs = [(original[line], settings) for line, settings in rows.items() if line in original]
        if pairs:
            keys = (key for pair in pairs for key, *_ in diff_settings(*pair))
            edits.append(tuple(dict.fromkeys(keys)))
    return min(edits, key=len) if edits else ()


def _list_built_in_studies(published_file: str) -> Iterator[Study]:
    for file in sorted(experiments.STUDIES.glob("*.yaml")):
        document = read_yaml_mapping(file)
        if document.get("table", {}).get("published", {}).get("file") == published_file:
            yield build_study(document, file.stem, experiments.STUDIES, None, 1)


def _collect_published_rows(study: Study) -> dict[str, dict[str, Any]]:
    """Return the settings of each row that has published values, keyed by its selector."""
    published, overrides = study.spec.table.published, study.config_overrides
    assert published
    common_settings = [setting for setting in study.common_settings if setting not in overrides]
    rows: dict[str, dict[str, Any]] = {}
    for row in (row for row in build_rows(study.spec) if row.name in published.rows):
        level_settings = [
            s for factor, level in row.levels.items() for s in study.levels[factor][level]
        ]
        selector = repr(sorted(published.rows[row.name].items()))
        rows.setdefault(selector, list_row_documents(common_settings, level_settings)[0])
    return rows
