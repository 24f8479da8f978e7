import pytest
import torch

from detectors.base.storage import Location
from detectors.data.dataset import open_dataset
from detectors.engine.model_artifact import ModelArtifact
from detectors.engine.trainer import Trainer
from detectors.maps import list_levels

FPN = "model.neck.pyramid={type: top_down, width: 16}"


def create_trainer(config):
    """Return a newly initialized CPU trainer for `config`."""
    return Trainer(config, open_dataset(config.data).train, torch.device("cpu"))


def test_pyramid_outputs_start_with_zero_mean_and_target_std(make_config):
    trainer, predictor_inputs = create_trainer(make_config(FPN)), {}
    assert all(int(b) == 0 for n, b in trainer.model.named_buffers() if n.endswith("tracked"))
    trainer.model.predictor.register_forward_pre_hook(
        lambda _, args: predictor_inputs.update(args[0])
    )
    trainer.model(trainer.batches.load_first_images(8))
    for level in map(predictor_inputs.get, list_levels(predictor_inputs)):
        assert level.std().item() == pytest.approx(0.5, abs=1e-3)
        assert level.mean((0, 2, 3)).abs().max() < 1e-4


def test_variants_have_similar_initial_loss(make_config):
    initial_losses = []
    for overrides in ([], [FPN], [FPN, "model.head=multi_path"]):
        trainer = create_trainer(make_config(*overrides))
        list(trainer.train_until(1))
        initial_losses.append(sum(trainer.losses.values())[0])
    assert max(initial_losses) < 1.15 * min(initial_losses)


def test_pyramid_loaded_from_init_is_not_rescaled(make_config, tmp_path):
    source = create_trainer(make_config(FPN, "model.predictor_gain=1"))
    ModelArtifact(source.model, source.config, ("a", "b", "c")).to_weights_file().write(
        Location.from_uri(tmp_path / "w")
    )
    target = create_trainer(make_config(FPN, f"init={tmp_path}/w"))
    torch.testing.assert_close(target.model.neck.state_dict(), source.model.neck.state_dict())
