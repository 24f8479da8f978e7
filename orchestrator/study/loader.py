"""The schema of a study file, and loading one with command-line overrides."""

import gc
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, NonNegativeFloat, field_validator, model_validator

import experiments
from detectors import plugins
from detectors.base.errors import InputError, format_suggestion
from detectors.base.files import compute_json_digest
from detectors.config.run import RunConfig, Seed
from detectors.config.schema import Schema, make_validation_error
from orchestrator.study.factors import DATASET, expand_list_factor
from orchestrator.study.loggers import Loggers
from orchestrator.study.recipes import find_yaml_file, read_recipe, read_yaml_mapping
from orchestrator.study.resources import Resources
from orchestrator.study.run_count import MAX_RUN_COUNT, RunCounter
from orchestrator.study.search_spec import SearchSpec
from orchestrator.study.seeds import SeedRule
from orchestrator.study.settings import (
    Setting,
    annotate_error_source,
    apply_settings,
    flatten_settings,
    has_key_overlap,
    parse_overrides,
)
from orchestrator.study.table_spec import TableSpec

Design = Literal["grid", "one_at_a_time", "leave_one_out", "cumulative"]
DESIGNS = get_args(Design)


def normalize_name(raw_value: object) -> object:
    """Convert a name that YAML parsed as `true`, `false` or `null` back to that string."""
    if raw_value is None or isinstance(raw_value, bool):
        return {None: "null", True: "true", False: "false"}[raw_value]
    return raw_value


def _restore_level_names(choice: object, factors: Mapping) -> object:
    """Replace each number in `choice` with the level name that parses as that number."""

    def find_level_name(factor: str, level: object) -> object:
        names = factors.get(factor)
        if type(level) in (int, float) and isinstance(names, Mapping):
            for name in names:
                with suppress(ValueError):
                    if float(name) == level:
                        return name
        return level

    return (
        {f: find_level_name(f, level) for f, level in choice.items()}
        if isinstance(choice, Mapping)
        else choice
    )


def _replace_none_with_dict(raw_value: object) -> object:
    return {} if raw_value is None else raw_value


Name = Annotated[str, BeforeValidator(normalize_name), Field(min_length=1, max_length=200)]
Changes = Annotated[dict[str, Any], BeforeValidator(_replace_none_with_dict)]
Choice = Annotated[dict[str, Name], BeforeValidator(_replace_none_with_dict)]  # factor -> level


class NamedRows(Schema):
    """A design that lists its rows explicitly."""

    rows: Annotated[dict[Name, Choice], Field(min_length=1)]
    """The levels of each row, by row name. An omitted factor is at its first level."""


class StudySpec(Schema):
    """The top-level keys of a study file."""

    name: Name
    """The study's name in the store, MLflow and tables. Default: the file's name."""
    description: str = ""
    """Free text that describes the study."""
    base: str = "small"
    """The recipe that every row starts from: a built-in name or a recipe file."""
    set: dict[str, Any] = Field(default_factory=dict)
    """Values by dotted key, applied over the recipe in every row."""
    factors: dict[Name, Annotated[dict[Name, Changes], Field(min_length=1)]] = Field(
        default_factory=dict
    )
    """The levels of each factor, each with the keys that it sets. The first is the baseline."""
    design: Design | NamedRows = "grid"
    """The combinations of levels that become rows: a design's name, or `{rows: ...}`."""
    exclude: tuple[Annotated[Choice, Field(min_length=1)], ...] = ()
    """Combinations of levels. A row that has all the levels of an entry is dropped."""
    datasets: dict[Name, Changes] = Field(default_factory=dict)
    """Datasets by name, each with the keys that it sets. Every row runs on each dataset."""
    seeds: Annotated[tuple[Seed, ...], Field(min_length=1)] | SeedRule = (0,)
    """The seeds of each row: a list, or a rule that adds seeds until results are conclusive."""
    table: TableSpec = Field(default_factory=TableSpec)
    """The metrics, layout and comparisons of the table."""
    search: SearchSpec | None = None
    """A hyperparameter search to run for each row."""
    keep_gb: NonNegativeFloat = 20
    """The limit in GB on spare checkpoints, and separately on the weights of non-best trials."""
    loggers: Loggers = Field(default_factory=dict)
    """Ray Tune callbacks by built-in name or `module:Class`, each with its options."""

    @model_validator(mode="before")
    @classmethod
    def _drop_null_keys(cls, raw_value: Any) -> Any:
        if not isinstance(raw_value, Mapping):
            return raw_value
        return {k: v for k, v in raw_value.items() if v is not None or k not in cls.model_fields}

    @model_validator(mode="before")
    @classmethod
    def _normalize_levels(cls, raw_value: Any) -> Any:
        """Expand list factors, and match level names: `1e-3` is a string only as a mapping key."""
        if not isinstance(raw_value, Mapping) or not isinstance(raw_value.get("factors"), Mapping):
            return raw_value
        raw_value, design = dict(raw_value), raw_value.get("design")
        raw_value["factors"] = {
            f: expand_list_factor(f, factor_levels)
            for f, factor_levels in raw_value["factors"].items()
        }
        if isinstance(raw_value.get("exclude"), list):
            raw_value["exclude"] = [
                _restore_level_names(choice, raw_value["factors"])
                for choice in raw_value["exclude"]
            ]
        if isinstance(design, Mapping) and isinstance(design.get("rows"), Mapping):
            rows = {
                name: _restore_level_names(row, raw_value["factors"])
                for name, row in design["rows"].items()
            }
            raw_value["design"] = {**design, "rows": rows}
        return raw_value

    @field_validator("design", mode="before")
    @classmethod
    def _check_design_name(cls, raw_value: object) -> object:
        if not isinstance(raw_value, Mapping | NamedRows) and raw_value not in DESIGNS:
            raise make_validation_error(
                "", f"unknown design '{raw_value}'; {format_suggestion(str(raw_value), DESIGNS)}"
            )
        return raw_value

    @field_validator("seeds")
    @classmethod
    def _check_distinct_seeds(cls, seeds: tuple[int, ...] | SeedRule) -> tuple[int, ...] | SeedRule:
        if isinstance(seeds, tuple) and len(frozenset(seeds)) < len(seeds):
            raise make_validation_error(
                "", "a seed is given twice, which would count one run as two"
            )
        return seeds

    @property
    def seed_rule(self) -> SeedRule | None:
        return self.seeds if isinstance(self.seeds, SeedRule) else None

    @property
    def all_seeds(self) -> tuple[int, ...]:
        """Every seed that a row may get."""
        return self.seeds if isinstance(self.seeds, tuple) else tuple(range(self.seeds.most))

    @model_validator(mode="after")
    def _check_key_combinations(self) -> Self:
        if self.seed_rule and self.search:
            raise make_validation_error(
                "seeds", "should be a list in a search, since each trial uses all seeds"
            )
        if self.seed_rule and not self.table.differences:
            raise make_validation_error(
                "seeds", "a seed rule needs differences; set table.differences: true"
            )
        if self.datasets and DATASET in self.factors:
            raise make_validation_error(
                f"factors.{DATASET}", "has a name that `datasets` reserves; rename it"
            )
        return self

    @model_validator(mode="after")
    def _check_level_references(self) -> Self:
        choices = {f"exclude.{index}": choice for index, choice in enumerate(self.exclude)}
        if isinstance(self.design, NamedRows):
            choices |= {f"design.rows.{name}": row for name, row in self.design.rows.items()}
        for key, choice in choices.items():
            for factor, level in choice.items():
                if factor not in self.factors:
                    hint = format_suggestion(factor, self.factors)
                    raise make_validation_error(f"{key}.{factor}", f"unknown factor; {hint}")
                if level not in self.factors[factor]:
                    hint = format_suggestion(level, self.factors[factor])
                    raise make_validation_error(
                        f"{key}.{factor}", f"unknown level '{level}'; {hint}"
                    )
        return self


@dataclass(frozen=True)
class Study:
    """A loaded study: its validated `spec`, and its settings with their sources."""

    spec: StudySpec
    source: str  # the file or built-in name, as the user gave it
    directory: Path
    common_settings: list[Setting]  # for every row, starting with `base`
    levels: dict[str, dict[str, list[Setting]]]
    resources: Resources
    scale: float
    study_overrides: list[Setting]  # the `--set` overrides of `StudySpec` keys
    file_digest: str  # of the keys in the file and its recipes that determine the runs
    command_digest: str  # of the `--set` and `--scale` values that determine the runs

    @property
    def config_overrides(self) -> list[Setting]:
        """The entries of `common_settings` that come from `--set`."""
        return [setting for setting in self.common_settings if setting.source.endswith("(--set)")]

    @property
    def overridden_keys(self) -> tuple[str, ...]:
        """Every key given on the command line."""
        return tuple(setting.key for setting in (*self.study_overrides, *self.config_overrides))


@contextmanager
def disable_garbage_collection() -> Iterator[None]:
    """Disable the garbage collector in the block.

    A large study allocates many long-lived objects, and each collection would traverse torch's too.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def load_study(name: str | Path, overrides: Iterable[str] | None = None, scale: float = 1) -> Study:
    """Read a study for planning. Raise InputError if it has more than MAX_RUN_COUNT runs."""
    study = read_study(name, overrides, scale)
    check_run_count(study)
    return study


def count_runs(study: Study) -> int:
    """Return the number of runs. A result above MAX_RUN_COUNT may be a lower bound."""
    spec = study.spec
    return RunCounter(
        design=spec.design if isinstance(spec.design, str) else list(spec.design.rows.values()),
        exclude=spec.exclude,
        common=study.common_settings,
        levels=study.levels,
        has_datasets=bool(spec.datasets),
        seed_count=len(spec.all_seeds),
        search=spec.search,
    ).count_runs()


def check_run_count(study: Study) -> None:
    """Raise InputError if `study` has more than MAX_RUN_COUNT runs."""
    if (run_count := count_runs(study)) > MAX_RUN_COUNT:
        message = f"makes at least {run_count:,} runs, over the limit of {MAX_RUN_COUNT:,}"
        raise InputError(message, "search" if study.spec.search else "design", study.source)


@disable_garbage_collection()
def read_study(name: str | Path, overrides: Iterable[str] | None = None, scale: float = 1) -> Study:
    """Read a study or recipe from a file or built-in name, with `KEY=VALUE` `overrides`."""
    if not (math.isfinite(scale) and scale > 0):
        raise InputError(f"should be above 0, not {scale:g}", "--scale")
    source = str(name)
    file = find_study_file(source)
    directory, document = file.parent.resolve(), read_yaml_mapping(file)
    plugins.set_search_path(
        None if file.parent in (experiments.STUDIES, experiments.RECIPES) else directory
    )
    if file.parent == experiments.RECIPES or is_recipe(document):  # it is a study of one row
        base = source if file.parent == experiments.RECIPES else file.name
        document = {"base": base, "seeds": [read_recipe(str(file)).get("seed", 0)]}
    return build_study({"name": file.stem} | document, source, directory, overrides, scale)


def find_study_file(name: str) -> Path:
    """Return the file of a study or recipe, given as a path or a built-in name."""
    return find_yaml_file(name, "study or recipe", experiments.STUDIES, experiments.RECIPES)


def is_recipe(document: Mapping[str, Any]) -> bool:
    """Return True if `document` is a recipe.

    `base` and `set` are valid in a study too. A file with no other key is read as a study.
    """
    keys = {str(key).partition(".")[0] for key in document} - {"base", "set"}
    return bool(keys - {"seed"}) and keys <= RunConfig.model_fields.keys()


def build_study(
    document: dict[str, Any],
    source: str,
    directory: Path,
    overrides: Iterable[str] | None,
    scale: float,
) -> Study:
    """Validate `document` with `overrides` applied. Paths are relative to `directory`."""
    overrides = list(overrides or ())
    override_settings = parse_overrides(overrides, f"{source} (--set)")
    study_overrides = [
        s for s in override_settings if s.key.split(".")[0] in StudySpec.model_fields
    ]
    with annotate_error_source(study_overrides, source):
        spec = StudySpec.parse(apply_settings(document, study_overrides))

    common_settings = flatten_settings({"base": spec.base} | spec.set, source, directory)
    common_settings += [setting for setting in override_settings if setting not in study_overrides]
    resource_settings = [s for s in common_settings if has_key_overlap(s.key, "resources")]
    with annotate_error_source(resource_settings, source):
        resources = Resources.parse(
            apply_settings({"resources": {}}, resource_settings)["resources"], "resources"
        )
    levels = {
        factor: {
            level: flatten_settings(changes, f"{source} (factors.{factor}.{level})", directory)
            for level, changes in factor_levels.items()
        }
        for factor, factor_levels in spec.factors.items()
    }
    if spec.datasets:
        levels[DATASET] = {
            name: flatten_settings(changes, f"{source} (datasets.{name})", directory)
            for name, changes in spec.datasets.items()
        }
    _check_keys(common_settings, levels, source)
    level_settings = [
        s
        for factor_levels in levels.values()
        for settings in factor_levels.values()
        for s in settings
    ]
    recipes = []
    for setting in (
        setting for setting in (*common_settings, *level_settings) if setting.key == "base"
    ):
        with annotate_error_source([setting], source):
            recipes.append(read_recipe(str(setting.value)))
    run_keys = {key: value for key, value in document.items() if is_run_defining_key(key)}
    run_overrides = [
        text for text in overrides if is_run_defining_key(text.partition("=")[0].strip())
    ]
    digests = (
        compute_json_digest([repr(run_keys), repr(recipes)]),
        compute_json_digest([run_overrides, float(scale)]),
    )
    return Study(
        spec,
        source,
        directory,
        common_settings,
        levels,
        resources,
        scale,
        study_overrides,
        *digests,
    )


def is_run_defining_key(key: str) -> bool:
    """Return True if the study key `key` can affect which runs the study has."""
    return key.partition(".")[0] not in ("table", "description", "keep_gb", "resources", "loggers")


def _check_keys(
    common_settings: list[Setting], levels: dict[str, dict[str, list[Setting]]], source: str
) -> None:
    factor_by_key: dict[str, str] = {}
    level_settings = [
        (f, s)
        for f, factor_levels in levels.items()
        for settings in factor_levels.values()
        for s in settings
    ]
    for setting in (*common_settings, *(setting for _, setting in level_settings)):
        if setting.key == "seed":
            raise InputError("list seeds under the study's key 'seeds'", "seed", setting.source)
        if setting.key in TableSpec.model_fields:
            message = f"unknown key; did you mean 'table.{setting.key}'?"
            raise InputError(message, setting.key, setting.source)
        if setting.key == "data.fold":
            raise InputError(
                "is set automatically for each run; set data.folds instead",
                setting.key,
                setting.source,
            )
    for setting in common_settings:
        if has_key_overlap(setting.key, "results"):
            raise InputError("belongs in a level of a factor", "results", setting.source)
    for factor, setting in level_settings:
        if has_key_overlap(setting.key, "resources"):
            message = "resources apply to the whole study; move this under 'set'"
            raise InputError(message, setting.key, setting.source)
        for key, other_factor in factor_by_key.items():
            if other_factor != factor and has_key_overlap(key, setting.key):
                message = f"is written by two factors, '{other_factor}' and '{factor}'; merge them"
                raise InputError(message, min(key, setting.key, key=len), source)
        factor_by_key[setting.key] = factor


def make_missing_dataset_error(study: Study) -> InputError:
    """Return the error for a study that has no `data.path`."""
    return InputError("names no dataset; add --set data.path=DIR", "data.path", study.source)
