"""Resolution of a file's image and class keys to ground-truth indices.

Names take precedence over ids. The id mapping is tested against the boxes.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from detectors.base.errors import InputError, format_suggestion
from detectors.data.directory_scan import get_basename, strip_suffix
from detectors.evaluation.detections import Detections
from detectors.evaluation.results import common, id_mappings, mismatch_checks
from detectors.evaluation.results.common import ReadContext, build_name_index, decode_names
from detectors.evaluation.results.id_mappings import IndexArray, look_up_indices, parse_integer_id
from detectors.evaluation.results.misnumbered_images import find_misnumbered_images
from detectors.evaluation.results.result_warnings import WarningKind

_PLURAL = {"image": "images", "class": "classes"}


@dataclass(frozen=True)
class FileKeys:
    """The K distinct image keys, or class keys, of the D detections in a file."""

    ids: Sequence[str | None]  # numbers or text
    names: Sequence[str | None]
    key_indices: NDArray[np.int32]  # (D,) the key of each detection
    format_location: common.LocationFormatter  # key index -> the location of its first use
    source: Path

    def make_error(self, key_index: int, message: str) -> InputError:
        """Return an InputError with `message`, located at the first use of key `key_index`."""
        return InputError(message, self.format_location(key_index), self.source)

    def get_key_text(self, key_index: int) -> str:
        """Return the name of key `key_index`, or else its id."""
        return self.names[key_index] or self.ids[key_index] or ""


def resolve_image_names(context: ReadContext, keys: FileKeys) -> IndexArray:
    """Return the (K,) image index of each key, for a format that has image names but no ids."""
    images = id_mappings.match_image_names(context.ground_truth, keys.names)
    if (images < 0).any():
        raise _make_unknown_image_error(context, keys, int(images.argmin()))
    _reject_name_collisions(keys, images)
    return images


def resolve_images(context: ReadContext, keys: FileKeys, detections: Detections) -> Detections:
    """Return `detections` with the ground-truth image index of each one's key."""
    ground_truth = context.ground_truth
    indices_by_name = id_mappings.match_image_names(ground_truth, keys.names)
    numbers = [parse_integer_id(key) for key in keys.ids]
    mappings = id_mappings.build_image_mappings(ground_truth, numbers)
    texts = [key if number is None else None for key, number in zip(keys.ids, numbers, strict=True)]
    is_text = np.array([text is not None for text in texts], bool)
    indices_by_text, default_mapping = (
        look_up_indices(build_name_index(decode_names(ground_truth.image_ids)), texts),
        "ids",
    )
    if (indices_by_text[is_text] < 0).any():
        indices_by_file = id_mappings.match_image_names(ground_truth, texts)
        indices_by_text = np.where(indices_by_file < 0, indices_by_text, indices_by_file)
        # If other ids are file names, a number is a file name too. Ultralytics mixes both.
        default_mapping = "file-names" if (mappings["file-names"][~is_text] >= 0).all() else "ids"
    mappings = {
        mapping_name: np.where(is_text, indices_by_text, images)
        for mapping_name, images in mappings.items()
    }
    mapping_name = context.options.image_ids or default_mapping

    keys = _drop_unknown_names(context, "image", keys, indices_by_name, mappings[mapping_name])
    _reject_name_collisions(keys, indices_by_name)
    _warn_name_id_conflicts(
        context,
        "image",
        keys,
        indices_by_name,
        mappings[mapping_name],
        decode_names(ground_truth.files),
    )
    mappings = {
        mapping_name: _prefer_names(keys, indices_by_name, images)
        for mapping_name, images in mappings.items()
    }
    if suggestion := mismatch_checks.suggest_image_mapping(
        ground_truth, replace(detections, images=keys.key_indices), mappings, mapping_name
    ):
        _report_better_mapping(context, "image", keys, mapping_name, suggestion)
    detections = replace(detections, images=mappings[mapping_name][keys.key_indices])
    if (mappings[mapping_name] < 0).any():
        error = _make_unknown_image_error(context, keys, int(mappings[mapping_name].argmin()))
        # A shifted range can extend past the last id. The classes are not resolved yet.
        resolved = detections.take(np.flatnonzero(detections.images >= 0))
        for warning in find_misnumbered_images(ground_truth, resolved, any_class=True):
            error.message += f"\nAlso, {warning.message}"
        raise error
    return detections


def resolve_classes(
    context: ReadContext,
    keys: FileKeys,
    detections: Detections,
    default_mapping: str = "ids",
    unscored_ids: Container = (),
) -> Detections:
    """Return `detections` with ground-truth class indices, without those of skipped classes.

    `default_mapping` is the format's id mapping, and `unscored_ids` are the ids that it never
    scores.
    """
    ground_truth = context.ground_truth
    indices_by_name = id_mappings.match_class_names(ground_truth, keys.names)
    numbers = [parse_integer_id(key) for key in keys.ids]
    is_text = np.array([number is None for number in numbers], bool)
    text_as_names = id_mappings.match_class_names(ground_truth, keys.ids)
    text_as_ids = look_up_indices(
        build_name_index([str(key) for key in ground_truth.class_ids]), keys.ids
    )
    indices_by_text = np.where(text_as_ids < 0, text_as_names, text_as_ids)
    if (
        text_as_names[is_text & (text_as_ids < 0)] >= 0
    ).any():  # among names, `7` may be a name too
        is_text, indices_by_text = (
            is_text | (text_as_names >= 0),
            np.where(text_as_names < 0, text_as_ids, text_as_names),
        )
    mappings = id_mappings.build_class_mappings(ground_truth, numbers)
    mappings = {
        mapping_name: np.where(is_text, indices_by_text, labels)
        for mapping_name, labels in mappings.items()
    }
    mapping_name = context.options.class_ids or default_mapping

    keys = _drop_unknown_names(context, "class", keys, indices_by_name, mappings[mapping_name])
    _warn_name_id_conflicts(
        context, "class", keys, indices_by_name, mappings[mapping_name], ground_truth.classes
    )
    mappings = {
        mapping_name: _prefer_names(keys, indices_by_name, labels)
        for mapping_name, labels in mappings.items()
    }
    detections, labels = replace(detections, labels=keys.key_indices), mappings[mapping_name]
    if suggestion := mismatch_checks.suggest_class_mapping(
        ground_truth, detections, mappings, mapping_name
    ):
        _report_better_mapping(context, "class", keys, mapping_name, suggestion)
    for key in np.flatnonzero(labels < 0).tolist():
        if keys.ids[key] in unscored_ids:
            message = f"skipped: class {keys.ids[key]} is never scored"
            context.add_warning(WarningKind.SKIPPED_CLASS, message)
        elif context.options.skip_unknown_classes:
            message = f"skipped: the ground truth has no class '{keys.get_key_text(key)}'"
            context.add_warning(WarningKind.SKIPPED_CLASS, message)
        else:
            is_number = not (is_text[key] or keys.names[key])
            hint = _build_unknown_class_hint(context, keys, key, detections, labels, is_number)
            error_message = f"the ground truth has no class '{keys.get_key_text(key)}'; {hint}"
            raise keys.make_error(key, _format_mapping_prefix(context, "class_ids") + error_message)
    detections = replace(detections, labels=labels[keys.key_indices])
    return (
        detections.take(np.flatnonzero(detections.labels >= 0))
        if (labels < 0).any()
        else detections
    )


def _prefer_names(
    keys: FileKeys, indices_by_name: IndexArray, indices_by_id: IndexArray
) -> IndexArray:
    return np.where(
        np.array([bool(name) for name in keys.names], bool), indices_by_name, indices_by_id
    )


def _drop_unknown_names(
    context: ReadContext,
    kind: str,
    keys: FileKeys,
    indices_by_name: IndexArray,
    indices_by_id: IndexArray,
) -> FileKeys:
    """Drop the names of `keys` if all are unknown (such as LABEL_0) and all ids resolve."""
    names = [name for name in keys.names if name]
    if not names or (indices_by_name >= 0).any() or (indices_by_id < 0).any():
        return keys
    if len(set(names)) > 1 or len(set(keys.ids)) == 1:  # one name for all ids is a placeholder
        context.add_warning(
            WarningKind.UNKNOWN_NAMES,
            f"the ground truth has none of its {kind} names, such as '{names[0]}', so its ids are "
            "used",
        )
    return replace(keys, names=[None] * len(keys.names))


def _warn_name_id_conflicts(
    context: ReadContext,
    kind: str,
    keys: FileKeys,
    indices_by_name: IndexArray,
    indices_by_id: IndexArray,
    true_names: Sequence[str],
) -> None:
    if len(
        conflicts := np.flatnonzero(
            (indices_by_name >= 0) & (indices_by_id >= 0) & (indices_by_name != indices_by_id)
        )
    ):
        key, name_kind = int(conflicts[0]), "file name" if kind == "image" else "class name"
        context.add_warning(
            WarningKind.NAME_OVERRIDES_ID,
            f"joined by name: the {name_kind} disagrees with the id for {len(conflicts):,} of its "
            f"{_PLURAL[kind]} (first: '{keys.names[key]}' has id {keys.ids[key]}, which is "
            f"'{true_names[indices_by_id[key]]}' in the ground truth)",
        )


def _reject_name_collisions(keys: FileKeys, images: IndexArray) -> None:
    """Reject paths such as train/1.jpg and val/1.jpg, which both resolve to 1.jpg."""
    first_paths: dict[int, str] = {}
    paths = common.normalize_separators([name or "" for name in keys.names])
    for key, (image, path) in enumerate(zip(images.tolist(), paths, strict=True)):
        first_path = first_paths.setdefault(image, path) if image >= 0 and "/" in path else path
        if first_path.rpartition("/")[0] != path.rpartition("/")[0]:
            raise keys.make_error(
                key, f"'{first_path}' and '{path}' cannot both be one image of the ground truth"
            )


def _report_better_mapping(
    context: ReadContext,
    kind: str,
    keys: FileKeys,
    mapping_name: str,
    suggestion: mismatch_checks.MappingSuggestion,
) -> None:
    """Raise InputError, or only warn if the user has set the id mapping explicitly."""
    option, format_option = f"{kind}_ids", context.options.format_option
    message = (
        f"its {kind} numbering seems to be "
        f"{id_mappings.ID_MAPPINGS[suggestion.mapping_names[0]][2]}: {suggestion.match_count:,} "
        f"of {suggestion.tested_count:,} confident boxes fit an object that way, and "
        f"{suggestion.current_match_count:,} as {id_mappings.ID_MAPPINGS[mapping_name][2]}"
    )
    hint = " or ".join(format_option(option, name) for name in suggestion.mapping_names)
    if len(suggestion.mapping_names) > 1:
        hint += ", whichever is correct; the boxes fit them equally well"
    if getattr(context.options, option) is None:
        raise InputError(f"{message}\nTo read it that way, give {hint}", source=keys.source)
    context.add_warning(WarningKind.ID_MAPPING, f"{message}; to read it that way, give {hint}")


def _make_unknown_image_error(context: ReadContext, keys: FileKeys, key_index: int) -> InputError:
    is_number = not keys.names[key_index] and parse_integer_id(keys.ids[key_index]) is not None
    message = describe_unknown_image(context, keys.get_key_text(key_index), is_number=is_number)
    return keys.make_error(key_index, _format_mapping_prefix(context, "image_ids") + message)


def _format_mapping_prefix(context: ReadContext, option: str) -> str:
    """Return an error prefix that names the user's id mapping, which may be the cause."""
    mapping_name = getattr(context.options, option)
    return f"with {context.options.format_option(option, mapping_name)}, " if mapping_name else ""


def describe_unknown_image(context: ReadContext, key_text: str, *, is_number: bool) -> str:
    """Return the error message for an image key that matches no ground-truth image, or several."""
    files = [
        get_basename(path)
        for path in common.normalize_separators(decode_names(context.ground_truth.files))
    ]
    stem = strip_suffix(get_basename(common.normalize_separators([key_text])[0]))
    if not is_number and sum(strip_suffix(file) == stem for file in files) > 1:
        return f"several images of the ground truth are named '{key_text}'"
    example = decode_names(context.ground_truth.image_ids[:1])[0] if is_number else files[0]
    mapping_hint = (
        f", or do they use another id mapping ({context.options.format_option('image_ids', 'HOW')})"
    )
    return (
        f"the ground truth has no image '{key_text}' (its images are named like '{example}'); "
        f"are these detections for another split{mapping_hint if is_number else ''}?"
    )


def _build_unknown_class_hint(
    context: ReadContext,
    keys: FileKeys,
    key_index: int,
    detections: Detections,
    labels: IndexArray,
    is_number: bool,
) -> str:
    """Return the hint for an unknown class.

    Suggest skipping only if the boxes show that it is safe.
    """
    ground_truth, format_option = context.ground_truth, context.options.format_option
    confusion = mismatch_checks.compute_confusion_matrix(ground_truth, detections, len(labels))
    resolved_keys = np.flatnonzero(labels >= 0)
    unused_classes = np.setdiff1d(np.arange(len(ground_truth.classes)), labels)
    unresolved_counts = confusion[labels < 0][:, unused_classes].sum(axis=0)
    if len(
        matching_classes := unused_classes[
            2 * unresolved_counts > confusion[:, unused_classes].sum(axis=0)
        ]
    ):
        other_key = keys.get_key_text(
            int(np.where(labels < 0, confusion[:, matching_classes[0]], 0).argmax())
        )
        reason = (
            f"the boxes of its class '{other_key}' match objects of "
            f"'{ground_truth.classes[matching_classes[0]]}', so "
        )
    elif (
        is_number
        and 2 * confusion[resolved_keys, labels[resolved_keys]].sum()
        <= confusion[resolved_keys].sum()
    ):
        reason = "the boxes do not confirm that its other class ids are the ground truth's, so "
    else:
        suggestion = (
            ""
            if is_number
            else format_suggestion(keys.get_key_text(key_index), ground_truth.classes)
        )
        skip_hint = (
            "skip classes that the ground truth lacks with "
            f"{format_option('skip_unknown_classes', '')}"
        )
        return f"{suggestion}\nOr {skip_hint}" if suggestion else f"you can {skip_hint}"
    if not is_number:
        return f"{reason}use the ground truth's name for that class"
    return (
        f"{reason}give class names (a category_name in each record, or a classes.txt beside "
        f"text files), or the id mapping if you know it ({format_option('class_ids', 'HOW')})"
    )
