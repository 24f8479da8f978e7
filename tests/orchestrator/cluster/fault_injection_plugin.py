"""A loss plugin that tests copy next to a study.

It logs each step, and pauses or fails on request.
"""

import inspect
import os
import socket
import time
import traceback
from pathlib import Path
from typing import Literal

import torch
from torch import nn

from detectors.models.ssd.loss import PARTS
from detectors.ops import distributed


def _find_trainer():
    """Return the `Trainer` on the call stack, or None outside a training job, as in a dry run."""
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    if not any(frame.f_code.co_name == "execute_job" for frame in frames):
        return None
    callers = (frame.f_locals.get("self") for frame in frames)
    return next((caller for caller in callers if type(caller).__name__ == "Trainer"), None)


class FaultInjectionLoss(nn.Module):
    """The multibox loss, plus `fault` and the breakpoints in the directory `control`."""

    def __init__(self, *, control: str, fault: Literal["none", "raise", "memory"] = "none"):
        super().__init__()
        self.control, self.fault, self.loss = Path(control), fault, PARTS["multibox"]()

    def forward(self, *arguments):
        if self.control.exists() and (trainer := _find_trainer()):
            self._inject_fault(trainer)
        return self.loss(*arguments)

    def _inject_fault(self, trainer):
        key = f"{trainer.config.seed}-{trainer.step}-{distributed.get_rank()}"
        if distributed.get_rank() == 0:
            with (self.control / "steps").open("a") as log:
                log.write(f"{self.fault} {trainer.config.seed} {trainer.step}\n")
        if self.fault == "raise":
            raise ValueError("this variant is broken")
        if self.fault == "memory":
            torch.empty(2**60, dtype=torch.uint8)
        request_file, paused_file = self.control / f"hold-{key}", self.control / f"held-{key}"
        if request_file.exists():
            request_file.write_text(f"{socket.gethostname()} {os.getpid()}")
            request_file.rename(paused_file)
            while paused_file.exists():
                time.sleep(0.05)
