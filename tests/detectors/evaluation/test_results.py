import json
import tarfile
import zipfile

import numpy as np
import pytest

from detectors.base.errors import InputError
from detectors.evaluation.results import reader
from detectors.evaluation.results.options import ReadOptions
from detectors.evaluation.results.reader import read_detections
from detectors.evaluation.submission import write_submission
from tests.detectors.evaluation.scoring_fixtures import make_detections, make_split

BOX = (10, 20, 40, 60)
GROUND_TRUTH = make_split(
    [[(BOX, 0)], [(BOX, 1), (BOX, 2)]], ("light", "traffic_light", "stop sign")
)
FRAMES = ["M0101/img000001.jpg", "M0101/img000002.jpg", "M0202/img000001.jpg"]
VIDEO_GROUND_TRUTH = make_split([[(BOX, 0)]] * 3, files=np.array(FRAMES, "S"))
RECORD = {"image_id": 2, "category_id": 3, "bbox": [10, 20, 30, 40], "score": 0.5}
LINE = "000002 0.5 11 21 40 60\n"


def list_detection_rows(detections):
    """Return `detections` as sorted (image, box, score, label) tuples."""
    columns = (detections.images, detections.boxes, detections.scores, detections.labels)
    return sorted((i, tuple(b), s, k) for i, b, s, k in zip(*columns, strict=True))


@pytest.fixture
def read_results(tmp_path):
    """A function that writes result files and returns their rows and warning messages."""

    def write_and_read(files, ground_truth=GROUND_TRUTH, **options):
        if not all(isinstance(name, str) and "." in name for name in files) or not files:
            files = {"results.json": json.dumps(files)}
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(content, encoding="utf-8")
        detections, warnings = read_detections(tmp_path, ground_truth, ReadOptions(**options))
        return list_detection_rows(detections), [warning.message for warning in warnings]

    return write_and_read


@pytest.mark.parametrize("count", [0, 3])
@pytest.mark.parametrize(
    ("protocol", "ground_truth", "name"),
    [
        ("voc12", GROUND_TRUTH, "my-run.tar.gz"),
        ("coco", GROUND_TRUTH, "detections_test-dev2017_my-run_results.zip"),
        ("uavdt", VIDEO_GROUND_TRUTH, "my-run"),
        ("visdrone", GROUND_TRUTH, "my-run.zip"),
    ],
)
def test_submission_round_trips_through_reader(protocol, ground_truth, name, count, tmp_path):
    box, class_count = (-1.5, 0.25, 7.125, 0.5), len(ground_truth.classes)
    detections = make_detections(
        [(i % len(ground_truth), box, 2.0**-i, i % class_count) for i in range(count)]
    )
    path = write_submission(ground_truth, detections, protocol, tmp_path / "out", "../my run")
    assert path == tmp_path / "out" / name
    reloaded, warnings = read_detections(path, ground_truth)
    assert list_detection_rows(reloaded) == list_detection_rows(detections)
    assert [w.message for w in warnings] == ([] if count else ["there are no detections"])


def test_submission_has_evaluation_server_layout(tmp_path):
    detections = make_detections([(1, BOX, 0.5, 0)])
    with tarfile.open(
        write_submission(GROUND_TRUTH, detections, "voc12", tmp_path, "a")
    ) as archive:
        line = archive.extractfile("results/VOC2012/Main/comp4_det_test_light.txt").read()
    assert line == b"000002 0.5 11.000 21.000 40.000 60.000\n"

    numeric_id_split = make_split([[], []], image_ids=np.array([b"7", b"2"]), class_ids=(3,))
    with zipfile.ZipFile(
        write_submission(numeric_id_split, detections, "coco", tmp_path, "a")
    ) as archive:
        assert json.loads(archive.read("detections_test-dev2017_a_results.json")) == [RECORD]

    directory = write_submission(VIDEO_GROUND_TRUTH, detections, "uavdt", tmp_path, "a")
    assert (directory / "M0101.txt").read_text() == "2,-1,10.000,20.000,30.000,40.000,0.5\n"


@pytest.mark.parametrize(
    "content",
    [
        [RECORD],
        [RECORD | {"image_id": 2.0, "category_id": 3.0, "score": "0.5"}],
        [RECORD | {"image_id": "000002", "category_id": "stop sign"}],
        [RECORD | {"image_id": "000002.jpg", "segmentation": []}],
        [RECORD | {"file_name": None}],
        [RECORD | {"image_id": 77, "file_name": "000002.jpg"}],
        {"annotations": [RECORD]},
        {
            "images": [{"id": 1, "file_name": "C:\\photos\\000002.png"}],
            "categories": [{"id": 1, "name": "stop sign"}, {"id": 3, "name": "unused"}],
            "annotations": [RECORD | {"image_id": 1, "category_id": 1}],
        },
        {"r.json": "\ufeff" + json.dumps([RECORD])},
    ],
)
def test_reader_accepts_coco_result_variants(read_results, content):
    assert read_results(content) == ([(1, BOX, 0.5, 2)], [])


def test_reader_matches_numeric_voc_id_despite_uninformative_file_name(read_results):
    ground_truth = make_split([[], []], "abc", image_ids=np.array([b"2007_000026", b"2007_000027"]))
    record = RECORD | {"image_id": 2007000027, "file_name": "frame.jpg"}
    records = [record | {"image_id": 2007000026}, record]
    assert read_results(records, ground_truth) == ([(0, BOX, 0.5, 2), (1, BOX, 0.5, 2)], [])


def test_reader_error_gives_index_of_first_invalid_record(read_results):
    for invalid_fields in ({"image_id": 7}, {"category_id": 7}):
        with pytest.raises(InputError, match="detection 3"):
            read_results([RECORD] * 3 + [RECORD | invalid_fields] * 2)


def test_reader_does_not_match_unknown_numeric_id_to_file_name(read_results):
    ground_truth = make_split([[]], files=np.array([b"2.jpg"]), image_ids=np.array([b"9"]))
    with pytest.raises(InputError, match="no image '2'"):
        read_results([RECORD], ground_truth)


def test_reader_accepts_class_names_with_underscores_and_spaces(read_results):
    files = {f"Main/det_test_{name}.txt": LINE for name in GROUND_TRUTH.classes}
    files |= {"Main/README.txt": "hello", "Main/det_test_background.txt": ""}
    assert read_results(files) == ([(1, BOX, 0.5, k) for k in range(3)], [])


def test_reader_warns_about_missing_class_file(read_results):
    rows, [warning] = read_results({"x_traffic_light.txt": "\ufeff\r\n" + LINE.replace(" ", "\t")})
    assert rows == [(1, BOX, 0.5, 1)]
    assert warning.endswith("light, stop sign")


def test_reader_warns_about_missing_sequence(read_results):
    rows, [warning] = read_results(
        {"M0101.txt": "2.0, -1\t10 20,30,40,0.5,1,-1\n"}, VIDEO_GROUND_TRUTH
    )
    assert rows == [(1, BOX, 0.5, 0)]
    assert warning.endswith("M0202")


@pytest.mark.parametrize(
    ("box", "message"), [([0.1, 0.2, 0.5, 0.5], "fractions"), ([400, 9, 450, 50], "corners")]
)
def test_reader_warns_about_boxes_in_other_convention(read_results, box, message):
    _, [warning] = read_results([RECORD | {"bbox": box}])
    assert message in warning


def test_reader_skips_unknown_classes_on_request(read_results):
    rows, [warning] = read_results([RECORD | {"category_id": 9}, RECORD], skip_unknown_classes=True)
    assert rows == [(1, BOX, 0.5, 2)]
    assert "no class '9'" in warning


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([RECORD, RECORD | {"image_id": 3}], "detection 1: the ground truth has no image '3'"),
        ([RECORD | {"category_id": 0}], "detection 0: the ground truth has no class '0'"),
        ([RECORD | {"score": float("nan")}], "score is not a finite"),
        ([RECORD | {"bbox": [1, 1, -1, 1]}], "negative width"),
        ([RECORD | {"bbox": [1, 1, 1]}], r"\[0\].bbox"),
        ([RECORD | {"image_id": True}], "image_id"),
        (
            {"annotations": [{"image_id": 1, "category_id": 1, "bbox": BOX}]},
            "missing required field `score`",
        ),
        ({"images": [{"id": 1, "file_name": "a"}], "annotations": [RECORD]}, "list image 2"),
        ({"r.json": "[{"}, "not valid JSON"),
        ({"a.json": "[]", "b.json": "[]"}, "one COCO"),
        ({"d_light.txt": LINE + "\n000002 0.5 40 21 11 60"}, "line 3: .*swapped"),
        ({"d_light.txt": "000002 0.5 nan 21 40 60"}, "line 1: a coordinate"),
        ({"d_light.txt": "000002 0,5 11 21 40 60"}, "line 1: expected image, score"),
        ({"d_light.txt": "000003 0.5 11 21 40 60"}, "line 1: the ground truth has no image"),
        ({"d_light.txt": LINE, "d_red_light.txt": LINE}, "no class 'red_light'"),
        ({"val_light.txt": LINE, "test_light.txt": LINE}, "one result set per directory"),
        ({"a/d_light.txt": LINE, "b/d_light.txt": LINE}, "name one"),
        ({"000009.txt": "0 0.5 1 1 2 2"}, "named after a class"),
        ({"M0101.txt": "1,-1,1,1,1,1,1"}, "data of one class"),
    ],
)
def test_reader_rejects_invalid_results_with_reason(read_results, files, message):
    with pytest.raises(InputError, match=message):
        read_results(files)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"M0101.txt": "0,-1,1,1,1,1,1"}, "no frame 0; it has 1 to 2"),
        ({"M0101.txt": "1,-1,1,1,1,1"}, "expected frame"),
        ({"M0102.txt": "1,-1,1,1,1,1,1"}, "no such sequence"),
    ],
)
def test_reader_rejects_invalid_uavdt_results_with_reason(read_results, files, message):
    with pytest.raises(InputError, match=message):
        read_results(files, VIDEO_GROUND_TRUTH)


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz", "a.json"])
def test_reader_rejects_missing_or_corrupt_file(name, tmp_path):
    with pytest.raises(InputError, match="No such file"):
        read_detections(tmp_path / name, GROUND_TRUTH)
    (tmp_path / name).write_bytes(b"\xff\xfe" * 400)
    with pytest.raises(InputError, match=name):
        read_detections(tmp_path / name, GROUND_TRUTH)


def test_reader_enforces_size_limit_inside_archive(tmp_path, monkeypatch):
    path = write_submission(
        GROUND_TRUTH, make_detections([(0, BOX, 1, 0)] * 999), "coco", tmp_path, "a"
    )
    monkeypatch.setattr(reader, "MAX_BYTES", path.stat().st_size * 2)
    with pytest.raises(InputError, match="over the limit"):
        read_detections(path, GROUND_TRUTH)
