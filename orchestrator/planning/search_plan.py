"""The plan of a search: one search for each row, and the retraining of the best trials."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from detectors.base.errors import InputError
from detectors.base.files import compute_json_digest
from detectors.config.train import Precision
from orchestrator.planning.caveats import find_trial_caveats
from orchestrator.planning.plan import Plan
from orchestrator.planning.resolver import Resolver
from orchestrator.planning.run_spec import build_row_ref
from orchestrator.planning.search_row import RowSearchPlan
from orchestrator.planning.training_spec import TrainingSpec
from orchestrator.store import Store
from orchestrator.store.caveats import Caveat
from orchestrator.store.manifest import Manifest, RowRef, RowSearch, RunRef, SearchRef
from orchestrator.store.plugin_snapshots import PluginSnapshot
from orchestrator.store.trials import rank_trials, update_search_status
from orchestrator.study.designs import Row, build_rows
from orchestrator.study.loader import NamedRows, Study
from orchestrator.study.search_space import SearchSpace
from orchestrator.study.search_spec import SearchSpec
from orchestrator.study.settings import annotate_error_source
from orchestrator.study.table_spec import TUNED_SUFFIX


@dataclass(frozen=True)
class SearchPlan(Plan):
    """The plan of a search. `rows` has the runs of one sample trial for each row."""

    search: SearchSpec
    row_plans: list[RowSearchPlan]

    @cached_property
    def retrain_seeds(self) -> tuple[int, ...]:
        """The seeds for retraining. A count gives new seeds, after the study's largest."""
        seeds = self.search.retrain.seeds if self.search.retrain else ()
        if isinstance(seeds, tuple):
            return seeds
        first_seed = max(self.study.spec.all_seeds) + 1
        return tuple((first_seed + offset) % 2**32 for offset in range(seeds))

    @cached_property
    def retrain_sample_runs(self) -> list[TrainingSpec]:
        """A representative retraining run for each row. Empty without retraining."""
        return [
            row.resolve_retrain_runs(
                row.space.list_probe_points(row.row.levels)[0], [0], row.row.name
            )[0]
            for row in (self.row_plans if self.retrain_seeds else ())
        ]

    @property
    def sample_runs(self) -> list[TrainingSpec]:
        """Runs that together cover every choice, and both ends of every range."""
        return [runs[0] for row in self.row_plans for runs in row.probe_runs]

    @property
    def all_sample_runs(self) -> list[TrainingSpec]:
        return self.sample_runs + self.retrain_sample_runs

    @property
    def reported_folds(self) -> list[list[TrainingSpec]]:
        return [[run] for run in self.retrain_sample_runs]

    @property
    def plugin_snapshots(self) -> list[PluginSnapshot]:
        return list((self.row_plans[0].plugin_snapshots | self.resolver.plugin_snapshots).values())

    @property
    def warnings(self) -> list[str]:
        if not self.selects_on_test:
            return super().warnings
        return [*super().warnings, "trials are chosen on the split that the table reports"]

    @property
    def caveats(self) -> list[Caveat]:
        caveats = super().caveats
        caveats += (
            c for run in self.sample_runs for c in find_trial_caveats(run, self.init_chains)
        )
        if self.selects_on_test:
            message = (
                "The settings were chosen on the split that is reported, which inflates the scores."
            )
            caveats.append(Caveat(kind="selected_on_test", message=message))
        return caveats

    @property
    def selects_on_test(self) -> bool:
        """Whether trials are scored on the same split as the retrained rows."""
        pairs = zip(self.rows, self.retrain_sample_runs, strict=False)
        is_same_split = (
            runs[0].scored_on.digest == retrain_run.scored_on.digest for runs, retrain_run in pairs
        )
        return not self.lacks_data and any(is_same_split)

    @cached_property
    def ref(self) -> SearchRef:
        """The manifest's record of the search."""
        return SearchRef(
            objectives=self.row_plans[0].objectives,
            sampler=self.search.sampler.type,
            pruner=self.search.pruner.type,
            trials_wanted=self.search.trial_budget,
            device_hours=self.search.device_hours,
            retrain_seeds=self.retrain_seeds,
            rows=tuple(row.initial_state for row in self.row_plans),
        )

    @cached_property
    def manifest(self) -> Manifest:
        """The manifest before any trial."""
        samples = self.retrain_sample_runs or [runs[0] for runs in self.training_rows]
        rows = tuple(build_row_ref([run]).model_copy(update={"runs": ()}) for run in samples)
        design_manifest = self.build_manifest(rows)
        factors = {
            f: levels for f, levels in design_manifest.factors.items() if f not in self.search.space
        }
        return design_manifest.model_copy(update={"search": self.ref, "factors": factors})

    @cached_property
    def key(self) -> str:
        retrain = self.search.retrain and self.search.retrain.model_dump()
        refs = [run.ref.model_dump() for run in self.retrain_sample_runs]
        return compute_json_digest([self.manifest.content, retrain, refs])

    def load_manifest(self, store: Store) -> Manifest:
        """Return the manifest with the trials that `store` has."""
        return self.build_progress_manifest(self.load_progress(store))

    def pair_with_stored_runs(
        self, stored_manifest: Manifest
    ) -> Iterator[tuple[TrainingSpec, RunRef]]:
        """Yield a run of each row's first stored trial as planned now, with the stored run."""
        trials_by_row = {row.row: row.trials for row in stored_manifest.searches}
        for row in self.row_plans:
            if trials := [trial for trial in trials_by_row.get(row.row.name, ()) if trial.runs]:
                with suppress(InputError, LookupError):  # the space no longer has that point
                    yield row.resolve_trial_runs(trials[0].params)[0], trials[0].runs[0]

    def load_progress(self, store: Store) -> list[RowSearch]:
        """Return the state of each row's search in `store`."""
        rows = (store.get_search_file(row.id).read() or row.initial_state for row in self.row_plans)
        return [update_search_status(row, self.ref) for row in rows]

    def build_progress_manifest(self, progress: list[RowSearch]) -> Manifest:
        """Return the manifest with the trials of `progress`, and with any retrained rows."""
        changes: dict = {"search": self.ref.model_copy(update={"rows": (*progress,)})}
        boundary_caveats = (
            Caveat(kind="search_boundary", message=text)
            for pair in zip(self.row_plans, progress, strict=True)
            for text in _describe_boundary_values(*pair)
        )
        changes["caveats"] = (*self.manifest.caveats, *boundary_caveats)
        if retrained := self.plan_retraining(progress):
            rows: list[RowRef] = []
            for placeholder, winners in zip(self.manifest.rows, retrained, strict=True):
                rows += map(build_row_ref, winners) if winners else [placeholder]
            changes["rows"] = tuple(rows)
            if len(rows) > len(progress):
                changes["design"] = "rows"
            changes["table"] = self.manifest.table.resolve_retrained_rows(row.name for row in rows)
        return self.manifest.model_copy(update=changes)

    def list_best_runs(self, progress: list[RowSearch]) -> list[TrainingSpec]:
        """Return the runs of each row's best trials in `progress`."""
        pairs = zip(self.row_plans, progress, strict=True)
        points = [
            (row, row_search.trials[number].params)
            for row, row_search in pairs
            for number in row_search.best
        ]
        return [run for row, params in points for run in row.resolve_trial_runs(params)]

    def plan_retraining(self, progress: list[RowSearch]) -> list[list[list[TrainingSpec]]]:
        """Return the runs of each winner of each row, or [] until every search has finished."""
        retrain = self.search.retrain
        if not retrain or not all(row_search.finished for row_search in progress):
            return []
        rows = []
        for row, row_search in zip(self.row_plans, progress, strict=True):
            best = [row_search.trials[number] for number in row_search.best]
            if retrain.top:
                best = (
                    best
                    if len(row.objectives) > 1
                    else rank_trials(row_search.trials, row.objectives)
                )
            best, name = best[: retrain.top], row.row.name
            is_sole_winner = len(best) == 1 and (
                _has_single_winner(self.search) or not retrain.base
            )
            points = {
                name + TUNED_SUFFIX if is_sole_winner else f"{name} (trial {t.number})": t.params
                for t in best
            }
            winners = [
                row.resolve_retrain_runs(p, self.retrain_seeds, n) for n, p in points.items()
            ]
            rows.append(
                [row.resolve_base_runs(self.retrain_seeds), *winners] if retrain.base else winners
            )
        return rows


def _describe_boundary_values(row: RowSearchPlan, row_search: RowSearch) -> Iterator[str]:
    """Yield a message for each of the best trial's parameters that is at a bound of its axis."""
    if not (row_search.finished and len(row.objectives) == 1 and row_search.best):
        return
    params = row_search.trials[row_search.best[0]].params
    for axis in row.space.axes:
        if axis.is_at_boundary(value := params.get(axis.key)):
            formatted_value = f"{value:.3g}" if isinstance(value, float) else value
            yield (
                f"The best {axis.key} of '{row_search.row}', {formatted_value}, is at the edge of "
                f"what was"
                " searched, so a better value may lie beyond."
            )


def make_search_plan(
    study: Study, search: SearchSpec, precision: Precision, store: Store | None
) -> SearchPlan:
    """Return the plan of `search`. Raise InputError if the search is invalid for `study`."""
    retrain_resolver = Resolver(study, precision, store)
    trial_resolver = Resolver(replace(study, scale=study.scale * search.length), precision, store)
    with annotate_error_source(study.study_overrides, study.source):
        SearchSpace(study)  # reports a misspelt factor before it is treated as a row's factor
        row_plans = [
            RowSearchPlan(row, search, trial_resolver, retrain_resolver)
            for row in _build_search_rows(study, search)
        ]
        plan = SearchPlan(
            retrain_resolver, [row.probe_runs[0] for row in row_plans], search, row_plans
        )
        if len({row.objectives for row in row_plans}) > 1:
            raise InputError("is required, since the rows' protocols differ", "search.objective")
        if search.retrain and (search.retrain.base or _has_single_winner(search)):
            names = [row.row.name for row in row_plans]
            study.spec.table.check_references(
                names + [name + TUNED_SUFFIX for name in names if _has_single_winner(search)]
            )
        if plan.selects_on_test and not search.split:
            raise InputError(
                "needs a test split apart from the search's hold-out; name one in data.eval",
                "search.retrain",
            )
    return plan


def _has_single_winner(search: SearchSpec) -> bool:
    top = search.retrain.top if search.retrain else None
    return top == 1 or (top is None and len(search.objective) < 2)


def _build_search_rows(study: Study, search: SearchSpec) -> list[Row]:
    """Return the rows of the design over the factors that are not searched."""
    spec = study.spec
    explicit_rows = spec.design.rows.values() if isinstance(spec.design, NamedRows) else ()
    for key, choices in (("exclude", spec.exclude), ("design.rows", explicit_rows)):
        if searched := {factor for choice in choices for factor in choice} & search.space.keys():
            message = f"'{searched.pop()}' is searched; limit it with 'when' in the space"
            raise InputError(message, key)
    factors = {name: levels for name, levels in spec.factors.items() if name not in search.space}
    return build_rows(spec.model_copy(update={"factors": factors}))
