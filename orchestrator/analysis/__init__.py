"""Scores over seeds and the comparisons between rows. Nothing here reads the store."""
