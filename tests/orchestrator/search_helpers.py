"""Helpers that write a search study and drive the scheduler as several devices would."""

import pickle
from contextlib import contextmanager

import optuna
import torch

from orchestrator.planning.planner import make_plan
from orchestrator.runners.job_execution import execute_job
from orchestrator.scheduling.optuna_study import get_storage_url
from orchestrator.scheduling.scheduler import Scheduler
from orchestrator.store import Store
from orchestrator.study.loader import load_study
from tests.studies import run_locally, write_study

LEARNING_RATE_SPACE = {"train.lr": {"low": 1e-4, "high": 5e-2, "log": True}}


def write_search(directory, space=LEARNING_RATE_SPACE, set=None, keys=None, **search):
    """Write a study that searches `space` to `directory`, and return its path."""
    search = {"space": space, "objective": "AP50", "trials": 3} | search
    return write_study(directory, set={"train.steps": 6} | (set or {}), search=search, **keys or {})


def run_search(file, *overrides, store="store"):
    """Run the study in `file` locally, and return its manifest and store."""
    plan, store = run_locally(file, file.parent / store, *overrides)
    return plan.load_manifest(store), store


def load_optuna_study(manifest, store, row_index=0):
    """Return the Optuna study of the searched row at `row_index`."""
    name = manifest.search.rows[row_index].optuna_study
    return optuna.load_study(study_name=name, storage=get_storage_url(store))


@contextmanager
def open_scheduler(file, *overrides, store="store"):
    """Yield the plan, scheduler and store as a driver receives them. Exiting simulates a kill."""
    plan, store = make_plan(load_study(file, overrides), "fp32"), Store(file.parent / store)
    scheduler, store = pickle.loads(pickle.dumps((Scheduler(plan, store), store)))
    store.create()
    torch.set_num_threads(1)
    try:
        yield plan, scheduler, store
    finally:
        store.locks.close()


def run_stage(stage, store):
    """Run the jobs of `stage` on the CPU, and return their outcomes."""
    return [execute_job(job, store, torch.device("cpu"), lambda: None) for job in stage]


def run_on_devices(scheduler, store, device_count):
    """Run up to `device_count` tasks at a time, and return the running jobs at each iteration."""
    running, snapshots = [], []
    while scheduler.remaining_job_count:
        while len(running) < device_count and (task := scheduler.start_next_task()):
            running.append((task, 0))
        if running:
            snapshots.append(
                [job for task, stage_index in running for job in task.stages[stage_index]]
            )
            # Run the newest task first: if it should have waited, it trains the shared steps again.
            task, stage_index = running.pop()
            if scheduler.complete_stage(
                task, stage_index, run_stage(task.stages[stage_index], store)
            ):
                running.append((task, stage_index + 1))
    return snapshots
