"""Find copies of an image that were recompressed, converted to another format or resized."""

import numpy as np
from numpy.typing import NDArray

from detectors.data.images import THUMBNAIL_SIDE, get_thumbnails
from detectors.data.split import Split

SIGNATURE_LENGTH = THUMBNAIL_SIDE**2 + 5

_TOLERANCE = 4  # in grey levels, and in 1/500 of an image's side
_MIN_CONTRAST = 32  # grey levels


def compute_signatures(split: Split) -> NDArray[np.int16]:
    """Return an (N, SIGNATURE_LENGTH) array: each image's thumbnail, box count and mean box.

    The boxes distinguish images that differ only in small objects, such as a fixed camera's frames.
    """
    owners, box_counts = split.owners(), np.diff(split.offsets)
    boxes = (split.boxes / np.tile(split.sizes[owners].clip(1), 2)).clip(0, 1)
    sums = np.column_stack([np.bincount(owners, column, len(split)) for column in boxes.T])
    mean_boxes = 500 * sums / box_counts.clip(1)[:, None]
    scaled_counts = box_counts.clip(max=3000) * 10  # so that they must be equal to match
    return np.column_stack([get_thumbnails(split), mean_boxes.round(), scaled_counts]).astype(
        np.int16
    )


def find_near_duplicates(
    signatures: NDArray[np.int16], candidates: NDArray[np.int16]
) -> NDArray[np.intp]:
    """Return for each of `signatures` the index of a copy in `candidates`, or -1.

    Only an image with boxes and some contrast is distinctive enough to match.
    """
    from scipy.spatial import KDTree

    tree = KDTree(candidates)
    distances, indices = tree.query(signatures, p=np.inf, distance_upper_bound=_TOLERANCE + 0.5)
    has_contrast = np.ptp(signatures[:, : THUMBNAIL_SIDE**2], axis=1) >= _MIN_CONTRAST
    return np.where(np.isfinite(distances) & has_contrast & (signatures[:, -1] > 0), indices, -1)
