"""Write small datasets in each format, and read them back for comparison."""

import json
import zlib
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np
from PIL import Image

from detectors.config.data import DataConfig
from detectors.data.dataset import open_dataset

WIDTH, HEIGHT = 64, 48

# Image name -> (class, 0-based x1, y1, x2, y2) for each object.
TRAIN = {
    "a": [("dog", (4, 6, 30, 40)), ("cat", (20, 10, 60, 30))],
    "b": [("cat", (0, 0, 16, 12))],
    "c": [],
}
VAL = {"d": [("dog", (8, 8, 40, 44))], "e": [("cat", (32, 12, 64, 48)), ("dog", (2, 2, 10, 12))]}
CLASS_NAMES = ["dog", "cat"]


def write_file(path, content):
    """Write text or bytes to `path`, creating its parent directories, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_images(directory, image_names, suffix=".jpg"):
    """Write a noise image for each name, seeded by that name."""
    for name in image_names:
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        path = directory / f"{name}{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(HEIGHT, WIDTH, 3), dtype=np.uint8)).save(path)


def render_voc_xml(objects, size=(WIDTH, HEIGHT), extra_xml=""):
    """Return the VOC XML of one image with `objects`."""
    lines = ["<annotation>", extra_xml]
    if size:
        lines.append(f"<size><width>{size[0]}</width><height>{size[1]}</height></size>")
    for name, (x1, y1, x2, y2) in objects:
        corners = f"<xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax>"
        lines.append(f"<object><name>{escape(name)}</name><bndbox>{corners}</bndbox></object>")
    return "\n".join([*lines, "</annotation>"])


def write_xml(directory, annotations):
    """Write one VOC XML file per image of `annotations`."""
    for name, objects in annotations.items():
        write_file(directory / f"{name}.xml", render_voc_xml(objects))


def write_voc(root, **splits):
    """Write a VOC dataset with the given `splits`, or with TRAIN and VAL."""
    for split, annotations in (splits or {"train": TRAIN, "val": VAL}).items():
        write_xml(root / "Annotations", annotations)
        write_images(root / "JPEGImages", annotations)
        write_file(
            root / "ImageSets/Main" / f"{split}.txt", "".join(f"{name}\n" for name in annotations)
        )
    return root


def make_coco_content(annotations, names=CLASS_NAMES, index_to_id=lambda position: position + 1):
    """Return `annotations` as a COCO dictionary whose ids come from `index_to_id`."""
    objects = [(image, *item) for image, items in enumerate(annotations.values()) for item in items]
    return {
        "images": [
            {"id": index_to_id(image), "file_name": f"{name}.jpg", "width": WIDTH, "height": HEIGHT}
            for image, name in enumerate(annotations)
        ],
        "annotations": [
            {
                "id": index_to_id(index),
                "image_id": index_to_id(image),
                "category_id": index_to_id(names.index(name)),
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "area": (x2 - x1) * (y2 - y1),
                "iscrowd": 0,
            }
            for index, (image, name, (x1, y1, x2, y2)) in enumerate(objects)
        ],
        "categories": [
            {"id": index_to_id(label), "name": name} for label, name in enumerate(names)
        ],
    }


def write_coco(root, train=None, val=None):
    """Write a COCO dataset from the dictionaries `train` and `val`, or from TRAIN and VAL."""
    for split, content in (
        ("train", train or make_coco_content(TRAIN)),
        ("val", val or make_coco_content(VAL)),
    ):
        write_file(root / f"annotations/instances_{split}2017.json", json.dumps(content))
        write_images(root / f"{split}2017", [Path(i["file_name"]).stem for i in content["images"]])
    return root


def write_yolo_labels(directory, annotations, names=CLASS_NAMES):
    """Write one YOLO label file per image of `annotations`."""
    for image, objects in annotations.items():
        rows = [
            f"{names.index(name)} {(x1 + x2) / 2 / WIDTH} {(y1 + y2) / 2 / HEIGHT} "
            f"{(x2 - x1) / WIDTH} {(y2 - y1) / HEIGHT}\n"
            for name, (x1, y1, x2, y2) in objects
        ]
        write_file(directory / f"{image}.txt", "".join(rows))


def write_yolo(root, train=TRAIN, val=VAL, names=CLASS_NAMES):
    """Write a YOLO dataset with a data.yaml file."""
    for split, annotations in (("train", train), ("val", val)):
        write_images(root / "images" / split, annotations)
        write_yolo_labels(root / "labels" / split, annotations, names)
    names_json = json.dumps(names, ensure_ascii=False)
    write_file(root / "data.yaml", f"train: images/train\nval: images/val\nnames: {names_json}\n")
    return root


def render_csv(annotations):
    """Return CSV in TensorFlow's layout. An image without objects has a row without a box."""
    lines = ["filename,width,height,class,xmin,ymin,xmax,ymax"]
    for image, objects in annotations.items():
        cells = [(name, *box) for name, box in objects] or [[""] * 5]
        lines += [
            ",".join(map(str, [f"{image}.jpg", WIDTH, HEIGHT, *row_cells])) for row_cells in cells
        ]
    return "\n".join(lines) + "\n"


def write_csv(root):
    """Write TRAIN and VAL as a CSV dataset."""
    for split, annotations in (("train", TRAIN), ("val", VAL)):
        write_file(root / split / "_annotations.csv", render_csv(annotations))
        write_images(root / split, annotations)
    return root


def write_visdrone(root):
    """Write TRAIN and VAL as a VisDrone dataset, with dogs as pedestrians and cats as cars."""
    for split, annotations in (("train", TRAIN), ("val", VAL)):
        directory = root / f"VisDrone2019-DET-{split}"
        write_images(directory / "images", annotations)
        for image, objects in annotations.items():
            rows = [
                f"{x1},{y1},{x2 - x1},{y2 - y1},1,{1 if name == 'dog' else 4},0,0\n"
                for name, (x1, y1, x2, y2) in objects
            ]
            write_file(directory / "annotations" / f"{image}.txt", "".join(rows))
    return root


def write_uavdt(root, sequences, frame_count=3):
    """Write a UAVDT dataset. `sequences` maps each name to its split or None.

    Frame f has a box at x = f, and frame 2 has an ignore region.
    """
    annotation_directory = root / "UAV-benchmark-MOTD_v1.0/GT"
    for name, split in sequences.items():
        rows = [
            f"{frame},1,{frame},4,20,10,1,1,{frame % 3 + 1}\n"
            for frame in range(frame_count, 0, -1)
        ]
        write_file(annotation_directory / f"{name}_gt_whole.txt", "".join(rows))
        write_file(annotation_directory / f"{name}_gt.txt", "1,1,0,0,5,5,1,1,-1\n")
        write_file(annotation_directory / f"{name}_gt_ignore.txt", "2,9,40,20,10,8,1,-1,-1\n")
        write_images(
            root / "UAV-benchmark-M", [f"{name}/img{f + 1:06}" for f in range(frame_count)]
        )
        if split:
            write_file(root / "M_attr" / split / f"{name} _attr.txt", "1,0,0,1,0,0,1,0,0,0")
    return root


def get_annotations(split):
    """Return the (class name, box) pairs of each image of `split`, keyed by file stem."""
    annotations = {split.path(image).stem: [] for image in range(len(split))}
    for image, label, box in zip(split.owners(), split.labels, split.boxes.round(6), strict=True):
        annotations[split.path(image).stem].append((split.classes[label], tuple(box.tolist())))
    return annotations


def open_dataset_at(path, **settings):
    """Open the dataset at `path` with the data `settings`."""
    return open_dataset(DataConfig(path=str(path), **settings))
