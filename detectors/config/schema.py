"""The base class of all settings, and the conversion of validation errors to InputError."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import PydanticCustomError

from detectors.base.errors import InputError, format_suggestion

_CUSTOM_ERROR_TYPES = ("invalid", "unknown_key")


def make_validation_error(key: str, message: str) -> PydanticCustomError:
    """Return an error for a validator to raise. `key` is relative to the validated value."""
    return PydanticCustomError("invalid", "{message}", {"key": key, "message": message})


@dataclass(frozen=True)
class Added:
    """Marker for an option added after the first release, as in `Annotated[int, Added(0)]`.

    `legacy_value` is its default and reproduces the earlier behaviour. At that value, the option is
    omitted from ids.
    """

    legacy_value: Any


def omit_if_default(default: Any) -> Any:
    """Return a field that is not dumped at its `default`, so that earlier digests stay valid."""
    return Field(default, exclude_if=lambda value: value == default)


def get_added_options(schema: type[BaseModel]) -> dict[str, Any]:
    """Return the legacy value of each field of `schema` that is marked `Added`."""
    fields = schema.model_fields.items()
    return {
        name: marker.legacy_value
        for name, field in fields
        for marker in field.metadata
        if isinstance(marker, Added)
    }


class Schema(BaseModel):
    """Base class of immutable settings that reject unknown keys and non-finite numbers."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        validate_default=True,
        protected_namespaces=(),
    )

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, raw_config: Any) -> Any:
        if isinstance(raw_config, Mapping):
            valid_keys = cls.model_fields
            for key in raw_config:
                if key not in valid_keys:
                    context = {"key": str(key), "known": " ".join(valid_keys)}
                    raise PydanticCustomError("unknown_key", "unknown key {key}", context)
        return raw_config

    @field_validator("*", mode="wrap")
    @classmethod
    def _reject_booleans_as_numbers(cls, raw_value: Any, validate: Callable[[Any], Any]) -> Any:
        value = validate(raw_value)
        if isinstance(raw_value, bool) and not isinstance(value, bool):
            raise make_validation_error("", f"should be a number, not {str(raw_value).lower()}")
        if isinstance(raw_value, list | tuple) and isinstance(value, tuple):
            for item, parsed in zip(raw_value, value, strict=False):
                if isinstance(item, bool) and not isinstance(parsed, bool):
                    raise make_validation_error(
                        "", f"should contain numbers, not {str(item).lower()}"
                    )
        return value

    @classmethod
    def parse(cls, raw_config: object, key_prefix: str = "") -> Self:
        """Validate `raw_config`, or raise an InputError for the invalid key under `key_prefix`."""
        try:
            return cls.model_validate(raw_config)
        except ValidationError as error:
            raise _convert_validation_error(error, raw_config, key_prefix) from None


def _convert_validation_error(
    error: ValidationError, raw_config: object, key_prefix: str
) -> InputError:
    """Return an InputError for the first invalid key in `error`."""
    # A union reports one error per member. The deepest is for the member that the user intended.
    first, *remaining = error.errors()
    same_field_details = [detail for detail in remaining if detail["loc"][:1] == first["loc"][:1]]
    detail = max(
        [first, *same_field_details],
        key=lambda candidate: (candidate["type"] in _CUSTOM_ERROR_TYPES, len(candidate["loc"])),
    )
    root = [key_prefix] if key_prefix else []
    path = root + _extract_config_keys(detail["loc"], raw_config)
    if detail["type"] == "unknown_key":
        key, parent_path = detail["ctx"]["key"], "".join(f"{segment}." for segment in path)
        hint = format_suggestion(key, detail["ctx"]["known"].split(), parent_path)
        return InputError(f"unknown key; {hint}", parent_path + key)
    if detail["type"] == "invalid":
        context = detail["ctx"]
        return InputError(context["message"], ".".join(filter(None, [*path, context["key"]])))
    if detail["type"] == "missing":
        path = root + _extract_config_keys(detail["loc"][:-1], raw_config)
        return InputError("is required", ".".join([*path, str(detail["loc"][-1])]))
    if detail["type"] == "value_error":
        return InputError(str(detail["ctx"]["error"]), ".".join(path))
    requirement = detail["msg"].removeprefix("Input ").split(", unable to")[0]
    if detail["type"] in ("model_type", "dict_type"):
        requirement = "should be a mapping"
    if detail["type"] == "tuple_type":
        requirement = "should be a list"
    return InputError(f"{requirement}, not {detail['input']!r:.60}", ".".join(path))


def _extract_config_keys(location: tuple[int | str, ...], raw_config: Any) -> list[str]:
    """Return the segments of `location` that are keys in `raw_config`, not union members."""
    keys = []
    for segment in location:
        in_mapping = isinstance(raw_config, Mapping) and segment in raw_config
        in_list = (
            isinstance(raw_config, list) and isinstance(segment, int) and segment < len(raw_config)
        )
        if in_mapping or in_list:
            keys.append(str(segment))
            raw_config = raw_config[segment]
    return keys
