"""Runners, which turn a run spec into detections, and the executor that calls them locally."""
