"""Detectors and their components, with a subpackage for each model family."""
