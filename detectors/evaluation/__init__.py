"""Scoring of detections. No module in this package imports torch."""
