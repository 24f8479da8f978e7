"""Resumable download of public datasets, with checksum verification and safe extraction."""

import hashlib
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Callable
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.request import Request, urlopen

from filelock import FileLock

from detectors.base.errors import InputError, format_suggestion, translate_os_errors

MAX_BYTES = 100_000_000_000  # of an archive, packed or unpacked

_TIMEOUT_SECONDS = 60
_CHUNK_BYTES = 1 << 20
_VOC_URL = "https://thor.robots.ox.ac.uk/pascal/VOC"
_COCO_URL = "http://images.cocodataset.org"  # no valid TLS certificate; checksums are verified

ProgressCallback = Callable[
    [str, int, int | None], None
]  # archive name, bytes received, total bytes


class Archive(NamedTuple):
    """An archive to download, with its MD5 checksum if one is published."""

    url: str
    md5: str | None
    entry_pattern: str = "*"  # glob for the entries to move into the dataset directory


class DatasetSource(NamedTuple):
    """The archives of a dataset, and the name of the directory that they are extracted to."""

    directory_name: str
    archives: tuple[Archive, ...]


def _make_voc_archive(path: str, md5: str) -> Archive:
    return Archive(f"{_VOC_URL}/{path}", md5, "VOCdevkit/*")


_VOC2007 = (
    _make_voc_archive("voc2007/VOCtrainval_06-Nov-2007.tar", "c52e279531787c972589f7e41ab4ae64"),
    _make_voc_archive("voc2007/VOCtest_06-Nov-2007.tar", "b6e924de25625d8de591ea690078ad9f"),
)
_VOC2012 = _make_voc_archive(
    "voc2012/VOCtrainval_11-May-2012.tar", "6cd6e144f989b92b3379bac3b3de84fd"
)
_COCO2017 = (
    Archive(
        f"{_COCO_URL}/annotations/annotations_trainval2017.zip", "f4bbac642086de4f52a3fdda2de5fa2c"
    ),
    Archive(f"{_COCO_URL}/zips/val2017.zip", "442b8da7639aecaf257c1dceb8ba8c80"),
    Archive(f"{_COCO_URL}/zips/train2017.zip", "cced6f7f71b7629ddf16f17bbcfab6b2"),
)
# Pinned to a commit, since GitHub's archives have no fixed checksum.
_BCCD_URL = "https://github.com/Shenggan/BCCD_Dataset/archive/d272fb14cdff.zip"
DOWNLOADS = {
    "voc2007": DatasetSource("VOCdevkit", _VOC2007),
    "voc2012": DatasetSource("VOCdevkit", (_VOC2012,)),
    "coco2017": DatasetSource("coco", _COCO2017),
    "bccd": DatasetSource("BCCD", (Archive(_BCCD_URL, None, "*/BCCD/*"),)),
}

UAVDT_INSTRUCTIONS = """\
UAVDT is distributed under its authors' own terms, for research only, so fetch it yourself:
  1. Open the benchmark's page (Du et al., "The Unmanned Aerial Vehicle Benchmark: Object
     Detection and Tracking", ECCV 2018) and read its terms.
  2. Download the frames, the DET/MOT toolkit and the attributes.
  3. Unpack all three into one directory:
       UAVDT/UAV-benchmark-M/M0101/img000001.jpg ...
       UAVDT/UAV-benchmark-MOTD_v1.0/GT/M0101_gt_whole.txt ...
       UAVDT/M_attr/train/ and UAVDT/M_attr/test/
  4. Run: detsweep data check UAVDT"""


def download_dataset(
    name: str, parent: Path, mirror: str | None, progress_callback: ProgressCallback
) -> Path:
    """Download the missing archives of dataset `name`, and return its directory under `parent`.

    `mirror` is a base URL that replaces the official hosts. No existing file is replaced.
    """
    if name.lower() not in DOWNLOADS:
        raise InputError(
            f"unknown dataset '{name}'; {format_suggestion(name, [*DOWNLOADS, 'uavdt'])}"
        )
    dataset_source = DOWNLOADS[name.lower()]
    directory = parent / dataset_source.directory_name
    download_directory = directory / ".downloads"
    with translate_os_errors("written", directory):
        download_directory.mkdir(parents=True, exist_ok=True)
        with FileLock(download_directory / "lock"):
            for archive in dataset_source.archives:
                file = download_directory / PurePosixPath(archive.url).name
                if (done_marker := download_directory / f"{file.name}.done").exists():
                    continue
                url = f"{mirror.rstrip('/')}/{file.name}" if mirror else archive.url
                _fetch_archive(url, file, progress_callback)
                try:
                    _verify_checksum(file, archive.md5, url)
                    _extract_archive(file, archive.entry_pattern, directory, url)
                except InputError:
                    file.unlink()
                    raise
                done_marker.touch()
                file.unlink()
    return directory


def _fetch_archive(url: str, file: Path, progress_callback: ProgressCallback) -> None:
    received_bytes = file.stat().st_size if file.exists() else 0
    try:
        request = Request(
            url, headers={"Range": f"bytes={received_bytes}-"} if received_bytes else {}
        )
        with urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
            if response.status != HTTPStatus.PARTIAL_CONTENT:
                received_bytes = 0
            length = response.headers.get("Content-Length")
            total_bytes = received_bytes + int(length) if length else None
            with file.open("ab" if received_bytes else "wb") as output:
                while chunk := response.read(_CHUNK_BYTES):
                    received_bytes += output.write(chunk)
                    if max(received_bytes, total_bytes or 0) > MAX_BYTES:
                        raise InputError(f"is over the limit of {MAX_BYTES:,} bytes", source=url)
                    progress_callback(file.name, received_bytes, total_bytes)
            if total_bytes and received_bytes < total_bytes:
                raise ConnectionError(
                    f"the connection ended after {received_bytes:,} of {total_bytes:,} bytes"
                )
    except (OSError, HTTPException, ValueError) as error:
        if getattr(error, "code", None) == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # the file was already complete
        message = f"download failed ({error}); run the command again to resume, or give --mirror"
        raise InputError(message, source=url) from None


def _verify_checksum(file: Path, expected_md5: str | None, url: str) -> None:
    if expected_md5:
        with file.open("rb") as content:
            actual_md5 = hashlib.file_digest(content, "md5").hexdigest()
        if actual_md5 != expected_md5:
            raise InputError(
                f"its MD5 checksum is {actual_md5}, not {expected_md5}; it is discarded", source=url
            )


def _extract_archive(file: Path, entry_pattern: str, directory: Path, url: str) -> None:
    # Extract to a temporary directory, so that an interruption leaves no partial file in the
    # dataset.
    with tempfile.TemporaryDirectory(dir=file.parent) as temp_directory:
        try:
            if file.suffix == ".zip":
                with zipfile.ZipFile(file) as zip_file:
                    _reject_unsafe_entries(
                        {i.filename: i.file_size for i in zip_file.infolist()}, url
                    )
                    zip_file.extractall(temp_directory)
            else:
                with tarfile.open(file) as tar:
                    _reject_unsafe_entries({member.name: member.size for member in tar}, url)
                    if special_files := [m.name for m in tar if not (m.isfile() or m.isdir())]:
                        raise InputError(
                            f"unsafe entry: {special_files[0]} is not a plain file", source=url
                        )
                    tar.extractall(temp_directory, filter="data")
        except (zipfile.BadZipFile, tarfile.TarError, EOFError) as error:
            raise InputError(f"is not a complete archive: {error}", source=url) from None
        if not (entries := list(Path(temp_directory).glob(entry_pattern))):
            raise InputError(f"does not contain {entry_pattern}", source=url)
        for entry in entries:
            _merge_tree(entry, directory / entry.name)


def _reject_unsafe_entries(sizes: dict[str, int], url: str) -> None:
    for name in sizes:
        if name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise InputError(
                f"unsafe entry: {name} resolves to a path outside the directory", source=url
            )
    if sum(sizes.values()) > MAX_BYTES:
        raise InputError(f"unpacks to over the limit of {MAX_BYTES:,} bytes", source=url)


def _merge_tree(source: Path, target: Path) -> None:
    if not target.exists():
        shutil.move(source, target)
    elif source.is_dir():
        for child in source.iterdir():
            _merge_tree(child, target / child.name)
