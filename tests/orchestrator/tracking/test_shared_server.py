"""Several users of one real MLflow server with authentication, on loopback."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest
from mlflow import MlflowClient
from mlflow.entities import ViewType
from mlflow.server.auth.client import AuthServiceClient

from orchestrator.store import Store
from orchestrator.store.registry import Registration, store_model
from orchestrator.tracking.sync_loop import sync_store
from tests.pins.generate import unpack_format_2
from tests.studies import wait_until

pytestmark = pytest.mark.slow
PASSWORD = "password-for-tests"
AUTH_CONFIG = f"""[mlflow]
default_permission = READ
database_uri = sqlite:///auth.db
admin_username = admin
admin_password = {PASSWORD}
authorization_function = mlflow.server.auth:authenticate_request_basic_auth
auth_cache_ttl_seconds = 600
"""


@contextmanager
def log_in(user_name):
    """Authenticate MLflow requests in the block as `user_name`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_USERNAME", user_name)
        patch.setenv("MLFLOW_TRACKING_PASSWORD", PASSWORD)
        yield


@pytest.fixture(scope="module")
def server_process(tmp_path_factory):
    """Yields the URI, and the process that leads the server's process group."""
    directory = tmp_path_factory.mktemp("mlflow")
    (directory / "auth.ini").write_text(AUTH_CONFIG)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    environment = os.environ | {
        "MLFLOW_AUTH_CONFIG_PATH": str(directory / "auth.ini"),
        "MLFLOW_FLASK_SERVER_SECRET_KEY": PASSWORD,
        "MLFLOW_MODEL_CATALOG_URI": "",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--app-name", "basic-auth"]
    command += ["--workers", "1", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--backend-store-uri", "sqlite:///mlflow.db"]
    process = psutil.Popen(
        command, cwd=directory, env=environment, start_new_session=True, stdout=subprocess.DEVNULL
    )

    def is_listening():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_until(is_listening)
        uri = f"http://127.0.0.1:{port}"
        with log_in("admin"):
            for user_name in ("first-user", "second-user"):
                AuthServiceClient(uri).create_user(user_name, PASSWORD)
        yield uri, process
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture
def uri(server_process):
    """The URI of the MLflow server."""
    return server_process[0]


@pytest.fixture(scope="module")
def pinned_store(tmp_path_factory):
    """The pinned format-2 store."""
    return Store(unpack_format_2(tmp_path_factory.mktemp("pinned")) / "detsweep-store")


@pytest.fixture
def store_factory(pinned_store, tmp_path_factory, request):
    """A function that creates a store with one finished run of a study named after the test."""

    def create_store():
        store = Store(tmp_path_factory.mktemp("store"))
        store.create()
        (manifest,) = pinned_store.list_manifests("plugin").values()
        store.write_manifest(manifest.model_copy(update={"name": request.node.name}), "0" * 16)
        source, target = (
            store_item.get_run_directory(manifest.runs[0].id)
            for store_item in (pinned_store, store)
        )
        source.root.copy_to(target.root, source.root.list_files())
        target.provenance.update(study=request.node.name)
        return store

    return create_store


def sync_as_user(user_name, store, uri):
    """Sync `store` to the server as `user_name`, and assert that it succeeds."""
    with log_in(user_name):
        assert sync_store(store, uri) is None


def get_experiments(uri, name):
    """Return each experiment's stage, and the store id of each training run in it, by name."""
    with log_in("admin"):
        client = MlflowClient(uri)
        return {
            experiment.name: (
                experiment.lifecycle_stage,
                [
                    run.data.tags["detsweep.store"]
                    for run in client.search_runs([experiment.experiment_id], "", ViewType.ALL)
                    if "detsweep.run_id" in run.data.tags
                ],
            )
            for experiment in client.search_experiments(ViewType.ALL)
            if experiment.name.startswith(name)
        }


def delete_experiment(uri, name):
    """Delete the experiment `name` as the administrator."""
    with log_in("admin"):
        client = MlflowClient(uri)
        client.delete_experiment(client.get_experiment_by_name(name).experiment_id)


# The administrator may write and restore anything, as anyone may without authentication.
@pytest.mark.parametrize("second_user", ["second-user", "admin"])
@pytest.mark.parametrize("stage", ["active", "deleted"])
def test_sync_does_not_modify_experiment_of_another_user(
    uri, store_factory, request, second_user, stage
):
    name, first, second = request.node.name, store_factory(), store_factory()
    sync_as_user("first-user", first, uri)
    if stage == "deleted":
        delete_experiment(uri, name)
    for _ in range(2):
        sync_as_user(second_user, second, uri)
    assert get_experiments(uri, name) == {
        name: (stage, [first.id]),
        f"{name} [{second.id[:8]}]": ("active", [second.id]),
    }


def test_sync_does_not_modify_read_only_experiment_without_owner_tag(uri, store_factory, request):
    name, store = request.node.name, store_factory()
    with log_in("first-user"):
        MlflowClient(uri).create_experiment(name)
    sync_as_user("second-user", store, uri)
    assert get_experiments(uri, name) == {
        name: ("active", []),
        f"{name} [{store.id[:8]}]": ("active", [store.id]),
    }


def test_deleted_experiment_is_restored_only_if_store_owns_all_its_runs(
    uri, store_factory, request
):
    name, first, second = request.node.name, store_factory(), store_factory()
    sync_as_user("first-user", first, uri)
    delete_experiment(uri, name)
    sync_as_user("first-user", first, uri)
    assert get_experiments(uri, name) == {name: ("active", [first.id])}
    sync_as_user("first-user", second, uri)
    delete_experiment(uri, name)
    for _ in range(2):
        sync_as_user("first-user", first, uri)
    experiments = get_experiments(uri, name)
    assert experiments.pop(name)[0] == "deleted"
    assert experiments == {f"{name} [{first.id[:8]}]": ("active", [first.id])}


def test_each_user_can_register_models(uri, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/MLmodel").write_text("flavors: {}\n")
    for user_name in ("first-user", "second-user"):
        store = Store(tmp_path / user_name)
        store.create()
        registration = Registration(key=user_name, name=user_name, version=1, tags={})
        store_model(store, registration, tmp_path / "model")
        for _ in range(2):
            sync_as_user(user_name, store, uri)
        with log_in("admin"):
            assert len(MlflowClient(uri, uri).search_model_versions(f"name = '{user_name}'")) == 1


def test_sync_respects_request_timeout_variable(server_process, cli, tmp_path, monkeypatch):
    """The server is suspended, so only the timeout ends a request."""
    uri, process = server_process
    Store(tmp_path).create()
    arguments = ("sync", "--store", tmp_path, "--tracking-uri", uri)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
    os.killpg(process.pid, signal.SIGSTOP)
    try:
        with log_in("first-user"):
            result = cli(*arguments)
    finally:
        os.killpg(process.pid, signal.SIGCONT)
    assert result.returncode == 1 and "did not answer within 1 s" in result.stderr
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "soon")
    assert "MLFLOW_HTTP_REQUEST_TIMEOUT: should be" in cli(*arguments).stderr
