"""`detsweep show` and `detsweep diff`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from detectors.base.errors import InputError, format_suggestion
from orchestrator.api import StudyFile, load_manifest_and_store
from orchestrator.cli import options

if TYPE_CHECKING:
    from orchestrator.store import Store
    from orchestrator.store.manifest import RowRef


@dataclass(frozen=True)
class _Description:
    metadata: dict[str, Any]
    settings: dict[str, Any]


def show_settings(
    names: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN | STUDY ROW",
            help="A run id or a unique prefix of one; or a study and the name of one of its rows.",
        ),
    ],
    overrides: options.Overrides = None,
    scale: options.Scale = 1.0,
    store_location: options.StoreLocation = options.DEFAULT_STORE,
    as_json: options.AsJson = False,
) -> None:
    """Print the state, scores and settings of a run or a row, as YAML."""
    if len(names) > 2:
        raise InputError("give RUN, or STUDY ROW; put a row's name in quotes")
    (description,) = _describe_targets(names, 1, overrides, scale, store_location)
    _print_document(description.metadata | {"settings": description.settings}, as_json)


def diff_settings(
    names: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN RUN | STUDY ROW ROW",
            help="Two run ids or unique prefixes; or a study and the names of two of its rows.",
        ),
    ],
    overrides: options.Overrides = None,
    scale: options.Scale = 1.0,
    store_location: options.StoreLocation = options.DEFAULT_STORE,
    as_json: options.AsJson = False,
) -> None:
    """Print the settings that differ between two runs or two rows, as YAML."""
    from orchestrator.store.settings import diff_settings

    if len(names) not in (2, 3):
        raise InputError("give RUN RUN, or STUDY ROW ROW; put a row's name in quotes")
    first, second = _describe_targets(names, 2, overrides, scale, store_location)
    changes = diff_settings(first.settings, second.settings)
    by_key = {key: dict(zip(names[-2:], values, strict=True)) for key, *values in changes}
    _print_document(by_key, as_json)


def _print_document(value: dict[str, Any], as_json: bool) -> None:
    import yaml

    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: object) -> bool:
            return True

    if as_json:
        options.print_json(value)
        return
    # Lists of numbers stay on one line, and mappings have one key on each line.
    Dumper.add_representer(
        dict, lambda dumper, data: dumper.represent_mapping("tag:yaml.org,2002:map", data, False)
    )
    dump_options: dict[str, Any] = {
        "sort_keys": False,
        "allow_unicode": True,
        "default_flow_style": None,
    }
    print(yaml.dump(value, Dumper=Dumper, width=100, **dump_options), end="")


def _describe_targets(
    names: list[str], count: int, overrides: list[str] | None, scale: float, store_location: str
) -> list[_Description]:
    from orchestrator.store import Store

    if len(names) > count:
        return _describe_rows(
            StudyFile(names[0], tuple(overrides or ()), scale), names[1:], store_location
        )
    if overrides or scale != 1:
        raise InputError("--set and --scale apply only to a study's rows, and not to a stored run")
    return [_describe_run(name, Store(store_location)) for name in names]


def _describe_run(name: str, store: "Store") -> _Description:
    from orchestrator.store.manifest import EVALUATION_SEPARATOR
    from orchestrator.store.settings import read_run_settings

    id_prefix, _, evaluation_prefix = name.partition(EVALUATION_SEPARATOR)
    run_directory = store.get_run_directory(run_id := store.find_run_id(id_prefix))
    all_results, provenance, state = (
        run_directory.read_results(),
        run_directory.provenance.read(),
        run_directory.read_state(),
    )
    results = {
        key: result for key, result in all_results.items() if key.startswith(evaluation_prefix)
    }
    if evaluation_prefix and not results:
        raise InputError(
            f"run {run_id} has no evaluation '{evaluation_prefix}'; "
            f"{format_suggestion(evaluation_prefix, all_results)}"
        )
    metadata: dict[str, Any] = {"run": run_id, "state": "done" if all_results else state.state}
    metadata |= {"reason": state.reason} if state.reason and not all_results else {}
    if origin := provenance or run_directory.imported.read():
        metadata |= {"study": origin.study, "row": origin.row, "levels": origin.levels}
    if provenance and provenance.best_step:
        metadata["weights_from_step"] = provenance.best_step
    metadata["scores"] = {
        f"{run_id}{EVALUATION_SEPARATOR}{key[:8]}": {
            "scored_on": f"{result.data.name} {result.data.split}",
            "protocol": result.data.protocol,
            **result.metrics,
        }
        for key, result in results.items()
    }
    if provenance and provenance.attempts:
        metadata["trained_with"] = provenance.attempts[-1].model_dump(
            include={"device", "workers", "threads", "versions"}
        )
    original_evaluation = origin.evaluation if origin and origin.evaluation in results else None
    return _Description(
        metadata, read_run_settings(store, run_id, original_evaluation or next(iter(results), None))
    )


def _describe_rows(study: StudyFile, names: list[str], store_location: str) -> list[_Description]:
    """Describe the rows as stored or, if any has not started, as the study file defines them."""
    from orchestrator.store import Store
    from orchestrator.store.archive import is_archive

    store = Store(store_location)
    if is_archive(study.source) or store.list_manifests(study.read().spec.name):
        manifest, store = load_manifest_and_store(study, store_location)
        rows = {row.name: row for row in manifest.rows}
        stored = [_describe_stored_row(rows[name], store) for name in names if name in rows]
        if len(stored) == len(names) and all(description.settings for description in stored):
            return stored
        if is_archive(study.source):
            name = next((name for name in names if name not in rows), None)
            message = (
                f"unknown row '{name}'; {format_suggestion(name, rows)}"
                if name
                else "a row never started"
            )
            raise InputError(message, source=study.source)

    from orchestrator.planning.row_settings import resolve_row_config  # imports torch

    configs = {name: resolve_row_config(study.read(), name) for name in names}
    return [
        _Description({"row": name}, configs[name].model_dump(mode="json", exclude={"seed"}))
        for name in names
    ]


def _describe_stored_row(row: "RowRef", store: "Store") -> _Description:
    from orchestrator.store.settings import read_run_settings

    statuses = store.get_statuses(list(row.runs))
    runs = [
        {"run": run.id, "seed": run.seed, "state": status.state}
        | dict([*status.metrics.items()][:1])
        for run, status in statuses.items()
    ]
    run_settings = (read_run_settings(store, run.id, run.evaluation) for run in row.runs)
    settings = next(filter(None, run_settings), {})
    settings.pop("seed", None)
    return _Description({"row": row.name, "levels": row.levels, "runs": runs}, settings)
