"""Renders a stream of faces in batches that are sharded over the devices of all hosts."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
from jax.sharding import Mesh

from fenerf_jax import distributed
from fenerf_jax.config.schema import GeneratorConfig
from fenerf_jax.face import Face
from fenerf_jax.functional import render_view
from fenerf_jax.model import Model, View
from fenerf_jax.rendering.options import ViewOptions
from fenerf_jax.utils.typing import Params

_FACES_PER_DEVICE = 8


class ShardedRenderer:
    """Renders a model's faces on `mesh`, at one resolution and sample count."""

    def __init__(self, model: Model, mesh: Mesh, resolution: int, samples: int) -> None:
        self.model, self.mesh, self.resolution = model, mesh, resolution
        options = model.get_view_options(resolution, samples)
        self._render_batch = _make_render_function(model.config.generator, options)
        self._field_params = jax.device_get(model.params["field"])

    def render_views(self, faces: Iterable[Face]) -> Iterator[View]:
        """Yields the view of each face at its pose. Every host must pass the same faces."""
        rows = ((face.shape, face.texture, face.pose) for face in faces)
        batches = distributed.map_batches(
            self.mesh, self._render_batch, self._field_params, rows, _FACES_PER_DEVICE
        )
        for batch in batches:
            yield from map(View, *batch)


@functools.cache  # Returning the same function object avoids recompilation.
def _make_render_function(
    config: GeneratorConfig, options: ViewOptions
) -> Callable[[Params, Any], View]:
    """Returns a pure function from (field params, (shapes, textures, poses)) to a batched view."""

    def render_batch(params: Params, faces: Any) -> View:
        return jax.lax.map(lambda face: render_view(config, options, params, *face), faces)

    return render_batch
