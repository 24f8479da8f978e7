"""Helpers for the tests of detectors and their components."""

import torch
import torch.nn.functional as F
from torch import nn

from detectors.maps import Shape, list_levels
from detectors.models.build import build_detector
from orchestrator.study.recipes import load_config


def load_model_config(recipe, *overrides):
    """Return the model config of `recipe` with `overrides` applied."""
    return load_config(recipe, overrides).model


def build_seeded_detector(recipe, *overrides, class_count=3, pretrained=False, seed=0):
    """Seed torch and build the detector of `recipe`."""
    torch.manual_seed(seed)
    return build_detector(load_model_config(recipe, *overrides), class_count, pretrained=pretrained)


def make_random_images(detector, count=2):
    """Return `count` seeded random images of the input size of `detector`."""
    return detector.create_blank_images(count).random_(
        256, generator=torch.Generator().manual_seed(1)
    )


def make_random_feature_maps(**sizes):
    """Return shapes and float64 feature maps for the keywords name=(channels, side)."""
    torch.manual_seed(0)
    shapes = {name: Shape(channels, side, side) for name, (channels, side) in sizes.items()}
    feature_maps = {
        name: torch.randn(3, *shape).double().requires_grad_() for name, shape in shapes.items()
    }
    return shapes, feature_maps


def randomize_batch_norms(network):
    """Randomize each batch norm, since a new one is nearly the identity and would hide errors."""
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.uniform_(layer.weight, 0.5, 1)
            nn.init.normal_(layer.bias, std=0.2)
            layer.running_mean.normal_(std=0.2)
            layer.running_var.uniform_(1, 2)
    return network


def apply_conv_bn(block, features, output_channels=slice(None), **conv_options):
    """Apply `output_channels` of the convolution and batch norm of `block` in training mode."""
    conv, norm = block[:2]
    features = F.conv2d(
        features, conv.weight[output_channels], padding=conv.kernel_size[0] // 2, **conv_options
    )
    return F.batch_norm(
        features,
        None,
        None,
        norm.weight[output_channels],
        norm.bias[output_channels],
        training=True,
    )


def apply_conv_bn_relu(block, features, output_channels=slice(None), **conv_options):
    """Return `apply_conv_bn` followed by ReLU."""
    return apply_conv_bn(block, features, output_channels, **conv_options).relu()


def assert_same_outputs_and_gradients(component, feature_maps, expected):
    """Assert that `component` gives the `expected` maps, and equal weight and input gradients."""
    actual = component(feature_maps)
    actual = {name: actual[name] for name in expected}
    torch.testing.assert_close(actual, expected)
    leaves = [*component.parameters(), *(feature_maps[name] for name in list_levels(feature_maps))]
    gradients = [
        torch.autograd.grad(sum(features.sin().sum() for features in outputs.values()), leaves)
        for outputs in (actual, expected)
    ]
    torch.testing.assert_close(*gradients)


def assert_uses_every_parameter(detector):
    """Assert that a backward pass gives each parameter of `detector` a gradient."""
    offsets, logits = detector(make_random_images(detector))
    assert offsets.shape == (2, len(detector.anchors), 4)
    (offsets.sum() + logits.sum()).backward()
    assert [name for name, weight in detector.named_parameters() if weight.grad is None] == []
