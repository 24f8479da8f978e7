"""Recording the start of a run in the store."""

from orchestrator.scheduling.jobs import Job
from orchestrator.store import Store


def register_run(job: Job, store: Store, trial: int | None = None) -> None:
    """Record the run of `job` as running.

    Its origin remains the first study and row that ran it.
    """
    run, directory = job.run, store.get_run_directory(job.run.id)
    origin = run.build_origin(job.study, trial, job.model_stats)
    file = directory.get_origin_file(origin)
    if stored := file.read():
        # MLflow's unprefixed metric names go to the first evaluation that finishes, not starts.
        if not directory.get_evaluation_directory(stored.evaluation).result.exists():
            file.update(evaluation=run.evaluation)
    else:
        if config := run.stored_config:
            directory.config.write_json(config)
        file.write(origin)
    directory.write_state("running")
