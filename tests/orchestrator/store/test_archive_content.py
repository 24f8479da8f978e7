"""An archive contains the listed content of its study, unchanged, and nothing private."""

import getpass
import json
import socket
import zipfile
from pathlib import Path
from typing import get_args

import pytest
from pydantic import BaseModel

import detsweep
from detectors import plugins
from detectors.config.components import Component
from detectors.config.yaml_reader import parse_yaml
from detectors.data.dataset import read_ground_truth
from detectors.evaluation.results.coco_dictionary import write_detections
from detectors.models.transfer import WeightsFile
from orchestrator.store import Store
from orchestrator.store.packing.fields import PACKED_FIELDS, WEIGHTS_METADATA_FIELDS, ByName
from orchestrator.store.weights import load_model_artifact
from orchestrator.study.loader import StudySpec
from tests.pins.generate import unpack_format_2
from tests.result_files import make_near_perfect_detections
from tests.studies import run_locally, write_study

STORE = Path("detsweep-store")


@pytest.fixture
def pinned_directory(tmp_path, monkeypatch):
    """The working directory, with the pinned format-2 store and its studies."""
    monkeypatch.chdir(unpack_format_2(tmp_path))
    yield tmp_path
    plugins.set_search_path(None)


@pytest.fixture
def command_runner(cli):
    """A function that runs a command, asserts that it succeeds, and returns its stdout."""

    def run_command(*arguments):
        result = cli(*arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run_command


def read_entries(archive_file="new.zip"):
    """Return the content of each entry of `archive_file`, by name."""
    with zipfile.ZipFile(archive_file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def find_entries(*texts):
    """Return (text, entry name) for each of `texts` in an entry's name or content."""
    entries = read_entries().items()
    return [
        (text, name)
        for text in texts
        for name, content in entries
        if text.encode() in name.encode() + content
    ]


def list_files(*patterns):
    """Return the files in the store that match `patterns`."""
    return [file for pattern in patterns for file in STORE.glob(pattern)]


def update_json(file, **changes):
    """Merge `changes` into the JSON object in `file`."""
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def list_record_types(annotation):
    """Return the pydantic record types in the type `annotation`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return {annotation} - {Component}
    return set().union(*map(list_record_types, get_args(annotation)))


@pytest.mark.parametrize("record_type", PACKED_FIELDS, ids=lambda type_: type_.__name__)
def test_every_field_is_listed_or_omitted(record_type):
    """After adding a field, give it a rule in orchestrator/store/packing/fields.py."""
    rules = PACKED_FIELDS[record_type]
    assert rules.keys() == record_type.model_fields.keys()
    for name, field in record_type.model_fields.items() if record_type is not StudySpec else ():
        rule = rules[name].record_type if isinstance(rules[name], ByName) else rules[name]
        for nested_type in list_record_types(field.annotation):
            assert rule is nested_type and nested_type in PACKED_FIELDS, name


def test_every_key_of_new_weights_metadata_is_listed(pinned_directory):
    run_id = detsweep.runs("plugin.yaml").id[0]
    store = Store(STORE)
    trained = load_model_artifact(store.get_run_directory(run_id).weights, store, "cpu")
    trained.to_weights_file().write(file := store.root / "new.safetensors")
    assert WeightsFile.read(file).metadata.keys() <= WEIGHTS_METADATA_FIELDS.keys()


@pytest.mark.parametrize("name", ["rule", "folds", "datasets", "search", "plugin"])
def test_archive_gives_same_command_output_as_study(pinned_directory, command_runner, name):
    study = f"{name}.yaml"
    command_runner("pack", study, "--out", "new.zip")
    for command, *options in (["table"], ["table", "--json"], ["status"], ["status", "--json"]):
        assert command_runner(command, "new.zip", *options) == command_runner(
            command, study, *options
        )
    (manifest,) = Store(STORE).list_manifests(name).values()
    first, last = manifest.rows[0].name, manifest.rows[-1].name
    for command, *rows in (["show", first], ["show", last], ["diff", first, last]):
        expected = command_runner(command, study, *rows, "--json")
        expected = expected.replace(f"{manifest.origin.folder}/", "")
        assert command_runner(command, "new.zip", *rows, "--json") == expected
    assert not find_entries(manifest.origin.folder, str(pinned_directory))


def test_archive_omits_unlisted_files_and_fields(pinned_directory, command_runner):
    for file in list_files("runs/*/*.json", "runs/*/evaluations/*/*.json", "parts/*.json"):
        update_json(file, added_later="UNLISTED")
        if file.parent.name != "parts":
            file.with_name("added-later.json").write_text('{"a": "UNLISTED"}')
            file.with_name("samples.txt").write_text("UNLISTED")
    command_runner("pack", "plugin.yaml", "--out", "new.zip")
    assert not find_entries("UNLISTED", "detections")


def test_archive_omits_hosts_and_failure_details(pinned_directory, command_runner):
    run_id = json.loads(command_runner("status", "folds.yaml", "--json"))["runs"][0]["id"]
    run_directory = Store(STORE).get_run_directory(run_id)
    attempt = run_directory.provenance.read().attempts[0]
    private = {"host": "kestrel", "placement": [{"host": "osprey"}], "compiling": "in /opt/falcon"}
    run_directory.provenance.update(attempts=[attempt.model_copy(update=private)])
    next(STORE.glob(f"runs/{run_id}/evaluations/*/result.json")).unlink()
    for reason, expected in [
        ("OSError: No such file: '/nfs/jdoe/a b.jpg'", "OSError: No such file: …"),
        ("RuntimeError: NCCL timed out on osprey", "RuntimeError: NCCL timed out on …"),
        ("the loss is not finite at step 1,203", "the loss is not finite at step 1,203"),
    ]:
        run_directory.write_state("failed", reason=reason)
        command_runner("pack", "folds.yaml", "--out", "new.zip")
        assert (
            json.loads(command_runner("status", "new.zip", "--json"))["runs"][0]["reason"]
            == expected
        )
        assert not find_entries("kestrel", "osprey", "falcon", "jdoe")


def write_result_files(study_directory, files):
    """Write one result file for the test split to each path in `files`."""
    ground_truth = read_ground_truth(study_directory / "shapes", "test")
    for seed, file in enumerate(files):
        write_detections(ground_truth, make_near_perfect_detections(ground_truth, seed), file)


def test_archive_keeps_names_and_omits_comments(tmp_path, monkeypatch, command_runner):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OTHER_TOKEN", "baseline-detector")
    names = ["hf_rtdetr-r50vd-coco-o365", "hf_" + "a1" * 17, "/home/ada/best", "password", "1e-3"]
    names += [getpass.getuser(), f"on {socket.gethostname()}", "baseline-detector", "α # 0.5"]
    levels = {name: {"results": f"seed{index}.json"} for index, name in enumerate(names)}
    study = write_study(tmp_path, factors={"token": levels}, table={"reference": "first"})
    study.write_text(f"# COMMENT\n{study.read_text()}description: '1e-3'  # COMMENT\n")
    write_result_files(tmp_path, [tmp_path / level["results"] for level in levels.values()])
    run_locally(study, STORE)
    command_runner("pack", study, "--out", "new.zip")
    assert command_runner("table", "new.zip", "--json") == command_runner("table", study, "--json")
    assert parse_yaml(read_entries()["source/study.yaml"], "") == parse_yaml(study.read_text(), "")
    assert not find_entries("COMMENT")


def test_archived_caveats_keep_names_and_omit_paths(pinned_directory, command_runner):
    (file,) = STORE.glob("studies/rule/*.json")
    name = f"hf_{'a1' * 17}"
    file.write_text(file.read_text().replace("pyramid=concat", name))
    update_json(file, caveats=[f"Row '{name}' lacks /nfs/jdoe/a.jpg."])
    command_runner("pack", "rule.yaml", "--out", "new.zip")
    assert f"Row '{name}' lacks a.jpg." in command_runner("table", "new.zip", "--json")


def test_absolute_paths_become_distinct_file_names(tmp_path, monkeypatch, command_runner):
    monkeypatch.chdir(tmp_path)
    files = [tmp_path / "private dir" / name / "seed0.json" for name in ("jdoe", "acme")]
    (tmp_path / "base.yaml").write_text(f"base: tiny  # COMMENT\ndata.path: {tmp_path}/shapes\n")
    (tmp_path / "recipe.yaml").write_text(f"base: {tmp_path}/base.yaml\n")
    study = write_study(
        tmp_path,
        base=str(tmp_path / "recipe.yaml"),
        description="From /scratch/jdoe/notes.txt, as in https://arxiv.org/abs/1512.02325.",
        factors={"file": {"results": list(map(str, files))}},  # the paths name the levels
    )
    write_result_files(tmp_path, files)
    run_locally(study, STORE)
    command_runner("pack", study, "--out", "new.zip")
    assert not find_entries(str(tmp_path), "private dir", "jdoe", "acme", "COMMENT")
    assert find_entries("From notes.txt, as in https://arxiv.org/abs/1512.02325.")
    assert {"source/recipe.yaml", "source/base.yaml"} <= read_entries().keys()
    expected = command_runner("table", study, "--format", "csv")
    expected = expected.replace(str(files[0]), "seed0.json").replace(
        str(files[1]), "seed0.json (2)"
    )
    assert command_runner("table", "new.zip", "--format", "csv") == expected


def test_pack_rejects_suspicious_source_unless_allowed_or_omitted(
    pinned_directory, cli, command_runner
):
    (stored,) = STORE.glob("parts/*/code/gain.py")
    source = b"# caf\xc3\xa9\r\n# WANDB_API_KEY=0123456789abcdef0123\n" + stored.read_bytes()
    stored.write_bytes(source)
    result = cli("pack", "plugin.yaml", "--out", "new.zip")
    assert result.returncode == 2 and "gain.py, line 2, seems to hold a secret" in result.stderr
    assert "0123456789" not in result.stderr and not Path("new.zip").exists()
    assert cli("pack", "plugin.yaml", "--out", "new.zip", "--allow", "gain.py:1").returncode == 2
    command_runner("pack", "plugin.yaml", "--out", "new.zip", "--allow", "gain.py:2")
    assert read_entries()[str(stored.relative_to(STORE))] == source
    command_runner("pack", "plugin.yaml", "--out", "new.zip", "--omit", "gain.py")
    assert not find_entries("0123456789abcdef0123")


def test_pack_rejects_suspicious_setting_unless_allowed_or_omitted(
    pinned_directory, cli, command_runner
):
    study, secret = Path("plugin.yaml"), "open-sesame"
    study.write_text(study.read_text().replace('Gain"}', f'Gain", api_key: {secret}}}'))
    for file in STORE.glob("runs/*/config.json"):
        file.write_text(file.read_text().replace('Gain"', f'Gain", "api_key": "{secret}"'))
    result = cli("pack", study, "--out", "new.zip")
    assert result.returncode == 2 and "plugin.yaml, line 10: 'api_key' seems" in result.stderr
    assert not Path("new.zip").exists()
    command_runner("pack", study, "--out", "new.zip", "--allow", "api_key")
    assert find_entries(secret)
    command_runner("pack", study, "--out", "new.zip", "--omit", "api_key")
    assert not find_entries(secret)


def test_weights_without_paths_are_packed_byte_for_byte(pinned_directory, command_runner):
    command_runner("pack", "plugin.yaml", "--weights", "--out", "new.zip")
    weights = {name: data for name, data in read_entries().items() if "/weights." in name}
    assert weights and weights == {name: (STORE / name).read_bytes() for name in weights}


@pytest.mark.parametrize("damage", ["flipped", "truncated"])
def test_pack_rejects_corrupt_weights(pinned_directory, cli, command_runner, damage):
    run_id = json.loads(command_runner("status", "rule.yaml", "--json"))["runs"][1]["id"]
    file = STORE / "runs" / run_id / "weights.safetensors"
    content = file.read_bytes()
    file.write_bytes(content[:-1] + (bytes([content[-1] ^ 1]) if damage == "flipped" else b""))
    result = cli("pack", "rule.yaml", "--weights", "--out", "new.zip")
    assert result.returncode == 2 and f"detsweep redo {run_id}" in result.stderr
    assert not Path("new.zip").exists()
    command_runner("pack", "rule.yaml", "--out", "new.zip")
