"""A model with analytic weights, whose faces are solid spheres with hair and a nose."""

import math

import numpy as np

from fenerf_jax.class_sets import CLASS_IDS
from fenerf_jax.config.schema import GeneratorConfig, ModelConfig, PoseConfig
from fenerf_jax.io.model_file import StoredModel, StoredNetwork
from fenerf_jax.nets import initializers
from fenerf_jax.nets.discriminator import get_pose_estimator_specs
from fenerf_jax.nets.generator import get_generator_specs


def make_sphere_model(seed=0, code_size=8, width=32):
    """Returns a `StoredModel` with a pose estimator. Each `seed` has its own fingerprint."""
    generator = GeneratorConfig(code_size, 8, 1, width, 1, 1, 1, 18, 4, 2)
    params = initializers.initialize_params(get_generator_specs(generator), [seed])
    params["shape_mapping"]["out"]["kernel"] *= 0.3
    params["shape_mapping"]["out"]["bias"] *= 0
    field = params["field"]
    # Six units give cos(2x) and sin(x) of each coordinate in [-1, 1]. The others add noise.
    field["trunk_0"]["kernel"] *= 0.6
    field["trunk_0"]["kernel"][:, :6] = np.hstack([2 * np.eye(3), np.eye(3)]) / 30
    field["trunk_0"]["bias"][:6] = [math.pi / 60] * 3 + [0] * 3
    field["density"]["kernel"][:3], field["density"]["bias"][:] = 3000, -2.2 * 3000
    kernel, bias = field["label_0"]["kernel"], field["label_0"]["bias"]
    skin, hair, nose = (CLASS_IDS[name] - 1 for name in ("skin", "hair", "nose"))
    bias[:], bias[skin] = 0, 0.8
    kernel[:, [hair, nose]] *= 3
    kernel[4, hair], kernel[5, nose], bias[nose] = 2, 4, -1.5
    field["colour_0"]["kernel"][:5] *= 0.1
    field["colour_0"]["kernel"] *= 0.4
    field["rgb"]["kernel"] *= 30
    config = ModelConfig(generator, resolution=16, samples=24, background="black")
    return StoredModel(config, params, _make_pose_estimator(seed))


def _make_pose_estimator(seed):
    config = PoseConfig((4, 4, 4), 8)
    params = initializers.initialize_params(get_pose_estimator_specs(config), [seed])
    for weights in params["out"].values():
        weights *= 0.05
    return StoredNetwork(config, params)
