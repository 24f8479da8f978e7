"""Results are joined to the ground truth by id or name, and box overlap checks the id mapping."""

import json
import re

import numpy as np
import pytest

from detectors.base.errors import InputError
from detectors.evaluation.results.mismatch_checks import find_mismatches
from detectors.evaluation.results.options import ReadOptions
from detectors.evaluation.results.reader import read_detections
from detectors.evaluation.scoring import score
from tests.detectors.evaluation.scoring_fixtures import make_detections, make_split

CLASSES, CLASS_IDS, IMAGE_COUNT = ("ant", "bee", "cat", "dog"), (2, 3, 7, 9), 30
IMAGE_IDS = np.random.default_rng(0).permutation(IMAGE_COUNT) * 2 + 10
STEMS = [f"photo{number + 100}" for number in range(IMAGE_COUNT)]
CORNERS = np.random.default_rng(1).integers(0, 400, (IMAGE_COUNT, 3, 2))
OBJECTS = [
    [((*c, *(c + 50)), (i + j) % 4) for j, c in enumerate(CORNERS[i])] for i in range(IMAGE_COUNT)
]
FILES = np.array([f"val/{stem}.jpg" for stem in STEMS], "S")
GROUND_TRUTH = make_split(
    OBJECTS, CLASSES, class_ids=CLASS_IDS, image_ids=IMAGE_IDS.astype("S"), files=FILES
)
EXACT_DETECTIONS = [
    (image, [*map(int, box)], k) for image in range(IMAGE_COUNT) for box, k in OBJECTS[image]
]


@pytest.fixture
def score_files(tmp_path):
    """A function that writes result files and returns their mAP and warning messages."""

    def write_and_score(files, **options):
        for name, content in files.items():
            (tmp_path / name).write_text(content if name[-3:] == "txt" else json.dumps(content))
        detections, warnings = read_detections(tmp_path, GROUND_TRUTH, ReadOptions(**options))
        return score(GROUND_TRUTH, detections, "voc12").metrics["mAP"], [
            w.message for w in warnings
        ]

    return write_and_score


def make_result_files(
    image_id=lambda i: int(IMAGE_IDS[i]), category_id=CLASS_IDS.__getitem__, **extra_fields
):
    """Return a COCO result file of exact detections, with ids from the given functions."""
    records = [
        {"image_id": image_id(i), "category_id": category_id(k), "bbox": [*box[:2], 50, 50]}
        | {"score": 0.9, **{key: value(i, k) for key, value in extra_fields.items()}}
        for i, box, k in EXACT_DETECTIONS
    ]
    return {"found.json": records}


@pytest.mark.parametrize(
    ("key", "id_mapping", "index_to_id"),
    [
        ("class_ids", "from-0", lambda k: k),
        ("class_ids", "from-1", lambda k: k + 1),
        ("class_ids", "ids+1", lambda k: CLASS_IDS[k] + 1),
        ("class_ids", "ids-1", lambda k: CLASS_IDS[k] - 1),
        ("image_ids", "from-0", lambda i: int(IMAGE_IDS[i] - 10) // 2),
        ("image_ids", "ids+1", lambda i: int(IMAGE_IDS[i]) + 1),
        ("image_ids", "names-from-1", lambda i: i + 1),
        ("image_ids", "file-names", lambda i: i + 100),
    ],
)
@pytest.mark.parametrize("skip_unknown", [False, True])
def test_wrong_id_mapping_is_rejected_with_correct_option(
    score_files, key, id_mapping, index_to_id, skip_unknown
):
    files = make_result_files(**{"image_id" if key == "image_ids" else "category_id": index_to_id})
    with pytest.raises(
        InputError, match=re.escape(f"give --{key.replace('_', '-')} {id_mapping}") + "$"
    ):
        score_files(files, skip_unknown_classes=skip_unknown)
    assert score_files(files, **{key: id_mapping}) == (1, [])


def test_id_mapping_contradicted_by_boxes_is_applied_with_warning(score_files):
    mean_ap, warnings = score_files(
        make_result_files(), class_ids="ids+1", skip_unknown_classes=True
    )
    assert mean_ap < 0.1
    assert "--class-ids ids" in warnings[0]


def test_unknown_id_error_names_the_mapping_option(score_files):
    with pytest.raises(InputError, match="with --image-ids from-0, the ground truth has no image"):
        score_files(make_result_files(), image_ids="from-0")


def test_permuted_classes_error_suggests_no_mapping_option(score_files):
    with pytest.raises(InputError, match="give class names") as error:
        score_files(make_result_files(category_id=lambda k: (2, 0, 3, 1)[k]))
    assert "--skip-unknown-classes" not in str(error.value)


def test_skip_option_is_suggested_when_it_preserves_score(score_files):
    files = make_result_files()
    files["found.json"].append(files["found.json"][0] | {"category_id": 50, "bbox": [1, 1, 4, 4]})
    with pytest.raises(InputError, match="--skip-unknown-classes"):
        score_files(files)
    assert score_files(files, skip_unknown_classes=True)[0] == 1


@pytest.mark.parametrize("seed", range(10))
def test_random_class_predictions_are_not_remapped(score_files, seed):
    rng = np.random.default_rng(seed)
    assert score_files(make_result_files(category_id=lambda _: CLASS_IDS[rng.integers(4)]))[0] < 0.5


def test_names_override_conflicting_ids_with_warning(score_files):
    files = make_result_files(
        image_id=lambda i: int(IMAGE_IDS[i - 1]),
        category_id=lambda k: CLASS_IDS[k - 1],
        file_name=lambda i, _: f"C:\\data\\{STEMS[i]}.png",
        category_name=lambda _, k: CLASSES[k].title(),
    )
    mean_ap, warnings = score_files(files)
    assert mean_ap == 1
    assert "file name disagrees with the id for 30" in warnings[0]
    assert "class name disagrees with the id for 4" in warnings[1]


def test_ids_may_be_numbers_strings_or_names(score_files):
    files = make_result_files(
        lambda i: (int(IMAGE_IDS[i]), str(IMAGE_IDS[i]), float(IMAGE_IDS[i]))[i % 3],
        lambda k: (CLASS_IDS[k], CLASSES[k])[k % 2],
    )
    assert score_files(files) == (1, [])


def test_predict_json_output_is_readable_as_results(score_files):
    images = [{"file": f"set/val/{stem}.jpg", "detections": []} for stem in STEMS]
    for image, box, k in EXACT_DETECTIONS:
        images[image]["detections"].append({"class": CLASSES[k], "score": 0.9, "box": box})
    assert score_files({"found.json": {"classes": CLASSES, "images": images}}) == (1, [])


def make_text_files(format_line):
    """Return one text file per image, with each detection formatted by `format_line`."""
    files = {f"{stem}.txt": "" for stem in STEMS}
    for image, box, k in EXACT_DETECTIONS:
        files[f"{STEMS[image]}.txt"] += format_line(*box[:2], k) + "\r\n"
    return files


def format_yolo_line(x, y, label, suffix=" 0.9"):
    """Return the YOLO row of a 50-pixel box whose top left corner is (`x`, `y`)."""
    return f"{label} {(x + 25) / 500} {(y + 25) / 500} 0.1 0.1{suffix}"


def test_per_image_text_files_are_read(score_files):
    assert score_files(
        make_text_files(lambda x, y, k: f"{x},{y},50,50,0.9,{CLASS_IDS[k]},-1,-1")
    ) == (1, [])
    assert score_files(make_text_files(format_yolo_line), class_ids="from-0") == (1, [])
    with pytest.raises(InputError, match="save_conf=True"):
        score_files(make_text_files(lambda *row: format_yolo_line(*row, suffix="")))
    reversed_files = make_text_files(lambda x, y, k: format_yolo_line(x, y, 3 - k))
    assert score_files(reversed_files | {"classes.txt": "\n".join(CLASSES[::-1])}) == (1, [])


def test_score_in_second_column_is_rejected(score_files):
    files = make_text_files(lambda *row: format_yolo_line(*row, suffix="").replace(" ", " 0.9 ", 1))
    with pytest.raises(InputError, match="the score is the second column"):
        score_files(files, class_ids="from-0")


def test_duplicated_detections_give_warning(score_files):
    assert (
        "90 detections repeat"
        in score_files({"found.json": make_result_files()["found.json"] * 2})[1][0]
    )


@pytest.mark.parametrize(
    ("offset", "message"), [([25, 25, 25, 25], "a centre and a size"), (None, "two corners")]
)
def test_mismatch_check_names_other_box_convention(offset, message):
    boxes = [np.add(box, offset or [0, 0, *box[:2]]) for _, box, _ in EXACT_DETECTIONS]
    rows = [
        (image, box, 0.3, k) for (image, _, k), box in zip(EXACT_DETECTIONS, boxes, strict=True)
    ]
    assert message in find_mismatches(GROUND_TRUTH, make_detections(rows))[0].message


def test_mismatch_check_reports_swapped_classes_despite_noisy_labels():
    predicted_labels = [(1, 0, image % 2, 3)[k] for image, _, k in EXACT_DETECTIONS]
    rows = [
        (image, box, 0.9, k)
        for (image, box, _), k in zip(EXACT_DETECTIONS, predicted_labels, strict=True)
    ]
    assert (
        "number the classes differently"
        in find_mismatches(GROUND_TRUTH, make_detections(rows))[0].message
    )
