"""The training loop with checkpointing."""

import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import safetensors.torch
from torch import Tensor

from detectors.engine.checkpoints import CheckpointStore
from detectors.engine.trainer import LOSS_CHECK_INTERVAL, Trainer
from detectors.ops import distributed


def load_checkpoint(
    checkpoints: CheckpointStore, max_step: int
) -> tuple[int, dict[str, Tensor]] | None:
    """Return the step and state of the latest checkpoint up to `max_step`, or None.

    Every rank must call this.
    """
    latest = distributed.broadcast_from_rank_zero(
        checkpoints.read_latest(max_step) if distributed.get_rank() == 0 else None
    )
    if latest is None:
        return None
    step, content = latest
    return step, safetensors.torch.load(content)


def train_with_checkpoints(
    trainer: Trainer,
    checkpoints: CheckpointStore,
    end_step: int,
    branch_steps: Collection[int] = (),
    before_saving: Callable[[], None] = lambda: None,
) -> Iterator[int]:
    """Train up to `end_step`, and yield the step count after each step.

    Permanent checkpoints are written at `end_step`, at `branch_steps`, and at each schedule
    segment's end, where other schedules are likely to branch. `before_saving` is called before each
    checkpoint: on every rank if the run has plugins, and otherwise on rank 0.
    """
    train = trainer.config.train
    pinned_steps = {
        *branch_steps,
        *(segment.end for segment in checkpoints.chain.segments),
        end_step,
    }
    last_save_time = time.monotonic()
    pending_write: Future | None = None
    needs_all_ranks = trainer.plugin_state.is_needed and distributed.get_world_size() > 1

    with ThreadPoolExecutor(max_workers=1) as writer:
        for step in trainer.train_until(end_step):
            if pending_write and pending_write.done():
                pending_write.result()
            is_scheduled = step in pinned_steps or step % (train.checkpoint_every or end_step) == 0
            if is_scheduled:
                trainer.check_weights()
            is_overdue = time.monotonic() - last_save_time > train.checkpoint_seconds
            if needs_all_ranks:
                is_overdue = (
                    step % LOSS_CHECK_INTERVAL == 0
                    and distributed.broadcast_from_rank_zero(is_overdue)
                )
            # The trainer detects a NaN only at its next check, and a checkpoint must not hold one.
            if (needs_all_ranks or distributed.get_rank() == 0) and (
                is_scheduled or (is_overdue and trainer.is_finite())
            ):
                state = trainer.get_state()
                before_saving()
                if pending_write:
                    pending_write.result()
                if distributed.get_rank() == 0:
                    # In the writer thread this would still hold the GIL, and allocate more memory.
                    content, is_rolling = safetensors.torch.save(state), step not in pinned_steps
                    pending_write = writer.submit(
                        checkpoints.write_checkpoint, step, content, is_rolling=is_rolling
                    )
                last_save_time = time.monotonic()
            yield step
        if pending_write:
            pending_write.result()
