"""torchvision's detectors on the tiny backbone."""

from torch import nn

from orchestrator.study.recipes import load_config

FOUR_LEVELS_OVERRIDE = "model.neck.context=tests.detectors.small_torchvision:StemAsLevel"
SMALL_ARCHITECTURES = {
    "retinanet": ["model.torchvision={type: retinanet, width: 32, smallest_anchor: 12}"],
    "fcos": ["model.torchvision={type: fcos, width: 64}"],
    "ssdlite": ["model.torchvision={type: ssdlite, widths: [16]}"],
    "faster_rcnn": [
        "model.torchvision={type: faster_rcnn, width: 32, smallest_anchor: 12, hidden: 32,"
        " proposals: 50, samples: 16}",
        FOUR_LEVELS_OVERRIDE,
    ],
}


class StemAsLevel(nn.Module):
    """A neck that exposes the stem's output as level `c2`."""

    def forward(self, feature_maps):
        return {"c2": feature_maps["_stem"], **feature_maps}


def make_small_config(architecture, *overrides, precision="fp32"):
    """Return a small resolved config for `architecture`, or for the built-in detector if None."""
    model_overrides = ["model.size=64", "model.backbone.width=8", "model.anchors=default_boxes"]
    train_overrides = ["train.batch=4", "train.warmup=0", "train.lr=1e-2"]
    config = load_config(
        "tiny",
        [
            *model_overrides,
            *train_overrides,
            *SMALL_ARCHITECTURES.get(architecture, ()),
            *overrides,
        ],
    )
    return config.resolve_defaults(8, precision, "voc07")
