"""Errors, files, storage and seeding, which every other layer uses."""

# The environment variable that sets the number of data loader processes per worker, on any device.
LOADER_COUNT_VARIABLE = "DETSWEEP_LOADERS"
