"""Conversion of the released LRF-Net and torchvision SSD checkpoints to our tensor names."""

import hashlib
import io
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from detectors.base.errors import InputError
from detectors.models.backbones.vgg_checkpoints import CAFFE_INPUT_STATISTICS
from detectors.models.detector import INPUT_STATISTICS_KEY
from detectors.models.torch_checkpoints import load_torch_checkpoint

LayerMapping = dict[str, list[str]]  # target layer -> the source layers that it concatenates
TORCHVISION_SHA256 = "b556d3b4"  # the digest's prefix, as in the file name
_UNUSED_CATEGORY = "N/A"  # the gaps among COCO's category ids


@dataclass(frozen=True)
class ReleasedCheckpoint:
    """A detector's published weights, with tensors renamed for the matching recipe."""

    name: str
    recipe: str  # the built-in recipe with this architecture
    tensors: dict[str, Tensor]
    classes: tuple[str, ...]
    neck_types: tuple[str, ...]
    is_original: bool | None = None  # whether the checksum matches; None if none is published

    @property
    def model(self) -> dict[str, Any]:
        """The subset of the model config that identifies each tensor's component."""
        return {
            "neck": {stage_type: {"type": stage_type} for stage_type in self.neck_types},
            "head": {"type": "plain"},
        }


def parse_released_checkpoint(content: bytes) -> ReleasedCheckpoint | None:
    """Convert the file `content`, or return None if it is not a state dict from `torch.save`.

    Raise InputError for an unrecognised state dict. No code in the file is run.
    """
    try:
        saved = load_torch_checkpoint(io.BytesIO(content))
        state = {
            name.removeprefix("module."): value.detach()
            for name, value in saved.items()
            if not name.endswith("num_batches_tracked")
        }
    except Exception:
        return None
    if "icn1.part_b.conv.weight" in state:
        return _convert_lrf(state)
    if "backbone.scale_weight" in state:
        return replace(
            _convert_torchvision_ssd(state), is_original=_has_torchvision_checksum(content)
        )
    expected = "a run's weights, LRF-Net's released weights or torchvision's ssd300_vgg16"
    raise InputError(
        f"should be {expected}; a backbone's weights go in model.backbone.weights", "init"
    )


def _has_torchvision_checksum(content: bytes) -> bool:
    return hashlib.sha256(content).hexdigest().startswith(TORCHVISION_SHA256)


def _get_coco_classes() -> tuple[str, ...]:
    """Return COCO's class names in order of category id, from id 1."""
    from torchvision.models.detection import SSD300_VGG16_Weights  # slow to import

    return tuple(SSD300_VGG16_Weights.COCO_V1.meta["categories"][1:])


def _convert_lrf(state: dict[str, Tensor]) -> ReleasedCheckpoint:
    size, fused_count, strided_count, tail_count = (
        (512, 5, 4, 1) if "icn4.part_b.conv.weight" in state else (300, 4, 2, 2)
    )
    blocks: LayerMapping = {
        "2.scratch.entry.0": ["icn1.part_a.0"],
        "2.scratch.entry.1": ["icn1.part_a.1"],
        "3.reduce_top": [f"proj{fused_count - 1}"],
    }
    for stage in range(strided_count + tail_count):
        for n in range(2):
            strided_name, tail_name = f"{2 * stage}.single_branch.{n}", f"{2 * stage + n}"
            blocks[f"0.stages.c{6 + stage}.{n}"] = [
                f"extras.{strided_name if stage < strided_count else tail_name}"
            ]
    for k in range(fused_count):
        blocks[f"2.mix.{k}"] = [f"Norm{k + 1}.single_branch.0"]
    for k in range(fused_count - 1):
        blocks[f"2.scratch.steps.{k}"] = [f"icn{k + 1}.part_a" if k else "icn1.part_a.2"]
        blocks[f"2.scratch.gates.{k}"] = [f"icn{k + 1}.part_b"]
        blocks[f"2.links.{k}_to_{k + 1}"] = [f"dsc{k + 1}.single_branch.0"]
        blocks[f"3.own.{k}"] = [f"agent{k + 1}", f"proj{k}"] if k else ["agent1"]
        blocks[f"3.gather.{k}"] = [f"convert{k + 1}"]
        blocks[f"3.mix.{k}"] = [f"merge{k + 1}"]
    layers = {
        f"neck.{target_block}.{index}": [f"{block}.{layer_type}" for block in source_blocks]
        for target_block, source_blocks in blocks.items()
        for index, layer_type in enumerate(("conv", "bn"))
    }
    layers |= {"neck.1.norms.c3": ["ibn1.bn"], "neck.1.norms.c5": ["ibn2.bn"]}
    layers |= {f"backbone.features.{n}": [f"base.{n}"] for n in range(34)}
    layers |= {f"predictor.convs.{k}": [f"loc.{k}", f"conf.{k}"] for k in range(fused_count + 2)}
    name = f"LRF-Net's LRF{size}"
    tensors = _rename_tensors(state, layers, name)
    for input_weight in ("backbone.features.0.weight", "neck.2.scratch.entry.0.0.weight"):
        if input_weight in tensors:
            tensors[input_weight] = tensors[input_weight].flip(1)  # trained on BGR input
    classes = tuple(name for name in _get_coco_classes() if name != _UNUSED_CATEGORY)
    neck_types = ("extras", "batch_norm", "fusion", "concat_top_down")
    return ReleasedCheckpoint(name, f"lrf{size}", tensors, classes, neck_types)


def _convert_torchvision_ssd(state: dict[str, Tensor]) -> ReleasedCheckpoint:
    layers = {f"backbone.features.{n}": [f"backbone.features.{n}"] for n in range(23)}
    layers |= {f"backbone.features.{23 + n}": [f"backbone.extra.0.{n}"] for n in range(7)}
    layers |= {f"backbone.features.{30 + n}": [f"backbone.extra.0.7.{n}"] for n in range(4)}
    for stage in range(1, 5):
        for n in range(2):
            layers[f"neck.0.stages.c{5 + stage}.{n}.0"] = [f"backbone.extra.{stage}.{2 * n}"]
    heads = ("regression", "classification")
    for k in range(6):
        layers[f"predictor.convs.{k}"] = [f"head.{head}_head.module_list.{k}" for head in heads]
    name, gain = "torchvision's ssd300_vgg16", state.pop("backbone.scale_weight")
    tensors = _rename_tensors(state, layers, name) | {"neck.1.gain": gain}
    return ReleasedCheckpoint(
        name, "ssd300-torchvision", tensors, _get_coco_classes(), ("extras", "l2_norm")
    )


def _rename_tensors(state: dict[str, Tensor], layers: LayerMapping, name: str) -> dict[str, Tensor]:
    """Apply the mapping `layers`, which must cover all of `state`, and add Caffe's statistics.

    Both releases expect Caffe's input normalization.
    """
    remaining, tensors = dict(state), {INPUT_STATISTICS_KEY: torch.tensor(CAFFE_INPUT_STATISTICS)}
    for target_layer, source_layers in layers.items():
        for suffix in ("weight", "bias", "running_mean", "running_var"):
            keys = [f"{layer}.{suffix}" for layer in source_layers]
            if all(key in remaining for key in keys):
                tensors[f"{target_layer}.{suffix}"] = torch.cat(
                    [remaining.pop(key) for key in keys]
                )
    if remaining:
        raise InputError(
            f"looks like {name}, but has the unexpected tensor '{min(remaining)}'", "init"
        )
    return tensors
