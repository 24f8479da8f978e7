import pytest
import torch
from torchvision.models.detection.anchor_utils import DefaultBoxGenerator

from detectors.maps import Shape
from tests.detectors.model_helpers import load_model_config

GRIDS = {300: (38, 19, 10, 5, 3, 1), 512: (64, 32, 16, 8, 4, 2, 1)}


def build_anchor_boxes(recipe, size, grids):
    """Return the anchors of `recipe` for input `size` and the feature map sides `grids`."""
    shapes = {f"c{k}": Shape(1, side, side) for k, side in enumerate(grids)}
    return load_model_config(recipe).anchors.build("anchors", shapes=shapes, size=size).boxes


def test_ssd300_anchors_match_torchvision_default_boxes():
    generator = DefaultBoxGenerator(
        [[2], [2, 3], [2, 3], [2, 3], [2], [2]],
        scales=[0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05],
        steps=[8, 16, 32, 64, 100, 300],
        clip=False,
    )
    expected = generator._grid_default_boxes([(side, side) for side in GRIDS[300]], [300, 300])
    torch.testing.assert_close(build_anchor_boxes("ssd300-coco", 300, GRIDS[300]), expected)


@pytest.mark.parametrize(
    ("size", "centres", "widths"), [(300, 5906.40, 1405.40), (512, 16378.00, 2570.31)]
)
def test_lrf_clamped_anchor_sums_match_authors_release(size, centres, widths):
    sums = build_anchor_boxes(f"lrf{size}", size, GRIDS[size]).double().sum(0).tolist()
    assert sums == pytest.approx([centres, centres, widths, widths], abs=0.006)


def test_issd_second_square_anchor_is_sqrt2_larger_on_every_level():
    boxes = build_anchor_boxes("issd320", 320, (1, 1, 1, 1)).view(4, 6, 4)
    sides = torch.tensor([25, 50, 100, 200]) / 320
    torch.testing.assert_close(boxes[:, :2, 2], torch.stack([sides, sides * 2**0.5], dim=1))


def test_anchors_scale_with_input_size():
    boxes = build_anchor_boxes("ssd300", 64, (8, 4, 2, 1, 1, 1))
    assert boxes[0].tolist() == pytest.approx([1 / 16, 1 / 16, 0.1, 0.1])
    assert boxes[-4].tolist() == pytest.approx([0.5, 0.5, 0.88, 0.88])
