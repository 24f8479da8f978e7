"""Ablation studies for object detectors, from Python. docs/guides/python.md has examples."""

from detectors.base.errors import InputError
from orchestrator.api import StudyFile, compare, load_detector, load_study, run, runs, table

__all__ = [
    "InputError",
    "StudyFile",
    "compare",
    "load_detector",
    "load_study",
    "run",
    "runs",
    "table",
]
