"""The manual's links resolve, its examples work, and its generated pages are current."""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import typer

from detectors.config.yaml_reader import parse_yaml
from detectors.data.dataset import read_ground_truth
from detectors.data.synthetic import write_synthetic_dataset
from detectors.evaluation.matches import match_records
from detectors.evaluation.results.coco_dictionary import write_detections, write_ground_truth
from orchestrator.cli import app
from tests.result_files import make_near_perfect_detections
from tests.studies import COMMAND, run_detsweep, run_locally, write_study
from tools.generate_reference import OUTPUT_DIRECTORY, PAGE_RENDERERS, render_page

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
GENERATED_PAGES = [OUTPUT_DIRECTORY / file_name for file_name in PAGE_RENDERERS]
QUICKSTART_PAGE, INFERENCE_PAGE = DOCS / "quickstart.md", DOCS / "guides/inference.md"
LATEX_PAGE = DOCS / "guides/latex.md"
SHELL_LANGUAGES = ("console", "sh", "bash")
FACTORS = {"pyramid": {"none": {}, "fpn": {"model.neck.pyramid": "top_down"}}}

# The commands that cannot run here, with the reason. Only their syntax, their `detsweep` options
# and their repository paths are checked.
SYNTAX_ONLY_COMMANDS = {
    r"(make|pip|source|pytest|python -m benchmarks) ": "installs, tests or benchmarks the project",
    r"(docker|kubectl|sbatch|ray|export|cd infra/mlflow) ": "needs a deployment platform",
    r"(yolo|python tools/(train|test|train_net)\.py) ": "belongs to another framework",
    r"detsweep data download ": "needs the dataset's host",
    r"detsweep ui\b": "serves until it is interrupted",
    r"detsweep record ": "needs a run on an unlabelled split",
    r"detsweep run released-": "needs COCO and the authors' checkpoint",
}
PLANNED_COMMAND = r"detsweep (run|plan|submit) "
STANDALONE_COMMAND = r"detsweep (--version|compare|score|model|data check)\b"
STORE_COMMAND = r"detsweep (table|report|pack|show|diff|detections|sync|gc|redo|doctor)\b"


class Example(NamedTuple):
    """One shell command, or one code block in another language."""

    page: Path
    language: str
    text: str


def list_examples(page):
    """Return the examples of `page`. `text` blocks hold output or diagrams, and are omitted."""
    examples = []
    blocks = re.findall(r"^ *```(\w*)\n(.*?)^ *```", page.read_text(), re.MULTILINE | re.DOTALL)
    for language, text in blocks:
        if language in SHELL_LANGUAGES:
            lines = map(str.strip, text.replace("\\\n", "").splitlines())
            examples += [Example(page, "sh", line) for line in lines if line and line[0] != "#"]
        elif language != "text":
            examples.append(Example(page, language, text))
    return examples


def get_plugin_name(example):
    """Return the module name from a first line such as `# gate.py`, or None."""
    match = re.match(r"# (\w+)\.py\n", example.text)
    return match[1] if match and example.language == "python" else None


def classify_example(example):
    """Return the category by which a test selects `example`, or None if no test covers it."""
    page, language, text = example
    if language == "yaml":
        return "yaml"
    if plugin_name := get_plugin_name(example):
        studies = [other.text for other in list_examples(page) if other.language == "yaml"]
        return "plugin" if any(f'"{plugin_name}:' in study for study in studies) else None
    if language == "sh":
        if any(re.match(pattern, text) for pattern in SYNTAX_ONLY_COMMANDS):
            return "syntax only"
        if re.match(PLANNED_COMMAND, text):
            return "planned"
        if re.match(STANDALONE_COMMAND, text):
            return "standalone"
    if language in ("sh", "python") and page in (QUICKSTART_PAGE, INFERENCE_PAGE):
        return "quickstart"
    if language == "sh" and page.name == "README.md" and text.startswith("detsweep init "):
        quickstart_commands = [shlex.split(other.text) for other in QUICKSTART_COMMANDS]
        return "quickstart" if shlex.split(text, comments=True) in quickstart_commands else None
    if language == "sh" and re.match(STORE_COMMAND, text):
        return "store"
    if language == "latex" and page == LATEX_PAGE:
        return "latex"
    if language == "python":
        if "detsweep.run(" in text:
            return "python training"
        return "transformers" if "from transformers" in text else "python"
    return None


def select_examples(category):
    return [example for example in EXAMPLES if classify_example(example) == category]


def parametrize_examples(examples):
    ids = [f"{example.page.name}-{index}" for index, example in enumerate(examples)]
    return pytest.mark.parametrize("example", examples, ids=ids)


def list_links(page):
    """Return the target file and the anchor of each relative link of `page`."""
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())


def list_anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def parse_arguments(example):
    """Return the arguments that follow `detsweep` in a command."""
    return shlex.split(example.text, comments=True)[1:]


QUICKSTART_COMMANDS = [
    example
    for page in (QUICKSTART_PAGE, INFERENCE_PAGE)
    for example in list_examples(page)
    if example.language == "sh"
]
EXAMPLES = [
    example for page in PAGES if page not in GENERATED_PAGES for example in list_examples(page)
]
SHELL_COMMANDS = [example for example in EXAMPLES if example.language == "sh"]
DETSWEEP_COMMANDS = [example for example in SHELL_COMMANDS if example.text.startswith("detsweep ")]


@pytest.fixture(scope="module")
def workspace_template(tmp_path_factory):
    """A directory with the datasets, result files and plugins that the examples name."""
    directory = tmp_path_factory.mktemp("workspace")
    write_synthetic_dataset(directory / "my-data", {"train": 8, "val": 4, "test": 8})
    ground_truth = read_ground_truth(directory / "my-data", "test")
    write_ground_truth(ground_truth, directory / "instances_val2017.json")
    for row_index, row in enumerate(["base", "ours", "rtmdet", "yolo"]):
        for seed in range(2):
            detections = make_near_perfect_detections(ground_truth, 2 * row_index + seed)
            write_detections(ground_truth, detections, directory / row / f"seed{seed}.json")
    shutil.copytree(directory / "my-data/JPEGImages", directory / "json-data")
    for split in ("train", "test"):
        entries = [
            {"file": image.name, "boxes": [[10, 10, 60, 60]], "classes": ["shape"]}
            for image in sorted(directory.glob(f"json-data/{split}_*.jpg"))
        ]
        (directory / f"json-data/{split}.json").write_text(json.dumps(entries))
    shutil.copytree(ROOT / "examples", directory / "examples")
    shutil.copy(ROOT / "examples/own-detector/centres.py", directory)
    for example in select_examples("plugin"):
        (directory / f"{get_plugin_name(example)}.py").write_text(example.text)
    write_study(directory, "study", factors=FACTORS, seeds=[0, 1]).rename(directory / "study.yaml")
    return directory


@pytest.fixture
def workspace(workspace_template, tmp_path, monkeypatch):
    """A copy of `workspace_template`, as the working directory."""
    shutil.copytree(workspace_template, tmp_path, dirs_exist_ok=True)
    (tmp_path / "BCCD").symlink_to(tmp_path / "my-data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_examples_and_links_are_collected():
    assert sum(len(list_links(page)) for page in PAGES) >= 250
    assert len(DETSWEEP_COMMANDS) >= 60
    assert len(select_examples("yaml")) >= 20


def test_every_example_is_covered_by_a_test():
    assert select_examples(None) == []


@pytest.mark.parametrize(
    ("language", "text"),
    [("sh", "curl example.org"), ("sh", "detsweep jobs status"), ("toml", "a = 1"), ("", "ls")],
)
def test_unknown_example_is_not_covered(language, text):
    assert classify_example(Example(DOCS / "index.md", language, text)) is None


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_repository_paths_exist(page):
    for target, anchor in list_links(page):
        file = page.parent / target if target else page
        assert file.exists(), target
        assert not anchor or anchor in list_anchors(file), f"{target}#{anchor}"
    text = page.read_text()
    paths = re.findall(r"(?<=[ `])(?:examples|experiments|infra|tests)/[\w./-]*\w", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []
    for module in re.findall(r"python -m ((?:benchmarks|tests)[\w.]*(?: [a-z_]+)?)", text):
        name = module.replace("benchmarks ", "benchmarks.").split()[0]
        assert name == "benchmarks" or (ROOT / f"{name.replace('.', '/')}.py").exists(), module


@pytest.mark.parametrize("file_name", PAGE_RENDERERS)
def test_generated_page_is_current(file_name):
    committed_text = (OUTPUT_DIRECTORY / file_name).read_text(encoding="utf-8")
    assert committed_text == render_page(file_name), f"{file_name} is stale; run `make docs`"


def test_navigation_lists_every_page():
    navigation = tomllib.loads((ROOT / "zensical.toml").read_text())["project"]["nav"]
    listed_pages = re.findall(r"[\w/-]+\.md", json.dumps(navigation))
    assert sorted(DOCS / page for page in listed_pages) == sorted(DOCS.rglob("*.md"))


def test_site_builds_strictly_without_external_resources(tmp_path):
    shutil.copytree(DOCS, tmp_path / "docs")
    shutil.copy(ROOT / "zensical.toml", tmp_path)
    command = [sys.executable, "-m", "zensical", "build", "--strict"]
    subprocess.run(command, check=True, cwd=tmp_path)
    assert "letterbox" in (tmp_path / "site/search.json").read_text()
    external_resource = r'<(?:link|script|img|iframe)\b[^>]*(?:href|src)="(?:https?:)?//[^>]*>'
    for file in (tmp_path / "site").rglob("*.html"):
        assert re.findall(external_resource, file.read_text()) == [], file


def test_commands_have_valid_shell_syntax():
    for example in SHELL_COMMANDS:
        subprocess.run(["bash", "-n", "-c", example.text], check=True)


@parametrize_examples(DETSWEEP_COMMANDS)
def test_command_and_its_options_exist(example):
    command, arguments = typer.main.get_command(app), parse_arguments(example)
    while hasattr(command, "commands") and not arguments[0].startswith("--"):
        command = command.commands[arguments.pop(0)]
    options = {name for option in command.params for name in option.opts + option.secondary_opts}
    assert {argument for argument in arguments if argument.startswith("--")} <= options


@parametrize_examples(select_examples("yaml"))
def test_yaml_example_can_be_planned(cli, workspace, example):
    study = parse_yaml(example.text, example.page)
    if "model" in study:
        study = {"set": study}
    settings = study.get("set", {})
    settings.pop("init", None)  # the id of a run in the reader's store
    if not re.search(r"results:|runner:|data\.format:", example.text):
        settings.pop("data.path", None)  # other studies can be planned without their dataset
    (workspace / "example.yaml").write_text(json.dumps(study))
    result = cli("plan", "example.yaml")
    assert result.returncode == 0, result.stderr


def list_plan_arguments():
    """Return the distinct `plan` arguments that correspond to the training commands."""
    parser = argparse.ArgumentParser()
    parser.add_argument("study")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--scale", default="1")
    plans = set()
    for example in select_examples("planned"):
        options, _ = parser.parse_known_args(parse_arguments(example)[1:])
        # The papers' studies have `data.expect`, and are planned without their dataset.
        overrides = [f"--set={item}" for item in options.set if item != "data.path=VOCdevkit"]
        plans.add((options.study, f"--scale={options.scale}", *overrides))
    return sorted(plans)


@pytest.mark.parametrize("arguments", list_plan_arguments(), ids=" ".join)
def test_training_command_can_be_planned(cli, workspace, arguments):
    result = cli("plan", *arguments)
    assert result.returncode == 0, result.stderr


@parametrize_examples(select_examples("standalone"))
def test_standalone_command_succeeds(cli, workspace, example):
    result = cli(*parse_arguments(example))
    assert result.returncode == 0, result.stderr


@parametrize_examples(select_examples("python"))
def test_python_example_runs(workspace, example):
    ground_truth = read_ground_truth(workspace / "my-data", "test")
    records = [
        match_records(ground_truth, make_near_perfect_detections(ground_truth, 0), "coco")
    ] * 6
    runs = [(f"run{index}", (0.5 + index / 100, item)) for index, item in enumerate(records)]
    variables = {
        "ground_truth": ground_truth,
        "detections": make_near_perfect_detections(ground_truth, 0),
        "weights": np.ones((2, len(ground_truth)), int),
        "records": records[0],
        "base_runs": dict(runs[:3]),
        "fpn_runs": dict(runs[3:]),
    }
    exec(example.text, variables)


@parametrize_examples(select_examples("transformers"))
def test_transformers_example_writes_a_valid_result_file(cli, workspace, example):
    import torch
    import transformers

    backbone = transformers.ResNetConfig(hidden_sizes=[8] * 4, depths=[1] * 4, embedding_size=8)
    config = transformers.DetrConfig(
        backbone_config=backbone,
        d_model=32,
        encoder_layers=1,
        decoder_layers=1,
        num_queries=5,
        id2label=dict(enumerate(read_ground_truth(workspace / "my-data", "test").classes)),
    )
    torch.manual_seed(0)
    variables = {
        "json": json,
        "torch": torch,
        "Path": Path,
        "model": transformers.DetrForObjectDetection(config).eval(),
        "processor": transformers.DetrImageProcessor(size={"height": 64, "width": 64}),
        "test_images": sorted(workspace.glob("my-data/JPEGImages/test_*.jpg")),
    }
    exec(example.text, variables)
    result = cli("score", "my-data", "ours-seed0.json", "--split", "test")
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_commands_and_latex_example_succeed_on_a_finished_study(cli, workspace):
    run_locally(workspace / "study.yaml", workspace / "detsweep-store")
    run_id = json.loads(cli("status", "study.yaml", "--json").stdout)["runs"][0]["id"]
    for example in select_examples("store"):
        arguments = [run_id if item == "RUN" else item for item in parse_arguments(example)]
        result = cli(*arguments)
        assert result.returncode == 0, f"{example.text}: {result.stderr}"
    for example in select_examples("latex"):
        (workspace / "paper.tex").write_text(example.text)
        subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper.tex"], check=True)


@pytest.mark.slow
def test_quickstart_and_inference_examples_succeed(real_data, tmp_path):
    (tmp_path / "my-data").symlink_to(real_data / "coco8_yolo")
    (tmp_path / "my-photos").symlink_to(real_data / "coco8_yolo/images/val2017")
    shutil.copyfile(next((tmp_path / "my-photos").iterdir()), tmp_path / "photo.jpg")
    environment = os.environ | {
        "PATH": f"{Path(COMMAND[0]).parent}{os.pathsep}{os.environ['PATH']}"
    }
    study_file = tmp_path / "study.yaml"
    for _, _, line in QUICKSTART_COMMANDS:
        if line == "detsweep run quickstart":  # test_python_training_example_runs trains it
            continue
        if "RUN" in line:
            status = run_detsweep("status", study_file, "--json", cwd=tmp_path)
            line = line.replace("RUN", json.loads(status.stdout)["runs"][0]["id"])
        subprocess.run(line, shell=True, check=True, cwd=tmp_path, env=environment)
        if " init " in line:  # shorten the study from an hour to a minute
            settings = "  train.steps: 2\n  train.batch: 2\n  model.size: 64\n"
            settings += "  resources.max_concurrent: 1\n"
            text = re.sub(r"(  (model|train|augment)\..*\n)+", settings, study_file.read_text())
            study_file.write_text(text.replace("[0, 1, 2]", "[0]"))
    assert r"\toprule" in (tmp_path / "tables/study.tex").read_text()
    assert (tmp_path / "figures/differences.pdf").exists()
    assert len(list((tmp_path / "detections").rglob("*.boxes.jpg"))) == 4

    script = [
        "import cv2, json, mlflow, onnxruntime, pandas",
        "from pathlib import Path",
        "image = cv2.imread('photo.jpg', cv2.IMREAD_COLOR_RGB)",
        *(item.text for item in select_examples("quickstart") if item.language == "python"),
        "assert len(boxes) == len(detections) > 0",
    ]
    subprocess.run([sys.executable, "-c", "\n".join(script)], check=True, cwd=tmp_path)


@pytest.mark.slow
@parametrize_examples(select_examples("python training"))
def test_python_training_example_runs(real_data, tmp_path, example):
    shutil.copyfile(
        next((real_data / "coco8_yolo/images/val2017").iterdir()), tmp_path / "photo.jpg"
    )
    script = re.sub(r"scale=[\d.]+", "scale=0.02", example.text)
    script = script.replace('{"train.lr"', '{"resources.max_concurrent": 1, "train.lr"')
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert "baseline" in output and (tmp_path / "boxes.jpg").exists()
