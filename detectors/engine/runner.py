"""Training, saving and scoring a run, shared by the workers and `python -m detectors`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch

from detectors.config.run import RunConfig
from detectors.data.dataset import Dataset
from detectors.engine.best_checkpoint import BestCheckpointTracker
from detectors.engine.checkpoints import CheckpointStore
from detectors.engine.detect import detect_split
from detectors.engine.fit import load_checkpoint, train_with_checkpoints
from detectors.engine.model_artifact import ModelArtifact
from detectors.engine.trainer import Trainer
from detectors.evaluation.detections import Detections
from detectors.evaluation.scoring import Scores, score_run
from detectors.models.detector import Detector
from detectors.models.transfer import WeightsFile
from detectors.ops import distributed


@dataclass
class EngineRunner(ABC):
    """Trains and scores one run. A subclass stores the results.

    Every rank calls `train_detector` and `score_detector`.
    """

    config: RunConfig
    dataset: Dataset
    device: torch.device
    on_progress: Callable[[], None]  # called after each training step and evaluation batch
    # Called on all ranks before a checkpoint, weights or scores are saved.
    before_saving: Callable[[], None] = lambda: None

    def train_detector(
        self, checkpoints: CheckpointStore, end_step: int, branch_steps: Collection[int] = ()
    ) -> Detector:
        """Train from the latest checkpoint to `end_step`, and return the detector.

        The weights are saved if `end_step` is the run's final step.
        """
        validation_split = self.dataset.val if self.config.train.keep_best else None
        best = (
            BestCheckpointTracker(self.config, validation_split, self.on_progress)
            if validation_split
            else None
        )
        trainer = Trainer(
            self.config,
            self.dataset.train,
            self.device,
            best,
            load_checkpoint(checkpoints, end_step),
        )
        eval_interval = self.config.eval.every
        self.record_progress(trainer, last=False)
        try:
            for step in train_with_checkpoints(
                trainer, checkpoints, end_step, branch_steps, self.before_saving
            ):
                self.on_progress()
                if (
                    eval_interval
                    and step % eval_interval == 0
                    and step < end_step
                    and self.dataset.eval.labelled
                ):
                    self.score_detector(trainer.detector, step)
                self.record_progress(trainer, last=False)
        finally:
            self.record_progress(trainer, last=True)
        detector, step, is_final_step = (
            trainer.detector,
            end_step,
            end_step == self.config.train.length,
        )
        if best and is_final_step:
            detector, step = best.select_final_weights(detector, end_step)
        artifact = ModelArtifact(detector, self.config, self.dataset.classes)
        self.before_saving()
        if is_final_step and distributed.get_rank() == 0:
            self.save_weights(artifact.to_weights_file(trainer.plugin_state), trainer, step)
        return artifact.detector

    def detect_eval_split(self, detector: Detector) -> Detections:
        """Return the detections on the evaluation split, which only rank 0 has in full."""
        detections = detect_split(detector, self.dataset.eval, self.config, self.on_progress)
        self.before_saving()
        return detections

    def score_detector(self, detector: Detector, step: int) -> None:
        """Score `detector` on the evaluation split, and save the scores for `step` on rank 0."""
        ground_truth, is_final_step = self.dataset.eval, step == self.config.train.length
        detections = self.detect_eval_split(detector)
        if distributed.get_rank() == 0:
            scores = Scores({}, {})
            if ground_truth.labelled:
                scores = score_run(
                    ground_truth, detections, self.config.eval, is_final=is_final_step
                )
            self.save_scores(step, scores)

    @abstractmethod
    def record_progress(self, trainer: Trainer, *, last: bool) -> None:
        """Record the state of `trainer`.

        Called on every rank before the first step, after each step, and with `last=True` when
        training ends for any reason.
        """

    @abstractmethod
    def save_weights(self, weights: WeightsFile, trainer: Trainer, step: int) -> None:
        """Save the final `weights`.

        They are from `step`, which `train.keep_best` may have chosen.
        """

    @abstractmethod
    def save_scores(self, step: int, scores: Scores) -> None:
        """Save the `scores` of the weights at `step`."""
