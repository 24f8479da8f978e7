from PIL import Image

from detectors.config.data import DataConfig
from detectors.data.dataset import open_dataset


def test_csv_background_images_in_a_subdirectory_are_reported(tmp_path):
    for shade, split in enumerate(("train", "test")):
        (tmp_path / split / "negatives").mkdir(parents=True)
        for name in ("a.png", "negatives/b.png", "negatives/c.png"):
            Image.new("L", (32, 32), shade).save(tmp_path / split / name)
        rows = "filename,class,xmin,ymin,xmax,ymax\na.png,cat,1,1,9,9\n"
        (tmp_path / split / "_annotations.csv").write_text(rows)
    dataset = open_dataset(DataConfig.parse({"path": str(tmp_path), "eval": "test"}))
    (sentence,) = dataset.omissions
    assert sentence.startswith("2 images")
