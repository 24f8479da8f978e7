"""Each frame's gray level encodes its index. OpenCV reads back what is written."""

import os
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from detectors.base.errors import InputError
from detectors.inference.video_io import open_writer, read_frames, read_timeline

FRAME_COUNT, FRAME_RATE = 40, 25


def make_pixels(index, size=(96, 64)):
    """Return a noisy gray frame whose mean encodes `index`."""
    noise = np.random.default_rng(index).integers(0, 21, (size[1], size[0], 1))
    return (5 * index + noise).astype(np.uint8).repeat(3, axis=2)


def decode_index(pixels):
    """Return the frame index that `make_pixels` encoded in `pixels`."""
    return round((pixels.mean() - 10) / 5)


def write_video(file, codec, timestamps=range(FRAME_COUNT), rotation=0):
    """Encode one frame per timestamp with `codec`, and return `file`."""
    # Matroska's demuxer recovers from damage at the next cluster.
    options = {"cluster_size_limit": "1"} if file.suffix in (".mkv", ".webm") else {}
    with av.open(file, "w", container_options=options) as container:
        quality = {"b": "2M"} if codec == "libvpx" else {"qmin": "2", "qmax": "2"}
        stream = container.add_stream(codec, FRAME_RATE, options=quality)
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.gop_size = 96, 64, 5
        encoder.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for index, timestamp in enumerate(timestamps):
            pixels = make_pixels(index)
            if rotation:
                pixels[:16, :16] = 255
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = timestamp
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file


def read_video(file):
    """Return all frames of `file`."""
    return list(read_frames(file, read_timeline(file)))


@pytest.mark.parametrize("is_corrupt", [False, True])
@pytest.mark.parametrize(
    ("suffix", "codec"),
    [
        ("avi", "mjpeg"),
        ("avi", "mpeg4"),
        ("avi", "libx264"),
        ("mp4", "mpeg4"),
        ("mp4", "libx264"),
        ("mkv", "mjpeg"),
        ("webm", "libvpx"),
        ("mpg", "mpeg2video"),
    ],
)
def test_frames_keep_their_indices_and_timestamps(tmp_path, suffix, codec, is_corrupt):
    file = write_video(tmp_path / f"clip.{suffix}", codec)
    if is_corrupt:
        content = bytearray(file.read_bytes())
        start, length = len(content) * 2 // 5, len(content) // 12
        content[start : start + length] = bytes(length)
        file.write_bytes(content)
    frames = read_video(file)
    intact = frames[:4] + frames[-4:] if is_corrupt else frames
    expected = [0, 1, 2, 3, 36, 37, 38, 39] if is_corrupt else list(range(FRAME_COUNT))
    assert [frame.frame_index for frame in intact] == expected
    assert [frame.seconds * FRAME_RATE for frame in intact] == pytest.approx(expected)
    assert [decode_index(frame.pixels) for frame in intact] == expected


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_variable_frame_rate_has_consecutive_indices(tmp_path, suffix):
    timestamps = [0, 1, 2, 5, 6, 10, 12, 13, 20]
    frames = read_video(write_video(tmp_path / f"clip.{suffix}", "mpeg4", timestamps))
    assert [frame.frame_index for frame in frames] == list(range(len(timestamps)))
    assert [frame.seconds * FRAME_RATE for frame in frames] == pytest.approx(timestamps)


@pytest.mark.parametrize("rotation", [90, 180, -90])
def test_rotated_video_is_read_upright(tmp_path, rotation):
    file = write_video(tmp_path / "clip.mp4", "mpeg4", [0, 1], rotation)
    expected = cv2.VideoCapture(str(file)).read()[1]
    np.testing.assert_allclose(read_video(file)[0].pixels, expected, atol=6)


@pytest.mark.parametrize("name", [b"caf\xe9", "视频".encode(), b"50%d", b"pipe:0", b"-a b"])
def test_video_round_trips_through_unusual_path(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    file = Path(os.fsdecode(name), os.fsdecode(name + b".mp4"))
    with open_writer(file, Fraction(5), (96, 64)) as write_frame:
        write_frame(0, make_pixels(7))
    assert [decode_index(frame.pixels) for frame in read_video(file)] == [7]


@pytest.mark.parametrize(
    "frame_rate", [Fraction(1, 600), Fraction(30_000, 1001), Fraction(1000), Fraction(90_000)]
)
def test_odd_size_is_written_at_any_frame_rate(tmp_path, frame_rate):
    with open_writer(file := tmp_path / "clip.mp4", frame_rate, (101, 75)) as write_frame:
        for index in range(6):
            write_frame(float(index / frame_rate), make_pixels(index, (101, 75)))
    video = cv2.VideoCapture(str(file))
    frames = [video.read()[1] for _ in range(6)]
    assert [(p.shape, decode_index(p)) for p in frames] == [((75, 101, 3), i) for i in range(6)]
    assert video.get(cv2.CAP_PROP_FPS) == pytest.approx(min(frame_rate, 60_000), rel=1e-3)


@pytest.mark.parametrize("content", [b"", b"not a video", b"ffconcat version 1.0\nfile clip.avi\n"])
def test_non_video_content_is_rejected(tmp_path, monkeypatch, content):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "clip.avi", "mjpeg")
    (file := tmp_path / "other.mp4").write_bytes(content)
    with pytest.raises(InputError, match=r"other\.mp4: is damaged"):
        read_video(file)
