import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import box_convert, box_iou

from benchmarks.peers.torchvision_ssd import SsdReference, build_ssd300_anchors, convert_targets
from benchmarks.synthetic import (
    COCO_LIKE,
    VOC_LIKE,
    generate_padded_targets,
    generate_trained_outputs,
)
from detectors.data.dataset import read_ground_truth
from detectors.models.ssd.assignment import match_anchors
from detectors.models.ssd.loss import MultiboxLoss
from detectors.ops import cpu_fast_paths

ANCHORS = build_ssd300_anchors()


@pytest.fixture(params=["cpu shortcuts", "fixed shapes"])
def code_path(request, monkeypatch):
    """Each implementation in turn: the CPU fast path, and the fixed-shape path of a GPU."""
    if request.param == "fixed shapes":
        monkeypatch.setattr(cpu_fast_paths, "can_read_values", lambda tensor: False)


def compute_reference_match(anchors, boxes, threshold):
    """Return the matched box of each anchor, or -1, computed with a greedy loop."""
    if not len(boxes):
        return [-1] * len(anchors)
    ious = box_iou(boxes, box_convert(anchors, "cxcywh", "xyxy")).numpy()
    matched = np.where(ious.max(0) >= threshold, ious.argmax(0), -1)
    while ious.max() > 0:
        box, anchor = np.unravel_index(ious.argmax(), ious.shape)
        matched[anchor] = box
        ious[box, :] = ious[:, anchor] = 0
    return matched.tolist()


def assert_matches_reference(anchors, images, threshold=0.5):
    """Assert that anchor matching on the padded `images` equals the reference."""
    boxes = pad_sequence([*images, torch.ones(1, 4)], True, torch.nan)[:-1]
    is_valid = ~boxes[..., 0].isnan()
    expected = [compute_reference_match(anchors, image_boxes, threshold) for image_boxes in images]
    assert match_anchors(anchors, boxes, is_valid, threshold).tolist() == expected


def make_grid_box_strategy(max_count):
    """Return a strategy for boxes on a coarse grid, so that duplicates and ties are frequent."""
    cells = st.tuples(*[st.integers(0, 3)] * 2, *[st.integers(1, 4)] * 2)
    return st.lists(cells, max_size=max_count).map(lambda rows: torch.tensor(rows).view(-1, 4) / 8)


@pytest.mark.parametrize("readable", [True, False])
@given(
    anchors=make_grid_box_strategy(20).filter(len),
    images=st.lists(make_grid_box_strategy(12), min_size=1, max_size=3),
    threshold=st.sampled_from([0.25, 0.5, 1.0]),
)
def test_anchor_matching_equals_reference_with_ties(readable, anchors, images, threshold):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu_fast_paths, "can_read_values", lambda tensor: readable)
        images = [box_convert(boxes, "xywh", "xyxy") for boxes in images]
        assert_matches_reference(box_convert(anchors, "xywh", "cxcywh"), images, threshold)


def test_anchor_matching_equals_reference_on_duplicate_and_tiny_boxes(code_path):
    starts = 0.4 + 0.03 * torch.rand(80, 2, generator=torch.Generator().manual_seed(0))
    duplicates = torch.tensor([[0.2, 0.3, 0.25, 0.33]]).repeat(40, 1)
    assert_matches_reference(ANCHORS, [torch.cat([starts, starts + 0.01], 1), duplicates])


@pytest.mark.parametrize(("path", "name"), [("bccd/BCCD", "val"), ("tiny_coco", "val")])
def test_anchor_matching_equals_reference_on_real_boxes(real_data, code_path, path, name):
    split = read_ground_truth(real_data / path, name)
    images = [
        torch.tensor(split.boxes[start:end] / np.tile(size, 2), dtype=torch.float32)
        for start, end, size in zip(
            split.offsets, split.offsets[1:], split.sizes[:40], strict=False
        )
    ]
    assert_matches_reference(ANCHORS, images)


def make_outputs_and_targets(dataset_profile, batch):
    """Return offsets, logits, boxes and labels of a batch whose first image has no objects."""
    offsets, logits = generate_trained_outputs(dataset_profile, ANCHORS, batch)
    boxes, labels = generate_padded_targets(dataset_profile, batch, seed=1)
    labels[0] = -1
    return offsets.requires_grad_(), logits.requires_grad_(), boxes, labels


@pytest.mark.parametrize("dataset_profile", [VOC_LIKE, COCO_LIKE])
def test_multibox_loss_and_gradients_match_torchvision(code_path, dataset_profile):
    offsets, logits, boxes, labels = make_outputs_and_targets(dataset_profile, 5)
    reference = SsdReference(ANCHORS)
    for image_boxes, image_labels in zip(boxes, labels, strict=True):
        # If objects share a best anchor, torchvision assigns it to the later one. Exclude those.
        best = box_iou(image_boxes, reference.anchors).argmax(1)
        image_labels[(best[:, None] == best).tril(-1).any(1)] = -1
    expected = reference.compute_loss(offsets, logits, convert_targets(boxes, labels))
    terms, positives = MultiboxLoss()(offsets, logits, ANCHORS, boxes, labels)

    assert positives > 20
    torch.testing.assert_close(terms["class"] / positives, expected["classification"])
    torch.testing.assert_close(terms["box"] / positives, expected["bbox_regression"])
    torch.testing.assert_close(
        torch.autograd.grad(sum(terms.values()) / positives, [offsets, logits]),
        torch.autograd.grad(sum(expected.values()), [offsets, logits]),
    )


def test_multibox_loss_with_too_few_negatives_matches_closed_form(code_path):
    anchors = torch.tensor([[0.25, 0.25, 0.5, 0.5], [0.75, 0.75, 0.5, 0.5]])
    offsets = torch.tensor([[[0.5, 3, 0, 0], [9, 9, 9, 9]]])
    boxes, labels = torch.tensor([[[0, 0, 0.5, 0.5]]]), torch.tensor([[1]])
    loss = MultiboxLoss(box_weight=2)
    terms, positives = loss(offsets, torch.zeros(1, 2, 3), anchors, boxes, labels)
    assert positives == 1
    assert terms["class"].item() == pytest.approx(2 * np.log(3))
    assert terms["box"].item() == pytest.approx(2 * (0.125 + 2.5))


def test_no_objects_give_zero_loss_and_zero_gradients(code_path):
    offsets, logits, boxes, labels = make_outputs_and_targets(VOC_LIKE, 2)
    terms, positives = MultiboxLoss()(offsets, logits, ANCHORS, boxes * 0, labels.fill_(-1))
    sum(terms.values()).backward()
    assert positives == terms["class"] == terms["box"] == 0
    assert not offsets.grad.any() and not logits.grad.any()


def test_loss_of_bf16_outputs_is_computed_in_float32(code_path):
    offsets, logits, *targets = make_outputs_and_targets(VOC_LIKE, 2)
    rounded = offsets.bfloat16(), logits.bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        terms, _ = MultiboxLoss()(*rounded, ANCHORS, *targets)
    expected, _ = MultiboxLoss()(*(t.float() for t in rounded), ANCHORS, *targets)
    torch.testing.assert_close(terms, expected, rtol=0, atol=0)
    gradients = [
        torch.autograd.grad(sum(t.values()), rounded, retain_graph=True) for t in (terms, expected)
    ]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_nan_background_logit_gives_nan_class_loss(code_path):
    offsets, logits, *targets = make_outputs_and_targets(VOC_LIKE, 2)
    logits.data[1, 0] = torch.nan
    assert MultiboxLoss()(offsets, logits, ANCHORS, *targets)[0]["class"].isnan()


def test_multibox_loss_reads_no_tensor_value_on_non_cpu_device():
    """The meta device holds no values: reading one, or a shape that depends on one, raises."""
    offsets, logits, *targets = (t.to("meta") for t in make_outputs_and_targets(VOC_LIKE, 2))
    terms, _ = MultiboxLoss()(offsets, logits, ANCHORS.to("meta"), *targets)
    gradients = torch.autograd.grad(sum(terms.values()), [offsets, logits])
    assert [g.shape for g in gradients] == [offsets.shape, logits.shape]


def test_multibox_loss_compiles_as_one_graph():
    offsets, logits, *targets = make_outputs_and_targets(VOC_LIKE, 2)
    compiled = torch.compile(MultiboxLoss(), fullgraph=True, backend="eager")
    arguments = offsets, logits, ANCHORS, *targets
    torch.testing.assert_close(compiled(*arguments), MultiboxLoss()(*arguments))
