"""The caveats that follow from a study's settings and data, before any run has a result."""

from collections.abc import Iterator

from detectors.base.errors import InputError
from orchestrator.planning.init_chain import InitChains
from orchestrator.planning.released_weights import describe_released_weights
from orchestrator.planning.training_spec import TrainingSpec
from orchestrator.store.caveats import Caveat, CaveatKind
from orchestrator.study.settings import annotate_error_source

_Statement = tuple[CaveatKind, str]


def find_row_caveats(folds: list[TrainingSpec], chains: InitChains) -> list[Caveat]:
    """Return the caveats of a reported row. `folds` has one of its runs for each fold."""
    run = folds[0]
    statements = [
        *_describe_overlap(folds, chains, "test_overlap"),
        *_describe_training(run),
        *(statement for fold in folds for statement in _describe_data(fold)),
    ]
    return _build_caveats(run, statements)


def find_trial_caveats(run: TrainingSpec, chains: InitChains) -> list[Caveat]:
    """Return the caveats of a search's trial, whose scores only select the settings."""
    return _build_caveats(run, [*_describe_overlap([run], chains, "selection_overlap")])


def check_init_overlap(folds: list[TrainingSpec], chains: InitChains, source: str) -> None:
    """Raise InputError if `init` was trained on reported images, without `data.allow_overlap`."""
    run = folds[0]
    if not (run.config.init and run.training_data.digest) or run.config.data.allow_overlap:
        return
    overlap = chains.measure_overlap(folds)
    if overlap.overlap_count:
        with annotate_error_source(run.settings, source):
            raise InputError(
                f"these weights, or those that they started from, were trained on"
                f" {overlap.overlap_count:,} of the {overlap.image_count:,} images that row"
                f" '{run.row.name}' is scored on ('{run.scored_on.split}'). Score on other images,"
                " or set data.allow_overlap: true, and every table will state the overlap",
                "init",
            )


def _build_caveats(run: TrainingSpec, statements: list[_Statement]) -> list[Caveat]:
    return [Caveat(kind=kind, message=text, rows=(run.row.name,)) for kind, text in statements]


def _describe_overlap(
    folds: list[TrainingSpec], chains: InitChains, kind: CaveatKind
) -> Iterator[_Statement]:
    run = folds[0]
    images = f"of the images in '{run.scored_on.split}'"
    if fraction := run.training_data.overlap_fraction:
        yield (
            kind,
            f"{100 * fraction:.3g}% {images} were also trained on, which inflates the scores.",
        )
    if not (run.config.init and run.training_data.digest):
        return
    overlap = chains.measure_overlap(folds)
    if overlap.overlap_count:
        percent = 100 * overlap.overlap_count / overlap.image_count
        yield (
            kind,
            f"The initial weights were trained on {percent:.3g}% {images},"
            " which inflates the scores.",
        )
    if not overlap.is_complete:
        yield (
            "unknown_init",
            "The store does not record all images that the initial weights were trained on,"
            " so they may include test images.",
        )


def _describe_training(run: TrainingSpec) -> Iterator[_Statement]:
    train = run.config.train
    if text := describe_released_weights(run.config):
        yield "released_weights", text
    if train.length and train.keep_best:
        yield (
            "best_checkpoint",
            f"The weights are not the last, but the best of those scored every {train.keep_best:,}"
            f" steps on validation images ('{run.config.data.val}').",
        )
    backbone = run.config.model.backbone
    is_random = backbone and not (backbone.options.get("weights", True) or run.config.init)
    frozen = [name for name in train.freeze if name.partition(".")[0] == "backbone"]
    if train.length and is_random and frozen:
        yield (
            "frozen_random_weights",
            f"The backbone is not pretrained, and train.freeze keeps {', '.join(frozen)} at random"
            " weights.",
        )
    if train.warmup >= train.length > 0:
        yield (
            "warmup_only",
            f"The warm-up ({train.warmup:,.0f} steps) covers the whole run ({train.length:,}"
            " steps), so the learning rate schedule never starts.",
        )


def _describe_data(run: TrainingSpec) -> Iterator[_Statement]:
    yield from (("omitted_test_data", text) for text in run.training_data.omissions)
    for diagnostic in run.training_data.diagnostics:
        if diagnostic.kind == "unseen_classes":
            yield "unseen_classes", f"{diagnostic.message}."
