"""Ids and seeded losses that must not change. The values are those of the first release."""

import json

import pytest

from detectors.config.components import COMPONENT_KINDS, get_built_in_components
from orchestrator.study.recipes import load_config
from tests.pins import generate

PINNED = json.loads(generate.PINNED_FILE.read_text())


def test_recipe_and_component_ids_match_pinned_values():
    assert generate.compute_all_ids() == PINNED["ids"]


def test_every_built_in_component_has_a_pinned_id():
    recipes = [name for name in PINNED["ids"] if ", " not in name]
    configs = [*map(load_config, recipes)]
    configs += [load_config("tiny", overrides) for overrides in generate.VARIANTS.values()]
    text = "".join(config.model_dump_json() for config in configs)
    names = [name for kind in COMPONENT_KINDS for name in get_built_in_components(kind)]
    assert [name for name in names if f'"type":"{name}"' not in text] == []


def test_seeded_losses_match_pinned_values(tmp_path):
    actual = generate.compute_all_losses(generate.unpack_format_1(tmp_path) / "shapes")
    assert actual == {name: pytest.approx(row, rel=1e-5) for name, row in PINNED["losses"].items()}
