"""Opening a dataset for a run, or only its ground truth for scoring."""

import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from detectors.base.errors import InputError, format_suggestion
from detectors.config.components import Component
from detectors.config.data import SYNTHETIC_DATASET_PATH, DataConfig, LayoutFormat
from detectors.config.evaluation import Protocol
from detectors.data.annotations import Annotations, Layout, encode_names
from detectors.data.cache import (
    CacheEntry,
    compute_entry_digest,
    get_entry_path,
    read_entry,
    write_entry,
)
from detectors.data.diagnostics import (
    Diagnostic,
    Problem,
    raise_on_fatal_problems,
    summarize_problems,
)
from detectors.data.duplicate_images import compute_related_groups
from detectors.data.formats import PROTOCOLS, find_layout
from detectors.data.images import apply_image_metadata, has_no_images, list_pixel_keys, scan_images
from detectors.data.index import DatasetIndex
from detectors.data.label_validation import (
    find_class_warnings,
    find_object_warnings,
    prepare_for_scoring,
)
from detectors.data.near_duplicates import compute_signatures, find_near_duplicates
from detectors.data.omissions import count_unlisted_images, describe_omissions
from detectors.data.samples import clip_split_boxes, find_box_problems
from detectors.data.split import Split
from detectors.data.split_expressions import (
    build_run_splits,
    exclude_val_from_default_train,
    find_unused_splits,
    is_generated_holdout,
    resolve_split_expression,
    select_split,
)
from detectors.data.subsets import (
    filter_images,
    find_used_classes,
    limit_images,
    merge_categories,
    relabel_split,
    split_holdout,
)
from detectors.data.unused_files import find_unused_files

_CLI_OPTION_BY_KEY: dict[str | None, str | None] = {
    "data.path": None,
    "data.format": "--format",
    "data.images": "--images",
}
_NON_CONTENT_FIELDS = ("name", "digest", "root", "files")
_ID_FIELDS = ("image_ids", "class_ids")
# Up to this fraction of data.val may occur in another split. Those images are dropped from it.
_MAX_VAL_OVERLAP_FRACTION = 0.1
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    """The validated splits of a run.

    `eval.classes` starts with `classes`, followed by the classes that do not occur in training.
    """

    train: Split
    eval: Split
    format: LayoutFormat
    diagnostics: tuple[Diagnostic, ...]
    omissions: tuple[str, ...]  # what `eval` omits, as sentences that contain no path
    leaked_fraction: float  # the fraction of `eval` images that are also in `train`
    val: Split | None = None  # disjoint from the other splits; `train.digest` covers it

    @property
    def classes(self) -> tuple[str, ...]:
        """The classes that a detector learns, without background."""
        return self.train.classes

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(diagnostic.message for diagnostic in self.diagnostics)

    @property
    def protocol(self) -> Protocol:
        return PROTOCOLS[self.format]


def open_index(config: DataConfig) -> DatasetIndex:
    """Locate the dataset of `config`, and return its index. Splits are read on first access."""
    if config.path is None:
        raise InputError("is required: specify the dataset directory", "data.path")
    path = Path(config.path)
    if config.path == SYNTHETIC_DATASET_PATH:
        from detectors.data.synthetic import ensure_synthetic_dataset

        path = ensure_synthetic_dataset()
    return DatasetIndex(find_layout(path, config.format, config.images))


def open_dataset(config: DataConfig) -> Dataset:
    """Open and validate the splits of a run. One InputError lists all fatal problems."""
    return _open_with_validation_split(config) if config.val else _open_splits(config)


def _open_splits(config: DataConfig, val: str | None = None) -> Dataset:
    """Open the training and evaluation splits. The split `val` is not reported as unused."""
    index = open_index(config)
    train, evaluation = build_run_splits(index, config, partial(select_split, index))
    train_name, eval_name = train.name, evaluation.name
    train_names = eval_names = resolve_split_expression(index, train_name, "data.train")
    if not is_generated_holdout(index.layout.readers, eval_name):
        eval_names = resolve_split_expression(index, eval_name, "data.eval")
    split_annotations = [index[name] for name in dict.fromkeys(train_names + eval_names)]
    classes = config.classes or sort_classes(index, find_used_classes(train), train)
    splits = [
        limit_images(split, config.limit, config.holdout_seed) for split in (train, evaluation)
    ]
    image_scans = [scan_images(split) for split in splits]

    inputs = [annotations.split.digest for annotations in split_annotations] + [
        scan["digest"] for scan in image_scans
    ]
    key = [config.model_dump(), train_name, eval_name, inputs]
    paths = [get_entry_path("split", [role, key]) for role in ("train", "eval")]
    entries = [entry for path in paths if (entry := read_entry(path))]
    if len(entries) < len(paths):
        problems = find_label_problems(split_annotations, index.layout.format, config.classes)
        new_entries = _validate_splits(index, config, splits, image_scans, classes, problems)
        for path, values in zip(paths, new_entries, strict=True):
            write_entry(path, values)
        entries = [
            read_entry(path) or values for path, values in zip(paths, new_entries, strict=True)
        ]
    train, evaluation = map(Split.from_entry, entries, paths)
    unused_splits = find_unused_splits(
        index, train_name, eval_name, in_folds=bool(config.folds), val=val
    )
    unused_files, format = find_unused_files(index), index.layout.format
    diagnostics = [Diagnostic(*values) for values in entries[0]["diagnostics"]]
    diagnostics += summarize_problems([*unused_splits, *unused_files])
    omissions = describe_omissions(
        format,
        [problem for name in eval_names for problem in index[name].problems],
        unlisted_count=count_unlisted_images(format, unused_files, evaluation, train),
        skipped_count=len(splits[1]) - len(evaluation),
    )
    return Dataset(train, evaluation, format, tuple(diagnostics), omissions, entries[0]["leaked"])


def _open_with_validation_split(config: DataConfig) -> Dataset:
    index = open_index(config)
    config_without_val = exclude_val_from_default_train(index, config).model_copy(
        update={"val": None}
    )
    dataset = _open_splits(config_without_val, config.val)
    if is_generated_holdout(index.layout.readers, config.val):
        train, val = split_holdout(dataset.train, config.holdout, config.holdout_seed)
        train, val = _assign_content_digest(train), prepare_for_scoring(val, index.layout.format)
    else:
        resolve_split_expression(index, str(config.val), "data.val")
        train = dataset.train
        overrides = {"train": train.name, "eval": config.val, "folds": None, "fold": 0}
        val = open_dataset(config_without_val.model_copy(update=overrides)).eval
        val = relabel_split(val, (*train.classes, *sorted({*val.classes} - {*train.classes})))
    if not val.labelled:
        raise InputError(
            f"'{val.name}' has no labels, so it cannot select the best weights", "data.val"
        )
    for key, other_split in (("data.eval", dataset.eval), ("data.train", train)):
        other_pixel_keys = set(list_pixel_keys(other_split))
        is_unique = np.array(
            [pixel_key not in other_pixel_keys for pixel_key in list_pixel_keys(val)]
        )
        if is_unique.mean() < 1 - _MAX_VAL_OVERLAP_FRACTION:
            overlap_message = (
                f"'{val.name}' shares {len(is_unique) - is_unique.sum():,} of its "
                f"{len(is_unique):,} images"
            )
            raise InputError(f"{overlap_message} with {key}, '{other_split.name}'", "data.val")
        val = filter_images(val, is_unique)
    val = _assign_content_digest(val)
    combined_digest = compute_entry_digest({"train": train.digest, "val": val.digest})
    return replace(dataset, train=replace(train, digest=combined_digest), val=val)


def _validate_splits(
    index: DatasetIndex,
    config: DataConfig,
    splits: list[Split],
    image_scans: list[CacheEntry],
    classes: tuple[str, ...],
    problems: list[Problem],
) -> list[CacheEntry]:
    """Validate the training and evaluation `splits`, and return them as cache entries."""
    checked_splits = []
    for split, scan in zip(splits, image_scans, strict=True):
        split, image_problems = apply_image_metadata(split, scan, index.layout.format == "yolo")
        if has_no_images(split, image_problems):
            message = f"none of the {len(split):,} images of '{split.name}' exists"
            raise InputError(
                f"{message} (first: {split.path(0)}); specify their directory", "data.images"
            )
        checked_splits.append(split)
        problems += image_problems
    if config.skip_bad:
        problem_by_image = {
            problem.image: problem for problem in problems if problem.is_fatal and problem.image
        }
        checked_splits = [
            filter_images(split, ~np.isin(split.files, encode_names(list(problem_by_image))))
            for split in checked_splits
        ]
        problems = [problem for problem in problems if problem.image not in problem_by_image]
        problems += [problem._replace(kind="skipped") for problem in problem_by_image.values()]
    raise_on_fatal_problems(problems)

    train, evaluation = (
        checked_splits[0],
        prepare_for_scoring(checked_splits[1], index.layout.format),
    )
    if not (clip_split_boxes(train)[1] & ~train.crowd).any():
        raise InputError(f"'{train.name}' has no usable box to train on", "data.train")
    if not len(evaluation):
        raise InputError(f"'{evaluation.name}' has no images", "data.eval")
    overlap_problems = find_overlapping_images(train, evaluation)
    problems += find_box_problems(train) + find_box_problems(evaluation) + overlap_problems
    diagnostics = summarize_problems(problems)
    if not (config.eval or config.folds) and is_generated_holdout(
        index.layout.readers, evaluation.name
    ):
        message = f"{len(evaluation):,} images of '{train.name}' are held out for scoring"
        diagnostics.append(Diagnostic("holdout", message))
    if unseen := sort_classes(index, find_used_classes(evaluation) - set(classes), evaluation):
        message = f"{len(unseen)} classes never occur in training, and score 0: {', '.join(unseen)}"
        diagnostics.append(Diagnostic("unseen_classes", message))
    if evaluation.labelled:
        # Scoring breaks ties by image id, so renumber to make results independent of the file's
        # ids.
        evaluation = replace(evaluation, image_ids=np.arange(len(evaluation)).astype(np.bytes_))
        # The bootstrap resamples these groups. Treating copies as independent would make intervals
        # too narrow.
        evaluation = replace(evaluation, groups=compute_related_groups(evaluation))
    final_splits = [
        relabel_split(train, classes),
        relabel_split(evaluation, classes + unseen, train),
    ]
    metadata = {"diagnostics": diagnostics, "leaked": len(overlap_problems) / len(evaluation)}
    return [_assign_content_digest(split).to_entry() | metadata for split in final_splits]


def find_label_problems(
    split_annotations: list[Annotations],
    format: LayoutFormat,
    classes: tuple[str, ...] | None = None,
) -> list[Problem]:
    """Return reader problems, label warnings, and an error for each object not in `classes`."""
    problems = []
    for annotations in split_annotations:
        problems += [*annotations.problems, *find_object_warnings(annotations, format)]
        for label, name in enumerate(annotations.split.classes):
            if classes and name not in classes:
                message = (
                    f"unknown class '{name}', not in data.classes; "
                    f"{format_suggestion(name, classes)}"
                )
                object_indices = np.flatnonzero(annotations.split.labels == label).tolist()
                problems += [
                    annotations.make_object_problem("unknown_class", object_index, message)
                    for object_index in object_indices
                ]
    return problems + list(find_class_warnings(split_annotations))


def find_overlapping_images(train: Split, evaluation: Split) -> list[Problem]:
    """Return a problem for each image of `evaluation` whose pixels are also in `train`."""
    train_files = dict(zip(list_pixel_keys(train), train.files.tolist(), strict=True))
    copy_indices = find_near_duplicates(compute_signatures(evaluation), compute_signatures(train))
    matched_files = [
        train_files.get(key) or (train.files[index] if index >= 0 else None)
        for key, index in zip(list_pixel_keys(evaluation), copy_indices.tolist(), strict=True)
    ]
    message = f"is in '{evaluation.name}' and also in '{train.name}', as"
    return [
        Problem("overlap", str(evaluation.path(image)), f"{message} {os.fsdecode(file)}")
        for image, file in enumerate(matched_files)
        if file
    ]


def sort_classes(index: DatasetIndex, classes: Iterable[str], *splits: Split) -> tuple[str, ...]:
    """Sort `classes` by name, so that class ids do not matter. YOLO classes are sorted by id."""
    if index.layout.format != "yolo":
        return tuple(sorted(classes))
    categories = merge_categories(splits)
    return tuple(sorted(classes, key=lambda name: categories[name][0]))


def _assign_content_digest(split: Split) -> Split:
    # An unlabelled split produces a submission file, which does depend on the ids.
    excluded_fields = _NON_CONTENT_FIELDS + (_ID_FIELDS if split.labelled else ())
    content = {
        name: value for name, value in split.to_entry().items() if name not in excluded_fields
    }
    return replace(split, digest=compute_entry_digest(content))


def read_eval_split_with_source_ids(config: DataConfig) -> Split:
    """Return the evaluation split with the dataset's original ids and every declared class."""
    index = open_index(config)
    return build_run_splits(index, config, partial(select_split, index))[1]


def list_classes_before_limit(config: DataConfig) -> set[str]:
    """Return the classes used in the training or evaluation split, ignoring `data.limit`."""
    index = open_index(config)
    return set().union(
        *map(find_used_classes, build_run_splits(index, config, partial(select_split, index)))
    )


def find_ground_truth_layout(
    path: str | Path, format: str | Component | None, images: str | Path | None
) -> Layout:
    """Call `find_layout`, with errors that name the options of `detsweep score`."""
    try:
        return find_layout(path, format, images)
    except InputError as error:
        error.key = _CLI_OPTION_BY_KEY.get(error.key, error.key)
        raise


def describe_ground_truth_omissions(layout: Layout, ground_truth: Split) -> tuple[str, ...]:
    """Return what `ground_truth`, read from `layout`, omits. See `Dataset.omissions`."""
    if layout.format not in ("csv", "voc"):  # the other formats also list images without objects
        return ()
    index = DatasetIndex(layout)
    names = resolve_split_expression(index, ground_truth.name, "--split")
    unused_files = find_unused_files(index) if layout.format == "csv" else []
    return describe_omissions(
        layout.format,
        [problem for name in names for problem in index[name].problems],
        unlisted_count=count_unlisted_images(layout.format, unused_files, ground_truth, None),
    )


def read_ground_truth(
    path: str | Path,
    split: str | None = None,
    format: str | Component | None = None,
    images: str | Path | None = None,
) -> Split:
    """Return the annotations of `split`, with every declared class.

    Only YOLO requires the images.
    """
    index = DatasetIndex(find_ground_truth_layout(path, format, images))
    names = list(index.layout.readers)
    if split is None and len(names) > 1:
        raise InputError(f"name one of the splits: {', '.join(names)}", "--split", path)
    split = split or names[0]
    split_annotations = [index[name] for name in resolve_split_expression(index, split, "--split")]
    problems = [
        *index.layout.problems,
        *find_label_problems(split_annotations, index.layout.format),
    ]
    raise_on_fatal_problems(problem._replace(image="") for problem in problems)
    relevant = (problem for problem in problems if problem.kind not in ("no_label_file", "split"))
    for diagnostic in summarize_problems(relevant):
        _log.warning(f"the ground truth: {diagnostic.message}")
    ground_truth = select_split(index, split, "--split")
    if index.layout.format == "yolo":
        ground_truth, problems = apply_image_metadata(
            ground_truth, scan_images(ground_truth), fractions=True
        )
        problems = [problem for problem in problems if problem.kind != "lossy_image"]
        if problems:  # no size was annotated, so these are all missing or bad images
            message = f"YOLO boxes are fractions of their images' sizes, but {problems[0]}"
            raise InputError(message, source=path)
    ground_truth = prepare_for_scoring(ground_truth, index.layout.format)
    return _assign_content_digest(
        relabel_split(ground_truth, sort_classes(index, ground_truth.classes, ground_truth))
    )
