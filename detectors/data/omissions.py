"""Images and boxes that an evaluation split leaves out, which a table has to report."""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from detectors.config.data import LayoutFormat
from detectors.data.diagnostics import Problem
from detectors.data.split import Split

# Problem kind -> what follows its count.
_OMITTED = {
    "unannotated": "images have no XML file and are left out of scoring",
    "no_box": "rows of the test labels have a class but no box, and count as no object",
    "unread_boxes": "XML files of the test set have unread boxes outside any <object>",
}


def count_unlisted_images(
    format: LayoutFormat, unused_files: Iterable[Problem], evaluation: Split, train: Split | None
) -> int:
    """Count the images in no split that may belong to `evaluation`.

    `unused_files` is the result of `find_unused_files`. Images count if their directory holds
    images of `evaluation` and none of `train`. A CSV table lists only the images that have a row,
    so for that format a directory that is shared with `train` counts too.
    """
    unused = [item for item in unused_files if item.kind == "unread" and item.image_count]
    if not unused:
        return 0
    directories, train_directories = _list_directories(evaluation), set()
    if train:
        train_directories = _list_directories(train) - (directories if format == "csv" else set())

    def is_in_evaluation(directory: Path) -> bool:
        """The nearest directory that holds images of a split decides."""
        for ancestor in map(str, (directory, *directory.parents)):
            if ancestor in directories or ancestor in train_directories:
                return ancestor not in train_directories
        return False

    return sum(
        item.image_count for item in unused if is_in_evaluation(Path(os.path.normpath(item.file)))
    )


def _list_directories(split: Split) -> set[str]:
    prefixes = np.unique(np.strings.rpartition(split.files, b"/")[0]).tolist()
    return {os.path.normpath(split.root / os.fsdecode(prefix)) for prefix in prefixes}


def describe_omissions(
    format: LayoutFormat,
    problems: Iterable[Problem],
    *,
    unlisted_count: int,
    skipped_count: int = 0,
) -> tuple[str, ...]:
    """Return a sentence for each kind of omission from an evaluation split.

    `problems` are those of its reader. `skipped_count` images were dropped by `data.skip_bad`.
    """
    counts = Counter(problem.kind for problem in dict.fromkeys(problems))
    sentences = [f"{counts[kind]:,} {text}." for kind, text in _OMITTED.items() if counts[kind]]
    if unlisted_count:
        cause = "have no row in the CSV table" if format == "csv" else "are in no split"
        sentences.append(
            f"{unlisted_count:,} images in the test images' directory {cause}, and are left out of"
            " scoring. False detections on them are not counted."
        )
    if skipped_count:
        sentences.append(
            f"{skipped_count:,} missing or damaged test images are left out of scoring."
        )
    return tuple(sentences)
