"""Weights from papers: released detector checkpoints, and the original pretrained backbones."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from detectors.base.errors import InputError
from detectors.config.model import ModelConfig
from detectors.config.run import RunConfig
from detectors.models.backbones.vgg_checkpoints import convert_vgg_checkpoint
from detectors.models.released_checkpoints import ReleasedCheckpoint
from detectors.models.transfer import compute_init_digest, read_init_weights
from detectors.models.weights import read_weights
from orchestrator.study.loader import Study
from orchestrator.study.recipes import load_config

_ORIGIN_DESCRIPTIONS = {
    True: "the authors' weights ({}), which were not trained here.",
    False: "weights in the layout of {}, but by its checksum not the file that was released.",
    None: "weights in the layout of {}. They were not trained here, and are taken to be the"
    " authors', who give no checksum.",
}
_BACKBONE_INIT_KEYS = {"weights", "input", "rescale_fc"}


class _ReleaseInfo(NamedTuple):
    name: str
    recipe: str
    classes: tuple[str, ...]
    is_original: bool | None


def _find_release(config: RunConfig) -> _ReleaseInfo | None:
    return _read_release(config.init, compute_init_digest(config.init)) if config.init else None


@lru_cache(maxsize=64)
def _read_release(location: str, _digest: str) -> _ReleaseInfo | None:
    weights = read_init_weights(location)
    return (
        _ReleaseInfo(weights.name, weights.recipe, weights.classes, weights.is_original)
        if isinstance(weights, ReleasedCheckpoint)
        else None
    )


def adapt_to_release(config: RunConfig, classes: tuple[str, ...]) -> RunConfig:
    """Return `config` with the class count of its released `init`, for a run of 0 steps.

    Raise InputError if the architecture differs or the release lacks some of `classes`, since no
    training could adapt the weights.
    """
    if not (release := _find_release(config)):
        return config
    actual, expected = (
        _dump_architecture(config.model),
        _dump_architecture(load_config(release.recipe).model),
    )
    if differing_keys := [key for key in expected if actual[key] != expected[key]]:
        problem = f"is {release.name}, whose model.{differing_keys[0]} differs from this row's"
        raise InputError(
            f"{problem}; give this row's file, or use `base: {release.recipe}`", "init"
        )
    if unknown := [name for name in classes if name not in release.classes]:
        joined_names = ", ".join(unknown[:5]) + (", ..." if len(unknown) > 5 else "")
        problem = f"is 0, but {release.name} knows only COCO's classes, and not {joined_names}"
        raise InputError(problem, "train.steps")
    model_update = {"other_classes": len(release.classes) - len(classes) if classes else 0}
    return config.model_copy(update={"model": config.model.model_copy(update=model_update)})


def _dump_architecture(model: ModelConfig) -> dict[str, Any]:
    architecture_keys = {"size", "backbone", "head", "anchors", "torchvision", "detector"}
    settings = model.model_dump(
        include=architecture_keys, exclude={"backbone": _BACKBONE_INIT_KEYS}
    )
    return settings | {"neck": [stage.model_dump() for stage in model.stages.values()]}


def describe_released_weights(config: RunConfig) -> str | None:
    """Return the caveat of a run whose `init` is a released checkpoint, or None."""
    if not (release := _find_release(config)):
        return None
    subject = "Training starts from" if config.train.length else "The scores are those of"
    return f"{subject} {_ORIGIN_DESCRIPTIONS[release.is_original].format(release.name)}"


def find_caffe_vgg_keys(study: Study) -> tuple[str, ...]:
    """Return the keys that select Caffe's VGG-16 weights, which are no departure from a paper."""
    if not study.spec.table.published:
        return ()
    keys = []
    for key, value, _ in (*study.study_overrides, *study.common_settings):
        if key.endswith("model.backbone.weights") and Path(str(value)).is_file():
            with suppress(InputError):  # the weights of another backbone
                if convert_vgg_checkpoint(read_weights(value), None, rescale_fc=False).is_caffe:
                    keys.append(key)
    return tuple(keys)
