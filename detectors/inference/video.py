"""Prediction on a video. Only one batch of frames is in memory at a time."""

import json
import logging
from contextlib import ExitStack, closing
from itertools import batched, chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from detectors.base.errors import InputError
from detectors.base.files import replace_atomically
from detectors.inference.video_io import open_writer, read_frames, read_timeline

if TYPE_CHECKING:
    from detectors.inference.predict import TrainedDetector

_BATCH_SIZE = 8
_MIN_DURATION_FRACTION = 0.95  # of the duration that a file states, which may be an estimate
_log = logging.getLogger(__name__)


def predict_video(
    detector: "TrainedDetector",
    file: Path,
    jsonl_path: Path,
    drawn_video_path: Path | None,
    min_score: float | None,
    draw_score: float,
) -> dict[str, Any]:
    """Write a JSON line per frame of `file`, and return its width, height, frame count and fps.

    If `drawn_video_path` is set, a video with the detections above `draw_score` is written there.
    """
    timeline = read_timeline(file)
    with ExitStack() as stack:
        frames = stack.enter_context(closing(read_frames(file, timeline)))
        if (first := next(frames, None)) is None:
            raise InputError("is damaged: none of its frames can be decoded", source=file)
        height, width = first.pixels.shape[:2]
        temp_path = stack.enter_context(replace_atomically(jsonl_path))
        jsonl_file = stack.enter_context(temp_path.open("w", encoding="utf-8"))
        write_frame = None
        if drawn_video_path:
            write_frame = stack.enter_context(
                open_writer(drawn_video_path, timeline.frame_rate, (width, height))
            )
        frame_count = 0
        for batch in batched(chain([first], frames), _BATCH_SIZE):
            predictions = detector.predict([frame.pixels for frame in batch], min_score)
            for (index, seconds, pixels), prediction in zip(batch, predictions, strict=True):
                line = {"frame": index, "seconds": seconds, "detections": prediction.records()}
                print(json.dumps(line), file=jsonl_file)
                if write_frame:
                    write_frame(seconds, np.asarray(prediction.above(draw_score).drawn_on(pixels)))
                frame_count += 1
    total_count = max(index, int(timeline.frame_indices[-1])) + 1
    if missing_count := total_count - frame_count:
        _log.warning(f"{file}: {missing_count:,} of {total_count:,} frames are damaged or missing")
    end_seconds = seconds + float(1 / timeline.frame_rate)
    if end_seconds < _MIN_DURATION_FRACTION * timeline.stated_seconds:
        stated_duration = f"{timeline.stated_seconds:.2f}"
        _log.warning(
            f"{file} states a duration of {stated_duration} s, but ends after {end_seconds:.2f} s"
        )
    return {
        "width": width,
        "height": height,
        "frames": frame_count,
        "fps": float(timeline.frame_rate),
    }
