"""Detectors built from components, with their data, scoring and training loop.

Ray is not required.
"""
