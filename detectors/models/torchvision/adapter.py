"""Adapter from a torchvision detection model to the `Detector` interface."""

from collections.abc import Hashable, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection import FCOS, FasterRCNN
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.ssd import SSD
from torchvision.ops import box_convert

from detectors.config.evaluation import PostprocessConfig
from detectors.maps import IMAGE, Maps, list_levels
from detectors.models.detector import (
    Detector,
    ImageDetections,
    Losses,
    Targets,
    get_input_statistics,
)
from detectors.models.layers import remove_single_cell_strides
from detectors.ops.boxes import convert_to_corners
from detectors.ops.devices import force_float32_output


class _FeatureExtractor(nn.Module):
    """The backbone in torchvision's sense: our backbone and neck, then its `extra` layers."""

    def __init__(self, backbone: nn.Module, neck: Sequence[nn.Module], extra: nn.Module) -> None:
        super().__init__()
        self.backbone, self.neck, self.extra = backbone, nn.Sequential(*neck), extra

    def forward(self, image: Tensor) -> Maps:
        return self.apply_extra_layers(self.neck({IMAGE: image, **self.backbone(image)}))

    def apply_extra_layers(self, maps: Maps) -> Maps:
        return self.extra({str(index): maps[name] for index, name in enumerate(list_levels(maps))})


class _IdentityTransform(nn.Module):
    """Replaces torchvision's transform, since the input is already resized and normalised."""

    def forward(self, images: Tensor, targets: Any = None) -> tuple[ImageList, Any]:
        return ImageList(images, [images.shape[-2:]] * images.shape[0]), targets

    def postprocess(self, detections: Any, *_sizes: object) -> Any:
        return detections


class TorchvisionDetector(Detector):
    """Wraps the torchvision model `net`, so that the engine trains and scores it like any other."""

    anchors: Tensor
    size: int

    def __init__(
        self, backbone: nn.Module, neck: Sequence[nn.Module], net: Any, maps: Maps
    ) -> None:
        """`maps` holds a blank input and the feature maps of `backbone` and `neck` for it."""
        size, is_two_stage = maps[IMAGE].shape[-1], isinstance(net, FasterRCNN)
        net.backbone, net.transform = (
            _FeatureExtractor(backbone, neck, net.backbone),
            _IdentityTransform(),
        )
        dense_stage = net.rpn if is_two_stage else net
        with torch.no_grad(), remove_single_cell_strides(net.backbone.extra):
            levels = list(net.eval().backbone.apply_extra_layers(maps).values())
            boxes = dense_stage.anchor_generator(net.transform(maps[IMAGE])[0], levels)[0]
        super().__init__(size, *get_input_statistics(backbone))
        anchors = box_convert(boxes / size, "xyxy", "cxcywh")
        self.register_buffer("anchors", anchors, persistent=False)
        self.net, self.is_two_stage = net.train(), is_two_stage
        self.label_offset = int(isinstance(net, SSD | FasterRCNN))  # these have a background class
        for layer in (net.backbone, dense_stage.head):
            force_float32_output(layer)
        if is_two_stage:
            force_float32_output(net.roi_heads.box_predictor)

    @property
    def backbone(self) -> nn.Module:
        """The `model.backbone` component."""
        return self.net.backbone.backbone

    @property
    def neck(self) -> nn.Module:
        """The `model.neck` stages."""
        return self.net.backbone.neck

    def forward(self, images: Tensor, targets: Targets | None = None) -> Any:
        """Return the losses for `targets`, or else the raw outputs, for counting and timing."""
        image, net = self.normalised(images), self.net
        if targets is not None:
            return self._compute_summed_losses(image, targets)
        maps = net.backbone(image)
        if not self.is_two_stage:
            return net.head(list(maps.values()))
        # Anchors substitute for a full set of proposals, whose count would depend on the weights.
        anchor_indices = torch.linspace(0, len(self.anchors) - 1, net.rpn.post_nms_top_n()).long()
        proposals = [
            convert_to_corners(self.anchors[anchor_indices]).clamp(0, 1) * self.size
        ] * len(images)
        heads = net.roi_heads
        pooled = heads.box_roi_pool(maps, proposals, [image.shape[-2:]] * len(images))
        return net.rpn.head(list(maps.values())), heads.box_predictor(heads.box_head(pooled))

    def _compute_summed_losses(self, image: Tensor, targets: Targets) -> Losses:
        """Return torchvision's mean losses times their divisor, so that workers can sum them."""
        targets = [
            {"boxes": target["boxes"] * self.size, "labels": target["labels"] + self.label_offset}
            for target in targets
        ]
        if isinstance(self.net, SSD | FCOS):  # these divide by the batch's positives
            loss_owner = self.net if isinstance(self.net, SSD) else self.net.head
            compute_loss, matched = loss_owner.compute_loss, []

            def record_matches(*arguments: Any) -> Any:
                matched.extend(arguments[-1])
                return compute_loss(*arguments)

            loss_owner.compute_loss = record_matches
            try:
                means = self.net(image, targets)
            finally:
                del loss_owner.compute_loss
            count = (torch.stack(matched) >= 0).sum()
        else:  # these average over the images
            means, count = self.net(image, targets), image.new_tensor(len(image))
        terms = {name.removeprefix("loss_"): mean for name, mean in means.items()}
        return {name: mean * count.clamp(min=1) for name, mean in terms.items()}, count

    def select(self, images: Tensor, config: PostprocessConfig) -> list[ImageDetections]:
        """Return each image's detections, using torchvision's own NMS."""
        final_stage = self.net.roi_heads if self.is_two_stage else self.net
        final_stage.score_thresh, final_stage.nms_thresh = config.score_threshold, config.nms_iou
        final_stage.detections_per_img, final_stage.topk_candidates = (
            config.per_image,
            config.candidates,
        )
        return [
            (
                detections["boxes"] / self.size,
                detections["scores"],
                detections["labels"] - self.label_offset,
            )
            for detections in self.net(self.normalised(images))
        ]

    def get_class_row_keys(self, classes: Sequence[str]) -> dict[str, list[Hashable]]:
        """Return a key per output row of the classifiers, and of Faster R-CNN's box layer."""
        names = [None, *classes] if self.label_offset else [*classes]
        if self.is_two_stage:
            return {
                "net.roi_heads.box_predictor.cls_score": [*names],
                "net.roi_heads.box_predictor.bbox_pred": [*product(names, range(4))],
            }
        counts = self.net.anchor_generator.num_anchors_per_location()
        layers = ["cls_logits"]
        if isinstance(self.net, SSD):
            layers = [f"module_list.{level}.1" for level in range(len(counts))]
        return {
            f"net.head.classification_head.{layer}": [*product(range(count), names)]
            for layer, count in zip(layers, counts, strict=False)
        }
