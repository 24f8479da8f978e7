"""The corrections to transformers' defaults that change a run's training, which its id covers.

A run that none of them affects has the id that it would have without them.
"""

from collections.abc import Sequence
from typing import Any

import torch

from detectors.config.components import annotate_component_errors
from detectors.config.run import RunConfig
from detectors.models.huggingface.architecture import Architecture, find_biases_without_prior
from detectors.models.huggingface.backbone import find_backbone, find_random_frozen_norms
from detectors.models.huggingface.classes import build_classifier_rows
from detectors.models.transfer import WeightsFile, read_init_weights


def list_transformers_revisions(config: RunConfig, classes: Sequence[str] | None) -> list[str]:
    """Return the names of the corrections that affect `config`, for its run id.

    `classes` are the training split's. If None, some are assumed to be new to the weights.
    """
    component = config.model.detector
    if component is None or component.type != "transformers":
        return []
    options = component.options
    with annotate_component_errors("model.detector", component), torch.random.fork_rng(devices=[]):
        architecture = Architecture.from_options(
            options["name"], options["config"], options["weights"]
        )
        with torch.device("meta"):
            net = architecture.build_network(["first", "second"])
        pretrained_names = architecture.list_pretrained_names(net)
        rows = build_classifier_rows(
            classes or (), architecture.pretrained_classes, options["same_classes"] or {}
        )

    if config.init:
        initial = read_init_weights(config.init)
        loaded_names = {name.removeprefix("net.") for name in initial.tensors}
        pretrained_classes = initial.metadata["classes"] if isinstance(initial, WeightsFile) else ()
        has_random_rows = not set(classes or ()) <= set(pretrained_classes)
    else:
        loaded_names = pretrained_names
        matched_count = sum(row is not None for _, row in rows)
        has_random_rows = matched_count < min(
            len(rows), len(architecture.pretrained_classes) or len(rows)
        )
    biases = find_biases_without_prior(net).keys()
    is_trained = config.train.length > 0
    applies = {
        "backbone": _is_backbone_unfrozen(net, architecture, pretrained_names)
        and (is_trained or not loaded_names >= net.state_dict().keys()),
        "class_prior": biases and (not classes or has_random_rows or biases - loaded_names),
        "d_fine_loss": is_trained and net.config.model_type == "d_fine",
    }
    return [name for name, is_applied in applies.items() if is_applied]


def _is_backbone_unfrozen(net: Any, architecture: Architecture, pretrained_names: set[str]) -> bool:
    if not all(parameter.requires_grad for parameter in find_backbone(net)[1].parameters()):
        return True
    if not find_random_frozen_norms(net, pretrained_names):
        return False
    has_zero_gains = net.config.backbone_config.model_type == "timm_backbone"
    return has_zero_gains or not architecture.keeps_norms_frozen
