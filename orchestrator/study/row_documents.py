"""A row's settings as one nested mapping, built without opening the dataset."""

from typing import Any

from orchestrator.study.factors import RUNNER_KEYS
from orchestrator.study.recipes import read_recipe
from orchestrator.study.settings import Setting, apply_settings, has_key_overlap


def list_row_documents(
    common_settings: list[Setting], level_settings: list[Setting]
) -> list[dict[str, Any]]:
    """Return each mapping that `common_settings` and a row's `level_settings` may result in.

    There are two if the row has its own recipe. Planning replaces that recipe's `data` with the
    study's if the dataset lacks the splits that it names.
    """
    settings = [
        s for s in (*common_settings, *level_settings) if not has_key_overlap(s.key, "resources")
    ]
    study_base, row_base = (_get_base_recipe_name(group) for group in (common_settings, settings))
    recipes = [read_recipe(row_base)]
    data = recipes[0].get("data")
    names_splits = isinstance(data, dict) and any(data.get(key) for key in ("train", "eval"))
    if (
        row_base != study_base
        and names_splits
        and any(has_key_overlap(s.key, "data") for s in settings)
    ):
        recipes.append(recipes[0] | {"data": read_recipe(study_base).get("data", {})})
    changes = [
        s
        for s in settings
        if not any(has_key_overlap(s.key, key) for key in ("base", *RUNNER_KEYS))
    ]
    return [apply_settings(recipe, changes) for recipe in recipes]


def _get_base_recipe_name(settings: list[Setting]) -> str:
    return next(str(setting.value) for setting in reversed(settings) if setting.key == "base")
