"""Rendering of a study's results as a table in each output format."""
