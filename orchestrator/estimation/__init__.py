"""Estimates of a plan's cost in steps, device time and disk space."""
