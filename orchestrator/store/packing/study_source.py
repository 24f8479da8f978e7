"""A study's file and the user's recipes as parsed values, which excludes their comments."""

import re
from pathlib import Path
from typing import Any

import yaml

from orchestrator.store.packing.fields import Content, Rule
from orchestrator.study.loader import Study, StudySpec, find_study_file, is_recipe
from orchestrator.study.recipes import read_yaml_mapping
from orchestrator.study.settings import flatten_settings


class _Dumper(yaml.SafeDumper):
    """Quotes strings such as "1e-3", which `read_yaml` would take for numbers."""


_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?[0-9.]+[eE][-+]?[0-9]+$"), list("-+.0123456789")
)


def list_study_files(study: Study) -> list[Path]:
    """Return the study's file, then the user's recipes that it is based on, directly or not."""
    files = [find_study_file(study.source).resolve()]
    settings = [*study.common_settings]
    settings += [s for levels in study.levels.values() for level in levels.values() for s in level]
    for setting in settings:  # grows with each recipe's settings
        file = Path(str(setting.value)).resolve() if setting.key == "base" else None
        if file and file.is_file() and file not in files:
            files.append(file)
            settings += flatten_settings(read_yaml_mapping(file), str(file), file.parent)
    return files


def read_study_documents(files: list[Path]) -> dict[str, tuple[dict[str, Any], Rule]]:
    """Return the content of each of `files` with its rule, by its name in the archive."""
    documents: dict[str, tuple[dict[str, Any], Rule]] = {}
    for index, file in enumerate(files):
        name = f"source/{file.name}"
        if name in documents:
            name = f"source/{index}-{file.name}"
        document = read_yaml_mapping(file)
        is_study = index == 0 and not is_recipe(document)
        documents[name] = document, StudySpec if is_study else Content.SETTING
    return documents


def render_yaml(document: dict[str, Any]) -> str:
    """Return `document` as YAML, with its key order preserved."""
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)
