"""Decode and encode video with FFmpeg. Python opens the files, so any path works."""

import heapq
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from detectors.base.errors import InputError, translate_os_errors
from detectors.base.files import replace_atomically

_DEFAULT_FRAME_RATE = Fraction(25)
_REORDER_WINDOW = 8  # frames
_OUTPUT_TIME_BASE = Fraction(1, 60_000)  # MPEG-4 allows denominators up to 65,535
_INPUT_OPTIONS = {
    # Read an AVI through its index. Counting its chunks would renumber all after a damaged one.
    "fflags": "+sortdts",
    "protocol_whitelist": "none",  # a playlist must not open other files or URLs
}


class Frame(NamedTuple):
    """A decoded frame, with its index in the video and its time in seconds."""

    frame_index: int
    seconds: float
    pixels: NDArray[np.uint8]  # RGB, upright


@dataclass(frozen=True)
class Timeline:
    """The frames that a file's packets describe, whether or not they can be decoded."""

    timestamps: NDArray[np.int64]  # ascending, in units of `time_base`
    frame_indices: NDArray[np.int64]
    time_base: Fraction
    frame_rate: Fraction
    stated_seconds: float  # 0 if the file states no duration


@contextmanager
def _open_video(file: Path) -> Iterator[InputContainer]:
    with translate_os_errors("read", file):
        if not file.stat().st_size:
            raise InputError("is damaged: the file is empty", source=file)
        stream = file.open("rb")
    try:
        with stream, av.open(stream, "r", container_options=_INPUT_OPTIONS) as container:
            if not container.streams.video:
                raise InputError("has no video stream", source=file)
            yield container
    except av.FFmpegError as error:
        message = f"is damaged, or is not a video that FFmpeg can decode: {error.strerror}"
        raise InputError(message, source=file) from None


def _read_packets(container: InputContainer) -> Iterator[av.Packet]:
    """Stop at damage that the demuxer cannot skip."""
    with suppress(av.FFmpegError):
        yield from (packet for packet in container.demux(video=0) if packet.size)


def read_timeline(file: Path) -> Timeline:
    """Return the timestamps and frame indices of the video `file`, without decoding it."""
    with _open_video(file) as container:
        stream = container.streams.video[0]
        packets = [
            (p.dts if p.pts is None else p.pts, p.is_discard) for p in _read_packets(container)
        ]
        times = [time for time, is_discarded in packets if time is not None and not is_discarded]
        timestamps = np.sort(np.array(times, np.int64))
        rate = stream.average_rate or stream.guessed_rate or _DEFAULT_FRAME_RATE
        time_base, frame_rate = (
            Fraction(value.numerator, value.denominator) for value in (stream.time_base or 1, rate)
        )
        stated_seconds = float((stream.duration or 0) * time_base)
        if not stated_seconds and len(container.streams) == 1:  # audio may outlast the video
            stated_seconds = (container.duration or 0) / av.time_base
        has_all_packets = stream.frames == len(packets)
    intervals = np.diff(timestamps)
    lost_counts = np.zeros(len(intervals) + 1, np.int64)  # before each packet
    if not has_all_packets and len(intervals) and np.median(intervals) > 0:
        # At a constant frame rate, a gap in the timestamps is a run of lost packets.
        is_regular = np.abs(intervals / np.median(intervals) - 1) < 0.25
        if is_regular.mean() >= 0.8:
            steps = np.round(intervals / intervals[is_regular].mean()).astype(np.int64)
            lost_counts[1:] = (steps - 1).cumsum()
            # MPEG streams interpolate timestamps: a gap that a later repeat cancels is no loss.
            lost_counts = np.minimum.accumulate(lost_counts[::-1])[::-1].clip(0)
    frame_indices = np.arange(len(lost_counts)) + lost_counts
    return Timeline(timestamps, frame_indices, time_base, frame_rate, stated_seconds)


def read_frames(file: Path, timeline: Timeline) -> Generator[Frame, None, None]:
    """Yield the frames that can be decoded. Lost frames leave gaps in the indices."""
    index, seconds = -1, -1 / timeline.frame_rate
    with _open_video(file) as container:
        for timestamp, frame in _sort_timestamps(_decode_frames(container)):
            index += 1
            if timestamp is None or not len(timeline.timestamps):
                seconds += 1 / timeline.frame_rate
            else:
                position = np.searchsorted(timeline.timestamps[:-1], timestamp)
                index = max(index, int(timeline.frame_indices[position]))
                seconds = (timestamp - int(timeline.timestamps[0])) * timeline.time_base
            pixels = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
            yield Frame(index, round(float(seconds), 6), np.ascontiguousarray(pixels, np.uint8))


def _decode_frames(container: InputContainer) -> Iterator[av.VideoFrame]:
    stream = container.streams.video[0]
    for packet in _read_packets(container):
        with suppress(av.FFmpegError):  # a damaged packet
            yield from stream.decode(packet)
    with suppress(av.FFmpegError):
        yield from stream.decode(None)


def _sort_timestamps(frames: Iterator[av.VideoFrame]) -> Iterator[tuple[int | None, av.VideoFrame]]:
    """Frames come in display order, but an AVI's B-frames have timestamps in decoding order."""
    pending: deque[av.VideoFrame] = deque()
    timestamps: list[int] = []

    def pop_frame() -> tuple[int | None, av.VideoFrame]:
        frame = pending.popleft()
        return None if frame.pts is None else heapq.heappop(timestamps), frame

    for frame in frames:
        pending.append(frame)
        if frame.pts is not None:
            heapq.heappush(timestamps, frame.pts)
        if len(pending) > _REORDER_WINDOW:
            yield pop_frame()
    while pending:
        yield pop_frame()


@contextmanager
def open_writer(
    file: Path, frame_rate: Fraction, size: tuple[int, int]
) -> Iterator[Callable[[float, NDArray[np.uint8]], None]]:
    """Yield a function that appends RGB pixels, at a time in seconds, to an MPEG-4 file."""
    duration = max(1, round(1 / (frame_rate * _OUTPUT_TIME_BASE)))
    last_timestamp = -1

    def mux_frame(frame: av.VideoFrame | None) -> None:
        for packet in stream.encode(frame):
            packet.duration = duration
            container.mux(packet)

    def write_frame(seconds: float, pixels: NDArray[np.uint8]) -> None:
        nonlocal last_timestamp
        frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
        last_timestamp = max(last_timestamp + 1, round(seconds / _OUTPUT_TIME_BASE))
        frame.pts, frame.time_base = last_timestamp, _OUTPUT_TIME_BASE
        mux_frame(frame)

    try:
        with (
            replace_atomically(file) as temp_path,
            temp_path.open("wb") as output,
            av.open(output, "w", format="mp4") as container,
        ):
            stream = container.add_stream("mpeg4", frame_rate, options={"qmin": "2", "qmax": "3"})
            encoder = stream.codec_context
            encoder.width, encoder.height = size
            encoder.time_base = _OUTPUT_TIME_BASE
            yield write_frame
            mux_frame(None)
    except av.FFmpegError as error:
        message = f"cannot be written as MPEG-4 ({error.strerror}); add --no-draw"
        raise InputError(message, source=file) from None
