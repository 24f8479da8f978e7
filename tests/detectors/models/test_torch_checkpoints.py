import io
import os
import pickle

import pytest
import torch

from detectors.models.torch_checkpoints import load_torch_checkpoint


def serialize_in_legacy_format(content):
    """Return `content` in torch's legacy serialization format."""
    file = io.BytesIO()
    torch.save(content, file, _use_new_zipfile_serialization=False)
    return file.getvalue()


def test_legacy_format_round_trips_including_cuda_tensors():
    tensor = torch.arange(24.0).view(2, 3, 4)
    state = torch.nn.BatchNorm2d(2).state_dict()
    state |= {
        "part": tensor[1, :, 1::2].T,
        "whole": tensor,
        "half": torch.nn.Parameter(tensor.half()),
    }
    content = serialize_in_legacy_format(state).replace(b"ctorch\nFloat", b"ctorch.cuda\nFloat")
    assert b"torch.cuda" in content
    torch.testing.assert_close(
        load_torch_checkpoint(io.BytesIO(content)), dict(state), rtol=0, atol=0
    )
    with pytest.raises(ValueError, match="buffer"):
        load_torch_checkpoint(io.BytesIO(content[:-4]))


def test_legacy_format_loading_does_not_run_pickled_code(tmp_path):
    class MkdirPayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(pickle.UnpicklingError, match="mkdir is not allowed"):
        load_torch_checkpoint(io.BytesIO(serialize_in_legacy_format({"weight": MkdirPayload()})))
    assert not (tmp_path / "made").exists()
