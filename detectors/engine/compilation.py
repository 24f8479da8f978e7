"""Deciding whether to use `torch.compile` for training, and verifying the compiled pass."""

import gc
import logging
import os
import socket
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from detectors.base.files import get_cache_directory
from detectors.config.model import LOSS_COMPONENT_KINDS
from detectors.config.run import RunConfig
from detectors.engine.forward_pass import EagerPass, ForwardPass
from detectors.models.detector import Detector
from detectors.models.ssd.single_shot import SingleShotDetector
from detectors.ops import distributed
from detectors.ops.torch_internals import get_default_compile_cache_directory
from detectors.plugins import describe_error

COMPILED = "compiled"
# On an H200, compiling takes about a minute, and saves 7 to 30 ms a step at batch 32.
_MIN_STEPS_TO_COMPILE = 5000
_LOSS_TOLERANCE, _GRADIENT_TOLERANCE = 0.02, 0.2
_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
_log = logging.getLogger(__name__)


class ProbeResult(NamedTuple):
    """The result of a forward and backward pass that leaves the model unchanged."""

    losses: Tensor
    gradient_norm: Tensor
    gradient_count: int  # the number of parameters that received a gradient


def should_compile(model: Detector, steps: int, device: torch.device) -> bool:
    """Return whether compilation is expected to save time over `steps` training steps."""
    return device.type == "cuda" and model.has_fixed_shapes and steps >= _MIN_STEPS_TO_COMPILE


def compile_pass(eager_pass: EagerPass, config: RunConfig) -> ForwardPass:
    """Compile `eager_pass`. A loss plugin may use data-dependent shapes, so it stays eager."""
    _set_compile_cache_directory()
    # A reused worker's earlier networks would exhaust the recompilation limit, and hold memory.
    torch.compiler.reset()
    # CUDA graphs reuse their gradients' memory, so they cannot accumulate.
    use_cuda_graphs = eager_pass.model.device.type == "cuda" and config.train.accumulate == 1
    loss_components = (config.loss, *(getattr(config.model, kind) for kind in LOSS_COMPONENT_KINDS))
    has_loss_plugin = any(component and component.is_plugin for component in loss_components)
    return eager_pass.compile_graph(
        with_loss=isinstance(eager_pass.model, SingleShotDetector) and not has_loss_plugin,
        mode="reduce-overhead" if use_cuda_graphs and not eager_pass.sync_batch_norm else "default",
    )


def compile_and_verify(
    eager_pass: EagerPass, config: RunConfig, probe: Callable[[ForwardPass], ProbeResult]
) -> tuple[ForwardPass, str]:
    """Return the pass to train with, and the compile status to record.

    Fall back to `eager_pass` if, on any worker, compilation fails or `probe` gives a different
    result.
    """
    expected = probe(eager_pass)
    try:
        compiled_pass = compile_pass(eager_pass, config)
        probe(compiled_pass)  # a CUDA graph is recorded at the second call
        failure_reason = _describe_mismatch(probe(compiled_pass), expected)
    except Exception as error:
        failure_reason = describe_error(error)
    # All workers compile or none does, so that the recorded status applies to each.
    if not (failure_reason := next(filter(None, distributed.all_gather(failure_reason)), None)):
        return torch.compiler.set_stance("eager_on_recompile")(compiled_pass), COMPILED
    if distributed.get_rank() == 0:
        _log.warning(f"compiling failed, so the run continues in eager mode: {failure_reason}")
    release_gpu_memory()
    return eager_pass, f"failed: {failure_reason}"


def _describe_mismatch(actual: ProbeResult, expected: ProbeResult) -> str | None:
    for name, actual_value, expected_value, tolerance in (
        ("losses", actual.losses, expected.losses, _LOSS_TOLERANCE),
        ("gradient norm", actual.gradient_norm, expected.gradient_norm, _GRADIENT_TOLERANCE),
    ):
        if not torch.allclose(actual_value, expected_value, tolerance, equal_nan=True):
            return (
                f"it gives the {name} {actual_value.tolist()}, expected {expected_value.tolist()}"
            )
    return None


def release_gpu_memory() -> None:
    """Free GPU memory after a run, including that of torch's compiled code and CUDA graphs."""
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def _set_compile_cache_directory() -> None:
    """Use a persistent cache directory, unless the user has set one. torch's is temporary."""
    if os.environ.get(_CACHE_VARIABLE) in (None, get_default_compile_cache_directory()):
        # Triton crashes when several hosts compile into one network directory concurrently.
        os.environ[_CACHE_VARIABLE] = str(get_cache_directory() / "compiled" / socket.gethostname())
