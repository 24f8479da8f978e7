"""Checkpoint retention and the `gc` command."""

import json
import os

from tests.orchestrator.search_helpers import open_scheduler, run_search, run_stage, write_search
from tests.studies import count_trained_steps, run_locally, write_study

MILESTONE_LEVELS = {str(at): {"train.schedule": {"type": "step", "at": [at]}} for at in (4, 2)}


def list_files(directory):
    """Return the paths of all files under `directory`."""
    return {str(file) for file in directory.rglob("*") if file.is_file()}


def list_checkpoint_steps(directory):
    """Return the sorted steps of the checkpoints in the store `directory`."""
    return sorted(int(file.name.split("-")[1]) for file in directory.glob("checkpoints/*/*"))


def test_gc_previews_then_removes_checkpoints_and_old_partial_files(tmp_path, cli):
    store = tmp_path / "store"
    run_locally(write_study(tmp_path, factors={"drop": MILESTONE_LEVELS}), store)
    old_partial, new_partial = (store / "runs" / f".{digit * 32}.partial" for digit in "01")
    old_partial.write_text("half")
    new_partial.write_text("half")
    (user_file := store / "download.zip.partial").write_text("not ours")
    for file in (old_partial, user_file):
        os.utime(file, (0, 0))
    files_before = list_files(store)

    assert "Nothing removed" in cli("gc", "--store", store).stdout
    report = json.loads(cli("gc", "--store", store, "--json").stdout)
    assert list_files(store) == files_before and not report["removed"]
    paths_to_remove = {file["path"] for file in report["files"]}
    assert paths_to_remove == list_files(store / "checkpoints") | {str(old_partial)}
    assert report["bytes"] == sum(map(os.path.getsize, paths_to_remove))

    cli("gc", "--store", store, "--yes", "--keep-last")
    assert list_checkpoint_steps(store) == [12, 12]
    cli("gc", "--store", store, "--yes")
    assert list_files(store) == files_before - paths_to_remove
    assert cli("gc", "--store", tmp_path / "nowhere").returncode == 2


def test_gc_keeps_checkpoints_of_running_or_stopped_study(tmp_path, cli):
    file, store_directory = (
        write_study(tmp_path, factors={"drop": MILESTONE_LEVELS}),
        tmp_path / "store",
    )
    with open_scheduler(file) as (_, scheduler, store):
        task = scheduler.start_next_task()
        scheduler.complete_stage(task, 0, run_stage(task.stages[0], store))
        cli("gc", "--store", store_directory, "--yes", "--unfinished")
        assert 2 in list_checkpoint_steps(store_directory)
    cli("gc", "--store", store_directory, "--yes")
    assert 2 in list_checkpoint_steps(store_directory)
    report = json.loads(cli("gc", "--store", store_directory, "--json", "--unfinished").stdout)
    assert report["bytes_kept"] == 0
    run_locally(file, store_directory)
    assert count_trained_steps(store_directory) == 12 + 10


def test_search_disk_usage_is_bounded_by_keep_gb(tmp_path):
    manifest, store = run_search(write_search(tmp_path, trials=8, keys={"keep_gb": 3e-4}))
    best = manifest.trials[manifest.search.rows[0].best[0]].runs[0]
    weights = list(tmp_path.glob("store/runs/*/weights.safetensors"))
    assert store.get_run_directory(best.id).weights.exists()
    assert len(weights) == 1 + int(3e5 // weights[0].stat().st_size) < 8
    assert list_checkpoint_steps(tmp_path / "store") == [
        6,
        6,
    ]  # the best trial's, and one that fits
    assert all(store.get_status(run).state == "done" for run in manifest.runs)
