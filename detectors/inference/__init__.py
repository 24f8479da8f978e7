"""Inference with a trained detector: prediction, export and latency measurement."""
