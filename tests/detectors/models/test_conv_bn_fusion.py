import pytest
import torch
from torch import nn

from detectors.models.conv_bn_fusion import fuse_batch_norm
from tests.detectors.model_helpers import (
    build_seeded_detector,
    make_random_images,
    randomize_batch_norms,
)

LRF_NECK_OVERRIDES = ("model.neck.fusion=fusion", "model.neck.pyramid=concat_top_down")


def count_batch_norms(network):
    """Return the number of batch norm layers in `network`."""
    return sum(isinstance(layer, nn.BatchNorm2d) for layer in network.modules())


@pytest.mark.parametrize(
    ("recipe", "overrides", "remaining_count"),
    [
        ("tiny", (*LRF_NECK_OVERRIDES, "model.neck.context=context", "model.head=multi_path"), 0),
        ("small", (), 0),
        ("small", ("model.backbone={type: timm, name: tf_mobilenetv3_small_075}",), 0),
        ("lrf300", (), 2),  # two convolutions feed both a batch norm and the next backbone layer
    ],
)
def test_inference_copy_fuses_batch_norms_and_keeps_outputs(recipe, overrides, remaining_count):
    detector = randomize_batch_norms(build_seeded_detector(recipe, "model.size=40", *overrides))
    initial_count = count_batch_norms(detector)
    with torch.inference_mode():
        inference_copy = detector.for_inference()
    assert (count_batch_norms(inference_copy), count_batch_norms(detector), detector.training) == (
        remaining_count,
        initial_count,
        True,
    )
    images = make_random_images(detector)
    with torch.no_grad():
        torch.testing.assert_close(
            inference_copy(images), detector.eval()(images), atol=1e-3, rtol=1e-3
        )


class UnfusableNetwork(nn.Module):
    """A network in which fusing any convolution with its batch norm would change the output."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(2, 2, 1) for _ in range(4))
        self.norms = nn.ModuleList(nn.BatchNorm2d(2) for _ in range(4))

    def forward(self, x):
        shared_conv = self.norms[0](self.convs[0](x)) + self.convs[0](-x)
        changed_in_place = self.norms[1](self.convs[1](x).relu_())
        returned, read_twice = self.convs[2](x), self.convs[3](x)
        joined = torch.cat([self.norms[3](read_twice), read_twice])
        return shared_conv, changed_in_place, returned, self.norms[2](returned), joined


def test_fusion_skips_pairs_that_would_change_outputs():
    network, x = randomize_batch_norms(UnfusableNetwork()).eval(), torch.randn(1, 2, 3, 3)
    expected = network(x)
    fuse_batch_norm(network, x)
    assert count_batch_norms(network) == 4
    torch.testing.assert_close(network(x), expected)
