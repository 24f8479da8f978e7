"""Resolution of a row into runs: hashes data and weights, and dry-runs plugins."""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from detectors.base.errors import InputError
from detectors.base.files import compute_json_digest
from detectors.config.data import DataConfig
from detectors.config.run import RunConfig
from detectors.config.train import Precision
from detectors.data.dataset import (
    list_classes_before_limit,
    open_dataset,
    open_index,
    read_eval_split_with_source_ids,
)
from detectors.data.split_expressions import HOLDOUT, has_split
from detectors.engine.run_ids import CheckpointChain, build_hashed_config, compute_evaluation_key
from detectors.engine.schedules import build_phases
from detectors.evaluation.ranking import require_labels
from orchestrator.planning.dry_runs import validate_plugins_by_dry_run
from orchestrator.planning.evaluation_data import EvaluationData
from orchestrator.planning.input_versions import VersionSelector
from orchestrator.planning.released_weights import adapt_to_release
from orchestrator.planning.training_spec import (
    TrainingData,
    TrainingSetup,
    TrainingSpec,
    describe_data,
)
from orchestrator.store import Store
from orchestrator.store.manifest import (
    DataFingerprint,
    DataRef,
)
from orchestrator.store.migration.plugin_aliases import PluginAliases
from orchestrator.store.plugin_snapshots import PluginSnapshot
from orchestrator.study.designs import Row
from orchestrator.study.loader import Study, make_missing_dataset_error
from orchestrator.study.recipes import read_recipe
from orchestrator.study.settings import (
    Setting,
    annotate_error_source,
    apply_settings,
    has_key_overlap,
)
from orchestrator.study.table_spec import check_metrics


class Resolver:
    """Resolves rows into runs. What rows have in common is opened and validated once."""

    def __init__(self, study: Study, precision: Precision, store: Store | None = None) -> None:
        self.study, self.precision, self.store = study, precision, store
        self.plugin_snapshots: dict[str, PluginSnapshot] = {}  # of the rows resolved so far
        self._aliases = PluginAliases(store)
        self._versions = VersionSelector(store)
        self._common_settings = [
            s for s in study.common_settings if not has_key_overlap(s.key, "resources")
        ]
        self._data: dict[str, tuple[TrainingData, DataRef]] = {}
        self._sections: dict[Hashable, Any] = {}
        self._recipes: dict[Hashable, dict[str, Any]] = {}
        self._setups: dict[Hashable, TrainingSetup] = {}
        self._scoring: dict[Hashable, tuple[str, DataRef]] = {}

    def get_row_settings(self, row: Row) -> list[Setting]:
        """Return the study's common settings, followed by those of the levels of `row`."""
        levels = self.study.levels
        level_settings = [s for factor, level in row.levels.items() for s in levels[factor][level]]
        return [*self._common_settings, *level_settings]

    def get_level_settings(self, settings: list[Setting]) -> list[Setting]:
        """Return a row's `settings` without the study's common settings."""
        return settings[len(self._common_settings) :]

    def resolve_evaluation_data(
        self, settings: list[Setting]
    ) -> tuple[EvaluationData, DataFingerprint]:
        """Return the evaluation data and dataset record of a row of result files or a runner."""
        config = self.resolve_config(settings)
        if not config.data.path:
            raise make_missing_dataset_error(self.study)
        if config.data.folds:
            message = "cannot be used with result files or a runner, only with the built-in trainer"
            raise InputError(message, "data.folds")
        training_data, data = self._load_data(config.data)
        config = self._resolve_defaults(config, training_data, data)
        ground_truth = open_dataset(config.data).eval
        require_labels(ground_truth)
        scored_on = self._resolve_scoring(config, data)[1]
        evaluation_data = EvaluationData(
            ground_truth,
            read_eval_split_with_source_ids(config.data),
            scored_on,
            config.eval,
            training_data.omissions,
        )
        return evaluation_data, describe_data(config, training_data, data)

    def resolve_runs(
        self, row: Row, seeds: Iterable[int], extra_settings: Iterable[Setting] = ()
    ) -> list[TrainingSpec]:
        """Return the runs of `row` with `extra_settings`, ordered by seed and then by fold."""
        settings, seeds = [*self.get_row_settings(row), *extra_settings], list(seeds)
        with annotate_error_source(settings, self.study.source):
            folds = self.resolve_config(settings).data.folds
            if folds and self.study.spec.search:
                raise InputError("cannot be used in a search", "data.folds")
        if not folds or any(setting.key == "data.fold" for setting in settings):  # as `redo` does
            return self._resolve_fold_runs(row, seeds, settings)
        settings_by_fold = (
            [*settings, Setting("data.fold", n, self.study.source)] for n in range(folds)
        )
        by_seed = zip(
            *(
                self._resolve_fold_runs(row, seeds, fold_settings)
                for fold_settings in settings_by_fold
            ),
            strict=True,
        )
        return [run for runs in by_seed for run in runs]

    def _resolve_fold_runs(
        self, row: Row, seeds: list[int], settings: list[Setting]
    ) -> list[TrainingSpec]:
        with annotate_error_source(settings, self.study.source):
            raw_config = self.resolve_config(settings)
            training_data, data = self._load_data(raw_config.data)
            if raw_config.train.steps == 0:
                raw_config, training_data, data = self._resolve_zero_step_run(raw_config, data)
                seeds = seeds[:1]  # without training, every seed would give the same result
            config = self._resolve_defaults(raw_config, training_data, data)
            evaluation, scored_on = self._resolve_scoring(config, data)
            setup = self._resolve_setup(
                config, training_data, data.classes[: training_data.class_count]
            )
            phases, steps = build_phases(config.train), config.train.length

        def build_spec(seed: int) -> TrainingSpec:
            seeded = config if seed == config.seed else config.model_copy(update={"seed": seed})
            chain = CheckpointChain.from_phases(setup.name, seed, phases, steps)
            return TrainingSpec(
                row=row,
                scored_on=scored_on,
                evaluation=evaluation,
                config=seeded,
                setup=setup,
                chain=chain,
                training_data=training_data,
                settings=settings,
            )

        return list(map(build_spec, seeds))

    def _resolve_zero_step_run(
        self, config: RunConfig, data: DataRef
    ) -> tuple[RunConfig, TrainingData, DataRef]:
        """Adapt a run of 0 steps. Its weights may have classes that the training split lacks."""
        if self.study.spec.search:
            raise InputError(
                "cannot be 0 in a search; list the searched settings under factors instead",
                "train.steps",
            )
        if config.model.detector and data.classes and not config.init:
            classes = (
                *data.classes,
                *sorted(list_classes_before_limit(config.data) - {*data.classes}),
            )
            data_config = config.data.model_copy(update={"classes": classes})
            config = config.model_copy(update={"data": data_config})
        training_data, data = self._load_data(config.data)
        config = adapt_to_release(config, data.classes[: training_data.class_count])
        diagnostics = tuple(item for item in training_data.diagnostics if item.kind != "overlap")
        return config, replace(training_data, overlap_fraction=0.0, diagnostics=diagnostics), data

    def build_document(self, settings: list[Setting]) -> dict[str, Any]:
        """Return the recipe that `settings` select, with the other settings applied."""
        return apply_settings(
            self._select_recipe(settings)[1], [s for s in settings if s.key != "base"]
        )

    def resolve_config(self, settings: list[Setting]) -> RunConfig:
        """Return the validated config of `settings`. Validated sections are cached."""
        base, recipe = self._select_recipe(settings)
        by_section: dict[str, list[Setting]] = {name: [] for name in recipe}
        for setting in settings:
            by_section.setdefault(setting.key.partition(".")[0], []).append(setting)
        del by_section["base"]
        keys = {
            n: (base, n, repr([s[:2] for s in section_settings]))
            for n, section_settings in by_section.items()
        }
        cached_sections = {
            name: self._sections[key] for name, key in keys.items() if key in self._sections
        }
        uncached_sections = {
            name: value for name, value in recipe.items() if name not in cached_sections
        }
        changes = [
            s
            for name, section_settings in by_section.items()
            if name not in cached_sections
            for s in section_settings
        ]
        config = RunConfig.parse(apply_settings(uncached_sections, changes) | cached_sections)
        self._sections |= {key: getattr(config, name) for name, key in keys.items()}
        return config

    def _select_recipe(self, settings: list[Setting]) -> tuple[str, dict[str, Any]]:
        bases = [str(s.value) for s in settings if s.key == "base"]
        study_base = [str(s.value) for s in self._common_settings if s.key == "base"][-1]
        data_settings = (
            [s for s in settings if has_key_overlap(s.key, "data")]
            if bases[-1] != study_base
            else []
        )
        key = (bases[-1], repr([s[:2] for s in data_settings]))
        if key not in self._recipes:
            recipe = read_recipe(bases[-1])
            if data_settings and not _has_recipe_splits(recipe, data_settings):
                # A level's recipe supplies the detector, and the study's recipe supplies the data.
                recipe = recipe | {"data": read_recipe(study_base).get("data", {})}
            self._recipes[key] = recipe
        return bases[-1], self._recipes[key]

    def _load_data(self, config: DataConfig) -> tuple[TrainingData, DataRef]:
        key = config.model_dump_json()
        if key not in self._data:
            self._data[key] = (
                _summarize_dataset(config) if config.path else _summarize_expected_dataset(config)
            )
        return self._data[key]

    def _resolve_scoring(self, config: RunConfig, data: DataRef) -> tuple[str, DataRef]:
        key = (config.eval, data)
        if key not in self._scoring:
            check_metrics(self.study.spec.table.metrics, config.eval)
            scored_on = data.model_copy(update={"protocol": config.eval.protocol})
            self._scoring[key] = compute_evaluation_key(config, data.digest), scored_on
        return self._scoring[key]

    def _resolve_setup(
        self, config: RunConfig, training_data: TrainingData, classes: tuple[str, ...]
    ) -> TrainingSetup:
        """Return the setup of `config`, which rows share if only their learning rates differ."""
        other_settings = config.model_dump_json(
            exclude={"train": {"lr", "schedule", "steps", "warmup"}}
        )
        train = config.train
        key = (
            other_settings,
            train.schedule.type,
            train.mixed_steps,
            bool(train.length),
            training_data.digest,
        )
        if key not in self._setups:
            has_dataset = training_data.digest is not None
            content = build_hashed_config(
                config, training_data.digest or "", read_weights=has_dataset, classes=classes
            )
            base_setup, has_plugins = (
                TrainingSetup(compute_json_digest(content), content),
                has_dataset and content["plugins"],
            )
            self._setups[key] = (
                self._resolve_plugin_setup(config, content) if has_plugins else base_setup
            )
        return self._setups[key]

    def _resolve_plugin_setup(self, config: RunConfig, content: dict[str, Any]) -> TrainingSetup:
        dry_run = validate_plugins_by_dry_run(config)
        snapshot = PluginSnapshot.from_config(config, dry_run.read)
        hash_input = content | ({"read": snapshot.record.read} if snapshot.record.read else {})
        snapshot, hash_input = self._aliases.resolve(snapshot, hash_input, config, dry_run)
        version = self._versions.select_version(compute_json_digest(hash_input), config, dry_run)
        if version.planned.digests:
            self.plugin_snapshots[version.name] = snapshot.add_inputs(version)
        else:
            self.plugin_snapshots[snapshot.record.key] = snapshot
        return TrainingSetup(version.name, content, snapshot.digests, version)

    def _resolve_defaults(
        self, config: RunConfig, training_data: TrainingData, data: DataRef
    ) -> RunConfig:
        if config.train.uses_epochs and not training_data.image_count:
            raise InputError("is needed to count the steps in an epoch", "data.path")
        return config.resolve_defaults(
            training_data.image_count, self.precision, data.protocol, self.study.scale
        )


def _has_recipe_splits(recipe: dict[str, Any], data_settings: list[Setting]) -> bool:
    document = apply_settings({"data": recipe.get("data", {})}, data_settings)
    data = DataConfig.parse(document["data"], "data")
    names = [name for name in (data.train, data.eval) if name and name != HOLDOUT]
    return not (data.path and names) or all(map(partial(has_split, open_index(data)), names))


def _summarize_dataset(config: DataConfig) -> tuple[TrainingData, DataRef]:
    dataset = open_dataset(config)
    train, test = dataset.train, dataset.eval
    training_data = TrainingData(
        digest=train.digest,
        image_count=len(train),
        class_count=len(train.classes),
        diagnostics=dataset.diagnostics,
        omissions=dataset.omissions,
        overlap_fraction=dataset.leaked_fraction,
    )
    return training_data, DataRef(
        name=Path(str(config.path)).name,
        split=f"{train.name} in {config.folds} folds" if config.folds else test.name,
        digest=test.digest,
        protocol=dataset.protocol,
        labelled=test.labelled,
        classes=test.classes,
    )


def _summarize_expected_dataset(config: DataConfig) -> tuple[TrainingData, DataRef]:
    expect = config.expect
    protocol = expect.protocol if expect else "voc07"
    training_data = TrainingData(
        None, expect.images if expect else 0, expect.classes if expect else 1
    )
    split = config.eval or ""
    return training_data, DataRef(name="", split=split, digest="", protocol=protocol, labelled=True)
