"""Plugins that keep state in different ways. Tests copy this module next to a study."""

import collections
import itertools
import random
import sys

import numpy as np
import torch
from torch import nn

from detectors.models.ssd.loss import MultiboxLoss

CALLS = 0
LAYERS = {}
IMPORT_TIME_RANDOM = np.random.rand()


class Meter:
    """A plain object with mutable state."""

    def __init__(self):
        self.values = collections.deque(maxlen=3)


class Neck(nn.Module):
    """A neck whose output depends on each kind of state in `state` and on the RNG `noise`."""

    instances_called = 0

    def __init__(self, shapes, *, state: tuple[str, ...] = (), noise: str = "none"):
        super().__init__()
        self.state, self.noise = state, noise
        self.conv = nn.Conv2d(shapes["c3"].channels, shapes["c3"].channels, 1)
        self.calls, self.meter, self.last = 0, None, None
        self.history, self.array = collections.defaultdict(list), np.zeros(2)
        self.fixed = torch.rand(1) + random.random()
        self.generators = (
            np.random.default_rng(5),
            torch.Generator().manual_seed(5),
            random.Random(5),
        )
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("queue", torch.zeros(0))
        self.register_buffer("hidden", torch.tensor(0.0), persistent=False)
        self.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
        total = 0

        def add_to_total(increment):
            nonlocal total
            total += increment
            return total

        self.closure = add_to_total

    def forward(self, maps):
        features = self.conv(maps["c3"]) * self.fixed.item() * self.mask.softmax(0)[0]
        amount = (
            sum(float(self._update_state(kind, features)) for kind in self.state)
            + IMPORT_TIME_RANDOM
        )
        noise = self._sample_noise() if self.training else 0
        return {**maps, "c3": maps["c3"] + features * (amount / (1 + abs(amount)) + noise)}

    def _update_state(self, kind, features):
        global CALLS
        step, mean = int(self.training), features.mean()
        match kind:
            case "attribute":
                self.calls += step
                return self.calls
            case "buffer":
                self.count += step
                return self.count
            case "growing":
                self.queue = torch.cat([self.queue, mean.detach().repeat(step)])
                return self.queue.sum()
            case "hidden":
                self.hidden = self.hidden + step * mean.detach()
                return self.hidden
            case "global":
                CALLS += step
                return CALLS
            case "class":
                Neck.instances_called += step
                return Neck.instances_called
            case "closure":
                return self.closure(step)
            case "array":
                self.array += step
                return self.array[0]
            case "containers":
                self.history["means"] += [mean.item()] * step
                return sum(self.history["means"])
            case "object":
                if step:
                    self.meter = self.meter or Meter()
                    self.meter.values.append(mean.item())
                return sum(self.meter.values) if self.meter else 0
            case "activation":
                previous_mean = 0 if self.last is None else self.last.detach().mean()
                self.last = features if step else self.last
                return previous_mean
            case "freezing":
                self.calls += step
                if step and self.calls == 3:
                    self.conv.bias.requires_grad_(False)
                return 0

    def _sample_noise(self):
        return {
            "none": lambda: 0,
            "numpy": np.random.random,
            "python": random.random,
            "torch": lambda: torch.rand(()),
            "own": lambda: (
                self.generators[0].random()
                + torch.rand((), generator=self.generators[1])
                + self.generators[2].random()
            ),
        }[self.noise]()


class Normalised(MultiboxLoss):
    """A multibox loss that is normalised by a running mean of the positive count."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor(20.0))

    def forward(self, *arguments):
        terms, positives = super().forward(*arguments)
        self.mean.lerp_(positives.float(), 0.5)
        return terms, self.mean.clone()


def adan(parameters):
    """Return timm's Adan optimizer."""
    import timm.optim  # imported lazily, so that only the forks that need timm load it

    return timm.optim.Adan(parameters)


def lookahead(parameters):
    """Return Adam wrapped in timm's Lookahead."""
    import timm.optim

    return timm.optim.Lookahead(torch.optim.Adam(parameters), k=3)


def groups(parameters, *, first: float = 0.25):
    """Return SGD whose first parameter group has `first` times the learning rate."""
    parameter_groups = [{"params": parameters[:1], "lr": 0.5 * first}, {"params": parameters[1:]}]
    return torch.optim.SGD(parameter_groups, lr=0.5)


def jitter(size):
    """Return an augmentation that uses the global Python and NumPy RNGs."""

    def apply_jitter(image, boxes, labels, rng):
        shade = random.randrange(128) + np.random.randint(128)
        fractions = boxes / np.array(image.shape[1::-1] * 2, np.float32)
        return np.full((size, size, 3), shade, np.uint8), fractions, labels

    return apply_jitter


class Counting:
    """An augmentation whose state changes on every call."""

    def __init__(self, size):
        self.calls, self.inner = 0, jitter(size)

    def __call__(self, *arguments):
        self.calls += 1
        return self.inner(*arguments)


class Faulty(nn.Module):
    """A neck that is not reproducible, or exits, as selected by `defect`."""

    def __init__(self, shapes, *, defect: str):
        super().__init__()
        print("=> building")
        if defect == "exit":
            sys.exit()
        self.defect, self.ticks, self.rng = defect, itertools.count(), np.random.default_rng()
        self.conv = nn.Conv2d(shapes["c3"].channels, shapes["c3"].channels, 1)
        self.conv.register_forward_hook(lambda _, __, output: setattr(self, "seen", output))
        self.norm = LAYERS["norm"] = nn.BatchNorm2d(shapes["c3"].channels)

    def forward(self, maps):
        self.conv(maps["c3"])
        features = (LAYERS["norm"] if self.defect == "global layer" else self.norm)(self.seen)
        if self.training and self.defect == "iterator":
            features = features * (next(self.ticks) < 1000)
        if self.training and self.defect == "unseeded":
            features = features * self.rng.random()
        if self.training and self.defect == "late exit":
            sys.exit()
        return {**maps, "c3": features}
