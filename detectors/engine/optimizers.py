"""Optimizers. The engine sets their learning rate at every step."""

from inspect import signature
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat

from detectors.base.errors import InputError
from detectors.config.schema import Added

Decay = Annotated[float, Field(ge=0, lt=1)]


def build_sgd(
    parameters: list[torch.nn.Parameter],
    *,
    momentum: Decay = 0.9,
    weight_decay: NonNegativeFloat = 5e-4,
    nesterov: bool = False,
) -> torch.optim.Optimizer:
    """SGD with momentum, and weight decay on every parameter, as in ISSD and LRF.

    Options:
    - `momentum`: the momentum factor.
    - `weight_decay`: the L2 penalty.
    - `nesterov`: use Nesterov momentum.
    """
    optimizer = torch.optim.SGD(
        parameters, momentum=momentum, weight_decay=weight_decay, nesterov=nesterov, fused=True
    )
    if momentum:
        # Otherwise fused SGD leaves this buffer uninitialised if fp16 skips the first step.
        for parameter in parameters:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def build_adamw(
    parameters: list[torch.nn.Parameter],
    *,
    betas: tuple[Decay, Decay] = (0.9, 0.999),
    eps: PositiveFloat = 1e-8,
    weight_decay: NonNegativeFloat = 0.05,
    decay_all: Annotated[bool, Added(False)] = False,
) -> torch.optim.Optimizer:
    """AdamW, by default with no weight decay on biases and normalization gains.

    Options:
    - `betas`: the decay rates of the first and second moment estimates.
    - `eps`: the term added to the denominator for numerical stability.
    - `weight_decay`: the decoupled weight decay.
    - `decay_all`: apply `weight_decay` to biases and normalization gains too.
    """
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": weight_decay},
        {
            "params": [p for p in parameters if p.ndim <= 1],
            "weight_decay": weight_decay if decay_all else 0.0,
        },
    ]
    return torch.optim.AdamW(groups, betas=betas, eps=eps, fused=True)


def compute_lr_factors(optimizer: torch.optim.Optimizer) -> list[float]:
    """Return the factor on `train.lr` for each parameter group, from its initial learning rate.

    The optimizer's default rate corresponds to `train.lr`, or the highest rate if no group has it.
    """
    groups = optimizer.param_groups
    learning_rates = [float(group.get("lr") or 0) for group in groups]
    if (
        len(set(learning_rates)) == 1
    ):  # timm's layer decay sets `lr_scale` and leaves the rates equal
        return [float(group.get("lr_scale", 1)) for group in groups]
    default_lr = getattr(optimizer, "defaults", {}).get("lr")
    # A library default that no group inherited may equal a group's rate by coincidence.
    arguments = (
        signature(optimizer_class).parameters.get("lr")
        for optimizer_class in type(optimizer).__mro__
    )
    is_library_default = any(argument and argument.default is default_lr for argument in arguments)
    is_intended = not is_library_default or any(group.get("lr") is default_lr for group in groups)
    base_lr = (
        float(default_lr)
        if default_lr and is_intended and default_lr in learning_rates
        else max(learning_rates)
    )
    return [rate / base_lr for rate in learning_rates]


def split_parameter_groups(
    optimizer: torch.optim.Optimizer, factors: list[float], requested_groups: list[dict[str, Any]]
) -> list[float]:
    """Split the optimizer's groups by `requested_groups`, and return the new groups' factors.

    `factors` holds the learning rate factor of each existing group.
    """
    if not requested_groups:
        return factors
    for key in {key for overrides in requested_groups for key in overrides} - {"lr_scale"}:
        if key == "lr" or key not in optimizer.param_groups[0]:
            allowed = "`params`, `lr_scale` and the optimizer's options other than `lr`"
            raise InputError(f"a parameter group may have {allowed}, not `{key}`")
    group_indices = {
        parameter: index
        for index, overrides in enumerate(requested_groups)
        for parameter in overrides["params"]
    }
    groups, new_factors = [], []
    for group, factor in zip(optimizer.param_groups, factors, strict=True):
        for index in dict.fromkeys(map(group_indices.get, group["params"])):
            overrides = {} if index is None else dict(requested_groups[index])
            new_factors.append(factor * overrides.pop("lr_scale", 1))
            members = [p for p in group["params"] if group_indices.get(p) == index]
            groups.append(group | overrides | {"params": members})
    optimizer.param_groups[:] = groups
    return new_factors


PARTS = {"sgd": build_sgd, "adamw": build_adamw}
