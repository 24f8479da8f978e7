"""torchvision's SSD, used as its docs and its detection reference scripts use it."""

from collections import OrderedDict
from collections.abc import Callable, Generator
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler
from torchvision import tv_tensors
from torchvision.datasets import VOCDetection
from torchvision.models import resnet18
from torchvision.models.detection import ssd300_vgg16
from torchvision.models.detection.anchor_utils import DefaultBoxGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.ssd import SSD
from torchvision.ops import Conv2dNormActivation, box_convert, box_iou
from torchvision.transforms import v2

MEAN_COLOUR = (123, 117, 104)
SSD300_GRIDS = (38, 19, 10, 5, 3, 1)
SMALL_SCALES = [0.078, 0.156, 0.313, 0.625, 1.25]

Target = dict[str, Tensor]


def build_ssd_preset() -> v2.Compose:
    """Return the SSD augmentation preset of torchvision's reference scripts."""
    return v2.Compose(
        [
            v2.RandomPhotometricDistort(),
            v2.RandomZoomOut(fill=list(MEAN_COLOUR)),
            v2.RandomIoUCrop(),
            v2.RandomHorizontalFlip(),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.SanitizeBoundingBoxes(),
            v2.ToPureTensor(),
        ]
    )


def build_ssd300_anchors() -> Tensor:
    """Return SSD300's anchors (8732, 4): cx, cy, w, h as fractions of the input."""
    generator = DefaultBoxGenerator(
        [[2], [2, 3], [2, 3], [2, 3], [2], [2]],
        scales=[0.1, 0.2, 0.37, 0.54, 0.71, 0.88, 1.05],
        steps=[8, 16, 32, 64, 100, 300],
    )
    images = ImageList(torch.empty(1, 3, 300, 300), [(300, 300)])
    (boxes,) = generator(images, [torch.empty(1, 1, side, side) for side in SSD300_GRIDS])
    return box_convert(boxes / 300, "xyxy", "cxcywh")


class SsdReference:
    """torchvision's SSD loss and post-processing on given outputs, with boxes as fractions."""

    def __init__(self, anchors: Tensor) -> None:
        self.anchors = box_convert(anchors, "cxcywh", "xyxy")
        self.ssd = SSD(nn.Identity(), DefaultBoxGenerator([[2]]), (1, 1), 0, head=nn.Identity())

    def match_anchors(self, boxes: Tensor) -> Tensor:
        """Return each anchor's index (N,) in `boxes` (n, 4), or -1 for the background."""
        if not len(boxes):
            return torch.full((len(self.anchors),), -1)
        return self.ssd.proposal_matcher(box_iou(boxes, self.anchors))

    def compute_loss(
        self, offsets: Tensor, logits: Tensor, targets: list[Target]
    ) -> dict[str, Tensor]:
        """Return the mean loss terms for `offsets` (B, N, 4) and `logits` (B, N, classes + 1)."""
        matched = [self.match_anchors(target["boxes"]) for target in targets]
        outputs = {"bbox_regression": offsets, "cls_logits": logits}
        return self.ssd.compute_loss(targets, outputs, [self.anchors] * len(targets), matched)

    def compute_detections(self, offsets: Tensor, logits: Tensor) -> list[Target]:
        """Return each image's `boxes`, `scores` and `labels` after NMS."""
        outputs = {"bbox_regression": offsets, "cls_logits": logits}
        count = len(logits)
        return self.ssd.postprocess_detections(outputs, [self.anchors] * count, [(1, 1)] * count)


def convert_targets(boxes: Tensor, labels: Tensor) -> list[Target]:
    """Convert padded `boxes` (B, M, 4) and `labels` (B, M) to targets, with 0 as background."""
    return [
        {"boxes": image_boxes[image_labels >= 0], "labels": image_labels[image_labels >= 0] + 1}
        for image_boxes, image_labels in zip(boxes, labels, strict=True)
    ]


class VocSamples(torch.utils.data.Dataset):
    """The training images of `root`/VOCdevkit/VOC2012, augmented with the SSD preset.

    The annotations are parsed once, as in the reference scripts' COCO reader.
    """

    def __init__(self, root: Path, classes: tuple[str, ...], split: str = "train") -> None:
        voc = VOCDetection(root, "2012", split)
        self.files, self.preset = voc.images, build_ssd_preset()
        self.objects = [voc[i][1]["annotation"]["object"] for i in range(len(voc))]
        self.classes = classes

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, Target]:
        image = Image.open(self.files[index]).convert("RGB")
        objects, sides = self.objects[index], ("xmin", "ymin", "xmax", "ymax")
        corners = torch.tensor([[float(o["bndbox"][side]) for side in sides] for o in objects])
        corners[:, :2] -= 1
        boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=image.size[::-1])
        labels = torch.tensor([self.classes.index(o["name"]) + 1 for o in objects])
        return self.preset(image, {"boxes": boxes, "labels": labels})


class _ResNet18Levels(nn.Module):
    out_channels = (128, 256, 512, 256)

    def __init__(self) -> None:
        super().__init__()
        net = resnet18()
        first_stage = nn.Sequential(
            net.conv1, net.bn1, net.relu, net.maxpool, net.layer1, net.layer2
        )
        extra = nn.Sequential(
            Conv2dNormActivation(512, 128, 1), Conv2dNormActivation(128, 256, 3, 2)
        )
        self.stages = nn.ModuleList([first_stage, net.layer3, net.layer4, extra])

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        levels = OrderedDict()
        for index, stage in enumerate(self.stages):
            levels[str(index)] = features = stage(features)
        return levels


def build_small_ssd(class_count: int) -> SSD:
    """Return the network of the `small` recipe, with random weights."""
    anchors = DefaultBoxGenerator([[2, 3]] * 4, scales=SMALL_SCALES)
    return SSD(_ResNet18Levels(), anchors, (224, 224), class_count + 1)


def build_ssd300(class_count: int) -> SSD:
    """Return torchvision's SSD300-VGG16, with random weights."""
    return ssd300_vgg16(weights_backbone=None, num_classes=class_count + 1)


def train_model(
    model: SSD,
    samples: VocSamples,
    batch_size: int,
    get_lr: Callable[[int], float],
    mixed_precision: bool,
    clip_norm: float | None = None,
) -> Generator[float, None, None]:
    """Run the reference training loop, and yield each step's loss.

    As in detsweep, spare cores load images for a GPU, and a CPU run has no loader processes.
    """
    device = next(model.parameters()).device
    worker_count = torch.get_num_threads() - 1 if device.type == "cuda" else 0
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=5e-4)
    sampler = RandomSampler(samples, num_samples=2**31)
    loader = DataLoader(
        samples, batch_size, sampler=sampler, num_workers=worker_count, collate_fn=list
    )
    needs_fp16 = device.type == "cuda" and not torch.cuda.is_bf16_supported(
        including_emulation=False
    )
    scaler = torch.amp.GradScaler(device.type, enabled=mixed_precision and needs_fp16)
    model.train()
    for step, pairs in enumerate(loader):
        images = [image.to(device) for image, _ in pairs]
        targets = [{key: value.to(device) for key, value in target.items()} for _, target in pairs]
        with torch.autocast(
            device.type, torch.float16 if needs_fp16 else torch.bfloat16, enabled=mixed_precision
        ):
            terms = model(images, targets)
        loss = terms["classification"] + terms["bbox_regression"]
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        if clip_norm:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        optimizer.param_groups[0]["lr"] = get_lr(step)
        scaler.step(optimizer)
        scaler.update()
        yield loss.item()


@torch.inference_mode()
def predict_files(model: SSD, files: list[Path], batch_size: int = 16) -> list[Target]:
    """Return the detections of `model` on each image in `files`."""
    transform = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.ToPureTensor()])
    model.eval()
    detections = []
    for start_index in range(0, len(files), batch_size):
        detections += model(
            [
                transform(Image.open(f).convert("RGB"))
                for f in files[start_index : start_index + batch_size]
            ]
        )
    return detections
