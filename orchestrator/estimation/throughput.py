"""The device time of a step and the disk space of a run. All times come from measurements."""

import statistics
import time
import timeit
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

import torch

from detectors.config.components import activate_config_plugins
from detectors.config.run import RunConfig
from detectors.data.dataset import open_dataset
from detectors.engine.loaders import count_warmup_steps
from detectors.engine.trainer import DivergenceError, Trainer
from detectors.models.build import ModelStats
from detectors.ops.devices import autocast, get_device_name
from orchestrator.planning.plan import Plan
from orchestrator.planning.preflight import get_step_load
from orchestrator.planning.training_spec import TrainingSpec
from orchestrator.store import Store
from orchestrator.store.records import Attempt
from orchestrator.study.resources import Hardware, ResourceRequest, Resources

_MAX_RUNS_READ = 200
_MIN_TIMED_STEPS = 5  # start-up dominates the time of a shorter attempt
_MEASUREMENT_SECONDS = 2.0
_STEP_TO_FORWARD_RATIO = 3  # the backward pass is twice the forward pass's arithmetic


def estimate_disk_bytes(run: TrainingSpec, model_stats: ModelStats) -> tuple[int, int]:
    """Return the bytes of the final weights, and of one checkpoint with its optimizer state."""
    train = run.config.train
    copies = 2 + (train.optimizer.type != "sgd") + bool(train.ema)
    return 4 * model_stats.parameters, 4 * model_stats.parameters * copies


class ThroughputEstimator:
    """Estimates step times from stored runs, or with `measure` from local training steps."""

    def __init__(self, store: Store, plan: Plan, *, measure: bool) -> None:
        self._store, self._plan = store, plan
        self._measure = measure and not plan.lacks_data

    def estimate_device_hours(
        self, work: Iterable[tuple[TrainingSpec, ModelStats, float]]
    ) -> tuple[float, str]:
        """Return the device hours of the (run, model stats, steps) in `work`, and their basis."""
        steps: dict[tuple[int, int], float] = defaultdict(float)
        samples = {}
        for run, model_stats, count in work:
            if count:
                load = get_step_load(run, model_stats)
                steps[load] += count
                samples[load] = run
        if not steps:
            return 0.0, "nothing to train"
        step_seconds, devices = self._stored_step_seconds
        basis = f"from runs in this store on {', '.join(sorted(devices))}"
        if self._measure and steps.keys() - step_seconds.keys():
            device, threads = select_local_device(
                Hardware.detect_local(), self._plan.study.resources
            )
            for load in steps.keys() - step_seconds.keys():
                with activate_config_plugins(samples[load].config):
                    step_seconds[load] = measure_step_seconds(samples[load].config, device, threads)
            local_basis = f"from a few steps here on {get_device_name(device)}"
            basis = f"{basis}, and {local_basis}" if devices else local_basis
        if not step_seconds:
            device, threads = select_local_device(
                Hardware.detect_local(), self._plan.study.resources
            )
            seconds = _measure_seconds_per_mac(device, threads, next(iter(samples.values())))
            step_seconds = {
                load: _STEP_TO_FORWARD_RATIO * load[0] * load[1] * seconds for load in steps
            }
            basis = (
                f"a lower bound, from the throughput of one convolution on "
                f"{get_device_name(device)}; --measure times real steps"
            )
        if steps.keys() - step_seconds.keys():
            basis = f"roughly: scaled by multiply-adds {basis}"

        def estimate_step_seconds(load: tuple[int, int]) -> float:
            size = load[0] * load[1]
            nearest_load = min(
                step_seconds,
                key=lambda timed_load: (
                    timed_load != load,
                    abs(timed_load[0] * timed_load[1] - size),
                ),
            )
            return step_seconds[nearest_load] * size / (nearest_load[0] * nearest_load[1])

        devices_per_worker = self._plan.study.resources.devices_per_worker
        return sum(
            count * estimate_step_seconds(load) for load, count in steps.items()
        ) * devices_per_worker / 3600, basis

    @cached_property
    def _stored_step_seconds(self) -> tuple[dict[tuple[int, int], float], set[str]]:
        """Worker-seconds per step by (multiply-adds, batch), on the most recently used device."""
        run_directories = map(
            self._store.get_run_directory, self._store.runs.list_names()[:_MAX_RUNS_READ]
        )
        timings = [
            (a.started, a.device, provenance.load, _compute_worker_seconds_per_step(a))
            for provenance in filter(
                None, (run_directory.provenance.read() for run_directory in run_directories)
            )
            for a in provenance.attempts
            if a.steps_trained >= _MIN_TIMED_STEPS
        ]
        devices = {max(timings)[1]} if timings else set()
        step_seconds = defaultdict(list)
        for _, device, load, seconds in timings:
            if device in devices:
                step_seconds[load].append(seconds)
        return {load: statistics.median(values) for load, values in step_seconds.items()}, devices


def select_local_device(hardware: Hardware, resources: Resources) -> tuple[torch.device, int]:
    """Return the device and the thread count that one worker would use on this machine."""
    on_gpu = bool(hardware.resolve_gpus_per_worker(resources)) and torch.cuda.is_available()
    default_threads = ResourceRequest.from_resources(
        Resources(gpus_per_worker=float(on_gpu)), hardware
    ).threads
    threads = max(1, int(min(resources.cpus_per_worker or default_threads, hardware.nodes[0].cpus)))
    return torch.device("cuda" if on_gpu else "cpu"), threads


def _compute_worker_seconds_per_step(attempt: Attempt) -> float:
    """Return the mean worker-seconds of a training step.

    Omit the first step, since cuDNN's algorithm search and compilation occur only once.
    """
    first_step_seconds = attempt.seconds_starting
    return (
        (attempt.seconds - first_step_seconds)
        * attempt.workers
        / (attempt.steps_trained - bool(first_step_seconds))
    )


def _measure_seconds_per_mac(device: torch.device, threads: int, run: TrainingSpec) -> float:
    torch.set_num_threads(threads)
    side = 512 if device.type == "cuda" else 32
    kernel = torch.ones(128, 128, 3, 3, device=device)
    feature_maps = torch.ones(1, 128, side, side, device=device).to(
        memory_format=torch.channels_last
    )

    def convolve() -> None:
        torch.conv2d(feature_maps, kernel, padding=1)[
            0, 0, 0, 0
        ].item()  # which waits for the device

    with autocast(device, run.config.train.precision):
        return min(timeit.repeat(convolve, number=1, repeat=6)) / (kernel.numel() * side**2)


def measure_step_seconds(config: RunConfig, device: torch.device, threads: int) -> float:
    """Return the mean time of a training step. Warm-up steps count only if there are no others."""
    torch.set_num_threads(threads)
    torch.backends.cudnn.benchmark = True  # as in a worker
    warmup_steps = count_warmup_steps(device)
    trainer = Trainer(config, open_dataset(config.data).train, device)
    times = [time.monotonic()]
    try:
        for _ in trainer.train_until(config.train.length):
            if device.type == "cuda":
                torch.cuda.synchronize()
            times.append(time.monotonic())
            if len(times) > warmup_steps and times[-1] - times[warmup_steps] > _MEASUREMENT_SECONDS:
                break
    except DivergenceError:
        times.append(time.monotonic())
    times = times[warmup_steps:] if len(times) > warmup_steps + 1 else times
    return (times[-1] - times[0]) / (len(times) - 1)
