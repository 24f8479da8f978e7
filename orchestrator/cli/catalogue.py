"""`detsweep list` and `detsweep schema`."""

import json
from typing import Annotated, Any, Literal

import typer

from orchestrator.cli.options import AsJson, print_json


def list_built_in(
    category: Annotated[
        Literal["studies", "recipes", "parts"] | None,
        typer.Argument(
            metavar="CATEGORY",
            help="What to list; `parts` are the components of a config. Default: all three.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the built-in studies, recipes, and components with their options."""
    from orchestrator.study import catalogue

    kinds = {
        "studies": catalogue.list_studies,
        "recipes": catalogue.list_recipes,
        "parts": catalogue.list_components,
    }
    entries_by_kind = {
        kind: entries() for kind, entries in kinds.items() if category in (None, kind)
    }
    if as_json:
        print_json(entries_by_kind)
        return
    groups: dict[str, list[dict[str, Any]]] = {}
    for kind, entries in entries_by_kind.items():
        for entry in entries:
            groups.setdefault(entry.get("key", kind), []).append(entry)
    print("\n\n".join(_format_group(title, entries) for title, entries in groups.items()))


def _format_group(title: str, entries: list[dict[str, Any]]) -> str:
    width, lines = max(len(entry["name"]) for entry in entries), [title]
    for entry in entries:
        lines.append(f"  {entry['name']:{width}}  {entry['description']}")
        for name, option in entry.get("options", {}).items():
            default = json.dumps(option["default"]) if "default" in option else "(required)"
            choices = (
                f"  (one of {', '.join(map(str, option['enum']))})" if "enum" in option else ""
            )
            lines.append(f"  {'':{width}}    {name}: {default}{choices}")
    return "\n".join(lines)


def print_schema() -> None:
    """Print the JSON Schema of a study file, for validation and completion in an editor."""
    from orchestrator.study.catalogue import build_study_schema

    print_json(build_study_schema())
