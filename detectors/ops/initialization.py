"""Building a module without random initialization, when all its weights are about to be loaded."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from detectors.base.seeding import seed_temporarily

# Tensor methods, and the functions of `nn.init` that a mode intercepts. The others call these.
_RANDOM_FILLS = ("uniform_", "normal_", "kaiming_uniform_")


class _ZeroFillMode(TorchFunctionMode):
    """Replace random parameter initialization with zeros.

    The module is run while it is built, and uninitialized memory could contain NaNs.
    """

    def __init__(self) -> None:
        super().__init__()
        # By storage address, to recognize their views. The reference keeps the address in use.
        self._parameters: dict[int, torch.Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", None) in _RANDOM_FILLS and kwargs.get("generator") is None:
            target = args[0] if args else kwargs["tensor"]
            address = target.untyped_storage().data_ptr()
            if isinstance(target, nn.Parameter):
                self._parameters[address] = target.detach()
            if address in self._parameters:
                target.detach().zero_()
                return target
        return func(*args, **kwargs)


def build_uninitialized[Module: nn.Module](build: Callable[[], Module], seed: int) -> Module:
    """Return `build()` under `seed`, with arbitrary parameters. The caller must load them all.

    `build` must derive no unsaved value from a parameter, so it must not run a plugin.
    """
    with seed_temporarily(seed):
        generator_state = torch.get_rng_state()
        with _ZeroFillMode():
            module = build()
        if torch.equal(generator_state, torch.get_rng_state()):
            return module
    # It drew other random values, which depend on the skipped draws and may not be saved.
    with seed_temporarily(seed):
        return build()
