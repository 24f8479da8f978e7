"""Scoring on images that the initial weights were trained on is rejected, or stated."""

import json
import shutil

import pytest
from PIL import Image

from detectors.base.errors import InputError
from orchestrator.execution.publish import publish_table
from orchestrator.planning.planner import make_plan
from orchestrator.store import Store
from orchestrator.store.weights import resolve_init_weights
from orchestrator.study.loader import load_study
from tests.pins.generate import unpack_format_1, unpack_format_2
from tests.studies import run_locally, write_study

SHORT_TRAINING = {"train.steps": 2}


@pytest.fixture(scope="module")
def init_chain(tmp_path_factory):
    """A study file, its store, and two runs: one trained on `val`, and its child on `train`."""
    directory = tmp_path_factory.mktemp("chain")
    study = write_study(directory, set=SHORT_TRAINING)
    plan, store = run_locally(study, directory / "store", "data.train=val")
    parent = plan.runs[0].id
    child = run_locally(study, store.uri, f"init={parent}")[0].runs[0].id
    return study, store, parent, child


def plan_study(study, store, *overrides):
    """Return the plan of `study` with `overrides`, with `init` resolved in `store`."""
    return make_plan(resolve_init_weights(load_study(study, overrides), store), "fp32", store)


def list_caveat_kinds(plan):
    """Return the kind of each caveat of `plan`."""
    return [caveat.kind for caveat in plan.manifest.caveats]


@pytest.mark.parametrize(
    ("overrides", "counts"),
    [
        (["data.eval=val"], "8 of the 8"),
        (["data.eval=val+test"], "8 of the 28"),
        (["data.train=val", "data.eval=val", "train.steps=0"], "8 of the 8"),
        (["data.train=val+test", "data.eval=null", "data.folds=2"], "8 of the 28"),
    ],
)
def test_overlap_with_any_ancestor_is_rejected(init_chain, overrides, counts):
    study, store, *runs = init_chain
    for run in runs:
        with pytest.raises(InputError, match=rf"init: .* trained on {counts} images"):
            plan_study(study, store, f"init={run}", *overrides)


def test_disjoint_test_images_give_no_caveat(init_chain):
    study, store, _, child = init_chain
    assert list_caveat_kinds(plan_study(study, store, f"init={child}")) == []


def test_allowed_overlap_is_stated_in_every_format(init_chain, cli):
    study, store, parent, _ = init_chain
    overrides = [f"init={parent}", "data.train=val+test", "data.eval=null", "data.folds=2"]
    overrides += ["data.allow_overlap=true", "name=allowed"]
    plan, _ = run_locally(study, store.uri, *overrides)
    publish_table(plan.manifest, store)
    files = (study.parent / "store/tables").glob("allowed.*")
    texts = [file.read_text() for file in files]
    assert len(texts) == 7
    for text in texts:
        assert "initial weights were trained on 28.6" in text
        assert "did not train on" not in text
    options = [f"--set={override}" for override in overrides]
    table = json.loads(cli("table", study, "--store", store.uri, "--json", *options).stdout)
    assert [caveat["kind"] for caveat in table["caveats"]] == ["test_overlap"]


def test_copied_weights_are_traced_by_checksum(init_chain, tmp_path):
    study, store, _, child = init_chain
    copy = shutil.copy(store.get_run_directory(child).weights.path, tmp_path / "copy.safetensors")
    with pytest.raises(InputError, match="trained on 8 of the 8"):
        plan_study(study, store, f"init={copy}", "data.eval=val")
    other_store = Store(tmp_path / "other")
    plan = plan_study(study, other_store, f"init={copy}", "data.eval=val")
    assert list_caveat_kinds(plan) == ["unknown_init"]


def test_weights_in_another_store_are_traced_without_their_dataset(init_chain, tmp_path):
    study = write_study(tmp_path / "first", set=SHORT_TRAINING | {"data.train": "val"})
    plan, store = run_locally(study, tmp_path / "first/store")
    shutil.rmtree(tmp_path / "first/shapes")
    init = f"init={store.get_run_directory(plan.runs[0].id).weights.path}"
    with pytest.raises(InputError, match="trained on 8 of the 8"):
        plan_study(init_chain[0], Store(tmp_path / "store"), init, "data.eval=val")


def test_validation_images_of_keep_best_count_as_trained_on(init_chain):
    study, store, *_ = init_chain
    run = run_locally(study, store.uri, "data.val=val", "train.keep_best=1")[0].runs[0]
    with pytest.raises(InputError, match="trained on 8 of the 8"):
        plan_study(study, store, f"init={run.id}", "data.eval=val")


def test_search_states_that_its_holdout_was_trained_on(init_chain):
    study, store, _, child = init_chain
    search = "search={space: {train.lr: [0.01, 0.02]}, trials: 1, retrain: 1}"
    assert list_caveat_kinds(plan_study(study, store, f"init={child}", search)) == [
        "selection_overlap"
    ]


@pytest.mark.parametrize("unpack", [unpack_format_1, unpack_format_2])
def test_runs_of_a_moved_store_without_records_are_traced(tmp_path, unpack):
    directory = unpack(tmp_path)
    store = Store(directory / "detsweep-store")
    (manifest,) = store.list_manifests("search").values()
    init = f"init={manifest.rows[0].runs[0].id}"
    overrides = [init, "search=null", "train.steps=0", "data.eval=train"]
    with pytest.raises(InputError, match="trained on 12 of the 12"):
        plan_study(directory / "search.yaml", store, *overrides)


def test_recompressed_copies_of_an_ancestors_images_are_rejected(init_chain, tmp_path):
    study, store, parent, _ = init_chain
    dataset = shutil.copytree(study.parent / "shapes", tmp_path / "shapes")
    for file in (dataset / "JPEGImages").iterdir():
        with Image.open(file) as image:
            image.copy().save(file, quality=80)
    with pytest.raises(InputError, match=r"trained on \d of the 8"):
        plan_study(study, store, f"init={parent}", f"data.path={dataset}", "data.eval=val")


def test_boolean_seed_is_rejected(init_chain):
    with pytest.raises(InputError, match="seeds: should contain numbers, not true"):
        load_study(init_chain[0], ["seeds=[true]"])
