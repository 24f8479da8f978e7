"""Every family and neck variant can overfit a few real images."""

import pytest

from detectors.data.dataset import open_dataset
from detectors.engine.detect import detect_split
from detectors.engine.trainer import Trainer
from detectors.evaluation.scoring import score
from detectors.ops.devices import get_native_precision, select_device
from orchestrator.study.recipes import load_config

OVERFIT_OVERRIDES = [
    *("data.train=default", "data.eval=default", "data.limit=4"),
    *("augment={type: flip, mirror_probability: 0}", "model.bn_momentum=0.3", "train.batch=4"),
    *("train.optimizer=adamw", "train.schedule=cosine", "train.warmup=5", "train.clip_norm=10"),
]
EXTRA = "model.neck.extras={type: extras, levels: 4, widths: [32]}"
FPN = "model.neck.pyramid={type: top_down, width: 32}"
DENSE = "model.neck.pyramid={type: concat_top_down, width: 16}"
CASCADE = "model.neck.pyramid={type: concat_top_down, width: 16, links: cascade}"
MULTI_PATH = "model.head={type: multi_path, paths: 4, width: 8, outputs: 8}"


def make_fusion_override(**options):
    """Return the override that sets a fusion neck with `options`."""
    return f"model.neck.fusion={ ({'type': 'fusion'} | options) }".replace("None", "null")


NECKS = {
    "plain": [],
    "extras and L2 norm": [EXTRA, "model.neck.norm=l2_norm", "model.anchors=default_boxes"],
    "FPN": [FPN],
    "single path": [FPN, "model.head={type: single_path, width: 16, outputs: 32}"],
    "multi-path": [FPN, MULTI_PATH],
    "context": [FPN, MULTI_PATH, "model.neck.context={type: context, width: 16}"],
    "scratch network": [make_fusion_override(links=None)],
    "injection depth": [make_fusion_override(links=None, depth=1)],
    "conv1 reuse": [make_fusion_override(links=None, scratch="stem")],
    "gates of 1": [make_fusion_override(links=None, scratch="ones")],
    "bottom-up only": [make_fusion_override()],
    "top-down only": [make_fusion_override(scratch=None, links=None), DENSE],
    "cascade up, dense down": ["model.neck.norm=batch_norm", make_fusion_override(), DENSE],
    "dense up, cascade down": [make_fusion_override(links="dense"), CASCADE],
    "scratch network with multi-path": [make_fusion_override(), MULTI_PATH],
}


def overfit_and_score(real_data, recipe, *overrides):
    """Train `recipe` on four real images and return its AP50 on them."""
    voc = real_data / "voc2012_100/VOCdevkit/VOC2012"
    config, device = (
        load_config(recipe, [f"data.path={voc}", *OVERFIT_OVERRIDES, *overrides]),
        select_device(),
    )
    dataset = open_dataset(config.data)
    config = config.resolve_defaults(len(dataset.train), get_native_precision(device), "coco")
    trainer = Trainer(config, dataset.train, device)
    list(trainer.train_until(config.train.length))
    detections = detect_split(trainer.detector, dataset.eval, config)
    ap50 = score(dataset.eval, detections, "coco").metrics["AP50"]
    print(f"AP50 {ap50:.3f} on {len(dataset.eval.boxes)} objects")
    return ap50


@pytest.mark.slow
@pytest.mark.parametrize("variant", NECKS)
def test_each_neck_and_head_overfits_few_images(real_data, variant):
    overrides = ("model.size=64", "model.backbone.width=8", "train.steps=80", "train.lr=5e-3")
    assert overfit_and_score(real_data, "tiny", *overrides, *NECKS[variant]) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "learning_rate"),
    [("ssd300", 5e-4), ("ssd300-resnet50", 5e-4), ("issd320-resnet50", 5e-4), ("lrf300", 1e-3)],
)
def test_each_family_overfits_few_images(real_data, recipe, learning_rate):
    overrides = ("model.size=64", "train.steps=32", f"train.lr={learning_rate}")
    assert overfit_and_score(real_data, recipe, *overrides) > 0.9
