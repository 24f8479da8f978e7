"""Manually recorded scores, which an evaluation server returned for a submission file."""

import math

from detectors.base.errors import InputError, format_suggestion
from detectors.evaluation.protocols import METRICS
from orchestrator.store import Store
from orchestrator.store.records import CLASS_PREFIX


def record_manual_scores(
    store: Store, run: str, scores: list[str], evaluation: str | None = None
) -> tuple[str, dict[str, float]]:
    """Store the METRIC=PERCENT strings `scores` for `run`.

    Return the run id and all its recorded scores, as fractions. `evaluation` selects the submission
    file if there are several.
    """
    run_id = store.find_run_id(run)
    run_directory = store.get_run_directory(run_id)
    submitted = {
        key: result for key, result in run_directory.read_results().items() if result.submission
    }
    if not submitted:
        message = (
            "has no submission file; scores can be recorded only for a run on an unlabelled split"
        )
        raise InputError(message, run_id)
    if evaluation is None and len(submitted) == 1:
        (evaluation,) = submitted
    if evaluation not in submitted:
        choices = "; ".join(
            f"{key} for {run_directory.get_evaluation_directory(key).root}/{result.submission}"
            for key, result in submitted.items()
        )
        raise InputError(f"specify which submission file was scored: {choices}", "--evaluation")

    file = run_directory.get_evaluation_directory(evaluation).manual_scores
    result = submitted[evaluation]
    fractions = _parse_scores(scores, result.data.protocol, result.classes)
    recorded = (file.read_json() or {}) | fractions
    file.write_json(recorded)
    return run_id, recorded


def _parse_scores(scores: list[str], protocol: str, classes: tuple[str, ...]) -> dict[str, float]:
    valid_names = [*METRICS[protocol], *(CLASS_PREFIX + name for name in classes)]
    fractions = {}
    for score in scores:
        name, separator, text = score.rpartition("=")
        if not separator:
            raise InputError(f"should be METRIC=PERCENT, as {METRICS[protocol][0]}=45.6", score)
        if name not in valid_names:
            hint = format_suggestion(name, valid_names)
            raise InputError(f"protocol {protocol} has no metric '{name}'; {hint}", score)
        if name in fractions:
            raise InputError("is given twice", name)
        try:
            percent = float(text.removesuffix("%"))
        except ValueError:
            percent = math.nan
        if not 0 <= percent <= 100:
            raise InputError("should be a number from 0 to 100", score)
        # COCO's server returns fractions, which would be misread as 1/100 of the score.
        if 0 < percent <= 1 and not text.endswith("%"):
            hint = f"write {name}={100 * percent:g}, or {score}% if it is that low"
            raise InputError(f"looks like a fraction; {hint}", score)
        fractions[name] = percent / 100
    return fractions
