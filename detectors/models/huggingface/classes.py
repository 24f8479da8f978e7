"""Matching a dataset's classes by name to those of pretrained weights."""

import re
from collections.abc import Mapping, Sequence

from detectors.base.errors import InputError, format_suggestion

# VOC's names for COCO's classes. RT-DETR's and D-FINE's weights use them too.
_SYNONYMS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}

ClassifierRow = tuple[
    str | None, int | None
]  # one output: its dataset class and its pretrained row index


def _normalize_class_name(name: str) -> str:
    word = re.sub(r"[\s_-]", "", name.casefold())
    return _SYNONYMS.get(word, word)


def build_classifier_rows(
    dataset_classes: Sequence[str],
    pretrained_classes: Sequence[str],
    aliases: Mapping[str, str | None],
) -> list[ClassifierRow]:
    """Return the dataset class and the pretrained row index of each classifier output.

    If at least half of `dataset_classes` match, every pretrained row is retained, since a softmax
    over fewer classes would give different scores. `aliases` is the option `same_classes`.
    """
    for name, alias in aliases.items():
        if alias is not None and alias not in pretrained_classes:
            message = (
                f"the weights have no class '{alias}'; "
                f"{format_suggestion(alias, pretrained_classes)}"
            )
            raise InputError(message, f"same_classes.{name}")
    rows_by_name = {name: row for row, name in enumerate(pretrained_classes)}
    rows_by_normalized_name = {
        _normalize_class_name(name): row for row, name in enumerate(pretrained_classes)
    }
    names_by_row: dict[int, str] = {}
    for name in sorted(
        dataset_classes, key=lambda name: name not in aliases and name not in rows_by_name
    ):
        lookup_name = aliases.get(name, name)
        row = (
            None
            if lookup_name is None
            else rows_by_name.get(
                lookup_name, rows_by_normalized_name.get(_normalize_class_name(lookup_name))
            )
        )
        if row is not None:
            names_by_row.setdefault(row, name)
    matched_rows = {name: row for row, name in names_by_row.items()}
    if 2 * len(matched_rows) < len(dataset_classes):
        return [(name, matched_rows.get(name)) for name in dataset_classes]
    pretrained_rows: list[ClassifierRow] = [
        (names_by_row.get(row), row) for row in range(len(pretrained_classes))
    ]
    return pretrained_rows + [(name, None) for name in dataset_classes if name not in matched_rows]
