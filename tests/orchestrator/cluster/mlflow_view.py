"""Read a store's runs from MLflow."""

from mlflow import MlflowClient


def read_mlflow_runs(uri, store_id):
    """Return the id, status, tags, parameters and metric steps of each run of `store_id`."""
    client = MlflowClient(uri)
    experiment_ids = [experiment.experiment_id for experiment in client.search_experiments()]
    return [
        {
            "id": run.data.tags["detsweep.run_id"],
            "status": run.info.status,
            "text": repr([run.data.tags, run.data.params]),
            "steps": {
                key: [point.step for point in client.get_metric_history(run.info.run_id, key)]
                for key in run.data.metrics
            },
        }
        for run in client.search_runs(experiment_ids, f"tags.`detsweep.store` = '{store_id}'")
        if "detsweep.run_id" in run.data.tags
    ]
