"""Reference implementation of the papers' geometric augmentation, on normalized boxes."""

import math

MIN_IOUS = (0.1, 0.3, 0.5, 0.7, 0.9, 0)


def compute_iou(first, second):
    """Return the IoU of two boxes."""
    width = max(0, min(first[2], second[2]) - max(first[0], second[0]))
    height = max(0, min(first[3], second[3]) - max(first[1], second[1]))
    areas = (first[2] - first[0]) * (first[3] - first[1]) + (second[2] - second[0]) * (
        second[3] - second[1]
    )
    return width * height / (areas - width * height)


def is_centre_inside(box, window):
    """Return whether the centre of `box` is strictly inside `window`."""
    x, y = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
    return window[0] < x < window[2] and window[1] < y < window[3]


def project_to_window(window, boxes):
    """Return `boxes`, clipped, as fractions of `window`."""
    sides = (window[2] - window[0], window[3] - window[1])
    return [
        [min(max((value - window[i % 2]) / sides[i % 2], 0), 1) for i, value in enumerate(box)]
        for box in boxes
    ]


def sample_window(scale, ratio, rng):
    """Return a random window of the unit square. A window larger than the square contains it."""
    width, height = scale * math.sqrt(ratio), scale / math.sqrt(ratio)
    left, top = rng.uniform(0, 1 - width), rng.uniform(0, 1 - height)
    return left, top, left + width, top + height


def crop_boxes(window, boxes):
    """Return the boxes whose centres are in `window`, in its coordinates."""
    return project_to_window(window, [box for box in boxes if is_centre_inside(box, window)])


def mirror_randomly(boxes, rng):
    """Flip `boxes` horizontally with probability 0.5."""
    return [[1 - b[2], b[1], 1 - b[0], b[3]] for b in boxes] if rng.random() < 0.5 else boxes


def augment_ssd(boxes, rng):
    """Apply SSD's expansion, crop and flip to `boxes`."""
    if rng.random() < 0.5:
        boxes = project_to_window(sample_window(rng.uniform(1, 4), 1, rng), boxes)
    windows = [(0, 0, 1, 1)]
    for min_iou in MIN_IOUS:
        for _ in range(50):
            scale = rng.uniform(0.3, 1)
            ratio = min(max(rng.uniform(0.5, 2), scale**2), 1 / scale**2)
            window = sample_window(scale, ratio, rng)
            if any(compute_iou(window, box) >= min_iou for box in boxes):
                windows.append(window)
                break
    return mirror_randomly(crop_boxes(rng.choice(windows), boxes), rng)


def crop_lrf(boxes, rng):
    """Apply LRF-Net's random crop to `boxes`."""
    while (min_iou := rng.choice([None, *MIN_IOUS])) is not None:
        for _ in range(50):
            scale = rng.uniform(0.3, 1)
            window = sample_window(scale, rng.uniform(max(0.5, scale**2), min(2, scale**-2)), rng)
            if all(compute_iou(window, box) >= min_iou for box in boxes) and crop_boxes(
                window, boxes
            ):
                return crop_boxes(window, boxes)
    return boxes


def augment_lrf(boxes, rng):
    """Apply LRF-Net's crop, expansion and flip, and drop boxes with a side of at most 0.01."""
    boxes = crop_lrf(boxes, rng)
    if rng.random() < 0.6:
        scale = rng.uniform(1, 4)
        ratio = rng.uniform(max(0.5, scale**-2), min(2, scale**2))
        boxes = project_to_window(sample_window(scale, ratio, rng), boxes)
    return [b for b in mirror_randomly(boxes, rng) if min(b[2] - b[0], b[3] - b[1]) > 0.01]
