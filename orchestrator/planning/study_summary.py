"""A study file's recipe and levels, as its manifest records them."""

from orchestrator.store.manifest import StudySummary
from orchestrator.study.factors import find_condition_factors
from orchestrator.study.loader import Study
from orchestrator.study.locations import map_setting_strings, shorten_setting
from orchestrator.study.settings import Setting


def summarize_study(study: Study) -> StudySummary:
    """Return the recipe, level settings and condition factors of `study`, with paths shortened."""
    changes = {
        factor: {
            level: {setting.key: _shorten_locations(setting) for setting in settings}
            for level, settings in levels.items()
        }
        for factor, levels in study.levels.items()
    }
    recipe = [
        _shorten_locations(setting) for setting in study.common_settings if setting.key == "base"
    ][-1]
    return StudySummary(
        recipe=str(recipe), changes=changes, conditions=find_condition_factors(study.levels)
    )


def _shorten_locations(setting: Setting) -> object:
    """Replace absolute paths and URLs with file names, since reports are shared."""
    return map_setting_strings(
        setting.value, setting.key, lambda _, text: shorten_setting(text), shorten_setting
    )
