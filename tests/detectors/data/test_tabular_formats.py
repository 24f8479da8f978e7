"""The tabular annotation formats: CSV and VisDrone."""

import pytest

from detectors.base.errors import InputError
from detectors.config.data import DataConfig
from detectors.data.dataset import read_ground_truth
from detectors.data.report import check_dataset
from tests.detectors.data import dataset_writers
from tests.detectors.data.dataset_writers import (
    TRAIN,
    VAL,
    get_annotations,
    open_dataset_at,
    render_csv,
    write_file,
)

CSV_DIALECTS = {
    "as written": str,
    "on Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "on an old Mac": lambda text: text.replace("\n", "\r"),
    "with semicolons": lambda text: text.replace(",", ";").replace(";40", ";40,0"),
    "with tabs": lambda text: text.replace(",", "\t"),
    "with spaces": lambda text: text.replace(",", ", "),
    "with empty rows": lambda text: text.replace("\n", "\n,,,,,,,\n\n"),
    "with a title": lambda text: f"My labels\n\n{text}",
    "with other headings": lambda text: text.replace("filename", "File Name").replace("xm", "X_M"),
}


@pytest.mark.parametrize("dialect", CSV_DIALECTS)
def test_csv_reader_accepts_common_dialects(tmp_path, dialect):
    write_file(
        dataset_writers.write_csv(tmp_path) / "train/_annotations.csv",
        CSV_DIALECTS[dialect](render_csv(TRAIN)),
    )
    dataset = open_dataset_at(tmp_path)
    assert (get_annotations(dataset.train), get_annotations(dataset.eval), dataset.warnings) == (
        TRAIN,
        VAL,
        (),
    )


@pytest.mark.parametrize(
    "table",
    [
        "d.jpg,8,8,40,44,dog",
        "image,x,y,width,height,label\nd.jpg,8,8,32,36,dog",
        "path,label,cx,cy,w,h\nC:\\sets\\d.jpg,dog,24,26,32,36",
        "image_id,category,left,top,right,bottom,note\nd,dog,8,8,40,44,blurred",
    ],
)
def test_csv_reader_identifies_columns_by_header(tmp_path, table):
    dataset_writers.write_images(tmp_path / "images", "d")
    ground_truth = read_ground_truth(write_file(tmp_path / "boxes.csv", table))
    assert (get_annotations(ground_truth), ground_truth.path(0).exists()) == ({"d": VAL["d"]}, True)


def test_csv_reader_warns_about_unknown_class_column(tmp_path):
    write_file(
        dataset_writers.write_csv(tmp_path) / "val/_annotations.csv",
        render_csv(VAL).replace("class", "pet"),
    )
    assert "the columns pet are not read; none is headed" in open_dataset_at(tmp_path).warnings[0]


def test_csv_split_column_defines_splits(tmp_path):
    dataset_writers.write_images(tmp_path / "images", TRAIN | VAL)
    header, *train = render_csv(TRAIN).splitlines()
    rows = [f"{row},train" for row in train] + [
        f"{r},val" for r in render_csv(VAL).splitlines()[1:]
    ]
    write_file(tmp_path / "boxes.csv", "\n".join([f"{header},split", *rows]))
    write_file(tmp_path / "labels.csv", render_csv(VAL))
    dataset = open_dataset_at(tmp_path)
    assert (get_annotations(dataset.train), get_annotations(dataset.eval)) == (TRAIN, VAL)
    write_file(tmp_path / "boxes_old.csv", "\n".join([f"{header},split", *rows]))
    with pytest.raises(InputError, match="boxes/train, boxes/val, boxes_old/train"):
        open_dataset_at(tmp_path)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('d.jpg,64,48,dog,8,8,"1,040",44', "line 2: the comma in 1,040"),
        ("d.jpg,64,48,dog,8,8,n/a,44", "line 2: 'n/a' should be a number"),
        ("Checked on Monday", "line 2: should have a file name and 8 cells"),
        ("d.jpg,64,48,,8,8,40,44", "line 2: the box has no class"),
        ("d.jpg,64,48,dog,big,8,8,40,44", "line 2: should have a file name and 8 cells"),
    ],
)
def test_csv_reader_rejects_invalid_row_with_line_number(tmp_path, row, message):
    with pytest.raises(InputError, match=message):
        read_ground_truth(write_file(tmp_path / "boxes.csv", render_csv({}) + row))


def test_visdrone_reader_gives_boxes_crowds_and_ignore_regions(tmp_path):
    rows = "5,6,20,10,0,0,0,0\r\n8,8,32,36,1,4,0,1,\n\n1,1,4,4,0,11,0,0\n2,2,6,6,0,9,0,0"
    write_file(
        dataset_writers.write_visdrone(tmp_path) / "VisDrone2019-DET-val/annotations/d.txt", rows
    )
    dataset = open_dataset_at(tmp_path)
    assert (dataset.protocol, dataset.train.name, dataset.eval.name) == ("visdrone", "train", "val")
    assert get_annotations(dataset.eval)["d"] == [("car", (8, 8, 40, 44)), ("bus", (2, 2, 8, 8))]
    assert dataset.eval.crowd.tolist() == [False, True, False, False]
    assert dataset.eval.ignore_boxes.tolist() == [[5, 6, 25, 16]]


def test_csv_reader_rejects_mixed_normalized_and_pixel_rows(tmp_path):
    normalized_annotations = {f"new{index}": [("cat", (0.1, 0.2, 0.5, 0.6))] for index in range(11)}
    with pytest.raises(InputError, match="in fractions of the image"):
        read_ground_truth(
            write_file(tmp_path / "boxes.csv", render_csv(VAL | normalized_annotations))
        )


def test_csv_check_reports_unused_table_and_class_without_box(tmp_path):
    write_file(
        dataset_writers.write_csv(tmp_path) / "val/_annotations_old.csv",
        render_csv({"d": VAL["d"]}),
    )
    write_file(tmp_path / "train/_annotations.csv", render_csv(TRAIN).replace("48,,", "48,cat,"))
    report = check_dataset(DataConfig(path=str(tmp_path)))
    assert get_annotations(report.run_splits[1]) == VAL
    assert [problem.message.split(":")[0] for problem in report.problems] == [
        "line 5 has a class but no box",
        "split 'old' not used",
    ]


@pytest.mark.parametrize("row_suffix", [",", ""])
def test_csv_row_without_split_goes_to_unnamed_split(tmp_path, row_suffix):
    table = f"file,x1,y1,x2,y2,split\nd.jpg,8,8,40,44,val\nd.jpg,2,2,9,9{row_suffix}"
    assert read_ground_truth(write_file(tmp_path / "b.csv", table), "unnamed").boxes.tolist() == [
        [2, 2, 9, 9]
    ]
