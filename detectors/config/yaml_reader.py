"""Strict YAML parsing: `1e-3` is a number, `on` is a string, and duplicate keys are errors."""

import re
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import yaml

from detectors.base.errors import InputError, translate_os_errors

MAX_BYTES = 4_000_000
MAX_VALUES = 1_000_000
MAX_DEPTH = 50

_STRUCTURAL_SPACES = re.compile(r"(^|[:,-])[ \xa0]+", re.MULTILINE)
_TAG = "tag:yaml.org,2002:"
_SCALAR_PATTERNS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*(_[0-9]{3})*)",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}


class NodeSize(NamedTuple):
    """The size of a YAML node with its aliases expanded."""

    value_count: int
    depth: int


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict] = {  # type: ignore[misc]
        None: [
            (_TAG + name, re.compile(f"^({pattern})$"))
            for name, pattern in _SCALAR_PATTERNS.items()
        ]
    }


def read_yaml(path: Path) -> Any:
    """Read and parse the YAML file at `path`. Mapping keys are strings, exactly as written."""
    with translate_os_errors("read", path), path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise InputError(f"is over the limit of {MAX_BYTES:,} bytes", source=path)
    return parse_yaml(content, path)


def parse_yaml(content: str | bytes, source: object) -> Any:
    """Parse `content`, or raise an InputError that names `source`."""
    try:
        loader = _Loader(_normalize_whitespace(content, source))
        root = loader.get_single_node()
        if root is None:
            return None
        _validate_node(root, [], {}, source)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}" if error.problem_mark else None
        raise InputError(f"not valid YAML: {error.problem}", line, source) from None
    except yaml.YAMLError as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"is not UTF-8 text ({reason}); save it as UTF-8", None, source) from None
    except (ValueError, KeyError) as error:  # a value that is invalid for its !!tag
        raise InputError(f"not valid YAML: {error}", None, source) from None
    except RecursionError:
        raise InputError(f"nests over the limit of {MAX_DEPTH} levels", None, source) from None


def _normalize_whitespace(content: str | bytes, source: object) -> str:
    """Decode `content` and replace tabs, which PyYAML rejects almost everywhere, with spaces.

    Indentation that mixes tabs and spaces is ambiguous, and raises InputError.
    """
    reader = yaml.reader.Reader(content)  # decodes the text by YAML's encoding rules
    # Text copied from a web page has no-break spaces in its indentation and after separators.
    text = _STRUCTURAL_SPACES.sub(
        lambda match: match[0].replace("\xa0", " "), reader.buffer.removesuffix("\0")
    )
    indents = [line[: -len(line.lstrip())] for line in text.splitlines()]
    tabbed_lines = [line_number for line_number, indent in enumerate(indents, 1) if "\t" in indent]
    if tabbed_lines and any(" " in indent for indent in indents):
        message = "both tabs and spaces are used to indent; use spaces"
        raise InputError(message, f"line {tabbed_lines[0]}", source)
    return text.replace("\t", " ")


def _validate_node(
    node: yaml.Node, path: list[str], sizes: dict[int, NodeSize], source: object
) -> NodeSize:
    """Return the size of `node`. Reject duplicate keys and excessive alias expansion."""
    cached_size = sizes.get(id(node))
    if len(path) + (cached_size.depth if cached_size else 0) > MAX_DEPTH:
        raise RecursionError
    if cached_size:
        return cached_size
    children: dict[str, yaml.Node] = {}
    if isinstance(node, yaml.SequenceNode):
        children = {str(position): child for position, child in enumerate(node.value)}
    elif isinstance(node, yaml.MappingNode):
        for key, child in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise InputError("a key should be plain text", f"line {line}", source)
            if key.value in children:
                dotted_key = ".".join([*path, key.value])
                raise InputError(f"duplicate key, given again on line {line}", dotted_key, source)
            if key.tag != _TAG + "merge":
                key.tag = _TAG + "str"
            children[key.value] = child
    child_sizes = [
        _validate_node(child, [*path, key], sizes, source) for key, child in children.items()
    ]
    size = NodeSize(
        1 + sum(child_size.value_count for child_size in child_sizes),
        max((1 + child_size.depth for child_size in child_sizes), default=0),
    )
    if size.value_count > MAX_VALUES:
        raise InputError(f"expands past the limit of {MAX_VALUES:,} values", None, source)
    sizes[id(node)] = size
    return size
