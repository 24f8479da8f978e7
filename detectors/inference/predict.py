"""Prediction on new images with a trained detector."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps

from detectors import plugins
from detectors.base.errors import InputError, format_suggestion
from detectors.base.files import replace_atomically
from detectors.config.components import load_plugins
from detectors.config.evaluation import PostprocessConfig
from detectors.data.images import read_upright_image
from detectors.engine.detect import detect_shape_groups, group_by_shape
from detectors.engine.model_artifact import ModelArtifact
from detectors.ops.devices import DTYPES, get_native_precision
from detectors.ops.drawing import draw_boxes

ImageLike = str | os.PathLike[str] | NDArray[np.uint8] | Image.Image
Size = tuple[int, int]  # width, height

_BATCH_SIZE = 8


@dataclass(frozen=True, eq=False)
class Prediction:
    """The D detections of one image, sorted by descending score.

    Attributes:
    - `boxes`: (D, 4) x1, y1, x2, y2 in the image's pixels, after its EXIF rotation.
    - `scores`: (D,) confidence scores in [0, 1].
    - `labels`: (D,) indices into the detector's `classes`.
    - `names`: the D class names.
    - `size`: the image's width and height in pixels.
    """

    boxes: NDArray[np.floating]
    scores: NDArray[np.floating]
    labels: NDArray[np.int32]
    names: tuple[str, ...]
    size: Size

    def above(self, score: float) -> "Prediction":
        """Return a prediction with only the detections whose score is greater than `score`."""
        count = int((self.scores > score).sum())
        columns = (self.boxes[:count], self.scores[:count], self.labels[:count], self.names[:count])
        return Prediction(*columns, self.size)

    def records(self) -> list[dict[str, Any]]:
        """Return a dict per detection, with `class` (name), `score` and `box` (x1, y1, x2, y2)."""
        rows = zip(self.names, self.scores.tolist(), self.boxes.tolist(), strict=True)
        return [{"class": name, "score": score, "box": box} for name, score, box in rows]

    def drawn_on(self, image: ImageLike) -> Image.Image:
        """Return a copy of `image` with the boxes, class names and scores drawn on it.

        `image` is a file, a PIL image or an RGB uint8 (H, W, 3) array. The result is a PIL image.
        """
        canvas = Image.fromarray(load_pixels(image)).copy()
        captions = (
            f"{name} {score:.2f}" for name, score in zip(self.names, self.scores, strict=True)
        )
        boxes = list(zip(self.boxes.tolist(), self.labels.tolist(), captions, strict=True))
        draw_boxes(canvas, reversed(boxes))
        return canvas


class TrainedDetector:
    """A trained detector for inference, as `detsweep.load_detector` returns it.

    `classes` holds the class names. `predict` uses the NMS settings that the run was scored with.
    """

    def __init__(self, artifact: ModelArtifact, precision: str = "fp32") -> None:
        """`precision` is `fp32`, `bf16`, `fp16`, or `auto` for the device's native precision."""
        if precision not in (valid_names := ("auto", *DTYPES)):
            raise InputError(
                f"unknown '{precision}'; {format_suggestion(precision, valid_names)}", "precision"
            )
        self.loaded_plugins = list(load_plugins(artifact.config).values())
        with plugins.activate_plugins(self.loaded_plugins):
            self.network = artifact.detector.for_inference()
        self.config, self.classes = artifact.config, artifact.classes
        self.precision = (
            get_native_precision(self.network.device) if precision == "auto" else precision
        )

    def get_postprocess_config(self, min_score: float | None) -> PostprocessConfig:
        """Return the run's `eval` config, with `min_score` as its score threshold unless None."""
        if min_score is None:
            return self.config.eval
        if not 0 <= min_score <= 1:
            raise InputError(f"should be from 0 to 1, not {min_score}", "min_score")
        return self.config.eval.model_copy(update={"score_threshold": min_score})

    def predict(
        self, images: ImageLike | Iterable[ImageLike], min_score: float | None = None
    ) -> list[Prediction]:
        """Return a list with one `Prediction` per image, in input order.

        `images` is one image or an iterable of them. Each is a file, a PIL image or an RGB uint8
        (H, W, 3) array. Detections with a score above `min_score`, in [0, 1], are returned; it
        defaults to the run's `eval.score_threshold`. Raise InputError for an unreadable or invalid
        image.
        """
        is_single_image = isinstance(images, str | os.PathLike | Image.Image) or (
            isinstance(images, np.ndarray) and images.ndim < 4
        )
        inputs: Any = [images] if is_single_image else images
        # An iterator may reuse one buffer or file, so each item is read before the next is taken.
        is_parallel = isinstance(inputs, list | tuple | np.ndarray)
        config, batches = (
            self.get_postprocess_config(min_score),
            _map_in_batches(self._prepare_image, inputs, is_parallel),
        )
        return [
            prediction for batch in batches for prediction in self._predict_batch(batch, config)
        ]

    def predict_files(
        self, output_paths: Mapping[Path, Path], min_score: float | None, draw_score: float | None
    ) -> Iterator[tuple[Path, Prediction | InputError]]:
        """Yield each input file, a key of `output_paths`, with its prediction or read error.

        Unless `draw_score` is None, detections above it are drawn to a JPEG at the file's output
        path.
        """

        def read_file(file: Path) -> tuple[Path, Any]:
            try:
                return file, read_upright_image(file)
            except InputError as error:
                return file, error

        def save_drawing(
            item: tuple[Path, NDArray[np.uint8], Prediction],
        ) -> tuple[Path, Prediction]:
            file, pixels, prediction = item
            if draw_score is not None:
                with replace_atomically(output_paths[file]) as temp_path:
                    prediction.above(draw_score).drawn_on(pixels).save(
                        temp_path, "JPEG", quality=90
                    )
            return file, prediction

        for batch in _map_in_batches(read_file, output_paths):
            yield from (pair for pair in batch if isinstance(pair[1], InputError))
            images = {file: result for file, result in batch if not isinstance(result, InputError)}
            predictions = self.predict(list(images.values()), min_score)
            for results in _map_in_batches(
                save_drawing, zip(images, images.values(), predictions, strict=True)
            ):
                yield from results

    def _prepare_image(self, image: ImageLike) -> tuple[NDArray[np.uint8], Size]:
        pixels = load_pixels(image)
        resized = self.network.resize(pixels).copy()  # `resize` may return the caller's array
        return resized, (pixels.shape[1], pixels.shape[0])

    @torch.inference_mode()
    def _predict_batch(
        self, batch: list[tuple[NDArray[np.uint8], Size]], config: PostprocessConfig
    ) -> Iterator[Prediction]:
        shape_groups, sizes = (
            group_by_shape([pixels for pixels, _ in batch]),
            [size for _, size in batch],
        )
        with plugins.activate_plugins(self.loaded_plugins):
            detections = detect_shape_groups(
                self.network, shape_groups, sizes, config, self.precision
            )
        for index, (_, size) in enumerate(batch):
            image_detections = detections.take(np.flatnonzero(detections.images == index))
            names = tuple(self.classes[label] for label in image_detections.labels)
            yield Prediction(
                image_detections.boxes,
                image_detections.scores,
                image_detections.labels,
                names,
                size,
            )


def _map_in_batches(
    function: Callable, items: Iterable, is_parallel: bool = True
) -> Iterator[list]:
    """Yield `function(item)` for `items` in batches, computed in threads if `is_parallel`.

    Decoding or drawing a large photograph takes longer than the network does.
    """
    iterator = iter(items)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        map_function: Any = pool.map if is_parallel else map
        while batch := list(map_function(function, islice(iterator, _BATCH_SIZE))):
            yield batch


def load_pixels(image: ImageLike) -> NDArray[np.uint8]:
    """Return `image` as an RGB uint8 (H, W, 3) array, with its EXIF rotation applied."""
    if isinstance(image, str | os.PathLike):
        return read_upright_image(Path(image))
    if isinstance(image, Image.Image):
        upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith("I;16"):  # converting would clip it to white
            upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
        return np.asarray(upright.convert("RGB"))
    array = np.ascontiguousarray(image)
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != 3 or not array.size:
        raise InputError(f"an image should be RGB uint8 (H, W, 3), not {array.dtype} {array.shape}")
    return array
