"""Importing `module:Class`, with a digest that always describes the code that is loaded.

A plugin is imported once and cached, so an edit cannot change it during a study. `set_search_path`
starts the next study, and unloads the modules that have changed.
"""

import importlib
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from functools import cache, reduce
from importlib.util import cache_from_source
from inspect import ismodule
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from detectors.base.errors import InputError, format_suggestion
from detectors.base.files import compute_json_digest
from detectors.base.seeding import seed_temporarily
from detectors.plugins import file_access_tracking, monkeypatches
from detectors.plugins.source_digests import (
    Source,
    collect_sources,
    find_module_file,
    get_top_package,
    is_installed,
    list_imports,
    read_module_source,
)

_CLOCK_SLACK_SECONDS = 2

_imported_sources: dict[str, Source] = {}
_study_directory: Path | None = None
_added_to_path: list[str] = []


class ImportEffects(NamedTuple):
    """What importing a module changed in the rest of the process."""

    patches: list[monkeypatches.Patch]
    path: list[str]  # what it added to `sys.path`


_import_effects: dict[str, ImportEffects] = {}  # by the module that a plugin's type names


class Plugin(NamedTuple):
    """A loaded plugin: its factory, its sources, and the module that its type names."""

    factory: Any
    sources: dict[str, Source]  # by module
    module: str

    @property
    def digest(self) -> str:
        return compute_json_digest(
            {module: source.digest for module, source in self.sources.items()}
        )

    @property
    def text_digest(self) -> str:
        return compute_json_digest(
            {module: source.text_digest for module, source in self.sources.items()}
        )

    @property
    def directory(self) -> Path | None:
        """The `sys.path` entry that it was imported from."""
        if (source := self.sources.get(self.module)) is None:
            return None
        return source.file.parents[self.module.count(".") + (source.file.stem == "__init__")]


def set_search_path(directory: Path | None, *other_directories: Path) -> None:
    """Import plugins from these directories, in place of those of the previous call."""
    global _study_directory
    sys.path[:] = [entry for entry in sys.path if entry not in _added_to_path]
    _study_directory = directory.resolve() if directory else None
    entries = dict.fromkeys(str(path.resolve()) for path in (directory, *other_directories) if path)
    _added_to_path[:] = [entry for entry in entries if entry not in sys.path]
    # Last, so that a file there cannot shadow a library.
    sys.path += _added_to_path
    importlib.invalidate_caches()
    load_plugin.cache_clear()
    try:
        changed = any(
            read_module_source(module) != source for module, source in _imported_sources.items()
        )
    except (OSError, SyntaxError, ValueError):  # loading it again reports the error
        changed = True
    # Only importing the plugins again shows which files they read now.
    if (files_read := get_files_read()) or changed:
        files = {n: vars(m).get("__file__") for n, m in list(sys.modules.items()) if ismodule(m)}
        _unload_modules(
            [
                *_imported_sources,
                *(n for n, file in files.items() if file and Path(file) in files_read),
            ]
        )
        file_access_tracking.file_digests.clear()


def get_files_read() -> dict[Path, str]:
    """Return the digest of each file that plugins have read, other than their sources."""
    sources = {source.file for source in _imported_sources.values()}
    return {
        file: digest
        for file, digest in dict(file_access_tracking.file_digests).items()
        if file not in sources
    }


@contextmanager
def activate_plugins(plugins: Sequence[Plugin]) -> Iterator[None]:
    """Apply the import effects of `plugins` in the block, and redirect stdout to stderr."""
    if not plugins:
        yield
        return
    effects, path = (
        [_import_effects[p.module] for p in plugins if p.module in _import_effects],
        list(sys.path),
    )
    sys.path[:0] = [entry for effect in effects for entry in effect.path]
    try:
        with (
            monkeypatches.apply_patches(p for e in effects for p in e.patches),
            redirect_stdout(sys.stderr),
        ):
            yield
    finally:
        sys.path[:] = path


@cache
def load_plugin(name: str) -> Plugin:
    """Import `name`, which is `module:Class` or `module:function`. Raises InputError."""
    module, _, attribute = name.partition(":")
    if not all(component.isidentifier() for component in f"{module}.{attribute}".split(".")):
        raise InputError(f"'{name}' should be module:Class, as in necks:Gate for necks.py")
    if module == "__main__":
        raise InputError(f"workers cannot import '{name}'; put it in a file beside the study")
    try:
        return _import_plugin(module, attribute)
    except InputError as error:
        raise InputError(f"cannot import '{name}': {error}") from None
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot import '{name}': {describe_error(error)}") from error


def describe_error(error: BaseException) -> str:
    """Format `error` on one line, with its innermost location in a plugin's files."""
    stack = traceback.extract_tb(error.__traceback__)
    frames = [frame for frame in stack if file_access_tracking.is_plugin_code(frame.filename)]
    location = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}{location}"


def _import_plugin(module: str, attribute: str) -> Plugin:
    _reject_shadowed_modules([module])
    sources = collect_sources([module])
    for name, source in sources.items():
        if _study_directory and source.file == find_module_file(name, _study_directory):
            _reject_shadowed_modules(list_imports(name, source.file))
    if any(_may_be_stale(name, source) for name, source in sources.items()):
        _unload_modules(sources)
    for name, source in sources.items():
        if name not in sys.modules and not is_installed(source.file):
            # The bytecode cache misses an edit that keeps the file's size and mtime in seconds.
            with suppress(OSError):
                Path(cache_from_source(str(source.file))).unlink()
    _register_sources(sources)

    loaded = _import_module(module)
    try:
        factory: Any = reduce(getattr, attribute.split("."), loaded)
    except AttributeError:
        public_names = [name for name in vars(loaded) if not name.startswith("_")]
        raise InputError(
            f"'{attribute}' is not in {module}; {format_suggestion(attribute, public_names)}"
        ) from None
    if not callable(factory):
        raise InputError("it should be a class or a function")
    # A base class, or what is exported here, may come from another installed package.
    base_modules = {
        getattr(item, "__module__", module) for item in getattr(factory, "__mro__", [factory])
    }
    if external_modules := {
        name for name in base_modules if get_top_package(name) not in map(get_top_package, sources)
    }:
        sources = collect_sources(external_modules) | sources
        _register_sources(sources)
    return Plugin(factory, sources, module)


def _register_sources(sources: dict[str, Source]) -> None:
    _imported_sources.update(sources)
    for source in sources.values():
        file_access_tracking.register_plugin_code(source.file)


def _import_module(module: str) -> Any:
    if module in sys.modules:
        return sys.modules[module]
    effects, path = ImportEffects([], []), list(sys.path)
    try:
        with (
            monkeypatches.capture_patches(effects.patches),
            redirect_stdout(sys.stderr),
            file_access_tracking.track_data_files(),
            seed_temporarily(0),
        ):
            return importlib.import_module(module)
    finally:
        effects.path.extend(entry for entry in sys.path if entry not in path)
        sys.path[:], _import_effects[module] = path, effects


def _reject_shadowed_modules(modules: Iterable[str]) -> None:
    for module in sorted(modules):
        expected = find_module_file(module, _study_directory) if _study_directory else None
        if expected and (actual := find_module_file(module)) != expected:
            conflict = actual or "an installed module"
            raise InputError(
                f"'{module}' resolves to {conflict}, not to {expected}; rename your module"
            )


def _may_be_stale(module: str, source: Source) -> bool:
    """Return whether the module in memory could differ from its file."""
    if module not in sys.modules:
        return False
    if module in _imported_sources:
        return _imported_sources[module] != source
    file = getattr(sys.modules[module], "__file__", None)
    start_time = psutil.Process().create_time() - _CLOCK_SLACK_SECONDS
    is_edited = source.file.stat().st_ctime > start_time
    return is_edited or file is None or Path(file).resolve() != source.file


def _unload_modules(modules: Iterable[str]) -> None:
    for module in modules:
        _imported_sources.pop(module, None)
        _import_effects.pop(module, None)
        unloaded = sys.modules.pop(module, None)
        parent, _, name = module.rpartition(".")
        # Otherwise `from parent import name` would still find it.
        if unloaded and getattr(sys.modules.get(parent), name, None) is unloaded:
            delattr(sys.modules[parent], name)
