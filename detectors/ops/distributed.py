"""Collective operations over the workers of one run.

Without a process group, there is one worker.
"""

import torch
import torch.distributed as dist


def get_world_size() -> int:
    """Return the number of workers."""
    return dist.get_world_size() if dist.is_initialized() else 1


def get_rank() -> int:
    """Return this worker's rank."""
    return dist.get_rank() if dist.is_initialized() else 0


def all_reduce_sum(values: torch.Tensor) -> torch.Tensor:
    """Sum `values` over all ranks in place, and return it."""
    if get_world_size() > 1:
        dist.all_reduce(values)
    return values


def broadcast_from_rank_zero[T](value: T) -> T:
    """Return rank 0's `value` on every rank."""
    objects = [value]
    if get_world_size() > 1:
        dist.broadcast_object_list(objects)
    return objects[0]


def all_gather[T](value: T) -> list[T]:
    """Return the `value` of every rank, in rank order."""
    values = [value] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(values, value)
    return values
