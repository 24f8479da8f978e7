"""torchvision's detectors, built on the feature maps of our backbone and neck.

Each has its own pyramid or extra layers, head, anchors, loss and NMS. `net.backbone` holds only the
pyramid or extra layers; the adapter prepends our backbone and neck.
"""

from functools import partial
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torchvision.models import detection
from torchvision.models.detection import ssdlite
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import FeaturePyramidNetwork
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool, LastLevelP6P7

from detectors.base.errors import InputError
from detectors.maps import Maps, Shapes, list_levels

Width = Annotated[int, Field(gt=0, multiple_of=32)]  # FCOS normalises in 32 groups
PositiveFraction = Annotated[float, Field(gt=0, le=1)]
_ASPECT_RATIOS = (0.5, 1.0, 2.0)
_COARSEST_STRIDE = 32


def _build_pyramid(
    shapes: Shapes, size: int, level_count: int, width: int, extra_blocks: Any
) -> Any:
    channels = [shapes[name].channels for name in list_levels(shapes)]
    if len(channels) != level_count:
        raise InputError(f"needs {level_count} levels, not {', '.join(list_levels(shapes))}")
    if size % _COARSEST_STRIDE:
        raise InputError(f"needs a model.size that is a multiple of 32, not {size}")
    pyramid = FeaturePyramidNetwork(channels, width, extra_blocks)
    pyramid.out_channels = width
    return pyramid


def build_retinanet(
    shapes: Shapes,
    size: int,
    classes: int,
    *,
    width: Width = 256,
    smallest_anchor: PositiveInt = 32,
) -> nn.Module:
    """torchvision's RetinaNet. Needs three levels and a size that is a multiple of 32.

    Options:
    - `width`: the channels of the feature pyramid and the head, a multiple of 32.
    - `smallest_anchor`: the base anchor size on the finest level, in pixels. It doubles on each
      level.
    """
    sides = [smallest_anchor * 2**level for level in range(5)]
    sizes = tuple(
        tuple(int(side * 2 ** (scale_index / 3)) for scale_index in range(3)) for side in sides
    )
    pyramid = _build_pyramid(shapes, size, 3, width, LastLevelP6P7(width, width))
    anchors = AnchorGenerator(sizes, (_ASPECT_RATIOS,) * len(sizes))
    return detection.RetinaNet(pyramid, classes, anchor_generator=anchors)


def build_fcos(
    shapes: Shapes, size: int, classes: int, *, width: Width = 256, radius: PositiveFloat = 1.5
) -> nn.Module:
    """torchvision's FCOS. Needs three levels and a size that is a multiple of 32.

    Options:
    - `width`: the channels of the feature pyramid and the head, a multiple of 32.
    - `radius`: the centre sampling radius, in cells of each level.
    """
    pyramid = _build_pyramid(shapes, size, 3, width, LastLevelP6P7(width, width))
    net = detection.FCOS(pyramid, classes, center_sampling_radius=radius)
    for name, layer in list(net.named_modules()):
        if isinstance(layer, nn.GroupNorm):
            net.set_submodule(name, _GroupNorm(layer.num_groups, layer.num_channels))
    return net


class _GroupNorm(nn.GroupNorm):
    """Group norm that accepts one value per group, as on a narrow 1×1 level.

    `nn.GroupNorm` rejects that case at batch size 1.
    """

    def forward(self, features: Tensor) -> Tensor:
        return torch.group_norm(features, self.num_groups, self.weight, self.bias, self.eps)


def build_faster_rcnn(
    shapes: Shapes,
    size: int,
    classes: int,
    *,
    width: Width = 256,
    smallest_anchor: PositiveInt = 32,
    hidden: PositiveInt = 1024,
    proposals: PositiveInt = 1000,
    samples: PositiveInt = 512,
) -> nn.Module:
    """torchvision's Faster R-CNN with FPN. Needs four levels and a size that is a multiple of 32.

    Options:
    - `width`: the channels of the feature pyramid, a multiple of 32.
    - `smallest_anchor`: the anchor size on the finest level, in pixels. It doubles on each level.
    - `hidden`: the units in each of the box head's two fully connected layers.
    - `proposals`: the maximum number of proposals per image at test time.
    - `samples`: the number of proposals per image that are sampled to train the box head.
    """
    sizes = tuple((smallest_anchor * 2**level,) for level in range(5))
    return detection.FasterRCNN(
        _build_pyramid(shapes, size, 4, width, LastLevelMaxPool()),
        rpn_anchor_generator=AnchorGenerator(sizes, (_ASPECT_RATIOS,) * len(sizes)),
        rpn_post_nms_top_n_test=proposals,
        box_head=TwoMLPHead(width * 7 * 7, hidden),
        box_predictor=FastRCNNPredictor(hidden, classes + 1),
        box_batch_size_per_image=samples,
    )


class _LiteExtras(nn.ModuleList):
    def forward(self, maps: Maps) -> dict[str, Tensor]:
        levels = list(maps.values())
        for block in self:
            levels.append(block(levels[-1]))
        return {str(index): features for index, features in enumerate(levels)}


def build_ssd_lite(
    shapes: Shapes,
    size: int,
    classes: int,
    *,
    widths: tuple[PositiveInt, ...] = (512, 256, 256, 128),
    min_ratio: PositiveFraction = 0.2,
    max_ratio: PositiveFraction = 0.95,
) -> nn.Module:
    """torchvision's SSDlite, with depthwise extra layers and predictors.

    Options:
    - `widths`: the output channels of each extra layer.
    - `min_ratio`: the anchor size on the finest level, as a fraction of the input.
    - `max_ratio`: the anchor size on the coarsest level, as a fraction of the input.
    """
    norm = partial(nn.BatchNorm2d, eps=0.001, momentum=0.03)
    channels = [shapes[name].channels for name in list_levels(shapes)]
    channel_pairs = zip([channels[-1], *widths], widths, strict=False)
    extras = _LiteExtras(
        ssdlite._extra_block(in_channels, out_channels, norm)
        for in_channels, out_channels in channel_pairs
    )
    ssdlite._normal_init(extras)
    channels += widths
    anchors = DefaultBoxGenerator([[2, 3]] * len(channels), min_ratio, max_ratio)
    head = ssdlite.SSDLiteHead(channels, anchors.num_anchors_per_location(), classes + 1, norm)
    return detection.ssd.SSD(extras, anchors, (size, size), classes + 1, head=head)


PARTS = {
    "retinanet": build_retinanet,
    "fcos": build_fcos,
    "faster_rcnn": build_faster_rcnn,
    "ssdlite": build_ssd_lite,
}
