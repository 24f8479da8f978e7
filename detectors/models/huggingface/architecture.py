"""The network that a transformers config describes, and which of its tensors a checkpoint fills."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from detectors.base.errors import InputError
from detectors.models.huggingface import source
from detectors.ops.tensors import get_state_tensors

_CLASS_LAYER = re.compile(r"class_embed|class_labels_classifier|score_head")


@dataclass(frozen=True)
class Architecture:
    """A resolved transformers config, and the config of the checkpoint that initialises it."""

    settings: source.Json
    checkpoint_settings: source.Json | None  # None: the network is initialised randomly
    pretrained_classes: list[str]  # by row of the checkpoint's classifier
    keeps_norms_frozen: bool  # the user set `freeze_backbone_batch_norms`, not the library

    @classmethod
    def from_options(cls, name: str | None, overrides: source.Json | None, weights: bool) -> Self:
        """Resolve the options `name`, `config` (as `overrides`) and `weights`."""
        source.import_transformers()  # fail before any download if transformers is missing
        base, overrides = source.read_config(name), overrides or {}
        settings = source.merge_config(base, overrides)
        labels = {int(row): label for row, label in (settings.get("id2label") or {}).items()}
        pretrained_classes = [labels[row] for row in sorted(labels)] if weights else []
        is_explicit = "transformers_version" not in overrides
        keeps_norms_frozen = is_explicit and bool(overrides.get("freeze_backbone_batch_norms"))
        return cls(
            settings, base if name and weights else None, pretrained_classes, keeps_norms_frozen
        )

    def build_network(self, labels: Sequence[str]) -> Any:
        """Return a randomly initialised network with a classifier row for each of `labels`."""
        return _build_network(self.settings, labels)

    def list_pretrained_names(self, net: Any) -> set[str]:
        """Return the tensors of `net` that the checkpoint has too. No weights are read."""
        tensors = get_state_tensors(net)
        if self.checkpoint_settings is None:
            return set()
        if self.checkpoint_settings == self.settings:
            return set(tensors)
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            original = _build_network(self.checkpoint_settings, net.config.id2label.values())
        shapes = {name: tensor.shape for name, tensor in get_state_tensors(original).items()}
        return {name for name, tensor in tensors.items() if shapes.get(name) == tensor.shape}


def _build_network(settings: source.Json, labels: Sequence[str]) -> Any:
    library = source.import_transformers()
    retained_settings = {
        k: v for k, v in settings.items() if k not in ("label2id", "num_labels", "dtype")
    }
    config = library.AutoConfig.for_model(
        **retained_settings | {"id2label": dict(enumerate(labels))}
    )
    if type(config) not in library.MODEL_FOR_OBJECT_DETECTION_MAPPING:
        raise InputError(f"'{config.model_type}' is not one of transformers' object detectors")
    return library.AutoModelForObjectDetection.from_config(config, dtype=torch.float32)


def find_class_layers(net: nn.Module) -> dict[str, nn.Linear | nn.Embedding]:
    """Return the layers with a row per class. An extra row stands for no object, or for padding."""
    return {
        path: layer
        for path, layer in net.named_modules(remove_duplicate=False)
        if isinstance(layer, nn.Linear | nn.Embedding) and _CLASS_LAYER.search(path)
    }


def find_biases_without_prior(net: Any) -> dict[str, nn.Parameter]:
    """Return the biases of the sigmoid classifiers, unless the config sets their prior."""
    if getattr(net.config, "initializer_bias_prior_prob", None):
        return {}
    return {
        f"{path}.bias": layer.bias
        for path, layer in find_class_layers(net).items()
        if isinstance(layer, nn.Linear) and layer.out_features == net.config.num_labels
    }
