"""Fusion of batch norm into the preceding convolution, where the result is equivalent."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode

from detectors.ops.torch_internals import tree_leaves

# Matched by name, since timm is not imported here. Other subclasses may transform their weights.
_CONV_CLASS_NAMES = ("Conv2d", "Conv2dSame", "ResizingConv")
_NORM_CLASS_NAMES = ("BatchNorm2d", "BatchNormAct2d")


class _ReadCounter(TorchFunctionMode):
    """Counts the operations that read each tensor's values."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[Tensor] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, int | torch.Size | torch.dtype | torch.device):
            self.counts.update(x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor))
        return result


@torch.no_grad()
def fuse_batch_norm(network: nn.Module, example_input: Tensor) -> None:
    """Fuse conv and batch norm pairs in `network`, in place. It must be in eval mode.

    `example_input` is used to trace the data flow.
    """
    names = {layer: name for name, layer in network.named_modules()}
    for conv, norm in _find_fusable_pairs(network, example_input):
        statistics = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
        conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
        # timm's norm layers hold their activation as a child.
        network.set_submodule(names[norm], nn.Sequential(*norm.children()).eval())


def _find_fusable_pairs(network: nn.Module, example_input: Tensor) -> list[tuple[Any, Any]]:
    """Return each convolution whose output is read only by one batch norm, with that batch norm."""
    calls: list[tuple[nn.Module, Any, Tensor]] = []
    hooks = [
        layer.register_forward_hook(
            lambda layer, inputs, output: calls.append((layer, inputs[0], output))
        )
        for layer in network.modules()
        if type(layer).__name__ in _CONV_CLASS_NAMES + _NORM_CLASS_NAMES
    ]
    with _ReadCounter() as read_counter:
        outputs = network(example_input)
    for hook in hooks:
        hook.remove()
    read_counter.counts.update(tree_leaves(outputs))

    # A layer that runs twice, or has two names, is shared; folding would change its other use.
    use_counts = Counter(layer for layer, _, _ in calls)
    use_counts.update(layer for _, layer in network.named_modules(remove_duplicate=False))
    calls = [call for call in calls if use_counts[call[0]] == 2]
    producers = {output: layer for layer, _, output in calls if isinstance(layer, nn.Conv2d)}
    return [
        (producers[norm_input], layer)
        for layer, norm_input, _ in calls
        if isinstance(layer, nn.BatchNorm2d)
        and layer.running_mean is not None
        and norm_input in producers
        and read_counter.counts[norm_input] == 1
    ]
