"""The output of `detsweep predict`: each image's file name, with its boxes as corners."""

import re

import msgspec
import numpy as np

from detectors.data.coco_syntax import extract_column, parse_json
from detectors.evaluation.detections import Detections
from detectors.evaluation.results import common, join
from detectors.evaluation.results.result_warnings import WarningKind

_FORMAT_KEYS = re.compile(r'"(detections|unreadable)"\s*:')


class _Detection(msgspec.Struct, gc=False):
    name: str = msgspec.field(name="class")
    score: float
    box: tuple[float, float, float, float]


class _Image(msgspec.Struct):
    file: str
    detections: list[_Detection]
    width: int = 0
    height: int = 0


class _Report(msgspec.Struct):
    images: list[_Image]
    unreadable: list[object] = []


def is_predict_output(text: common.TextFile) -> bool:
    """Return True if `text` has the keys of `detsweep predict` output, and not COCO's."""
    content = text.content
    return (
        text.is_json_object
        and '"annotations":' not in content
        and bool(_FORMAT_KEYS.search(content))
    )


def read_results(context: common.ReadContext, text: common.TextFile) -> Detections:
    """Return the detections in `text`, and warn of unreadable images and mismatched image sizes."""
    report = parse_json(text.content, _Report, "the output of detsweep predict", text.path)
    detected_images = [image for image in report.images if image.detections]
    boxes = [box for image in detected_images for box in image.detections]
    rows = np.repeat(
        np.arange(len(detected_images), dtype="i4"),
        [len(image.detections) for image in detected_images],
    )

    def format_location(row: int) -> str:
        return (
            f"detection {row - np.searchsorted(rows, rows[row])} of "
            f"{detected_images[rows[row]].file}"
        )

    files = [image.file for image in detected_images]
    keys = join.FileKeys([None] * len(files), files, rows, lambda _: "", text.path)
    images = join.resolve_image_names(context, keys)
    for image, size in zip(
        detected_images, context.ground_truth.sizes[images].tolist(), strict=True
    ):
        if all(size) and image.width and size != [image.width, image.height]:
            sizes = "{}x{}, but {}x{}".format(image.width, image.height, *size)
            context.add_warning(
                WarningKind.IMAGE_SIZE, f"{image.file} was {sizes} in the ground truth"
            )
            break
    if report.unreadable:
        message = f"predict could not read {len(report.unreadable):,} of the images"
        context.add_warning(WarningKind.INCOMPLETE, message)

    names, first_indices, labels = common.factorize_keys([box.name for box in boxes])
    corners = np.array([box.box for box in boxes]).reshape(-1, 4)
    detections = Detections(images[rows], corners, extract_column(boxes, "score"), labels)
    keys = join.FileKeys(
        [None] * len(names),
        names,
        labels,
        lambda key: format_location(first_indices[key]),
        text.path,
    )
    return join.resolve_classes(
        context, keys, common.validate_detections(detections, format_location, text.path)
    )
