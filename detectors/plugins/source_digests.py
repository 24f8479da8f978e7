"""The user's source files that a module depends on, found by parsing and not by importing."""

import ast
import hashlib
import json
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import decode_source, resolve_name
from pathlib import Path
from typing import NamedTuple

PROJECT_PACKAGES = ("detectors", "orchestrator", "experiments", "detsweep")
# Imports of these are not followed: their versions are provenance, and not part of a run id.
LIBRARIES = {
    *PROJECT_PACKAGES,
    *("torch", "torchvision", "timm", "numpy", "pydantic"),
    *sys.stdlib_module_names,
}


class Source(NamedTuple):
    """A source file, with its content and digest."""

    file: Path
    content: bytes
    digest: str  # of its syntax tree, without comments, docstrings and layout

    @classmethod
    def read(cls, file: Path) -> "Source":
        """Read `file` and compute its digest."""
        content = file.read_bytes()
        code = _serialize_syntax(ast.parse(content, str(file))) if file.suffix == ".py" else None
        hash_input = content if code is None else json.dumps(code).encode()
        return cls(file, content, hashlib.sha256(hash_input).hexdigest())

    @property
    def text_digest(self) -> str:
        """The digest in runs and weights of format 1. It ignores only line endings and a BOM."""
        is_text = self.file.suffix == ".py"
        text = decode_source(self.content).encode() if is_text else self.content
        return hashlib.sha256(text).hexdigest()


def _serialize_syntax(node: object) -> object:
    """Convert a syntax tree to JSON values, omitting empty fields, which Python versions add."""
    if isinstance(node, list):
        return [_serialize_syntax(item) for item in node if not _is_no_op(item)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if not isinstance(node, ast.AST):
        return node
    fields = ((name, _serialize_syntax(value)) for name, value in ast.iter_fields(node))
    return [type(node).__name__, {name: value for name, value in fields if value}]


def _is_no_op(node: object) -> bool:
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_docstring or isinstance(node, ast.Pass)


def get_top_package(module: str) -> str:
    """Return the first component of the dotted name `module`."""
    return module.partition(".")[0]


def is_installed(file: Path) -> bool:
    """Return whether `file` is inside site-packages or dist-packages."""
    return not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


def find_module_file(module: str, directory: Path | None = None) -> Path | None:
    """Return the file that a new import of `module` would run, or its file in `directory`."""
    top, *submodules = module.split(".")
    spec = PathFinder.find_spec(top, [str(directory)]) if directory else _find_top_spec(top)
    for name in submodules:
        search_path = list(spec.submodule_search_locations or ()) if spec else []
        spec = PathFinder.find_spec(name, search_path)
    return Path(spec.origin).resolve() if spec and spec.origin and spec.has_location else None


def _find_top_spec(name: str) -> ModuleSpec | None:
    # importlib.util.find_spec would use sys.modules, which may hold another study's file.
    return next(filter(None, (finder.find_spec(name, None) for finder in sys.meta_path)), None)


def read_module_source(module: str) -> Source | None:
    """Return the source that a new import of `module` would run, or None if it has no file."""
    return Source.read(file) if (file := find_module_file(module)) else None


def collect_sources(modules: Iterable[str]) -> dict[str, Source]:
    """Return `modules`, and their imports from their own packages or from uninstalled code."""
    pending = {name for module in modules for name in _list_with_parents(module)}
    packages = set(map(get_top_package, pending))
    sources, visited = {}, set[str]()
    while pending := pending - visited:
        visited.add(module := pending.pop())
        if get_top_package(module) in LIBRARIES or (file := find_module_file(module)) is None:
            continue
        if (get_top_package(module) in packages or not is_installed(file)) and (
            source := read_module_source(module)
        ):
            sources[module] = source
            pending |= list_imports(module, file)
    return sources


def list_imports(module: str, file: Path) -> set[str]:
    """Return every name that may be a module that `file` imports, inside functions too."""
    if file.suffix != ".py":
        return set()
    package = module if file.stem == "__init__" else module.rpartition(".")[0]
    names = []
    for node in ast.walk(ast.parse(file.read_bytes(), str(file))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level <= len(_list_with_parents(package)):
            base = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{base}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Call) and _is_dynamic_import(node):
            # The name is known only when it runs, so every sibling module counts.
            names += _list_modules(file.parent, package)
    return {name for full_name in names for name in _list_with_parents(full_name)}


def _is_dynamic_import(call: ast.Call) -> bool:
    name = getattr(call.func, "attr", None) or getattr(call.func, "id", None)
    return name in ("import_module", "__import__")


def _list_modules(directory: Path, package: str) -> Iterator[str]:
    for file in directory.rglob("*.py") if package else directory.glob("*.py"):
        components = [package, *file.relative_to(directory).with_suffix("").parts]
        yield ".".join(name for name in components if name not in ("", "__init__"))


def _list_with_parents(module: str) -> list[str]:
    components = module.split(".") if module else []
    return [".".join(components[: count + 1]) for count in range(len(components))]
