"""Compilation of the LaTeX output. Requires pdflatex, lualatex, booktabs and pdftotext."""

import re
import subprocess
from itertools import product

import numpy as np
import pytest
import safetensors.numpy

from orchestrator.planning.planner import make_plan
from orchestrator.store.records import Latency
from orchestrator.study.loader import load_study
from orchestrator.tables.paper.files import PaperRenderer
from orchestrator.tables.paper.keys import make_default_label
from orchestrator.tables.paper.reassigned_keys import block_reassigned_keys
from tests.ambiguous_names import NAMES
from tests.fake_stores import (
    DATA_REF,
    SPECIAL_CHARACTER_NAMES,
    create_store,
    load_table,
    make_manifest,
    write_grid_study,
    write_row,
    write_search_study,
    write_two_dataset_study,
)
from tests.orchestrator.tables.test_published import PUBLISHED_VALUES

pytestmark = pytest.mark.slow


def compile_latex(directory, tables, preamble, options="", prose="", engine="pdflatex"):
    """Compile all LaTeX files of `tables` into one PDF, and return its text and the TeX log."""
    papers = [PaperRenderer(table).render_files() for table in tables]
    preamble += "".join(f"{paper.pop('numbers.tex')}\n" for paper in papers)
    labels = [make_default_label(table.manifest.name) for table in tables]
    prose += "".join(
        f" Table~\\ref{{{table.manifest.table.label or label}}}."
        for table, label in zip(tables, labels, strict=True)
    )
    body = "\n\\clearpage\n".join("\n".join(paper.values()) for paper in papers)
    header = f"\\documentclass[{options}]{{article}}{preamble}\\begin{{document}}"
    (directory / "t.tex").write_text(
        f"{header}\n{prose}\n\n{body}\n\\end{{document}}", encoding="utf-8"
    )
    command = [engine, "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "t"]
    for _ in range(2):
        result = subprocess.run(
            command, cwd=directory, capture_output=True, text=True, errors="replace"
        )
        assert result.returncode == 0, result.stdout[-2000:]
    text = subprocess.check_output(["pdftotext", "-layout", "t.pdf", "-"], cwd=directory, text=True)
    return text, result.stdout


def get_min_font_size(directory):
    """Return the smallest font size in the PDF in `directory`, in points."""
    command = ["pdftohtml", "-xml", "-stdout", "-zoom", "1", "t.pdf"]
    fonts = subprocess.check_output(command, cwd=directory, text=True, errors="replace")
    return min(map(int, re.findall(r'<fontspec [^>]*size="(\d+)"', fonts)))


def test_special_characters_compile_as_text_with_only_booktabs(tmp_path):
    store = create_store(tmp_path)
    rows = [write_row(store, name, [0.5, "failed"]) for name in SPECIAL_CHARACTER_NAMES]
    manifests = [
        make_manifest(rows, name=SPECIAL_CHARACTER_NAMES[0], scale=0.5),
        write_grid_study(store, layout="checks", name="grid"),
    ]
    tables = [load_table(manifest, store) for manifest in (*manifests, write_search_study(store))]
    text, _ = compile_latex(tmp_path, tables, r"\usepackage{booktabs}")
    # TeX's default fonts draw an underscore as a rule, which is not text.
    compact_text = "".join(text.split()).replace("_", "")
    for expected in ("ab&50%<b>", "=1+1", "[x]*y*|$z$\\q{#}", "α=0.5next", "rehearsal"):
        assert expected in compact_text


def test_number_macros_and_math_render_in_prose(tmp_path):
    store = create_store(tmp_path)
    keys = {
        "label": "tab:mine",
        "caption": r"Gains at $\alpha=1$ for \$5, as in Table~\ref{tab:mine}",
        "names": {"fpn": r"$\beta$-FPN"},
    }
    table = load_table(write_two_dataset_study(store, **keys), store)
    keys = ("cells-fpn/mAP", "cars-fpn/delta", "cars-fpn/verdict", "overall-fpn/abs-delta")
    prose = " ".join(rf"(\detsweep{{toy/{key}}})" for key in keys)
    text, _ = compile_latex(
        tmp_path,
        [table],
        r"\usepackage{booktabs}",
        prose=prose + r" $x=\detsweep{toy/cars-fpn/delta}$",
    )
    for expected in (
        "(55.00) (−3.00) (worse) (1.00) x = −3.00 Table 1.",
        "Gains at α = 1 for $5, as in Table 1",
        "β-FPN",
    ):
        assert expected in text


@pytest.mark.parametrize("engine", ["pdflatex", "lualatex"])
def test_every_name_compiles_and_its_macro_expands_to_its_score(tmp_path, engine):
    store = create_store(tmp_path)
    data = DATA_REF.model_copy(update={"classes": ("猫", "狗", "a b", "a-b")})
    rows = [
        write_row(store, name, [(index + 1) / 200], data=data) for index, name in enumerate(NAMES)
    ]
    tables = [
        load_table(make_manifest(rows, name="实验 1", per_class=True), store),
        load_table(make_manifest(rows[:1], name="实验"), store),
    ]
    keys = re.findall(
        r"\\setdetsweep\{([^{}]*/mAP)\}", PaperRenderer(tables[0]).render_files()["numbers.tex"]
    )
    prose = " ".join(rf"(\detsweep{{{key}}})" for key in keys)
    text, log = compile_latex(
        tmp_path, tables, r"\usepackage{booktabs}", prose=prose, engine=engine
    )
    expected = "".join(f"({(index + 1) / 2:.2f})" for index in range(len(NAMES)))
    assert expected in "".join(text.split())
    assert not re.findall(r"undefined|multiply.defined", log)
    assert engine != "pdflatex" or "[U+57FA][U+7EBF]" in "".join(text.split())


def test_reassigned_key_is_a_latex_error(tmp_path):
    store = create_store(tmp_path)
    table = load_table(
        make_manifest([write_row(store, "a b", [0.1]), write_row(store, "a-b", [0.2])]), store
    )
    previous = "\\setdetsweep{toy/a-b/mAP}{10.00}\n\\setdetsweep{toy/a-b-again/mAP}{20.00}"
    numbers = block_reassigned_keys(PaperRenderer(table).render_files()["numbers.tex"], previous)
    assert "10.00" in compile_latex(tmp_path, [], numbers, prose=r"\detsweep{toy/a b/mAP}")[0]
    for key, message in (("a-b", "referred to another name"), ("a-b-again", "There is no number")):
        with pytest.raises(AssertionError, match=message):
            compile_latex(tmp_path, [], numbers, prose=rf"\detsweep{{toy/{key}/mAP}}")


@pytest.fixture(scope="module")
def wide_tables(tmp_path_factory):
    """The tables of the papers' studies and of three large designs, with random scores."""
    store, tables, rng = create_store(tmp_path_factory.mktemp("wide")), [], np.random.default_rng(0)

    def load_with_random_scores(manifest):
        names = [n for n in manifest.table.metrics if n.startswith(("mAP", "AP", "C"))]
        rows = []
        for original in manifest.rows:
            generated = write_row(
                store, f"{manifest.name} {original.name}", [0.5] * 3, data=original.data
            )
            mean = rng.uniform(0.3, 0.4)
            for run, value in zip(generated.runs, rng.normal(mean, 0.003, 3), strict=True):
                evaluation_directory = store.get_evaluation_directory(run)
                evaluation_directory.result.update(metrics=dict.fromkeys(names, value))
                times = {"forward_ms": 9, "total_ms": 12, "spread_ms": (11.5, 13)}
                evaluation_directory.get_latency_file().write(
                    Latency(device="A100", threads=1, precision="fp32", **times)
                )
                arrays = {"groups": np.array([60]), "values": rng.normal(value, 0.002, 1000)}
                evaluation_directory.get_resampled_file(names[0], 1000).write_bytes(
                    safetensors.numpy.save(arrays)
                )
            data = original.data.model_copy(update={"labelled": True})
            rows.append(
                generated.model_copy(
                    update={"name": original.name, "levels": original.levels, "data": data}
                )
            )
        return load_table(manifest.model_copy(update={"rows": tuple(rows)}), store)

    tables = [
        load_with_random_scores(make_plan(load_study(study), "fp32").manifest)
        for study in PUBLISHED_VALUES
    ]
    cells = [
        dict(zip(("pyramid", "head", "context"), original, strict=True))
        for original in product(("none", "fpn"), ("plain", "multi_path"), ("off", "on"))
    ]
    grid_rows = [write_row(store, str(cell), [], cell) for cell in cells]
    tables.append(
        load_with_random_scores(
            make_manifest(grid_rows, "grid", name="eight", metrics=["coco", "cost"])
        )
    )
    long_name_rows = [write_row(store, f"{'a very long name, ' * 4}{n}", []) for n in range(50)]
    tables.append(
        load_with_random_scores(make_manifest(long_name_rows, name="long", metrics=["mAP"]))
    )
    return [*tables, load_table(write_two_dataset_study(store, metrics=["mAP", "cost"]), store)]


@pytest.mark.parametrize("columns", ["twocolumn", "onecolumn"])
def test_tables_fit_page_with_font_of_at_least_7_points(wide_tables, tmp_path, columns):
    text, log = compile_latex(tmp_path, wide_tables, r"\usepackage{booktabs}", columns)
    assert not re.findall(r"Overfull.*|Float too large|undefined|multiply.defined", log)
    assert get_min_font_size(tmp_path) >= 7
    assert all(f"({values[0]}" in text for _, values in PUBLISHED_VALUES.values())
