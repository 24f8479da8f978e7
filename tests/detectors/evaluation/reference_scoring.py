"""Reference implementations of the scoring protocols, which share no code with `detectors`."""

import contextlib
import io

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


def compute_area(box):
    """Return the area of `box`, or 0 if its corners are swapped."""
    return max(0, box[2] - box[0]) * max(0, box[3] - box[1])


def compute_overlap(box, other, is_crowd=False):
    """Return the IoU, or the intersection over the area of `box` if `is_crowd`."""
    intersection = compute_area([*np.maximum(box[:2], other[:2]), *np.minimum(box[2:], other[2:])])
    return intersection / (
        compute_area(box) if is_crowd else compute_area(box) + compute_area(other) - intersection
    )


def drop_ignored_detections(detections, regions):
    """Return the `detections` that are not strictly inside one of `regions`."""
    return [
        (b, score, label)
        for b, score, label in detections
        if not any(b[0] > r[0] and b[1] > r[1] and b[2] < r[2] and b[3] < r[3] for r in regions)
    ]


def compute_class_ap(images, label, protocol):
    """Return the AP of class `label` under a VOC or UAVDT `protocol`, or None without objects."""
    objects = [[(b, flag) for b, k, flag in image[0] if k == label] for image in images]
    detections = [
        (score, i, box)
        for i, (_, rows, regions) in enumerate(images)
        for box, score, k in drop_ignored_detections(rows, regions)
        if k == label
    ]
    positive_count = sum(not flag for image in objects for _, flag in image)
    if not positive_count:
        return None
    matched, outcomes = set(), []
    for _, i, box in sorted(detections, key=lambda row: -row[0]):
        if protocol == "uavdt":
            candidates = [
                (not flag, iou, j)
                for j, (b, flag) in enumerate(objects[i])
                if (iou := compute_overlap(box, b, flag)) >= 0.7 and (flag or (i, j) not in matched)
            ]
            best = max(candidates)[2] if candidates else None
        else:
            ious = [compute_overlap(box, b) for b, _ in objects[i]]
            best = ious.index(max(ious)) if max(ious, default=0) >= 0.5 else None
        if best is None:
            outcomes.append(False)
        elif not objects[i][best][1]:
            outcomes.append((i, best) not in matched)
            matched.add((i, best))
    curve = [(n / positive_count, n / (j + 1)) for j, n in enumerate(np.cumsum(outcomes))]

    def interpolate_precision(recall):
        return max((p for r, p in curve if r >= recall), default=0)

    if protocol == "voc07":
        return np.mean([interpolate_precision(t) for t in np.arange(0, 1.1, 0.1)])
    return np.mean(
        [interpolate_precision(n / positive_count) for n in range(1, positive_count + 1)]
    )


class _IgnorePreservingEval(COCOeval):
    """pycocotools overwrites `ignore` with `iscrowd`; the MATLAB tool does not."""

    def _prepare(self):
        super()._prepare()
        for objects in self._gts.values():
            for entry in objects:
                entry["ignore"] |= entry["other"]


def compute_coco_precision(images, label, ious, ignored_labels=()):
    """Return precision of shape (len(ious), 101, 4 sizes), ignoring objects of `ignored_labels`."""

    def build_coco_index(rows):
        coco = COCO()
        coco.dataset = {
            "images": [{"id": i} for i in range(len(images))],
            "categories": [{"id": 1}],
            "annotations": [
                {"id": n, "image_id": i, "category_id": 1, "area": compute_area(b), **extra_fields}
                | {"bbox": [float(v) for v in (b[0], b[1], b[2] - b[0], b[3] - b[1])]}
                for n, (i, b, extra_fields) in enumerate(rows, 1)
            ],
        }
        coco.createIndex()
        return coco

    objects, detections = [], []
    for i, (annotations, rows, regions) in enumerate(images):
        for box, k, flag in annotations:
            if k == label or k in ignored_labels:
                objects.append((i, box, {"iscrowd": bool(flag), "other": bool(k != label)}))
        detections += [
            (i, b, {"score": score})
            for b, score, k in drop_ignored_detections(rows, regions)
            if k == label
        ]
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = _IgnorePreservingEval(
            build_coco_index(objects), build_coco_index(detections), "bbox"
        )
        evaluation.params.iouThrs, evaluation.params.maxDets = np.array(ious), [100]
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation.eval["precision"][:, :, 0, :, 0]
