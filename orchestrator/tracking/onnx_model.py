"""The code of an exported MLflow model. It is copied into the model, and must not need detsweep."""

import base64
import json
import os

import cv2
import numpy as np
import pandas as pd
from mlflow.models import set_model
from mlflow.pyfunc.model import PythonModel, PythonModelContext


class OnnxDetector(PythonModel):
    """An MLflow model that detects objects in encoded images with ONNX Runtime."""

    def load_context(self, context: PythonModelContext) -> None:
        """Load the ONNX graph and its class names."""
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        file = context.artifacts["detector"]
        self.session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
        metadata = self.session.get_modelmeta().custom_metadata_map
        self.classes = np.array(json.loads(metadata["classes"]), object)

    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]
        """Return one row per detection. With type hints, MLflow would infer its own signature."""
        frames = [
            self._detect_objects(row_index, content)
            for row_index, content in enumerate(model_input["image"])
        ]
        return pd.concat(frames, ignore_index=True)

    def _detect_objects(self, row_index: int, content: bytes | str) -> pd.DataFrame:
        encoded = base64.b64decode(content) if isinstance(content, str) else content
        image = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR_RGB)
        if image is None:
            raise ValueError(f"row {row_index} is not the content of an image file")
        boxes, scores, labels = self.session.run(None, {"image": image})
        columns = {
            "image": np.full(len(scores), row_index),
            "class": self.classes[labels],
            "score": scores,
        }
        return pd.DataFrame(columns | dict(zip(("x1", "y1", "x2", "y2"), boxes.T, strict=True)))


set_model(OnnxDetector())
