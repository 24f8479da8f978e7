"""Training on a CPU: the loss alone, then complete steps from JPEG files to the optimizer."""

from collections.abc import Iterator

import torch

from benchmarks.cases import Case
from benchmarks.networks import (
    CPU,
    DISPLAY_NAMES,
    build_peer_model,
    build_untrained_config,
    describe_precision,
)
from benchmarks.peers import torchvision_ssd
from benchmarks.synthetic import (
    COCO_LIKE,
    VOC_LIKE,
    DatasetProfile,
    create_temp_dataset,
    generate_padded_targets,
    generate_untrained_outputs,
)
from benchmarks.throughput import create_step_runner, measure_throughput
from detectors.data.dataset import read_ground_truth
from detectors.engine.trainer import Trainer
from detectors.models.ssd.loss import MultiboxLoss


def measure_cases() -> Iterator[Case]:
    """Yield the loss and training step cases."""
    yield measure_loss(VOC_LIKE, 32)
    yield measure_loss(COCO_LIKE, 32)
    yield from measure_training_steps("small", batch_size=8, steps=4)
    yield from measure_training_steps("ssd300", batch_size=8, steps=1)


def measure_loss(profile: DatasetProfile, batch_size: int) -> Case:
    """Time matching, negative mining, and the forward and backward pass, on SSD300's anchors."""
    anchors = torchvision_ssd.build_ssd300_anchors()
    offsets, logits = (
        t.requires_grad_() for t in generate_untrained_outputs(profile, anchors, batch_size)
    )
    boxes, labels = generate_padded_targets(profile, batch_size)
    targets = torchvision_ssd.convert_targets(boxes, labels)
    loss, peer_loss = MultiboxLoss(), torchvision_ssd.SsdReference(anchors).compute_loss

    def run_detsweep() -> None:
        terms, positives = loss(offsets, logits, anchors, boxes, labels)
        torch.autograd.grad(sum(terms.values()) / positives, [offsets, logits])

    def run_peer() -> None:
        terms = peer_loss(offsets, logits, targets)
        torch.autograd.grad(list(terms.values()), [offsets, logits])

    name = f"loss, batch {batch_size}, {profile.class_count + 1} classes"
    return measure_throughput(name, batch_size, run_detsweep, run_peer, 3, repeats=15)


def measure_training_steps(recipe: str, batch_size: int, steps: int) -> Iterator[Case]:
    """Yield training throughput cases against the peer in fp32 and, if native, in bf16."""
    config = build_untrained_config(recipe, batch_size)
    with create_temp_dataset(VOC_LIKE, 64) as root:
        split = read_ground_truth(root / "VOCdevkit", "train")
        trainer = Trainer(config, split, CPU)
        run_detsweep = create_step_runner(trainer.train_until(config.train.length), steps)
        samples = torchvision_ssd.VocSamples(root, split.classes)
        for mixed_precision, title, target in (
            (False, "as it ships", 2),
            (True, "in mixed precision", 1),
        ):
            if mixed_precision and config.train.precision != "bf16":
                continue  # emulated bf16 would only handicap the peer
            model = build_peer_model(recipe, trainer.model, len(split.classes))
            peer_loop = torchvision_ssd.train_model(
                model, samples, batch_size, lambda _: config.train.lr, mixed_precision
            )
            name = f"{DISPLAY_NAMES[recipe]}, batch {batch_size}, peer {title}"
            yield measure_throughput(
                name,
                batch_size * steps,
                run_detsweep,
                create_step_runner(peer_loop, steps),
                target,
                3,
                describe_precision(),
            )
