"""Typed records of the caveats on a table's numbers. Every output format renders them."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any, Literal

from pydantic import BaseModel, model_validator

_MAX_LISTED = 6

CaveatKind = Literal[
    "rehearsal",  # `--scale` or `data.limit` reduced the study
    "test_overlap",  # reported images were trained on, directly or through `init`
    "unknown_init",  # the images that `init` was trained on are unknown
    "selected_on_test",  # a search chose its settings on the reported split
    "selection_overlap",  # a search chose its settings on images that were trained on
    "search_boundary",  # a best value lies at the edge of the search space
    "best_checkpoint",  # `train.keep_best` chose the weights
    "warmup_only",  # the run ends before its schedule starts
    "frozen_random_weights",
    "identical_rows",
    "removed_seeds",
    "omitted_test_data",
    "unseen_classes",
    "released_weights",
    "result_file",
    "detection_limits",
    "not_as_published",
    "other",  # stored as plain text, by a release that had no kinds
]


class Caveat(BaseModel, frozen=True):
    """A caveat on `rows`, or on the whole table if `rows` is empty. `message` contains no path."""

    kind: CaveatKind
    message: str
    rows: tuple[str, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _read_plain_text(cls, stored: Any) -> Any:
        return {"kind": "other", "message": stored} if isinstance(stored, str) else stored


def merge_caveats(caveats: Iterable[Caveat], row_names: Collection[str]) -> list[Caveat]:
    """Merge caveats that differ only in their rows. One that covers `row_names` names no row."""
    rows_by_text: dict[tuple[CaveatKind, str], list[str]] = defaultdict(list)
    for caveat in caveats:
        rows_by_text[caveat.kind, caveat.message] += caveat.rows or row_names
    return [
        Caveat(
            kind=kind,
            message=message,
            rows=() if set(row_names) <= set(rows) else tuple(dict.fromkeys(rows)),
        )
        for (kind, message), rows in rows_by_text.items()
    ]


def abbreviate_list(items: list[str]) -> str:
    """Join the first few `items` with commas, followed by the count of those omitted."""
    omitted_count = len(items) - _MAX_LISTED
    joined_items = ", ".join(items[:_MAX_LISTED])
    return f"{joined_items} and {omitted_count:,} more" if omitted_count > 0 else joined_items
