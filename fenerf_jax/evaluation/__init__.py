"""Evaluation of a trained generator: FID, KID and 3D consistency, under a stated protocol."""
