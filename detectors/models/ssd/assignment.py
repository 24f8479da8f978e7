"""SSD's matching of anchors to objects.

Every (object, anchor) pair has an int64 key: its float32 IoU in the high 32 bits, and its inverted
position in the low 32 bits. Keys order pairs by IoU, then by earlier object, then by earlier
anchor. So one maximum both selects and identifies a pair, and ties are broken identically on every
device.
"""

import torch
from torch import Tensor

from detectors.ops import cpu_fast_paths
from detectors.ops.boxes import compute_pairwise_iou, convert_to_corners

_POSITION_COUNT = 2**32


def match_anchors(
    anchors: Tensor, boxes: Tensor, object_mask: Tensor, iou_threshold: float
) -> Tensor:
    """Return each anchor's object index (B, N) in `boxes`, or -1 for the background.

    The unmatched object and anchor with the highest positive IoU are paired, repeatedly. Every
    other anchor takes its best object if their IoU reaches `iou_threshold`. `anchors` is (N, 4),
    `boxes` is (B, M, 4), and `object_mask` (B, M) is false for padding.
    """
    implementation = _match_custom_op if torch.compiler.is_compiling() else _match_eagerly
    return implementation(anchors, boxes, object_mask, iou_threshold)


@torch.no_grad()
def _match_eagerly(
    anchors: Tensor, boxes: Tensor, object_mask: Tensor, iou_threshold: float
) -> Tensor:
    (batch_size, max_objects), anchor_count = object_mask.shape, len(anchors)
    # An object loses at most one anchor to each other object, so this many candidates suffice.
    top_count = cpu_fast_paths.compute_upper_bound(
        object_mask.sum(1), min(max_objects, anchor_count)
    )
    rows = cpu_fast_paths.find_covering_rows(object_mask)
    images, row_starts = rows // max_objects, rows % max_objects * anchor_count
    objects = boxes.float().where(object_mask[..., None], 0).flatten(0, 1)[rows]
    anchor_boxes = convert_to_corners(anchors.float()).T.contiguous().T
    inverted_positions = _POSITION_COUNT - 1 - torch.arange(anchor_count, device=anchors.device)

    max_keys = rows.new_zeros(batch_size, anchor_count)
    top_keys = rows.new_empty(len(rows), top_count)
    chunk_size = cpu_fast_paths.get_chunk_row_count(boxes, anchor_count)
    for start in range(0, len(rows), chunk_size):
        chunk = slice(start, start + chunk_size)
        keys = compute_pairwise_iou(objects[chunk], anchor_boxes).view(torch.int32).long()
        keys = keys.bitwise_left_shift_(32).add_(inverted_positions).sub_(row_starts[chunk, None])
        max_keys.scatter_reduce_(0, images[chunk, None].expand_as(keys), keys, "amax")
        top_keys[chunk] = keys.topk(top_count, sorted=False).values

    paired_keys = _match_greedily(top_keys, images, batch_size, anchor_count)
    is_paired = paired_keys > 0
    meets_threshold = (max_keys >> 32).int().view(torch.float32) >= iou_threshold
    return (_decode_position(paired_keys.where(is_paired, max_keys)) // anchor_count).where(
        is_paired | meets_threshold, -1
    )


# A custom op is opaque to the compiler, which would unroll the loop and recompile for each M.
_match_custom_op = torch.library.custom_op("detsweep::match", _match_eagerly, mutates_args=())


@_match_custom_op.register_fake
def _create_fake_output(
    anchors: Tensor, boxes: Tensor, object_mask: Tensor, iou_threshold: float
) -> Tensor:
    return boxes.new_empty(len(boxes), len(anchors), dtype=torch.int64)


def _decode_position(keys: Tensor) -> Tensor:
    return ~keys & (_POSITION_COUNT - 1)


def _match_greedily(top_keys: Tensor, images: Tensor, batch_size: int, anchor_count: int) -> Tensor:
    """Return the key of each anchor's pair (B, N), or 0, from each object's `top_keys` (T, K).

    In each round, every object proposes to its best anchor that holds no higher key. Round r fixes
    at least the r-th greedy pair of each image, so K rounds give the greedy result.
    """
    anchor_indices = images[:, None] * anchor_count + _decode_position(top_keys) % anchor_count
    top_keys = top_keys.where(top_keys >= _POSITION_COUNT, 0)  # exclude pairs with an IoU of 0
    anchor_keys = top_keys.new_zeros(batch_size * anchor_count)
    for _ in range(top_keys.shape[1]):
        proposals, columns = top_keys.max(1, keepdim=True)
        anchor_keys.scatter_reduce_(
            0, anchor_indices.gather(1, columns)[:, 0], proposals[:, 0], "amax"
        )
        top_keys.masked_fill_(top_keys < anchor_keys[anchor_indices], 0)
        if cpu_fast_paths.can_read_values(proposals) and torch.equal(
            top_keys.gather(1, columns), proposals
        ):
            break
    return anchor_keys.view(batch_size, anchor_count)
