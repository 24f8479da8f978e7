"""Settings of the `fast` recipe for a dataset and a machine, each with its reason.

They depend only on the training split and on whether there is a GPU, and not on a timing, so the
same data gives the same study everywhere. docs/guides/fine-tuning.md has the rules.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from detectors.config.data import DataConfig
from detectors.config.evaluation import PostprocessConfig
from detectors.data.resizing import Letterbox
from detectors.data.split import Split
from detectors.models.anchor_coverage import sample_input_boxes
from detectors.ops.devices import get_device_name, get_native_precision
from orchestrator.estimation.throughput import measure_step_seconds, select_local_device
from orchestrator.study.recipes import load_config
from orchestrator.study.resources import Hardware, ResourceRequest, Resources

RECIPE = "fast"


class ConfigChoice(NamedTuple):
    """The `value` chosen for a config `key`, and the `reason` for it."""

    key: str
    value: Any
    reason: str

    def __str__(self) -> str:
        """Return a line of YAML, with the reason as its comment."""
        value = str(self.value).replace("'", "")
        return f"{self.key}: {value}  # {self.reason}"


class _DeviceProfile(NamedTuple):
    name: str
    max_side: int  # of a square with the input's area
    batch: int
    epochs: int
    # Bounds on the pixels that a run trains on, at the default network's cost per pixel:
    min_pixels: float
    max_pixels: float


class _NetworkProfile(NamedTuple):
    choices: list[ConfigChoice]
    is_deep: bool
    cost: float  # per pixel, as a multiple of the default network's
    min_pixels: float  # on any device


_CPU = _DeviceProfile("a CPU", 416, 4, 20, 6e8, 1.5e9)
_GPU = _DeviceProfile("a GPU", 1024, 16, 50, 2e9, 5e11)

_MIN_SIDE, _MAX_ASPECT_RATIO, _MAX_UPSCALE = 192, 4, 1.5
# Up to this side, batch norm needs twice the batch size, and a deeper network is affordable.
_SMALL_SIDE = 256
# The sides of objects, in pixels of the input:
_TARGET_OBJECT_SIDE, _STRIDE_4_THRESHOLD, _STRIDE_32_THRESHOLD = 24, 8, 192
_LEVEL_COSTS = {"c2": 0.7, "c5": 0.4}  # as a fraction of a step without that level
_DEEP_BACKBONE = {
    "type": "timm",
    "name": "mobilenetv3_large_100",
    "weights": "timm/mobilenetv3_large_100.ra_in1k",
}
_LARGE_OBJECT_CHOICES = [
    ConfigChoice(
        "model.backbone", _DEEP_BACKBONE, "objects are large, so depth helps more than resolution"
    ),
    ConfigChoice("train.lr_scale.backbone", 0.1, "preserves the pretrained features"),
    ConfigChoice("model.neck.pyramid.width", 64, "a wider pyramid is cheap on a small input"),
    ConfigChoice("augment.expand_probability", 0.5, "large objects tolerate zooming out"),
    ConfigChoice("augment.crop_scale", [0.5, 1], "large objects tolerate tighter crops"),
    ConfigChoice("augment.crop_aspect", 1.5, "crops with more aspect ratios"),
    ConfigChoice("augment.colour_probability", 0.5, "many epochs need stronger augmentation"),
    ConfigChoice("train.ema", 0.99, "an exponential moving average of the weights"),
]
_DEFAULT_NETWORK = _NetworkProfile([], is_deep=False, cost=1, min_pixels=0)
_DEEP_NETWORK = _NetworkProfile(_LARGE_OBJECT_CHOICES, is_deep=True, cost=1.65, min_pixels=1e9)
_IMAGES_PER_CLASS = 600
_MIN_OBJECTS_PER_CLASS = 10  # the median size of fewer objects is unreliable
_CANDIDATES_PER_OBJECT = 10


def choose_settings(split: Split, *, has_gpu: bool) -> list[ConfigChoice]:
    """Return the input size, network, schedule and detection limits for the training `split`."""
    profile = _GPU if has_gpu else _CPU
    target_side = _compute_target_side(split, profile)
    size, small_side, large_side = _choose_input_size(split, profile, target_side)
    network = _DEEP_NETWORK if target_side <= _SMALL_SIDE else _DEFAULT_NETWORK
    levels = _choose_levels(small_side, large_side, is_deep=network.is_deep)
    pixels = math.prod(size.value)
    batch = ConfigChoice("train.batch", profile.batch, f"over all workers; it suits {profile.name}")
    if pixels <= _SMALL_SIDE**2:
        batch = batch._replace(value=2 * profile.batch, reason=f"{batch.reason} and a small input")
    cost = pixels * (1 + sum(_LEVEL_COSTS.get(name, 0) for name in levels.value))
    length = _choose_steps(split, profile, network, cost * network.cost, batch.value)
    return [size, *network.choices, levels, length, batch, *_choose_detection_limits(split)]


def describe_cost(
    choices: list[ConfigChoice], data: DataConfig, run_count: int, hardware: Hardware
) -> str:
    """Return the estimated time of `run_count` runs as a sentence, from a few local steps.

    The steps use random weights, which are equally fast and need no download.
    """
    settings = [f"{choice.key}={choice.value}" for choice in choices]
    config = load_config(RECIPE, [*settings, "model.backbone.weights=null"])
    device, threads = select_local_device(hardware, Resources())
    config = config.model_copy(update={"data": data}).resolve_defaults(
        1, get_native_precision(device), "coco"
    )
    minutes = config.train.length * measure_step_seconds(config, device, threads) / 60
    concurrent_runs = min(
        run_count,
        ResourceRequest.from_resources(Resources(), hardware).count_run_slots(hardware.nodes),
    )
    total_minutes = minutes * math.ceil(run_count / concurrent_runs)
    return (
        f"Cost, from a few steps on {get_device_name(device)}: about {minutes:,.1f} minutes a run, "
        f"and {total_minutes:,.0f} for {run_count} runs, {concurrent_runs} at a time."
    )


def _compute_input_shape(split: Split, side: float) -> list[int]:
    """Return (height, width) with the images' median aspect ratio and an area near `side`²."""
    aspect = float(np.median(split.sizes[:, 0] / split.sizes[:, 1]))
    aspect_factor = math.sqrt(min(max(aspect, 1 / _MAX_ASPECT_RATIO), _MAX_ASPECT_RATIO))
    return [
        32 * max(2, round(length / 32)) for length in (side / aspect_factor, side * aspect_factor)
    ]


def _compute_target_side(split: Split, profile: _DeviceProfile) -> float:
    """Return the input side at which small objects have `_TARGET_OBJECT_SIDE` pixels."""
    small_side, _ = _measure_object_sides(split, _compute_input_shape(split, profile.max_side))
    return profile.max_side * _TARGET_OBJECT_SIDE / small_side


def _choose_input_size(
    split: Split, profile: _DeviceProfile, target_side: float
) -> tuple[ConfigChoice, float, float]:
    """Return the `model.size` choice, and the sides of small and large objects at that size."""
    median_image_side = float(np.median(np.sqrt(split.sizes.prod(1, dtype=float))))
    side, explanation = min(
        (max(target_side, _MIN_SIDE), "which is enough"),
        (
            max(_MAX_UPSCALE * median_image_side, _MIN_SIDE / 2),
            "and the images hold no more detail",
        ),
        (profile.max_side, f"and more would be slow on {profile.name}"),
    )
    small_side, large_side = _measure_object_sides(split, size := _compute_input_shape(split, side))
    median_size = "{:.0f}x{:.0f}".format(*np.median(split.sizes, 0))
    reason = (
        f"height, width. Images are about {median_size}; small objects get {small_side:.0f} "
        f"pixels, {explanation}"
    )
    return ConfigChoice("model.size", size, reason), small_side, large_side


def _measure_object_sides(split: Split, size: list[int]) -> tuple[float, float]:
    """Return the sides of small and large objects, in pixels of an input of `size`.

    These are the 10th and 90th percentiles, extended to each class's median, since AP weights all
    classes equally.
    """
    boxes, labels = sample_input_boxes(split, Letterbox(*size))
    sides = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1) * math.prod(size))
    frequent_classes = np.flatnonzero(np.bincount(labels) >= _MIN_OBJECTS_PER_CLASS)
    statistics = [
        *np.percentile(sides, [10, 90]),
        *(np.median(sides[labels == n]) for n in frequent_classes),
    ]
    return float(min(statistics)), float(max(statistics))


def _choose_levels(small_side: float, large_side: float, *, is_deep: bool) -> ConfigChoice:
    needs_depth = is_deep or large_side > _STRIDE_32_THRESHOLD
    levels = ["c2", "c3", "c4"] if small_side < _STRIDE_4_THRESHOLD else ["c3", "c4"]
    if needs_depth:
        levels.append("c5")
    strides = " to ".join(str(2 ** int(name[1])) for name in (levels[0], levels[-1]))
    reason = f"strides {strides}, for objects of {small_side:.0f} to {large_side:.0f} pixels"
    return ConfigChoice("model.backbone.levels", levels, reason)


def _choose_steps(
    split: Split,
    profile: _DeviceProfile,
    network: _NetworkProfile,
    pixels_per_image: float,
    batch: int,
) -> ConfigChoice:
    """Return the `train.steps` choice. `pixels_per_image` is weighted by the network's cost."""
    target = max(
        (
            max(profile.min_pixels, network.min_pixels) / max(pixels_per_image, _MIN_SIDE**2),
            "the minimum training length",
        ),
        (len(split) * profile.epochs, "which is usual for so many images"),
        (len(split.classes) * _IMAGES_PER_CLASS, f"for {len(split.classes):,} classes"),
    )
    affordable = profile.max_pixels / pixels_per_image, f"kept short for {profile.name}"
    image_count, explanation = min(target, affordable)
    steps = 50 * math.ceil(image_count / batch / 50)
    return ConfigChoice(
        "train.steps", steps, f"{steps * batch / len(split):,.1f} epochs, {explanation}"
    )


def _choose_detection_limits(split: Split) -> list[ConfigChoice]:
    max_objects, defaults = int(np.diff(split.offsets).max()), PostprocessConfig()
    reason = f"an image has up to {max_objects:,} objects"
    choices = [ConfigChoice("eval.per_image", max(defaults.per_image, 2 * max_objects), reason)]
    if (candidates := _CANDIDATES_PER_OBJECT * max_objects) > defaults.candidates:
        choices.append(
            ConfigChoice("eval.candidates", candidates, "boxes of each class that enter NMS")
        )
    return choices
