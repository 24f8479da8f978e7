"""Protects a paper that was written against a numbers file with non-unique keys.

In such a file `a-b` could be the key of the row `a b`. It is now the key of the row `a-b`, so a
paper that uses it would print another row's number. The key is an error until the user deletes the
file.
"""

import re
from collections import Counter

from orchestrator.study.slugs import DIGEST_SEPARATOR
from orchestrator.tables.paper.macros import FORMAT_MARKER

_DEFINITION = re.compile(r"^\\setdetsweep\{([^{}]*)\}\{(.*)\}$", re.MULTILINE)
_ERROR = (
    r"\PackageError{detsweep}{The key \detokenize{%s} referred to another name}"
    r"{Check each use of it, then delete the numbers file and write it again.}"
)


def has_ambiguous_keys(numbers_file: str) -> bool:
    """Return True if the content `numbers_file` defines macros and has no format marker."""
    return r"\setdetsweep" in numbers_file and FORMAT_MARKER not in numbers_file


def make_ambiguous_slug(name: str) -> str:
    """Return the key or file stem that such a file has for `name`."""
    return "-".join(re.findall(r"[A-Za-z0-9=+_.]+", name)).strip(".") or "x"


def _make_ambiguous_key(key: str) -> tuple[str, ...]:
    study, subject, quantity = re.sub(f"{DIGEST_SEPARATOR}[0-9a-f]+", "", key).split("/")
    if match := re.fullmatch(r"class-(.+?)(-sd)?", quantity):
        quantity = f"class-{make_ambiguous_slug(match[1])}{match[2] or ''}"
    subject = re.sub("(-again)+$", "", make_ambiguous_slug(subject))
    return study, subject, quantity


def block_reassigned_keys(content: str, previous_content: str) -> str:
    """Return the numbers file `content`, with an error as the value of each reassigned key."""
    values = dict(_DEFINITION.findall(content))
    previous_values = dict(_DEFINITION.findall(previous_content))
    blocked_keys = {key for key, value in previous_values.items() if value == _ERROR % key}
    if has_ambiguous_keys(previous_content):
        counts = Counter(map(_make_ambiguous_key, values))
        blocked_keys |= {
            key
            for key, value in values.items()
            if counts[_make_ambiguous_key(key)] > 1 and previous_values.get(key, value) != value
        }

    def replace_value(match: re.Match[str]) -> str:
        key = match[1]
        return rf"\setdetsweep{{{key}}}{{{_ERROR % key}}}" if key in blocked_keys else match[0]

    return _DEFINITION.sub(replace_value, content)
