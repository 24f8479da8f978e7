"""Unusual but valid label files are read, and invalid ones are rejected with their location."""

import json
import math
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detectors.base.errors import InputError
from detectors.data.dataset import read_ground_truth
from detectors.data.samples import load_training_sample
from detectors.evaluation.detections import Detections
from detectors.evaluation.scoring import score
from tests.detectors.data.dataset_writers import (
    CLASS_NAMES,
    HEIGHT,
    TRAIN,
    VAL,
    WIDTH,
    get_annotations,
    make_coco_content,
    open_dataset_at,
    render_voc_xml,
    write_coco,
    write_file,
    write_uavdt,
    write_voc,
    write_yolo,
)


def write_dataset(format, root, train, names=CLASS_NAMES):
    """Write a dataset in `format` with `train` as its training annotations."""
    if format == "voc":
        return write_voc(root, train=train, val=VAL)
    if format == "coco":
        return write_coco(root, make_coco_content(train, names))
    return write_yolo(root, train, names=names)


parametrize_formats = pytest.mark.parametrize("format", ["voc", "coco", "yolo"])


def make_interval_strategy(limit):
    """Return a strategy for sorted coordinate pairs in half pixels, from 0 to `limit` pixels."""
    endpoints = st.lists(st.integers(0, limit * 2), min_size=2, max_size=2, unique=True)
    return endpoints.map(sorted).filter(lambda pair: pair[1] - pair[0] > 2)


UNUSUAL_NAMES = [*CLASS_NAMES, "feu tricolore", "猫", "a&b", "007"]
BOX_STRATEGY = st.builds(
    lambda x, y: (x[0] / 2, y[0] / 2, x[1] / 2, y[1] / 2),
    make_interval_strategy(WIDTH),
    make_interval_strategy(HEIGHT),
)
ANNOTATIONS_STRATEGY = st.dictionaries(
    st.from_regex(r"x[a-z0-9é猫 ._-]{0,6}[a-z]", fullmatch=True),
    st.lists(st.tuples(st.sampled_from(UNUSUAL_NAMES), BOX_STRATEGY), max_size=4),
    min_size=1,
    max_size=4,
)


@parametrize_formats
@settings(max_examples=15)
@given(train=ANNOTATIONS_STRATEGY)
def test_annotations_round_trip_through_each_format(format, train):
    with tempfile.TemporaryDirectory() as directory:
        ground_truth = read_ground_truth(
            write_dataset(format, Path(directory), train, UNUSUAL_NAMES), "train"
        )
    assert get_annotations(ground_truth) == train
    assert ground_truth.sizes.tolist() == [[WIDTH, HEIGHT]] * len(train)
    assert np.allclose(
        ground_truth.areas, np.prod(ground_truth.boxes[:, 2:] - ground_truth.boxes[:, :2], axis=1)
    )


@pytest.mark.parametrize("write_layout", [write_voc, write_coco, write_yolo, None])
def test_readers_ignore_bom_crlf_blank_lines_and_tabs(tmp_path, write_layout):
    root = tmp_path / "mes données"
    if write_layout:
        write_layout(root)
    else:
        write_uavdt(root, {"M0101": "train", "M0203": "test"})
    baseline = open_dataset_at(root)
    for file in root.rglob("*.*"):
        if file.suffix in (".xml", ".txt", ".json", ".yaml"):
            text = file.read_text().replace(" ", "\t").replace("\n", " \r\n\r\n")
            write_file(file, f"\ufeff\r\n{text}\r\n")
    actual = open_dataset_at(root)
    assert (actual.train.digest, actual.eval.digest) == (
        baseline.train.digest,
        baseline.eval.digest,
    )


@parametrize_formats
def test_empty_boxes_are_dropped_and_overhanging_clipped_only_in_training(tmp_path, format):
    point = (9, 9, 10, 10) if format == "voc" else (10, 10, 10, 10)
    objects = [("dog", point), ("cat", (-8, 24, 80, 60)), ("dog", (70, 2, 90, 9))]
    dataset = open_dataset_at(write_dataset(format, tmp_path, {"a": objects}))
    _, boxes, labels = load_training_sample(dataset.train, 0)
    assert (boxes.tolist(), dataset.classes[labels[0]]) == ([[0, 24, 64, 48]], "cat")
    assert get_annotations(dataset.train) == {"a": objects}
    assert [warning[:15] for warning in dataset.warnings] == ["2 boxes have no", "1 boxes run pas"]


@parametrize_formats
@pytest.mark.parametrize(
    ("box", "message"), [((30, 5, 10, 20), "swapped"), ((5, math.nan, 10, 20), "NaN")]
)
def test_swapped_or_nan_box_is_rejected_with_its_location(tmp_path, format, box, message):
    write_dataset(format, tmp_path, {"a": [("dog", (1, 1, 9, 9)), ("cat", box)]})
    locations = {
        "voc": "a.xml: object 2",
        "coco": "2017.json: annotation id 2",
        "yolo": "a.txt: line 2",
    }
    with pytest.raises(InputError, match=f"{locations[format]} in .*a.jpg: .*{message}"):
        open_dataset_at(tmp_path)


def test_unknown_class_or_image_id_is_rejected_with_its_location(tmp_path):
    write_voc(
        tmp_path / "voc", train={"a": [("dog", (1, 1, 9, 9)), ("Cat", (1, 1, 9, 9))]}, val=VAL
    )
    with pytest.raises(InputError, match=r"a\.xml: object 2 .* 'Cat'.* did you mean 'cat'"):
        open_dataset_at(tmp_path / "voc", classes=CLASS_NAMES)
    content = make_coco_content(TRAIN)
    content["annotations"][1]["category_id"] = content["annotations"][2]["image_id"] = 77
    with pytest.raises(
        InputError, match=r"id 2: unknown category_id 77.*\n.*id 3: unknown image_id"
    ):
        open_dataset_at(write_coco(tmp_path / "coco", content))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2 0.5 0.5 0.1 0.1", "unknown class 2"),
        ("0 20 20 10 10", "not a fraction"),
        ("0 0.5 0.5 0.1", "has 4 numbers"),
        ("0 0,5 0,5 0,1 0,1", "in numbers"),
        ("0 0.1 0.1 nan 0.2 0.3 0.3", "NaN"),
    ],
)
def test_yolo_reader_rejects_invalid_line_with_line_number(tmp_path, line, message):
    write_file(write_yolo(tmp_path) / "labels/train/b.txt", f"\n{line}\n")
    with pytest.raises(InputError, match=rf"b\.txt: line 2: .*{message}"):
        open_dataset_at(tmp_path)


def test_all_dataset_errors_are_reported_together(tmp_path):
    write_voc(tmp_path)
    write_file(tmp_path / "Annotations/a.xml", "<annotation><object>")
    write_file(
        tmp_path / "Annotations/b.xml",
        render_voc_xml([("cat", (0, 0, 9, 9))]).replace(">9<", ">?<"),
    )
    (tmp_path / "Annotations/d.xml").unlink()
    (tmp_path / "JPEGImages/e.jpg").unlink()
    with pytest.raises(InputError, match=r"(?s)4 errors.*a\.xml.*b\.xml.*d\.xml.*e\.jpg"):
        open_dataset_at(tmp_path)
    with pytest.raises(InputError, match="2 errors"):
        open_dataset_at(tmp_path, skip_bad=True)


def test_voc_reader_accepts_part_tags_decimals_and_missing_fields(tmp_path):
    corners = "<ymax>30.5</ymax><xmin> 11.5 </xmin><ymin>6</ymin><xmax>40</xmax>"
    head = "<part><name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin></bndbox></part>"
    person = (
        f"<object>{head}<name>dog</name><difficult>1</difficult><bndbox>{corners}</bndbox></object>"
    )
    text = render_voc_xml(
        [("cat", (1, 2, 9, 9))], size=None, extra_xml=f"<filename>b.jpg</filename>{person}"
    )
    write_file(write_voc(tmp_path) / "Annotations/a.xml", text)
    train = open_dataset_at(tmp_path).train
    assert get_annotations(train)["a"] == [("dog", (10.5, 5, 40, 30.5)), ("cat", (1, 2, 9, 9))]
    assert train.difficult.tolist() == [True, False, False]
    assert train.sizes[0].tolist() == [WIDTH, HEIGHT]
    assert len(load_training_sample(train, 0)[1]) == 2


def test_voc_reader_falls_back_to_filename_tag(tmp_path):
    write_file(
        write_voc(tmp_path) / "Annotations/b.xml",
        render_voc_xml([], extra_xml="<filename>z.jpg</filename>"),
    )
    (tmp_path / "JPEGImages/b.jpg").rename(tmp_path / "JPEGImages/z.jpg")
    assert list(get_annotations(open_dataset_at(tmp_path).train)) == ["a", "z", "c"]


def remove_optional_fields(content):
    """Delete `area`, `iscrowd` and `id` from each annotation in `content`, and return it."""
    for annotation in content["annotations"]:
        del annotation["area"], annotation["iscrowd"], annotation["id"]
    return content


@pytest.mark.parametrize(
    "variant",
    [
        lambda annotations: make_coco_content(annotations, index_to_id=lambda n: n),
        lambda annotations: make_coco_content(annotations, index_to_id=lambda n: 90 - 7 * n),
        lambda annotations: make_coco_content(annotations, index_to_id=lambda n: 2**40 + n),
        lambda annotations: make_coco_content(annotations, index_to_id=lambda n: 2**70 + n),
        lambda annotations: make_coco_content(annotations, index_to_id=lambda n: f"id-{n}"),
        lambda annotations: make_coco_content(
            annotations, CLASS_NAMES[::-1] if annotations is VAL else CLASS_NAMES
        ),
        lambda annotations: make_coco_content(annotations, ["ant", *CLASS_NAMES, "emu"]),
        lambda annotations: make_coco_content(dict(reversed(annotations.items()))),
        lambda annotations: remove_optional_fields(make_coco_content(annotations)),
    ],
)
def test_coco_id_scheme_does_not_affect_digest_or_score(tmp_path, variant):
    baseline = open_dataset_at(write_coco(tmp_path / "clean"))
    actual = open_dataset_at(write_coco(tmp_path / "odd", variant(TRAIN), variant(VAL)))
    assert (actual.train.digest, actual.eval.digest) == (
        baseline.train.digest,
        baseline.eval.digest,
    )
    ground_truth = baseline.eval
    detections = Detections(
        ground_truth.owners(),
        ground_truth.boxes + 1,
        np.array([0.9, 0.8, 0.7]),
        ground_truth.labels,
    )
    expected = score(ground_truth, detections, "coco").metrics
    assert 0 < expected["AP"] < 1 and score(actual.eval, detections, "coco").metrics == expected
    assert actual.eval.image_ids.tolist() == baseline.eval.image_ids.tolist()  # they break ties


def test_crowd_boxes_are_kept_in_split_and_excluded_from_training(tmp_path):
    content = make_coco_content(TRAIN)
    content["annotations"][0]["iscrowd"] = 1
    train = open_dataset_at(write_coco(tmp_path, content)).train
    assert train.crowd.tolist() == [True, False, False]
    assert load_training_sample(train, 0)[1].tolist() == [[20, 10, 60, 30]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"images": [', "not valid JSON"),
        ("[]", "not a COCO annotation file"),
        ('{"images": [], "info": ' + "[" * 100_000, "not valid JSON"),
        (
            json.dumps(make_coco_content(VAL)).replace("[8, 8, 32, 36]", "[8]"),
            r"annotations\[0\]\.bbox",
        ),
        (
            json.dumps(make_coco_content(VAL)).replace('"id": 2, "file', '"id": 1, "file'),
            "image id 1",
        ),
    ],
    ids=["cut short", "a list", "too deep", "short box", "repeated id"],
)
def test_coco_reader_rejects_malformed_json(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"truth\.json.*{message}"):
        read_ground_truth(write_file(tmp_path / "truth.json", text))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_voc_reader_rejects_xml_entity_bomb(tmp_path, encoding):
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))
    text = f'<!DOCTYPE annotation [<!ENTITY e0 "x">{entities}]><annotation>&e12;</annotation>'
    write_file(write_voc(tmp_path) / "Annotations/a.xml", text.encode(encoding))
    with pytest.raises(InputError, match=r"a\.xml: .*entities, which are not allowed"):
        open_dataset_at(tmp_path)


def test_readers_reject_yaml_alias_bomb_and_huge_frame_number(tmp_path):
    aliases = "".join(f"e{n + 1}: &e{n + 1} [{f'*e{n}, ' * 10}]\n" for n in range(12))
    write_file(write_yolo(tmp_path / "yolo") / "data.yaml", f"e0: &e0 x\n{aliases}names: *e12\n")
    with pytest.raises(InputError, match="limit"):
        open_dataset_at(tmp_path / "yolo")
    with pytest.raises(InputError, match=r"line 1: .*limit"):
        read_ground_truth(
            write_file(tmp_path / "M0101_gt_whole.txt", "9999999999,1,1,1,5,5,1,1,1\n")
        )
