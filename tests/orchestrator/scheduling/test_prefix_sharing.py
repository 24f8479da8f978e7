"""Runs share the checkpoints of their common schedule prefix."""

import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detectors.config.train import TrainConfig
from detectors.engine.run_ids import CheckpointChain
from detectors.engine.schedules import build_phases, get_learning_rate
from orchestrator.planning.prefix_sharing import (
    build_resume_plans,
    compute_extension_step,
    count_shared_steps,
)
from tests.orchestrator.search_helpers import open_scheduler, run_on_devices, run_stage
from tests.studies import count_trained_steps, read_weights_by_run, run_locally, write_study

EIGHT_SCHEDULES = {
    f"{first}+{gap}": {"train.schedule": {"type": "step", "at": [first, first + gap]}}
    for first in (40, 50, 60, 70)
    for gap in (10, 20)
}

schedules = st.one_of(
    st.just({"type": "constant"}),
    st.fixed_dictionaries(
        {
            "type": st.just("step"),
            "at": st.lists(st.integers(0, 14), max_size=3),
            "at_fraction": st.lists(st.sampled_from([0.5, 0.75]), max_size=1),
            "factor": st.sampled_from([0.1, 0.5]),
        }
    ),
    st.fixed_dictionaries(
        {"type": st.sampled_from(["cosine", "polynomial"]), "final": st.sampled_from([0, 0.1])}
    ),
    st.fixed_dictionaries({"type": st.just("wsd"), "decay": st.sampled_from([0, 0.25, 1])}),
)
train_configs = st.fixed_dictionaries(
    {
        "steps": st.integers(1, 14),
        "warmup": st.sampled_from([0, 0, 3, 20]),
        "lr": st.sampled_from([0.1, 0.1, 0.01]),
        "schedule": schedules,
    }
)


def build_checkpoint_chain(train_config):
    """Return the checkpoint chain of a run with `train_config`."""
    config = TrainConfig.parse(train_config)
    return CheckpointChain.from_phases("setup", 0, build_phases(config), config.length)


def compute_reference_learning_rates(train_config):
    """Return each step's learning rate, computed from the schedule definitions without phases."""
    lr, warmup, steps, schedule = (
        train_config[key] for key in ("lr", "warmup", "steps", "schedule")
    )

    def compute_learning_rate(step):
        if step < warmup:
            return 1e-6 + (lr - 1e-6) * step / warmup
        progress, kind = (step - warmup) / (steps - warmup), schedule["type"]
        if kind == "step":
            milestones = [
                *schedule["at"],
                *(round(fraction * steps) for fraction in schedule["at_fraction"]),
            ]
            return lr * schedule["factor"] ** sum(milestone <= step for milestone in milestones)
        if kind == "wsd":
            decay_start = max(warmup, steps - round(schedule["decay"] * steps))
            return lr if step < decay_start else lr * (steps - step) / (steps - decay_start)
        if kind == "constant":
            return lr
        decay_factor = (
            (1 + math.cos(math.pi * progress)) / 2 if kind == "cosine" else (1 - progress) ** 0.9
        )
        return lr * (schedule["final"] + (1 - schedule["final"]) * decay_factor)

    return [compute_learning_rate(step) for step in range(steps)]


@settings(max_examples=150)
@given(st.lists(train_configs, min_size=2, max_size=6))
def test_runs_share_checkpoint_only_if_learning_rate_prefix_matches(raw_configs):
    histories = {}
    for train_config in raw_configs:
        chain, phases = (
            build_checkpoint_chain(train_config),
            build_phases(TrainConfig.parse(train_config)),
        )
        learning_rates = [get_learning_rate(phases, step) for step in range(train_config["steps"])]
        assert learning_rates == pytest.approx(compute_reference_learning_rates(train_config))
        for step in range(1, train_config["steps"] + 1):
            assert (
                histories.setdefault((chain.get_segment_id(step), step), learning_rates[:step])
                == learning_rates[:step]
            )
    for train_config in raw_configs:
        for (name, step), history in histories.items():
            if build_checkpoint_chain(train_config).contains_checkpoint(name, step):
                assert history == pytest.approx(
                    compute_reference_learning_rates(train_config)[:step]
                )


@settings(max_examples=150)
@given(st.lists(train_configs, min_size=1, max_size=8), st.integers(0, 14))
def test_resume_plans_train_each_step_once_from_available_checkpoints(raw_configs, stored_step):
    chains = {chain.run_id: chain for chain in map(build_checkpoint_chain, raw_configs)}
    last_chain = list(chains.values())[-1]
    stored = (
        {last_chain.get_segment_id(stored_step): [stored_step]}
        if 0 < stored_step <= last_chain.steps
        else {}
    )
    resume_plans = build_resume_plans(list(chains.values()), stored)
    written = {(name, step) for name, steps in stored.items() for step in steps}
    trained = []
    for run_id, chain in chains.items():
        resume_plan = resume_plans[run_id]
        assert (
            not resume_plan.start
            or (chain.get_segment_id(resume_plan.start), resume_plan.start) in written
        )
        assert all(resume_plan.start < step <= chain.steps for step in resume_plan.branch_steps)
        written |= {(chain.get_segment_id(step), step) for step in resume_plan.branch_steps}
        trained += [
            (chain.get_segment_id(step), step)
            for step in range(resume_plan.start + 1, chain.steps + 1)
        ]
    assert len(trained) == len(set(trained))


@pytest.mark.parametrize(
    ("schedule", "expected_steps"),
    [("cosine", 10), ("polynomial", 10), ("wsd", 80), ("constant", 100), ("step", 100)],
)
def test_shared_prefix_with_longer_run_depends_on_schedule(schedule, expected_steps):
    short, long = ({"steps": steps, "warmup": 10, "schedule": schedule} for steps in (100, 101))
    assert (
        count_shared_steps(build_checkpoint_chain(short), build_checkpoint_chain(long))
        == expected_steps
    )
    assert compute_extension_step(TrainConfig.parse(short)) == expected_steps


@pytest.mark.slow
def test_eight_schedules_take_310_steps_and_equal_unshared_runs(tmp_path, cli):
    file = write_study(tmp_path, set={"train.steps": 90}, factors={"drops": EIGHT_SCHEDULES})
    summary = json.loads(cli("plan", file, "--json", "--store", tmp_path / "store").stdout)
    assert [summary[f"steps_{key}"] for key in ("total", "to_run", "saved")] == [720, 310, 410]
    with open_scheduler(file) as (plan, scheduler, store):
        run_on_devices(scheduler, store, 3)
    assert count_trained_steps(store.uri) == 310
    for run in plan.runs:
        assert store.get_run_directory(run.id).metric_history.read().curve["step"] == list(
            range(2, 91, 2)
        )

    unshared_weights = {}
    for name in EIGHT_SCHEDULES:
        run_locally(file, tmp_path / name, f"design={{rows: {{x: {{drops: '{name}'}}}}}}")
        assert count_trained_steps(tmp_path / name) == 90
        unshared_weights |= read_weights_by_run(tmp_path / name)
    assert len(set(unshared_weights.values())) == 8
    assert read_weights_by_run(store.uri) == unshared_weights


def test_longer_run_in_another_study_resumes_with_keep_gb_zero(tmp_path):
    file = write_study(tmp_path, set={"train.schedule": {"type": "step", "at": [4]}}, keep_gb=0)
    run_locally(file, tmp_path / "store")
    assert len(list(tmp_path.glob("store/checkpoints/*/*"))) == 1
    run_locally(file, tmp_path / "store", "train.steps=15", "name=longer")
    assert count_trained_steps(tmp_path / "store") == 15


def test_rolling_checkpoint_is_kept_while_another_run_needs_it(tmp_path):
    levels = {
        str(milestone): {"train.schedule": {"type": "step", "at": [milestone]}}
        for milestone in (10, 4)
    }
    file = write_study(tmp_path, set={"train.checkpoint_every": 1}, factors={"drop": levels})
    with open_scheduler(file, "exclude=[{drop: 4}]") as (_, scheduler, store):
        job = scheduler.start_next_task().stages[0][0]
        run_stage([type(job)(job.study, job.run, job.model_stats, 4)], store)
    for checkpoint in tmp_path.glob("store/checkpoints/*/*-4-*"):  # as if killed at step 4
        checkpoint.rename(checkpoint.with_suffix(".rolling.safetensors"))
    run_locally(file, tmp_path / "store")
    assert count_trained_steps(tmp_path / "store") == 12 + 8
