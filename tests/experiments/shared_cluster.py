"""Run several studies on one embedded Ray cluster, whose startup outlasts a reduced run."""

import shutil

from orchestrator.cluster import start_driver
from orchestrator.planning.planner import make_plan
from orchestrator.scheduling.scheduler import Scheduler
from orchestrator.study.resources import Hardware, ResourceRequest


class SequentialScheduler:
    """A job source that runs the scheduler of each plan in sequence."""

    def __init__(self, plans, store):
        self._plans, self._store, self._current_scheduler = plans, store, None

    @property
    def remaining_job_count(self):
        while self._plans and not (
            self._current_scheduler and self._current_scheduler.remaining_job_count
        ):
            shutil.rmtree(self._store.checkpoints.path, ignore_errors=True)
            self._current_scheduler = Scheduler(self._plans.pop(0), self._store)
        return self._current_scheduler.remaining_job_count

    def start_next_task(self):
        return self._current_scheduler.start_next_task()

    def complete_stage(self, *args):
        return self._current_scheduler.complete_stage(*args)


def run_on_shared_cluster(studies, store):
    """Plan `studies` and run them in sequence on one embedded Ray cluster."""
    hardware, resources = Hardware.detect_local(), studies[0].resources
    resource_request = ResourceRequest.from_resources(resources, hardware)
    with start_driver(None) as driver:
        plans = [make_plan(study, hardware.resolve_precision(resources)) for study in studies]
        store.create()
        log = store.make_log_path()
        cluster = driver.create(
            lambda remote: remote.start_embedded_cluster(hardware, resource_request), log
        ).result()
        cluster.call(log).run_scheduler(
            SequentialScheduler(plans, store), store, resource_request, resources
        )
