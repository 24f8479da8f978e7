"""Scoring a run's final detections and storing the evaluation, for every runner."""

import tempfile
import time
from pathlib import Path

from detectors.base.storage import Location
from detectors.evaluation.scoring import Scores, score_run
from detectors.evaluation.submission import write_submission
from orchestrator.planning.run_spec import RunSpec
from orchestrator.runners.runner import RunOutput
from orchestrator.runners.sample_images import draw_samples
from orchestrator.store import Store
from orchestrator.store.matches import write_matches
from orchestrator.store.records import Result, ScoredData


def store_evaluation(spec: RunSpec, output: RunOutput, store: Store) -> None:
    """Score `output` and store it. An unlabelled split gets a submission file, and no scores."""
    ground_truth, detections = output.ground_truth, output.detections
    directory, protocol = store.get_evaluation_directory(spec.ref), spec.scored_on.protocol
    scores, submission = Scores({}, {}), None
    if ground_truth.labelled:
        scores = score_run(ground_truth, detections, spec.scoring, is_final=True)
        write_matches(directory, ground_truth, detections, protocol)
    else:
        with tempfile.TemporaryDirectory() as temp_directory:
            source = Location.from_uri(temp_directory)
            file = write_submission(ground_truth, detections, protocol, Path(source.path), spec.id)
            source.copy_to(directory.root, source.list_files())
            submission = file.name
    if ground_truth.contents is not None:  # None: only the annotations were read
        directory.samples.write_bytes(draw_samples(ground_truth, detections))
    directory.detections.write_bytes(detections.to_bytes())
    result = Result(
        **vars(scores),
        submission=submission,
        classes=ground_truth.classes if submission else (),
        parameters=output.parameters,
        macs=output.macs,
        macs_version=output.macs_version,
        train_images=output.train_images,
        data=ScoredData.from_data_ref(spec.scored_on, len(ground_truth)),
        settings=spec.stored_scoring,
        time=time.time(),
    )
    directory.result.write(result)  # last, since it marks the run as done
