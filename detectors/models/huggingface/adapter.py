"""Adapter from a transformers detection model to the `Detector` interface."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from detectors.base.errors import InputError
from detectors.config.model import Size
from detectors.models.detector import IMAGENET_MEAN, IMAGENET_STD, Detector, Targets
from detectors.models.huggingface import source
from detectors.models.huggingface.architecture import (
    Architecture,
    find_biases_without_prior,
    find_class_layers,
)
from detectors.models.huggingface.backbone import find_backbone, unfreeze_backbone
from detectors.models.huggingface.classes import build_classifier_rows
from detectors.models.huggingface.d_fine_loss import compute_d_fine_loss
from detectors.models.huggingface.global_batch_loss import compute_global_batch_losses
from detectors.ops.boxes import convert_to_corners
from detectors.ops.devices import force_float32_output
from detectors.ops.tensors import get_state_tensors

_NEW_CLASS_BIAS = -4.6  # a score of 1%


@dataclass(frozen=True)
class _ProcessorResize:
    """Resizes an RGB uint8 image (H, W, 3) with a transformers image processor."""

    processor: Any

    def __call__(self, image: np.ndarray) -> np.ndarray:
        resize_only_options = {"do_rescale": False, "do_normalize": False, "do_pad": False}
        pixels = torch.from_numpy(image.copy()).permute(2, 0, 1)
        processed = self.processor(
            pixels, input_data_format="channels_first", **resize_only_options
        )
        return (
            torch.as_tensor(processed["pixel_values"][0])
            .permute(1, 2, 0)
            .byte()
            .contiguous()
            .numpy()
        )


class Transformers(Detector):
    """DETR, RT-DETR or D-FINE from Hugging Face. Requires the `transformers` extra.

    Options:
    - `name`: a hub name, or a directory written by `save_pretrained` for both the model and its
      image processor.
    - `config`: overrides of the model's config. Without `name` it needs `model_type` (`detr`,
      `rt_detr` or `d_fine`), and the model is initialised randomly.
    - `preprocessor`: overrides of the image processor's settings, such as `size`.
    - `weights`: if false, use the config of `name` with random initialisation.
    - `backbone_lr`: the backbone's learning rate, as a fraction of `train.lr`.
    - `same_classes`: maps a dataset class to its name in the weights, or to null if they lack it.
    """

    needs_nms = False
    outputs: Tensor  # (classes,) the classifier row of each dataset class

    def __init__(
        self,
        size: Size,
        class_names: Sequence[str],
        pretrained: bool,
        *,
        name: str | None = None,
        config: dict[str, Any] | None = None,
        preprocessor: dict[str, Any] | None = None,
        weights: bool = True,
        backbone_lr: NonNegativeFloat = 0.1,
        same_classes: dict[str, str | None] | None = None,
    ) -> None:
        architecture = Architecture.from_options(name, config, weights)
        preprocessor = source.read_json(name, source.PREPROCESSOR_FILE) | (preprocessor or {})
        processor = source.build_image_processor(preprocessor) if preprocessor else None
        statistics = IMAGENET_MEAN, IMAGENET_STD
        if processor:
            processor_statistics = processor.image_mean, processor.image_std
            statistics = processor_statistics if processor.do_normalize else ((0, 0, 0), (1, 1, 1))
        super().__init__(size, *statistics)
        self.own_resize = _ProcessorResize(processor) if processor else None
        self.preprocessor, self.backbone_lr = preprocessor, backbone_lr

        self.pretrained_classes = architecture.pretrained_classes
        self.class_aliases = same_classes or {}
        self.classifier_rows = build_classifier_rows(
            class_names, self.pretrained_classes, self.class_aliases
        )
        if name and weights:
            new_classes = (
                class_name for class_name, row in self.classifier_rows if class_name and row is None
            )
            self.unknown_classes = tuple(
                class_name for class_name in new_classes if class_name not in self.class_aliases
            )
        labels = [
            class_name or f"(unused {index})"
            for index, (class_name, _) in enumerate(self.classifier_rows)
        ]
        outputs = torch.tensor([labels.index(class_name) for class_name in class_names])
        self.register_buffer("outputs", outputs, persistent=False)

        self.net = architecture.build_network(labels)
        unfreeze_backbone(
            self.net,
            architecture.list_pretrained_names(self.net),
            keep_norms_frozen=architecture.keeps_norms_frozen,
        )
        for bias in find_biases_without_prior(self.net).values():
            nn.init.constant_(bias, _NEW_CLASS_BIAS)
        if self.net.config.model_type == "d_fine":
            self.net.loss_function = compute_d_fine_loss
        for layer in self.net.modules():
            if isinstance(layer, nn.Linear) and layer.out_features == 4:
                force_float32_output(layer)
        if name and weights and pretrained:
            self._load_pretrained(_read_pretrained_tensors(name))

    @staticmethod
    def files(options: dict[str, Any]) -> dict[str, list[Path]]:
        """Return the config, preprocessor and weights files of the option `name`."""
        source.import_transformers()  # fail before any download if transformers is missing
        name = options["name"]
        return {"name": source.list_model_files(name, weights=options["weights"])} if name else {}

    def saved_options(self) -> dict[str, Any]:
        """Return the resolved config and preprocessor settings, which replace `name`."""
        resolved_options = {"config": self.net.config.to_dict(), "preprocessor": self.preprocessor}
        return resolved_options | {"name": None, "weights": True, "same_classes": None}

    @property
    def backbone(self) -> nn.Module:
        """The backbone module of the wrapped network."""
        return find_backbone(self.net)[1]

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return one group, which scales the backbone's learning rate by `backbone_lr`."""
        return [{"params": list(self.backbone.parameters()), "lr_scale": self.backbone_lr}]

    def forward(self, images: Tensor, targets: Targets | None = None) -> Any:
        """Return the losses for `targets`, or else logits and boxes (B, Q, 4) as cx, cy, w, h."""
        image = self.normalised(images)
        if targets is None:
            output = self.net(pixel_values=image)
            return output.logits, output.pred_boxes
        row_targets = [target | {"labels": self.outputs[target["labels"]]} for target in targets]
        return compute_global_batch_losses(self.net, image, row_targets)

    def candidates(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return boxes (B, Q, 4) and scores (B, Q, classes), selected as in the authors' code.

        A softmax model keeps each query's top class, and a sigmoid model keeps the top Q pairs of
        query and class. All other scores are 0.
        """
        logits, boxes = (output.float() for output in self(images))
        if logits.shape[-1] > len(self.classifier_rows):  # the last logit is the no-object class
            scores = logits.softmax(-1)[..., :-1]
            threshold = scores.max(-1, keepdim=True).values
        else:
            scores = logits.sigmoid()
            threshold = scores.flatten(1).topk(scores.shape[1]).values[:, -1, None, None]
        return convert_to_corners(boxes), (scores * (scores >= threshold))[..., self.outputs]

    def get_class_row_keys(self, classes: Sequence[str]) -> dict[str, list[Hashable]]:
        """Return a key per classifier row: its class or pretrained index; None if extra."""
        rows = build_classifier_rows(classes, self.pretrained_classes, self.class_aliases)
        row_keys: list[Hashable] = [class_name or row for class_name, row in rows]
        layers = find_class_layers(self.net).items()
        extra_row_counts = {
            name: len(layer.weight) - len(self.classifier_rows) for name, layer in layers
        }
        return {
            f"net.{name}": row_keys + [None] * count for name, count in extra_row_counts.items()
        }

    @torch.no_grad()
    def _load_pretrained(self, pretrained_tensors: dict[str, Tensor]) -> None:
        """Copy the matching tensors. Layers that `config` added or reshaped stay random."""
        class_layers = find_class_layers(self.net)
        keeps_all_rows = sum(row is not None for _, row in self.classifier_rows) == len(
            self.pretrained_classes
        )
        for name, tensor in get_state_tensors(self.net).items():
            layer, _, suffix = name.rpartition(".")
            if (pretrained := pretrained_tensors.get(name)) is None:
                continue
            if layer in class_layers and pretrained.shape[1:] == tensor.shape[1:]:
                rows = [row for _, row in self.classifier_rows] + [-1] * (
                    len(tensor) - len(self.classifier_rows)
                )
                for index, row in enumerate(rows):
                    if row is not None:
                        tensor[index] = pretrained[row]
                    elif keeps_all_rows:
                        # An untrained new class must not lower the pretrained classes' scores.
                        tensor[index] = _NEW_CLASS_BIAS if suffix == "bias" else 0
            elif pretrained.shape == tensor.shape:
                tensor.copy_(pretrained)


def _read_pretrained_tensors(name: str) -> dict[str, Tensor]:
    """Load model `name` through transformers, which maps the tensor names of older releases."""
    library, directory = (
        source.import_transformers(),
        source.list_model_files(name, weights=True)[0].parent,
    )
    verbosity = library.logging.get_verbosity()
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    try:
        config = library.AutoConfig.for_model(**source.read_config(name))
        net, loading_info = library.AutoModelForObjectDetection.from_pretrained(
            directory, config=config, output_loading_info=True, use_safetensors=True
        )
    finally:
        library.logging.set_verbosity(verbosity)
    if missing := sorted(loading_info["missing_keys"]):
        raise InputError(f"its weights lack '{missing[0]}', and {len(missing) - 1} more", "name")
    return get_state_tensors(net)


PARTS = {"transformers": Transformers}
