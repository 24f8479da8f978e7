"""`detsweep.load_study` rejects what `plan` rejects, and needs neither dataset nor plugin."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import detsweep
import experiments
from detectors import plugins
from orchestrator.study.recipes import list_built_in_names
from tests.pins.generate import unpack_format_2
from tests.studies import write_study

EXAMPLES = sorted(map(str, Path(__file__).parents[3].glob("examples/*/study.yaml")))


@pytest.fixture(autouse=True)
def plugin_path_cleanup():
    """Reset the plugin search path after the test."""
    yield
    plugins.set_search_path(None)


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ({"train.learning_rate": 0.1}, "train.learning_rate"),
        ({"trian.lr": 0.1}, "trian"),
        ({"train.lr": -1}, "train.lr"),
        ({"train.schedule": "multistep"}, "train.schedule"),
        ({"train.keep_best": 5}, "train.keep_best"),
        ({"model.head": {"type": "multi_path", "pats": 2}}, "model.head.pats"),
        ({"model.neck.context": {"type": "checked_neck:Neck", "widht": 2}}, "widht"),
        ({"model.neck.context": "checked_neck:Nekc"}, "model.neck.context"),
        ({"data.folds": 3}, "data.folds"),
        ({"table.metrics": ["APs"]}, "table.metrics"),
        ({"table.metrics": ["mAP"], "eval.protocol": "coco"}, "table.metrics"),
        ({"table.metrics": ["Loc"]}, "table.metrics"),
        ({"table.reference": "basline"}, "table.reference"),
        ({"table.names": {"basline": "Ours"}}, "table.names"),
        ({"factors": {"f": {"a": {}, "b": {"train.batch": 0}}}}, "train.batch"),
        ({"factors": {"f": {"a": {"results": {"files": "a", "trsut": True}}}}}, "results.trsut"),
        ({"datasets": {"a": {}, "b": {"data.limt": 3}}}, "data.limt"),
        ({"search": {"space": {"train.lrr": [0.1, 0.2]}}}, "train.lrr"),
        ({"search": {"space": {"train.ema": {"low": 0.5, "high": 1.5}}}}, "train.ema"),
        ({"search": {"space": {"train.lr": [0.1]}, "objective": "APs"}}, "search.objective"),
    ],
)
def test_invalid_overrides_are_rejected_without_the_dataset(tmp_path, overrides, key):
    source = "class Neck:\n    def __init__(self, shapes, *, width: int = 1): ...\n"
    (tmp_path / "checked_neck.py").write_text(source)
    study = write_study(tmp_path)
    shutil.rmtree(tmp_path / "shapes")
    detsweep.load_study(study)
    with pytest.raises(detsweep.InputError) as raised:
        detsweep.load_study(study, overrides)
    assert key in raised.value.key and "study.yaml" in str(raised.value.source)


def test_the_last_level_of_a_large_grid_is_validated(tmp_path):
    factors = {"last": {"a": {}, "b": {"train.lr": 0}}}
    factors |= {f"f{index}": {"a": {}, "b": {}} for index in range(11)}
    with pytest.raises(detsweep.InputError, match=r"factors\.last\.b"):
        detsweep.load_study(write_study(tmp_path, factors=factors))


def test_built_in_studies_recipes_and_examples_are_valid():
    for directory in (experiments.STUDIES, experiments.RECIPES):
        for name in list_built_in_names(directory):
            detsweep.load_study(name)
    for file in EXAMPLES:
        detsweep.load_study(file)


def test_reading_results_needs_no_dataset_or_plugin(tmp_path, monkeypatch):
    monkeypatch.chdir(unpack_format_2(tmp_path))
    for directory in ("shapes", "others", "results"):
        shutil.rmtree(directory)
    Path("gain.py").unlink()
    for name in ("rule", "folds", "datasets", "search", "plugin"):
        assert len(detsweep.table(detsweep.load_study(f"{name}.yaml", {"table.decimals": 1})))
    with pytest.raises(detsweep.InputError, match=r"train\.lrr"):
        detsweep.load_study("plugin.yaml", {"train.lrr": 1})
    with pytest.raises(detsweep.InputError, match=r"table\.metrics"):
        detsweep.load_study("packs/plugin.zip", {"table.metrics": ["APs"]})

    script = "import sys, detsweep; detsweep.runs('plugin.yaml'); detsweep.table('folds.yaml');"
    script += "detsweep.table('packs/rule.zip'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
