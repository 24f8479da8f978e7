"""Packaging the code that workers may lack: detsweep itself, and the plugins beside a study."""

import re
import shutil
from contextlib import suppress
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

from detectors import plugins
from detectors.base.errors import InputError
from detectors.plugins import PROJECT_PACKAGES, collect_sources, is_installed
from orchestrator.planning.planner import make_plan
from orchestrator.study.loader import Study
from orchestrator.study.recipes import read_recipe

_PLUGIN_TYPE_PATTERN = re.compile(r"'([^\W\d]\w*(?:\.\w+)*):[\w.]+'")


def package_code(study: Study | None, output_directory: Path) -> None:
    """Copy detsweep and the plugin files of `study` to `output_directory`."""
    for name in PROJECT_PACKAGES:
        ignore_caches = shutil.ignore_patterns("__pycache__")
        shutil.copytree(str(files(name)), output_directory / name, ignore=ignore_caches)
    # So that a node where detsweep is not installed can still report its version.
    dist_info_directory = output_directory / f"detsweep-{version('detsweep')}.dist-info"
    dist_info_directory.mkdir()
    metadata = f"Metadata-Version: 2.1\nName: detsweep\nVersion: {version('detsweep')}\n"
    (dist_info_directory / "METADATA").write_text(metadata, encoding="utf-8")
    if study is None:
        return
    for file in list_plugin_files(study):
        destination = output_directory / file.relative_to(study.directory)
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, destination)


def list_plugin_files(study: Study) -> list[Path]:
    """Return the files in the study's directory that define its plugins, or that they import or
    read.
    """
    levels = (level for factor in study.levels.values() for level in factor.values())
    settings = [*study.common_settings, *(setting for level in levels for setting in level)]
    recipes = [read_recipe(str(s.value)) for s in settings if s.key == "base"]
    modules = _PLUGIN_TYPE_PATTERN.findall(repr([study.spec.model_dump(), settings, recipes]))
    try:
        candidate_files = [source.file for source in collect_sources(modules).values()]
    except (SyntaxError, ValueError) as error:
        raise InputError(f"a plugin cannot be read: {error}", source=study.source) from None
    candidate_files += _list_files_read(study) if modules else []
    return [
        file
        for file in dict.fromkeys(candidate_files)
        if file.is_relative_to(study.directory) and not is_installed(file)
    ]


def _list_files_read(study: Study) -> list[Path]:
    """Return the files that the plugins of `study` read in a dry run.

    If planning fails, as when only the cluster has the data, return those read so far, such as on
    import.
    """
    with suppress(InputError):
        return [
            file
            for snapshot in make_plan(study, "fp32").plugin_snapshots
            for file in snapshot.paths
        ]
    return list(plugins.get_files_read())
