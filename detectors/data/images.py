"""Image decoding, and cached validation of image content."""

import hashlib
import io
import os
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from detectors.base.errors import InputError, translate_os_errors
from detectors.data import cache
from detectors.data.diagnostics import Problem
from detectors.data.directory_scan import IMAGE_SUFFIXES, Directory
from detectors.data.split import Split

MAX_PIXELS = 150_000_000
MAX_BYTES = 1_000_000_000
THUMBNAIL_SIDE = 8

_MAX_THREADS = 16
_CHUNK_SIZE = 1024  # images queued at a time
_ERRORS = {
    (_MISSING := 1): ("missing_image", "the image is missing"),
    (_UNREADABLE := 2): ("bad_image", "the image cannot be opened; check its permissions"),
    (_DAMAGED := 3): ("bad_image", "the image is truncated, damaged or of an unknown type"),
    (_TOO_LARGE := 4): (
        "bad_image",
        f"the image is over the limit of {MAX_PIXELS:,} pixels or {MAX_BYTES:,} bytes",
    ),
    (_LOSSY := 5): (
        "lossy_image",
        "the image's content is lost when it is read as 8-bit RGB, because it lies in a narrow"
        " range of 16-bit or float values, or depends on a fourth band; convert it to 8-bit RGB",
    ),
}
# EXIF orientation -> whether to swap the axes, then cv2.flip's code.
_ORIENTATION_TRANSFORMS = {
    2: (0, 1),
    3: (0, -1),
    4: (0, 0),
    5: (1, None),
    6: (1, 1),
    7: (1, -1),
    8: (1, 0),
}

ImageInfo = tuple[int, int, int, int]  # stored width and height, EXIF orientation, error code
_NO_PIXEL_DIGEST = 0
# A digest of the pixels, then the bytes of a thumbnail, as 64-bit integers.
_NO_FINGERPRINT = (_NO_PIXEL_DIGEST,) * (1 + THUMBNAIL_SIDE**2 // 8)
_MIN_DECODED_RANGE = 16  # grey levels; 12-bit data in a 16-bit file has fewer

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS applies


def decode_image(content: bytes, orientation: int = 1) -> NDArray[np.uint8] | None:
    """Decode `content` to (H, W, 3) RGB and apply the EXIF `orientation`.

    Return None on failure.
    """
    flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
    image = cv2.imdecode(np.frombuffer(content, np.uint8), flags) if content else None
    if image is None:
        return None
    return _apply_orientation(np.asarray(image, np.uint8), orientation)


def compute_image_digest(content: bytes) -> bytes:
    """Return a 16-byte digest of the encoded image `content`."""
    return hashlib.sha256(content).digest()[:15] + b"."  # NumPy strips trailing zero bytes


def _is_decoding_lossy(image: Image.Image, pixels: NDArray[np.uint8]) -> bool:
    """Return True if `pixels`, decoded as 8-bit RGB, lack the content of `image`."""
    decoded_range = np.ptp(pixels)
    if image.mode in ("I", "F") or image.mode.startswith("I;"):
        return bool(decoded_range < _MIN_DECODED_RANGE and np.ptp(np.asarray(image)))
    if image.mode not in ("RGBA", "LA"):
        return False
    min_alpha, max_alpha = image.getchannel("A").getextrema()
    # OpenCV multiplies a TIFF's colours by its fourth band, and drops that band in other formats.
    if image.format == "TIFF":
        return min_alpha != 255
    return min_alpha != max_alpha and not np.ptp(pixels, axis=(0, 1)).any()


def _apply_orientation(pixels: NDArray[np.uint8], orientation: int) -> NDArray[np.uint8]:
    swap, flip = _ORIENTATION_TRANSFORMS.get(orientation, (0, None))
    transposed = cv2.transpose(pixels) if swap else pixels
    return np.asarray(transposed if flip is None else cv2.flip(transposed, flip), np.uint8)


def inspect_image(content: bytes) -> tuple[ImageInfo, NDArray[np.uint8] | None, tuple[int, ...]]:
    """Return the ImageInfo of `content`, its stored pixels if decoded, and its fingerprint.

    The fingerprint is a pixel digest, which ignores metadata and lossless format, and a thumbnail.
    """
    try:
        with Image.open(io.BytesIO(content)) as image:
            width, height = image.size
            if width * height > MAX_PIXELS:
                return (0, 0, 1, _TOO_LARGE), None, _NO_FINGERPRINT
            # Pillow rejects a truncated file, whereas OpenCV may fill the remainder with grey.
            _, extent = image.draft(None, (1, 1)) or (None, None)
            image.load()
            # Both libraries apply a TIFF's orientation themselves.
            exif_orientation = image.format != "TIFF" and image.getexif().get(
                ExifTags.Base.Orientation
            )
            pixels = None
            if image.format not in ("JPEG", "MPO"):
                if (pixels := decode_image(content)) is None:
                    return (0, 0, 1, _DAMAGED), None, _NO_FINGERPRINT
                if _is_decoding_lossy(image, pixels):
                    return (width, height, 1, _LOSSY), None, _NO_FINGERPRINT
                height, width = pixels.shape[:2]
            hasher = hashlib.sha256(f"{width}x{height}".encode())
            hasher.update(image.tobytes() if pixels is None else pixels.data)
            pixel_digest = int.from_bytes(hasher.digest()[:8], signed=True)
            orientation = (
                int(exif_orientation) if exif_orientation in _ORIENTATION_TRANSFORMS else 1
            )
            grey = (image if pixels is None else Image.fromarray(pixels)).convert("L")
            resized = grey.resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.BILINEAR, extent)
            thumbnail = _apply_orientation(np.asarray(resized), orientation).view(np.int64)
            return (
                (width, height, orientation, 0),
                pixels,
                (pixel_digest, *thumbnail.ravel().tolist()),
            )
    except Image.DecompressionBombError:
        return (0, 0, 1, _TOO_LARGE), None, _NO_FINGERPRINT
    except Exception:  # decoders raise many types on damaged files
        return (0, 0, 1, _DAMAGED), None, _NO_FINGERPRINT


def read_upright_image(path: Path) -> NDArray[np.uint8]:
    """Read and validate an image outside any dataset, and apply its EXIF orientation."""
    with translate_os_errors("read", path):
        if path.stat().st_size > MAX_BYTES:
            raise InputError(_ERRORS[_TOO_LARGE][1], source=path)
        content = path.read_bytes()
    (_, _, orientation, error_code), pixels, _ = inspect_image(content)
    if not error_code and (pixels is None or orientation != 1):
        pixels = decode_image(content, orientation)
    if pixels is None:
        raise InputError(_ERRORS[error_code or _DAMAGED][1], source=path)
    return pixels


def scan_images(split: Split) -> cache.CacheEntry:
    """Return an entry with `contents` (N,), `facts` (N, 13) and a `digest` of both, for `split`.

    `contents` has the file digests. A row of `facts` is an ImageInfo followed by the fingerprint.
    An unchanged file costs one stat, a moved file is read, and only new content is decoded.
    """
    path = cache.get_entry_path(
        "images", cache.compute_entry_digest({"root": str(split.root), "files": split.files})
    )
    started_ns = time.time_ns()
    file_stamps, entry = cache.read_stamps(split.root, split.files.tolist()), cache.read_entry(path)
    if entry and np.array_equal(entry["cache.stamps"], file_stamps):
        return entry
    content_digests, image_info = np.zeros(len(split), "S16"), np.zeros((len(split), 13), np.int64)
    is_stale = np.ones(len(split), bool)
    if entry:
        content_digests[:], image_info[:] = entry["contents"], entry["facts"]
        is_stale = (entry["cache.stamps"] != file_stamps).any(axis=1)
    is_skipped = is_stale & ((file_stamps[:, 0] < 0) | (file_stamps[:, 0] > MAX_BYTES))
    content_digests[is_skipped], image_info[is_skipped] = (
        b"",
        (0, 0, 1, _TOO_LARGE, *_NO_FINGERPRINT),
    )
    image_info[file_stamps[:, 0] < 0, 3] = _MISSING
    _inspect_images(split, np.flatnonzero(is_stale & ~is_skipped), content_digests, image_info)
    results = {"contents": content_digests, "facts": image_info}
    entry = {
        **results,
        "digest": cache.compute_entry_digest(results),
        "cache.stamps": cache.invalidate_recent_stamps(file_stamps, started_ns),
    }
    entry["cache.stamps"][image_info[:, 3] == _UNREADABLE] = 0  # the cause may be transient
    cache.write_entry(path, entry)
    return entry


def list_pixel_keys(split: Split) -> list[int | bytes]:
    """Return a key for each image of `split`. Images with the same pixels have equal keys."""
    pairs = zip(scan_images(split)["facts"][:, 4].tolist(), split.files.tolist(), strict=True)
    return [
        file if pixel_digest == _NO_PIXEL_DIGEST else pixel_digest for pixel_digest, file in pairs
    ]


def get_thumbnails(split: Split) -> NDArray[np.uint8]:
    """Return the upright grey thumbnail of each image, flattened to (N, THUMBNAIL_SIDE**2)."""
    return np.ascontiguousarray(scan_images(split)["facts"][:, 5:]).view(np.uint8)


def _inspect_images(
    split: Split,
    image_indices: NDArray[np.intp],
    content_digests: NDArray[np.bytes_],
    image_info: NDArray[np.int64],
) -> None:
    """Fill in the rows `image_indices` of `content_digests` and `image_info`.

    Only content that has not been inspected before is decoded.
    """
    if not len(image_indices):
        return
    path, info_by_digest = cache.get_entry_path("seen-images", None), {}
    if cached_entry := cache.read_entry(path):
        info_by_digest = dict(
            zip(cached_entry["contents"].tolist(), cached_entry["facts"].tolist(), strict=True)
        )
    cached_count = len(info_by_digest)

    def inspect_file(image_index: int) -> None:
        try:
            content = split.path(image_index).read_bytes()
        except OSError:
            content_digests[image_index], image_info[image_index] = (
                b"",
                (0, 0, 1, _UNREADABLE, *_NO_FINGERPRINT),
            )
            return
        digest = compute_image_digest(content)
        if digest not in info_by_digest:
            info, _, pixel_digest = inspect_image(content)
            info_by_digest[digest] = (*info, *pixel_digest)
        content_digests[image_index], image_info[image_index] = digest, info_by_digest[digest]

    with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as pool:
        for start in range(0, len(image_indices), _CHUNK_SIZE):
            list(pool.map(inspect_file, image_indices[start : start + _CHUNK_SIZE].tolist()))
    if len(info_by_digest) > cached_count:
        table = np.array(list(info_by_digest.values()), np.int64)
        cache.write_entry(path, {"contents": np.array(list(info_by_digest), "S16"), "facts": table})


def apply_image_metadata(
    split: Split, image_scan: cache.CacheEntry, fractions: bool
) -> tuple[Split, list[Problem]]:
    """Return `split` with the image metadata in `image_scan`, and its image problems.

    If `fractions` is true, boxes are scaled from fractions to pixels. EXIF rotation is applied,
    unless the annotated size matches only the unrotated pixels.
    """
    image_info = image_scan["facts"]
    stored_sizes, orientations, error_codes = image_info[:, :2], image_info[:, 2], image_info[:, 3]
    oriented_sizes = np.where((orientations >= 5)[:, None], stored_sizes[:, ::-1], stored_sizes)
    has_size_mismatch = (
        (error_codes == 0) & split.sizes.all(axis=1) & (split.sizes != oriented_sizes).any(axis=1)
    )
    is_annotated_unrotated = has_size_mismatch & (split.sizes == stored_sizes).all(axis=1)

    def make_problem(image: int, kind: str, message: str) -> Problem:
        return Problem(kind, str(split.path(image)), message, os.fsdecode(split.files[image]))

    problems = [make_problem(int(i), *_ERRORS[error_codes[i]]) for i in np.flatnonzero(error_codes)]
    for i in np.flatnonzero(has_size_mismatch).tolist():
        if is_annotated_unrotated[i]:
            message = (
                "its annotated size is that of the stored pixels: EXIF rotation is not applied"
            )
            problems.append(make_problem(i, "exif_ignored", message))
        else:
            template = "the image is {}x{}, but is annotated as {}x{}"
            problems.append(
                make_problem(i, "wrong_size", template.format(*oriented_sizes[i], *split.sizes[i]))
            )
    is_measured = stored_sizes.all(axis=1) & ~has_size_mismatch
    sizes = np.where(is_measured[:, None], oriented_sizes, split.sizes).astype(np.int32)
    split = replace(
        split,
        sizes=sizes,
        orientations=np.where(is_annotated_unrotated, 1, orientations).astype(np.uint8),
        contents=image_scan["contents"],
    )
    if fractions:
        scale = np.maximum(sizes, 1)[split.owners()].astype(np.float64)
        areas = split.areas * scale.prod(axis=1)
        split = replace(split, boxes=split.boxes * np.tile(scale, 2), areas=areas)
    return split, problems


def has_no_images(split: Split, problems: list[Problem]) -> bool:
    """Return whether all images of `split` are missing and their directory has no other image."""
    missing_count = sum(problem.kind == "missing_image" for problem in problems)
    return 0 < missing_count == len(split) and not Directory(split.path(0).parent).has_files(
        *IMAGE_SUFFIXES
    )
