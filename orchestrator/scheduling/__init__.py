"""Deciding which jobs to run, and when each may start. This package does not depend on Ray."""
