"""Classification losses with a sigmoid per class. Each returns its sum over the batch.

They take `logits` (B, N, classes), each anchor's `labels` (B, N) with -1 for the background, and
the `quality` (B, N) of its box, in [0, 1].
"""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

from detectors.config.evaluation import Fraction
from detectors.ops.boxes import EPSILON


class FocalLoss(nn.Module):
    """Focal loss: cross-entropy that down-weights easy examples (Lin et al., 2017).

    Options:
    - `alpha`: the weight of positives. Negatives have 1 - `alpha`.
    - `gamma`: the focusing exponent. 0 gives weighted cross-entropy.
    """

    def __init__(self, *, alpha: Fraction = 0.25, gamma: NonNegativeFloat = 2.0) -> None:
        super().__init__()
        self.alpha, self.gamma = alpha, gamma

    def forward(self, logits: Tensor, labels: Tensor, quality: Tensor) -> Tensor:
        """Return the loss summed over the batch. `quality` is ignored."""
        is_positive = _encode_one_hot(labels, logits)
        weights = torch.where(is_positive, self.alpha, 1 - self.alpha)
        return (weights * _compute_focal_terms(logits, is_positive.to(logits), self.gamma)).sum()


class QualityFocalLoss(nn.Module):
    """Quality focal loss: a score's target is the quality of its box (Li et al., 2020).

    Options:
    - `beta`: the focusing exponent. 0 gives binary cross-entropy on that target.
    """

    def __init__(self, *, beta: NonNegativeFloat = 2.0) -> None:
        super().__init__()
        self.beta = beta

    def forward(self, logits: Tensor, labels: Tensor, quality: Tensor) -> Tensor:
        """Return the loss summed over the batch."""
        return _compute_focal_terms(
            logits, _encode_one_hot(labels, logits) * quality[..., None], self.beta
        ).sum()


class VarifocalLoss(nn.Module):
    """Varifocal loss: box quality targets, with focusing on negatives (Zhang et al., 2021).

    A positive is weighted by its quality, and a negative by `alpha` * score ** `gamma`.

    Options:
    - `alpha`: the weight of negatives.
    - `gamma`: the focusing exponent of negatives.
    """

    def __init__(self, *, alpha: NonNegativeFloat = 0.75, gamma: NonNegativeFloat = 2.0) -> None:
        super().__init__()
        self.alpha, self.gamma = alpha, gamma

    def forward(self, logits: Tensor, labels: Tensor, quality: Tensor) -> Tensor:
        """Return the loss summed over the batch."""
        targets = _encode_one_hot(labels, logits) * quality[..., None]
        negative_weights = self.alpha * logits.sigmoid().clamp(min=EPSILON) ** self.gamma
        weights = targets.where(targets > 0, negative_weights)
        return (weights * cross_entropy(logits, targets, reduction="none")).sum()


def _encode_one_hot(labels: Tensor, logits: Tensor) -> Tensor:
    return labels[..., None] == torch.arange(logits.shape[-1], device=labels.device)


def _compute_focal_terms(logits: Tensor, targets: Tensor, exponent: float) -> Tensor:
    losses = cross_entropy(logits, targets, reduction="none")
    # An exponent below 1 has no finite gradient at 0, hence the clamp.
    return (
        losses * (targets - logits.sigmoid()).abs().clamp(min=EPSILON) ** exponent
        if exponent
        else losses
    )


PARTS = {"focal": FocalLoss, "quality_focal": QualityFocalLoss, "varifocal": VarifocalLoss}
