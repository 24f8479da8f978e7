import numpy as np
import pytest
from PIL import Image

from detectors.base.errors import InputError
from detectors.data.dataset import read_ground_truth
from detectors.data.images import read_upright_image

RAMP = np.arange(256).reshape(16, 16)
BLACK = np.zeros((16, 16, 3))
LOSSY_IMAGES = {
    "thermal.png": (RAMP + 29_000).astype(np.uint16),
    "twelve_bit.tiff": (RAMP * 16).astype(np.uint16),
    "transparent.png": np.dstack([BLACK, RAMP]).astype(np.uint8),
    "four_bands.tiff": np.dstack([RAMP.T] * 3 + [RAMP]).astype(np.uint8),
}


@pytest.mark.parametrize("name", LOSSY_IMAGES)
def test_image_whose_content_would_be_lost_is_rejected(tmp_path, name):
    Image.fromarray(LOSSY_IMAGES[name]).save(tmp_path / name)
    with pytest.raises(InputError, match="content is lost"):
        read_upright_image(tmp_path / name)


def test_full_range_16_bit_image_is_scaled_to_8_bits(tmp_path):
    Image.fromarray((RAMP * 257).astype(np.uint16)).save(tmp_path / "ramp.png")
    assert (read_upright_image(tmp_path / "ramp.png")[..., 0] == RAMP).all()


def test_scoring_reads_the_size_of_a_lossy_image(tmp_path):
    for directory in ("images", "labels"):
        (tmp_path / directory).mkdir()
    Image.fromarray(LOSSY_IMAGES["thermal.png"]).save(tmp_path / "images/a.png")
    (tmp_path / "labels/a.txt").write_text("0 0.5 0.5 0.5 0.5\n")
    (tmp_path / "classes.txt").write_text("cat\n")
    assert read_ground_truth(tmp_path).boxes.tolist() == [[4, 4, 12, 12]]
