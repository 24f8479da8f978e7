"""Tables of about a thousand runs."""

import numpy as np
import pytest
import safetensors.numpy

from orchestrator.store.matches import read_resampled
from orchestrator.tables.output_files import render_table
from tests.fake_stores import (
    create_store,
    load_table,
    make_manifest,
    simulate_detections,
    write_row,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("shape", "seed_count"), [((25, 20), 2), ((2,) * 10, 1), ((10, 20), 5)])
def test_large_table_compares_all_rows_and_lists_all_run_ids(tmp_path, shape, seed_count):
    store, rng = create_store(tmp_path), np.random.default_rng(0)
    (template_run,) = write_row(store, "model", simulate_detections(1, [0])).runs
    read_resampled(
        evaluation_directory := store.get_evaluation_directory(template_run), "voc07", "mAP"
    )
    (cache_name,) = (
        name for name in evaluation_directory.root.list_names() if name.startswith("resampled")
    )
    rows = []
    for cell in np.ndindex(shape):
        levels = {f"f{index}": str(level) for index, level in enumerate(cell)}
        rows.append(write_row(store, str(cell), rng.normal(0.5, 0.01, seed_count).tolist(), levels))
        for run in rows[-1].runs:
            arrays = {"groups": np.array([60]), "values": rng.normal(0.5, 0.003, 1000)}
            (store.get_evaluation_directory(run).root / cache_name).write_bytes(
                safetensors.numpy.save(arrays)
            )
    manifest = make_manifest(rows, "grid")

    table = load_table(manifest, store)
    text = render_table(table, "md")
    assert all(run.id in text for run in manifest.runs)
    assert all(item.test_result for item in table.comparisons) and table.effects
