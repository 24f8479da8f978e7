"""Locating and reading a transformers model's files, from a hub name or a directory."""

import json
from pathlib import Path
from types import ModuleType
from typing import Any

from detectors.base.errors import InputError, format_suggestion
from detectors.base.files import expand_user
from detectors.models.weights import HUB_NAME_PATTERN, HUB_WEIGHTS_FILE, fetch_hub_file

CONFIG_FILE, PREPROCESSOR_FILE = "config.json", "preprocessor_config.json"
_DATASET_DERIVED_KEYS = ("num_labels", "label2id")

Json = dict[str, Any]


def import_transformers() -> ModuleType:
    """Return the transformers module, or raise InputError if it is not installed."""
    try:
        import transformers
    except ImportError:
        hint = 'in detsweep\'s checkout, run pip install ".[transformers]"'
        raise InputError(f"needs the transformers extra; {hint}") from None
    return transformers


def locate_model_file(name: str, file_name: str) -> Path:
    """Return the path of `file_name` in the directory or hub repository `name`."""
    if (directory := expand_user(name)).is_dir():
        if not (directory / file_name).is_file():
            hint = "call save_pretrained there, on both the model and its image processor"
            raise InputError(f"'{name}' has no {file_name}; {hint}", "name")
        return directory / file_name
    if not HUB_NAME_PATTERN.fullmatch(name):
        example = "facebook/detr-resnet-50"
        raise InputError(f"'{name}' is not a directory, nor a hub name like {example}", "name")
    return fetch_hub_file(name, file_name, "or specify a local directory", "name")


def list_model_files(name: str, *, weights: bool) -> list[Path]:
    """Return the config and preprocessor files of `name`, and its weights files if `weights`."""
    files = [locate_model_file(name, CONFIG_FILE), locate_model_file(name, PREPROCESSOR_FILE)]
    if not weights:
        return files
    shards = sorted(expand_user(name).glob("model-*-of-*.safetensors"))
    return [*files, *(shards or [locate_model_file(name, HUB_WEIGHTS_FILE)])]


def read_json(name: str | None, file_name: str) -> Json:
    """Return the parsed `file_name` of model `name`, or an empty dict if `name` is None."""
    if name is None:
        return {}
    try:
        return json.loads(locate_model_file(name, file_name).read_bytes())
    except ValueError as error:
        raise InputError(
            f"the {file_name} of '{name}' is not valid JSON: {error}", "name"
        ) from None


def read_config(name: str | None) -> Json:
    """Return the model's config, with a timm backbone in transformers 4's form spelled out.

    Given `backbone_kwargs`, the library would ask the hub whether `backbone` is a repository.
    """
    config = read_json(name, CONFIG_FILE)
    is_timm = config.get("use_timm_backbone") and not config.get("backbone_config")
    if is_timm and config.get("backbone_kwargs"):
        backbone = {"model_type": "timm_backbone", "backbone": config.pop("backbone")}
        config["backbone_config"] = backbone | config.pop("backbone_kwargs")
    return config


def merge_config(base: Json, overrides: Json, key: str = "config") -> Json:
    """Return `base` with `overrides` applied recursively. `key` is their path in errors.

    Unknown options are rejected: transformers accepts any key, so a misspelt factor would have no
    effect.
    """
    model_type = overrides.get("model_type") or base.get("model_type")
    if "model_type" in base and model_type != base["model_type"]:
        base = {}
    if "transformers_version" in overrides:  # a complete config, as the library serialised it
        return overrides
    if model_type not in (config_classes := import_transformers().CONFIG_MAPPING):
        hint = (
            format_suggestion(str(model_type), config_classes.keys())
            if model_type
            else "set it, as in rt_detr, or set `name`"
        )
        raise InputError(f"should name a model of transformers; {hint}", f"{key}.model_type")
    valid_options = config_classes[model_type].from_dict(dict(base)).to_dict()
    merged = base | {"model_type": model_type}
    for option, value in overrides.items():
        if option in _DATASET_DERIVED_KEYS:
            raise InputError(
                "cannot be set: it is derived from the dataset's classes", f"{key}.{option}"
            )
        if option not in valid_options:
            raise InputError(
                f"unknown option of {model_type}; {format_suggestion(option, valid_options)}",
                f"{key}.{option}",
            )
        if (
            isinstance(value, dict)
            and isinstance(valid_options[option], dict)
            and option != "id2label"
        ):
            value = merge_config(
                base.get(option) or valid_options[option], value, f"{key}.{option}"
            )
        merged[option] = value
    return merged


def build_image_processor(settings: Json) -> Any:
    """Return the image processor that `settings`, a preprocessor config, describe."""
    class_name = settings.get("image_processor_type") or settings["feature_extractor_type"]
    class_name = class_name.replace("FeatureExtractor", "ImageProcessor").removesuffix("Fast")
    return getattr(import_transformers(), class_name).from_dict(dict(settings))
