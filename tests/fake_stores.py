"""Stores with predefined results, created without training."""

import numpy as np
import safetensors.numpy

from benchmarks.detector_output import generate_detections, generate_split
from detectors.base.files import compute_json_digest
from detectors.evaluation.scoring import score
from orchestrator.results.loader import load_results
from orchestrator.statistics.resampling import RESAMPLE_COUNT
from orchestrator.store import Store
from orchestrator.store.manifest import (
    DataRef,
    Manifest,
    Objective,
    RowRef,
    RowSearch,
    RunRef,
    SearchRef,
    TrialRef,
)
from orchestrator.store.matches import write_matches
from orchestrator.store.records import Result
from orchestrator.study.table_spec import TableSpec
from orchestrator.tables.table import build_table

GROUND_TRUTH = generate_split(60, 3, 3.0)
DATA_REF = DataRef(
    name="toy",
    split="test",
    digest="d1",
    protocol="voc07",
    labelled=True,
    classes=GROUND_TRUTH.classes,
)
SPECIAL_CHARACTER_NAMES = (
    "a_b & 50% <b>",
    "=1+1",
    r"[x] *y* | $z$ \q {#} ~^ --> `c`",
    "_α=0.5\nnext",
)


def create_store(directory):
    """Create an empty store under `directory`."""
    store = Store(directory / "store")
    store.create()
    return store


def load_table(manifest, store):
    """Build the results table of `manifest` from `store`."""
    return build_table(load_results(store, manifest))


def write_row(store, name, outcomes, levels=None, data=DATA_REF, **extra):
    """Write one run per outcome (a mAP, a run state or detections) and return their `RowRef`."""
    runs = []
    for seed, outcome in enumerate(outcomes):
        run = RunRef(id=compute_json_digest([name, seed]), seed=seed, evaluation="e", steps=10)
        runs.append(run)
        run_directory = store.get_run_directory(run.id)
        if isinstance(outcome, str):
            if outcome != "pending":
                run_directory.write_state(outcome, 3, "for the test")
            continue
        if isinstance(outcome, float):
            scores = {
                "metrics": {"mAP": outcome},
                "per_class": dict.fromkeys(data.classes, outcome),
            }
        else:
            scores = vars(score(GROUND_TRUTH, outcome, data.protocol))
            write_matches(store.get_evaluation_directory(run), GROUND_TRUTH, outcome, data.protocol)
        metadata = {"parameters": 2_000_000, "macs": 3_000_000_000, "train_images": 100}
        metadata["data"] = data.model_dump(exclude={"classes"}) | {"images": len(GROUND_TRUTH)}
        store.get_evaluation_directory(run).result.write(
            Result(**metadata | scores | extra, settings={}, time=0)
        )
    return RowRef(name=name, levels=levels or {}, data=data, runs=tuple(runs))


def simulate_detections(keep_fraction, seeds):
    """Return detections for each seed. A higher `keep_fraction` gives a higher score."""
    all_detections = [generate_detections(GROUND_TRUTH, 1500, seed) for seed in seeds]
    return [
        detections.take(
            np.flatnonzero(np.random.default_rng(seed).random(len(detections)) < keep_fraction)
        )
        for seed, detections in zip(seeds, all_detections, strict=True)
    ]


def make_manifest(rows, design="rows", scale=1, overridden=(), search=None, name="toy", **table):
    """Return a manifest of `rows`, with the remaining keywords as its table spec."""
    factors = {f: tuple(dict.fromkeys(r.levels[f] for r in rows)) for f in rows[0].levels}
    return Manifest(
        name=name,
        description="",
        design=design,
        factors=factors,
        table=TableSpec.parse(table),
        scale=scale,
        overridden=overridden,
        precision="fp32",
        rows=tuple(rows),
        search=search,
    )


def write_score(store, run, value):
    """Write the mAP `value` for `run`, with resamples whose standard deviation is 0.001."""
    evaluation, rng = store.get_evaluation_directory(run), np.random.default_rng(int(run.id, 16))
    arrays = {"groups": np.array([60]), "values": rng.normal(value, 0.001, RESAMPLE_COUNT)}
    evaluation.get_resampled_file("mAP", RESAMPLE_COUNT).write_bytes(safetensors.numpy.save(arrays))
    if not evaluation.result.exists():
        data = DATA_REF.model_dump(exclude={"classes"}) | {"images": len(GROUND_TRUTH)}
        evaluation.result.write(Result(metrics={"mAP": value}, data=data, settings={}, time=0))


def write_scored_rows(store, means, dataset="", data=DATA_REF, spread=0.002):
    """Write a row of three seeds for each (levels, mean mAP) pair in `means`."""
    rows = []
    for levels, mean in means:
        prefix = f"{dataset}: " if dataset else ""
        name = prefix + "-".join(levels.values())
        values = [mean - spread, mean, mean + spread]
        row_ref = write_row(store, name, values, levels, data)
        for run, value in zip(row_ref.runs, values, strict=True):
            write_score(store, run, value)
        rows.append(row_ref.model_copy(update={"dataset": dataset}))
    return rows


def write_two_dataset_study(store, **manifest_options):
    """Write a study whose method gains 5 points on one dataset and loses 3 on the other."""
    rows = []
    for name, gain in (("cells", 0.05), ("cars", -0.03)):
        data = DATA_REF.model_copy(update={"name": name, "digest": name})
        means = [({"neck": "plain"}, 0.5), ({"neck": "fpn"}, 0.5 + gain)]
        rows += write_scored_rows(store, means, name, data)
    return make_manifest(rows, **{"design": "grid"} | manifest_options)


def write_grid_study(store, **manifest_options):
    """Write a 2 x 2 grid whose first factor has a large effect and whose second has none."""
    cells = [(pyramid, head) for pyramid in ("none", "fpn") for head in ("off", "on")]
    rows = [
        write_row(
            store,
            f"{pyramid}-{head}",
            simulate_detections(0.2 if pyramid == "none" else 1, range(3 * index, 3 * index + 3)),
            {"pyramid": pyramid, "head": head},
        )
        for index, (pyramid, head) in enumerate(cells)
    ]
    return make_manifest(rows, **{"design": "grid"} | manifest_options)


def write_search_study(store, objectives=("mAP",)):
    """Write a search in which trial 1 is the best completed, and a pruned trial scores higher."""
    outcomes = [("done", 0.4), ("done", 0.6), ("pruned", 0.99), ("diverged", 0.0), ("done", 0.5)]
    trials = [
        TrialRef(
            number=number,
            row="baseline",
            params={"train.lr": 0.01 * (number + 1), "kind": SPECIAL_CHARACTER_NAMES[0]},
            state=state,
            values=(value, 1e6 * (number + 1))[: len(objectives)] if state == "done" else None,
            scores={5: value},
            runs=write_row(store, f"trial {number}", [value if state == "done" else state]).runs,
            schedule=((0, 0.0), (2, 0.01 * (number + 1)), (10, 0.001)),
        )
        for number, (state, value) in enumerate(outcomes)
    ]
    row_search = RowSearch(
        row="baseline",
        optuna_study="s",
        data=DATA_REF.model_copy(update={"split": "val"}),
        trials=tuple(trials),
        best=(1, 0)[: len(objectives)],
        finished=True,
    )
    directions = {"mAP": "maximize", "macs": "minimize"}
    search = SearchRef(
        objectives=tuple(Objective(metric=m, direction=directions[m]) for m in objectives),
        sampler="tpe",
        pruner="none",
        trials_wanted=5,
        device_hours=None,
        retrain_seeds=(),
        rows=(row_search,),
    )
    return make_manifest([write_row(store, "baseline", [])], search=search)
