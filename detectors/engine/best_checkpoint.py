"""Tracking the weights with the best validation score, for `train.keep_best`."""

from collections.abc import Callable

import torch
from torch import Tensor

from detectors.config.run import RunConfig
from detectors.data.split import Split
from detectors.engine.detect import detect_split
from detectors.engine.model_artifact import ModelArtifact
from detectors.evaluation.protocols import METRICS
from detectors.evaluation.scoring import score
from detectors.models.detector import Detector
from detectors.ops.tensors import copy_module, select_by_prefix
from detectors.plugins import PluginState


class BestCheckpointTracker:
    """Holds the best weights so far.

    Every rank must call its methods. The later step wins a tie.
    """

    def __init__(self, config: RunConfig, split: Split, on_batch: Callable[[], None]) -> None:
        self._config, self._split, self._on_batch = config, split, on_batch
        self._tensors: dict[str, Tensor] = {}
        self._step, self._score = 0, -1.0

    def update_best(self, detector: Detector, step: int, plugin_state: PluginState) -> None:
        """Score `detector` on the validation split, and copy its weights if they are the best."""
        if (new_score := self._score_detector(detector)) >= self._score:
            self._tensors = ModelArtifact(detector, self._config, ()).dump_tensors(plugin_state)
            self._step, self._score = step, new_score

    def select_final_weights(self, detector: Detector, step: int) -> tuple[Detector, int]:
        """Return the better of the best weights and the final `detector`, with its step.

        The final step's score is not recorded, since a longer run would not have evaluated that
        step.
        """
        is_unscored = step % self._config.train.keep_best != 0
        if not self._tensors or (is_unscored and self._score_detector(detector) >= self._score):
            return detector, step
        best = ModelArtifact(copy_module(detector), self._config, ())
        best.load_state(self._tensors)
        return best.detector, self._step

    def _score_detector(self, detector: Detector) -> float:
        detections = detect_split(detector, self._split, self._config, self._on_batch)
        protocol, backend = str(self._config.eval.protocol), self._config.eval.coco_backend
        scores = score(self._split, detections, protocol, coco_backend=backend)
        return scores.metrics[METRICS[protocol][0]] or 0.0

    def get_state(self) -> dict[str, Tensor]:
        """Return the best weights, their step and their score, as tensors for a checkpoint."""
        weights = {f"weights/{name}": value for name, value in self._tensors.items()}
        return weights | {"at": torch.tensor([self._step, self._score], dtype=torch.float64)}

    def load_state(self, state: dict[str, Tensor]) -> None:
        """Restore the result of `get_state`."""
        step, self._score = state["at"].tolist()
        self._step, self._tensors = int(step), select_by_prefix("weights/", state)
