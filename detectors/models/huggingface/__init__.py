"""Detectors from Hugging Face's transformers, which is imported only when one is built."""
