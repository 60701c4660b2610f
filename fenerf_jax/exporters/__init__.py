"""Exports faces as videos and meshes, and a model as a standalone JAX function."""
