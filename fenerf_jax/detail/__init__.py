"""A photo's own pixels, carried through edits and new views at full resolution.

The *canvas* is the aligned square of the photo that is `CANVAS_SCALE` times as wide as the model's
crop. A *flow* is a backward displacement [H, W, 2] in pixels, x first: an image that is warped by
it has `old[p + flow[p]]` at `p`. Float images are in 0..1.
"""
