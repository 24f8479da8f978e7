"""One row's search: its validated space, rungs and id, and the runs of each point."""

import random
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from detectors.base.errors import InputError
from detectors.base.files import compute_json_digest
from detectors.config.components import dump_for_hashing
from detectors.config.data import DataConfig
from detectors.data.dataset import open_index
from detectors.data.split_expressions import HOLDOUT, choose_splits
from detectors.engine.schedules import build_phases
from detectors.evaluation.protocols import METRICS
from orchestrator.planning.resolver import Resolver
from orchestrator.planning.training_spec import TrainingSpec
from orchestrator.store.manifest import Objective, RowSearch
from orchestrator.store.plugin_snapshots import PluginSnapshot
from orchestrator.study.designs import Row
from orchestrator.study.search_space import (
    Axis,
    Params,
    SearchSpace,
    get_component_type,
    get_nested_value,
)
from orchestrator.study.search_spec import Label, SearchSpec
from orchestrator.study.settings import Setting, annotate_error_source
from orchestrator.study.table_spec import MINIMISED_METRICS, check_metrics

_MAX_OVERLAP_FRACTION = 0.1  # datasets do have a few duplicates
_MAX_RUNGS = 1000
_MAX_BRANCH_VALUES_PER_AXIS = 17
_BRANCH_SAMPLE_COUNT = 100


class RowSearchPlan:
    """The plan of one row's search."""

    def __init__(
        self, row: Row, search: SearchSpec, trial_resolver: Resolver, retrain_resolver: Resolver
    ) -> None:
        self.row, self._search, self._trial_resolver, self._retrain_resolver = (
            row,
            search,
            trial_resolver,
            retrain_resolver,
        )
        self._study = study = trial_resolver.study
        self._document = trial_resolver.build_document(trial_resolver.get_row_settings(row))
        self._split_settings = self._build_split_settings()
        self.space = SearchSpace(study)
        self.space = SearchSpace(study, frozenset(filter(self._is_real_valued, search.space)))
        self.probe_runs = [
            self.resolve_trial_runs(params) for params in self.space.list_probe_points(row.levels)
        ]
        self.objectives = self._resolve_objectives()
        self.rungs = self._compute_rungs()
        self.first_params = self._find_base_point() if search.first else None

    @property
    def plugin_snapshots(self) -> dict[str, PluginSnapshot]:
        return self._trial_resolver.plugin_snapshots

    def resolve_trial_runs(self, params: Params) -> list[TrainingSpec]:
        """Return the runs of the trial with `params`, one for each seed."""
        settings = [*self.space.build_settings(params, self._document), *self._split_settings]
        return self._trial_resolver.resolve_runs(self.row, self._study.spec.all_seeds, settings)

    def resolve_retrain_runs(
        self, params: Params, seeds: Iterable[int], name: str
    ) -> list[TrainingSpec]:
        """Return full-length runs of `params`, on the study's training and evaluation splits."""
        settings = self.space.build_settings(params, self._document)
        return self._retrain_resolver.resolve_runs(replace(self.row, name=name), seeds, settings)

    def resolve_base_runs(self, seeds: Iterable[int]) -> list[TrainingSpec]:
        """Return full-length runs of the untuned settings."""
        return self._retrain_resolver.resolve_runs(self.row, seeds, self._first_level_settings)

    @property
    def _first_level_settings(self) -> list[Setting]:
        factors = [self._study.levels[axis.key] for axis in self.space.axes if axis.is_factor]
        return [setting for levels in factors for setting in next(iter(levels.values()))]

    @cached_property
    def id(self) -> str:
        """A digest of everything that defines the trials, without the budget and retraining."""
        algorithm = {"sampler": dump_for_hashing(self._search.sampler), "seed": self._search.seed}
        algorithm["pruner"] = dump_for_hashing(self._search.pruner, {"min_steps", "every"})
        space: list = [
            [a.key, a.choices or (*a.bounds, a.spec.log, a.is_integer), a.when, a.spec.plus]
            for a in self.space.axes
        ]
        runs = [[run.id, run.evaluation] for runs in self.probe_runs for run in runs]
        objectives = [objective.model_dump() for objective in self.objectives]
        names = [self._study.spec.name, self.row.name]
        # A short probe run never reaches a late milestone, so its id does not cover it.
        train = self._document.get("train") or {}
        schedule_settings = [train.get(key) for key in ("schedule", "warmup")]
        return compute_json_digest(
            [
                names,
                algorithm,
                space,
                schedule_settings,
                runs,
                objectives,
                self.rungs,
                self.first_params,
            ]
        )

    @property
    def initial_state(self) -> RowSearch:
        """The row's search record before any trial."""
        name = f"{self._study.spec.name}: {self.row.name} ({self.id})"
        return RowSearch(row=self.row.name, optuna_study=name, data=self.probe_runs[0][0].scored_on)

    def find_branch_steps(self, params: Params, run: TrainingSpec) -> frozenset[int]:
        """Return the steps of `run` at which a later trial could branch, to checkpoint there."""
        axes = [axis for axis in self.space.axes if axis.key in params]
        if not all(axis.is_finite or axis.is_schedule_only for axis in axes):
            return frozenset()  # no other trial will sample the same real number
        phases = zip(build_phases(run.config.train), run.chain.segments, strict=True)
        constant_segments = [segment for phase, segment in phases if not phase.length]
        return frozenset(
            s for s in self._milestones if any(f.start < s < f.end for f in constant_segments)
        )

    @cached_property
    def _milestones(self) -> set[int]:
        axes = [axis for axis in self.space.axes if axis.is_schedule_only]
        if not axes:
            return set()
        # A milestone that is a sum (`plus`) appears only in combinations of values.
        choose, max_count = random.Random(0).choice, _MAX_BRANCH_VALUES_PER_AXIS
        points = self.space.list_probe_points(self.row.levels, max_count)
        if any(axis.spec.plus for axis in axes):
            points += [
                self.space.build_point(
                    self.row.levels, lambda axis: choose(axis.list_values(max_count))
                )
                for _ in range(_BRANCH_SAMPLE_COUNT)
            ]
        runs = filter(None, map(self._try_resolve_run, points))
        return {segment.end for run in runs for segment in run.chain.segments}

    def _try_resolve_run(self, params: Params) -> TrainingSpec | None:
        try:
            return self.resolve_trial_runs(params)[0]
        except InputError:
            return None

    def _build_split_settings(self) -> list[Setting]:
        source = f"{self._study.source} (search.split)"
        settings = [Setting("data.eval", self._search.split or HOLDOUT, source)]
        with annotate_error_source(
            self._trial_resolver.get_row_settings(self.row), self._study.source
        ):
            data = DataConfig.parse(self._document.get("data") or {}, "data")
            if data.path and self._search.split in (None, HOLDOUT):
                # If it were unset, the training split would include the study's test split.
                train, _ = choose_splits(open_index(data), data.train, data.eval)
                settings.append(Setting("data.train", train, source))
        return settings

    def _is_real_valued(self, key: str) -> bool:
        """Return True if the range of `key` has integer bounds but accepts real values."""
        axis = next(axis for axis in self.space.axes if axis.key == key)
        is_step_count = key == "train.warmup" or key.startswith("train.schedule.at.")
        if not axis.is_integer or axis.spec.step or is_step_count:
            return False
        active_points = [
            params for params in self.space.list_probe_points(self.row.levels) if key in params
        ]
        return bool(
            active_points and self._try_resolve_run(active_points[0] | {key: axis.bounds[0] + 0.5})
        )

    def _resolve_objectives(self) -> tuple[Objective, ...]:
        run = self.probe_runs[0][0]
        directions = self._search.objective or {METRICS[run.scored_on.protocol][0]: None}
        try:
            check_metrics(directions, run.config.eval)
        except InputError as error:
            raise InputError(error.message, "search.objective") from None
        if not run.scored_on.labelled:
            raise InputError(f"'{run.scored_on.split}' has no labels to score by", "search.split")
        if self._search.split and run.training_data.overlap_fraction > _MAX_OVERLAP_FRACTION:
            message = (
                f"trials would train on {run.training_data.overlap_fraction:.0%} of the images "
                f"they are"
            )
            hint = "omit search.split to use a hold-out, or remove that split from data.train"
            raise InputError(f"{message} scored on; {hint}", "search.split")
        if self._search.pruner.type != "none":
            accuracy_metrics = {name for names in METRICS.values() for name in names}
            if len(directions) > 1 or not accuracy_metrics.issuperset(directions):
                message = "needs one objective, which must be an accuracy metric"
                raise InputError(message, "search.pruner")
        return tuple(
            Objective(
                metric=m,
                direction=direction or ("minimize" if m in MINIMISED_METRICS else "maximize"),
            )
            for m, direction in directions.items()
        )

    def _compute_rungs(self) -> list[int]:
        """Return the steps at which the pruner evaluates a trial."""
        pruner, max_steps = (
            self._search.pruner,
            max(runs[0].chain.steps for runs in self.probe_runs),
        )
        if pruner.type == "none":
            return []

        def scale_steps(steps: int | None, default: float) -> int:
            return max(1, round(steps * self._study.scale if steps else default))

        if pruner.type == "asha":
            first = scale_steps(pruner.min_steps, -(-max_steps // pruner.reduction**2))
            rungs = [first * pruner.reduction**n for n in range(max_steps.bit_length())]
        else:
            every = scale_steps(pruner.every, -(-max_steps // 5))
            if max_steps > _MAX_RUNGS * every:
                message = f"makes over {_MAX_RUNGS:,} rungs in a trial of {max_steps:,} steps"
                raise InputError(message, "search.pruner.every")
            rungs = list(range(scale_steps(pruner.min_steps, every), max_steps, every))
        return [rung for rung in rungs if rung < max_steps]

    def _find_base_point(self) -> Params:
        """Return the point that changes nothing, with each searched factor at its first level."""
        study, resolver, first_level_settings = (
            self._study,
            self._trial_resolver,
            self._first_level_settings,
        )
        settings = [*resolver.get_row_settings(self.row), *first_level_settings]
        with annotate_error_source(settings, study.source):
            base = resolver.resolve_config(settings).model_dump(mode="json")

        def find_base_label(axis: Axis) -> Label:
            value = get_nested_value(base, axis.key)
            if axis.is_factor:
                value = next(iter(study.levels[axis.key]))
            elif axis.spec.plus and value is not None:
                value -= get_nested_value(base, axis.spec.plus)
            if (
                matches := _find_matching_choices(axis, value)
                if axis.options
                else axis.is_in_range(value)
            ):
                return matches[0] if isinstance(matches, list) else _cast_to_axis_type(axis, value)
            message = f"the base has {axis.key} {value!r:.80}, which is not in the space"
            raise InputError(message, "search.first")

        params = self.space.build_point(self.row.levels, find_base_label)
        base_runs = resolver.resolve_runs(
            self.row, study.spec.all_seeds, [*first_level_settings, *self._split_settings]
        )
        if self.resolve_trial_runs(params)[0].ref != base_runs[0].ref:
            raise InputError("no point of search.space has the untuned settings", "search.first")
        return params


def _cast_to_axis_type(axis: Axis, value: float) -> float:
    return int(value) if axis.is_integer else value


def _find_matching_choices(axis: Axis, value: object) -> list[Label]:
    """Return the choices whose options all equal those of `value`, or else those of its type.

    In the second case, other axes can set the options that differ.
    """

    def is_match(choice: object) -> bool:
        if isinstance(choice, dict) and isinstance(value, dict):
            return all(value.get(name) == option for name, option in choice.items())
        return choice in (value, get_component_type(value))

    options = {name: name for name in axis.options} if axis.is_factor else axis.options
    same_type_labels = [
        name
        for name, choice in options.items()
        if get_component_type(choice) == get_component_type(value)
    ]
    return [name for name in same_type_labels if is_match(options[name])] or same_type_labels
