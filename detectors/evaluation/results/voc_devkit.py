"""The VOC devkit's results: a file for each class, with 1-based inclusive corners."""

import io
import tarfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from detectors.base.errors import InputError
from detectors.base.files import replace_atomically
from detectors.data.split import Split
from detectors.evaluation.detections import Detections
from detectors.evaluation.results import common, id_mappings, join

_COLUMNS = ("image", "score", "xmin", "ymin", "xmax", "ymax")
_ONE_BASED = np.array([1.0, 1.0, 0.0, 0.0])


def read_results(context: common.ReadContext, texts: list[common.TextFile]) -> Detections:
    """Return the detections in `texts`, which has one file for each class."""
    ground_truth = context.ground_truth
    files = _map_class_files(context, texts)
    missing_labels = np.setdiff1d(
        ground_truth.labels, id_mappings.match_class_names(ground_truth, list(files))
    )
    context.warn_missing_files("classes", [ground_truth.classes[label] for label in missing_labels])
    batches, id_index = [], common.build_name_index(common.decode_names(ground_truth.image_ids))
    for label, text in enumerate(files.values()):
        image_keys, numbers, format_location = common.read_table(
            text, lambda line: line.rsplit(None, 5), _COLUMNS
        )
        names, first_indices, key_indices = common.factorize_keys(image_keys)
        images, images_by_id = (
            id_mappings.match_image_names(ground_truth, names),
            id_mappings.look_up_indices(id_index, names),
        )
        if (images < 0).any() and (images_by_id >= 0).all():
            images = images_by_id
        elif (images < 0).any():
            key = int(images.argmin())
            message = join.describe_unknown_image(context, names[key], is_number=False)
            raise InputError(message, format_location(first_indices[key]), text.path)
        detections = Detections(
            images[key_indices], numbers[:, 1:] - _ONE_BASED, numbers[:, 0], key_indices * 0 + label
        )
        batches.append(common.validate_detections(detections, format_location, text.path))
    detections, paths = Detections.concatenate(batches), [text.path for text in files.values()]
    keys = join.FileKeys(
        [None] * len(files),
        list(files),
        detections.labels,
        lambda key: paths[key].name,
        paths[0].parent,
    )
    return join.resolve_classes(context, keys, detections)


def count_class_file_prefixes(classes: Sequence[str], texts: list[common.TextFile]) -> Counter[str]:
    """Count the files whose stem ends in a class name, by the prefix before that name."""
    pairs = ((text.path.stem, name) for text in texts for name in classes)
    return Counter(
        stem.removesuffix(name) for stem, name in pairs if f"_{stem}".endswith(f"_{name}")
    )


def _map_class_files(
    context: common.ReadContext, texts: list[common.TextFile]
) -> dict[str, common.TextFile]:
    """Map class names to files.

    Class names may contain underscores, so the most common prefix is used.
    """
    classes = context.ground_truth.classes
    if not (prefixes := count_class_file_prefixes(classes, texts)):
        raise InputError(
            f"no result file is named after a class, as in comp4_det_test_{classes[0]}.txt, "
            f"after an image of split '{context.ground_truth.name}', as in "
            f"{context.ground_truth.path(0).stem}.txt, or after a sequence, as in M0101.txt",
            source=texts[0].path.parent,
        )
    prefix = max(prefixes, key=lambda prefix: (prefixes[prefix], -len(prefix)))
    files = {}
    for text in texts:
        stem = text.path.stem
        name = stem.removeprefix(prefix)
        if not stem.startswith(prefix):
            if "_" in stem:
                message = (
                    f"the other files are named {prefix}<class>.txt; keep one result set per "
                    f"directory"
                )
                raise InputError(message, source=text.path)
        elif name in classes or text.content.strip():
            files[name] = text
    return files


def write_results(split: Split, detections: Detections, output_directory: Path, name: str) -> Path:
    """Write the tar.gz archive for the VOC evaluation server, and return its path."""
    image_ids = common.decode_names(split.image_ids)
    path = output_directory / f"{name}.tar.gz"
    with (
        replace_atomically(path) as temp_path,
        tarfile.open(temp_path, "w:gz", compresslevel=6) as archive,
    ):
        for label, class_name in enumerate(split.classes):
            if "/" in class_name or "\\" in class_name:
                raise InputError(f"the class '{class_name}' cannot be part of a file's name")
            class_detections = detections.take(np.flatnonzero(detections.labels == label))
            rows = common.format_detection_rows(
                class_detections, lambda boxes: boxes + _ONE_BASED, " "
            )
            lines = (f"{image_ids[image]} {score} {box}\n" for image, _, box, score in rows)
            content = "".join(lines).encode(errors="surrogateescape")
            # comp4 is the competition that allows external data, such as ImageNet weights.
            member = tarfile.TarInfo(f"results/VOC2012/Main/comp4_det_test_{class_name}.txt")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path
