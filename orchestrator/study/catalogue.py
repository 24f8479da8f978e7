"""The built-in studies, recipes and components, and the JSON Schema of a study file."""

import inspect
import re
from itertools import takewhile
from typing import Any, get_args

from pydantic import BaseModel

import experiments
from detectors.config.components import (
    COMPONENT_KINDS,
    build_options_schema,
    get_built_in_components,
)
from detectors.config.data import Format
from detectors.config.run import RunConfig
from orchestrator.study.loader import StudySpec
from orchestrator.study.recipes import list_built_in_names, read_yaml_mapping
from orchestrator.study.resources import Resources
from orchestrator.study.results_spec import ResultsSpec

Json = dict[str, Any]

_PLUGIN_SCHEMA = {"type": "string", "pattern": r"^[\w.]+:[\w.]+$"}
_NULL_SCHEMA = {"type": "null"}
_KIND_BY_KEY = {kind.key.removesuffix(".*"): name for name, kind in COMPONENT_KINDS.items()}


def list_studies() -> list[Json]:
    """Return the name, description and file of each built-in study."""
    files = {n: experiments.STUDIES / f"{n}.yaml" for n in list_built_in_names(experiments.STUDIES)}
    return [
        {"name": name, "description": read_yaml_mapping(f).get("description", ""), "file": str(f)}
        for name, f in files.items()
    ]


def list_recipes() -> list[Json]:
    """Return the name, description (its leading comment) and file of each built-in recipe."""
    entries = []
    for name in list_built_in_names(experiments.RECIPES):
        file = experiments.RECIPES / f"{name}.yaml"
        lines = file.read_text(encoding="utf-8").splitlines()
        comment = " ".join(line[1:].strip() for line in takewhile(lambda x: x[:1] == "#", lines))
        entries.append({"name": name, "description": comment, "file": str(file)})
    return entries


def list_components() -> list[Json]:
    """Return the kind, config key, name, description and options of each built-in component."""
    return [
        {
            "kind": kind,
            "key": COMPONENT_KINDS[kind].key,
            "name": name,
            "description": (inspect.getdoc(factory) or "").partition("\n")[0],
            "options": _build_option_schemas(build_options_schema(kind, factory)),
        }
        for kind in COMPONENT_KINDS
        for name, factory in get_built_in_components(kind).items()
    ]


def _build_option_schemas(model: type[BaseModel]) -> Json:
    schema = model.model_json_schema()
    return _inline_references(schema.get("properties", {}), schema.get("$defs", {}))


def _inline_references(schema: Any, definitions: Json) -> Any:
    """Return `schema` with each `$ref` replaced by its entry in `definitions`."""
    if isinstance(schema, list):
        return [_inline_references(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    referenced = definitions[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else {}
    merged = referenced | {key: value for key, value in schema.items() if key != "$ref"}
    if isinstance(merged.get("title"), str):
        del merged["title"]
    if merged.get("type") == "string":
        merged["type"] = ["string", "number"]  # numbers are coerced to strings
    return {key: _inline_references(value, definitions) for key, value in merged.items()}


def build_study_schema() -> Json:
    """Return the JSON Schema of a study file."""
    catalogue = list_components()
    definitions = {
        kind: _build_component_schema([p for p in catalogue if p["kind"] == kind])
        for kind in COMPONENT_KINDS
    }
    definitions["dataset"]["anyOf"].append({"enum": get_args(Format)})
    base = {"type": "string", "examples": list_built_in_names(experiments.RECIPES)}
    changes = _build_section_schema(RunConfig, catalogue, "")
    _add_subsection(changes, "resources", _build_section_schema(Resources, catalogue, "resources."))
    changes["properties"]["base"] = base
    del changes["properties"]["seed"]
    results = _build_mapping_schema() | {"properties": _build_option_schemas(ResultsSpec)}
    results["properties"]["files"] = {"type": ["string", "array"]}
    _add_subsection(changes, "results", results | {"type": ["object", "string", "array"]})
    changes["properties"]["runner"] = {"$ref": "#/$defs/runner"}
    changes["patternProperties"][r"^runner\."] = {}
    definitions["changes"] = changes

    keys, reference = _build_option_schemas(StudySpec), {"$ref": "#/$defs/changes"}
    levels = {"type": "object", "minProperties": 1, "additionalProperties": reference}
    keys |= {"base": base, "set": reference}
    keys["factors"] = {"type": ["object", "null"], "additionalProperties": levels}
    choice = {"type": ["object", "null"]}  # a level's name may parse as a number or a boolean
    keys["exclude"]["items"] = choice
    keys["design"]["anyOf"][-1]["properties"]["rows"] = levels | {"additionalProperties": choice}
    search = keys["search"]["anyOf"][0]["properties"]
    # These keys also have short forms. The long form is listed for completion, but not enforced.
    for name in ("space", "objective", "sampler", "pruner", "retrain"):
        search[name] = {"anyOf": [search[name], {}]}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "detsweep study",
        "type": "object",
        "properties": keys,
        "additionalProperties": False,
        "$defs": definitions,
    }


def _build_component_schema(components: list[Json]) -> Json:
    """Accept a name or a mapping. A mapping without `type` modifies the recipe's component."""
    by_type = [
        {
            "if": {"properties": {"type": {"const": component["name"]}}, "required": ["type"]},
            "then": {
                "properties": {"type": {}} | component["options"],
                "additionalProperties": False,
            },
        }
        for component in components
    ]
    names = [{"enum": [component["name"] for component in components]}] if components else []
    mapping: Json = {"type": "object", "properties": {"type": {"anyOf": [*names, _PLUGIN_SCHEMA]}}}
    return {
        "anyOf": [
            *names,
            _PLUGIN_SCHEMA,
            _NULL_SCHEMA,
            mapping | ({"allOf": by_type} if by_type else {}),
        ]
    }


def _build_mapping_schema() -> Json:
    empty: Json = {"properties": {}, "patternProperties": {}}
    return {"type": ["object", "null"], **empty, "additionalProperties": False}


def _build_section_schema(model: type[BaseModel], catalogue: list[Json], prefix: str) -> Json:
    """Return the schema of every key below `model`, in both nested and dotted form."""
    section, option_schemas = _build_mapping_schema(), _build_option_schemas(model)
    for name, field in model.model_fields.items():
        kind = _KIND_BY_KEY.get(prefix + name)
        members = [m for m in (field.annotation, *get_args(field.annotation)) if inspect.isclass(m)]
        if kind == "neck":
            slots = _build_mapping_schema()
            slots["patternProperties"] = {r"^[^.]+$": {"$ref": "#/$defs/neck"}, r"^[^.]+\.": {}}
            _add_subsection(section, name, slots)
        elif kind:
            options = {
                o
                for component in catalogue
                if component["kind"] == kind
                for o in component["options"]
            }
            section["properties"][name] = {"$ref": f"#/$defs/{kind}"}
            # Listed for completion only: the valid options depend on the recipe's component.
            section["properties"] |= {f"{name}.{option}": {} for option in sorted(options)}
            section["patternProperties"][rf"^{name}\."] = {}
        elif nested_models := [member for member in members if issubclass(member, BaseModel)]:
            _add_subsection(
                section,
                name,
                _build_section_schema(nested_models[0], catalogue, f"{prefix}{name}."),
            )
        else:
            section["properties"][name] = option_schemas[name]
    return section


def _add_subsection(section: Json, name: str, subsection: Json) -> None:
    section["properties"][name] = subsection
    section["properties"] |= {
        f"{name}.{key}": key_schema for key, key_schema in subsection["properties"].items()
    }
    section["patternProperties"] |= {
        rf"^{re.escape(name)}\.{pattern[1:]}": key_schema
        for pattern, key_schema in subsection["patternProperties"].items()
    }
