"""A study as a Ray job: a working directory with all its inputs except data, and its command."""

import json
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from orchestrator.cluster.code_packaging import package_code
from orchestrator.study.loader import Study
from orchestrator.study.recipes import read_recipe
from orchestrator.study.settings import Setting, parse_overrides

_STUDY_FILE = "study.yaml"
_DETSWEEP_COMMAND = ("python", "-u", "-c", "from orchestrator.cli import main; main()")


def write_job_directory(study: Study, directory: Path, options: Iterable[str]) -> str:
    """Write the job's files to `directory`, and return its shell command.

    Paths to data and weights are not rewritten.
    """
    package_code(study, directory)
    recipes: dict[str, str] = {}

    def get_portable_value(setting: Setting) -> Any:
        if setting.key != "base" or not Path(str(setting.value)).is_file():
            return setting.value
        name = recipes.setdefault(setting.value, f"recipe-{len(recipes)}.yaml")
        _write_document(directory / name, read_recipe(setting.value))
        return name

    def build_mapping(settings: Iterable[Setting]) -> dict[str, Any]:
        return {setting.key: get_portable_value(setting) for setting in settings}

    base, *common = study.common_settings
    command_line_settings = study.config_overrides
    document = study.spec.model_dump(mode="json", by_alias=True, exclude_unset=True)
    document |= {
        "base": get_portable_value(base),
        "set": build_mapping(setting for setting in common if setting not in command_line_settings),
        "factors": {
            factor: {level: build_mapping(settings) for level, settings in levels.items()}
            for factor, levels in study.levels.items()
        },
    }
    _write_document(directory / _STUDY_FILE, document)
    # Overrides stay on the command line, since a table reports which keys were overridden.
    overrides = [
        f"--set={s.key}={_format_override_value(get_portable_value(s), s)}"
        for s in (*study.study_overrides, *command_line_settings)
    ]
    command = [*_DETSWEEP_COMMAND, "run", _STUDY_FILE, "--address=auto", f"--scale={study.scale!r}"]
    return shlex.join([*command, *overrides, *options])


def _format_override_value(value: object, setting: Setting) -> str:
    """Return text that `--set` parses as `value`: a path unquoted, and anything else as YAML."""
    quoted = json.dumps(value, ensure_ascii=False)
    parsed_value = parse_overrides([f"{setting.key}={quoted}"], setting.source)[0].value
    return str(value) if isinstance(value, str) and parsed_value != value else quoted


def _write_document(file: Path, document: dict[str, Any]) -> None:
    # JSON is a subset of YAML that every parser reads the same way.
    file.write_text(json.dumps(document, ensure_ascii=False, indent=1), encoding="utf-8")
