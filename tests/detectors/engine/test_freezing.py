import pytest
import torch

from detectors.base.errors import InputError
from detectors.engine.component_validation import validate_components
from detectors.engine.run_ids import build_checkpoint_chain
from tests.detectors.engine.test_trainer import create_trainer, run_training

PYRAMID = "model.neck.pyramid={type: top_down, width: 8}"


def test_frozen_components_keep_weights_and_skip_backward_pass(make_config):
    trainer = create_trainer(make_config(PYRAMID, "train.freeze=[backbone.c3, neck.pyramid]"))
    before, requires_grad = {n: t.clone() for n, t in trainer.model.state_dict().items()}, {}
    trainer.model.backbone.register_forward_hook(
        lambda *args: requires_grad.update({n: m.requires_grad for n, m in args[-1].items()})
    )
    list(trainer.train_until(4))
    changed_names = {
        n for n, t in trainer.model.state_dict().items() if not torch.equal(t, before[n])
    }
    assert (requires_grad["c3"], requires_grad["c4"]) == (False, True)
    assert {name.partition(".")[0] for name in changed_names} == {"backbone", "predictor"}

    initial_model = create_trainer(trainer.config).model.eval()
    image = initial_model.normalised(trainer.batches[0][0].images)
    initial_maps, trained_maps = initial_model.backbone(image), trainer.model.eval().backbone(image)
    assert torch.equal(initial_maps["c3"], trained_maps["c3"]) and not torch.equal(
        initial_maps["c4"], trained_maps["c4"]
    )


def test_lr_scale_applies_to_each_component(make_config):
    overrides = [PYRAMID, "train.optimizer={type: sgd}", "train.warmup=0", "train.lr=0.1"]
    scales = ["train.lr_scale.backbone.c3=0.1", "train.lr_scale={backbone: 0.5, neck.pyramid: 2}"]
    initial, unscaled = (
        create_trainer(make_config(*overrides)),
        run_training(make_config(*overrides), steps=1),
    )
    scaled, factors = run_training(make_config(*overrides, *scales), steps=1), {}
    for name, initial_value in initial.model.named_parameters():
        scaled_update, unscaled_update = (
            (t.model.get_parameter(name) - initial_value).norm() for t in (scaled, unscaled)
        )
        if initial_value.ndim > 1:
            factors.setdefault(name.partition(".")[0], []).append(
                round((scaled_update / unscaled_update).item(), 2)
            )
    distinct_factors = {
        component: list(dict.fromkeys(values)) for component, values in factors.items()
    }
    assert distinct_factors == {"backbone": [0.1, 0.5], "neck": [2], "predictor": [1]}


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.freeze=[backbone.c9]", "no component 'backbone.c9'"),
        ("train.lr_scale.backbon=0.1", "did you mean 'backbone'"),
        ("train.freeze=[backbone, predictor]", "nothing to train"),
    ],
)
def test_invalid_freeze_or_lr_scale_name_is_rejected_before_training(make_config, setting, message):
    with pytest.raises(InputError, match=message):
        validate_components(make_config(setting), 3)


def test_run_id_depends_on_resolved_frozen_components(make_config):
    def get_run_id(*settings):
        return build_checkpoint_chain(make_config(*settings), "data").run_id

    assert get_run_id("train.freeze=[neck.pyramid]", "train.lr_scale.head=null") == get_run_id()
    assert (
        get_run_id("train.freeze=[head, backbone]")
        == get_run_id("train.freeze=[backbone, head]")
        != get_run_id()
    )
    pyramid = "{type: top_down, width: 8}"
    stages = [f"model.neck.{slot}={pyramid}" for slot in ("fusion", "pyramid")]
    ids = {get_run_id(*stages, f"train.freeze=[neck.{slot}]") for slot in ("fusion", "pyramid")}
    assert len(ids) == 2
