"""Saving a study's table in the store, in each format."""

from orchestrator.results.loader import load_results
from orchestrator.store import Store
from orchestrator.store.manifest import Manifest
from orchestrator.tables import writers
from orchestrator.tables.layouts import build_layout
from orchestrator.tables.output_files import (
    NUMBERS_SUFFIX,
    protect_reassigned_keys,
    render_latex_files,
    render_text_files,
)
from orchestrator.tables.table import build_table


def publish_table(manifest: Manifest, store: Store) -> str:
    """Save the table in each format, and return it as the terminal should show it."""
    table = build_table(load_results(store, manifest))
    table_layout = build_layout(table)
    files = render_text_files(table, table_layout) | render_latex_files(table)
    if (numbers_file := store.get_table_file(manifest, NUMBERS_SUFFIX)).exists():
        files = protect_reassigned_keys(files, numbers_file.read_bytes())
    for extension, content in files.items():
        store.get_table_file(manifest, extension).write_bytes(content)
    return writers.render_terminal(table_layout, with_runs=False)
