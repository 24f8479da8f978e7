"""Train and score one run without Ray: `python -m detectors CONFIG DIRECTORY`, or under torchrun.

CONFIG is a complete run config in YAML or JSON, such as a stored run's config.json. Repeat the
command to resume from the checkpoints in DIRECTORY.
"""

import argparse
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from detectors.base.errors import InputError
from detectors.base.storage import Location
from detectors.config.components import activate_config_plugins
from detectors.config.run import RunConfig
from detectors.config.yaml_reader import read_yaml
from detectors.data.dataset import open_dataset
from detectors.engine.checkpoints import CheckpointStore
from detectors.engine.loss_history import build_loss_history
from detectors.engine.run_ids import build_checkpoint_chain
from detectors.engine.runner import EngineRunner
from detectors.engine.trainer import DivergenceError, Trainer
from detectors.evaluation.scoring import Scores
from detectors.models.transfer import WeightsFile
from detectors.ops import distributed
from detectors.ops.devices import get_native_precision, select_device


class _DirectoryRunner(EngineRunner):
    """Runner that writes checkpoints, weights and the loss history to one directory."""

    def __init__(self, config: RunConfig, output_directory: Location) -> None:
        device, dataset = select_device(), open_dataset(config.data)
        config = config.resolve_defaults(
            len(dataset.train), get_native_precision(device), dataset.protocol
        )
        super().__init__(config, dataset, device, lambda: None)
        self.output_directory = output_directory

    def run(self) -> None:
        checkpoint_chain = build_checkpoint_chain(
            self.config, self.dataset.train.digest, self.dataset.classes
        )
        checkpoints = CheckpointStore(self.output_directory / "checkpoints", checkpoint_chain)
        self.score_detector(
            self.train_detector(checkpoints, checkpoint_chain.steps), checkpoint_chain.steps
        )

    def record_progress(self, trainer: Trainer, *, last: bool) -> None:
        step, train = trainer.step, self.config.train
        if (
            distributed.get_rank() == 0
            and trainer.steps_trained
            and step % train.log_every == 0
            and not last
        ):
            loss = sum(float(values[step - 1]) for values in trainer.losses.values())
            print(f"step {step} of {train.length}, loss {loss:.4f}", file=sys.stderr)

    def save_weights(self, weights: WeightsFile, trainer: Trainer, step: int) -> None:
        if trainer.best_tracker:
            print(f"saving the best weights, from step {step}", file=sys.stderr)
        weights.write(self.output_directory / "weights.safetensors")
        (self.output_directory / "curve.json").write_json(
            build_loss_history(trainer, has_ended=True)
        )

    def save_scores(self, step: int, scores: Scores) -> None:
        if step < self.config.train.length:
            print(f"step {step}: {json.dumps(scores.metrics)}", file=sys.stderr)
        elif scores.metrics:
            print(json.dumps({"metrics": scores.metrics, "per_class": scores.per_class}))


def main() -> None:
    """Parse the command line, then train and score the run."""
    parser = argparse.ArgumentParser(prog="python -m detectors", description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("directory")
    arguments = parser.parse_args()
    if dist.is_torchelastic_launched():
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    try:
        config = RunConfig.parse(read_yaml(arguments.config))
        with activate_config_plugins(config):
            _DirectoryRunner(config, Location.from_uri(arguments.directory)).run()
    except (InputError, DivergenceError) as error:
        parser.exit(2 if isinstance(error, InputError) else 1, f"error: {error}\n")
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


if __name__ == "__main__":
    main()
