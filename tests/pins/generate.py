"""Compute pinned values. `python -m tests.pins.generate` adds the missing ones to pinned.json."""

import json
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path

import cv2
import torch

import experiments
from detectors.base.files import compute_json_digest
from detectors.data.dataset import open_dataset
from detectors.engine.run_ids import CheckpointChain, build_hashed_config, compute_evaluation_key
from detectors.engine.schedules import build_phases
from detectors.engine.trainer import Trainer
from orchestrator.study.recipes import list_built_in_names, load_config

PINNED_FILE = Path(__file__).with_name("pinned.json")
LEGACY_INIT_OVERRIDE = "model.predictor_gain=1"
# By recipe, the settings that its id was pinned with and that are no longer its defaults.
LEGACY_OVERRIDES = {"rt-detr": ["train.warmup=0"]}

# These variants and the recipes together use every built-in component.
VARIANTS = {
    "adamw": ["train.optimizer=adamw", "train.lr=1e-3", "train.ema=0.9", "train.accumulate=2"],
    "fpn": ["model.neck.pyramid={type: top_down, width: 8}", "train.schedule=wsd"],
    "issd": ["model.neck.context={type: context, width: 4}", "model.head=multi_path"],
    "single_path": ["model.head=single_path", "train.schedule=polynomial", "augment=flip"],
    "lrf": ["model.neck.fusion=fusion", "model.neck.pyramid=concat_top_down", "augment=lrf"],
    "constant": ["train.schedule=constant", "train.freeze_bn=backbone", "train.clip_norm=5"],
    "atss": ["model.assigner=atss", "model.class_loss=focal", "model.box_loss=iou", "mix=mixup"],
    "aligned": [
        *("model.anchors=anchor_free", "model.head=convs", "model.assigner=task_aligned"),
        *("model.class_loss=quality_focal", "model.box_loss=giou", "train.freeze=[backbone.c3]"),
    ],
    "varifocal": ["model.class_loss=varifocal", "model.box_loss=diou", "mix=mosaic"],
    "letterbox": ["model.resize=letterbox", "model.size=[48, 64]", "model.box_loss=ciou"],
}


def unpack_format_1(directory):
    """Extract study files, their data and tables, and the store that commit a37f12f wrote.

    The store was at /srv/study. To keep it small, its logs and most checkpoints were removed.
    """
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(directory, filter="data")
    return directory


def unpack_format_2(directory):
    """Extract study files, their data, tables and archives, and the store from commit 9036266.

    The store was at /srv/study. Its logs and the checkpoints of finished runs were removed.
    """
    with tarfile.open(Path(__file__).with_name("format-2.tar.xz")) as archive:
        archive.extractall(directory, filter="data")
    return directory


def compute_recipe_ids(recipe, *overrides):
    """Return the run id and the evaluation key of `recipe` with `overrides`."""
    config = load_config(recipe, overrides).resolve_defaults(1000, "fp32", "voc07")
    config_digest = compute_json_digest(build_hashed_config(config, "data", read_weights=False))
    checkpoint_chain = CheckpointChain.from_phases(
        config_digest, 0, build_phases(config.train), config.train.length
    )
    return [checkpoint_chain.run_id, compute_evaluation_key(config, "data")]


def compute_all_ids():
    """Return the ids of each built-in recipe and each variant."""
    names = list_built_in_names(experiments.RECIPES)
    recipe_ids = {
        name: compute_recipe_ids(name, LEGACY_INIT_OVERRIDE, *LEGACY_OVERRIDES.get(name, ()))
        for name in names
    }
    return recipe_ids | {
        f"tiny, {n}": compute_recipe_ids("tiny", LEGACY_INIT_OVERRIDE, *c)
        for n, c in VARIANTS.items()
    }


def compute_losses(data_path, *overrides):
    """Train the tiny recipe for four steps and return the total loss of each step."""
    size_overrides = [
        f"data.path={data_path}",
        "model.size=64",
        "model.backbone.width=4",
        "train.batch=6",
    ]
    train_overrides = ["train.steps=4", "train.warmup=1", "train.lr=1e-3"]
    config = load_config("tiny", [*size_overrides, *train_overrides, *overrides]).resolve_defaults(
        12, "fp32", "voc07"
    )
    trainer = Trainer(config, open_dataset(config.data).train, torch.device("cpu"))
    list(trainer.train_until(4))
    return sum(trainer.losses.values()).tolist()


@contextmanager
def use_portable_arithmetic():
    """Use float64 and unoptimized OpenCV, since training amplifies rounding differences of CPUs."""
    torch.set_default_dtype(torch.float64)
    cv2.setUseOptimized(False)
    try:
        yield
    finally:
        cv2.setUseOptimized(True)
        torch.set_default_dtype(torch.float32)


@use_portable_arithmetic()
def compute_all_losses(data_path):
    """Return the seeded losses of each variant."""
    return {
        name: compute_losses(data_path, LEGACY_INIT_OVERRIDE, *overrides)
        for name, overrides in VARIANTS.items()
    }


if __name__ == "__main__":
    pinned = json.loads(PINNED_FILE.read_text()) if PINNED_FILE.exists() else {}
    with tempfile.TemporaryDirectory() as temp_directory:
        current = {
            "ids": compute_all_ids(),
            "losses": compute_all_losses(unpack_format_1(Path(temp_directory)) / "shapes"),
        }
    merged = pinned | {kind: values | pinned.get(kind, {}) for kind, values in current.items()}
    PINNED_FILE.write_text(json.dumps(merged, indent=1) + "\n")
