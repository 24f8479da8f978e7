"""Significance tests for differences between rows, as pure functions of arrays."""
