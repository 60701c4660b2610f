"""Utilities that are independent of the model."""
