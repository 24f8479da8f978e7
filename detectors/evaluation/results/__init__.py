"""Readers and writers of detection result files, with one module for each format."""
