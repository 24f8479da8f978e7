import json

import pytest

from detectors.models.huggingface.d_fine_loss import compute_d_fine_loss
from tests.detectors.models.huggingface import d_fine_reference as reference


@pytest.mark.parametrize("case", reference.CASES)
def test_d_fine_loss_and_gradients_match_authors_criterion(case):
    import transformers

    labels, denoising, outputs = reference.create_inputs(case)
    config = transformers.DFineConfig(num_labels=reference.CLASS_COUNT)
    total, terms, _ = compute_d_fine_loss(
        None, labels, None, None, config, denoising_meta_values=denoising, **outputs
    )
    expected = json.loads(reference.REFERENCE_FILE.read_text())[case]
    # With one decoder layer the authors report a distillation term of 0, and we report none.
    actual = {"loss_ddf": 0} | reference.summarize_loss(terms, outputs)
    assert actual == pytest.approx(expected, rel=1e-4, abs=1e-6)
    assert total.item() == pytest.approx(sum(expected[name] for name in terms), rel=1e-5)
