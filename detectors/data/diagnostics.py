"""Dataset problems, and their aggregation into errors and warnings."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from detectors.base.errors import InputError

_MAX_LISTED_ERRORS = 200

# Non-fatal problem kinds that are counted. The text follows the count in the warning.
COUNTED_WARNINGS = {
    "zero_size": "boxes have no area inside their image and are not trained on",
    "past_edge": "boxes run past the image's edge and are clipped for training",
    "no_label_file": "images have no label file and count as empty",
    "unannotated": "images have no XML file and are left out",
    "exif_ignored": "images were annotated without their EXIF rotation, so it is not applied",
    "no_images": "splits have no images: they can be scored, but not trained on",
    "ends_early": "sequences have frames after their last box, which count as empty",
    "skipped": "bad images are skipped",
    "overlap": "images are in both training and evaluation",
    "repeated": "boxes are exact repeats of another in their image",
    "listed_twice": "images are described twice in one split",
    "no_box": "rows have a class but no box, and count as no object",
    "extra_column": "rows have a sixth column, which is not read; it must not be an angle",
    "unread_boxes": "XML files have boxes outside any <object>, which are not read",
}
# Non-fatal problem kinds whose messages are shown individually.
INDIVIDUAL_WARNING_KINDS = ("unread", "split", "classes", "areas")
INFORMATIONAL_KIND = "spare"  # data that is correctly unused: listed, but not a warning
_MAX_INDIVIDUAL_WARNINGS = 8


class Problem(NamedTuple):
    """An error, warning or note about one file of a dataset."""

    kind: str
    file: str
    message: str
    image: str = ""  # the entry of Split.files that `data.skip_bad` would leave out
    image_count: int = 0  # of unused images, if `file` is their directory

    @property
    def is_fatal(self) -> bool:
        return self.kind not in (*COUNTED_WARNINGS, *INDIVIDUAL_WARNING_KINDS, INFORMATIONAL_KIND)

    def __str__(self) -> str:
        return f"{self.file}: {self.message}"


class Diagnostic(NamedTuple):
    """One warning about a dataset. Code selects by `kind`; `message` is only for display."""

    kind: str
    message: str


def make_unreadable_problem(error: InputError) -> Problem:
    """Return a fatal problem for the annotation file that raised `error`."""
    return Problem("annotation", str(error.source), error.message)


def raise_on_fatal_problems(problems: Iterable[Problem]) -> None:
    """Raise one InputError that lists the fatal `problems`, if there are any."""
    errors = list(dict.fromkeys(problem for problem in problems if problem.is_fatal))
    if not errors:
        return
    lines = [f"  {error}" for error in errors[:_MAX_LISTED_ERRORS]]
    if len(errors) > _MAX_LISTED_ERRORS:
        lines.append(
            f"  and {len(errors) - _MAX_LISTED_ERRORS:,} more; `detsweep data check` lists all"
        )
    if any(error.image for error in errors):
        lines.append("To continue without the missing or bad images, set data.skip_bad=true.")
    count_text = "an error" if len(errors) == 1 else f"{len(errors):,} errors"
    raise InputError("\n".join([f"the dataset has {count_text}:", *lines]))


def summarize_problems(problems: Iterable[Problem]) -> list[Diagnostic]:
    """Return the warnings for `problems`.

    Each kind in `COUNTED_WARNINGS` gets a count and an example.
    """
    problems = list(dict.fromkeys(problems))
    counted_problems = [problem for problem in problems if problem.kind in COUNTED_WARNINGS]
    examples = {problem.kind: problem.file for problem in reversed(counted_problems)}
    counts = Counter(problem.kind for problem in counted_problems)
    individual = [
        Diagnostic(problem.kind, str(problem))
        for problem in problems
        if problem.kind in INDIVIDUAL_WARNING_KINDS
    ]
    if len(individual) > _MAX_INDIVIDUAL_WARNINGS + 1:
        message = (
            f"{len(individual) - _MAX_INDIVIDUAL_WARNINGS:,} more like these; see `detsweep data "
            f"check`"
        )
        individual[_MAX_INDIVIDUAL_WARNINGS:] = [Diagnostic("truncated", message)]
    counted = [
        Diagnostic(kind, f"{count:,} {COUNTED_WARNINGS[kind]} (first: {examples[kind]})")
        for kind, count in counts.items()
    ]
    return counted + individual
