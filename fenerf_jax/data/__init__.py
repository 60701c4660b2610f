"""Dataset discovery, alignment, caching and the training input pipeline."""
