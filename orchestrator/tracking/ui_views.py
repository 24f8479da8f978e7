"""A study's presentation in MLflow's UI: the saved view that its link opens, and file previews."""

import json
import re
from urllib.parse import urlsplit

from orchestrator.tracking.run_records import CURRENT_TAG, PERCENT_TAG_SUFFIX, RunRecord

_VIEW_NAME = "rows"
VIEW_TAG = f"mlflow.sharedViewState.{_VIEW_NAME}"
EXPERIMENT_DESCRIPTION = (
    "A run for each row of the table, with its seeds below. Accuracies are fractions as metrics, "
    "and percentages in the table and in the columns that say so. Clear the search box to see "
    "superseded rows too."
)
_NAME_COLUMN = "attributes.`Run Name`"
_MAX_COLUMNS = 24
_PIXELS_PER_CHARACTER, _NAME_MARGIN, _MAX_COLUMN_WIDTH = 7, 100, 520


def build_experiment_url(server_uri: str, experiment_id: str) -> str:
    """Return the URL of the experiment's saved view.

    Without the query parameters, MLflow opens its tracing page and lists every run.
    """
    address = urlsplit(server_uri)._replace(query="", fragment="").geturl().rstrip("/")
    query = f"workflowType=machine_learning&viewStateShareKey={_VIEW_NAME}"
    return f"{address}/#/experiments/{experiment_id}/runs?{query}"


def build_view_state(parents: list[RunRecord]) -> str:
    """Return a saved view, as JSON, of the current rows in table order with their factors and
    scores.
    """
    rows = [record for record in parents if record.tags["detsweep.kind"] == "row"] or parents
    score_tags = [key for record in rows for key in record.tags if key.endswith(PERCENT_TAG_SUFFIX)]
    score_metrics = {f"{key.removesuffix(PERCENT_TAG_SUFFIX)}_mean" for key in score_tags}
    cost_metrics = [
        key
        for record in rows
        for key in record.metrics
        if key.endswith("_mean") and key not in score_metrics and "class/" not in key
    ]
    note_tags = [key for record in parents for key in ("seeds", "winner") if key in record.tags]
    widths = {f"tags.`{key}`": 160 for key in score_tags} | {
        f"metrics.`{key}`": 150 for key in cost_metrics
    }
    widths |= {f"tags.`{key}`": 90 if key == "seeds" else _MAX_COLUMN_WIDTH for key in note_tags}
    widths |= {f"params.`{key}`": 120 for record in rows for key in record.params}
    columns = list(widths)[:_MAX_COLUMNS]
    max_name_length = max((len(record.name) for record in parents), default=0) + len("seed 10: ")
    widths[_NAME_COLUMN] = min(
        _MAX_COLUMN_WIDTH, _NAME_MARGIN + _PIXELS_PER_CHARACTER * max_name_length
    )
    order = [_NAME_COLUMN, *columns]
    return json.dumps(
        {
            "searchFilter": f"tags.`{CURRENT_TAG}` = 'true'",
            "orderByKey": "attributes.start_time",  # any other order would undo the nesting
            "orderByAsc": True,
            "selectedColumns": columns,
            "columnOrder": order,
            "columnWidths": {column: widths[column] for column in order},
            "runsHiddenMode": "SHOW_ALL",
        }
    )


def make_files_previewable(files: dict[str, bytes]) -> dict[str, bytes]:
    """Return `files` with a `.txt` copy of each `.tex` file, and with Markdown stripped of HTML.

    MLflow previews no `.tex` file, and shows HTML in Markdown as source text.
    """
    converted = {
        name: _strip_html(content) if name.endswith(".md") else content
        for name, content in files.items()
    }
    return converted | {f"{name}.txt": files[name] for name in files if name.endswith(".tex")}


def _strip_html(markdown: bytes) -> bytes:
    """Remove comments, and replace underlining with italics in both the cells and the legend."""
    markdown = re.sub(rb"(?ms)^<!--.*-->$", b"", markdown)
    markdown = markdown.replace(b"<ins>underlined</ins>", b"*italic*")
    return re.sub(rb"(?<!\\)</?ins>", b"*", markdown)
