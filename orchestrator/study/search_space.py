"""A search space, and the settings for each of its points. It does not import Optuna."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np

from detectors.base.errors import InputError, format_suggestion
from detectors.config.run import RunConfig
from orchestrator.study.loader import Study, normalize_name
from orchestrator.study.search_spec import Dimension, Label
from orchestrator.study.settings import Setting, apply_settings, flatten_settings, has_key_overlap

Params = dict[str, Label]

# Changing one of these keys leaves the steps before the change identical.
_SCHEDULE_KEYS = ("train.schedule", "train.steps", "train.epochs")
_UNSEARCHABLE_KEYS = {
    "seed": "list seeds under the study's key 'seeds'; a trial's value is their mean",
    "resources": "resources apply to the whole study",
    "data": "trials must be scored on the same images; make this a factor, to search each level",
    "eval.protocol": "trials must be scored by the same protocol",
}
_BOUNDARY_FRACTION = 0.05  # of a range
_LIST_ELEMENT_KEY = re.compile(r"(.+)\.(\d+)")


@dataclass(frozen=True)
class Axis:
    """One entry of the search space, with its defaults resolved."""

    key: str
    spec: Dimension
    options: dict[Label, Any]  # empty for a range; a factor's are its levels' settings
    when: dict[str, list[Label]]  # axis or row factor -> the values that activate this axis
    is_factor: bool
    is_integer: bool

    @property
    def bounds(self) -> tuple[Any, Any, Any]:
        """The (low, high, step) of a range. The step is None for a continuous range."""
        low, high, step = self.spec.low, self.spec.high, self.spec.step
        assert low is not None and high is not None
        return (int(low), int(high), int(step or 1)) if self.is_integer else (low, high, step)

    @property
    def choices(self) -> list[tuple[Label, Any]]:
        """Each label with its value, without the settings' sources."""
        if self.is_factor:
            return [(name, [s[:2] for s in level]) for name, level in self.options.items()]
        return list(self.options.items())

    @property
    def is_finite(self) -> bool:
        """Whether the axis has choices or a step, and so a finite number of values."""
        return bool(self.options or self.bounds[2])

    @property
    def is_schedule_only(self) -> bool:
        """Whether the axis sets only `_SCHEDULE_KEYS`, so that trials can share steps."""
        levels = self.options.values() if self.is_factor else ()
        keys = [setting.key for level in levels for setting in level] if levels else [self.key]
        return all(any(f"{k}.".startswith(f"{s}.") for s in _SCHEDULE_KEYS) for k in keys)

    def list_values(self, max_count: int) -> list[Label]:
        """Return every choice, or up to `max_count` evenly spaced values of the range."""
        if self.options:
            return list(self.options)
        low, high, step = self.bounds
        if not step:
            return np.linspace(low, high, max_count).tolist()
        indices = np.linspace(0, round((high - low) / step), max_count).round().astype(int)
        return [low + index * step for index in dict.fromkeys(indices.tolist())]

    def is_at_boundary(self, label: Any) -> bool:
        """Return True for the lowest or highest of 3 or more numbers, or a range's outer 5%."""
        if label is None:
            return False
        if self.options:
            numbers = [v for v in self.options.values() if type(v) in (int, float)]
            if len(numbers) < max(3, len(self.options)):
                return False
            value, low, high, fraction = self.options[label], min(numbers), max(numbers), 0.0
        else:
            (low, high, _), value, fraction = self.bounds, label, _BOUNDARY_FRACTION
        scale = math.log if self.spec.log else float
        tolerance = fraction * (scale(high) - scale(low))
        is_low = (
            low != 0 and scale(value) - scale(low) <= tolerance
        )  # a range cannot extend below 0
        return is_low or scale(high) - scale(value) <= tolerance

    def is_in_range(self, value: Any) -> bool:
        """Return True if `value` is within the bounds and on the grid of `step`."""
        low, high, step = self.bounds
        if not isinstance(value, int | float) or not low <= value <= high:
            return False
        return not step or abs((value - low) / step - round((value - low) / step)) < 1e-6


class SearchSpace:
    """The search space of a study. Each of `axes` comes after the axes that it depends on."""

    def __init__(self, study: Study, float_keys: frozenset[str] = frozenset()) -> None:
        """`float_keys` are the ranges that have integer bounds but take real values."""
        assert study.spec.search is not None
        self._study, self._dimensions = study, study.spec.search.space
        self.source = f"{study.source} (search.space)"
        # A component is set before its options, and a list's elements in index order.
        keys = sorted(
            self._dimensions, key=lambda key: (key not in study.levels, *_make_sort_key(key))
        )
        self._axes = {key: self._build_axis(key, float_keys) for key in keys}
        dependencies = {
            key: {*axis.when, axis.spec.plus}.intersection(keys) for key, axis in self._axes.items()
        }
        try:
            self.axes = [
                self._axes[str(key)] for key in TopologicalSorter(dependencies).static_order()
            ]
        except CycleError as error:
            cycle = " -> ".join(error.args[1])
            raise self._make_error(error.args[1][0], f"depends on itself: {cycle}") from None
        for axis in self.axes:
            self._validate_axis(axis)

    def build_point(self, levels: Mapping[str, str], choose: Callable[[Axis], Label]) -> Params:
        """Call `choose` for each axis that is active in a row with `levels`; return the values."""
        params: Params = {}
        for axis in self.axes:
            assigned = {**levels, **params}
            is_active = all(
                key in assigned and assigned[key] in allowed for key, allowed in axis.when.items()
            )
            if is_active and (axis.spec.plus is None or axis.spec.plus in params):
                params[axis.key] = choose(axis)
        return params

    def list_probe_points(self, levels: Mapping[str, str], max_count: int = 2) -> list[Params]:
        """Return points that together cover `list_values(max_count)` of every axis."""
        points = [
            self.build_point(levels, lambda a, fixed=fixed: fixed.get(a.key, a.list_values(1)[0]))  # type: ignore[misc]
            for axis in self.axes
            for conditions in self._generate_conditions(axis)
            for fixed in ({**conditions, axis.key: value} for value in axis.list_values(max_count))
        ]
        return list({repr(params): params for params in points}.values())

    def _generate_conditions(self, axis: Axis) -> Iterator[Params]:
        """Yield assignments that activate `axis`, with each allowed value of each condition."""
        conditions = {key: values for key, values in axis.when.items() if key in self._axes}
        first: Params = {}
        for key in filter(None, [*conditions, axis.spec.plus]):
            first |= next(self._generate_conditions(self._axes[key]))
        first |= {key: values[0] for key, values in conditions.items()}
        yield first
        yield from (
            first | {key: value} for key, values in conditions.items() for value in values[1:]
        )

    def resolve_value(self, key: str, params: Params) -> Any:
        """Return the config value of the axis `key` at `params`, with its `plus` axis added."""
        axis = self._axes[key]
        value = axis.options[params[key]] if axis.options else params[key]
        return value + self.resolve_value(axis.spec.plus, params) if axis.spec.plus else value

    def build_settings(self, params: Params, document: Mapping[str, Any]) -> list[Setting]:
        """Return the settings that apply `params` to `document`, a row's merged config."""
        settings: list[Setting] = []
        for key in filter(params.__contains__, self._axes):
            value = self.resolve_value(key, params)
            if self._axes[key].is_factor:
                settings += value
                continue
            element = _LIST_ELEMENT_KEY.fullmatch(key)
            if element or key.endswith(".type"):
                key, _, last = key.rpartition(".")
                current_value = get_nested_value(
                    apply_settings(document, [s for s in settings if s.key != "base"]), key
                )
                if element:
                    value = self._set_list_element(key, current_value or [], int(last), value)
                else:  # the current options are invalid for another component type
                    value = (
                        current_value
                        if get_component_type(current_value) == value
                        else {"type": value}
                    )
            settings += flatten_settings({key: value}, self.source, self._study.directory)
        return settings

    def _set_list_element(self, key: str, current_value: Any, index: int, value: Any) -> list:
        if not isinstance(current_value, list) or index > len(current_value):
            raise self._make_error(
                f"{key}.{index}", f"{key} is {current_value!r:.60}, which has no such index"
            )
        return [*current_value[:index], value, *current_value[index + 1 :]]

    def _build_axis(self, key: str, float_keys: frozenset[str]) -> Axis:
        spec, levels = self._dimensions[key], self._study.levels.get(key)
        has_integer_bounds = all(isinstance(n, int) for n in (spec.low, spec.high, spec.step or 1))
        is_integer = (
            spec.type == "int" if spec.type else has_integer_bounds and key not in float_keys
        )
        when = dict(
            self._resolve_condition(key, condition_key, required)
            for condition_key, required in spec.when.items()
        )
        return Axis(key, spec, self._resolve_options(key), when, levels is not None, is_integer)

    def _resolve_options(self, key: str) -> dict[Label, Any]:
        spec, levels = self._dimensions[key], self._study.levels.get(key)
        if levels is None:
            if "." not in key and key not in ("base", *RunConfig.model_fields, *_UNSEARCHABLE_KEYS):
                raise self._make_error(
                    key, f"unknown factor; {format_suggestion(key, self._study.levels)}"
                )
            if spec.low is None and spec.choices is None:
                raise self._make_error(key, "should be {low, high} or a list of choices")
            return spec.options
        if spec.low is not None:
            raise self._make_error(key, "is a factor, so list its levels, or write 'all'")
        names = [str(normalize_name(name)) for name in spec.options or levels]
        for name in names:
            if name not in levels:
                raise self._make_error(
                    key, f"unknown level '{name}'; {format_suggestion(name, levels)}"
                )
        return {name: levels[name] for name in names}

    def _resolve_condition(
        self, key: str, condition_key: str, required: Any
    ) -> tuple[str, list[Label]]:
        valid_keys, key_path = (
            [*self._dimensions, *self._study.levels],
            f"{key}.when.{condition_key}",
        )
        spellings = [condition_key, condition_key.removesuffix(".type"), f"{condition_key}.type"]
        if not (names := [name for name in spellings if name in valid_keys]):
            raise self._make_error(
                key_path,
                f"is not in the space, nor a factor; "
                f"{format_suggestion(condition_key, valid_keys)}",
            )
        levels = self._study.levels.get(condition_key := names[0])
        options = (
            self._resolve_options(condition_key)
            if condition_key in self._dimensions
            else dict.fromkeys(levels or ())
        )
        if not options:
            raise self._make_error(key_path, "a condition needs choices, not a range")
        labels: list[Label] = []
        for value in required if isinstance(required, list) and required else [required]:
            value = str(normalize_name(value)) if levels else value
            matching_labels = [
                name
                for name, component in options.items()
                if value in (name, get_component_type(component))
            ]
            if not matching_labels:
                hint = format_suggestion(str(value), map(str, options))
                raise self._make_error(key_path, f"is never '{value}'; {hint}")
            labels += matching_labels
        return condition_key, labels

    def _validate_axis(self, axis: Axis) -> None:
        level_keys = (
            [s.key for level in axis.options.values() for s in level] if axis.is_factor else []
        )
        for unsearchable_key, reason in _UNSEARCHABLE_KEYS.items():
            if any(has_key_overlap(unsearchable_key, key) for key in level_keys or [axis.key]):
                raise self._make_error(axis.key, f"cannot be searched: {reason}")
        for factor, levels in self._study.levels.items():
            keys = [setting.key for level in levels.values() for setting in level]
            if not axis.is_factor and any(f"{key}.".startswith(f"{axis.key}.") for key in keys):
                raise self._make_error(axis.key, f"would undo what the factor '{factor}' sets")
        if plus := axis.spec.plus:
            if plus not in self._axes:
                hint = format_suggestion(plus, self._axes)
                raise self._make_error(f"{axis.key}.plus", f"is not in the space; {hint}")
            values = [*axis.options.values(), *self._axes[plus].options.values()]
            if not all(isinstance(value, int | float) for value in values):
                raise self._make_error(f"{axis.key}.plus", "only numbers can be added")

    def _make_error(self, key: str, message: str) -> InputError:
        return InputError(message, f"search.space.{key}", self._study.source)


def _make_sort_key(key: str) -> tuple[int, int, str]:
    element = _LIST_ELEMENT_KEY.fullmatch(key)
    return key.removesuffix(".type").count("."), int(element[2]) if element else -1, key


def get_component_type(component: Any) -> Any:
    """Return the `type` of a component that is given as a mapping, or else the value itself."""
    return component.get("type") if isinstance(component, Mapping) else component


def get_nested_value(document: Any, key: str) -> Any:
    """Return the value at the dotted `key` of `document`, or None if there is none."""
    for name in key.split("."):
        if isinstance(document, list):
            document = {str(index): item for index, item in enumerate(document)}
        document = document.get(name) if isinstance(document, Mapping) else None
    return document
