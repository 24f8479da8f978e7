"""Compare each assigner and loss with torchvision's, or with a reference implementation."""

import itertools
import math

import pytest
import torch
from torchvision import ops

from detectors.models.build import build_detector
from detectors.models.heads.predictor import Grid
from detectors.models.ssd import assigners, box_losses, class_losses
from detectors.models.ssd.composed_loss import build_loss
from detectors.models.ssd.loss import MultiboxLoss
from detectors.ops import cpu_fast_paths
from detectors.ops.boxes import convert_distances_to_offsets, convert_to_corners, decode_boxes
from orchestrator.study.recipes import load_config

HEIGHT, WIDTH, CLASS_COUNT = 48, 80, 3


def make_random_boxes(*shape):
    """Return random corner boxes in pixels, with leading dimensions `shape`."""
    starts = torch.rand(*shape, 2) * torch.tensor([WIDTH, HEIGHT]) * 0.7
    return torch.cat([starts, starts + 2 + 30 * torch.rand(*shape, 2) ** 2], -1)


def make_assigner_inputs(seed, per_cell):
    """Return predictions, boxes and labels of three images with 6, 2 and 0 objects."""
    torch.manual_seed(seed)
    grids = tuple(Grid(HEIGHT // stride, WIDTH // stride, per_cell) for stride in (8, 16))
    anchors = [
        ((column + 0.5) * stride, (row + 0.5) * stride, (2 + shape) * stride, 3 * stride)
        for grid, stride in zip(grids, (8, 16), strict=True)
        for row, column, shape in itertools.product(*map(range, grid))
    ]
    anchors = convert_to_corners(torch.tensor(anchors))
    predicted_boxes = anchors + 6 * torch.rand(3, len(anchors), 4) - 3
    labels = torch.randint(CLASS_COUNT, (3, 6))
    labels[1, 2:], labels[2] = -1, -1
    predicted = assigners.AssignerInput(
        anchors, predicted_boxes, torch.rand(3, len(anchors), CLASS_COUNT), grids, 8
    )
    return predicted, make_random_boxes(3, 6) * (labels >= 0)[..., None], labels


def compute_centre(box):
    """Return the (x, y) centre of `box`."""
    return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2


def is_inside(anchor, box):
    """Return whether the centre of `anchor` is in `box`, enlarged to at least 8 pixels."""
    half_sides = max(box[2] - box[0], 8) / 2, max(box[3] - box[1], 8) / 2
    return all(
        abs(compute_centre(anchor)[k] - compute_centre(box)[k]) <= half_sides[k] for k in (0, 1)
    )


def list_atss_candidates(predicted, image, box, label):
    """Return the (IoU, alignment) of each anchor that ATSS selects for `box`."""
    anchors, start, nearest = predicted.anchors.tolist(), 0, []
    for rows, columns, per_cell in predicted.grids:
        level = range(start, start := start + rows * columns * per_cell)
        by_distance = sorted(
            level, key=lambda a: math.dist(compute_centre(anchors[a]), compute_centre(box))
        )
        nearest += by_distance[: 9 * per_cell]
    ious = ops.box_iou(torch.tensor([box]), predicted.anchors[nearest])[0]
    above_threshold = [
        (a, iou) for a, iou in zip(nearest, ious, strict=True) if iou >= ious.mean() + ious.std()
    ]
    return {a: (float(iou), 1) for a, iou in above_threshold if is_inside(anchors[a], box)}


def list_task_aligned_candidates(predicted, image, box, label):
    """Return the (IoU, alignment) of the four anchors best aligned with `box`."""
    ious = ops.box_iou(torch.tensor([box]), predicted.boxes[image])[0].tolist()
    inside = [a for a, anchor in enumerate(predicted.anchors.tolist()) if is_inside(anchor, box)]
    alignments = {a: float(predicted.scores[image, a, label]) ** 0.5 * ious[a] ** 3 for a in inside}
    return {
        a: (ious[a], alignments[a]) for a in sorted(inside, key=alignments.get, reverse=True)[:4]
    }


def compute_reference_assignment(list_candidates, predicted, boxes, labels, floor):
    """Return each anchor's object and weight. The highest IoU wins a shared anchor."""
    objects, weights = torch.full(predicted.scores.shape[:2], -1), torch.zeros(3, len(predicted[0]))
    for image, image_labels in enumerate(labels.tolist()):
        candidates_by_object = [
            list_candidates(predicted, image, boxes[image, n].tolist(), label)
            for n, label in enumerate(image_labels)
            if label >= 0
        ]
        for anchor in {anchor for candidates in candidates_by_object for anchor in candidates}:
            overlaps = [candidates.get(anchor, [-1])[0] for candidates in candidates_by_object]
            objects[image, anchor] = overlaps.index(max(overlaps))
        for n, candidates in enumerate(candidates_by_object):
            assigned = {
                anchor: candidate
                for anchor, candidate in candidates.items()
                if objects[image, anchor] == n
            }
            for anchor, (_, alignment) in assigned.items():
                best_iou, best_alignment = map(max, zip(*assigned.values(), strict=True))
                weights[image, anchor] = alignment / best_alignment * max(best_iou, floor)
    return objects, weights


@pytest.fixture(params=["as a CPU", "as a GPU", "in pieces"])
def code_path(request, monkeypatch):
    """Each implementation in turn: the CPU path, the GPU path and chunked processing."""
    monkeypatch.setattr(cpu_fast_paths, "can_read_values", lambda _: request.param != "as a GPU")
    if request.param == "in pieces":
        monkeypatch.setattr(cpu_fast_paths, "get_chunk_row_count", lambda *_: 3)


@pytest.mark.parametrize("per_cell", [1, 2])
def test_assigners_match_reference_implementations(code_path, per_cell):
    for seed in range(6):
        inputs = make_assigner_inputs(seed, per_cell)
        objects, weights = assigners.Atss()(*inputs)
        assert torch.equal(
            objects, compute_reference_assignment(list_atss_candidates, *inputs, 0)[0]
        )
        assert weights is None and (objects >= 0).any()
        actual = assigners.TaskAligned(best=4, beta=3, floor=0.3)(*inputs)
        torch.testing.assert_close(
            actual, compute_reference_assignment(list_task_aligned_candidates, *inputs, 0.3)
        )


def test_object_between_cell_centres_is_assigned_a_cell():
    predicted, *_ = make_assigner_inputs(0, 1)
    boxes, labels = torch.tensor([[[5.0, 5, 7, 7]]] * 3), torch.zeros(3, 1, dtype=torch.int64)
    objects, weights = assigners.TaskAligned(floor=0.8)(predicted, boxes, labels)
    assert (objects[:, 0] == 0).all() and weights.amax(1).tolist() == pytest.approx([0.8] * 3)


def assert_same_with_gradient(actual, expected, inputs):
    """Assert that `actual` and `expected` agree in value and gradient with respect to `inputs`."""
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    gradients = (torch.autograd.grad(loss.sum(), inputs) for loss in (actual, expected))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "reference_loss"),
    [
        ("iou", lambda a, b: 1 - ops.box_iou(a, b).diagonal()),
        ("giou", ops.generalized_box_iou_loss),
        ("diou", ops.distance_box_iou_loss),
        ("ciou", ops.complete_box_iou_loss),
    ],
)
def test_box_losses_match_torchvision(name, reference_loss):
    torch.manual_seed(0)
    predicted_boxes, target_boxes = make_random_boxes(200).requires_grad_(), make_random_boxes(200)
    actual = box_losses.PARTS[name](weight=3)(predicted_boxes, target_boxes)
    assert_same_with_gradient(
        actual, 3 * reference_loss(predicted_boxes, target_boxes), predicted_boxes
    )


def compute_quality_focal(probability, target):
    """Return the quality focal loss of `probability` for `target`."""
    return -((target - probability).abs() ** 2) * (
        target * probability.log() + (1 - target) * (1 - probability).log()
    )


def compute_varifocal(probability, target):
    """Return the varifocal loss of `probability` for `target`."""
    return (
        -target * (target * probability.log() + (1 - target) * (1 - probability).log())
        if target
        else -0.75 * probability**2 * (1 - probability).log()
    )


def test_class_losses_match_reference_implementations():
    torch.manual_seed(0)
    logits, labels = (
        torch.randn(2, 9, CLASS_COUNT, requires_grad=True),
        torch.randint(-1, 3, (2, 9)),
    )
    quality = torch.rand(2, 9) * (labels >= 0)
    one_hot = torch.nn.functional.one_hot(labels + 1, CLASS_COUNT + 1)[..., 1:].float()
    pairs = list(zip(logits.flatten(), (one_hot * quality[..., None]).flatten(), strict=True))
    expected_losses = {
        "focal": ops.sigmoid_focal_loss(logits, one_hot, reduction="sum"),
        "quality_focal": sum(compute_quality_focal(x.sigmoid(), q) for x, q in pairs),
        "varifocal": sum(compute_varifocal(x.sigmoid(), q) for x, q in pairs),
    }
    assert expected_losses.keys() == class_losses.PARTS.keys()
    for name, expected in expected_losses.items():
        assert_same_with_gradient(
            class_losses.PARTS[name]()(logits, labels, quality), expected, logits
        )


def test_distance_offsets_decode_to_four_box_sides():
    anchor, distances = torch.tensor([0.5, 0.4, 0.2, 0.1]), torch.tensor([0.1, 0.3, 0.02, 0.05])
    offsets = convert_distances_to_offsets((distances / torch.tensor([0.1, 0.05] * 2)).log())
    torch.testing.assert_close(decode_boxes(offsets, anchor), torch.tensor([0.4, 0.1, 0.52, 0.45]))


def compute_tiny_losses(*overrides, has_objects=True):
    """Return the loss of the tiny recipe with `overrides`, and the inputs of that loss."""
    config = load_config("tiny", [f"model.size=[{HEIGHT}, {WIDTH}]", *overrides])
    torch.manual_seed(0)
    model, (_, boxes, labels) = (
        build_detector(config.model, CLASS_COUNT),
        make_assigner_inputs(0, 1),
    )
    outputs = model(torch.randint(256, (3, 3, HEIGHT, WIDTH), dtype=torch.uint8))
    targets = boxes / torch.tensor([WIDTH, HEIGHT] * 2), labels if has_objects else labels * 0 - 1
    inputs = (*outputs, model.anchors, *targets)
    return build_loss(config, model, CLASS_COUNT)(*inputs), inputs


def test_replacing_one_loss_component_keeps_other_terms(code_path):
    (terms, count), inputs = compute_tiny_losses("model.box_loss=giou")
    default_terms, positives = MultiboxLoss()(*inputs)
    assert (terms["class"], count) == (default_terms["class"], positives) and terms[
        "box"
    ] != default_terms["box"]
    (terms, count), (offsets, logits, *anchors_and_targets) = compute_tiny_losses(
        "model.class_loss=focal"
    )
    default_terms, positives = MultiboxLoss()(
        offsets, logits, *anchors_and_targets[:2], anchors_and_targets[2].clamp(max=0)
    )
    torch.testing.assert_close((terms["box"], count), (default_terms["box"], positives.float()))


def test_composed_loss_matches_reference_implementation(code_path):
    settings = ["model.assigner=atss", "model.class_loss=quality_focal", "model.box_loss=giou"]
    (terms, count), (offsets, logits, anchors, boxes, labels) = compute_tiny_losses(
        "model.anchors=anchor_free", *settings
    )
    scale, grids = torch.tensor([WIDTH, HEIGHT] * 2), (Grid(6, 10, 1), Grid(3, 5, 1), Grid(2, 3, 1))
    predicted_boxes, target_boxes = decode_boxes(offsets, anchors) * scale, boxes * scale
    predicted = assigners.AssignerInput(
        convert_to_corners(anchors) * scale, predicted_boxes, logits, grids, 8
    )
    objects = compute_reference_assignment(
        list_atss_candidates, predicted, target_boxes, labels, 0
    )[0]
    targets, box_loss = torch.zeros_like(logits), 0
    for image, anchor in (objects >= 0).nonzero():
        pair = (
            predicted_boxes[image, anchor][None],
            target_boxes[image, objects[image, anchor]][None],
        )
        targets[image, anchor, labels[image, objects[image, anchor]]] = ops.box_iou(*pair).item()
        box_loss += 2 * ops.generalized_box_iou_loss(*pair)[0]
    expected = {"class": compute_quality_focal(logits.sigmoid(), targets).sum(), "box": box_loss}
    torch.testing.assert_close(terms, expected, rtol=1e-4, atol=1e-4)
    assert count == (objects >= 0).sum() > 0


@pytest.mark.parametrize("anchors", ["default_boxes", "anchor_free"])
@pytest.mark.parametrize("assigner", ["null", *assigners.PARTS])
def test_loss_components_combine_and_accept_batch_without_objects(anchors, assigner):
    for class_loss, box_loss in [("null", "ciou"), ("varifocal", "null"), ("focal", "diou")]:
        components = {
            "anchors": anchors,
            "assigner": assigner,
            "class_loss": class_loss,
            "box_loss": box_loss,
        }
        for has_objects in (True, False):
            settings = (f"model.{key}={value}" for key, value in components.items())
            (terms, count), inputs = compute_tiny_losses(*settings, has_objects=has_objects)
            gradients = torch.autograd.grad(sum(terms.values()), inputs[:2])
            assert (
                all(gradient.isfinite().all() for gradient in gradients)
                and (count > 0) == has_objects
            )
