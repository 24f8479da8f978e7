"""Typed warnings about a result file."""

from dataclasses import dataclass
from enum import StrEnum, auto


class WarningKind(StrEnum):
    """The category of a `ResultWarning`."""

    SKIPPED_CLASS = auto()
    NAME_OVERRIDES_ID = auto()
    UNKNOWN_NAMES = auto()
    ID_MAPPING = auto()  # the boxes contradict `class_ids` or `image_ids`
    MISNUMBERED_IMAGES = auto()
    WRONG_IMAGES = auto()
    WRONG_CLASSES = auto()
    BOX_FORMAT = auto()
    IMAGE_SIZE = auto()
    INCOMPLETE = auto()
    DUPLICATE_DETECTIONS = auto()
    UNSORTED = auto()


@dataclass(frozen=True)
class ResultWarning:
    """A problem in a result file that does not prevent scoring it."""

    kind: WarningKind
    message: str

    @property
    def is_informational(self) -> bool:
        """True if the score is valid despite the warning, so the file needs no `trust`."""
        return self.kind in (WarningKind.SKIPPED_CLASS, WarningKind.NAME_OVERRIDES_ID)
