"""D-FINE's training loss as its authors define it (Peng et al., 2024), on transformers' outputs.

The library's loss has no FGL term for the last layer and no union of matches, clamps the boxes,
and pairs each layer's edge distributions with the previous layer's boxes.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from detectors.ops.boxes import convert_to_corners

_TEMPERATURE = 5

Labels = Sequence[dict[str, Tensor]]  # per image: `class_labels`, and `boxes` as cx, cy, w, h
Pairs = list[tuple[int, int, int]]  # image index, query index, target index within the image


class _Output(NamedTuple):
    """The predictions of one head. Only decoder layers have the last two fields."""

    logits: Tensor  # (B, Q, classes)
    boxes: Tensor  # (B, Q, 4) cx, cy, w, h
    edge_logits: Tensor | None = None  # (B, Q, 4 * bins)
    reference_boxes: Tensor | None = None  # (B, Q, 4), which the edges are offsets from


class _Matches(NamedTuple):
    indices: tuple[Tensor, Tensor]  # images and queries
    labels: Tensor
    boxes: Tensor


def compute_d_fine_loss(
    logits: Tensor,
    labels: Labels,
    device: torch.device,
    pred_boxes: Tensor,
    config: Any,
    outputs_class: Tensor,
    outputs_coord: Tensor,
    *,
    enc_topk_logits: Tensor,
    enc_topk_bboxes: Tensor,
    denoising_meta_values: dict[str, Any] | None,
    predicted_corners: Tensor,
    initial_reference_points: Tensor,
    **_unused: Any,
) -> tuple[Tensor, dict[str, Tensor], None]:
    """Return the total and the weighted terms. The signature is that of `net.loss_function`."""

    def select_outputs(queries: slice) -> list[_Output]:
        """Return the first layer's plain box head, followed by each decoder layer."""
        stacks = (outputs_class, outputs_coord, predicted_corners, initial_reference_points)
        scores, boxes, edges, references = (stack[:, :, queries].unbind(1) for stack in stacks)
        layers = zip(scores[1:], boxes[1:], edges, references, strict=True)
        return [_Output(scores[0], boxes[0]), *(_Output(*layer) for layer in layers)]

    denoising = denoising_meta_values
    denoising_count = denoising["dn_num_split"][0] if denoising else 0
    outputs = [_Output(enc_topk_logits, enc_topk_bboxes)]
    outputs += select_outputs(slice(denoising_count, None))
    if not config.auxiliary_loss:
        outputs, denoising = outputs[-1:], None

    pairs = [_match_queries(output, labels, config) for output in outputs]
    union = _gather_matches(_merge_pairs(pairs), labels)
    box_count = max(1, sum(len(label["boxes"]) for label in labels))
    union_count = max(1, len(union.labels))
    matched_fraction = len(union.labels) / enc_topk_logits.shape[:2].numel()
    terms: dict[str, Tensor] = {}

    def add_terms(
        heads: list[_Output], class_matches: list[_Matches], box_matches: _Matches, *counts: int
    ) -> None:
        class_divisor, box_divisor = counts
        for head, matches in zip(heads, class_matches, strict=True):
            values = {"vfl": _sum_varifocal_loss(head, matches, config) / class_divisor}
            sums = _sum_box_losses(head, box_matches, config)
            values |= {name: value / box_divisor for name, value in sums.items()}
            if head.edge_logits is not None and head is not heads[-1]:
                values["ddf"] = _compute_ddf_loss(head, heads[-1], box_matches, matched_fraction)
            for name, value in values.items():
                key = f"loss_{name}"
                terms[key] = terms.get(key, 0) + getattr(config, f"weight_{key}") * value

    add_terms(outputs, [_gather_matches(p, labels) for p in pairs], union, box_count, union_count)
    if denoising:
        outputs = select_outputs(slice(denoising_count))
        matches = _gather_matches(_list_denoising_pairs(denoising, labels), labels)
        count = box_count * denoising["dn_num_group"]
        add_terms(outputs, [matches] * len(outputs), matches, count, count)
    return torch.stack(list(terms.values())).sum(), terms, None


@torch.no_grad()
def _match_queries(output: _Output, labels: Labels, config: Any) -> Pairs:
    """Hungarian matching. The library's matcher raises on a box with a negative side."""
    from scipy.optimize import linear_sum_assignment  # slow to import
    from torchvision.ops import generalized_box_iou

    costs = []
    for logits, boxes, label in zip(output.logits, output.boxes, labels, strict=True):
        if config.use_focal_loss:
            score = logits[:, label["class_labels"]].sigmoid()
            alpha, gamma = config.matcher_alpha, config.matcher_gamma
            class_cost = (1 - alpha) * score**gamma * (1 - score + 1e-8).log()
            class_cost -= alpha * (1 - score) ** gamma * (score + 1e-8).log()
        else:
            class_cost = -logits.softmax(-1)[:, label["class_labels"]]
        giou = generalized_box_iou(_convert_to_corners(boxes), convert_to_corners(label["boxes"]))
        cost = config.matcher_bbox_cost * torch.cdist(boxes, label["boxes"], p=1)
        costs.append(
            cost + config.matcher_class_cost * class_cost - config.matcher_giou_cost * giou
        )
    flat_costs = torch.cat(costs, 1).nan_to_num(1.0).cpu()  # one transfer from the device
    return [
        (image, int(query), int(target))
        for image, cost in enumerate(flat_costs.split([cost.shape[1] for cost in costs], 1))
        for query, target in zip(*linear_sum_assignment(cost), strict=True)
    ]


def _merge_pairs(pairs_by_output: list[Pairs]) -> Pairs:
    """Give each query that any head matched its most frequent target, or the first of a tie."""
    counts = Counter(pair for pairs in pairs_by_output for pair in pairs)
    targets: dict[tuple[int, int], int] = {}
    for image, query, target in sorted(counts, key=lambda pair: (-counts[pair], pair)):
        targets.setdefault((image, query), target)
    return [(image, query, target) for (image, query), target in targets.items()]


def _list_denoising_pairs(denoising: dict[str, Any], labels: Labels) -> Pairs:
    return [
        (image, query, index % len(labels[image]["boxes"]))
        for image, queries in enumerate(denoising["dn_positive_idx"])
        for index, query in enumerate(queries.tolist())
    ]


def _gather_matches(pairs: Pairs, labels: Labels) -> _Matches:
    boxes, classes = (
        torch.cat([label[key] for label in labels]) for key in ("boxes", "class_labels")
    )
    offsets = torch.tensor([0, *(len(label["boxes"]) for label in labels)]).cumsum(0)
    indices = torch.tensor(pairs, dtype=torch.long).reshape(-1, 3)
    indices[:, 2] += offsets[indices[:, 0]]
    images, queries, targets = indices.to(boxes.device).unbind(1)
    return _Matches((images, queries), classes[targets], boxes[targets])


def _convert_to_corners(boxes: Tensor) -> Tensor:
    return convert_to_corners(torch.cat([boxes[:, :2], boxes[:, 2:].clamp(min=0)], 1))


def _compute_overlaps(output: _Output, matches: _Matches) -> tuple[Tensor, Tensor]:
    """Return the IoU, detached, and the generalized IoU of each matched pair."""
    first, second = (
        _convert_to_corners(output.boxes[matches.indices]),
        convert_to_corners(matches.boxes),
    )
    low, high = first.minimum(second), first.maximum(second)
    intersection = (low[:, 2:] - high[:, :2]).clamp(min=0).prod(1)
    hull = (high[:, 2:] - low[:, :2]).prod(1)
    union = (first[:, 2:] - first[:, :2]).prod(1) + matches.boxes[:, 2:].prod(1) - intersection
    iou = intersection / union
    return iou.detach(), iou - (hull - union) / hull


def _sum_varifocal_loss(output: _Output, matches: _Matches, config: Any) -> Tensor:
    positives = (*matches.indices, matches.labels)
    targets = torch.zeros_like(output.logits)
    weights = config.focal_loss_alpha * output.logits.detach().sigmoid() ** config.focal_loss_gamma
    targets[positives] = weights[positives] = _compute_overlaps(output, matches)[0]
    return F.binary_cross_entropy_with_logits(output.logits, targets, weights, reduction="sum")


def _sum_box_losses(output: _Output, matches: _Matches, config: Any) -> dict[str, Tensor]:
    """L1, generalized IoU and, for a decoder layer, fine-grained localization (FGL)."""
    from transformers.loss.loss_d_fine import bbox2distance

    iou, giou = _compute_overlaps(output, matches)
    sums = {"bbox": (output.boxes[matches.indices] - matches.boxes).abs().sum()}
    sums["giou"] = (1 - giou).sum()
    if output.edge_logits is not None and output.reference_boxes is not None:
        bins, right_weights, left_weights = bbox2distance(
            output.reference_boxes[matches.indices].detach(),
            convert_to_corners(matches.boxes),
            config.max_num_bins,
            config.reg_scale,
            iou.new_tensor([config.up]),
        )
        logits = output.edge_logits[matches.indices].reshape(-1, config.max_num_bins + 1)
        left, right = (F.cross_entropy(logits, bins.long() + n, reduction="none") for n in (0, 1))
        per_edge = left * left_weights + right * right_weights
        sums["fgl"] = (per_edge * iou.repeat_interleave(4)).sum()
    return sums


def _compute_ddf_loss(
    student: _Output, teacher: _Output, matches: _Matches, matched_fraction: float
) -> Tensor:
    """Decoupled distillation focal loss, from the last layer's edge distributions.

    `matched_fraction` is that of the ordinary queries, also when these are denoising queries.
    """
    assert student.edge_logits is not None and teacher.edge_logits is not None
    actual, expected = (
        (logits.unflatten(-1, (4, -1)) / _TEMPERATURE).log_softmax(-1)
        for logits in (student.edge_logits, teacher.edge_logits.detach())
    )
    divergence = F.kl_div(actual, expected, reduction="none", log_target=True).sum(-1).mean(-1)
    weights = teacher.logits.detach().sigmoid().amax(-1)
    weights[matches.indices] = _compute_overlaps(student, matches)[0]
    losses = _TEMPERATURE**2 * weights * divergence
    is_matched = torch.zeros_like(losses, dtype=torch.bool)
    is_matched[matches.indices] = True
    matched, unmatched = (
        (losses * mask).sum() / mask.sum().clamp(min=1) for mask in (is_matched, ~is_matched)
    )
    matched_weight, unmatched_weight = matched_fraction**0.5, (1 - matched_fraction) ** 0.5
    total = matched * matched_weight + unmatched * unmatched_weight
    return total / (matched_weight + unmatched_weight)
