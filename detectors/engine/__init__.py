"""The training engine. It runs in one process, under torchrun, or in Ray Train workers."""
