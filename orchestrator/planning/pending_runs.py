"""The runs that remain to be trained or timed, and the step at which each can start."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence

from detectors.base.files import compute_json_digest
from detectors.config.evaluation import PostprocessConfig
from detectors.engine.checkpoints import Checkpoint
from orchestrator.planning.prefix_sharing import ResumePlan, build_resume_plans
from orchestrator.planning.run_spec import RunSpec
from orchestrator.planning.training_spec import TrainingSpec
from orchestrator.store import Store
from orchestrator.store.manifest import RunRef

_TRAINING_ONLY_MODEL_KEYS = ("init", "bn_momentum", "predictor_gain", "assigner", "box_loss")
_log = logging.getLogger(__name__)


def select_unfinished_runs[Spec: RunSpec](runs: Sequence[Spec], store: Store) -> list[Spec]:
    """Return those of `runs` that need another job."""
    statuses = store.get_statuses([run.ref for run in runs])
    finished = store.map_requests(lambda r: r.is_finished(statuses[r.ref].state, store), runs)
    return [run for run, is_complete in zip(runs, finished, strict=True) if not is_complete]


def find_untimed_runs(
    runs: Sequence[TrainingSpec], store: Store
) -> Iterator[tuple[TrainingSpec, tuple[RunRef, ...]]]:
    """Yield each trained run that lacks latency percentiles, with the `runs` of its network."""
    by_network = defaultdict(list)
    for run in runs:
        by_network[compute_network_digest(run)].append(run)
    for network_runs in by_network.values():
        network_refs = tuple(run.ref for run in network_runs)
        for run in network_runs:
            timing = store.get_evaluation_directory(run.ref).get_latency_file().read()
            if not (timing and timing.spread_ms) and store.get_run_directory(run.id).has_weights():
                yield run, network_refs


def compute_network_digest(run: TrainingSpec) -> str:
    """Return a digest of what determines `run`'s latency, except the device and weight values."""
    setup, config = run.setup.content, run.config
    model = {
        key: value for key, value in setup["model"].items() if key not in _TRAINING_ONLY_MODEL_KEYS
    }
    model["backbone"] = {k: v for k, v in (model.get("backbone") or {}).items() if k != "weights"}
    plugin_digests = {
        name: digest for name, digest in setup["plugins"].items() if name in repr(model)
    }
    nms = config.eval.model_dump(mode="json", include={*PostprocessConfig.model_fields})
    data = [run.training_data.class_count, run.scored_on.digest]  # its first image is timed
    return compute_json_digest([model, plugin_digests, nms, data, config.train.precision])


def list_checkpoint_steps(store: Store, base_id: str) -> dict[str, list[int]]:
    """Return the steps of the stored checkpoints of `base_id`, by schedule segment."""
    steps = defaultdict(list)
    for checkpoint in filter(
        None, map(Checkpoint.from_file_name, (store.checkpoints / base_id).list_names())
    ):
        steps[checkpoint.segment_id].append(checkpoint.step)
    return steps


def plan_run_resumption(runs: Sequence[RunSpec], store: Store) -> dict[str, ResumePlan]:
    """Return the resume plan of each run that has a checkpoint chain, by run id.

    A run that only needs scoring starts at its last step.
    """
    chains = {run.id: chain for run in runs if (chain := run.checkpoint_chain)}
    stored_steps: dict[str, list[int]] = {}
    for base_id in {chain.base_id for chain in chains.values()}.intersection(
        store.checkpoints.list_names()
    ):
        stored_steps |= list_checkpoint_steps(store, base_id)
    started_ids = set(store.runs.list_names())
    trained = {
        run_id: ResumePlan(start=chain.steps)
        for run_id, chain in chains.items()
        if run_id in started_ids and store.get_run_directory(run_id).has_weights()
    }
    resume_plans = build_resume_plans(
        [chain for run_id, chain in chains.items() if run_id not in trained], stored_steps
    )
    for run_id in (run_id for run_id in resume_plans if run_id in started_ids):
        if store.get_run_directory(run_id).read_results():
            start = resume_plans[run_id].start
            action = f"retrains them from step {start:,}"
            if start == chains[run_id].steps > 0:
                action = "restores them from a checkpoint"
            _log.warning(f"the weights of run {run_id} are missing or damaged; `run` {action}")
    return trained | resume_plans
