"""Every name gets its own keys, labels, columns and text, whatever the other names are."""

import csv
import io
import re
import shlex
import unicodedata
from itertools import product

import pytest

from detectors.base.errors import InputError
from orchestrator.cli.table import write_latex_files
from orchestrator.study.designs import build_rows
from orchestrator.study.loader import StudySpec
from orchestrator.study.slugs import make_caseless_slug
from orchestrator.study.table_spec import TableSpec
from orchestrator.tables.layouts import build_layout
from orchestrator.tables.output_files import render_table
from orchestrator.tables.paper.files import PaperRenderer
from orchestrator.tables.paper.keys import Subject, make_subject_key
from tests.ambiguous_names import NAMES
from tests.fake_stores import (
    DATA_REF,
    create_store,
    load_table,
    make_manifest,
    write_row,
    write_scored_rows,
    write_two_dataset_study,
)
from tests.studies import run_locally, write_study


@pytest.fixture
def store(tmp_path):
    """An empty store."""
    return create_store(tmp_path)


def parse_macros(content):
    """Return the macro values in `content` by key, asserting that the keys are unique."""
    definitions = re.findall(r"(?m)^\\setdetsweep\{([^{}]*)\}\{(.*)\}$", content)
    assert len(dict(definitions)) == len(definitions)
    return dict(definitions)


def get_macros(manifest, store):
    """Return the number macros of the table of `manifest`, by key."""
    return parse_macros(PaperRenderer(load_table(manifest, store)).render_files()["numbers.tex"])


def get_labels(manifest, store):
    """Return the LaTeX labels in all files of the table of `manifest`."""
    content = "".join(PaperRenderer(load_table(manifest, store)).render_files().values())
    return set(re.findall(r"\\label\{(.*?)\}", content))


def make_design(store, factors, design="grid", **table):
    """Return a manifest with generated row names, where the row at index i scores 10 + i²."""
    levels = {
        factor: {level: {} for level in level_names} for factor, level_names in factors.items()
    }
    rows = build_rows(StudySpec.parse({"name": "toy", "factors": levels, "design": design}))
    refs = [write_row(store, r.name, [(10 + i**2) / 100], r.levels) for i, r in enumerate(rows)]
    return make_manifest(refs, design, **table)


def get_row_labels(manifest, store):
    """Return the display name of each row of `manifest`."""
    table = load_table(manifest, store)
    return [table.format_row_name(result.name) for result in table.rows]


def test_row_key_is_independent_of_other_rows(store):
    rows = [write_row(store, name, [index / 200]) for index, name in enumerate(NAMES)]
    options = {"metrics": ["mAP"], "differences": False}
    expected = {}
    for ref in rows:
        expected |= get_macros(make_manifest([ref], **options), store)
    scores = [value for key, value in expected.items() if key.endswith("/mAP")]
    assert scores == [f"{index / 2:.2f}" for index in range(len(NAMES))]
    for order in (rows, rows[::-1]):
        assert get_macros(make_manifest(order, **options), store) == expected


def test_each_class_has_its_own_keys_and_heading(store):
    names = (*NAMES, "mAP", "n", "class mAP")
    data = DATA_REF.model_copy(update={"classes": names})
    per_class = {name: index / 200 for index, name in enumerate(names)}
    manifest = make_manifest([write_row(store, "a", [0.5, 0.5], data=data, per_class=per_class)])
    manifest = manifest.model_copy(update={"table": TableSpec.parse({"per_class": True})})
    values = [value for key, value in get_macros(manifest, store).items() if "/class-" in key]
    assert values[::2] == [f"{index / 2:.2f}" for index in range(len(names))]
    assert len(values) == 2 * len(names)
    headings = [
        cell.text
        for cell in build_layout(load_table(manifest, store)).subtables[1].label_columns[0].cells
    ]
    assert len(set(headings)) == len(names) + 1


@pytest.mark.parametrize(
    ("datasets", "has_search"),
    list(product(([""], ["a", "a-a", "overall", "effect"]), (False, True))),
)
def test_subject_keys_are_unique(datasets, has_search):
    tokens = ("", "a", "-", " ", "=", ", ", " × ", "a=a", "effect", "overall", " (tuned)", "-tuned")
    names = {"".join(parts) for parts in product(tokens, repeat=3)} - {""}
    subjects = [
        Subject(kind, d, name) for kind in ("", "effect") for d in datasets for name in names
    ]
    subjects += [Subject("overall", "", name) for name in names if datasets != [""]]
    assert len({make_subject_key(s, has_search=has_search) for s in subjects}) == len(subjects)


@pytest.mark.parametrize(
    ("subject", "has_search", "expected"),
    [
        (("", "", "faster-rcnn_R50.v2+"), False, "faster-rcnn_R50.v2+"),
        (("", "", "fine-tuned"), False, "fine-tuned"),
        (("", "", "head=multi-path, lr=1e-3"), False, "head=multi-path-lr=1e-3"),
        (("", "", "baseline (tuned)"), True, "baseline-tuned"),
        (("", "", "a=b (trial 12)"), True, "a=b-trial-12"),
        (("", "cells", "neck=bi-fpn"), False, "cells-neck=bi-fpn"),
        (("overall", "", "neck=fpn"), False, "overall-neck=fpn"),
        (("effect", "cells", "a=x × b=y"), False, "effect-cells-a=x-b=y"),
        (("", "", "Faster R-CNN (α=0.5)"), False, "Faster R-CNN (α=0.5)"),
        (("", "", "size=300/2"), False, "size=300-2@14dac8cb"),
    ],
)
def test_subject_key_matches_documented_examples(subject, has_search, expected):
    assert make_subject_key(Subject(*subject), has_search=has_search) == expected


def test_file_names_are_unique_on_any_file_system(tmp_path):
    names = (*NAMES, "长" * 200, "长" * 199, "\udcff")
    for name in names:
        (tmp_path / unicodedata.normalize("NFD", make_caseless_slug(name)).casefold()).mkdir()
    assert len(list(tmp_path.iterdir())) == len(names)


def test_studies_share_no_file_key_or_label(store, tmp_path):
    rows = write_scored_rows(store, [({"neck": "plain"}, 0.5), ({"neck": "fpn"}, 0.6)])
    manifests = [make_manifest(rows, name=name) for name in NAMES]
    labels = []
    for manifest in manifests:
        write_latex_files(load_table(manifest, store), tmp_path / "paper")
    files = [file.read_text(encoding="utf-8") for file in (tmp_path / "paper").iterdir()]
    for content in files:
        labels += set(re.findall(r"\\label\{(.*?)\}", content))
    assert len(files) == 5 * len(NAMES)
    assert len(set(labels)) == len(labels) == 2 * len(NAMES)
    assert len(parse_macros("".join(files))) == len(NAMES) * len(get_macros(manifests[0], store))


def test_float_labels_name_their_dataset(store):
    manifest = write_two_dataset_study(store, effects=True)
    assert {"tab:toy-effects:cells", "tab:toy-effects:cars"} < get_labels(manifest, store)


def test_reassigned_key_stays_blocked_until_the_file_is_deleted(store, tmp_path):
    rows = [
        write_row(store, name, [score]) for name, score in (("a b", 0.1), ("a-b", 0.2), ("c", 0.3))
    ]
    table, file = load_table(make_manifest(rows), store), tmp_path / "toy.numbers.tex"
    previous = {"a-b": "10.00", "a-b-again": "20.00", "c": "29.00"}
    file.write_text("\n".join(rf"\setdetsweep{{toy/{k}/mAP}}{{{v}}}" for k, v in previous.items()))
    for _ in range(2):
        write_latex_files(table, tmp_path)
        macros = parse_macros(file.read_text(encoding="utf-8"))
        assert macros["toy/a-b/mAP"].startswith(r"\PackageError")
        assert (macros["toy/a b/mAP"], macros["toy/c/mAP"]) == ("10.00", "30.00")
    file.unlink()
    write_latex_files(table, tmp_path)
    assert parse_macros(file.read_text(encoding="utf-8"))["toy/a-b/mAP"] == "20.00"


def test_numbers_file_under_an_obsolete_name_is_rejected(store, tmp_path):
    (tmp_path / "my-study.numbers.tex").write_text(r"\setdetsweep{my-study/a/mAP}{1.00}")
    table = load_table(make_manifest([write_row(store, "a", [0.5])], name="my study"), store)
    with pytest.raises(InputError, match="no longer updated"):
        write_latex_files(table, tmp_path)


def test_row_labels_are_visually_distinct(store):
    labels = get_row_labels(make_manifest([write_row(store, name, [0.5]) for name in NAMES]), store)
    assert len({" ".join(unicodedata.normalize("NFC", text).split()) for text in labels}) == len(
        NAMES
    )
    assert {"a b", "caf\u00e9", r"cafe\u0301", "基线", "a (tuned)"} < set(labels)


def test_alias_does_not_rewrite_part_of_another_name(store):
    names = ["a", "a=1", "a, b", "a (tuned)", "AP_small"]
    manifest = make_manifest([write_row(store, name, [0.5]) for name in names], names={"a": "Ours"})
    assert get_row_labels(manifest, store) == ["Ours", *names[1:]]
    assert "AP-S" not in render_table(load_table(manifest, store), "latex")


def test_aliases_apply_to_levels_with_separators(store):
    manifest = make_design(
        store, {"loss": ["none", "α=1, β=2", "baseline"]}, names={"α=1, β=2": "Focal", "none": "CE"}
    )
    assert get_row_labels(manifest, store) == ["CE", "Focal", "loss=baseline"]
    levels = build_layout(load_table(manifest, store)).subtables[0].label_columns[0].cells
    assert [cell.text for cell in levels] == ["CE", "Focal", "baseline"]


def test_name_is_not_maths_when_the_caption_has_the_same_text(store):
    manifest = make_manifest([write_row(store, "$x$", [0.5])], caption="Varying $x$")
    latex = render_table(load_table(manifest, store), "latex")
    assert "Varying $x$" in latex and r"{\char36}x{\char36} & " in latex


@pytest.mark.parametrize(
    "factors",
    [{"a": ["0", "1", "1, b=1"], "b": ["0", "1"]}, {"a": ["0", "b=c"], "a=b": ["0", "c"]}],
)
def test_ambiguous_level_combinations_get_distinct_rows_and_effects(store, factors):
    macros = get_macros(make_design(store, factors), store)
    first, second = map(len, factors.values())
    assert sum(key.endswith("/mAP") for key in macros) == first * second
    effects = [v for k, v in macros.items() if "/effect-" in k and k.endswith("/delta")]
    assert len(set(effects)) == first * second - 1


def test_row_with_the_name_of_a_retrained_row_is_rejected():
    search = {"trials": 2, "space": {"train.lr": [0.1, 0.2]}, "retrain": {"seeds": 2}}
    design = {"rows": {"a": {}, "a (tuned)": {}}}
    with pytest.raises(InputError, match="retrained row 'a'"):
        build_rows(StudySpec.parse({"name": "toy", "design": design, "search": search}))


@pytest.mark.parametrize("keyword", ["first", "previous", "auto"])
def test_row_named_as_a_keyword_is_not_the_default_reference(store, keyword):
    rows = write_scored_rows(
        store, [({"m": "base"}, 0.5), ({"m": keyword}, 0.6), ({"m": "c"}, 0.7)]
    )
    table = load_table(make_manifest(rows), store)
    assert table.references == {keyword: "base", "c": "base"}
    assert "Δ is the difference from the first row." in build_layout(table).notes
    assert TableSpec().resolve_retrained_rows([f"{keyword} (tuned)"]).reference == "auto"


def test_each_factor_and_row_has_its_own_csv_column_and_value(store):
    factors = ("note", "factor.note", "row", "mAP_mean", "files", "delta", "top_n", "=1", "'=1")
    rows = [write_row(store, name, [0.5], {f: f"level {f}" for f in factors}) for name in NAMES]
    content = render_table(load_table(make_manifest(rows, scale=0.5), store), "csv")
    header, *lines = csv.reader(io.StringIO(content))
    assert len(set(header)) == len(header) and len({line[0] for line in lines}) == len(NAMES)
    record = dict(zip(header, lines[0], strict=True))
    assert {f"level {factor}" for factor in factors} < set(record.values())
    assert (record["mAP_mean"], record["top_n"]) == ("50", "level top_n")
    assert record["factor.files"] == "level files" and "rehearsal" in record["note"]


@pytest.mark.slow
def test_detection_directories_are_independent_of_row_order(tmp_path, cli):
    names, listings = ["-a", "A", "a", "truth.json", "基线"], []
    factors = {"rate": {name: {"train.lr": (i + 1) / 500} for i, name in enumerate(names)}}
    for index, order in enumerate((names, names[::-1])):
        design = {"rows": {name: {"rate": name} for name in order}}
        file = write_study(tmp_path, factors=factors, design=design, seeds=[0])
        _, store = run_locally(file, tmp_path / "store")
        output_directory = tmp_path / f"detections{index}"
        result = cli("detections", file, "--store", store.uri, "--out", output_directory)
        listings.append(sorted(path.name.casefold() for path in output_directory.iterdir()))
    assert listings[0] == listings[1] and len(set(listings[0])) == len(names) + 1
    compared = cli(*shlex.split(result.stdout)[1:])
    assert compared.returncode == 0, compared.stderr
    assert all(f"| {name} " in compared.stdout for name in names)
