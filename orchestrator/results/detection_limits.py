"""Checks that rows have the same score threshold and detection limit, since both affect AP."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import permutations

from orchestrator.analysis.scores import RowResults
from orchestrator.store.caveats import Caveat
from orchestrator.store.manifest import DetectionLimits

# A file shows only its lowest score, which lies somewhat above its threshold.
_MIN_THRESHOLD_RATIO, _MIN_THRESHOLD_DIFFERENCE = 1.5, 0.004


def find_limit_caveats(rows: Sequence[RowResults]) -> list[Caveat]:
    """Return caveats for `rows` with different detection limits, or with missed images."""
    return [Caveat(kind="detection_limits", message=text) for text in _describe_limits(rows)]


def _describe_limits(all_rows: Sequence[RowResults]) -> Iterator[str]:
    rows_by_context = defaultdict(list)
    for row in all_rows:
        rows_by_context[row.context].append(row)
    # Rows on different test sets are never compared.
    for rows in rows_by_context.values():
        # Configured limits differ only if the study sets them differently.
        if any(row.observed_limits for row in rows):
            yield from _describe_differences(rows)
    for row in all_rows:
        if max_count := max(row.missed_image_counts, default=0):
            prefix = "up to " if min(row.missed_image_counts) < max_count else ""
            count = f"{prefix}{max_count:,}"
            yield f"'{row.name}' has no detection on {count} of the images that have objects."


def _describe_differences(rows: list[RowResults]) -> Iterator[str]:
    limits = [_list_limits(row) for row in rows]
    distinct = {limit for row_limits in limits for limit in row_limits}
    if any(_is_stricter(first, second) for first, second in permutations(distinct, 2)):
        names_by_text = defaultdict(list)
        for row, row_limits in zip(rows, limits, strict=True):
            if row_limits:
                text = _format_limits(row_limits, is_observed=bool(row.observed_limits))
                names_by_text[text].append(f"'{row.name}'")
        details = "; ".join(f"{', '.join(names)}: {text}" for text, names in names_by_text.items())
        yield f"Detections were cut off differently, which alone moves AP. {details}."


def _list_limits(row: RowResults) -> list[DetectionLimits]:
    """Return the limits that are observed, or else those that are configured, if any."""
    return list(row.observed_limits) or [
        DetectionLimits(
            lowest_score=settings["score_threshold"], most_per_image=settings["per_image"]
        )
        for settings in (result.settings for result in row.finished_results.values())
        if {"score_threshold", "per_image"} <= settings.keys()
    ]


def _is_stricter(limit: DetectionLimits, other: DetectionLimits) -> bool:
    min_stricter_score = max(
        _MIN_THRESHOLD_RATIO * other.lowest_score, other.lowest_score + _MIN_THRESHOLD_DIFFERENCE
    )
    has_higher_threshold = limit.by_score and limit.lowest_score > min_stricter_score
    return has_higher_threshold or (limit.by_count and limit.most_per_image < other.most_per_image)


def _format_limits(limits: list[DetectionLimits], *, is_observed: bool) -> str:
    """Describe `limits`: observed in result files if `is_observed`, and otherwise configured."""

    def format_range(values: list[float], format_spec: str) -> str:
        return " to ".join(
            dict.fromkeys(format(bound(values), format_spec) for bound in (min, max))
        )

    scores = format_range([limit.lowest_score for limit in limits], ".2g")
    counts = format_range([limit.most_per_image for limit in limits], ",")
    if is_observed:
        return f"lowest score {scores}, at most {counts} an image"
    return f"set to a threshold of {scores} and a limit of {counts} an image"
