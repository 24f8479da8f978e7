"""Validation of `init`, `freeze`, and loss, augmentation, schedule and optimizer plugins."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from detectors.base.errors import InputError
from detectors.config.components import Component, annotate_component_errors, load_plugins
from detectors.config.model import LOSS_COMPONENT_KINDS, get_height_and_width
from detectors.config.run import RunConfig
from detectors.engine.batches import SeededAugmentation
from detectors.engine.freezing import freeze_and_group_parameters
from detectors.engine.schedules import build_phases, get_learning_rate
from detectors.models.build import build_detector
from detectors.models.ssd.loss_validation import validate_loss, validate_loss_component
from detectors.models.transfer import compute_init_digest, load_init_weights
from detectors.plugins import PluginState

_MAX_SCHEDULE_SAMPLES = 1000
_validated_setups: set[tuple] = set()


def validate_components(config: RunConfig, class_count: int) -> None:
    """Raise InputError for an invalid plugin, `init`, `train.freeze` or `train.lr_scale`.

    The lengths in `config` must be in steps. Built-in components are skipped.
    """
    validators: dict[str, tuple[Component | None, Callable[[RunConfig, int], None]]] = {
        "loss": (config.loss, validate_loss),
        **{
            f"model.{kind}": (getattr(config.model, kind), partial(validate_loss_component, kind))
            for kind in LOSS_COMPONENT_KINDS
        },
        "augment": (config.augment, _validate_augment),
        "mix": (config.mix, _validate_mix),
        "train.schedule": (config.train.schedule, _validate_schedule),
        "train.optimizer": (config.train.optimizer, _validate_optimizer),
    }
    for key, (component, validate) in validators.items():
        if component and component.is_plugin:
            with annotate_component_errors(key, component), torch.random.fork_rng(devices=[]):
                validate(config, class_count)
    train = config.train
    if config.init or train.freeze or train.lr_scale:
        freeze_settings = train.freeze, tuple(train.lr_scale), train.freeze_bn
        cache_key = (
            config.init and compute_init_digest(config.init),
            freeze_settings,
            config.model.model_dump_json(),
        )
        if cache_key not in _validated_setups:
            _validate_init_and_freeze(config, class_count)
            _validated_setups.add(cache_key)


def _validate_init_and_freeze(config: RunConfig, class_count: int) -> None:
    with torch.random.fork_rng(devices=[]):
        detector = build_detector(config.model, class_count, pretrained=False)
        if config.init:
            load_init_weights(
                detector, config.model, tuple(map(str, range(class_count))), config.init
            )
        freeze_and_group_parameters(detector, config)


def _validate_augment(config: RunConfig, class_count: int) -> None:
    augmentation = config.augment.build(
        "augment", size=config.model.size, mean_colour=(124, 116, 104)
    )
    _validate_on_samples(
        config.augment,
        augmentation,
        partial(_create_sample, class_count, (90, 120)),
        config,
        class_count,
    )


def _validate_mix(config: RunConfig, class_count: int) -> None:
    height, width = get_height_and_width(config.model.size)

    def create_augmented_sample(object_count: int = 2) -> tuple:
        image, boxes, labels = _create_sample(class_count, (height, width), object_count)
        return image, boxes / 120, labels

    assert config.mix
    augmentation = config.mix.build("mix", size=config.model.size)
    _validate_on_samples(
        config.mix,
        augmentation,
        lambda count: (create_augmented_sample(count), create_augmented_sample),
        config,
        class_count,
    )


def _create_sample(class_count: int, shape: tuple[int, int], object_count: int) -> tuple:
    image = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    boxes = np.array([[10, 20, 60, 70], [70, 30, 110, 80]], np.float32)
    return image, boxes[:object_count], np.array([0, class_count - 1])[:object_count]


def _validate_on_samples(
    component: Component,
    augmentation: Any,
    create_arguments: Callable[[int], tuple],
    config: RunConfig,
    class_count: int,
) -> None:
    """Check that `augmentation` returns valid samples, is deterministic and is stateless.

    `create_arguments(object_count)` returns all its arguments except the generator.
    """
    augment: Any = SeededAugmentation(augmentation)
    for seed, object_count in enumerate((2, 2, 2, 2, 0)):
        first, second = (
            augment(*create_arguments(object_count), np.random.default_rng(seed)) for _ in range(2)
        )
        _validate_sample(first, get_height_and_width(config.model.size), class_count)
        if not all(map(np.array_equal, first, second)):
            raise InputError(
                "should take all its randomness from `rng`, or runs are not reproducible"
            )
    # Each loader process has its own copy, so a checkpoint could not hold such state.
    holder = nn.Module()
    vars(holder)["augment"] = augmentation
    state = PluginState(load_plugins(component).values(), {"": holder})
    augment(*create_arguments(object_count), np.random.default_rng(seed))
    if changes := state.find_changes():
        name = next(iter(changes)).rpartition(".")[2]
        raise InputError(f"changes '{name}' at every call; it may depend only on its arguments")


def _validate_sample(sample: Any, input_shape: tuple[int, int], class_count: int) -> None:
    is_array_tuple = isinstance(sample, tuple) and all(
        isinstance(item, np.ndarray) for item in sample
    )
    if not is_array_tuple or len(sample) != 3:
        raise InputError("should return three arrays: the image, its boxes and their labels")
    image, boxes, labels = sample
    if image.dtype != np.uint8 or image.shape != (*input_shape, 3):
        expected = f"uint8 {(*input_shape, 3)}"
        raise InputError(f"the image should be {expected}, not {image.dtype} {image.shape}")
    if labels.ndim != 1 or boxes.shape != (len(labels), 4):
        actual = f"{boxes.shape} and {labels.shape}"
        raise InputError(f"boxes and labels should be (n, 4) and (n,), not {actual}")
    if not ((np.abs(boxes - 0.5) < 2).all() and (boxes[:, 2:] > boxes[:, :2]).all()):
        raise InputError("boxes should be x1, y1, x2, y2 as fractions of the image that it returns")
    if not np.isin(labels, range(class_count)).all():
        raise InputError(f"labels should lie in 0..{class_count - 1}")


def _validate_schedule(config: RunConfig, _class_count: int) -> None:
    phases, steps = build_phases(config.train), config.train.length
    for step in (*range(0, steps, math.ceil(steps / _MAX_SCHEDULE_SAMPLES)), steps - 1):
        learning_rate = get_learning_rate(phases, step)
        if not 0 <= learning_rate < math.inf:
            raise InputError(f"returns the learning rate {learning_rate} at step {step}")
        if get_learning_rate(phases, step) != learning_rate:
            raise InputError("should depend only on `step` and `steps`")


def _validate_optimizer(config: RunConfig, _class_count: int) -> None:
    parameters = [nn.Parameter(torch.ones(2, 2)), nn.Parameter(torch.ones(2))]
    optimizer = config.train.optimizer.build("optimizer", parameters=parameters)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"should be a torch optimizer, not a {type(optimizer).__name__}")
