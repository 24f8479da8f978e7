"""The migration from format 1. tests/pins/test_format_1.py covers its tables and run ids."""

import json
import shutil
import subprocess
import sys
import threading
import zipfile
from contextlib import suppress
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

from detectors import plugins
from detectors.base.storage import Location
from detectors.models.mac_count import MACS_VERSION
from orchestrator.execution.migration import migrate_store
from orchestrator.execution.pipeline import prepare_study
from orchestrator.planning.preflight import Preflight
from orchestrator.runners.local_executor import LocalExecutor
from orchestrator.store import Store
from orchestrator.store.migration import upgrade
from orchestrator.store.migration.index import get_index_file, read_index
from orchestrator.store.migration.plugin_aliases import _is_unaffected_by_format_1_bugs
from orchestrator.study.loader import load_study
from tests.orchestrator.search_helpers import run_search, write_search
from tests.pins.generate import LEGACY_INIT_OVERRIDE, unpack_format_1, unpack_format_2
from tests.studies import count_trained_steps, run_locally

STORE = "detsweep-store"
PLUGIN_RUN_ID = "369902c7f1b642e1"


@pytest.fixture
def format_1_directory(tmp_path, monkeypatch):
    """The working directory, with the pinned format-1 store and its studies."""
    monkeypatch.chdir(unpack_format_1(tmp_path))
    yield tmp_path
    plugins.set_search_path(None)


def read_files(store_directory=STORE):
    """Return the content of each file by its relative path, without lock files."""
    root = Path(store_directory)
    files = {str(f.relative_to(root)): f.read_bytes() for f in root.rglob("*") if f.is_file()}
    return {name: content for name, content in files.items() if not name.startswith("claim")}


def make_plan(name, store_directory=STORE):
    """Return the plan of the pinned study `name`."""
    study = load_study(Path(f"{name}.yaml").resolve(), [LEGACY_INIT_OVERRIDE])
    return prepare_study(study, Store(store_directory), LocalExecutor("cpu", "fp32"))


def run_migration(plan, store_directory=STORE):
    """Migrate the store in `store_directory` for `plan`."""
    return migrate_store(plan, Store(store_directory), Preflight(plan.resolver))


def reset_to_format_1(store_directory=STORE):
    """Simulate commit 9036266, which writes format-2 records to a store marked as format 1."""
    store = Store(store_directory)
    store.metadata_file.write_json(store.metadata_file.read_json() | {"format": 1})
    shutil.rmtree(store.migration.path, ignore_errors=True)


def add_comment(file):
    """Prepend a comment line to `file`."""
    file.write_text("# a comment\n" + file.read_text())


def test_migration_keeps_original_files_and_is_idempotent(format_1_directory):
    original, store_id, plan = read_files(), Store(STORE).id, make_plan("design")
    run_migration(plan)
    migrated, store = read_files(), Store(STORE)
    changed = {name for name, content in original.items() if migrated[name] != content}
    assert {name.split("/")[0] for name in changed} == {"store.json", "studies", "runs"}
    for name in changed:
        assert migrated[f"migration/originals/{name}"] == original[name]
        assert json.loads(migrated[name]).keys() >= json.loads(original[name]).keys()
    assert (store.format, store.id) == (2, store_id)
    assert read_index(store).run_ids == tuple(store.runs.list_names())
    assert all(manifest.ran for manifest in store.list_manifests().values())
    run_migration(plan)
    assert read_files() == migrated


def test_migration_interrupted_at_any_write_can_be_resumed(format_1_directory, monkeypatch):
    plan, write_bytes = make_plan("plugin"), Location.write_bytes
    shutil.copytree(STORE, "complete")
    run_migration(plan, "complete")
    for write_limit in count():
        directory, write_indices = f"interrupted-{write_limit}", count()
        shutil.copytree(STORE, directory)

        def write_until_limit(file, content, indices=write_indices, limit=write_limit):
            if "/claim" not in file.path and next(indices) == limit:
                raise KeyboardInterrupt
            write_bytes(file, content)

        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(Location, "write_bytes", write_until_limit)
            run_migration(plan, directory)
            break
        assert [run.id for run in make_plan("plugin", directory).runs] == [PLUGIN_RUN_ID]
        run_migration(plan, directory)
        assert read_files(directory) == read_files("complete")
    assert write_limit > 15


def test_second_command_waits_for_migration_lock(format_1_directory):
    plan, owner = make_plan("design"), Store(STORE)
    assert owner.locks.try_acquire(upgrade.LOCK_NAME)
    thread = threading.Thread(target=run_migration, args=[plan], daemon=True)
    thread.start()
    thread.join(0.5)
    format_while_locked = Store(STORE).format
    owner.locks.close()
    thread.join(60)
    assert (format_while_locked, Store(STORE).format) == (1, 2)


@pytest.mark.parametrize("copy_function", [shutil.copy, shutil.copy2])
def test_migration_keeps_manifest_order(format_1_directory, copy_function):
    store = Store(shutil.copytree(STORE, "copy", copy_function=copy_function))
    expected = list(store.list_manifests())
    upgrade.upgrade_store(store)
    assert list(Store(shutil.copytree("copy", "second")).list_manifests()) == expected


def test_corrupt_records_do_not_stop_the_migration(format_1_directory):
    store = Store(STORE)
    store.get_run_directory(PLUGIN_RUN_ID).provenance.file.write_bytes(b"{")
    next(Path(STORE, "studies/search").iterdir()).write_bytes(b"{")
    upgrade.upgrade_store(store)
    index = read_index(Store(STORE))
    assert (store.format, PLUGIN_RUN_ID in index.run_ids) == (2, True)
    get_index_file(store).file.write_bytes(b"{")
    assert read_index(Store(STORE)) == index


def test_study_is_converted_in_store_migrated_by_another_study(format_1_directory):
    step_count = count_trained_steps(STORE)
    run_locally(format_1_directory / "design.yaml", STORE, LEGACY_INIT_OVERRIDE)
    plan, store = run_locally(format_1_directory / "plugin.yaml", STORE, LEGACY_INIT_OVERRIDE)
    assert [run.id for run in plan.runs] == [PLUGIN_RUN_ID]
    assert store.get_status(plan.runs[0].ref).result.macs_version == MACS_VERSION
    assert count_trained_steps(STORE) == step_count


def test_migration_keeps_alias_stored_in_format_1(format_1_directory):
    run_locally(format_1_directory / "plugin.yaml", STORE, LEGACY_INIT_OVERRIDE)
    reset_to_format_1()
    add_comment(format_1_directory / "gate.py")
    for _ in range(2):
        plan, store = run_locally(format_1_directory / "plugin.yaml", STORE, LEGACY_INIT_OVERRIDE)
        assert ([run.id for run in plan.runs], store.format) == ([PLUGIN_RUN_ID], 2)


def test_alias_replaces_snapshot_of_commented_plugin(format_1_directory):
    source = (format_1_directory / "gate.py").read_text()
    add_comment(format_1_directory / "gate.py")
    plan = make_plan("plugin")
    assert plan.runs[0].id != PLUGIN_RUN_ID
    plan.plugin_snapshots[0].write(Store(STORE))
    (format_1_directory / "gate.py").write_text(source)
    run_migration(make_plan("plugin"))
    add_comment(format_1_directory / "gate.py")
    assert make_plan("plugin").runs[0].id == PLUGIN_RUN_ID


def test_extracted_archive_of_migrated_store_keeps_run_ids(cli, format_1_directory):
    run_locally(format_1_directory / "plugin.yaml", STORE, LEGACY_INIT_OVERRIDE)
    assert (
        cli("pack", "plugin.yaml", "--set", LEGACY_INIT_OVERRIDE, "--out", "pack.zip").returncode
        == 0
    )
    with zipfile.ZipFile("pack.zip") as archive:
        archive.extractall("unzipped")
    assert make_plan("plugin", "unzipped").runs[0].id == PLUGIN_RUN_ID


@pytest.mark.parametrize(
    ("observed", "ema", "expected"),
    [
        (None, 0.9, True),
        ("has_changed_buffers", None, True),
        ("has_changed_buffers", 0.9, False),
        ("has_changed_attributes", None, False),
        ("has_group_rates", None, False),
    ],
)
def test_format_1_plugin_run_is_reused_only_if_trained_correctly(observed, ema, expected):
    names = ("has_changed_buffers", "has_changed_attributes", "has_group_rates")
    behavior = SimpleNamespace(**{name: name == observed for name in names})
    config = SimpleNamespace(train=SimpleNamespace(ema=ema))
    assert _is_unaffected_by_format_1_bugs(config, behavior) == expected


def test_trial_latency_from_another_device_is_measured_again(tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.runners.latency.is_device_busy", lambda device: False)
    file = write_search(tmp_path, objective=["AP50", "latency_ms"], trials=2)
    manifest, store = run_search(file)
    (expected,), step_count = manifest.searches, count_trained_steps(store.uri)
    (search_name,) = (store.root / "searches").list_names()
    store.get_search_file(search_name.removesuffix(".json")).update(timed_on=None)
    store.get_evaluation_directory(expected.trials[1].runs[0]).get_latency_file().update(
        device="another"
    )
    reset_to_format_1(store.uri)

    (actual,) = run_search(file)[0].searches
    latency = store.get_evaluation_directory(actual.trials[1].runs[0]).read_latency(
        expected.timed_on
    )
    assert (actual.timed_on, actual.trials[0]) == (expected.timed_on, expected.trials[0])
    assert (actual.trials[1].state, actual.trials[1].values[1]) == ("done", latency.total_ms)
    assert count_trained_steps(store.uri) == step_count


@pytest.mark.parametrize("name", ["design", "search", "plugin"])
def test_read_commands_need_no_write_access(cli, format_1_directory, monkeypatch, name):
    """Writes are intercepted, since permissions do not restrict root."""
    expected, write_bytes = read_files(), Location.write_bytes

    def reject_store_write(file, content):
        if STORE in file.path:
            raise PermissionError(file.path)
        write_bytes(file, content)

    monkeypatch.setattr(Location, "write_bytes", reject_store_write)
    for command in ("status", "table"):
        result = cli(command, f"{name}.yaml", "--set", LEGACY_INIT_OVERRIDE)
        assert result.returncode == 0, result.stderr
    assert read_files() == expected


def test_reading_and_upgrading_a_store_import_no_torch(format_1_directory):
    script = f"""
import sys
from orchestrator.store import Store
from orchestrator.store.migration.upgrade import upgrade_store
store = Store("{STORE}")
assert all(store.get_statuses(manifest.runs) for manifest in store.list_manifests().values())
upgrade_store(store)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_read_commands_after_migration_write_nothing_and_import_no_torch(format_1_directory):
    run_locally(format_1_directory / "plugin.yaml", STORE, LEGACY_INIT_OVERRIDE)
    expected = read_files()
    script = f"""
import sys
from orchestrator.cli import app
for command in ("status", "table"):
    arguments = [command, "plugin.yaml", "--set", "{LEGACY_INIT_OVERRIDE}"]
    assert not app(arguments, standalone_mode=False)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert read_files() == expected


def test_migration_does_not_change_format_2_store(tmp_path, monkeypatch):
    monkeypatch.chdir(unpack_format_2(tmp_path))
    expected = read_files()
    assert not run_migration(make_plan("rule"))
    assert read_files() == expected
