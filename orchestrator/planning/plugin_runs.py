"""Runs whose detections come from a runner that the user wrote."""

import inspect
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from detectors.base.errors import InputError
from detectors.base.files import compute_json_digest
from detectors.config.components import (
    Component,
    annotate_component_errors,
    load_plugins,
    resolve_component,
)
from detectors.config.evaluation import EvalConfig
from detectors.config.schema import Schema
from detectors.models.build import ModelStats
from detectors.plugins import compute_content_digest
from orchestrator.planning.evaluation_data import EvaluationData
from orchestrator.planning.run_spec import RunSpec
from orchestrator.store import Store
from orchestrator.store.caveats import Caveat
from orchestrator.store.manifest import DataFingerprint
from orchestrator.store.plugin_snapshots import PluginSnapshot
from orchestrator.store.records import ImportRecord
from orchestrator.store.settings import diff_settings, format_setting_value
from orchestrator.study.designs import Row


class RunnerConfig(Schema):
    """The `runner` key of a level."""

    runner: Annotated[Component, BeforeValidator(lambda value: resolve_component("runner", value))]
    """A runner plugin as `module:Class`, or a mapping with that `type` and its options."""


@dataclass(frozen=True, kw_only=True)
class PluginRunSpec(RunSpec):
    """One seed of a row whose detections come from a runner plugin."""

    runner: Component
    snapshot: PluginSnapshot  # its code, and the files that it declares
    dataset: DataFingerprint
    run_seed: int
    eval_config: EvalConfig
    eval_settings: dict[str, Any]
    data_caveats: tuple[Caveat, ...]

    @cached_property
    def id(self) -> str:
        code, data = self.snapshot.record.key, self.dataset.digests
        return compute_json_digest([self.runner.model_dump(mode="json"), code, data, self.seed])

    @property
    def seed(self) -> int:
        return self.run_seed

    @property
    def scoring(self) -> EvalConfig:
        return self.eval_config

    @property
    def stored_scoring(self) -> dict[str, Any]:
        return self.eval_settings

    @property
    def data_used(self) -> DataFingerprint:
        return self.dataset

    @property
    def needs_isolation(self) -> bool:
        """Always True: a runner is plugin code, so no other run may reuse its process."""
        return True

    @property
    def plugin_snapshot(self) -> PluginSnapshot:
        return self.snapshot

    @property
    def caveats(self) -> list[Caveat]:
        return list(self.data_caveats)

    def build_origin(
        self, study: str, trial: int | None, model_stats: ModelStats | None
    ) -> ImportRecord:
        """Return the record of the runner's options, code and data."""
        return ImportRecord(
            study=study,
            row=self.row.name,
            levels=self.row.levels,
            seed=self.seed,
            file=self.runner.type,
            runner=self.runner.model_dump(mode="json"),
            snapshot_key=self.snapshot.record.key,
            files=self.snapshot.digests,
            data_digest=self.dataset.digests[0],
            evaluation=self.evaluation,
            started=time.time(),
        )

    def describe_changes(self, stored_id: str, store: Store) -> list[str]:
        """Return the options, files or data in which the stored run `stored_id` differs."""
        stored = store.get_run_directory(stored_id).imported.read()
        if not (stored and stored.runner):
            return []
        options = diff_settings(stored.runner, self.runner.model_dump(mode="json"), "runner")
        changes = [
            f"{key} was {format_setting_value(stored_value)}, and is "
            f"{format_setting_value(planned_value)}"
            for key, stored_value, planned_value in options
        ]
        files = self.snapshot.digests.items()
        changes += [
            f"{name} differs"
            for name, planned_value in files
            if stored.files.get(name, planned_value) != planned_value
        ]
        return changes or ["the images or labels differ"]


def plan_plugin_runs(
    row: Row,
    runner: Component,
    data: EvaluationData,
    dataset: DataFingerprint,
    seeds: Iterable[int],
) -> list[RunSpec]:
    """Return a spec for each of `seeds`. Raise InputError unless `runner` can be built."""
    with annotate_component_errors("runner", runner):
        instance = runner.build("runner")
        try:
            inspect.signature(instance.run).bind(None)
        except (AttributeError, TypeError) as error:
            raise InputError(f"needs a method `run(self, context)`: {error}") from None
    snapshot, data_caveats = snapshot_runner(runner), tuple(data.list_caveats(row.name))
    return [
        PluginRunSpec(
            row=row,
            scored_on=data.ref,
            evaluation=data.evaluation_key,
            runner=runner,
            snapshot=snapshot,
            dataset=dataset,
            run_seed=seed,
            eval_config=data.scoring,
            eval_settings=data.settings,
            data_caveats=data_caveats,
        )
        for seed in seeds
    ]


def snapshot_runner(runner: Component) -> PluginSnapshot:
    """Return the code of `runner` and its `input_files`, which are relative to its source."""
    plugin = load_plugins(runner)[runner.type]
    source = plugin.sources.get(plugin.module)
    directory = source.file.parent if source else Path()
    digests = {}
    names = getattr(plugin.factory, "input_files", ())
    for name in [names] if isinstance(names, str | Path) else names:
        if not (file := (directory / name).resolve()).is_file():
            raise InputError(f"input_files lists '{name}', but {file} is not a file", "runner")
        digests[str(file)] = compute_content_digest(file)
    return PluginSnapshot.from_config(runner, digests)
