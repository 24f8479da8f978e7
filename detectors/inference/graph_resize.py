"""Image resizing in operators that export to ONNX, and choosing the one that a detector uses."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from detectors.base.errors import InputError
from detectors.models.detector import Resize

_ONNX_MODES = {"bilinear": "linear", "bicubic": "cubic"}
_PROBE_SCALES = ((1.3, 1.7), (0.7, 0.4))  # of the input's height and width
_TOLERANCE = 2  # in levels of 255: each of the two passes rounds


class _AntialiasedResize(torch.autograd.Function):
    """Resizes along one axis. The tracing exporter does not support `antialias=True`."""

    @staticmethod
    def forward(context: Any, pixels: Tensor, axis: int, length: int, mode: str) -> Tensor:
        shape = [length if index == axis else pixels.shape[index] for index in (2, 3)]
        return F.interpolate(pixels, shape, mode=mode, antialias=True)

    @staticmethod
    def symbolic(graph: Any, pixels: Any, axis: int, length: int, mode: str) -> Any:
        def add_constant(*values: int) -> Any:
            return graph.op("Constant", value_t=torch.tensor(values, dtype=torch.int64))

        is_axis = graph.op("Equal", add_constant(0, 1, 2, 3), add_constant(axis))
        sizes = graph.op("Where", is_axis, add_constant(length), graph.op("Shape", pixels))
        omitted = graph.op("prim::Constant")
        omitted.setType(torch.OptionalType.ofTensor())
        options = {"antialias_i": 1, "exclude_outside_i": 1, "cubic_coeff_a_f": -0.5}
        resized = graph.op(
            "Resize", pixels, omitted, omitted, sizes, mode_s=_ONNX_MODES[mode], **options
        )
        return resized.setType(pixels.type().with_sizes([None] * 4))


def resize_pixels(pixels: Tensor, shape: tuple, antialias_filter: str | None = None) -> Tensor:
    """Resize (1, 3, H, W) floats to `shape`, rounded to integers as a uint8 image is.

    With no `antialias_filter` this is OpenCV's bilinear resize, else Pillow's and torchvision's.
    """
    if antialias_filter is None:
        return (F.interpolate(pixels, shape, mode="bilinear") + 0.5).floor()
    for axis, length in ((3, shape[1]), (2, shape[0])):
        pixels = _AntialiasedResize.apply(pixels, axis, length, antialias_filter)
        pixels = (pixels + 0.5).floor().clamp(0, 255)
    return pixels.reshape(1, 3, *shape)  # tells the exporter that the shape is static


def find_resize_filter(resize: Resize, shape: tuple[int, ...]) -> str | None:
    """Return the `antialias_filter` with which `resize_pixels` reproduces `resize` on noise."""
    generator = np.random.default_rng(0)
    sizes = np.ceil(np.multiply(_PROBE_SCALES, shape)).astype(int)
    images = [generator.integers(256, size=(*size, 3), dtype=np.uint8) for size in sizes]

    def is_reproduced(image: np.ndarray, antialias_filter: str | None) -> bool:
        pixels = torch.from_numpy(image).float().permute(2, 0, 1)[None]
        actual = resize_pixels(pixels, shape, antialias_filter)[0].permute(1, 2, 0).numpy()
        expected = resize(image)
        return actual.shape == expected.shape and abs(actual - expected).max() <= _TOLERANCE

    for antialias_filter in (None, *_ONNX_MODES):
        if all(is_reproduced(image, antialias_filter) for image in images):
            return antialias_filter
    raise InputError(
        "the detector's own resize is not a bilinear or antialiased bicubic resize of the whole "
        "image, so the graph would detect differently; export a run with model.resize: square"
    )
