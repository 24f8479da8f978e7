"""Backbone for any timm feature extractor. timm is slow to import, so it is imported lazily."""

import logging
from collections.abc import Iterator
from functools import cache
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from detectors.base.errors import InputError, format_suggestion
from detectors.config.model import Size, get_height_and_width
from detectors.maps import STEM, Maps
from detectors.models.weights import read_weights, validate_tensor_names

Stage = Literal["c2", "c3", "c4", "c5"]
_LAST_STAGE = 5

# timm warns about classifier tensors, which a feature extractor does not need.
# `_validate_state_dict` checks all other tensors.
logging.getLogger("timm.models._builder").setLevel(logging.ERROR)


class TimmFeatures(nn.Module):
    """Any timm model that outputs feature maps; c5 is its last stage, c4 the one before.

    Options:
    - `name`: the timm architecture. A tag, as in `resnet18.tv_in1k`, selects the input
      normalization.
    - `weights`: a Hugging Face repository, a local file, or null for random initialisation.
    - `levels`: the stages to output, ordered fine to coarse. Later layers are removed.
    - `output_stride`: the stride of the last stage. 16 dilates c5 instead of downsampling it.
    """

    def __init__(
        self,
        size: Size,
        pretrained: bool,
        *,
        name: str,
        weights: str | None = None,
        levels: Annotated[tuple[Stage, ...], Field(min_length=1)] = ("c3", "c4", "c5"),
        output_stride: Literal[8, 16, 32] = 32,
    ) -> None:
        import timm

        super().__init__()
        if list(levels) != sorted(set(levels)):
            raise InputError(
                f"should be ordered fine to coarse without duplicates, not {list(levels)}", "levels"
            )
        pretrained_config = _get_pretrained_config(name)
        if weights:
            _validate_weights_name(name, weights)
        options: dict[str, Any] = {}
        if output_stride != 32:
            options["output_stride"] = output_stride
        if pretrained_config.fixed_input_size:
            options["img_size"] = size
        if pretrained and weights:
            state_dict = _validate_state_dict(read_weights(weights), name)
            options["pretrained_cfg_overlay"] = {"state_dict": state_dict, "custom_load": False}
            options["pretrained"] = True
        stage_indices = (0, *(int(level[1:]) - _LAST_STAGE - 1 for level in levels))
        self.net = timm.create_model(name, features_only=True, out_indices=stage_indices, **options)
        self.levels = levels
        self.input_mean, self.input_std = pretrained_config.mean, pretrained_config.std
        self.is_output_nhwc = getattr(self.net, "output_fmt", None) == "NHWC"
        if not isinstance(self.net, timm.models.FeatureListNet):  # that class prunes itself
            self._prune_unused_layers(size)

    def forward(self, image: Tensor) -> Maps:
        """Return the stem and `levels` feature maps of the normalised `image` (B, 3, H, W)."""
        outputs = self.net(image)
        if self.is_output_nhwc:
            outputs = [features.permute(0, 3, 1, 2) for features in outputs]
        levels = zip(self.levels, outputs[-len(self.levels) :], strict=True)
        return {STEM: outputs[0], **dict(levels)}

    def _prune_unused_layers(self, size: Size) -> None:
        """Replace the layers that no level depends on with `nn.Identity`."""
        with torch.enable_grad():
            maps = self.eval()(torch.zeros(1, 3, *get_height_and_width(size)))
            torch.stack([maps[level].sum() for level in self.levels]).sum().backward()
        for parent, name in list(_find_unused_children(self.net)):
            parent.register_module(name, nn.Identity())
        self.train().zero_grad()


def has_batch_norm(name: str) -> bool:
    """Return whether timm's architecture `name` has any. False if timm has no such name."""
    import timm

    if ":" in name or not timm.is_model(name):
        return False
    return any(
        key.endswith("running_mean") for key in _list_tensor_names(name.partition(".")[0])[0]
    )


def _find_unused_children(parent: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Yield the parent and name of each outermost module whose parameters received no gradient."""
    for name, child in parent.named_children():
        is_unused = [p.requires_grad and p.grad is None for p in child.parameters()]
        if is_unused and all(is_unused):
            yield parent, name
        else:
            yield from _find_unused_children(child)


def _get_pretrained_config(name: str) -> Any:
    """Return timm's `PretrainedCfg` for `name`, an architecture with an optional tag."""
    import timm

    architecture, _, tag = name.partition(".")
    if ":" in name or not timm.is_model(architecture):
        valid_names = timm.list_models()
        raise InputError(
            f"timm has no model '{name}'; {format_suggestion(architecture, valid_names)}", "name"
        )
    pretrained_config = (
        timm.models.get_pretrained_cfg(name)
        if not tag
        else _get_tagged_configs(architecture).get(name)
    )
    if tag and pretrained_config is None:
        raise InputError(
            f"unknown tag; {format_suggestion(name, _get_tagged_configs(architecture))}", "name"
        )
    return pretrained_config or timm.models.PretrainedCfg()


@cache
def _get_tagged_configs(architecture: str) -> dict[str, Any]:
    """Return the pretrained configs that timm has for `architecture`, one per weights tag."""
    import timm

    return timm.models.get_arch_pretrained_cfgs(architecture)


def _validate_weights_name(name: str, weights: str) -> None:
    """Reject a timm hub name in `weights` that does not match `name`, without downloading it."""
    import timm

    owner, _, weights_name = weights.partition("/")
    architecture = weights_name.partition(".")[0]
    if owner != "timm" or not timm.is_model(architecture):
        return
    model_config, weights_config = (
        _get_pretrained_config(name),
        _get_tagged_configs(architecture).get(weights_name),
    )
    if architecture != name.partition(".")[0]:
        raise InputError(f"'{weights}' are not weights of {name}", "weights")
    if weights_config and (weights_config.mean, weights_config.std) != (
        model_config.mean,
        model_config.std,
    ):
        raise InputError(
            f"should be '{weights_name}': those weights use a different input normalization", "name"
        )


def _validate_state_dict(state_dict: dict[str, Tensor], name: str) -> dict[str, Tensor]:
    """Return `state_dict` if it is complete. timm ignores missing layers in a feature extractor."""
    expected_names, optional_names, classifier_prefixes = _list_tensor_names(name)
    actual_names = {
        key
        for key in state_dict
        if key not in optional_names and not key.startswith(classifier_prefixes)
    }
    validate_tensor_names(expected_names, actual_names, name)
    return state_dict


@cache
def _list_tensor_names(name: str) -> tuple[set[str], set[str], tuple[str, ...]]:
    """Return the required tensor names, the optional ones, and the classifier's name prefixes."""
    import timm

    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        model = timm.create_model(name)
    classifier_layers = _get_pretrained_config(name).classifier or ()
    classifier_prefixes = tuple(
        f"{layer}."
        for layer in (
            [classifier_layers] if isinstance(classifier_layers, str) else classifier_layers
        )
    )
    saved_names = {key for key in model.state_dict() if not key.endswith("num_batches_tracked")}
    optional_names = {key for key, _ in model.named_buffers()} - saved_names
    return (
        {key for key in saved_names if not key.startswith(classifier_prefixes)},
        optional_names,
        classifier_prefixes,
    )
