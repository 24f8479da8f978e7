"""A stored run's settings, and the differences between two runs' settings."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from orchestrator.store import Store


def read_run_settings(store: Store, run_id: str, evaluation: str | None = None) -> dict[str, Any]:
    """Return the settings of `run_id`, as scored in `evaluation`. Empty if the run is unknown.

    The key `content` has the digests of the files that the settings refer to.
    """
    run_directory = store.get_run_directory(run_id)
    settings, content = run_directory.config.read_json() or {}, dict[str, Any]()
    if provenance := run_directory.provenance.read():
        content = {"training_data": provenance.data_digest, "parts": provenance.files}
        content["training_version"] = provenance.training_version
        content["weights"] = list_weights_digests(provenance.setup, settings)
    elif imported := run_directory.imported.read():
        settings = imported.settings
        content = {"training_data": imported.data_digest, "parts": imported.files}
    if result := evaluation and run_directory.get_evaluation_directory(evaluation).result.read():
        settings["eval"] = settings.get("eval", {}) | result.settings
        settings["data"] = settings.get("data", {}) | {"eval": result.data.split}
        content["test_data"] = result.data.digest
    content = {key: value for key, value in content.items() if value}
    return settings | ({"content": content} if content else {})


def list_weights_digests(hash_input: dict[str, Any] | None, config: dict[str, Any]) -> list[str]:
    """Return the digests that replace the weights file names of `config` in `hash_input`."""
    model = (hash_input or {}).get("model", {})
    return [
        value
        for key, component in model.items()
        if isinstance(component, dict)
        for option, value in component.items()
        if isinstance(value, str) and value != (config["model"].get(key) or {}).get(option)
    ] + ([model["init"]] if model.get("init") else [])


def diff_settings(first: Any, second: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yield the dotted key and both values of each difference between `first` and `second`.

    Components of different types count as one difference, since their options are not comparable.
    """
    if first == second:
        return
    are_mappings = isinstance(first, Mapping) and isinstance(second, Mapping)
    if are_mappings and first.get("type") == second.get("type"):
        for name in {**first, **second}:
            yield from diff_settings(first.get(name), second.get(name), f"{key}.{name}".lstrip("."))
    else:
        yield key, first, second


def format_setting_value(value: Any) -> str:
    """Return a component's type, a string unchanged, or any other `value` as JSON."""
    value = value.get("type", value) if isinstance(value, dict) else value
    return value if isinstance(value, str) else json.dumps(value)
