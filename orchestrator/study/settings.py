"""Settings: dotted keys that are applied over a nested recipe, each with its source."""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from detectors.base.errors import InputError, format_suggestion
from detectors.base.files import expand_user, make_absolute
from detectors.config.data import SYNTHETIC_DATASET_PATH
from detectors.config.yaml_reader import parse_yaml

PATH_KEYS = {"base", "init", "data.path", "data.images", "model.backbone.weights"}
PATH_KEYS |= {"model.detector.name", "model.detector.weights"}
_OTHER_LENGTH_KEY = {"train.steps": "epochs", "train.epochs": "steps"}
# Mappings whose keys are user-defined names, in which a dot is not a separator.
_USER_NAMED_MAPPING = re.compile(
    r"factors(\.[^.]+)?|datasets|design\.rows(\.[^.]+)?"
    r"|table\.(reference|names|published\.rows)|.+\.choices"
)
# Keys whose string or list value is replaced when a nested key is set.
_REPLACEABLE_BY_MAPPING = {"design", "seeds", "table.reference", "search.objective"}
_UNIT_KEYS = {"train.warmup": "warmup_in", "train.schedule.at": "milestones_in"}


class Setting(NamedTuple):
    """The `value` of a dotted `key`, and the file or option that is its `source`."""

    key: str
    value: Any
    source: str


def flatten_settings(mapping: Mapping[str, Any], source: str, directory: Path) -> list[Setting]:
    """Return a setting for each leaf of `mapping`. A mapping with `type` is one leaf.

    A path that exists below `directory` or the working directory becomes absolute.
    """
    return [
        Setting(key, _resolve_paths(key, value, directory), source)
        for key, value in _generate_leaves(mapping, "")
    ]


def parse_overrides(assignments: Iterable[str] | None, source: str) -> list[Setting]:
    """Parse `KEY=VALUE` `assignments`, whose values are YAML, into settings."""
    settings = []
    for assignment in assignments or ():
        key, equals, text = assignment.partition("=")
        key = key.strip()
        if not equals or not key:
            raise InputError(f"expected KEY=VALUE, not '{assignment}'", source=source)
        is_path = key in PATH_KEYS and text not in ("null", "true", "false", "")
        value = text if is_path else parse_yaml(text, f"{source}: {key}")
        settings += flatten_settings({key: value}, source, Path.cwd())
    return settings


def _generate_leaves(mapping: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in mapping.items():
        if _is_mergeable(value) and not _USER_NAMED_MAPPING.fullmatch(prefix + key):
            yield from _generate_leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _is_mergeable(value: object) -> bool:
    return isinstance(value, Mapping) and bool(value) and "type" not in value


def _resolve_paths(key: str, value: Any, directory: Path) -> Any:
    if isinstance(value, Mapping):
        return {
            name: _resolve_paths(f"{key}.{name}", child, directory) for name, child in value.items()
        }
    if key in PATH_KEYS and isinstance(value, str) and value != SYNTHETIC_DATASET_PATH:
        for root in (directory, Path.cwd()):
            candidate = root / expand_user(value)
            # Ignore a directory that only shares the name of a built-in recipe or hub model.
            is_model = key == "model.detector.name" and (candidate / "config.json").is_file()
            if candidate.exists() if key.startswith("data.") else candidate.is_file() or is_model:
                return str(make_absolute(candidate))
    return value


def apply_settings(document: Mapping[str, Any], settings: Iterable[Setting]) -> dict[str, Any]:
    """Return a copy of `document` with `settings` applied in order."""
    result, settings = copy.deepcopy(dict(document)), list(settings)
    for setting in settings:
        *parents, last = _split_key(setting.key, result)
        container: Any = result
        try:
            for depth, name in enumerate(
                [*parents, last] if _is_mergeable(setting.value) else parents
            ):
                existing = container.get(name) if isinstance(container, dict) else None
                is_replaced = isinstance(existing, str) or (
                    isinstance(existing, list) and not last.isdigit()
                )
                if is_replaced and ".".join([*parents[:depth], name]) in _REPLACEABLE_BY_MAPPING:
                    del container[name]
                if depth < len(parents):
                    container = _get_or_create_child(container, name)
            if parents == ["model", "neck"]:
                _check_neck_slot(container, last, setting)
            _write_value(container, last, setting.value)
        except (TypeError, ValueError, LookupError, AttributeError):
            raise InputError("there is no such key", setting.key, setting.source) from None
        if parents[:1] == ["train"]:
            _preserve_units(result["train"], setting, settings)
    return result


def _split_key(key: str, document: Any) -> list[str]:
    """Split `key` at its dots, except inside a name that `document` has, such as `1.5x`."""
    segments: list[str] = []
    remaining = key.split(".")
    while remaining:
        names = document if isinstance(document, Mapping) else {}
        name_lengths = (n for n in range(len(remaining), 1, -1) if ".".join(remaining[:n]) in names)
        count = next(name_lengths, 1) if _USER_NAMED_MAPPING.fullmatch(".".join(segments)) else 1
        if segments == ["train", "lr_scale"]:  # its keys are paths in the model, as `neck.pyramid`
            count = len(remaining)
        segments.append(".".join(remaining[:count]))
        document, remaining = names.get(segments[-1]), remaining[count:]
    return segments


def _write_value(container: Any, name: str, value: Any) -> None:
    if value == {} or _is_mergeable(value):
        inner = _get_or_create_child(container, name)
        for key, child in value.items():
            _write_value(inner, key, child)
    else:
        container[_to_subscript(container, name)] = copy.deepcopy(value)


def _preserve_units(train: dict[str, Any], setting: Setting, settings: list[Setting]) -> None:
    """Unset the length in the other unit. An inherited warm-up or milestone keeps its unit."""
    other_unit = _OTHER_LENGTH_KEY.get(setting.key) if setting.value is not None else None

    def is_set_by_same_source(key: str) -> bool:
        return any(s.source == setting.source and has_key_overlap(s.key, key) for s in settings)

    for key, unit in _UNIT_KEYS.items():
        if other_unit and train.get(other_unit) and not is_set_by_same_source(key):
            train[unit] = train.get(unit) or other_unit
        elif (
            unit in train
            and has_key_overlap(key, setting.key)
            and not is_set_by_same_source(f"train.{unit}")
        ):
            del train[unit]
    if other_unit:
        train[other_unit] = None


def _to_subscript(container: Any, name: str) -> int | str:
    return int(name) if isinstance(container, list) else name


def _get_or_create_child(container: Any, name: str) -> Any:
    slot = _to_subscript(container, name)
    value = container[int(slot)] if isinstance(container, list) else container.get(slot)
    if value is None:
        container[slot] = {}
    elif isinstance(value, str):  # a component given only by its name
        container[slot] = {"type": value}
    return container[slot]


def _check_neck_slot(slots: dict, name: str, setting: Setting) -> None:
    """Reject a likely misspelling, since any new name would silently add a neck stage."""
    if name in slots:
        return
    similar_names = [
        s for s in get_close_matches(name, slots, cutoff=0.8) if name.rstrip("0123456789") != s
    ]
    if similar_names or setting.value is None:
        hint = format_suggestion(name, slots, "model.neck.")
        raise InputError(f"unknown neck stage; {hint}", setting.key, setting.source)


def has_key_overlap(first: str, second: str) -> bool:
    """Return True if two dotted keys are equal, or one is nested in the other."""
    return f"{first}.".startswith(f"{second}.") or f"{second}.".startswith(f"{first}.")


@contextmanager
def annotate_error_source(settings: Sequence[Setting], default_source: str) -> Iterator[None]:
    """Give an InputError that has no source that of the last setting that overlaps its key."""
    try:
        yield
    except InputError as error:
        if error.source is None:
            sources = [
                s.source for s in settings if error.key and has_key_overlap(s.key, error.key)
            ]
            error.source = sources[-1] if sources else default_source
        raise
