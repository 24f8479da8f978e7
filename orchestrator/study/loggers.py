"""A study's `loggers`: Ray Tune callbacks by name, each with its constructor's options."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from detectors.base.errors import format_suggestion
from detectors.config.schema import make_validation_error

BUILT_IN_LOGGERS = {
    "tensorboard": "ray.tune.logger:TBXLoggerCallback",
    "csv": "ray.tune.logger:CSVLoggerCallback",
    "json": "ray.tune.logger:JsonLoggerCallback",
    "wandb": "ray.air.integrations.wandb:WandbLoggerCallback",
}
_CLASS_PATH = re.compile(r"[\w.]+:[\w.]+")


def _normalize_loggers(value: object) -> object:
    """Accept a list of names, or a mapping from names to options, which may be blank."""
    if isinstance(value, list | tuple) and all(isinstance(name, str) for name in value):
        value = dict.fromkeys(value)
    if not isinstance(value, Mapping):
        raise make_validation_error(
            "", "should be a list of names, or a mapping from names to options"
        )
    for name in map(str, value):
        if name not in BUILT_IN_LOGGERS and not _CLASS_PATH.fullmatch(name):
            hint = format_suggestion(name, BUILT_IN_LOGGERS)
            raise make_validation_error(
                "", f"'{name}' is neither a built-in logger nor module:Class; {hint}"
            )
    return {name: {} if options is None else options for name, options in value.items()}


Loggers = Annotated[dict[str, dict[str, Any]], BeforeValidator(_normalize_loggers)]
