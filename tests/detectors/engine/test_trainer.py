import copy

import pytest
import safetensors.torch
import torch

from detectors.base.storage import Location
from detectors.data.dataset import open_dataset
from detectors.engine.checkpoints import CheckpointStore
from detectors.engine.detect import detect_split
from detectors.engine.fit import load_checkpoint, train_with_checkpoints
from detectors.engine.loss_history import build_loss_history
from detectors.engine.model_artifact import ModelArtifact
from detectors.engine.run_ids import build_checkpoint_chain
from detectors.engine.trainer import DivergenceError, Trainer

CPU = torch.device("cpu")
SGD = "train.optimizer={type: sgd}"
ANCHOR_FREE = (
    *("model.anchors=anchor_free", "model.assigner=task_aligned", "model.head=convs"),
    *("model.class_loss=quality_focal", "model.box_loss=giou", "model.resize=letterbox"),
    *("model.size=[48, 64]", "mix={type: mosaic, mixup: 0.5}", "train.mix_until=0.75"),
    *("train.freeze=[backbone.c3]", "train.lr_scale.backbone=0.5"),
)


def create_trainer(config, device=CPU):
    """Return a new trainer for `config` on `device`."""
    return Trainer(config, open_dataset(config.data).train, device)


def run_training(config, device=CPU, steps=None):
    """Return a trainer after `steps` steps, or after the full length of `config`."""
    trainer = create_trainer(config, device)
    list(trainer.train_until(config.train.length if steps is None else steps))
    return trainer


def serialize_state(trainer):
    """Return the state of `trainer` as safetensors bytes."""
    return safetensors.torch.save(trainer.get_state())


def test_trainer_steps_match_plain_torch_loop(make_config):
    schedule = "train.schedule={type: step, at: [5]}"
    config = make_config(SGD, schedule, "train.lr=0.01", "train.warmup_lr=0", "train.clip_norm=3")
    trainer = create_trainer(config)
    model = copy.deepcopy(trainer.model)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=5e-4)
    losses = []
    for step, learning_rate in enumerate([0, 0.005, 0.01, 0.01, 0.01, 0.001, 0.001, 0.001]):
        ((images, boxes, labels),) = trainer.batches[step]
        terms, positives = trainer.loss(*model(images), model.anchors, boxes, labels)
        loss = sum(terms.values()) / positives.clamp(min=1)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 3)
        optimizer.param_groups[0]["lr"] = learning_rate
        optimizer.step()
        losses.append(loss.detach())
    list(trainer.train_until(8))
    torch.testing.assert_close(
        sum(trainer.losses.values()), torch.stack(losses), rtol=1e-4, atol=1e-4
    )
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "overrides",
    [
        (SGD,),
        ANCHOR_FREE,
        (*ANCHOR_FREE, "train.precision=bf16", "train.ema=0.9"),
        ("train.precision=fp16", "train.clip_norm=10"),
        ("train.precision=bf16", "train.ema=0.9", "train.accumulate=2"),
        ("train.optimizer={type: adamw}", "train.lr=1e-3", "train.freeze_bn=backbone"),
    ],
)
def test_resumed_run_is_bit_identical_to_uninterrupted_run(make_config, tmp_path, overrides):
    config = make_config(*overrides, "train.checkpoint_every=3")
    checkpoints = CheckpointStore(
        Location.from_uri(tmp_path), build_checkpoint_chain(config, "data")
    )
    interrupted = train_with_checkpoints(create_trainer(config), checkpoints, 8)
    assert [next(interrupted) for _ in range(5)] == [1, 2, 3, 4, 5]
    interrupted.close()

    split = open_dataset(config.data).train
    resumed = Trainer(config, split, CPU, checkpoint=load_checkpoint(checkpoints, 8))
    assert list(train_with_checkpoints(resumed, checkpoints, 8)) == [4, 5, 6, 7, 8]
    assert serialize_state(resumed) == serialize_state(run_training(config))


def test_batches_cover_each_image_once_per_epoch_and_depend_on_seed(make_config):
    config = make_config("augment={type: flip, mirror_probability: 0}", "train.batch=5")
    batches = create_trainer(config).batches
    epochs = [torch.cat([batches[s][0].images for s in pair]) for pair in ((0, 1), (2, 3))]
    first, second = ([image.numpy().tobytes() for image in epoch] for epoch in epochs)
    assert len(set(first)) == 10 and set(first) == set(second) and first != second
    other = create_trainer(config.model_copy(update={"seed": 1}))
    assert not torch.equal(other.batches[0][0].images, batches[0][0].images)


def test_gradient_accumulation_matches_full_batch(make_config):
    overrides = (SGD, "train.freeze_bn=all", "train.lr=1e-4", "train.steps=3", "train.batch=5")
    full_batch, accumulated = (
        run_training(make_config(*overrides)),
        run_training(make_config(*overrides, "train.accumulate=2")),
    )
    torch.testing.assert_close(
        accumulated.get_state(), full_batch.get_state(), rtol=1e-3, atol=1e-4
    )


def test_frozen_batch_norm_is_unchanged_by_training(make_config):
    config = make_config("train.freeze_bn=backbone", "train.lr=1e-4")
    before, after = create_trainer(config).model, run_training(config).model
    changed = {
        type(module).__name__
        for module, initial_module in zip(
            after.backbone.modules(), before.backbone.modules(), strict=True
        )
        if not list(module.children())
        and any(
            not torch.equal(v, initial_module.state_dict()[k])
            for k, v in module.state_dict().items()
        )
    }
    assert changed == {"Conv2d"}


def test_ema_weights_follow_decay_formula(make_config):
    trainer = create_trainer(make_config("train.ema=0.25"))
    average = 0.0
    for step, decay in zip(
        trainer.train_until(6), [0, 1 / 11, 2 / 12, 3 / 13, 0.25, 0.25], strict=True
    ):
        average = decay * average + (1 - decay) * next(trainer.model.parameters()).detach()
        torch.testing.assert_close(next(trainer.detector.parameters()), average, msg=str(step))


def test_non_finite_loss_stops_training_within_five_steps(make_config):
    trainer = create_trainer(
        make_config(SGD, "train.lr=1e30", "train.steps=500", "train.log_every=1")
    )
    with pytest.raises(DivergenceError, match="not finite at step"):
        list(trainer.train_until(500))
    assert trainer.step <= 10
    assert all(
        map(torch.isfinite, torch.tensor(build_loss_history(trainer, has_ended=False)["loss"]))
    )


def test_batch_without_objects_has_finite_loss(make_config):
    trainer = create_trainer(make_config("augment={type: ssd, min_side: 0.99}"))
    assert (trainer.batches[0][0].labels == -1).all()
    list(trainer.train_until(2))
    trainer.check_weights()
    assert sum(trainer.losses.values())[0] == 0


def test_loss_history_holds_mean_of_each_logging_interval(make_config):
    trainer = run_training(make_config("train.log_every=3"))
    history, losses = build_loss_history(trainer, has_ended=True), sum(trainer.losses.values())
    assert history["step"] == [3, 6, 8]
    assert history["loss"] == pytest.approx(
        [interval.mean().item() for interval in losses.split(3)]
    )
    assert build_loss_history(trainer, has_ended=False)["step"] == [3, 6]


def test_saved_weights_give_same_detections(make_config, tmp_path):
    config = make_config()
    dataset, file = open_dataset(config.data), Location.from_uri(tmp_path / "weights.safetensors")
    detector = run_training(config).detector
    ModelArtifact(detector, config, dataset.classes).to_weights_file().write(file)
    loaded = ModelArtifact.load(file, CPU)
    assert loaded.classes == ("ellipse", "rectangle", "triangle")
    expected, actual = (detect_split(d, dataset.eval, config) for d in (detector, loaded.detector))
    assert set(expected.images) == set(range(35))
    assert (expected.boxes == actual.boxes).all() and (expected.scores == actual.scores).all()


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.03), ("fp16", 0.01)])
def test_half_precision_losses_are_close_to_fp32(make_config, precision, tolerance):
    overrides = (SGD, "train.lr=1e-3", "train.clip_norm=10")
    half, full = (
        run_training(make_config(*overrides, f"train.precision={p}")) for p in (precision, "fp32")
    )
    losses = [sum(trainer.losses.values()) for trainer in (half, full)]
    torch.testing.assert_close(*losses, rtol=tolerance, atol=0)
    assert not torch.equal(*losses)


def test_fp16_skips_step_that_overflows(make_config):
    trainer = create_trainer(make_config(SGD, "train.precision=fp16"))
    trainer.scaler = torch.amp.GradScaler("cpu", 2.0**40, backoff_factor=2.0**-38)
    initial_parameters = copy.deepcopy(trainer.parameters)
    list(trainer.train_until(1))
    assert all(map(torch.equal, initial_parameters, trainer.parameters))
    list(trainer.train_until(3))
    trainer.check_weights()
    assert not any(map(torch.equal, initial_parameters, trainer.parameters))
