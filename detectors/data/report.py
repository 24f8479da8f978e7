"""The report of `detsweep data check`, which collects fatal problems instead of raising them."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detectors.base.errors import InputError
from detectors.config.data import DataConfig
from detectors.data.annotations import encode_names
from detectors.data.dataset import (
    find_label_problems,
    find_overlapping_images,
    open_index,
    sort_classes,
)
from detectors.data.diagnostics import INFORMATIONAL_KIND, Problem, make_unreadable_problem
from detectors.data.formats import PROTOCOLS
from detectors.data.images import apply_image_metadata, has_no_images, scan_images
from detectors.data.index import DatasetIndex
from detectors.data.samples import clip_split_boxes, find_box_problems
from detectors.data.split import Split
from detectors.data.split_expressions import (
    build_run_splits,
    find_unused_splits,
    has_split,
    resolve_split_expression,
)
from detectors.data.subsets import filter_images, find_used_classes, merge_categories, merge_splits
from detectors.data.unused_files import find_unused_files

PERCENTILES = (5, 25, 50, 75, 95)


@dataclass(frozen=True)
class DatasetReport:
    """The splits and problems of a dataset."""

    index: DatasetIndex
    splits: dict[str, Split]
    run_splits: (
        tuple[Split, Split] | None
    )  # the training and evaluation splits that a run would use
    problems: list[Problem]

    @property
    def classes(self) -> tuple[str, ...]:
        splits = list(self.splits.values())
        categories = merge_categories(splits)
        used = set().union(*map(find_used_classes, splits))
        # Roboflow lists the project itself as a category, the parent of the real ones.
        parents = {parent for _, parent in categories.values()} - used
        names = [
            n
            for n, (_, supercategory) in categories.items()
            if n not in parents or supercategory != "none"
        ]
        return sort_classes(self.index, names, *splits)

    def select_readable_images(self) -> Split | None:
        """Return the readable images of the first split that has any, training split first."""
        invalid_files = encode_names(
            [problem.image for problem in self.problems if problem.is_fatal]
        )
        for split in [*(self.run_splits or ()), *self.splits.values()]:
            if readable := filter_images(
                split, (split.contents != b"") & ~np.isin(split.files, invalid_files)
            ):
                return readable
        return None

    def collect_image_paths(self) -> set[Path]:
        """Return the paths of the images of all splits."""
        return {split.path(i) for split in self.splits.values() for i in range(len(split))}

    def build_summary(self) -> dict[str, Any]:
        """Return the report as the JSON object of `detsweep data check --json`."""
        layout, classes = self.index.layout, self.classes
        return {
            "format": layout.format,
            "protocol": PROTOCOLS[layout.format],
            "root": str(layout.root),
            "train": self.run_splits[0].name if self.run_splits else None,
            "eval": self.run_splits[1].name if self.run_splits else None,
            "classes": list(classes),
            "splits": {
                name: self._compute_split_statistics(split, classes)
                for name, split in self.splits.items()
            },
            "problems": [
                {
                    "kind": item.kind,
                    "fatal": item.is_fatal,
                    "file": item.file,
                    "message": item.message,
                }
                for item in self.problems
                if item.kind != INFORMATIONAL_KIND
            ],
            "unused": [str(item) for item in self.problems if item.kind == INFORMATIONAL_KIND],
        }

    def _compute_split_statistics(self, split: Split, classes: tuple[str, ...]) -> dict[str, Any]:
        boxes, has_area = clip_split_boxes(split)
        usable, image_indices = has_area & ~split.crowd, split.owners()
        counts = np.bincount(split.labels[usable], minlength=len(split.classes))
        by_class = dict(zip(split.classes, counts.tolist(), strict=True))
        in_pixels = (split.sizes[image_indices, 0] > 0) | (self.index.layout.format != "yolo")
        widths, heights = (boxes[:, 2:] - boxes[:, :2])[usable & in_pixels].T
        return {
            "images": len(split),
            "boxes": int(usable.sum()),
            "annotations": len(boxes),
            "labelled": split.labelled,
            "empty_images": int((np.diff(split.offsets) == 0).sum()),
            "difficult": int(split.difficult.sum()),
            "crowd": int(split.crowd.sum()),
            "zero_size": int((~has_area).sum()),
            "ignore_regions": len(split.ignore_boxes),
            "per_class": {name: by_class.get(name, 0) for name in classes},
            "box_size": _compute_percentiles(np.sqrt(widths * heights)),
            "aspect_ratio": _compute_percentiles(widths / heights),
        }


def _compute_percentiles(values: NDArray[np.float64]) -> dict[str, float] | None:
    if not len(values):
        return None
    results = np.percentile(values, PERCENTILES).round(2).tolist()
    return {f"p{percentile}": value for percentile, value in zip(PERCENTILES, results, strict=True)}


def check_dataset(config: DataConfig) -> DatasetReport:
    """Read and validate every split of the dataset in `config`."""
    index = open_index(config)
    splits: dict[str, Split] = {}
    problems: list[Problem] = []
    for name in index.layout.readers:
        try:
            annotations = index[name]
        except InputError as error:
            problems.append(make_unreadable_problem(error))
            continue
        split, image_problems = apply_image_metadata(
            annotations.split, scan_images(annotations.split), index.layout.format == "yolo"
        )
        if has_no_images(split, image_problems):
            message = (
                f"has none of the {len(split):,} images of '{name}'; --images sets their directory"
            )
            image_problems = [Problem("no_images", str(split.path(0).parent), message)]
        problems += image_problems + find_box_problems(split)
        splits[name] = split
    split_annotations = [index[name] for name in splits]
    problems = (
        find_label_problems(split_annotations, index.layout.format, config.classes) + problems
    )
    problems += find_unused_files(index)

    run_splits = None
    if len(splits) == len(index.layout.readers):
        # A missing default split is only reported, but a split that the user named must exist.
        try:
            run_splits = build_run_splits(
                index, config, partial(_merge_checked_splits, index, splits)
            )
        except InputError as error:
            if config.train or config.eval:
                raise
            problems.append(Problem("split", str(index.layout.root), f"for a run, {error}"))
        pairs = [run_splits] if run_splits else []
        problems += (
            find_unused_splits(index, run_splits[0].name, run_splits[1].name) if run_splits else ()
        )
        if has_split(index, "train"):
            other_names = [name for name in ("val", "test") if has_split(index, name)]
            train, *eval_splits = (
                _merge_checked_splits(index, splits, name, "") for name in ["train", *other_names]
            )
            pairs += [(train, split) for split in eval_splits]
        overlap_problems = [
            problem for pair in reversed(pairs) for problem in find_overlapping_images(*pair)
        ]
        problems += {problem.file: problem for problem in overlap_problems}.values()
    return DatasetReport(
        index, splits, run_splits, sorted(dict.fromkeys(problems), key=lambda p: not p.is_fatal)
    )


def _merge_checked_splits(
    index: DatasetIndex, splits: dict[str, Split], expression: str, key: str
) -> Split:
    return merge_splits(
        expression, [splits[name] for name in resolve_split_expression(index, expression, key)]
    )
