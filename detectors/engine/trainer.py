"""The trainer: optimisation steps, with state that can be checkpointed after any step."""

import time
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from detectors.base.seeding import derive_seed, seed_global_generators
from detectors.config.components import compute_plugin_digests, find_plugin_components, load_plugins
from detectors.config.model import get_height_and_width
from detectors.config.run import RunConfig
from detectors.data.split import Split
from detectors.engine import compilation, lsuv_init
from detectors.engine.batch_norm import SyncBatchNormMode
from detectors.engine.batches import TrainingBatches
from detectors.engine.best_checkpoint import BestCheckpointTracker
from detectors.engine.forward_pass import EagerPass, ForwardPass, wrap_in_ddp
from detectors.engine.freezing import freeze_and_group_parameters
from detectors.engine.loaders import prefetch_batches
from detectors.engine.optimizers import compute_lr_factors, split_parameter_groups
from detectors.engine.schedules import build_phases, get_learning_rate
from detectors.models.build import build_detector
from detectors.models.detector import Batch, Detector
from detectors.models.ssd.composed_loss import build_loss
from detectors.models.transfer import load_init_weights
from detectors.ops import distributed
from detectors.ops.devices import select_memory_format
from detectors.ops.initialization import build_uninitialized
from detectors.ops.tensors import (
    copy_module,
    copy_to_cpu,
    get_state_tensors,
    load_tensors,
    select_by_prefix,
)
from detectors.ops.torch_internals import BatchNorm, foreach_lerp, foreach_multiply
from detectors.plugins import PluginState

# Reading a loss synchronises with the device, so it is checked only every few steps.
LOSS_CHECK_INTERVAL = 5
# The loss is a sum, not a mean, so it is already scaled by its number of positives.
_INITIAL_LOSS_SCALE = 64.0


class DivergenceError(Exception):
    """The loss or the weights are no longer finite."""


class Trainer:
    """Holds a run's model, loss, optimizer and batches, and trains it step by step."""

    def __init__(
        self,
        config: RunConfig,
        split: Split,
        device: torch.device,
        best_tracker: BestCheckpointTracker | None = None,
        checkpoint: tuple[int, dict[str, Tensor]] | None = None,
    ) -> None:
        """`checkpoint` is the step and the result of `get_state` to resume from."""
        self.config, self.device = config, device
        self.phases = build_phases(config.train)
        self.step = 0
        self.steps_trained = 0  # excludes the steps restored from a checkpoint
        self.training_seconds = self.input_wait_seconds = 0.0
        self.first_step_seconds = (
            0.0  # part of the training time, with cuDNN search and compilation
        )
        self.losses: dict[str, Tensor] = {}  # term -> its value at every step

        seed_global_generators(config.seed)
        build = partial(build_detector, config.model, split.classes, pretrained=not config.init)
        # A plugin may derive unsaved values from the initial weights or from later random draws.
        needs_initialization = checkpoint is None or bool(find_plugin_components(config))
        self.model = build() if needs_initialization else build_uninitialized(build, config.seed)
        loaded_names: set[str] = set()
        if config.init:
            loaded_names = load_init_weights(self.model, config.model, split.classes, config.init)
        self.memory_format = select_memory_format(
            device, get_height_and_width(config.model.size), self.model
        )
        scaled_groups = freeze_and_group_parameters(self.model.train(), config)
        self.model.to(device, memory_format=self.memory_format)  # type: ignore[call-overload]
        self.loss = build_loss(config, self.model, len(split.classes)).to(device)
        self.batches = TrainingBatches(split, config, self.model)
        self.best_tracker = best_tracker
        if (
            needs_initialization
            and config.model.predictor_gain is None
            and (new_layers := lsuv_init.find_layers_to_initialize(self.model, loaded_names))
        ):
            lsuv_init.initialize_layers(
                self.model,
                new_layers,
                self.batches.load_first_images(lsuv_init.IMAGE_COUNT).to(device),
            )
        float_tensors = _get_float_tensors(self.model) if config.train.ema else {}
        self.ema_tensors = {name: tensor.clone() for name, tensor in float_tensors.items()}
        self.parameters = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = config.train.optimizer.build("optimizer", parameters=self.parameters)
        self.lr_factors = compute_lr_factors(self.optimizer)
        for groups in (self.model.parameter_groups(), scaled_groups):
            self.lr_factors = split_parameter_groups(self.optimizer, self.lr_factors, groups)
        self.scaler = torch.amp.GradScaler(
            device.type, _INITIAL_LOSS_SCALE, enabled=config.train.precision == "fp16"
        )
        plugin_optimizer = self.optimizer if config.train.optimizer.is_plugin else None
        modules = {"model": self.model, "loss": self.loss}
        self.plugin_state = PluginState(load_plugins(config).values(), modules, plugin_optimizer)
        self._sync_batch_norm = SyncBatchNormMode() if distributed.get_world_size() > 1 else None
        self._eager_pass = EagerPass(
            self.model, self.loss, config.train.precision, self._sync_batch_norm
        )
        self._forward_pass: ForwardPass = self._eager_pass
        self._ddp: DistributedDataParallel | None = None
        self.compile_status: str | None = (
            None  # setting it beforehand disables automatic compilation
        )
        self.compile_context: Callable[[], AbstractContextManager] = nullcontext
        if checkpoint:
            self.load_state(*checkpoint)

    @property
    def detector(self) -> Detector:
        """The detector to evaluate and save: with `train.ema`, a copy with the averaged weights."""
        if not self.ema_tensors:
            return self.model
        detector = copy_module(self.model)
        # Values without a finite average, such as a counter or a -inf mask, keep the model's.
        for tensor, average in self._pair_with_averages(detector):
            tensor.copy_(average.where(average.isfinite(), tensor))
        return detector

    def _pair_with_averages(self, model: Detector) -> list[tuple[Tensor, Tensor]]:
        pairs = (
            (tensor, self.ema_tensors.get(name))
            for name, tensor in _get_float_tensors(model).items()
        )
        return [
            (tensor, average)
            for tensor, average in pairs
            if average is not None and average.shape == tensor.shape
        ]

    def train_until(self, end_step: int) -> Generator[int, None, None]:
        """Train up to `end_step`, and yield the number of completed steps after each step."""
        start_time, has_plugins = time.perf_counter(), bool(compute_plugin_digests(self.config))
        steps = range(self.step, end_step)
        for micro_batches in prefetch_batches(
            self.batches, steps, self.device, has_plugins=has_plugins
        ):
            self.input_wait_seconds += time.perf_counter() - start_time
            if self.steps_trained:
                self._run_step(micro_batches, end_step)
            else:
                self._run_first_step(micro_batches, end_step, has_plugins)
                self.first_step_seconds = time.perf_counter() - start_time
            if self.best_tracker and self.step % self.config.train.keep_best == 0:
                self.best_tracker.update_best(self.detector, self.step, self.plugin_state)
            self.training_seconds += time.perf_counter() - start_time
            yield self.step
            start_time = time.perf_counter()

    def _run_step(self, micro_batches: list[Batch], end_step: int) -> None:
        self._update_weights(micro_batches)
        self.step += 1
        self.steps_trained += 1
        if self.step % LOSS_CHECK_INTERVAL == 0 or self.step == end_step:
            self._check_loss()

    def _run_first_step(self, micro_batches: list[Batch], end_step: int, has_plugins: bool) -> None:
        if distributed.get_world_size() > 1:
            self._set_up_ddp(micro_batches, has_plugins)
        if self.config.train.compile:
            with self.compile_context():
                self._forward_pass = compilation.compile_pass(self._eager_pass, self.config)
                self._run_step(micro_batches, end_step)
                self.compile_status = compilation.COMPILED
            return
        self._run_step(micro_batches, end_step)
        if self._should_try_compiling(end_step):
            # A probe has no collective operation, so one worker's failure cannot block the others.
            local_pass = replace(self._eager_pass, sync_batch_norm=None)
            probe = partial(self._probe_pass, micro_batches, None)
            with self.compile_context():
                selected_pass, self.compile_status = compilation.compile_and_verify(
                    local_pass, self.config, probe
                )
            self._forward_pass = self._eager_pass if selected_pass is local_pass else selected_pass

    def _set_up_ddp(self, micro_batches: list[Batch], has_plugins: bool) -> None:
        """Wrap the model in DDP, with `find_unused_parameters` only where it may be needed.

        A built-in model with fixed shapes uses the same parameters at every step, so one probe
        decides.
        """
        if self.model.has_fixed_shapes and not has_plugins:
            # DDP rebuilds its buckets after this pass. If that followed a real step, a resumed run
            # would differ from an uninterrupted one in the last bit.
            self._ddp = wrap_in_ddp(self.model, find_unused_parameters=False)
            if self._probe_pass(micro_batches, self._ddp, self._eager_pass).gradient_count == len(
                self.parameters
            ):
                return
        self._ddp = None  # removes its hooks from the parameters
        self._ddp = wrap_in_ddp(self.model, find_unused_parameters=True)

    def _should_try_compiling(self, end_step: int) -> bool:
        """Return whether all workers can compile automatically.

        Call it after the first step, which reveals stateful plugins. A probe would alter their
        state.
        """
        is_eligible = (
            self.config.train.compile is None
            and self.compile_status is None
            and compilation.should_compile(self.model, end_step - self.step + 1, self.device)
            and all(path.startswith("optimizer") for path in self.plugin_state.find_changes())
            # Synchronised batch norm communicates at every layer, which breaks the graph.
            and not (self._sync_batch_norm and self._sync_batch_norm.was_used)
        )
        return all(distributed.all_gather(is_eligible))

    def _probe_pass(
        self, micro_batches: list[Batch], ddp: DistributedDataParallel | None, forward: ForwardPass
    ) -> compilation.ProbeResult:
        """Run `forward` and its backward pass, then clear the gradients and restore the buffers."""
        saved_buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        try:
            _, sums = self._accumulate_gradients(micro_batches, ddp, forward)
            gradients = [p.grad for p in self.parameters if p.grad is not None]
            return compilation.ProbeResult(
                sums[:-1], nn.utils.get_total_norm(gradients), len(gradients)
            )
        finally:
            self.optimizer.zero_grad()
            for buffer, value in saved_buffers:
                buffer.copy_(value)

    def _accumulate_gradients(
        self, micro_batches: list[Batch], ddp: DistributedDataParallel | None, forward: ForwardPass
    ) -> tuple[list[str], Tensor]:
        """Return the result of `_backpropagate_batch`, summed over `micro_batches`."""
        # Reseeding means that dropout needs no saved generator state, and differs between ranks.
        seed_global_generators(derive_seed(self.config.seed, self.step, distributed.get_rank()))
        self.optimizer.zero_grad()
        results = []
        for batch in micro_batches:
            with ddp.no_sync() if ddp and batch is not micro_batches[-1] else nullcontext():
                results.append(
                    self._backpropagate_batch(batch, partial(ddp, forward) if ddp else forward)
                )
        return results[0][0], torch.stack([sums for _, sums in results]).sum(0)

    def _update_weights(self, micro_batches: list[Batch]) -> None:
        terms, sums = self._accumulate_gradients(micro_batches, self._ddp, self._forward_pass)
        totals = distributed.all_reduce_sum(sums)
        positive_count = totals[-1].clamp(min=1)

        # DDP averaged the ranks' gradients of summed losses. Rescale to the global batch's mean.
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        foreach_multiply(gradients, distributed.get_world_size() / positive_count)
        if self.config.train.clip_norm:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.parameters, self.config.train.clip_norm, foreach=True)
        learning_rate = get_learning_rate(self.phases, self.step)
        for group, factor in zip(self.optimizer.param_groups, self.lr_factors, strict=True):
            group["lr"] = learning_rate * factor
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self._update_ema()
        for term, value in zip(terms, totals[:-1] / positive_count, strict=True):
            self._get_loss_history(term)[self.step] = value

    def _backpropagate_batch(self, batch: Batch, forward: ForwardPass) -> tuple[list[str], Tensor]:
        """Return the term names, and a tensor of their sums followed by the positive count."""
        images, boxes, labels = (tensor.to(self.device, non_blocking=True) for tensor in batch)
        terms, positive_count = forward(
            Batch(images.contiguous(memory_format=self.memory_format), boxes, labels)
        )
        sums = torch.stack(list(terms.values()))
        self.scaler.scale(sums.sum()).backward()
        return list(terms), torch.cat([sums.detach(), positive_count.to(sums).view(1)])

    @torch.no_grad()
    def _update_ema(self) -> None:
        if self.config.train.ema is None:
            return
        # The decay is lower in early steps, so that the initial weights leave the average quickly.
        decay = min(self.config.train.ema, self.step / (self.step + 10))
        tensors, averages = zip(*self._pair_with_averages(self.model), strict=True)
        foreach_lerp(averages, tensors, 1 - decay)

    def _get_loss_history(self, term: str) -> Tensor:
        if term not in self.losses:
            self.losses[term] = torch.zeros(self.config.train.length, device=self.device)
        return self.losses[term]

    def _check_loss(self) -> None:
        start_step = max(0, self.step - LOSS_CHECK_INTERVAL)
        recent = torch.stack(
            [values[start_step : self.step] for values in self.losses.values()]
        ).sum(0)
        if not all(finite_flags := recent.isfinite().tolist()):
            raise DivergenceError(
                f"the loss is not finite at step {start_step + finite_flags.index(False) + 1}"
            )

    def is_finite(self) -> bool:
        """Return whether the trainable parameters, batch norm buffers and losses are finite.

        Other buffers, such as an attention mask, may legitimately be infinite.
        """
        norms = (m for m in self.model.modules() if isinstance(m, BatchNorm))
        tensors = [
            *self.parameters,
            *(b for m in norms for b in m.buffers()),
            *self.losses.values(),
        ]
        # A NaN propagates to the minimum and maximum, which are much faster than `isfinite`.
        non_empty = [values.detach() for values in tensors if values.numel()]
        extremes = [extreme for values in non_empty for extreme in (values.amin(), values.amax())]
        return bool(torch.stack([extreme.isfinite() for extreme in extremes]).all())

    def check_weights(self) -> None:
        """Raise DivergenceError unless `is_finite` returns True."""
        if not self.is_finite():
            self._check_loss()
            raise DivergenceError(f"the weights are not finite at step {self.step}")

    def get_state(self) -> dict[str, Tensor]:
        """Return a CPU copy of all state that later steps depend on, and of the loss history.

        With plugins, every rank must call this, since each has its own plugin state.
        """
        tensors = {f"model/{name}": value for name, value in get_state_tensors(self.model).items()}
        tensors |= {f"averaged/{name}": value for name, value in self.ema_tensors.items()}
        for index, parameter in enumerate(self.parameters):
            for name, value in self.optimizer.state.get(parameter, {}).items():
                if isinstance(value, Tensor):
                    tensors[f"optimizer/{index}/{name}"] = value
        scaler_state = self.scaler.state_dict().items()
        tensors |= {f"scaler/{name}": torch.tensor(value) for name, value in scaler_state}
        tensors |= {f"losses/{term}": values[: self.step] for term, values in self.losses.items()}
        if self.best_tracker:
            tensors |= {
                f"best/{name}": value for name, value in self.best_tracker.get_state().items()
            }
        if self.plugin_state.is_needed:
            for rank, dumped in enumerate(distributed.all_gather(self.plugin_state.dump())):
                tensors |= {f"parts/{rank}/{name}": value for name, value in dumped.items()}
        return {name: copy_to_cpu(value) for name, value in tensors.items()}

    def load_state(self, step: int, tensors: dict[str, Tensor]) -> None:
        """Restore `tensors`, the result of `get_state` at `step`."""
        self.step = step
        load_tensors(self.model, select_by_prefix("model/", tensors))
        for name, average in self.ema_tensors.items():
            average.copy_(tensors[f"averaged/{name}"])
        for key, value in select_by_prefix("optimizer/", tensors).items():
            index, name = key.split("/", 1)
            parameter = self.parameters[int(index)]
            # Fused optimizers iterate over raw memory, so state must have its parameter's strides.
            template = parameter if value.shape == parameter.shape else value
            empty = torch.empty_like(template, dtype=value.dtype, device=self.device)
            self.optimizer.state[parameter][name] = empty.copy_(value)
        self.scaler.load_state_dict(
            {k: v.item() for k, v in select_by_prefix("scaler/", tensors).items()}
        )
        for term, values in select_by_prefix("losses/", tensors).items():
            self._get_loss_history(term)[:step] = values
        if self.best_tracker:
            self.best_tracker.load_state(select_by_prefix("best/", tensors))
        rank_state = select_by_prefix(
            f"parts/{distributed.get_rank()}/", tensors
        ) or select_by_prefix("parts/0/", tensors)
        self.plugin_state.load(rank_state, self.device)


def _get_float_tensors(model: nn.Module) -> dict[str, Tensor]:
    return {
        name: tensor
        for name, tensor in get_state_tensors(model).items()
        if tensor.is_floating_point()
    }
