"""A study's runs, and the manifest that records them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

from detectors.base.files import compute_json_digest
from orchestrator.planning.caveats import check_init_overlap, find_row_caveats
from orchestrator.planning.init_chain import InitChains
from orchestrator.planning.published_settings import find_edited_keys
from orchestrator.planning.released_weights import find_caffe_vgg_keys
from orchestrator.planning.resolver import Resolver
from orchestrator.planning.run_spec import RunSpec, build_row_ref
from orchestrator.planning.study_summary import summarize_study
from orchestrator.planning.training_spec import TrainingSpec, select_training_runs
from orchestrator.store import Store
from orchestrator.store.caveats import Caveat, merge_caveats
from orchestrator.store.manifest import (
    Manifest,
    PlanOrigin,
    RowRef,
    RunRef,
)
from orchestrator.store.plugin_snapshots import PluginSnapshot
from orchestrator.study.loader import Study


@dataclass(frozen=True)
class Plan:
    """The runs of a study, grouped by row."""

    resolver: Resolver
    rows: Sequence[Sequence[RunSpec]]  # in table order, each ordered by seed

    @property
    def study(self) -> Study:
        return self.resolver.study

    @cached_property
    def runs(self) -> list[RunSpec]:
        """The distinct runs, ordered by seed and then by row, so that the table fills evenly."""
        first_by_key: dict[tuple[str, str], RunSpec] = {}
        for run in (run for runs in zip_longest(*self.rows) for run in runs if run):
            first_by_key.setdefault((run.id, run.evaluation), run)
        return list(first_by_key.values())

    @property
    def training_runs(self) -> list[TrainingSpec]:
        """Those of `runs` that have a built-in model."""
        return select_training_runs(self.runs)

    @cached_property
    def training_rows(self) -> list[list[TrainingSpec]]:
        """The rows that have a built-in model."""
        return [runs for runs in map(select_training_runs, self.rows) if runs]

    @property
    def sample_runs(self) -> list[TrainingSpec]:
        """Runs that together have every setting of the built-in trainer in the study."""
        return [runs[0] for runs in self.training_rows]

    @property
    def covering_runs(self) -> list[RunSpec]:
        """Runs of any kind that together use every dataset, result file and plugin."""
        return [*(runs[0] for runs in self.rows), *self.all_sample_runs]

    @property
    def all_sample_runs(self) -> list[TrainingSpec]:
        """Training runs that together use every dataset, weights file and plugin."""
        return [run for folds in self.reported_folds for run in folds]

    @property
    def reported_folds(self) -> list[list[TrainingSpec]]:
        """For each trained row that the table reports, one of its runs for each fold."""
        return [runs[: runs[0].config.data.folds or 1] for runs in self.training_rows]

    @cached_property
    def init_chains(self) -> InitChains:
        """The cached lookup of the images that initial weights were trained on."""
        return InitChains(self.resolver.store)

    @property
    def plugin_snapshots(self) -> list[PluginSnapshot]:
        """The snapshots of the plugin code that the runs use."""
        snapshots = filter(None, (runs[0].plugin_snapshot for runs in self.rows))
        return [*self.resolver.plugin_snapshots.values(), *snapshots]

    @property
    def lacks_data(self) -> bool:
        """Whether any training row was planned without a dataset."""
        return any(runs[0].training_data.digest is None for runs in self.training_rows)

    @property
    def warnings(self) -> list[str]:
        """The planning warnings to show to the user."""
        messages = [
            item.message for run in self.all_sample_runs for item in run.training_data.diagnostics
        ]
        names: dict[RunRef, str] = {}
        for first, *_ in self.rows:
            if (first_name := names.setdefault(first.ref, first.row.name)) != first.row.name:
                messages.append(
                    f"rows '{first_name}' and '{first.row.name}' have the same settings"
                )
        if any(runs[0].config.train.warmup >= runs[0].steps > 0 for runs in self.training_rows):
            messages.append("train.warmup covers the whole run, so train.schedule never starts")
        return list(dict.fromkeys(messages))

    @property
    def caveats(self) -> list[Caveat]:
        """The table's caveats that are known before any run has a result."""
        chains = self.init_chains
        trained = [
            item for folds in self.reported_folds for item in find_row_caveats(folds, chains)
        ]
        return trained + [caveat for runs in self.rows for run in runs for caveat in run.caveats]

    def check_overlap(self) -> None:
        """Raise InputError if a row's initial weights were trained on its reported images."""
        for folds in self.reported_folds:
            check_init_overlap(folds, self.init_chains, self.study.source)

    @cached_property
    def manifest(self) -> Manifest:
        """The manifest of the planned rows."""
        return self.build_manifest(tuple(map(build_row_ref, self.rows)))

    def build_manifest(self, rows: tuple[RowRef, ...]) -> Manifest:
        """Return the study's manifest, with `rows` as its rows."""
        spec = self.study.spec
        limits = [run.config.data.limit for run in self.sample_runs]
        limits += [data_used.config["limit"] for data_used in self._origin.data]
        return Manifest(
            name=spec.name,
            description=spec.description,
            design=spec.design if isinstance(spec.design, str) else "rows",
            factors={factor: tuple(levels) for factor, levels in spec.factors.items()},
            table=spec.table,
            scale=self.study.scale,
            limit=min(filter(None, limits), default=None),
            caveats=tuple(merge_caveats(self.caveats, [row.name for row in rows])),
            overridden=self.study.overridden_keys,
            edited_keys=find_edited_keys(self.study),
            as_published=find_caffe_vgg_keys(self.study),
            precision=self.resolver.precision,
            rows=rows,
            imported={run.row.name: run.row_label for run, *_ in self.rows if run.row_label},
            seed_rule=spec.seed_rule,
            outline=summarize_study(self.study),
            origin=self._origin,
        )

    @cached_property
    def _origin(self) -> PlanOrigin:
        """The digests of the study file, command line and inputs that the plan was made from."""
        runs = self.covering_runs
        data = filter(None, (run.data_used for run in runs))
        return PlanOrigin(
            file=self.study.file_digest,
            command=self.study.command_digest,
            folder=str(self.study.directory),
            data=tuple({data_used.digests: data_used for data_used in data}.values()),
            part_files={
                str(f): digest
                for snapshot in self.plugin_snapshots
                for f, digest in snapshot.paths.items()
            },
            has_errors=all(run.scoring.errors for run in runs),
            results=tuple(run.results_used for run in runs if run.results_used),
        )

    def load_manifest(self, store: Store) -> Manifest:
        """Return the manifest, with any progress from `store`, such as a search's trials."""
        return self.manifest

    def pair_with_stored_runs(
        self, stored_manifest: Manifest
    ) -> Iterator[tuple[TrainingSpec, RunRef]]:
        """Yield one run of each row, with the corresponding run in `stored_manifest`."""
        stored_runs = {
            (row.name, run.seed, run.fold): run for row in stored_manifest.rows for run in row.runs
        }
        for runs in self.training_rows:
            pairs = (
                (run, stored_runs.get((run.row.name, run.ref.seed, run.ref.fold))) for run in runs
            )
            yield from [(run, stored_run) for run, stored_run in pairs if stored_run][:1]

    @cached_property
    def key(self) -> str:
        """A digest that identifies this version of the study."""
        return compute_json_digest(self.manifest.content)
