"""Selects a stored version of a study and loads it as `StudyResults`, without planning."""
