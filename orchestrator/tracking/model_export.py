"""Saving an ONNX detector as an MLflow model, and adding it to the model registry."""

import tempfile
from importlib.metadata import version
from pathlib import Path

import mlflow
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema

from detectors.base.errors import InputError
from orchestrator.store import Store
from orchestrator.tracking.registry import ModelRegistry

_SIGNATURE = ModelSignature(
    inputs=Schema([ColSpec("binary", "image")]),
    outputs=Schema(
        [
            ColSpec("long", "image"),
            ColSpec("string", "class"),
            *(ColSpec("float", name) for name in ("score", "x1", "y1", "x2", "y2")),
        ]
    ),
)


def save_onnx_model(graph: bytes, model_directory: Path, metadata: dict[str, str]) -> None:
    """Save the serialized ONNX `graph` as an MLflow model in `model_directory`."""
    with tempfile.TemporaryDirectory() as temp_directory:
        file = Path(temp_directory) / "detector.onnx"
        file.write_bytes(graph)
        mlflow.pyfunc.save_model(
            model_directory,
            python_model=Path(__file__).with_name("onnx_model.py"),
            artifacts={"detector": str(file)},
            signature=_SIGNATURE,
            metadata=metadata,
            pip_requirements=[
                f"mlflow=={version('mlflow')}",
                "onnxruntime",
                "opencv-python-headless>=4.11",
                "pandas",
            ],
        )


def register_saved_model(
    model_directory: Path, name: str, store: Store, uri: str | None, tags: dict[str, str]
) -> int:
    """Register the model in `model_directory` as `name`, and return its version number."""
    try:
        return ModelRegistry(store, uri).register_model(model_directory, name, tags)
    except MlflowException as error:
        raise InputError(f"{error.message:.300}", "--register") from None


class ModelExporter:
    """The class that the export subprocess serves."""

    save_model = staticmethod(save_onnx_model)
    register_model = staticmethod(register_saved_model)
