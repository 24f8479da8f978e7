import pytest
import torch
from torch.optim import lr_scheduler

from detectors.config.train import TrainConfig
from detectors.engine.schedules import build_phases, get_learning_rate


def list_learning_rates(images=1, scale=1.0, **settings):
    """Return the learning rate at each step of the train `settings`."""
    train = TrainConfig.parse({"lr": 0.1, **settings}).convert_to_steps(images, scale)
    phases = build_phases(train)
    return [get_learning_rate(phases, step) for step in range(train.length)]


@pytest.mark.parametrize(
    ("schedule", "make_scheduler"),
    [
        ({"type": "step", "at": [5, 12]}, lambda o: lr_scheduler.MultiStepLR(o, [5, 12])),
        ({"type": "step", "at": [5, 5, 90]}, lambda o: lr_scheduler.MultiStepLR(o, [5, 5, 90])),
        ({"type": "step", "at_fraction": [0.5]}, lambda o: lr_scheduler.MultiStepLR(o, [10])),
        ({"type": "cosine", "final": 0.1}, lambda o: lr_scheduler.CosineAnnealingLR(o, 20, 0.01)),
        ({"type": "polynomial", "power": 2}, lambda o: lr_scheduler.PolynomialLR(o, 20, 2)),
    ],
)
def test_schedule_matches_torch_scheduler(schedule, make_scheduler):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
    scheduler, expected = make_scheduler(optimizer), []
    for _ in range(20):
        expected.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    assert list_learning_rates(steps=20, schedule=schedule) == pytest.approx(expected)


def test_wsd_schedule_warms_up_holds_and_decays():
    actual = list_learning_rates(
        steps=10, warmup=2, warmup_lr=0, schedule={"type": "wsd", "decay": 0.4}
    )
    assert actual == pytest.approx([0, 0.05, 0.1, 0.1, 0.1, 0.1, 0.1, 0.075, 0.05, 0.025])


def test_epochs_and_scale_apply_to_length_warmup_and_milestones():
    step = {"type": "step", "at": [3]}
    in_epochs = list_learning_rates(
        images=40, scale=0.5, batch=10, epochs=4, warmup=1, schedule=step
    )
    assert in_epochs == list_learning_rates(steps=8, warmup=2, schedule={"type": "step", "at": [6]})


def test_warmup_longer_than_run_is_truncated():
    assert list_learning_rates(steps=2, warmup=4, warmup_lr=0, schedule="cosine") == pytest.approx(
        [0, 0.025]
    )
