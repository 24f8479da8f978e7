"""Freezing modules and scaling their learning rates: `train.freeze`, `freeze_bn`, `lr_scale`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from detectors.base.errors import InputError, format_suggestion
from detectors.config.run import RunConfig
from detectors.maps import IMAGE, Maps
from detectors.models.backbones.timm_features import has_batch_norm
from detectors.models.detector import Detector
from detectors.ops.torch_internals import BatchNorm


def list_frozen_paths(config: RunConfig) -> list[str]:
    """Return the sorted module paths that `train.freeze` names."""
    return sorted(
        {path for name in config.train.freeze if (path := config.model.resolve_module_path(name))}
    )


def get_lr_scales(config: RunConfig) -> dict[str, float]:
    """Return the nonzero factors of `train.lr_scale`, keyed and sorted by module path."""
    scales = (
        (config.model.resolve_module_path(name), scale)
        for name, scale in config.train.lr_scale.items()
    )
    return dict(sorted((path, scale) for path, scale in scales if path and scale))


def should_exempt_backbone_norms(config: RunConfig) -> bool:
    """Return whether `train.freeze_bn` skips the backbone, as a randomly initialised timm network.

    It has no statistics to preserve, and timm initialises the last gain of a residual block to 0:
    if that gain were frozen, the block would never train. torchvision's detectors make the same
    exception.
    """
    backbone = config.model.backbone
    if config.train.freeze_bn == "none" or config.init or not backbone or backbone.type != "timm":
        return False
    return not backbone.options["weights"] and has_batch_norm(backbone.options["name"])


def freeze_and_group_parameters(model: Detector, config: RunConfig) -> list[dict[str, Any]]:
    """Freeze the configured modules, and return a parameter group per `train.lr_scale` entry.

    Autograd records nothing before the first trainable layer, so the backward pass stops there.
    """
    frozen_by_path = _resolve_parameters(model, list_frozen_paths(config), config, "train.freeze")
    scales = get_lr_scales(config)
    scaled_by_path = _resolve_parameters(model, scales, config, "train.lr_scale")
    frozen = set().union(*frozen_by_path.values())
    if frozen:
        for module in model.modules():
            if (module_parameters := set(module.parameters())) and module_parameters <= frozen:
                module.eval()  # freezes its running statistics too
    for parameter in frozen:
        parameter.requires_grad_(False)
    _freeze_batch_norm(model, config)
    if frozen and not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("leaves nothing to train", "train.freeze")
    # A later group takes precedence, so a nested module keeps its own factor.
    largest_first = sorted(scaled_by_path, key=lambda path: -len(scaled_by_path[path]))
    return [{"params": scaled_by_path[path], "lr_scale": scales[path]} for path in largest_first]


def _resolve_parameters(
    model: Detector, paths: Iterable[str], config: RunConfig, key: str
) -> dict[str, list[nn.Parameter]]:
    """Return the parameters for each of `paths`. `key` is the config key for errors.

    A path names a module, or a backbone feature map and thus every parameter that it depends on.
    """
    parameters_by_path, maps = {}, None
    for path in paths:
        try:
            parameters_by_path[path] = list(model.get_submodule(path).parameters())
        except AttributeError:
            maps = maps or ({} if config.model.detector else _compute_backbone_maps(model))
            if path not in maps:
                valid_paths = [*maps, *(f"neck.{slot}" for slot in config.model.neck)]
                valid_paths += [name for name, _ in model.named_children()]
                message = (
                    f"the model has no component '{path}'; {format_suggestion(path, valid_paths)}"
                )
                raise InputError(message, key) from None
            trainable = [p for p in model.parameters() if p.requires_grad]
            gradients = torch.autograd.grad(
                maps[path].sum(), trainable, allow_unused=True, retain_graph=True
            )
            parameters_by_path[path] = [
                p for p, gradient in zip(trainable, gradients, strict=True) if gradient is not None
            ]
    return parameters_by_path


def _compute_backbone_maps(model: Detector) -> Maps:
    backbone = model.get_submodule("backbone")
    with torch.enable_grad():
        # The input needs a gradient too, in case a map has no parameter that does.
        maps = backbone.eval()(model.normalised(model.create_blank_images()).requires_grad_())
    backbone.train()
    return {f"backbone.{name}": features for name, features in maps.items() if name != IMAGE}


def _freeze_batch_norm(model: Detector, config: RunConfig) -> None:
    if (scope := config.train.freeze_bn) != "none":
        root = model if scope == "all" else getattr(model, "backbone", None)
        if root is None:
            raise InputError("needs a detector with a module called `backbone`", "train.freeze_bn")
        is_exempt = should_exempt_backbone_norms(config)
        exempt_modules = set(model.get_submodule("backbone").modules()) if is_exempt else set()
        for module in root.modules():
            if isinstance(module, BatchNorm) and module not in exempt_modules:
                module.eval().requires_grad_(False)
