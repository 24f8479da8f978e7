"""Finding and reading recipes: the settings that a study starts from."""

from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

import experiments
from detectors.base.errors import InputError, format_suggestion
from detectors.config.run import RunConfig
from detectors.config.yaml_reader import read_yaml
from orchestrator.study.settings import (
    annotate_error_source,
    apply_settings,
    flatten_settings,
    parse_overrides,
)


def list_built_in_names(directory: Path) -> list[str]:
    """Return the sorted stems of the YAML files in `directory`."""
    return sorted(file.stem for file in directory.glob("*.yaml"))


def find_yaml_file(name: str, kind: str, *built_in_directories: Path) -> Path:
    """Return the file at the path `name`, or else the built-in file with that name."""
    if Path(name).is_file():
        return Path(name)
    files = {
        stem: directory / f"{stem}.yaml"
        for directory in built_in_directories
        for stem in list_built_in_names(directory)
    }
    if name in files:
        return files[name]
    names = list(files)
    if name.endswith((".yaml", ".yml")):
        names = [str(file) for file in Path(name).parent.glob("*.y*ml")] + names
    hint = format_suggestion(name, names)
    raise InputError(f"'{name}' is neither a file nor a built-in {kind}; {hint}")


def read_yaml_mapping(file: Path) -> dict[str, Any]:
    """Read a YAML file. Raise InputError unless its top level is a mapping."""
    document = read_yaml(file)
    if not isinstance(document, dict):
        raise InputError("should be a mapping of keys to values", source=file)
    return document


def read_recipe(name: str, including_files: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Return the recipe `name` as a nested mapping, merged over its bases. Do not modify it.

    `including_files` are the recipes that are being read and are based on this one.
    """
    try:
        file = find_yaml_file(name, "recipe", experiments.RECIPES).resolve()
    except InputError as error:
        raise InputError(
            error.message, "base", including_files[-1] if including_files else None
        ) from None
    if file in including_files:
        raise InputError("recipes are based on each other in a cycle", "base", file)
    document = dict(_read_cached(file, file.stat().st_ctime_ns))
    changes = document.pop("set", None) or {}
    if not isinstance(changes, dict):
        raise InputError("should be a mapping", "set", file)
    settings = flatten_settings(document | changes, str(file), file.parent)
    bases = [str(setting.value) for setting in settings if setting.key == "base"]
    base_recipe = (
        read_recipe(bases[0], (*including_files, file)) if bases else _declare_neck_slots(document)
    )
    return apply_settings(base_recipe, [setting for setting in settings if setting.key != "base"])


@lru_cache(maxsize=64)
def _read_cached(file: Path, _ctime_ns: int) -> dict[str, Any]:
    return read_yaml_mapping(file)


def _declare_neck_slots(document: dict[str, Any]) -> dict[str, Any]:
    model = document.get("model")
    neck = model.get("neck") if isinstance(model, dict) else None
    return {"model": {"neck": dict.fromkeys(neck)}} if isinstance(neck, dict) else {}


def load_config(name: str, overrides: Iterable[str] | None = None) -> RunConfig:
    """Return the validated config of the recipe `name`, with `KEY=VALUE` `overrides` applied."""
    settings = parse_overrides(overrides, f"{name} (--set)")
    with annotate_error_source(settings, name):
        return RunConfig.parse(apply_settings(read_recipe(name), settings))
