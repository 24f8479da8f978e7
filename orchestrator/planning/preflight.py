"""Checks that reject a run that is certain to fail, before any device is reserved."""

from collections.abc import Iterable
from math import prod

from detectors.base.errors import InputError
from detectors.config.components import activate_config_plugins
from detectors.data.dataset import open_dataset
from detectors.data.split import Split
from detectors.engine.component_validation import validate_components
from detectors.models.build import Classes, ModelStats, validate_detector
from orchestrator.planning.resolver import Resolver
from orchestrator.planning.run_spec import RunSpec
from orchestrator.planning.training_spec import TrainingSpec, select_training_runs
from orchestrator.study.settings import Setting, annotate_error_source, has_key_overlap

_MIN_ANCHOR_COVERAGE = 0.75  # a fraction of the objects; below it, a recipe does not suit the data
_COVERAGE_SAMPLE_SIZE = 400  # objects, which gives a standard error of about 0.02


class Preflight:
    """Validates runs. Each distinct model is built once, without pretrained weights."""

    def __init__(self, resolver: Resolver) -> None:
        self.study, self._get_level_settings = resolver.study, resolver.get_level_settings
        self._model_stats: dict[tuple[str, Classes], ModelStats] = {}
        self.macs_per_step: dict[str, int] = {}  # by the id of each checked run
        self._coverage: dict[
            tuple[tuple[str, Classes], str | None, float], tuple[TrainingSpec, float]
        ] = {}
        self._splits: dict[str | None, Split] = {}

    def check_runs(self, runs: Iterable[RunSpec]) -> dict[str, ModelStats]:
        """Validate the training runs among `runs`, and return their model statistics by run id."""
        return {run.id: self.check_run(run) for run in select_training_runs(runs)}

    def check_run(self, run: TrainingSpec) -> ModelStats:
        """Return the statistics of the model of `run`. Raise InputError if it cannot train."""
        study, key = self.study, get_model_key(run)
        with annotate_error_source(run.settings, study.source), activate_config_plugins(run.config):
            if key not in self._model_stats:
                self._model_stats[key] = validate_detector(run.config.model, key[1])
            _check_effects(run, self._model_stats[key], self._get_level_settings(run.settings))
            validate_components(run.config, run.training_data.class_count)
            _check_batch(run, self._model_stats[key], study.resources.workers)
        self.macs_per_step[run.id] = prod(get_step_load(run, self._model_stats[key]))
        self._record_anchor_coverage(run, self._model_stats[key])
        return self._model_stats[key]

    def _record_anchor_coverage(self, run: TrainingSpec, model_stats: ModelStats) -> None:
        data_digest, iou = run.training_data.digest, run.config.match_iou
        if (
            model_stats.anchor_coverage
            and data_digest
            and run.chain.steps
            and (get_model_key(run), data_digest, iou) not in self._coverage
        ):
            if data_digest not in self._splits:
                self._splits[data_digest] = open_dataset(run.config.data).train
            coverage = model_stats.anchor_coverage.compute_covered_fraction(
                self._splits[data_digest], iou, _COVERAGE_SAMPLE_SIZE
            )
            self._coverage[get_model_key(run), data_digest, iou] = (
                run,
                1.0 if coverage is None else coverage,
            )

    @property
    def warnings(self) -> list[str]:
        """A warning if any of the runs checked so far has low anchor coverage."""
        low_coverage = {
            run.row.name: (coverage, run)
            for run, coverage in self._coverage.values()
            if coverage < _MIN_ANCHOR_COVERAGE
        }
        if not low_coverage:
            return []
        coverage, run = min(low_coverage.values(), key=lambda pair: pair[0])
        if run.config.model.assigner:
            reason = "they are smaller than its finest cell"
        else:
            reason = f"no anchor overlaps them by {run.config.match_iou:g}"
        other_rows_note = (
            f", and {len(low_coverage) - 1:,} more rows have this problem"
            if len(low_coverage) > 1
            else ""
        )
        hint = "Try a larger model.size or a finer level; `detsweep init` fits both to a dataset"
        problem = f"cannot match about {1 - coverage:.0%} of the training objects"
        return [f"row '{run.row.name}' {problem}: {reason}{other_rows_note}. {hint}"]


def get_step_load(run: TrainingSpec, model_stats: ModelStats) -> tuple[int, int]:
    """Return what determines a step's time: the multiply-adds per image, and the batch size."""
    return model_stats.macs, run.config.train.batch


def get_model_key(run: TrainingSpec) -> tuple[str, Classes]:
    """Return a key that is equal for runs with the same model config and classes."""
    class_count = run.training_data.class_count
    return run.config.model.model_dump_json(), run.scored_on.classes[:class_count] or class_count


def _check_effects(
    run: TrainingSpec, model_stats: ModelStats, level_settings: list[Setting]
) -> None:
    """Reject a level setting that the detector ignores, unless that level selects the detector.

    Also reject a run of 0 steps whose pretrained weights lack some of the classes.
    """
    detector_sources = {s.source for s in level_settings if s.key in ("base", "model.detector")}
    ignored = [key for key in model_stats.unused_keys if key != "model.size" or not run.chain.steps]
    for setting in (
        setting for setting in level_settings if setting.source not in detector_sources
    ):
        if any(has_key_overlap(setting.key, key) for key in ignored):
            hint = "leave that row out with `exclude`, or choose another design"
            problem = f"has no effect on the detector of row '{run.row.name}'; {hint}"
            raise InputError(problem, setting.key, setting.source)
    if (unknown := model_stats.unknown_classes) and not (run.chain.steps or run.config.init):
        joined_names = ", ".join(unknown[:5]) + (", ..." if len(unknown) > 5 else "")
        hint = "map each to its name there, or to null, in model.detector.same_classes"
        raise InputError(f"is 0, but the weights do not know {joined_names}; {hint}", "train.steps")


def _check_batch(run: TrainingSpec, model_stats: ModelStats, workers: int) -> None:
    train = run.config.train
    images_per_pass = train.batch // train.accumulate
    if images_per_pass < workers:
        divisors = f"{workers} workers and {train.accumulate} passes (train.accumulate)"
        hint = "each worker needs at least one image per forward pass"
        raise InputError(f"{train.batch} images are too few for {divisors}; {hint}", "train.batch")
    if images_per_pass == 1 and model_stats.min_batch_norm_cells == 1 and train.freeze_bn != "all":
        raise InputError(
            "batch norm on a 1x1 feature map needs 2 or more images per forward pass", "train.batch"
        )
