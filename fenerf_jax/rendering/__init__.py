"""Volume rendering: cameras, ray sampling, compositing, and the importance-sampled backward pass.

`renderer.render_images` is the entry point. `fenerf_jax.nets` defines the axis letters.
"""
