"""The predictor: the output layer of every detector of the SSD family."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detectors.maps import Maps, Shapes, list_levels
from detectors.ops.boxes import convert_distances_to_offsets

_TENSOR_CORE_CHANNEL_MULTIPLE = 8
_INITIAL_SIGMOID_SCORE = 0.01  # low, so that the background does not dominate the initial loss


class Grid(NamedTuple):
    """The anchor layout of one level: its cell rows and columns, and the anchors per cell."""

    rows: int
    columns: int
    per_cell: int


class Predictor(nn.Module):
    """One 3×3 convolution per level, whose channels are the anchors' offsets, then their logits.

    The background's logit comes first; with `uses_sigmoid` there is none. `other_class_count`
    additional classes follow the dataset's, and count as background. For `predicts_distances`, see
    `AnchorFree`.
    """

    def __init__(
        self,
        shapes: Shapes,
        per_cell: Sequence[int],
        class_count: int,
        gain: float,
        other_class_count: int = 0,
        *,
        uses_sigmoid: bool = False,
        predicts_distances: bool = False,
    ) -> None:
        super().__init__()
        self.levels, self.uses_sigmoid, self.predicts_distances = (
            list_levels(shapes),
            uses_sigmoid,
            predicts_distances,
        )
        background_count = 0 if uses_sigmoid else 1
        self.logit_count, self.other_class_count = (
            background_count + class_count + other_class_count,
            other_class_count,
        )
        level_counts = zip(self.levels, per_cell, strict=True)
        self.grids = tuple(
            Grid(*shapes[name].grid, anchor_count) for name, anchor_count in level_counts
        )
        self.widths = [
            [4 * anchor_count, self.logit_count * anchor_count] for anchor_count in per_cell
        ]
        self.convs = nn.ModuleList()
        for name, widths in zip(self.levels, self.widths, strict=True):
            conv = nn.Conv2d(shapes[name].channels, sum(widths), 3, padding=1)
            for weight in conv.weight.detach().split(widths):  # initialised as two separate layers
                nn.init.xavier_uniform_(weight, gain)
            bias = nn.init.zeros_(conv.get_parameter("bias"))
            if uses_sigmoid:
                bias.detach()[widths[0] :] = math.log(
                    _INITIAL_SIGMOID_SCORE / (1 - _INITIAL_SIGMOID_SCORE)
                )
            self.convs.append(conv)

    def forward(self, maps: Maps) -> tuple[Tensor, Tensor]:
        """Return offsets (B, N, 4) and logits (B, N, C), in anchor order.

        C is the number of classes, plus 1 for the background unless `uses_sigmoid`.
        """
        offsets, logits = [], []
        for name, conv, widths in zip(self.levels, self.convs, self.widths, strict=True):
            cells = _apply_aligned_conv(conv, maps[name]).permute(0, 2, 3, 1).flatten(1, 2)
            level_offsets, level_logits = cells.split(widths, dim=2)
            offsets.append(level_offsets.unflatten(2, (-1, 4)).flatten(1, 2))
            logits.append(level_logits.unflatten(2, (-1, self.logit_count)).flatten(1, 2))
        all_offsets = torch.cat(offsets, dim=1)
        all_offsets = (
            convert_distances_to_offsets(all_offsets.float())
            if self.predicts_distances
            else all_offsets
        )
        return all_offsets, self._merge_other_classes(torch.cat(logits, dim=1))

    def _merge_other_classes(self, logits: Tensor) -> Tensor:
        """Merge the other classes' logits into the background's, or drop them with sigmoids."""
        if not self.other_class_count:
            return logits
        if self.uses_sigmoid:
            return logits[..., : -self.other_class_count]
        background, class_logits, other_logits = logits.split(
            [1, self.logit_count - 1 - self.other_class_count, self.other_class_count], 2
        )
        return torch.cat(
            [torch.cat([background, other_logits], 2).logsumexp(2, keepdim=True), class_logits], 2
        )


def _apply_aligned_conv(conv: Any, features: Tensor) -> Tensor:
    """Apply `conv`, with its output channels padded to a multiple of 8 in compiled training.

    cuDNN would otherwise copy the feature maps to pad them itself. An eager step is limited by
    Python overhead, so it skips the additional operations.
    """
    padding_count = -conv.out_channels % _TENSOR_CORE_CHANNEL_MULTIPLE
    if not (padding_count and conv.training and torch.compiler.is_compiling()):
        return conv(features)
    weight, bias = (
        F.pad(conv.weight, (0,) * 7 + (padding_count,)),
        F.pad(conv.bias, (0, padding_count)),
    )
    return F.conv2d(features, weight, bias, padding=conv.padding)[:, :-padding_count]


def compute_class_scores(logits: Tensor, uses_sigmoid: bool) -> Tensor:
    """Return float32 scores (..., classes) for `logits`, without the background."""
    return (
        logits.float().sigmoid()
        if uses_sigmoid
        else logits.softmax(-1, dtype=torch.float32)[..., 1:]
    )
