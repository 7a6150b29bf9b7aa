"""Atomic files, versioned storage, checkpoints, users' code and Dask."""
