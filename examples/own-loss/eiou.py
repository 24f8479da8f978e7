"""A box loss of your own: EIoU (Zhang et al., 2022)."""

from torch import Tensor, nn


class Eiou(nn.Module):
    def __init__(self, *, weight: float = 2.0) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, predicted: Tensor, true: Tensor) -> Tensor:
        """Both are (K, 4): x1, y1, x2, y2 in the input's pixels. The result is (K,)."""
        starts, ends = predicted[:, :2], predicted[:, 2:]
        true_starts, true_ends = true[:, :2], true[:, 2:]
        sides, true_sides = ends - starts, true_ends - true_starts
        shared = (ends.minimum(true_ends) - starts.maximum(true_starts)).clamp(min=0).prod(1)
        iou = shared / (sides.prod(1) + true_sides.prod(1) - shared)
        around = (ends.maximum(true_ends) - starts.minimum(true_starts)).square()
        apart = ((starts + ends - true_starts - true_ends) / 2).square().sum(1) / around.sum(1)
        unlike = ((sides - true_sides).square() / around).sum(1)
        return self.weight * (1 - iou + apart + unlike)
