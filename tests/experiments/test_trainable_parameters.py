"""In every built-in recipe, pretrained or not, training updates just the trainable parameters."""

import json

import pytest
import torch

import experiments
from detectors.data.dataset import open_dataset
from detectors.data.synthetic import write_synthetic_dataset
from detectors.engine.trainer import Trainer
from orchestrator.study.recipes import list_built_in_names, load_config
from tests.detectors.small_transformers import save_small_model

RECIPES = list_built_in_names(experiments.RECIPES)
MAX_STEPS = 6
RESNET50 = "timm/resnet50.tv_in1k"
# Weights come from the hub, except these, which are small models that the test saves.
LOCAL_MODELS = {"rt-detr": "rt_detr", "d-fine": "d_fine"}
QUICK_CASES = {("tiny", False), ("fast", False), ("rt-detr", True), ("d-fine", False)}
# What the recipes declare frozen, and D-FINE's two constants, as prefixes of parameter names.
FROZEN_PREFIXES = {
    "fast": tuple(f"backbone.net.{name}." for name in ("conv_stem", "bn1", "blocks.0", "blocks.1")),
    "d-fine": ("net.model.decoder.up", "net.model.decoder.reg_scale"),
}
_SELF_ATTENTION = "net.model.decoder.layers.0.self_attn"
# Trainable parameters whose gradient is 0 in the original models too, by recipe and is_pretrained.
INERT_PREFIXES = {
    # The first self-attention reads all-zero queries.
    ("detr", is_pretrained): tuple(f"{_SELF_ATTENTION}.{n}" for n in ("q_", "k_", "v_proj.weight"))
    for is_pretrained in (True, False)
}
# The released weights saturate this gate's hard sigmoid.
INERT_PREFIXES["ssdlite", True] = ("net.backbone.backbone.net.blocks.2.0.se.",)


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """A synthetic dataset with 24 training images."""
    directory = tmp_path_factory.mktemp("shapes")
    write_synthetic_dataset(directory, {"train": 24, "test": 1})
    return directory


def list_cases():
    """Yield each (recipe, is_pretrained) test case."""
    for recipe in RECIPES:
        model = load_config(recipe).model
        has_weights = model.detector or model.backbone.options.get("weights")
        for is_pretrained in (True, False) if has_weights else (False,):
            marks = () if (recipe, is_pretrained) in QUICK_CASES else pytest.mark.slow
            name = f"{recipe}-{'pretrained' if is_pretrained else 'random'}"
            yield pytest.param(recipe, is_pretrained, marks=marks, id=name)


def create_config(recipe, is_pretrained, request):
    """Return a small config of `recipe` in which each trainable parameter gets an update."""
    model = load_config(recipe).model
    data_directory = request.getfixturevalue("data_directory")
    data = {"path": str(data_directory), "train": "train", "eval": "test", "expect": None}
    overrides = [f"data={json.dumps(data)}", "model.size=64", "train.batch=2", "train.warmup=0"]
    # Weight decay would also change a parameter that has no gradient.
    overrides += [f"train.steps={MAX_STEPS}", "train.optimizer.weight_decay=0", "train.ema=null"]
    overrides += ["train.schedule=constant", "train.compile=false"]
    if not (model.detector or model.torchvision or model.class_loss):
        # So that a level with no matched anchor in these few images has a gradient too.
        overrides += ["loss.negatives_per_positive=1000"]
    if model_type := LOCAL_MODELS.get(recipe):
        model_directory = request.getfixturevalue("tmp_path")
        save_small_model(model_type, model_directory, freeze_backbone_batch_norms=True)
        overrides.append(f"model.detector.name={model_directory}")
    if model.detector:
        overrides.append(f"model.detector.weights={json.dumps(is_pretrained)}")
    elif model.backbone.options.get("name") in ("resnet50", "resnet101"):
        # The same kind of block, fewer times.
        name, weights = ("resnet50", RESNET50) if is_pretrained else ("resnet26", "null")
        overrides += [f"model.backbone.name={name}", f"model.backbone.weights={weights}"]
    elif not is_pretrained and model.backbone.options.get("weights"):
        overrides.append("model.backbone.weights=null")
    is_resnet = model.backbone and "resnet" in model.backbone.options.get("name", "")
    if recipe == "ssdlite" or (is_resnet and not is_pretrained):
        # Behind a zero gain or a saturated gate, SGD's updates are below float32's resolution.
        overrides += ["train.optimizer={type: adamw, weight_decay: 0}", "train.lr=1e-4"]
    if recipe == "ssdlite":  # each level has its own box head, which needs a matched anchor
        overrides.append("train.batch=12")
    return load_config(recipe, overrides).resolve_defaults(24, "fp32", "voc07")


def list_frozen_names(recipe, is_pretrained, config, model):
    """Return the names of the parameters of `model` that are expected to be frozen."""
    names = {name for name, _ in model.named_parameters()}
    frozen = {name for name in names if name.startswith(FROZEN_PREFIXES.get(recipe, ()))}
    if is_pretrained and config.train.freeze_bn == "backbone":
        norms = (m for m in model.backbone.modules() if isinstance(m, torch.nn.BatchNorm2d))
        parameters = {parameter for norm in norms for parameter in norm.parameters()}
        frozen |= {name for name, value in model.named_parameters() if value in parameters}
    return frozen


@pytest.mark.parametrize(("recipe", "is_pretrained"), list(list_cases()))
def test_training_updates_exactly_the_trainable_parameters(recipe, is_pretrained, request):
    config = create_config(recipe, is_pretrained, request)
    trainer = Trainer(config, open_dataset(config.data).train, torch.device("cpu"))
    parameters = dict(trainer.model.named_parameters())
    frozen_names = list_frozen_names(recipe, is_pretrained, config, trainer.model)
    assert {name for name, value in parameters.items() if not value.requires_grad} == frozen_names

    inert = INERT_PREFIXES.get((recipe, is_pretrained), ())
    unchanged = {n: p.detach().clone() for n, p in parameters.items() if not n.startswith(inert)}
    for _ in trainer.train_until(MAX_STEPS):
        unchanged = {
            name: initial_value
            for name, initial_value in unchanged.items()
            if initial_value.equal(parameters[name])
        }
        if unchanged.keys() <= frozen_names:
            break
    trainer.check_weights()
    assert unchanged.keys() == frozen_names
    if not is_pretrained:  # a batch norm can also be frozen by turning its gain into a buffer
        assert [name for name, _ in trainer.model.named_buffers() if name.endswith(".weight")] == []
