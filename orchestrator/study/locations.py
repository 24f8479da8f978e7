"""Absolute paths and URLs in settings, and the file names that replace them in shared output."""

import re
from collections.abc import Callable
from pathlib import PureWindowsPath
from typing import Any

# Their values are class names, which may look like paths: Open Images has "/m/01g317".
CLASS_NAME_KEYS = frozenset({"classes", "same_classes", "id2label", "label2id"})

_URL = r"[A-Za-z][\w+.-]*://"
_REMOTE_HOST = r"(?:[\w.-]+@)?[\w.-]+:"  # as in scp's HOST:/PATH
_PATH_CHARACTERS = r"[^\s'\"`,;(){}<>\[\]]"
_LOCATION = re.compile(rf"{_URL}|(?:{_REMOTE_HOST}|~[\w.-]*)?/\S|[A-Za-z]:\\|\\\\\w")
_URL_IN_TEXT = re.compile(rf"{_URL}{_PATH_CHARACTERS}+")
PATH_IN_TEXT = re.compile(
    r"(?<![^\s'\"`=,+({<\[])"
    rf"(?:(?:file://|{_REMOTE_HOST})?/[\w.@-]+/|~[A-Za-z_]*/|[A-Za-z]:\\)"
    rf"{_PATH_CHARACTERS}*(?<![.:])"
)


def is_location(value: str) -> bool:
    """Return True if the whole of `value` is an absolute path or a URL."""
    return bool(_LOCATION.match(value))


def get_file_name(location: str) -> str:
    """Return the last component of an absolute path or URL, without host, login or query."""
    if scheme := re.match(_URL, location):
        path = re.split("[?#]", location[scheme.end() :].rpartition("@")[2])[0].partition("/")[2]
        # The last component of a webhook is its secret, so only a name with a suffix is kept.
        name = PureWindowsPath(path)
        return name.name if name.suffix else "URL"
    components = PureWindowsPath(location).parts  # splits at both kinds of separator
    is_home = components[-2:-1] in (("home",), ("Users",)) or components[-1].startswith("~")
    return "~" if is_home else components[-1]


def shorten_setting(value: str, shorten: Callable[[str], str] = get_file_name) -> str:
    """Apply `shorten` to `value` if it is a location, or else to each location inside it."""
    if is_location(value):
        return shorten(value)
    for pattern in (_URL_IN_TEXT, PATH_IN_TEXT):
        value = pattern.sub(lambda match: shorten(match[0]), value)
    return value


def map_setting_strings(
    value: Any, key: str, convert: Callable[[str, str], str], convert_key: Callable[[str], str]
) -> Any:
    """Return `value` with `convert(option, string)` for each string that is not a class name.

    `option` is the last component of the dotted `key` that the string is under. The keys of
    mappings go through `convert_key`.
    """
    option = key.rpartition(".")[2]
    if option in CLASS_NAME_KEYS and _is_name_collection(value):
        return value
    if isinstance(value, dict):
        return {
            convert_key(name): map_setting_strings(item, name, convert, convert_key)
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [map_setting_strings(item, key, convert, convert_key) for item in value]
    return convert(option, value) if isinstance(value, str) else value


def _is_name_collection(value: Any) -> bool:
    """Return whether `value` is a collection of class names.

    A plugin's option `classes` may be a path, and a factor `classes` has mappings as levels.
    """
    if isinstance(value, dict):
        return not any(isinstance(item, dict) for item in value.values())
    return isinstance(value, list | tuple)
