"""Immutable, validated settings. Each section has a module, and `run.RunConfig` combines them."""
