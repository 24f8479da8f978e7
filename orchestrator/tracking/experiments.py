"""Choosing a store's experiment on an MLflow server that other users share."""

import getpass
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Experiment, ViewType
from mlflow.exceptions import MlflowException

STORE_TAG = "detsweep.store"  # of each run
_OWNER_TAG = "detsweep.owner"  # of an experiment
_MAX_FALLBACK_NAMES = 20
_log = logging.getLogger(__name__)


class ExperimentResolver:
    """Chooses experiments. It never writes to another user's, nor restores another store's runs."""

    def __init__(self, client: MlflowClient, store_id: str, artifact_location: str | None) -> None:
        self._client, self._store_id = client, store_id
        self._artifact_location = artifact_location

    def resolve_experiment(self, name: str, *, is_shared: bool = False) -> str:
        """Return the id of an active, writable experiment, named `name` if that is possible.

        With `is_shared`, another user's experiment is used too if it is writable.
        """
        for candidate in self.list_names(name):
            try:
                experiment = self._client.get_experiment_by_name(candidate)
                if experiment and self._try_to_use(experiment, is_shared):
                    return experiment.experiment_id
            except MlflowException as error:
                if error.error_code != "PERMISSION_DENIED":
                    raise
                continue
            if experiment is None:
                tags = {_OWNER_TAG: _get_user_name()}
                created_id = self._client.create_experiment(
                    candidate, self._artifact_location, tags
                )
                if candidate != name:
                    problem = f"MLflow's experiment '{name}' is another user's, or is deleted"
                    _log.warning(f"{problem}, so this store uses '{candidate}'")
                return created_id
        raise PermissionError(f"no experiment named '{name}' or '{name} [...]' is writable")

    def list_names(self, name: str) -> list[str]:
        """Return the experiment names to try for `name`, in order.

        They depend on the store alone, so that all who share a store get one experiment.
        """
        suffixes = ["", *(f"-{number}" for number in range(2, _MAX_FALLBACK_NAMES + 1))]
        return [name, *(f"{name} [{self._store_id[:8]}{suffix}]" for suffix in suffixes)]

    def _try_to_use(self, experiment: Experiment, is_shared: bool) -> bool:
        experiment_id, user_name = experiment.experiment_id, _get_user_name()
        owner = experiment.tags.get(_OWNER_TAG, user_name)
        if experiment.lifecycle_stage != "active":
            # MLflow does not record who deleted it, and would restore every run in it.
            store_ids = {run.data.tags.get(STORE_TAG) for run in self._list_runs(experiment_id)}
            if store_ids != {self._store_id}:
                return False
            self._client.restore_experiment(experiment_id)
        elif owner != user_name and not is_shared:
            store_runs = self._list_runs(experiment_id, f"tags.`{STORE_TAG}` = '{self._store_id}'")
            if next(store_runs, None) is None:
                return False
        # This also tests the permission to write, which no request of the tracking API returns.
        self._client.set_experiment_tag(experiment_id, _OWNER_TAG, owner)
        return True

    def _list_runs(self, experiment_id: str, filter_string: str = "") -> Iterator[Any]:
        return iterate_pages(self._client.search_runs, [experiment_id], filter_string, ViewType.ALL)


def iterate_pages(search: Callable[..., Any], *arguments: Any) -> Iterator[Any]:
    """Yield every item of MLflow's paginated `search(*arguments)`."""
    page = search(*arguments)
    yield from page
    while page.token:
        page = search(*arguments, page_token=page.token)
        yield from page


def _get_user_name() -> str:
    with suppress(OSError, KeyError):  # a container's user may have no name
        return os.environ.get("MLFLOW_TRACKING_USERNAME") or getpass.getuser()
    return str(os.getuid())
