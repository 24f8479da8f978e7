"""Time to compute a table's confidence intervals from match records, with nothing cached."""

from collections.abc import Iterator

from benchmarks.cases import Case, measure_seconds
from benchmarks.detector_output import generate_detections, generate_split
from detectors.evaluation.matches import MatchRecords, match_records
from orchestrator.statistics.contrasts import difference
from orchestrator.statistics.inference import compare
from orchestrator.statistics.noise import Run
from orchestrator.statistics.resampling import RESAMPLE_COUNT, draw_weights

ROW_COUNT, SEED_COUNT, BUDGET_SECONDS = 8, 3, 60.0
IMAGE_COUNT, CLASS_COUNT, OBJECTS_PER_IMAGE = 4952, 20, 3.0  # VOC2007 test
# A real SSD gives about 25 at a score threshold of 0.01, and 200 is the default limit.
DETECTIONS_PER_IMAGE = (25, 200)


def compute_intervals(records: list[MatchRecords]) -> None:
    """Resample each run's `records`, and compare every row with the first."""
    group_count = records[0].group_count
    weights = draw_weights(group_count)
    runs = [
        Run(str(index), float(run_records.compute_class_ap().mean()), run_records.resample(weights))
        for index, run_records in enumerate(records)
    ]
    rows = {str(row): runs[row::ROW_COUNT] for row in range(ROW_COUNT)}
    compare(rows, {row: difference(row, "0") for row in rows if row != "0"}, group_count)


def measure_case(detections_per_image: int) -> Case:
    """Return the time of `compute_intervals` against the fixed budget."""
    ground_truth = generate_split(IMAGE_COUNT, CLASS_COUNT, OBJECTS_PER_IMAGE)
    records = [
        match_records(
            ground_truth,
            generate_detections(ground_truth, detections_per_image * IMAGE_COUNT, seed),
            "voc07",
        )
        for seed in range(ROW_COUNT * SEED_COUNT)
    ]
    name = (
        f"{ROW_COUNT} rows, {SEED_COUNT} seeds, {RESAMPLE_COUNT:,} resamples, "
        f"{detections_per_image} detections an image"
    )
    times = [measure_seconds(lambda: compute_intervals(records)) for _ in range(3)]
    return Case(
        name,
        times,
        [BUDGET_SECONDS],
        "s",
        1,
        f"no peer: its figure is the {BUDGET_SECONDS:g} s budget",
    )


def measure_cases() -> Iterator[Case]:
    """Return a case for each of `DETECTIONS_PER_IMAGE`."""
    return map(measure_case, DETECTIONS_PER_IMAGE)
