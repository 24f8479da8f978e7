"""The list form of a factor, and the factors that set conditions instead of the method."""

import json
from collections.abc import Mapping
from typing import Any

from detectors.config.schema import make_validation_error
from orchestrator.study.settings import Setting, has_key_overlap

DATASET = "dataset"  # the factor that `datasets` makes
# Keys that replace the built-in trainer in a row. If a row has both, the first takes precedence.
RUNNER_KEYS = ("results", "runner")

_SCHEDULE_KEYS = ("steps", "epochs", "batch", "lr", "schedule", "milestones_in")
_WARMUP_KEYS = ("warmup", "warmup_lr", "warmup_in")
_CONDITION_KEYS = ("data", *(f"train.{key}" for key in (*_SCHEDULE_KEYS, *_WARMUP_KEYS)))


def expand_list_factor(factor: str, raw_factor: Any) -> Any:
    """Expand `{KEY: [4, 8]}` to a level for each value. The lists of several keys are zipped."""
    if not (
        isinstance(raw_factor, Mapping)
        and raw_factor
        and all(type(v) is list for v in raw_factor.values())
    ):
        return raw_factor
    if len({len(values) for values in raw_factor.values()}) > 1:
        raise make_validation_error(
            f"factors.{factor}", "the value lists of its keys should be equally long"
        )
    levels = [
        dict(zip(raw_factor, combination, strict=True))
        for combination in zip(*raw_factor.values(), strict=True)
    ]
    levels_by_name = {"/".join(map(_format_level_value, level.values())): level for level in levels}
    if len(levels_by_name) < len(levels):
        raise make_validation_error(f"factors.{factor}", "a value is given twice")
    return levels_by_name


def _format_level_value(value: Any) -> str:
    if isinstance(value, Mapping) and value.keys() == {"type"}:
        value = value["type"]
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def find_condition_factors(levels: Mapping[str, Mapping[str, list[Setting]]]) -> tuple[str, ...]:
    """Return the factors that change only the schedule or the data, or () if all of them do."""
    keys_by_factor = {
        factor: [setting.key for settings in entries.values() for setting in settings]
        for factor, entries in levels.items()
        if len(entries) > 1 and factor != DATASET
    }
    conditions = tuple(
        factor
        for factor, entries in keys_by_factor.items()
        if entries
        and all(
            any(has_key_overlap(key, condition_key) for condition_key in _CONDITION_KEYS)
            for key in entries
        )
    )
    return conditions if len(conditions) < len(keys_by_factor) else ()
