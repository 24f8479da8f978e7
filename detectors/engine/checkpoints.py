"""Content-addressed checkpoints, which all runs with a common training prefix can use."""

import logging
import re
import zlib
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

from detectors.base.storage import Location
from detectors.engine.run_ids import CheckpointChain

_FILE_NAME_PATTERN = re.compile(r"(\w+)-(\d+)-([0-9a-f]{8})(\.rolling)?\.safetensors")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    """The fields of a checkpoint's file name.

    A rolling checkpoint is only for crash recovery, and is deleted once later ones replace it.
    """

    segment_id: str
    step: int
    checksum: int
    is_rolling: bool

    @property
    def file_name(self) -> str:
        """The name of the checkpoint's file."""
        suffix = ".rolling" if self.is_rolling else ""
        return f"{self.segment_id}-{self.step}-{self.checksum:08x}{suffix}.safetensors"

    def matches_checksum(self, content: bytes) -> bool:
        """Return whether the CRC-32 of `content` equals `checksum`."""
        return zlib.crc32(content) == self.checksum

    @classmethod
    def from_file_name(cls, file_name: str) -> Self | None:
        """Parse `file_name`, or return None if it does not name a checkpoint."""
        match = _FILE_NAME_PATTERN.fullmatch(file_name)
        return cls(match[1], int(match[2]), int(match[3], 16), bool(match[4])) if match else None


class CheckpointStore:
    """The checkpoints of one checkpoint chain, in a directory shared by runs with its base id."""

    def __init__(self, root: Location, chain: CheckpointChain) -> None:
        self.directory, self.chain = root / chain.base_id, chain

    def list_checkpoints(self) -> list[Checkpoint]:
        """Return the stored checkpoints that belong to `chain`, latest step first."""
        parsed = filter(None, map(Checkpoint.from_file_name, self.directory.list_names()))
        in_chain = [c for c in parsed if self.chain.contains_checkpoint(c.segment_id, c.step)]
        return sorted(in_chain, key=lambda checkpoint: -checkpoint.step)

    def read_latest(self, max_step: int) -> tuple[int, bytes] | None:
        """Return the step and content of the latest valid checkpoint up to `max_step`, or None.

        Corrupt checkpoints are deleted.
        """
        for checkpoint in self.list_checkpoints():
            if checkpoint.step > max_step:
                continue
            file = self.directory / checkpoint.file_name
            try:
                content = file.read_bytes()
            except FileNotFoundError:
                if checkpoint in self.list_checkpoints():
                    continue
                # Another run has just replaced or pinned it, so list the directory again.
                return self.read_latest(max_step)
            if checkpoint.matches_checksum(content):
                return checkpoint.step, content
            _log.warning("checkpoint %s is damaged; using the one before it", file)
            file.remove()
        return None

    def pin_checkpoint(self, step: int) -> None:
        """Make the rolling checkpoint at `step` permanent."""
        for checkpoint in self.list_checkpoints():
            if checkpoint.step == step and checkpoint.is_rolling:
                names = (checkpoint.file_name, replace(checkpoint, is_rolling=False).file_name)
                with suppress(FileNotFoundError):
                    self.directory.filesystem.move(
                        *((self.directory / name).path for name in names)
                    )

    def write_checkpoint(self, step: int, content: bytes, *, is_rolling: bool) -> None:
        """Write `content` as the checkpoint at `step`, and delete obsolete rolling checkpoints."""
        new_checkpoint = Checkpoint(
            self.chain.get_segment_id(step), step, zlib.crc32(content), is_rolling
        )
        (self.directory / new_checkpoint.file_name).write_bytes(content)
        # Until the final step, one earlier checkpoint is retained in case this one is corrupt.
        earlier = [c for c in self.list_checkpoints() if c.step < step]
        for checkpoint in earlier[0 if step == self.chain.steps else 1 :]:
            if checkpoint.is_rolling:
                (self.directory / checkpoint.file_name).remove()
