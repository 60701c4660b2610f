"""Face parsing: predicts a mask for a photo."""
