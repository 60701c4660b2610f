"""Reads and writes models, faces, images, masks, videos and pretrained weights."""
