"""`train.keep_best`, `data.val` and `train.mix_until`."""

import pytest
import torch

from detectors.__main__ import _DirectoryRunner
from detectors.base.errors import InputError
from detectors.base.storage import Location
from detectors.data.dataset import open_dataset
from detectors.data.images import list_pixel_keys
from detectors.engine.best_checkpoint import BestCheckpointTracker
from detectors.engine.model_artifact import ModelArtifact
from detectors.engine.run_ids import build_checkpoint_chain
from tests.detectors.data.dataset_writers import TRAIN, VAL, open_dataset_at, write_voc
from tests.detectors.engine.test_trainer import CPU, create_trainer, run_training

KEEP_BEST_OVERRIDES = ("data.val=holdout", "train.keep_best=2", "train.schedule=constant")


def train_and_load_weights(config, directory):
    """Run `config` in `directory` and return the state dict of the saved weights."""
    _DirectoryRunner(config, Location.from_uri(directory)).run()
    return ModelArtifact.load(
        Location.from_uri(directory / "weights.safetensors"), CPU
    ).detector.state_dict()


def test_keep_best_saves_weights_with_highest_validation_score(make_config, tmp_path, capsys):
    config = make_config(*KEEP_BEST_OVERRIDES, "train.steps=7")
    dataset = open_dataset(config.data)
    trainer, selector, models_by_score = (
        create_trainer(config),
        BestCheckpointTracker(config, dataset.val, lambda: None),
        {},
    )
    for step in trainer.train_until(7):
        if step in (2, 4, 6, 7):
            models_by_score[selector._score_detector(trainer.model), step] = run_training(
                config, steps=step
            ).model
    assert len({score for score, _ in models_by_score}) > 1
    torch.testing.assert_close(
        train_and_load_weights(config, tmp_path),
        models_by_score[max(models_by_score)].state_dict(),
        rtol=0,
        atol=0,
    )
    assert f"from step {max(models_by_score)[1]}" in capsys.readouterr().err


def test_extended_run_selects_same_weights_as_uninterrupted_run(make_config, tmp_path, monkeypatch):
    def get_fake_score(self, detector):
        steps = next(n for name, n in detector.named_buffers() if "num_batches" in name)
        return {2: 0.5, 3: 0.9}.get(int(steps), 0.1)

    monkeypatch.setattr(BestCheckpointTracker, "_score_detector", get_fake_score)
    for length, best_step in ((3, 3), (6, 2)):  # the second run resumes from the first's checkpoint
        config = make_config(*KEEP_BEST_OVERRIDES, f"train.steps={length}")
        expected = run_training(config, steps=best_step).model.state_dict()
        torch.testing.assert_close(
            train_and_load_weights(config, tmp_path), expected, rtol=0, atol=0
        )


def test_validation_scoring_reports_progress(make_config, tmp_path):
    """Otherwise scoring a large validation split would be reported as a hang."""

    def count_heartbeats(interval):
        config, calls = make_config(*KEEP_BEST_OVERRIDES, f"train.keep_best={interval}"), []
        runner = _DirectoryRunner(config, Location.from_uri(tmp_path / str(interval)))
        runner.on_progress = lambda: calls.append(None)
        runner.run()
        return len(calls)

    assert (
        count_heartbeats(2) - count_heartbeats(0) == make_config().train.length // 2
    )  # one batch each time


def test_validation_holdout_is_disjoint_from_other_splits(make_config):
    without_val, with_val = (
        open_dataset(make_config(*overrides).data) for overrides in ((), KEEP_BEST_OVERRIDES)
    )
    train, val = set(list_pixel_keys(with_val.train)), set(list_pixel_keys(with_val.val))
    assert val and not train & val and train | val == set(list_pixel_keys(without_val.train))
    assert (
        with_val.eval.digest == without_val.eval.digest
        and with_val.train.digest != without_val.train.digest
    )


def test_validation_split_must_not_overlap_train_or_eval(tmp_path, make_config):
    root = write_voc(tmp_path, train=TRAIN, val={"d": VAL["d"]}, test={"e": VAL["e"]})
    assert len(open_dataset_at(root, train="train", val="val", eval="test").val) == 1
    assert (
        open_dataset_at(root, val="val").train.name,
        open_dataset_at(root, val="val").eval.name,
    ) == (
        "train",
        "test",
    )
    with pytest.raises(InputError, match=r"1 of its 1 images with data\.eval"):
        open_dataset_at(root, train="train", val="test", eval="test")
    with pytest.raises(InputError, match=r"1 of its 1 images with data\.train"):
        open_dataset_at(root, train="train+val", val="val", eval="test")
    with pytest.raises(InputError, match=r"needs data\.val"):
        make_config("train.keep_best=2")


def test_mix_until_stops_mixing_and_affects_base_id(make_config):
    mix_overrides = ("mix={type: mosaic, mixup: 0.5}", "train.mix_until=0.5")
    mixed_batches, unmixed_batches = (
        create_trainer(make_config(*overrides)).batches for overrides in (mix_overrides, ())
    )
    is_equal = [
        torch.equal(mixed_batches[step][0].images, unmixed_batches[step][0].images)
        for step in range(8)
    ]
    assert is_equal == [False] * 4 + [True] * 4

    def count_base_ids(*settings):
        configs = (make_config(*settings, f"train.steps={steps}") for steps in (8, 12))
        return len({build_checkpoint_chain(config, "data").base_id for config in configs})

    assert (
        count_base_ids(*mix_overrides),
        count_base_ids(mix_overrides[0]),
        count_base_ids(mix_overrides[1]),
    ) == (2, 1, 1)
