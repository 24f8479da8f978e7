"""Benchmarks against peer tools. Run `python -m benchmarks NAME`."""
