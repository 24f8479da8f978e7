"""transformers' detectors, small enough to train in a test."""

import json

import torch

from detectors.data.synthetic import CLASSES
from orchestrator.study.recipes import load_config

_ATTENTION = {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "d_model": 32}
_LAYERS = {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "encoder_layers": 1, "decoder_layers": 2}
_RESNET = {
    "embedding_size": 16,
    "hidden_sizes": [16, 24, 32, 32],
    "depths": [1, 1, 1, 1],
    "layer_type": "basic",
}
_HYBRID = {
    "encoder_hidden_dim": 32,
    "encoder_in_channels": [24, 32, 32],
    "decoder_in_channels": [32, 32, 32],
    "num_denoising": 20,
    "freeze_backbone_batch_norms": False,
}
_HGNET = {
    "stem_channels": [3, 8, 16],
    "stage_in_channels": [16, 16, 24, 32],
    "stage_mid_channels": [8, 16, 16, 16],
    "stage_out_channels": [16, 24, 32, 32],
    "hidden_sizes": [16, 24, 32, 32],
    "stage_num_blocks": [1, 1, 1, 1],
    "stage_numb_of_layers": [1, 1, 1, 1],
}
_SETTINGS_BY_MODEL_TYPE = {
    "detr": {"backbone_config": _RESNET | {"model_type": "resnet"}, "dropout": 0.0},
    "rt_detr": _HYBRID | {"backbone_config": _RESNET},
    "d_fine": _HYBRID | {"backbone_config": _HGNET, "depth_mult": 0.34, "max_num_bins": 16},
}
_SETTINGS_BY_MODEL_TYPE["detr"]["auxiliary_loss"] = True
SMALL_MODELS = {
    kind: {"model_type": kind, "num_queries": 20} | _ATTENTION | _LAYERS | settings
    for kind, settings in _SETTINGS_BY_MODEL_TYPE.items()
}


def make_small_component(model_type, **config_overrides):
    """Return the `model.detector` setting of a small model of `model_type`."""
    return {
        "type": "transformers",
        "config": SMALL_MODELS[model_type] | config_overrides,
        "backbone_lr": 1,
    }


def make_small_config(component, *overrides, precision="fp32"):
    """Return a resolved config. `component` is a model type or a full `model.detector` setting."""
    component = make_small_component(component) if isinstance(component, str) else component
    model_overrides = [
        f"model.detector={json.dumps(component)}",
        "model.size=64",
        "eval.per_image=20",
    ]
    train_overrides = ["train.batch=4", "train.steps=2", "train.lr=1e-3", "train.ema=null"]
    train_overrides += ["train.warmup=0"]
    return load_config(
        "rt-detr", [*model_overrides, *train_overrides, *overrides]
    ).resolve_defaults(8, precision, "voc07")


def save_small_model(model_type, directory, labels=CLASSES, **config_overrides):
    """Save a small model with `save_pretrained`, and return it with its image processor."""
    import transformers

    torch.manual_seed(0)
    arguments = dict(SMALL_MODELS[model_type] | config_overrides, id2label=dict(enumerate(labels)))
    if model_type != "detr":
        backbone_type = "hgnet_v2" if model_type == "d_fine" else "rt_detr_resnet"
        arguments["backbone_config"] = arguments["backbone_config"] | {"model_type": backbone_type}
        arguments["backbone_config"]["out_indices"] = [2, 3, 4]
    config = transformers.AutoConfig.for_model(**arguments)
    model = transformers.AutoModelForObjectDetection.from_config(config).eval()
    for weights in (p for p in model.parameters() if p.ndim > 1):  # so that the scores differ
        torch.nn.init.kaiming_normal_(weights, a=1)
    if model_type == "detr":
        processor = transformers.DetrImageProcessor(size={"shortest_edge": 64, "longest_edge": 99})
    else:
        processor = transformers.RTDetrImageProcessor(size={"height": 64, "width": 96})
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return model, processor
