"""Locating and reading pretrained weights, from a Hugging Face repository or a local file."""

import json
import re
from pathlib import Path

import safetensors.torch
from torch import Tensor

from detectors.base.errors import InputError
from detectors.base.files import (
    compute_file_digest,
    compute_json_digest,
    expand_user,
    get_cache_directory,
    write_json,
)
from detectors.models.torch_checkpoints import load_torch_checkpoint

_CONFIG_KEY = "model.backbone.weights"
HUB_WEIGHTS_FILE = "model.safetensors"
HUB_NAME_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")


def locate_weights(name_or_path: str) -> Path:
    """Return the local path of the weights, downloading them from the hub if necessary."""
    path = expand_user(name_or_path)
    if path.is_file():
        return path
    if path.suffix in _FILE_SUFFIXES or not HUB_NAME_PATTERN.fullmatch(name_or_path):
        example = "timm/resnet18.tv_in1k"
        raise InputError(
            f"'{name_or_path}' is not a file, nor a hub name like {example}", _CONFIG_KEY
        )

    hint = "specify a local file, or set null to train from scratch"
    return fetch_hub_file(name_or_path, HUB_WEIGHTS_FILE, hint, _CONFIG_KEY)


def fetch_hub_file(repository: str, file_name: str, hint: str, key: str) -> Path:
    """Return the local path of `file_name` in `repository`, downloading it only if not cached.

    On failure, raise InputError for the config key `key`, with `hint` appended.
    """
    import huggingface_hub

    try:
        cached = huggingface_hub.try_to_load_from_cache(repository, file_name)
        return Path(
            cached
            if isinstance(cached, str)
            else huggingface_hub.hf_hub_download(repository, file_name)
        )
    except Exception as error:
        message = f"cannot download '{repository}' ({type(error).__name__})"
        raise InputError(f"{message}; check the name and the network, {hint}", key) from error


def compute_weights_digest(name_or_path: str) -> str:
    """Return the SHA-256 of the weights file, cached on disk until that file changes."""
    path = locate_weights(name_or_path).resolve()
    stat = path.stat()
    cache_key = compute_json_digest([str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
    cache_file = get_cache_directory() / "weights" / f"{cache_key}.json"
    if not cache_file.exists():
        write_json(cache_file, compute_file_digest(path))
    return json.loads(cache_file.read_text(encoding="utf-8"))


def read_weights(name_or_path: str) -> dict[str, Tensor]:
    """Return the tensors of a safetensors or `torch.save` file. No code in the file is run."""
    path = locate_weights(name_or_path)
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with path.open("rb") as file:
            state = load_torch_checkpoint(file)
    except Exception as error:
        raise InputError(
            f"'{name_or_path}' is not a readable file of tensors", _CONFIG_KEY
        ) from error
    if not isinstance(state, dict) or not all(isinstance(v, Tensor) for v in state.values()):
        raise InputError(f"'{name_or_path}' should hold a state dict and nothing else", _CONFIG_KEY)
    return state


def validate_tensor_names(expected: set[str], actual: set[str], architecture: str) -> None:
    """Raise InputError unless the tensor names `actual` equal those `expected`."""
    for description, names in (
        ("lack", expected - actual),
        ("have the unknown", actual - expected),
    ):
        if names:
            suffix = f" and {len(names) - 1} more" if len(names) > 1 else ""
            message = f"they {description} '{min(names)}'{suffix}"
            raise InputError(f"these are not weights of {architecture}: {message}", _CONFIG_KEY)
