"""The `schema` and `list` commands."""

import json
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

import experiments
from detectors.config.yaml_reader import read_yaml
from orchestrator.study.catalogue import build_study_schema

STUDY_FILES = [
    *experiments.STUDIES.glob("*.yaml"),
    *Path(__file__).parents[3].glob("examples/*/*.yaml"),
]


@pytest.fixture(scope="module")
def validator():
    """A JSON Schema validator for study files."""
    return Draft202012Validator(json.loads(json.dumps(build_study_schema())))


def test_schema_command_prints_valid_schema_with_dotted_keys(cli):
    schema = json.loads(cli("schema").stdout)
    Draft202012Validator.check_schema(schema)
    keys = schema["$defs"]["changes"]["properties"].keys()
    assert {"train.lr", "resources.workers", "model.backbone.weights", "init"} <= keys


@pytest.mark.parametrize("file", STUDY_FILES, ids=lambda file: file.stem)
def test_schema_accepts_built_in_and_example_studies(validator, file):
    validator.validate(read_yaml(file))


@pytest.mark.parametrize(
    "study",
    [
        {"sedes": [0]},
        {"set": {"train.lrr": 1}},
        {"set": {"train": {"lr": -1}}},
        {"set": {"model.head": "multipath"}},
        {"factors": {"a": {"b": {"model.neck.pyramid": {"type": "top_down", "widht": 8}}}}},
    ],
)
def test_schema_rejects_invalid_study(validator, study):
    assert not validator.is_valid(study)


def test_list_command_describes_recipes_components_and_studies(cli):
    catalog = json.loads(cli("list", "--json").stdout)
    assert all(entry["description"] for entries in catalog.values() for entry in entries)
    assert {"ssd300", "faster-rcnn"} <= {recipe["name"] for recipe in catalog["recipes"]}
    [sgd] = [component for component in catalog["parts"] if component["name"] == "sgd"]
    assert sgd["options"]["momentum"]["default"] == 0.9
    assert "momentum: 0.9" in cli("list", "parts").stdout
    assert "quickstart" in cli("list", "studies").stdout
