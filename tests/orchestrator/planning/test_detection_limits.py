"""The note on detection limits appears for real differences only."""

import numpy as np
import pytest

import detsweep
from benchmarks.compare import write_results
from detectors.data.dataset import read_ground_truth
from detectors.evaluation.ranking import rank_within_groups
from detectors.evaluation.results.coco_dictionary import write_detections, write_ground_truth
from tests.detectors.evaluation.simulated_detectors import make_detections, make_ground_truth
from tests.fake_stores import load_table
from tests.result_files import make_near_perfect_detections
from tests.studies import run_locally, write_study


def has_note(directory, seed, image_count, limits):
    """Return True if rows with `limits`, each (score threshold, per-image limit), get a note."""
    rng = np.random.default_rng(seed)
    ground_truth = make_ground_truth(rng, image_count, 10)
    write_ground_truth(ground_truth, directory / "truth.json")
    for row, (threshold, limit) in enumerate(limits):
        for index in range(3):
            run = make_detections(rng, ground_truth, clutter=1)
            run = run.take(np.argsort(-run.scores))
            mask = (run.scores > threshold) & (rank_within_groups(run.images) < limit)
            write_results(run.take(np.flatnonzero(mask)), directory / f"{row}/{index}.json")
    rows = {str(row): directory / f"{row}/*.json" for row in range(len(limits))}
    table = detsweep.compare(directory / "truth.json", rows, table={"differences": False})
    return "cut off differently" in " ".join(map(str, table.get("note", [])))


@pytest.mark.parametrize("image_count", [5, 40])
@pytest.mark.parametrize("limits", [(0, 100), (0.05, 100), (0.001, 20)])
def test_equal_limits_give_no_note(tmp_path, image_count, limits):
    assert not any(has_note(tmp_path, seed, image_count, [limits] * 3) for seed in range(2))


@pytest.mark.parametrize("image_count", [10, 40])
@pytest.mark.parametrize("limits", [(0.25, 100), (0.001, 15), (0.001, 5)])
def test_different_limits_give_a_note(tmp_path, image_count, limits):
    assert has_note(tmp_path, 0, image_count, [(0.001, 100), limits])


def test_rows_on_different_datasets_give_no_note(tmp_path):
    study = write_study(
        tmp_path,
        factors={"detector": {name: {"results": f"{{dataset}}/{name}.json"} for name in "ab"}},
        datasets={"val": {"data.eval": "val"}, "test": {}},
    )

    def get_notes(score_offsets):
        for (split, name), offset in score_offsets.items():
            ground_truth = read_ground_truth(tmp_path / "shapes", split)
            run = make_near_perfect_detections(ground_truth, ord(name))
            run.scores[:] = offset + run.scores / 20
            write_detections(ground_truth, run, tmp_path / split / f"{name}.json")
        plan, store = run_locally(study, tmp_path / "store")
        return load_table(plan.load_manifest(store), store).limit_notes

    offsets = {("val", "a"): 0.1, ("val", "b"): 0.1, ("test", "a"): 0.5, ("test", "b"): 0.5}
    assert get_notes(offsets) == []
    (note,) = get_notes(offsets | {("val", "b"): 0.5})
    assert "'val: detector=b'" in note and "'test: " not in note
