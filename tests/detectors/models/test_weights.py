import hashlib
import os

import huggingface_hub.constants
import pytest
import torch

from detectors.base.errors import InputError
from detectors.models.weights import compute_weights_digest, locate_weights, read_weights


@pytest.fixture
def offline_hub(tmp_path, monkeypatch):
    """An empty Hugging Face cache directory, with the hub in offline mode."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return tmp_path


def test_hub_name_resolves_to_cached_file(offline_hub):
    repository, commit = offline_hub / "models--lab--net.v1", "a" * 40
    file = repository / "snapshots" / commit / "model.safetensors"
    for path, content in ((file, "tensors"), (repository / "refs" / "main", commit)):
        path.parent.mkdir(parents=True)
        path.write_text(content)
    assert locate_weights("lab/net.v1") == file
    assert compute_weights_digest("lab/net.v1") == hashlib.sha256(b"tensors").hexdigest()


@pytest.mark.parametrize(
    ("name", "message"),
    [("lab/net", "cannot download"), ("runs/net.pth", "not a file"), ("imagenet", "not a file")],
)
def test_unavailable_weights_raise_input_error(offline_hub, name, message):
    with pytest.raises(InputError, match=message) as error:
        locate_weights(name)
    assert error.value.key == "model.backbone.weights"


def test_weights_digest_depends_on_content(tmp_path):
    file = tmp_path / "net.pth"
    for timestamp, content in enumerate((b"first", b"other")):
        file.write_bytes(content)
        os.utime(file, (timestamp, timestamp))
        assert compute_weights_digest(str(file)) == hashlib.sha256(content).hexdigest()


def test_read_weights_accepts_only_plain_state_dict(tmp_path):
    file = str(tmp_path / "net.pth")
    torch.save({"weight": torch.ones(2)}, file)
    assert read_weights(file)["weight"].tolist() == [1, 1]
    torch.save(torch.nn.Linear(1, 1), file)  # loading this would run a class's code
    with pytest.raises(InputError, match="not a readable file of tensors"):
        read_weights(file)
    torch.save({"epoch": 3, "model": {}}, file)
    with pytest.raises(InputError, match="state dict and nothing else"):
        read_weights(file)
