import torch
import torch.nn.functional as F

from detectors.models.necks.context import Context
from tests.detectors.model_helpers import make_random_feature_maps


def test_context_neck_replaces_level_with_four_dilated_branches():
    shapes, feature_maps = make_random_feature_maps(c3=(4, 9), c5=(6, 9), c6=(4, 3))
    component = Context(shapes, width=2).double()
    branches = [
        F.conv2d(feature_maps["c5"], branch[0].weight, padding=dilation, dilation=dilation)
        for branch, dilation in zip(component.branches, (2, 4, 6, 8), strict=True)
    ]
    context = F.batch_norm(torch.cat(branches, dim=1), None, None, training=True).relu()
    assert list(component(feature_maps)) == ["c3", "c5", "c6"]
    torch.testing.assert_close(component(feature_maps), {**feature_maps, "c5": context})
