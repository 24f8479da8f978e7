"""Static analysis of the files that a plugin's source passes to read calls.

The result is a prediction. It lets a run id cover a file that is read late in training, and it
never invalidates a result.
"""

import ast
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import islice, product
from pathlib import Path
from typing import Any

from detectors.plugins.file_access_tracking import is_machine_file
from detectors.plugins.source_digests import Source

_READ_METHODS = ("read_text", "read_bytes")
_WRITE_METHODS = ("write_text", "write_bytes", "touch", "unlink")
_READ_FUNCTIONS = (
    *("load", "load_file", "loadtxt", "genfromtxt", "fromfile", "safe_open"),
    *("imread", "read_image", "decode_image", "read_file", "read_csv", "read_json"),
)
_WRITE_FUNCTIONS = (
    *("save", "save_file", "savez", "savez_compressed", "savetxt", "tofile", "dump"),
    *("imwrite", "to_csv", "to_json", "FileHandler"),
)
_MAX_VALUES = 64
_MAX_DEPTH = 8


def _join_paths(*components: str) -> str:
    return str(Path(*components))


_PATH_FUNCTIONS: dict[str, Callable[..., str]] = {
    **dict.fromkeys(("Path", "join", "str", "fspath", "abspath", "realpath"), _join_paths),
    "dirname": lambda path, *_: str(Path(path).parent),
}
_PATH_METHODS: dict[str, Callable[..., str]] = {
    **dict.fromkeys(("joinpath", "resolve", "absolute", "as_posix"), _join_paths),
    "with_name": lambda path, *names: _join_paths(str(Path(path).parent), *names),
}


def find_literal_inputs(source: Source, options: Mapping[str, Any]) -> set[Path]:
    """Return the existing files that `source` reads and does not write, given its `options`."""
    if source.file.suffix != ".py":
        return set()
    tree = ast.parse(source.content)
    evaluator = _PathEvaluator(tree, source.file, options)
    inputs, outputs = set[str](), set[str]()
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        name = _get_name(call.func)
        receiver = [call.func.value] if isinstance(call.func, ast.Attribute) else []
        arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
        if name == "open":
            is_write = any(map(_is_write_mode, arguments))
            (outputs if is_write else inputs).update(evaluator.evaluate(*receiver, *arguments[:1]))
        elif name in _READ_METHODS + _READ_FUNCTIONS:
            inputs |= evaluator.evaluate(*(receiver if name in _READ_METHODS else arguments[:1]))
        elif name in _WRITE_METHODS + _WRITE_FUNCTIONS:
            outputs |= evaluator.evaluate(*(receiver if name in _WRITE_METHODS else arguments))
    files = _select_files(inputs) - _select_files(outputs)
    return {file for file in files if not is_machine_file(file, source.file)}


def _select_files(names: set[str]) -> set[Path]:
    # Unlike `Path.is_file` in Python 3.12, `isfile` accepts any string.
    return {Path(os.path.abspath(n)) for n in names if os.path.isfile(n)}  # noqa: PTH100, PTH113


def _is_write_mode(node: ast.expr) -> bool:
    mode = set(str(node.value)) if isinstance(node, ast.Constant) else set()
    return mode <= set("rwaxbt+") and not mode.isdisjoint("wax+")


def _get_name(node: ast.AST) -> str:
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


class _PathEvaluator:
    """A variable or attribute may have any value that the module assigns to that name."""

    def __init__(self, tree: ast.Module, file: Path, options: Mapping[str, Any]) -> None:
        self._assignments: dict[str, list[ast.expr]] = defaultdict(list)
        for name, value in {**options, "__file__": str(file)}.items():
            if isinstance(value, str):
                self._assignments[name].append(ast.Constant(value))
        for node in ast.walk(tree):
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    self._assign(target, node.value)

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            for pair in zip(target.elts, value.elts, strict=False):
                self._assign(*pair)
        elif _get_name(target) != _get_name(value):
            self._assignments[_get_name(target)].append(value)

    def evaluate(self, *nodes: ast.expr, depth: int = 0) -> set[str]:
        """Return the strings that any of `nodes` may evaluate to."""
        if depth > _MAX_DEPTH:
            return set()
        return {value for node in nodes for value in self._evaluate_node(node, depth)}

    def _evaluate_node(self, node: ast.expr, depth: int) -> set[str]:
        def apply(function: Callable[..., str], *operands: ast.expr) -> set[str]:
            choices = (sorted(self.evaluate(operand, depth=depth)) for operand in operands)
            return {function(*values) for values in islice(product(*choices), _MAX_VALUES)}

        match node:
            case ast.Constant(value=str(text)):
                return {text}
            case ast.Attribute(value=path, attr="parent"):
                return apply(_PATH_FUNCTIONS["dirname"], path)
            case ast.Name(id=name) | ast.Attribute(attr=name):
                return self.evaluate(*self._assignments[name], depth=depth + 1)
            case ast.BinOp(op=ast.Div()):
                return apply(_join_paths, node.left, node.right)
            case ast.BinOp(op=ast.Add()):
                return apply(str.__add__, node.left, node.right)
            case ast.JoinedStr(values=values):
                return apply(lambda *texts: "".join(texts), *values)
            case ast.FormattedValue(value=value):
                return self.evaluate(value, depth=depth)
            case ast.Call(func=ast.Attribute(value=path, attr=name)) if name in _PATH_METHODS:
                return apply(_PATH_METHODS[name], path, *node.args)
            case ast.Call(args=[_, *_]) if _get_name(node.func) in _PATH_FUNCTIONS:
                return apply(_PATH_FUNCTIONS[_get_name(node.func)], *node.args)
        return set()
