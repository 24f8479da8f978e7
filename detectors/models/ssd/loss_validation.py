"""Validation of loss plugins for the SSD family on synthetic outputs, before training."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from detectors.base.errors import InputError
from detectors.config.run import RunConfig
from detectors.models.heads.predictor import Grid
from detectors.models.ssd.assigners import AssignerInput
from detectors.ops.boxes import convert_to_corners

_GRID_SIDE = 8  # in cells
_INPUT_SIDE = 64  # in pixels


def validate_loss(config: RunConfig, class_count: int) -> None:
    """Raise InputError unless the `loss` plugin returns finite, differentiable scalar terms."""
    loss = config.loss.build("loss", size=config.model.size, classes=class_count)
    _require_parameterless_module(loss)
    for case, anchors, boxes, labels in _generate_cases(class_count):
        offsets = torch.randn(2, len(anchors), 4, requires_grad=True)
        logits = torch.randn(2, len(anchors), class_count + 1, requires_grad=True)
        result = loss(offsets, logits, anchors, boxes, labels)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], dict)):
            raise InputError("should return a dict of summed terms, and the number of positives")
        for name, value in (*result[0].items(), ("the number of positives", result[1])):
            _require_shape(f"'{name}'", value, ())
            if not value.isfinite():
                raise InputError(f"'{name}' is not finite on a batch with {case} boxes")
        if not any(term.requires_grad for term in result[0].values()):
            raise InputError(f"has no gradient on a batch with {case} boxes")


def validate_loss_component(kind: str, config: RunConfig, class_count: int) -> None:
    """Raise InputError unless the assigner, class loss or box loss `kind` meets its contract."""
    component = getattr(config.model, kind).build(kind, size=config.model.size, classes=class_count)
    _require_parameterless_module(component)
    for case, centre_anchors, relative_boxes, labels in _generate_cases(class_count):
        anchors, boxes = (
            convert_to_corners(centre_anchors) * _INPUT_SIDE,
            relative_boxes * _INPUT_SIDE,
        )
        if kind == "assigner":
            _validate_assigner(component, anchors, boxes, labels, class_count)
        elif kind == "class_loss":
            logit_count = class_count if config.model.has_sigmoids else class_count + 1
            _require_finite_with_gradient(
                _run_class_loss(component, len(anchors), labels, logit_count), case
            )
        else:
            _require_finite_with_gradient(
                _run_box_loss(component, anchors, boxes[labels >= 0]), case
            )


def _run_class_loss(
    component: nn.Module, anchor_count: int, labels: Tensor, logit_count: int
) -> Tensor:
    anchor_labels = labels.repeat(1, anchor_count // 2)
    loss = component(
        torch.randn(*anchor_labels.shape, logit_count, requires_grad=True),
        anchor_labels,
        (anchor_labels >= 0) * 0.7,
    )
    _require_shape("the sum over the batch", loss, ())
    return loss


def _run_box_loss(component: nn.Module, anchors: Tensor, target_boxes: Tensor) -> Tensor:
    losses = component(
        anchors[: len(target_boxes)] + torch.rand(target_boxes.shape, requires_grad=True),
        target_boxes,
    )
    _require_shape("the result, with one loss for each box,", losses, (len(target_boxes),))
    return losses


def _require_finite_with_gradient(losses: Tensor, case: str) -> None:
    if not losses.isfinite().all():
        raise InputError(f"is not finite on a batch with {case} boxes")
    if not losses.requires_grad:
        raise InputError(f"has no gradient on a batch with {case} boxes")


def _validate_assigner(
    component: nn.Module, anchors: Tensor, boxes: Tensor, labels: Tensor, class_count: int
) -> None:
    shape, grids = (len(labels), len(anchors)), (Grid(_GRID_SIDE, _GRID_SIDE, 1),)
    predicted_boxes, scores = anchors + torch.rand(*shape, 4), torch.rand(*shape, class_count)
    result = component(
        AssignerInput(anchors, predicted_boxes, scores, grids, _INPUT_SIDE / _GRID_SIDE),
        boxes,
        labels,
    )
    if not (isinstance(result, tuple) and len(result) == 2):
        raise InputError("should return each anchor's object index, and its weight or None")
    objects, weights = result
    _require_shape("the objects", objects, shape)
    if objects.dtype != torch.int64:
        raise InputError(f"the object indices should be int64, not {objects.dtype}")
    if ((objects < -1) | (objects >= (labels >= 0).sum(1, keepdim=True))).any():
        raise InputError(
            "should return -1 or an index into `boxes`, and never one whose label is -1"
        )
    if weights is not None:
        _require_shape("the weights", weights, shape)
        if not ((weights >= 0) & (weights <= 1))[objects >= 0].all():
            raise InputError("the weights should be from 0 to 1")


def _require_shape(name: str, value: object, shape: tuple[int, ...]) -> None:
    if not isinstance(value, Tensor) or value.shape != shape:
        actual = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise InputError(f"{name} should be a tensor of shape {shape}, not {actual}")


def _require_parameterless_module(loss: object) -> None:
    if not isinstance(loss, nn.Module):
        raise InputError(f"should be an nn.Module, not a {type(loss).__name__}")
    if any(parameter.requires_grad for parameter in loss.parameters()):
        raise InputError("has parameters, which would be neither trained nor saved")


def _generate_cases(class_count: int) -> Iterator[tuple[str, Tensor, Tensor, Tensor]]:
    """Yield a case name, anchors, boxes and labels, for a batch with objects and one without."""
    centres = (torch.arange(_GRID_SIDE) + 0.5) / _GRID_SIDE
    anchors = torch.cartesian_prod(centres, centres, torch.tensor([0.3]), torch.tensor([0.3]))
    boxes = torch.tensor([[0.1, 0.1, 0.45, 0.45], [0.5, 0.5, 0.8, 0.9]]).repeat(2, 1, 1)
    for case, rows in (("some", [[class_count - 1, 0], [0, -1]]), ("no", [[-1, -1], [-1, -1]])):
        labels = torch.tensor(rows)
        yield case, anchors, boxes * (labels >= 0)[..., None], labels
