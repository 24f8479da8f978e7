import pytest
import torch

from detectors.engine.optimizers import compute_lr_factors


class CustomAdamW(torch.optim.AdamW):
    """An optimizer plugin whose signature has no `lr` parameter."""

    def __init__(self, groups, **options):
        super().__init__(groups, **options)


@pytest.mark.parametrize("optimizer_class", [torch.optim.AdamW, torch.optim.SGD, CustomAdamW])
@pytest.mark.parametrize(
    ("learning_rates", "options", "expected"),
    [
        ([1e-3, 1e-2], {}, [0.1, 1]),  # the first equals torch's default by chance
        ([2e-3, 1e-2], {}, [0.2, 1]),
        ([None, 1e-2], {}, [1, 10]),
        ([1e-4, None], {"lr": 1e-3}, [0.1, 1]),
        ([1e-3, 1e-2], {"lr": float("1e-3")}, [1, 10]),
        ([1e-3, 1e-2], {"lr": 0.5}, [0.1, 1]),
    ],
)
def test_learning_rate_factors_are_relative_to_base_group(
    optimizer_class, learning_rates, options, expected
):
    groups = [{"params": [torch.nn.Parameter(torch.ones(1))]} for _ in learning_rates]
    groups = [
        group | ({"lr": r} if r else {}) for group, r in zip(groups, learning_rates, strict=True)
    ]
    assert compute_lr_factors(optimizer_class(groups, **options)) == pytest.approx(expected)
