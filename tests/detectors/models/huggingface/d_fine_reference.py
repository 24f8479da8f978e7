"""Inputs for D-FINE's loss, and the values that its authors' criterion computes for them.

To rewrite the JSON file, run this module with the path of a checkout of Peterande/D-FINE.
The stored values come from its commit c09540b.
"""

import importlib
import json
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np
import torch

REFERENCE_FILE = Path(__file__).with_suffix(".json")
# name: box count of each image, decoder layer count, denoising group count
CASES = {
    "denoising": ((3, 0, 5), 3, 2),
    "no_denoising": ((4, 2), 3, 0),
    "one_layer": ((2, 1), 1, 1),
    "no_boxes": ((0, 0), 2, 0),
}
QUERY_COUNT, CLASS_COUNT, BIN_COUNT = 12, 4, 33


def create_inputs(case):
    """Return labels, denoising metadata and outputs. Some boxes leave the image or are inverted."""
    box_counts, layer_count, group_count = CASES[case]
    generator = np.random.default_rng(0)

    def sample_uniform(low, high, *shape):
        return torch.from_numpy(generator.uniform(low, high, shape)).float()

    def sample_boxes(*shape, min_side=-0.05):
        return torch.cat(
            [sample_uniform(0.3, 0.7, *shape, 2), sample_uniform(min_side, 1.05, *shape, 2)], -1
        )

    labels = [
        {
            "class_labels": sample_uniform(0, CLASS_COUNT, n).long(),
            "boxes": sample_boxes(n, min_side=0.1),
        }
        for n in box_counts
    ]
    group_size = 2 * max(box_counts)
    denoising = group_count and {
        "dn_num_group": group_count,
        "dn_num_split": [group_count * group_size, QUERY_COUNT],
        "dn_positive_idx": [
            (torch.arange(group_count)[:, None] * group_size + torch.arange(n)).flatten()
            for n in box_counts
        ],
    }
    batch, width = len(box_counts), group_count * group_size + QUERY_COUNT
    references = sample_boxes(batch, 1, width, min_side=0.1)
    outputs = {
        "outputs_class": sample_uniform(-4, 2, batch, layer_count + 1, width, CLASS_COUNT),
        "outputs_coord": sample_boxes(batch, layer_count + 1, width),
        "enc_topk_logits": sample_uniform(-4, 2, batch, QUERY_COUNT, CLASS_COUNT),
        "enc_topk_bboxes": sample_boxes(batch, QUERY_COUNT),
        "predicted_corners": sample_uniform(-3, 3, batch, layer_count, width, 4 * BIN_COUNT),
        "initial_reference_points": references.repeat(1, layer_count, 1, 1),
    }
    return labels, denoising or None, {name: v.requires_grad_() for name, v in outputs.items()}


def summarize_loss(terms, outputs):
    """Return each term, and a random projection of the gradient of each output."""
    gradients = torch.autograd.grad(
        sum(terms.values()), [*outputs.values()], materialize_grads=True
    )
    generator = np.random.default_rng(1)
    return {name: term.item() for name, term in terms.items()} | {
        name: float((gradient.numpy() * generator.uniform(0, 2, gradient.shape)).sum())
        for name, gradient in zip(outputs, gradients, strict=True)
    }


def load_authors_criterion(checkout):
    """Import the criterion without the `__init__` files, which import a training framework."""
    for name in ("src", "src.core", "src.misc", "src.misc.dist_utils", "src.zoo", "src.zoo.dfine"):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(Path(checkout, *name.split(".")))]
    sys.modules["src.core"].register = lambda: lambda cls: cls
    distributed = sys.modules["src.misc.dist_utils"]
    distributed.get_world_size, distributed.is_dist_available_and_initialized = lambda: 1, bool
    costs = {"cost_class": 2, "cost_bbox": 5, "cost_giou": 2}
    weights = {"loss_vfl": 1, "loss_bbox": 5, "loss_giou": 2, "loss_fgl": 0.15, "loss_ddf": 1.5}
    matcher = importlib.import_module("src.zoo.dfine.matcher").HungarianMatcher(costs, True)
    return importlib.import_module("src.zoo.dfine.dfine_criterion").DFINECriterion(
        matcher, weights, ["vfl", "boxes", "local"], alpha=0.75, num_classes=CLASS_COUNT
    )


def compute_authors_terms(criterion, labels, denoising, outputs):
    """Return the loss terms of the authors' `criterion`, summed over layers."""

    def select_heads(queries):
        names = ("outputs_class", "outputs_coord", "predicted_corners", "initial_reference_points")
        logits, boxes, edges, references = (outputs[n][:, :, queries].unbind(1) for n in names)
        keys = ("pred_logits", "pred_boxes", "pred_corners", "ref_points")
        layers = zip(logits[1:], boxes[1:], edges, references, strict=True)
        teacher = {"teacher_corners": edges[-1], "teacher_logits": logits[-1]}
        first = {"pred_logits": logits[0], "pred_boxes": boxes[0]}
        return first, [dict(zip(keys, layer, strict=True)) | teacher for layer in layers]

    start = denoising["dn_num_split"][0] if denoising else 0
    first, layers = select_heads(slice(start, None))
    encoder = {"pred_logits": outputs["enc_topk_logits"], "pred_boxes": outputs["enc_topk_bboxes"]}
    heads = {key: value for key, value in layers[-1].items() if "teacher" not in key}
    heads |= {"up": torch.tensor([0.5]), "reg_scale": torch.tensor([4.0]), "pre_outputs": first}
    heads |= {"aux_outputs": layers[:-1], "enc_aux_outputs": [encoder]}
    heads["enc_meta"] = {"class_agnostic": False}
    if denoising:
        heads["dn_pre_outputs"], heads["dn_outputs"] = select_heads(slice(start))
        heads["dn_meta"] = denoising
    targets = [{"labels": label["class_labels"], "boxes": label["boxes"]} for label in labels]
    terms = Counter()
    for name, value in criterion(heads, targets).items():
        terms["_".join(name.split("_")[:2])] += value
    return terms


if __name__ == "__main__":
    # The authors leave ties between a query's equally frequent targets to an unstable sort.
    torch.argsort = partial(torch.argsort, stable=True)
    criterion, reference = load_authors_criterion(sys.argv[1]), {}
    for case in CASES:
        inputs = create_inputs(case)
        reference[case] = summarize_loss(compute_authors_terms(criterion, *inputs), inputs[2])
    REFERENCE_FILE.write_text(json.dumps(reference, indent=1) + "\n")
