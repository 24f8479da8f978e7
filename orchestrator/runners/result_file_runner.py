"""The runner of a result file, whose detections were made elsewhere."""

from detectors.base.errors import InputError
from detectors.base.storage import Location
from orchestrator.planning.result_files import ResultFileSpec
from orchestrator.runners.runner import JobContext, RunOutput


def run_result_file(spec: ResultFileSpec, context: JobContext) -> RunOutput:
    """Read the file's detections, and store an unmodified copy of the file."""
    current, detections = spec.source.read_file(spec.seed, spec.name, spec.path)
    if current.id != spec.id:
        raise InputError("changed while the study was starting; run it again", source=spec.name)
    originals = context.store.get_run_directory(spec.id).originals
    if spec.path.is_dir():
        directory = Location.from_uri(spec.path)
        names = [
            name for name in directory.list_files() if name.lower().endswith((".txt", ".json"))
        ]
        directory.copy_to(originals, names)
    else:
        (originals / spec.path.name).write_bytes(spec.path.read_bytes())
    return RunOutput(spec.source.data.ground_truth, detections)
