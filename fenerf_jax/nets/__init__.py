"""The networks, as Flax Linen modules and pure functions of their weights.

Axis letters, here and in `rendering`: B faces, R rays, S samples, K label channels, W layer width,
L layers, C grid channels.
"""
