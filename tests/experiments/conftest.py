"""Fixtures for the tests of the built-in studies."""

import shutil

import cv2
import numpy as np
import pytest


@pytest.fixture(scope="session")
def uavdt_with_frames(real_data, tmp_path_factory):
    """A UAVDT dataset of two sequences, with real annotations and synthetic frames."""
    root = tmp_path_factory.mktemp("uavdt")
    annotation_directory = root / "UAV-benchmark-MOTD_v1.0/GT"
    annotation_directory.mkdir(parents=True)
    for sequence, split in (("M0202", "train"), ("M0208", "test")):
        for file in (real_data / "uavdt/UAV-benchmark-MOTD_v1.0/GT").glob(f"{sequence}_*"):
            shutil.copyfile(file, annotation_directory / file.name)
        for directory in (root / "M_attr" / split, root / "UAV-benchmark-M" / sequence):
            directory.mkdir(parents=True)
        (root / "M_attr" / split / f"{sequence}_attr.txt").write_text("1,0,0,1,0,0,1,0,0,0")
        rows = np.loadtxt(
            annotation_directory / f"{sequence}_gt_whole.txt", delimiter=",", dtype=int
        )
        for frame in range(1, rows[:, 0].max() + 1):
            image = np.full((540, 1024, 3), 60, np.uint8)
            for x, y, width, height in rows[rows[:, 0] == frame, 2:6]:
                image[y : y + height, x : x + width] = 220
            cv2.imwrite(str(root / "UAV-benchmark-M" / sequence / f"img{frame:06}.jpg"), image)
    return root
