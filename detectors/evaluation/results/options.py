"""Options for reading a result file. The CLI imports this module, so it has no slow imports."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

ClassIds = Literal["ids", "from-0", "from-1", "ids+1", "ids-1"]
ImageIds = Literal[
    "ids", "file-names", "from-0", "from-1", "ids+1", "ids-1", "names-from-0", "names-from-1"
]


def format_flag(key: str, value: str = "") -> str:
    """Return option `key` with its `value` as a command-line flag."""
    return f"--{key.replace('_', '-')} {value}".strip()


@dataclass(frozen=True)
class ReadOptions:
    """How to interpret the image and class ids of a result file."""

    skip_unknown_classes: bool = False
    class_ids: ClassIds | None = None  # None: the format's default, checked against the boxes
    image_ids: ImageIds | None = None
    format_option: Callable[[str, str], str] = (
        format_flag  # (key, value) -> the user's syntax, for messages
    )
