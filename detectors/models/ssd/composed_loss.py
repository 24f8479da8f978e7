"""The multibox loss with a replaceable assigner, class loss and box loss."""

from typing import Any

import torch
from torch import Tensor, nn

from detectors.config.components import COMPONENT_KINDS, Component, annotate_component_errors
from detectors.config.model import LOSS_COMPONENT_KINDS, ModelConfig, get_height_and_width
from detectors.config.run import RunConfig
from detectors.models.heads.predictor import Grid, compute_class_scores
from detectors.models.ssd.assigners import AssignerInput
from detectors.models.ssd.assignment import match_anchors
from detectors.models.ssd.loss import MatchedPairs, MultiboxLoss
from detectors.ops.boxes import compute_iou_and_union, convert_to_corners, decode_boxes


class ComposedLoss(nn.Module):
    """Uses `model.assigner`, `model.class_loss` and `model.box_loss` if set, else `multibox`."""

    extent: Tensor  # the input's width and height, twice

    def __init__(
        self, multibox: MultiboxLoss, config: ModelConfig, grids: tuple[Grid, ...], class_count: int
    ) -> None:
        super().__init__()
        height, width = get_height_and_width(config.size)
        self.register_buffer("extent", torch.tensor([width, height] * 2).float(), persistent=False)
        self.multibox, self.grids, self.uses_sigmoid = multibox, grids, config.has_sigmoids
        self.stride = max(height / grids[0].rows, width / grids[0].columns)
        self.assigner, self.class_loss, self.box_loss = (
            build_loss_component(getattr(config, kind), kind, config, class_count)
            for kind in LOSS_COMPONENT_KINDS
        )

    def forward(
        self, offsets: Tensor, logits: Tensor, anchors: Tensor, boxes: Tensor, labels: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Return the summed terms and the sum of the assigner's weights.

        The arguments are those of `MultiboxLoss.forward`.
        """
        matched, assigner_weights = self._assign_anchors(
            offsets.detach(), logits.detach(), anchors, boxes, labels
        )
        is_positive, object_indices = matched >= 0, matched.clamp(min=0)
        weights = (
            is_positive.float()
            if assigner_weights is None
            else assigner_weights.where(is_positive, 0)
        )
        pairs = MatchedPairs.from_matches(offsets, anchors, boxes, object_indices, is_positive)
        predicted_boxes = decode_boxes(pairs.offsets, pairs.anchors) * self.extent
        target_boxes = (
            pairs.boxes.where(pairs.is_positive, convert_to_corners(pairs.anchors)) * self.extent
        )

        if self.class_loss:
            quality = weights
            if assigner_weights is None:
                ious = compute_iou_and_union(predicted_boxes.detach(), target_boxes)[0]
                quality = weights * weights.flatten().scatter(0, pairs.indices, ious).view_as(
                    weights
                )
            anchor_labels = labels.gather(1, object_indices).where(is_positive, -1)
            class_term = self.class_loss(logits.float(), anchor_labels, quality)
        else:
            class_term = self.multibox.compute_class_loss(
                logits, labels, object_indices, is_positive
            )
        if self.box_loss:
            box_terms = self.box_loss(predicted_boxes, target_boxes)
        else:
            box_terms = self.multibox.box_weight * self.multibox.compute_box_losses(pairs).sum(1)
        box_terms = box_terms.where(pairs.is_positive[:, 0], 0) * weights.flatten()[pairs.indices]
        return {"class": class_term, "box": box_terms.sum()}, weights.sum()

    def _assign_anchors(
        self, offsets: Tensor, logits: Tensor, anchors: Tensor, boxes: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        if not self.assigner:
            return match_anchors(anchors, boxes, labels >= 0, self.multibox.match_iou), None
        predicted_boxes, scores = (
            decode_boxes(offsets.float(), anchors),
            compute_class_scores(logits, self.uses_sigmoid),
        )
        predicted = AssignerInput(
            convert_to_corners(anchors) * self.extent,
            predicted_boxes * self.extent,
            scores,
            self.grids,
            self.stride,
        )
        return self.assigner(predicted, boxes * self.extent, labels)


def build_loss_component(
    component: Component | None, kind: str, config: ModelConfig, class_count: int
) -> Any:
    """Build the loss `component` of the given `kind`, or return None if it is not set."""
    if not component:
        return None
    with annotate_component_errors(COMPONENT_KINDS[kind].key, component):
        return component.build(kind, size=config.size, classes=class_count)


def build_loss(config: RunConfig, model: Any, class_count: int) -> nn.Module:
    """Return the loss module that `config` specifies for `model`."""
    loss = config.loss.build("loss", size=config.model.size, classes=class_count)
    if not any(getattr(config.model, kind) for kind in LOSS_COMPONENT_KINDS):
        return loss
    return ComposedLoss(loss, config.model, model.predictor.grids, class_count)
